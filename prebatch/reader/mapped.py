"""Supplies stored batches from local shards, memory-mapped."""

import ctypes
import functools
import mmap
import os
import sys
import threading
from concurrent.futures import Future

import numpy as np
import pyarrow as pa

from prebatch.errors import CorruptDataError
from prebatch.format.index import SLACK, Index
from prebatch.reader import supply
from prebatch.threads import Workers, cores

_MAX_MAPPED = 16_384  # Linux allows a process 65,530 mappings.
_CACHEABLE_SHARE = 0.5  # Of the machine's memory.
_CORES = cores()
_HUGE_PAGES, _POPULATE_READ = 14, 22  # Linux's numbers for madvise.
_ADVICE_BYTES = 1 << 20  # The kernel reads ahead little more than this for one call.


class Checked:
    """Which stored batches have passed their checksum. It outlives a loop, so later loops skip the work."""

    def __init__(self, index: Index) -> None:
        self.passed = np.zeros(len(index), bool)
        self.versions: dict[int, tuple[int, int]] = {}  # By shard: the inode and time for which that holds.


class MappedSupply:
    ahead_bytes = 0

    def __init__(self, index: Index, checked: Checked) -> None:
        self._index = index
        self._checked = checked
        self._mapped: dict[int, pa.Buffer] = {}
        self._lock = threading.Lock()
        self._loading: dict[int, Future[None]] = {}
        self._workers = Workers(min(8, _CORES))
        # A split that the page cache cannot keep has to be read from disk in every epoch.
        self._stays_cached = index.length.sum() < _CACHEABLE_SHARE * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE

    def expect(self, stored_batches: np.ndarray) -> None:
        if self._stays_cached:
            stored_batches = stored_batches[~self._checked.passed[stored_batches]]
        self._loading = {
            number: self._loading.get(number) or self._workers.submit(self._load, number)
            for number in stored_batches.tolist()
        }

    def get(self, stored_batches: np.ndarray) -> list[pa.Buffer]:
        index, mapped = self._index, self._mapped
        places = zip(
            index.shard[stored_batches].tolist(),
            index.offset[stored_batches].tolist(),
            (index.length[stored_batches] + SLACK).tolist(),
            strict=True,
        )
        buffers = [(mapped.get(shard) or self._map(shard)).slice(start, size) for shard, start, size in places]
        for number in stored_batches[~self._checked.passed[stored_batches]].tolist():
            if number in self._loading:
                self._loading[number].result()
            self._check(number)
        return buffers

    def close(self) -> None:
        self._workers.close()
        self._mapped.clear()

    def _load(self, number: int) -> None:
        index = self._index
        if not self._stays_cached:
            _read_ahead(index.urls[index.shard[number]], int(index.offset[number]), int(index.length[number]))
        if _CORES > 2:
            self._check(number)
        elif self._stays_cached:  # With no core to spare, a checksum here would only slow the gather.
            _advise(self._bytes(number), _POPULATE_READ)

    def _check(self, number: int) -> None:
        data = self._bytes(number)
        if not self._checked.passed[number]:
            supply.check(self._index, number, data)
            self._checked.passed[number] = True

    def _bytes(self, number: int) -> pa.Buffer:
        index = self._index
        return self._map(int(index.shard[number])).slice(int(index.offset[number]), int(index.length[number]))

    def _map(self, shard: int) -> pa.Buffer:
        with self._lock:
            if shard in self._mapped:
                return self._mapped[shard]
            url, size = self._index.urls[shard], self._index.file_sizes[shard]
            try:
                found = os.stat(url)
                with pa.memory_map(url) as file:  # The mapping outlives the descriptor.
                    data = file.read_buffer()
            except FileNotFoundError:
                raise CorruptDataError(f"{url} is missing. Copy the file again, or rebuild.") from None
            if data.size != size:
                raise CorruptDataError(f"{url} is damaged: it has {data.size:,} bytes, not {size:,}.")
            # Reading and mapping 2 MB at a time saves most page faults, but brings in bytes that are needed only later.
            if self._stays_cached:
                _advise(data, _HUGE_PAGES)
            version = found.st_ino, found.st_mtime_ns
            if self._checked.versions.setdefault(shard, version) != version:
                self._checked.passed[self._index.shard == shard] = False
                self._checked.versions[shard] = version
            if len(self._mapped) >= _MAX_MAPPED:
                del self._mapped[next(iter(self._mapped))]
            self._mapped[shard] = data
            return data


def _advise(mapping: pa.Buffer, advice: int) -> None:
    """Calls madvise, which older kernels may refuse. Python's own `mmap` would hold a descriptor for every shard."""
    if sys.platform == "linux":
        before = mapping.address % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(mapping.address - before), ctypes.c_size_t(mapping.size + before), advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _read_ahead(path: str, start: int, size: int) -> None:
    """Asks for the whole range at once; page faults alone would fetch it in small pieces, one after another."""
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb", buffering=0) as file:
            for offset in range(start, start + size, _ADVICE_BYTES):
                length = min(_ADVICE_BYTES, start + size - offset)
                os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_WILLNEED)
