"""Reads a bounded part of a split: a few whole rows, and narrow columns of many stored batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from prebatch import storage, threads
from prebatch.errors import CorruptDataError
from prebatch.format import codecs
from prebatch.format.columns import STRING, Column
from prebatch.format.index import SLACK, Index
from prebatch.format.manifest import Manifest
from prebatch.reader import gather, supply

T = TypeVar("T")

ROW_BYTES = 256 << 20  # Of stored batches, read whole for one set of example rows.
SCAN_ROWS = 2_000_000
SCAN_BYTES = 64 << 20
SCAN_BATCHES_LOCAL = 50_000  # All of ImageNet.
SCAN_BATCHES_REMOTE = 2_000  # Each is a request.
_KEY_BATCHES = 400
_KEYS = 1_600
_KEY_BYTES = 1_024
_GAP_BYTES = 16 << 10  # Columns this close together come in one read.
_THREADS = 32


class Scan(NamedTuple):
    positions: np.ndarray  # In the stored split, rising.
    columns: dict[str, np.ndarray]


class Survey:
    def __init__(self, root: str, manifest: Manifest, split: str) -> None:
        self._index = storage.checked(root, lambda: Index(root, manifest, split))
        self._is_local = storage.is_local(root)

    def spread(self, count: int) -> list[int]:
        """Positions of `count` rows, from a few stored batches that span the split."""
        index = self._index
        batches = self._spaced(max(4, -(-count * len(index) // int(index.rows.sum()))))
        each = -(-count // len(batches))
        return [int(index.first_row[at]) + row for at in batches for row in range(min(each, index.rows[at]))][:count]

    def rows(self, positions: Sequence[int]) -> Iterator[dict[str, Any]]:
        """Whole rows from checked stored batches, one at a time. It leaves out those that `ROW_BYTES` cannot cover."""
        index, decoders, left = self._index, gather.Decoders(1), ROW_BYTES
        held: dict[int, pa.Buffer] = {}
        for name, column in index.spec.items():
            codecs.require(name, column)
        for position in positions:
            located = gather.Rows(index, np.array([position]))
            (number,) = located.stored_batches.tolist()
            if number not in held:
                if index.length[number] > left:
                    continue
                left -= int(index.length[number])
                held[number] = self._checked(number)
            yield {name: next(located.gather(name, [held[number]], decoders, 1))[0] for name in index.spec}

    def scan(self, names: Sequence[str]) -> Scan:
        """Fixed-width columns, of every stored batch if the limits allow, or else of evenly spaced ones."""
        index = self._index
        row_bytes = sum(index.spec[name].row_bytes for name in names)
        most_rows = min(SCAN_ROWS, SCAN_BYTES // max(row_bytes, 1))
        most = SCAN_BATCHES_LOCAL if self._is_local else SCAN_BATCHES_REMOTE
        batches = self._spaced(min(most, most_rows // int(index.rows.max())) if names else 0)
        if not batches:
            return Scan(np.arange(0), {})
        pieces = zip(*self._each(lambda number: self._columns(number, names), batches), strict=True)
        columns = {name: _array(index.spec[name], parts) for name, parts in zip(names, pieces, strict=True)}
        positions = np.concatenate([index.first_row[at] + np.arange(index.rows[at]) for at in batches])
        return Scan(positions, columns)

    def keys(self) -> dict[int, str]:
        """Some keys, by position, from all along the split."""
        if self._index.spec.get("key") != Column(STRING):
            return {}
        batches = self._spaced(_KEY_BATCHES)
        found = self._each(lambda number: self._keys(number, _KEYS // len(batches)), batches)
        return dict(itertools.chain.from_iterable(found))

    def _spaced(self, count: int) -> list[int]:
        filled = np.flatnonzero(self._index.rows)
        return filled[np.linspace(0, len(filled) - 1, min(count, len(filled))).round().astype(int)].tolist()

    def _each(self, read: Callable[[int], T], batches: list[int]) -> Iterator[T]:
        size = -(-len(batches) // _THREADS)
        parts = (batches[at : at + size] for at in range(0, len(batches), size))
        return itertools.chain.from_iterable(threads.mapped(lambda part: list(map(read, part)), parts, _THREADS))

    def _columns(self, number: int, names: Sequence[str]) -> list[bytes]:
        index = self._index
        starts = [int(index.buffers[number, index.slots[name]]) for name in names]
        sizes = [int(index.rows[number]) * index.spec[name].row_bytes for name in names]
        spans = list(zip(starts, sizes, strict=True))
        first, end = min(starts), max(map(sum, spans))
        if end - first > sum(sizes) + _GAP_BYTES:
            return [self._read(number, start, size) for start, size in spans]
        data = self._read(number, first, end - first)
        return [data[start - first : start - first + size] for start, size in spans]

    def _keys(self, number: int, count: int) -> list[tuple[int, str]]:
        index = self._index
        rows, slot = int(index.rows[number]), index.slots["key"]
        ends_at, values_at = index.buffers[number, slot : slot + 2].tolist()
        ends = np.frombuffer(self._read(number, ends_at, 4 * (rows + 1)), "<i4").tolist()
        if ends != sorted(ends) or ends[0] < 0 or values_at + ends[-1] > index.length[number]:
            raise self._damaged(number, "its keys are out of bounds")
        values = self._read(number, values_at, min(ends[-1], rows * _KEY_BYTES))
        return [
            (int(index.first_row[number]) + row, values[ends[row] : ends[row + 1]].decode(errors="replace"))
            for row in range(0, rows, -(-rows // count))
        ]

    def _checked(self, number: int) -> pa.Buffer:
        def read() -> pa.Buffer:
            data = pa.py_buffer(self._read(number, 0, int(self._index.length[number]) + SLACK))
            supply.check(self._index, number, data)
            return data

        return storage.checked(self._url(number), read)

    def _read(self, number: int, start: int, size: int) -> bytes:
        try:
            data = storage.read(self._url(number), int(self._index.offset[number]) + start, size)
        except FileNotFoundError:
            raise CorruptDataError(f"{self._url(number)} is missing. Copy the file again, or rebuild.") from None
        if len(data) != size:
            raise self._damaged(number, "it is shorter than was written")
        return data

    def _url(self, number: int) -> str:
        return self._index.urls[self._index.shard[number]]

    def _damaged(self, number: int, how: str) -> CorruptDataError:
        return CorruptDataError(f"{self._url(number)} is damaged: {how}. Copy the file again, or rebuild.")


def _array(column: Column, parts: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(parts), column.dtype).reshape(-1, *column.shape)
