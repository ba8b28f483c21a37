"""Reads parts of blocks: one column of a stored batch, or of one row."""

import functools
import threading

import numpy as np

from prebatch import storage
from prebatch.errors import CorruptDataError
from prebatch.format import pages
from prebatch.format.index import Index, stored_width
from prebatch.reader import supply
from prebatch.reader.arrays import item_bytes
from prebatch.reader.gather import Cells
from prebatch.reader.rows import LocatedRows

_TABLES = 256  # Of the shards that were read last. One of 256 MB has a table of 128 KB.
_VALUE_BYTES = 64  # A guess at a string's size, so that the values usually come with their offsets.


class Ranges:
    """What it reads is checked where the shard has a table of pages, and otherwise not."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._table = functools.lru_cache(_TABLES)(pages.read_table)
        self._locks: dict[str, threading.Lock] = {}  # By shard, so that one thread fetches its table for all.

    def column(self, name: str, rows: LocatedRows) -> Cells:
        """One column of rows that are of one stored batch and in stored order."""
        data, starts = self.holding(name, rows)
        return Cells(self._index, name, rows, [data], starts[None], self._index.spec[name])

    def holding(self, name: str, rows: LocatedRows) -> tuple[memoryview, np.ndarray]:
        """Just the bytes that hold such rows, and where in them the column would start, as in `Index.starts`."""
        index = self._index
        number = rows.stored_batches[rows.source[0]]
        column = self._index.spec[name]
        block = int(index.blocks[name][number])
        starts = index.starts[name][number].astype(np.int64)
        low = int(rows.within[0])
        high = int(rows.within[-1]) + 1
        width = stored_width(column)
        if width is not None:
            first = int(starts[0]) + low * width
            data = self.read(block, first, first + (high - low) * width)
            return data, starts - first
        first = int(starts[0])
        values = int(starts[1])
        size = 4 * (high + 1)
        data = self.read(block, first, max(values + high * _VALUE_BYTES, first + size))
        begin, end = (item_bytes(column) * int.from_bytes(data[4 * at : 4 * at + 4], "little") for at in (low, high))
        if values >= first and values + end <= first + len(data):
            return data, starts - first
        data = memoryview(b"".join([data[:size], self.read(block, values + begin, values + end)]))
        return data, np.array([0, size - begin])

    def read(self, block: int, start: int, stop: int) -> memoryview:
        """The result is short where the block ends first."""
        index = self._index
        file = self._index.shard[block]
        url = index.urls[file]
        size = int(index.file_sizes[file])
        offset = int(index.offset[block])
        start += offset
        stop = offset + min(stop, int(index.length[block]))
        if stop <= start:
            return memoryview(b"")
        try:
            if expected := index.page_tables[file]:
                with self._locks.setdefault(url, threading.Lock()):
                    table = self._table(url, size, expected)
                return pages.read_range(url, size, table, start, stop)
            data = storage.read(url, start, stop - start)
        except FileNotFoundError as error:
            raise supply.missing(error.filename or url) from None
        if len(data) != stop - start:
            raise CorruptDataError(f"{url} is damaged: it is shorter than was written. Copy it again, or rebuild.")
        return memoryview(data)
