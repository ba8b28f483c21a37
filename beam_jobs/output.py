"""Looks after the output folder: who may write to it, what may be replaced, and what is cleared away."""

import contextlib
import dataclasses
import fcntl
import os
import re
from collections.abc import Iterator

from beam_jobs.job import STAGING, Job
from prebatch import manifest as manifests
from prebatch import storage
from prebatch.errors import CorruptDataError, NoDatasetError, PrebatchError, UsageError
from prebatch.manifest import Manifest
from prebatch.verify import verify

# Only files with names that we give are ever deleted.
_PARTIAL = r"(\.[0-9a-f]{12}\.partial)?"
_STAGED = re.compile(
    rf"{STAGING}/[0-9a-f]{{32}}/(\d+-\d+\.(rows|ledger)|[\w.-]+\.heartbeat|plan\.jsonl|go|failure|transform/.+){_PARTIAL}"
)
_DATA = re.compile(
    rf"data/(?P<generation>[0-9a-f]{{32}})/([\w.-]+-\d+-of-\d+\.arrow|[\w-]+\.index|quarantine\.jsonl|transform/.+){_PARTIAL}"
)
_UNFINISHED_MANIFEST = re.compile(r"manifest\.json\.[0-9a-f]{12}\.partial")


@contextlib.contextmanager
def locked(output: str) -> Iterator[None]:
    """Keeps other builds out of a local folder. The lock ends with the process, however that ends."""
    if not storage.is_local(output):
        yield
        return
    if os.path.exists(output) and not os.path.isdir(output):
        raise UsageError(f"--output must be a folder, but {output} is a file.")
    is_new = not os.path.exists(output)
    os.makedirs(output, exist_ok=True)
    descriptor = os.open(output, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_new = False
            raise PrebatchError(
                f"Another build is writing to {output}. Wait for it, or choose another --output."
            ) from None
        except OSError:
            pass  # Some network file systems cannot lock a folder. `publish` still refuses to replace another's work.
        yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                os.rmdir(output)  # Succeeds only if the build left nothing.
        os.close(descriptor)


def current(output: str, overwrite: bool = False) -> Manifest | None:
    """The dataset that is there now."""
    try:
        return manifests.read(output)
    except NoDatasetError:
        return None
    except CorruptDataError as error:
        if overwrite:
            return None
        raise UsageError(f"{error} Pass --overwrite to replace it.") from None


def is_whole(output: str, manifest: Manifest, thorough: bool) -> bool:
    """Whether every file has its size or, if `thorough`, its checksum. If not, the same build mends them."""
    if thorough:
        try:
            verify(output, manifest)
        except CorruptDataError:
            return False
    sizes = {file.url: file.size for file in storage.walk(storage.join(output, "data", manifest.fingerprint))}
    return all(sizes.get(storage.join(output, path)) == file.size for path, file in manifest.files.items())


def publish(job: Job, manifest: Manifest) -> None:
    there = current(job.output, overwrite=True)
    if there and there.fingerprint not in (job.replaces, job.fingerprint):
        raise PrebatchError(f"Another build published to {job.output} meanwhile. Pass --overwrite to replace it.")
    previous = there and (
        there.provenance.get("previous") if there.fingerprint == job.fingerprint else there.fingerprint
    )
    manifests.write(job.output, dataclasses.replace(manifest, provenance={**manifest.provenance, "previous": previous}))


def clear_run(job: Job) -> None:
    """Removes one launch's signals, and keeps its staged rows for the next."""
    _remove(job.output, f"{STAGING}/{job.run}", _STAGED)
    storage.remove_empty_folders(storage.join(job.output, STAGING))


def clear(output: str, manifest: Manifest) -> None:
    """Removes staging and older generations. The one before this stays, for readers that are still on it."""
    _remove(output, STAGING, _STAGED)
    for path in _paths(output, "data"):
        match = _DATA.fullmatch(path)
        if match and path not in manifest.files and match["generation"] != manifest.provenance.get("previous"):
            storage.remove(storage.join(output, path))
    for file in storage.walk(output, depth=1):
        if _UNFINISHED_MANIFEST.fullmatch(storage.name(file.url)):
            storage.remove(file.url)
    for folder in (STAGING, "data"):
        storage.remove_empty_folders(storage.join(output, folder))


def _paths(output: str, folder: str) -> list[str]:
    return [file.url.removeprefix(output).lstrip("/") for file in storage.walk(storage.join(output, folder))]


def _remove(output: str, folder: str, ours: re.Pattern[str]) -> None:
    for path in filter(ours.fullmatch, _paths(output, folder)):
        storage.remove(storage.join(output, path))
