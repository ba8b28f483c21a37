"""A size-capped folder of downloaded stored batches, which processes can share."""

import contextlib
import errno
import fcntl
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import xxhash

from prebatch import storage
from prebatch.errors import UsageError
from prebatch.format.manifest import Manifest
from prebatch.storage.base import FileInfo
from prebatch.storage.local import PARTIAL_SUFFIX

_LEDGER = "prebatch.usage"  # Holds the bytes in use, and is the lock for every change.
_LEDGER_BYTES = 8
_FULL_OR_BROKEN = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)
# A hash of the dataset's address, one of the file's checksum, and the block's checksum. db502f8 named no file.
_OURS = re.compile(rf"[0-9a-f]{{16}}(-[0-9a-f]{{16}}){{1,2}}\.batch(\.\w+{re.escape(PARTIAL_SUFFIX)})?")


class DiskCache:
    """Once full, it keeps what it has of this dataset.

    An epoch reads everything once in a new order, so evicting the least recently used would throw out entries just
    before their turn. Only other datasets' entries make room, and only those unused since this one was opened.
    Opening deletes the entries of files that this version lacks, so that removed rows do not live on here.
    """

    def __init__(self, folder: str, capacity: int, root: str, manifest: Manifest) -> None:
        self._folder = folder
        self._capacity = capacity
        self._prefix = _digest(root)
        paths = {path for split in manifest.splits.values() for path in split.paths()}
        self._digests = {storage.join(root, path): _digest(manifest.files[path].checksum) for path in paths}
        self._has_warned = False
        self._evictable: list[FileInfo] = []
        self._opened_ns = 0
        try:
            with self._locked() as ledger:
                self._evictable = self._recount(ledger)
                self._opened_ns = os.fstat(ledger).st_mtime_ns  # Files' times come from a clock that lags ours.
        except OSError as error:
            if error.errno not in _FULL_OR_BROKEN:
                raise UsageError(f"Cannot use {folder} as cache_dir: {error}.") from None
            self._warn(error)

    def get_into(self, url: str, checksum: int, buffer: Any) -> bool:
        """Whether an entry of just that size filled the buffer. The caller checks what it gets."""
        try:
            with open(self._path(url, checksum), "rb") as file:
                is_filled = file.readinto(buffer) == memoryview(buffer).nbytes and not file.read(1)
        except OSError:
            return False
        with contextlib.suppress(OSError):
            os.utime(self._path(url, checksum))
        return is_filled

    def put(self, url: str, checksum: int, data: Any) -> None:
        path = self._path(url, checksum)
        size = memoryview(data).nbytes
        try:
            with self._locked() as ledger:
                if not _read(ledger):  # The folder was emptied, or the disk had no room for the ledger.
                    self._recount(ledger)
                used = _read(ledger) - _remove(path)  # A damaged copy, or another process's of a moment ago.
                while used + size > self._capacity and self._evictable:
                    info = storage.stat(self._evictable.pop().url)
                    if info and info.mtime_ns < self._opened_ns:
                        used -= _remove(info.url)
                try:
                    if used + size <= self._capacity:
                        _write(ledger, used + size)  # First, so that a crash errs on the side of the cap.
                        storage.write(path, data)
                        used += size
                finally:
                    _write(ledger, used)
        except OSError as error:
            self._warn(error)

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"Cannot add to the cache in {self._folder}: {error}. Reading goes on.", stacklevel=1)

    def _path(self, url: str, checksum: int) -> str:
        return storage.join(self._folder, f"{self._prefix}-{self._digests[url]}-{checksum:016x}.batch")

    def _recount(self, ledger: int) -> list[FileInfo]:
        """Corrects the ledger, comes down to the cap, and lists other datasets' entries, the oldest last."""
        entries = []
        current = set(self._digests.values())
        for file in storage.walk(self._folder, depth=1):
            if _OURS.fullmatch(storage.name(file.url)):
                # Writers hold the lock, so that of a partial file has died.
                if file.url.endswith(PARTIAL_SUFFIX) or self._is_outdated(file, current):
                    storage.remove(file.url)
                else:
                    entries.append(file)
        entries.sort(key=lambda file: (self._is_own(file), file.mtime_ns), reverse=True)
        used = _LEDGER_BYTES + sum(file.size for file in entries)
        while used > self._capacity and entries:
            used -= _remove(entries.pop().url)
        _write(ledger, used)
        return [file for file in entries if not self._is_own(file)]

    def _is_outdated(self, file: FileInfo, current: set[str]) -> bool:
        """An entry that names no file is too: nothing reads it, and it may hold removed rows."""
        dataset, *of_file, _ = storage.name(file.url).split("-")
        return not of_file or (dataset == self._prefix and of_file[0] not in current)

    def _is_own(self, file: FileInfo) -> bool:
        return storage.name(file.url).startswith(self._prefix)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        os.makedirs(self._folder, exist_ok=True)
        ledger = os.open(storage.join(self._folder, _LEDGER), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            fcntl.flock(ledger, fcntl.LOCK_UN)  # Closing would not do it if a forked child holds a copy.
            os.close(ledger)


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def _read(ledger: int) -> int:
    return int.from_bytes(os.pread(ledger, _LEDGER_BYTES, 0), "little")


def _write(ledger: int, used: int) -> None:
    os.pwrite(ledger, max(used, _LEDGER_BYTES).to_bytes(_LEDGER_BYTES, "little"), 0)


def _remove(path: str) -> int:
    """Gives the bytes freed."""
    info = storage.stat(path)
    storage.remove(path)
    return info.size if info else 0
