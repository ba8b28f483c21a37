"""The files of a dataset's folder: which are prebatch's own, and which of those no manifest needs.

A generation is one folder below `data`, which one command fills. A claim is a file in staging which says that a
generation may be deleted once no manifest lists it. `commits` decides when it is safe to delete.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from prebatch import storage
from prebatch.errors import CorruptDataError, PrebatchError, UsageError
from prebatch.format import manifest as manifests
from prebatch.format.manifest import Manifest, StoredFile
from prebatch.format.verify import verify

STAGING = "_staging"

# Only files with names that we give are ever deleted.
_PARTIAL = r"(\.[0-9a-f]{12}\.partial)?"
_STAGED = re.compile(
    rf"{STAGING}/[0-9a-f]{{32}}/"
    rf"([0-9a-f-]+\.(rows|ledger|probe|parquet)|[\w.-]+\.heartbeat|(plan|inputs)\.jsonl|go|failure|generation|transform/.+"
    rf"|\w+\.grams|released|result\.json|built\.json|classes\.txt|hub/.+|lease\..+){_PARTIAL}"
)
_DATA = re.compile(
    r"data/[0-9a-f]{32}/([\w.-]+(-\d+-of-|\.)\d+\.arrow(\.pages)?|[\w.-]+\.index|[\w.-]+\.\d+\.(entries|selection)"
    rf"|quarantine\.jsonl|benchmarks\.grams|(record|tokenizer|pairs|manifest-\d+(\.patch)?)\.json|transform/.+){_PARTIAL}"
)
_CLAIM = re.compile(rf"{STAGING}/([0-9a-f]{{32}})/generation")
_OUR_MANIFEST = re.compile(rb'\A\{"checksum": "[0-9a-f]{16}",\r?\n|"order_version":\s*\d')


class Published(NamedTuple):
    """A folder's manifest file at one moment. All is None where there is none."""

    manifest: Manifest | None = None  # None too if the file is damaged.
    checksum: str | None = None  # Of the file. No two of one folder have the same, since each holds the one before.
    tag: str | None = None  # For `storage.replace_if`.
    damage: str | None = None

    def readable(self, overwrite: bool) -> Manifest | None:
        """The manifest. A damaged one is an error or, if the caller may `overwrite` it, counts as none."""
        if self.damage and not overwrite:
            raise UsageError(f"{self.damage} Overwrite it to replace it (--overwrite, or overwrite=True).")
        return self.manifest


def published(output: str) -> Published:
    """Reads the manifest of the folder `output` past any cache. Refuses a `manifest.json` that is someone else's.

    Example:
        is_empty = folder.published("/data/photos").checksum is None
    """
    url = storage.join(output, manifests.FILE_NAME)
    latest = (b"", "")

    def read() -> Published:
        nonlocal latest
        if not (tagged := storage.read_tagged(url)):
            return Published()
        data, tag = latest = tagged
        return Published(manifests.from_bytes(url, data), StoredFile.of(data).checksum, tag)

    try:
        return storage.checked(output, read)
    except CorruptDataError as error:
        data, tag = latest
        if not _is_damaged_manifest(output, data):
            raise UsageError(
                f"{url} was not written by prebatch, which needs that name. Move it, or choose another output."
            ) from None
        return Published(None, StoredFile.of(data).checksum, tag, str(error))


def _is_damaged_manifest(output: str, data: bytes) -> bool:
    """Either it still looks like ours, or it has become nonsense and lies beside our files."""
    if _OUR_MANIFEST.search(data):
        return True
    try:
        holds_json = bool(json.JSONDecoder().raw_decode(data.decode("utf-8-sig").lstrip())[0])  # Or JSON lines.
    except (ValueError, RecursionError):
        holds_json = False
    return not holds_json and any(map(_DATA.fullmatch, _paths(output, "data", depth=2)))


def current(output: str, overwrite: bool = False) -> Manifest | None:
    """The dataset that is in the folder `output` now. With `overwrite`, a damaged one counts as none."""
    return published(output).readable(overwrite)


def generations(manifest: Manifest | None) -> list[str]:
    """Those that hold the files of `manifest`."""
    return sorted({path.split("/")[1] for path in manifest.files}) if manifest else []


def replaced(manifest: Manifest | None) -> list[str]:
    """The generations of the dataset before `manifest`, which stay for readers that are still on it."""
    provenance = manifest.provenance if manifest else {}
    return list(provenance.get("replaced") or filter(None, [provenance.get("previous")]))  # As older builds wrote it.


