"""Copies scattered rows of stored batches into fresh arrays: the one copy that an example costs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prebatch.errors import CorruptDataError
from prebatch.format import codecs
from prebatch.format.columns import BYTES, STRING, Column
from prebatch.format.index import SLACK, Index, distinct
from prebatch.threads import Workers

_SMALL_ROW_BYTES = 16 << 10  # Smaller rows are mostly Python's work, for which threads would only queue.
_NARROW_BYTES = 256  # Columns up to this wide are copied for many steps in one call.
_EXPANSION = 10  # A guess at decoded bytes to a stored one, for rows of no fixed size.


class Decoders(Workers):
    """Threads that start only when a column has a codec."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._count = count

    def run(self, work: Callable[[range], None], rows: int, row_bytes: int) -> None:
        """Calls `work` on parts of `range(rows)`."""
        if self._count == 1 or row_bytes < _SMALL_ROW_BYTES:
            work(range(rows))
        else:
            parts = min(2 * self._count, rows)
            list(self.map(work, (range(rows * part // parts, rows * (part + 1) // parts) for part in range(parts))))


class Rows:
    """Some rows of a split, and the stored batches that hold them."""

    def __init__(self, index: Index, rows: np.ndarray) -> None:
        owners = index.locate(rows)
        self.stored_batches, self._source = distinct(owners)
        self._index = index
        self._within = rows - index.first_row[owners]
        self._starts = index.buffers[self.stored_batches].take(self._source, axis=0)

    def gather(self, name: str, buffers: Sequence[pa.Buffer], decoders: Decoders, size: int) -> Iterator[np.ndarray]:
        """One column, `size` rows at a time. `buffers` hold `stored_batches`, each with `SLACK` bytes after it."""
        column, slot = self._index.spec[name], self._index.slots[name]
        starts = range(0, len(self._source), size)
        if column.is_fixed_width:
            width = column.row_bytes
            views = self._views(buffers, slot, width, width)
            if width <= _NARROW_BYTES:
                whole = _copy(views, width)
                parts = (whole[start : start + size] for start in starts)
            else:
                parts = (_copy(views.slice(start, size), width) for start in starts)
            yield from (part.view(column.dtype).reshape(len(part), *column.shape) for part in parts)
            return
        item = 1 if column.codec or column.dtype in (STRING, BYTES) else np.dtype(column.dtype).itemsize
        bounds = _copy(self._views(buffers, slot, 4, 8), 8).view("<i4") * item + self._starts[:, slot + 1, None]
        sources = [memoryview(buffer).cast("B") for buffer in buffers]
        for start in starts:
            places = zip(
                self._source[start : start + size].tolist(), bounds[start : start + size].tolist(), strict=True
            )
            values = [sources[i][a:b] for i, (a, b) in places]
            yield self._decode(name, values, start, decoders) if column.codec else _objects(column, values)

    def _decode(self, name: str, frames: list[memoryview], first: int, decoders: Decoders) -> np.ndarray:
        column = self._index.spec[name]
        if column.is_numeric:
            row_bytes = column.row_bytes
            rows = codecs.empty((len(frames), *column.shape), column.dtype)
            decode_into = codecs.row_decoder(column)

            def fill(row: int) -> None:
                decode_into(frames[row], rows[row, ...])

        else:
            row_bytes = _EXPANSION * sum(map(len, frames)) // len(frames)
            rows = np.empty(len(frames), object)
            decode, convert = codecs.value_decoder(column), _converter(column)

            def fill(row: int) -> None:
                rows[row] = convert(decode(frames[row]))

        def fill_all(part: range) -> None:
            for row in part:
                try:
                    fill(row)
                except ValueError as error:
                    raise self._undecodable(name, first + row, error) from None

        decoders.run(fill_all, len(frames), row_bytes)
        return rows

    def _undecodable(self, name: str, row: int, error: ValueError) -> CorruptDataError:
        index, owner = self._index, self.stored_batches[self._source[row]]
        position = index.first_row[owner] + self._within[row]
        return CorruptDataError(
            f"{index.urls[index.shard[owner]]} is damaged: {name!r} of row {position} "
            f"does not decode as {index.spec[name]}: {error}. Rebuild the dataset."
        )

    def _views(self, buffers: Sequence[pa.Buffer], slot: int, stride: int, width: int) -> pa.Array:
        """Points at `width` bytes of each row."""
        views = np.zeros((len(self._source), 4), np.int32)
        views[:, 0] = max(width, SLACK)  # A view of 12 bytes or fewer would hold its value inline.
        views[:, 2] = self._source
        views[:, 3] = self._starts[:, slot] + self._within * stride
        return pa.Array.from_buffers(pa.binary_view(), len(views), [None, pa.py_buffer(views), *buffers])


def _copy(views: pa.Array, width: int) -> np.ndarray:
    """What the views point at, as uint8 [rows, width].

    Arrow's cast from binary views is a gather from many buffers in one call. It holds no GIL, so a busy
    training thread cannot stall it row by row, and its allocator reuses the pages of dropped batches.
    """
    packed = np.ndarray((len(views), max(width, SLACK)), np.uint8, views.cast(pa.large_binary()).buffers()[2])
    return packed if width >= SLACK else packed[:, :width].copy()


def blank(column: Column, count: int) -> np.ndarray:
    """`count` rows of padding."""
    if column.is_numeric:
        return np.zeros((count, *column.shape), column.dtype)
    if column.codec == codecs.ORIGINAL:
        return np.fromiter((np.zeros((1, 1, 3), np.uint8) for _ in range(count)), object, count)
    return _objects(column, [memoryview(b"")] * count)


def _objects(column: Column, values: list[memoryview]) -> np.ndarray:
    return np.fromiter(map(_converter(column), values), object, len(values))


def _converter(column: Column) -> Callable[[Any], Any]:
    """Makes a row's value from its bytes, for a column whose rows do not stack."""
    if column.codec == codecs.ORIGINAL:
        return np.asarray
    if column.dtype == STRING:
        return lambda value: str(value, "utf-8")
    if column.dtype == BYTES:
        return bytes
    return lambda value: np.frombuffer(value, column.dtype).copy()
