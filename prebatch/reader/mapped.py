"""Supplies blocks from local files, memory-mapped."""

import collections
import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prebatch.errors import CorruptDataError
from prebatch.format import pages
from prebatch.format.index import SLACK, Index, stored_width
from prebatch.native.gather import PAGE_BYTES, Pages
from prebatch.reader import supply
from prebatch.reader.rows import LocatedRows
from prebatch.threads import Workers, cores

_MAX_MAPPED = 16_384  # By all loops together: each may take two of the 65,530 mappings that Linux allows.
_CACHEABLE_SHARE = 0.5  # Of the machine's memory.
_CORES = cores()
_HUGE_PAGES, _POPULATE_READ = 14, 22  # Linux's numbers for madvise.
_ADVICE_BYTES = 1 << 20  # The kernel reads ahead little more than this for one call.


class _Mapping(NamedTuple):
    data: memoryview
    address: int
    stamp: int  # Differs for a file that was replaced or written to.
    pages: Pages | None


class Checked(NamedTuple):
    """What has passed its checksum. It outlives a loop, so that later loops skip the work.

    It goes by each file's stamp, so that a loop that is still on a replaced file cannot vouch for the new one.
    """

    blocks: np.ndarray  # The stamp with which each passed, or with which its pages took over.
    pages: dict[tuple[int, int], np.ndarray]  # By file and stamp.

    @classmethod
    def none(cls, index: Index) -> "Checked":
        return cls(np.zeros(len(index.length), np.int64), {})


# By owner and file, the oldest first. Each use is one call, which the GIL makes atomic: a lock could be held at a fork.
_mapped: collections.OrderedDict[tuple[int, int], _Mapping] = collections.OrderedDict()
_owners = itertools.count()


