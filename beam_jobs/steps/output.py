"""Looks after the output folder: who may write to it, what may be replaced, and what is cleared away."""

import dataclasses
import re
from collections.abc import Container

from beam_jobs.steps.job import STAGING, Job
from prebatch import storage, threads
from prebatch.errors import CorruptDataError, NoDatasetError, PrebatchError, UsageError
from prebatch.format import manifest as manifests
from prebatch.format.manifest import Manifest
from prebatch.format.verify import verify

_DELETES_AT_ONCE = 16

# Only files with names that we give are ever deleted.
_PARTIAL = r"(\.[0-9a-f]{12}\.partial)?"
_STAGED = re.compile(
    rf"{STAGING}/[0-9a-f]{{32}}/(\d+-\d+\.(rows|ledger)|[\w.-]+\.heartbeat|plan\.jsonl|go|failure|generation|transform/.+){_PARTIAL}"
)
_DATA = re.compile(
    rf"data/[0-9a-f]{{32}}/([\w.-]+-\d+-of-\d+\.arrow|[\w-]+\.index|quarantine\.jsonl|transform/.+){_PARTIAL}"
)
_CLAIM = re.compile(rf"{STAGING}/([0-9a-f]{{32}})/generation")
_UNFINISHED_MANIFEST = re.compile(r"manifest\.json\.[0-9a-f]{12}\.partial")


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


def claim(output: str, fingerprint: str) -> None:
    """Notes that a generation's files are this folder's own, to delete once no manifest needs them."""
    storage.write(storage.join(output, STAGING, fingerprint, "generation"), b"")


def publish(job: Job, manifest: Manifest) -> None:
    there = current(job.output, overwrite=True)
    if there and there.fingerprint not in (job.replaces, job.fingerprint):
        raise PrebatchError(f"Another build published to {job.output} meanwhile. Pass --overwrite to replace it.")
    previous = there.provenance.get("previous") if there else None
    if there and there.fingerprint != job.fingerprint:
        if previous:
            claim(job.output, previous)
        previous = there.fingerprint
    manifests.write(job.output, dataclasses.replace(manifest, provenance={**manifest.provenance, "previous": previous}))


def clear_run(job: Job) -> None:
    """Removes one launch's signals, and keeps its staged rows for the next."""
    _remove(job.output, f"{STAGING}/{job.run}", _STAGED)
    storage.remove_empty_folders(storage.join(job.output, STAGING))


def clear(output: str, manifest: Manifest) -> None:
    """Removes staging and older generations. The one before this stays, for readers that are still on it."""
    claimed = {claim[1] for claim in map(_CLAIM.fullmatch, _paths(output, STAGING)) if claim}
    for generation in claimed - {manifest.provenance.get("previous")}:
        _remove(output, f"data/{generation}", _DATA, keep=manifest.files)
    _remove(output, STAGING, _STAGED)
    for file in storage.walk(output, depth=1):
        if _UNFINISHED_MANIFEST.fullmatch(storage.name(file.url)):
            storage.remove(file.url)


def _paths(output: str, folder: str) -> list[str]:
    return [file.url.removeprefix(output).lstrip("/") for file in storage.walk(storage.join(output, folder))]


def _remove(output: str, folder: str, ours: re.Pattern[str], keep: Container[str] = ()) -> None:
    urls = [storage.join(output, path) for path in _paths(output, folder) if ours.fullmatch(path) and path not in keep]
    list(threads.mapped(storage.remove, urls, _DELETES_AT_ONCE))
    storage.remove_empty_folders(storage.join(output, folder))