def is_whole(output: str, manifest: Manifest, thorough: bool = False) -> bool:
    """Whether every file of `manifest` is in `output` with its size or, if `thorough`, its checksum."""
    if thorough:
        try:
            verify(output, manifest)
        except CorruptDataError:
            return False
    folders = (storage.join(output, "data", generation) for generation in generations(manifest))
    sizes = {file.url: file.size for url in folders for file in storage.walk(url)}
    return all(sizes.get(storage.join(output, path)) == file.size for path, file in manifest.files.items())


def is_linked(output: str, path: str) -> bool:
    """Whether a symbolic link lies on the way from `output` to `path`, which may then be another dataset's."""
    if not storage.is_local(output):
        return False
    return os.path.realpath(os.path.join(output, path)) != os.path.join(os.path.realpath(output), path)


def claim(output: str, generation: str) -> None:
    """Notes that the files of `generation` are to be deleted from `output` once no manifest needs them."""
    url = storage.join(output, STAGING, generation, "generation")
    if storage.stat(url) is None:
        storage.write(url, b"", durable=True)


class Leftovers(NamedTuple):
    """What can be deleted beside one manifest, by paths within the folder."""

    data: list[str]
    staged: list[str]
    linked: list[str]  # Folders of `data` that are left alone, since they are reached through a link.


def leftovers(output: str, manifest: Manifest, own: str, spares: Callable[[str], bool]) -> Leftovers:
    """Lists staging, and the files of claimed generations that `manifest` does not need.

    Args:
        output: The dataset's folder.
        manifest: The dataset as it is published.
        own: The generation that this command wrote, which is no other dataset's even behind a link.
        spares: Says, by its name, whether a folder of staging belongs to a writer that is still at work.
    """
    staged = [path for path in _staged(output, STAGING) if not spares(path.split("/")[1])]
    claimed = {match[1] for match in map(_CLAIM.fullmatch, staged) if match}
    data, linked = [], []
    for generation in sorted(claimed.difference(replaced(manifest))):
        unlisted = [path for path in _data(output, generation) if path not in manifest.files]
        if unlisted and generation != own and is_linked(output, f"data/{generation}"):
            linked.append(f"data/{generation}")
        else:
            data += unlisted
    return Leftovers(data, staged, linked)


def remove(output: str, unneeded: Leftovers) -> None:
    """Deletes the claims last, so that the next command finishes the work if this one is killed."""
    _remove(output, unneeded.data)
    for generation in {path.split("/")[1] for path in unneeded.data}:
        storage.remove_empty_folders(storage.join(output, "data", generation))
    _remove(output, unneeded.staged)
    storage.remove_empty_folders(storage.join(output, STAGING))


def clear_staging(output: str, name: str) -> None:
    """Removes the folder `name` from the staging of `output`."""
    _remove(output, _staged(output, f"{STAGING}/{name}"))
    storage.remove_empty_folders(storage.join(output, STAGING))


def abandon(output: str, generation: str, keep_claim: bool) -> None:
    """Removes a `generation` from `output`, with its staging. No manifest may name it, now or later.

    With `keep_claim` the next command looks again, and so deletes a file that was still on its way to the store.
    """
    staged = [path for path in _staged(output, f"{STAGING}/{generation}") if not (keep_claim and _CLAIM.match(path))]
    remove(output, Leftovers(_data(output, generation), staged, []))


@contextlib.contextmanager
def clearing_staging(output: str, name: str) -> Iterator[None]:
    """Clears a folder of staging afterwards, if it can: what went wrong before matters more."""
    try:
        yield
    finally:
        with storage.patient(0), contextlib.suppress(OSError, PrebatchError):
            clear_staging(output, name)


def _data(output: str, generation: str) -> list[str]:
    return _ours(output, f"data/{generation}", _paths(output, f"data/{generation}"), _DATA)


def _staged(output: str, folder: str) -> list[str]:
    return _ours(output, STAGING, _paths(output, folder), _STAGED)


def _ours(output: str, top: str, paths: Iterable[str], names: re.Pattern[str]) -> list[str]:
    """Those of `paths` that have one of our names, and lie behind no link below the folder `top`."""
    named = [path for path in paths if names.fullmatch(path)]
    below_top = {storage.parent(path) for path in named} - {top}
    linked = {folder for folder in below_top if is_linked(storage.join(output, top), os.path.relpath(folder, top))}
    return [path for path in named if storage.parent(path) not in linked]


def _paths(output: str, folder: str, depth: int | None = None) -> list[str]:
    return [file.url.removeprefix(output).lstrip("/") for file in storage.walk(storage.join(output, folder), depth)]


def _remove(output: str, paths: Collection[str]) -> None:
    storage.remove_all(storage.join(output, path) for path in paths)