class MappedFiles:
    """Maps a split's files as they are needed. Any thread may call it."""

    def __init__(self, index: Index, checked: Checked) -> None:
        self._index = index
        self.passed = checked.blocks
        self._passed_pages = checked.pages
        self._has_pages = any(index.page_tables)
        self._owner = next(_owners)
        self._files: set[int] = set()
        weakref.finalize(self, _unmap, self._owner, self._files)
        # A split that the page cache cannot keep has to be read from disk in every epoch.
        self.stays_cached = index.length.sum() < _CACHEABLE_SHARE * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE

    def get(self, blocks: np.ndarray) -> supply.Blocks:
        index, owner = self._index, self._owner
        files = [_mapped.get((owner, file)) or self._map(file) for file in index.shard[blocks].tolist()]
        starts = index.offset[blocks]
        ends = starts + index.length[blocks] + SLACK
        buffers = [file.data[a:b] for file, a, b in zip(files, starts.tolist(), ends.tolist(), strict=True)]
        stamps = [file.stamp for file in files]
        if self.passed[blocks].tolist() != stamps:
            for block, data, file in zip(blocks.tolist(), buffers, files, strict=True):
                if self.passed[block] != file.stamp and not file.pages:
                    supply.check(index, block, data)
                self.passed[block] = file.stamp
        their_pages = [file.pages for file in files] if self._has_pages else None
        return buffers, their_pages

    def get_current(self, blocks: np.ndarray) -> supply.Blocks:
        """Also notices a file that changed since it was mapped."""
        for file in set(self._index.shard[blocks].tolist()):
            with contextlib.suppress(FileNotFoundError):  # What is mapped stays good.
                mapping = _mapped.get((self._owner, file))
                if mapping and mapping.stamp != _stamp(os.stat(self._index.urls[file])):
                    _mapped.pop((self._owner, file), None)
        return self.get(blocks)

    def advise(self, block: int, advice: int, start: int = 0, size: int | None = None) -> None:
        """Tells the kernel of a block, or of a part of it."""
        file = int(self._index.shard[block])
        mapping = _mapped.get((self._owner, file)) or self._map(file)
        address = mapping.address + int(self._index.offset[block]) + start
        size = int(self._index.length[block]) if size is None else size
        step = _ADVICE_BYTES if advice == mmap.MADV_WILLNEED else size
        for at in range(0, size, step or 1):
            _advise(address + at, min(step, size - at), advice)

    def close(self) -> None:
        _unmap(self._owner, self._files)

    def _map(self, number: int) -> _Mapping:
        url, size = self._index.urls[number], self._index.file_sizes[number]
        stamp, data = _map_file(url)
        if data.size != size:
            raise CorruptDataError(f"{url} is damaged: it has {data.size:,} bytes, not {size:,}.")
        # Reading and mapping 2 MB at a time saves most page faults, but brings in bytes that are needed only later.
        if self.stays_cached:
            _advise(data.address, data.size, _HUGE_PAGES)
        view = memoryview(data).cast("B")
        own_pages = None
        if expected := self._index.page_tables[number]:
            table = memoryview(_map_file(url + pages.SUFFIX)[1]).cast("B")
            pages.check_table(url, data.size, table, expected)
            passed = self._passed_pages.setdefault((number, stamp), np.zeros(len(table) // 8, np.uint8))
            own_pages = Pages(view, table, passed)
        with contextlib.suppress(KeyError):
            while len(_mapped) >= _MAX_MAPPED:
                _mapped.popitem(last=False)
        self._files.add(number)
        return _mapped.setdefault((self._owner, number), _Mapping(view, data.address, stamp, own_pages))


class MappedSupply:
    ahead_bytes = 0

    def __init__(self, index: Index, checked: Checked) -> None:
        self._index = index
        self._files = MappedFiles(index, checked)
        self._loading: dict[int, Future[None]] = {}
        self._workers = Workers(min(8, _CORES))

    def expect(self, blocks: np.ndarray) -> None:
        if self._files.stays_cached:
            blocks = blocks[self._files.passed[blocks] == 0]
        self._loading = {
            block: self._loading.get(block) or self._workers.submit(self._load, block) for block in blocks.tolist()
        }

    def get(self, blocks: np.ndarray) -> supply.Blocks:
        for block in blocks[self._files.passed[blocks] == 0].tolist():
            if block in self._loading:
                self._loading[block].result()
        return self._files.get(blocks)

    def hurry(self, rows: LocatedRows, names: Iterable[str]) -> bool:
        """Asks the disk for just what these rows need, all at once. Page faults would read far more, in turn."""
        index = self._index
        whole: set[int] = set()
        for name in names:
            blocks = index.blocks[name][rows.stored_batches]
            width = None if name in index.ways else stored_width(index.spec[name])
            is_whole = [width is None or not index.page_tables[file] for file in index.shard[blocks].tolist()]
            for block in set(blocks[np.array(is_whole, bool)].tolist()) - whole:
                self._files.advise(block, mmap.MADV_WILLNEED)
                whole.add(block)
            if width and not all(is_whole):
                starts = index.starts[name][rows.stored_batches[rows.source], 0] + rows.within.astype(np.int64) * width
                own = blocks[rows.source]
                first = (index.offset[own] + starts) // PAGE_BYTES * PAGE_BYTES - index.offset[own]
                sizes = -((first - starts - width) // PAGE_BYTES) * PAGE_BYTES
                for block, start, size in dict.fromkeys(zip(own.tolist(), first.tolist(), sizes.tolist(), strict=True)):
                    self._files.advise(block, mmap.MADV_WILLNEED, start, size)
        return True

    def close(self) -> None:
        self._workers.close()
        self._files.close()

    def _load(self, block: int) -> None:
        index = self._index
        if not self._files.stays_cached:
            _read_ahead(index.url(block), int(index.offset[block]), int(index.length[block]))
        if _CORES > 2 and not index.page_tables[index.shard[block]]:
            self._files.get(np.array([block]))
        elif self._files.stays_cached:  # With no core to spare, a checksum here would only slow the gather.
            self._files.advise(block, _POPULATE_READ)


def _map_file(url: str) -> tuple[int, pa.Buffer]:
    try:
        with pa.memory_map(url) as file:  # The mapping outlives the descriptor.
            return _stamp(os.fstat(file.fileno())), file.read_buffer()
    except FileNotFoundError:
        raise supply.missing(url) from None


def _stamp(status: os.stat_result) -> int:
    """Never 0. The change time counts, since a new file may get an old one's inode, and `cp -p` its other time."""
    return hash((status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)) | 1


def _unmap(owner: int, files: set[int]) -> None:
    for file in list(files):
        _mapped.pop((owner, file), None)


def _advise(address: int, size: int, advice: int) -> None:
    """Calls madvise, which older kernels may refuse. Python's own `mmap` would hold a descriptor for every shard."""
    if sys.platform == "linux":
        before = address % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(address - before), ctypes.c_size_t(size + before), advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _read_ahead(path: str, start: int, size: int) -> None:
    """Asks for the whole range at once; page faults alone would fetch it in small pieces, one after another."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            for offset in range(start, start + size, _ADVICE_BYTES):
                length = min(_ADVICE_BYTES, start + size - offset)
                os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_WILLNEED)
