"""Checks every byte of a dataset against its manifest."""

import contextlib
from collections.abc import Callable

import xxhash

from prebatch import storage, threads
from prebatch.errors import CorruptDataError
from prebatch.format.index import Index
from prebatch.format.manifest import Manifest, StoredFile

_FILES_NAMED = 5


def verify(root: str, manifest: Manifest, on_checked: Callable[[int], object] | None = None) -> None:
    """Raises `CorruptDataError`, naming the damaged files. `on_checked` gets each finished file's size."""

    def fault(path: str) -> str | None:
        url = storage.join(root, path)
        expected = manifest.files[path]
        try:
            storage.checked(url, lambda: _check_file(url, expected))
        except CorruptDataError as error:
            return str(error)
        finally:
            if on_checked:
                on_checked(expected.size)
        return None

    faults = [problem for problem in threads.mapped(fault, manifest.files, min(16, 2 * threads.cores())) if problem]
    if faults:
        more = f"; and {len(faults) - _FILES_NAMED} more" if len(faults) > _FILES_NAMED else ""
        raise CorruptDataError(f"{'; '.join(faults[:_FILES_NAMED])}{more}. Copy again, or rebuild.")
    segments = {repr(each): each for split in manifest.splits.values() for each in split.all_segments()}
    for segment in segments.values():
        Index.read(root, manifest, [segment], segment.all_columns)


def _check_file(url: str, expected: StoredFile) -> None:
    digest = xxhash.xxh3_64()
    size = 0
    try:
        with contextlib.closing(storage.read_chunks(url)) as chunks:
            for chunk in chunks:
                digest.update(chunk)
                size += len(chunk)
                if size > expected.size:
                    break
    except FileNotFoundError:
        raise CorruptDataError(f"{url} is missing") from None
    if size != expected.size:
        raise CorruptDataError(f"{url} is damaged: it has {size:,} bytes, not {expected.size:,}")
    if digest.hexdigest() != expected.checksum:
        raise CorruptDataError(f"{url} is damaged: its checksum differs")
