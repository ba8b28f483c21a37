"""`prebatch inspect --html`: one page that shows a dataset, with no scripts and no requests."""

from prebatch import manifest as manifests
from prebatch import storage
from prebatch.errors import UsageError
from prebatch.manifest import Manifest
from prebatch.report.page import render


def write(root: str, manifest: Manifest, url: str) -> None:
    if url in {storage.join(root, path) for path in (manifests.FILE_NAME, *manifest.files)}:
        raise UsageError(f"{url} is part of the dataset. Give --html another file, such as report.html.")
    storage.write(url, render(root, manifest).encode())
