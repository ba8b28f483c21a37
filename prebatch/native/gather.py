"""Finds and copies scattered rows. Each function runs its kernel in gather.c, or else the NumPy code that defines it.

All raise ValueError where a row would lie outside its buffer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

_INLINE_BYTES = 16  # Arrow holds a shorter value in its view, so the twin reads at least this many.


class Spans(NamedTuple):
    """Row `i` is `size[i]` bytes of `buffers[source[i]]`, from `begin[i]`."""

    buffers: Sequence[Any]
    source: np.ndarray  # int32
    begin: np.ndarray  # int64
    size: np.ndarray  # int64

    def views(self) -> list[memoryview]:
        buffers = [memoryview(buffer) for buffer in self.buffers]
        places = zip(self.source.tolist(), self.begin.tolist(), (self.begin + self.size).tolist(), strict=True)
        return [buffers[source][begin:end] for source, begin, end in places]


def locate(first_row: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The stored batches that hold `rows`, in order of first use; each row's place in that list; and in its batch."""
    owners = np.searchsorted(first_row, rows, side="right") - 1
    if len(rows) and owners.min() < 0:
        raise ValueError("a row is out of bounds")
    distinct, first_use, places = np.unique(owners, return_index=True, return_inverse=True)
    by_use = np.argsort(first_use)
    return distinct[by_use], np.argsort(by_use).astype(np.int32)[places], (rows - first_row[owners]).astype(np.int32)


def copy_rows(buffers: Sequence[Any], starts: np.ndarray, source: np.ndarray, within: np.ndarray, out: Any) -> None:
    """Fills uint8 `out[i]` with row `within[i]` of those that begin at `starts[source[i]]` in `buffers[source[i]]`."""
    width = out.shape[1]
    begin = starts[source] + within.astype(np.int64) * width
    _check(Spans(buffers, source, begin, np.full(len(source), width)))
    read = max(width, _INLINE_BYTES)
    if not out.size:
        return
    if (begin + read > _lengths(buffers)[source]).any():
        buffers = [bytes(buffer) + bytes(read) for buffer in buffers]
    # Arrow's cast from binary views is a gather from many buffers in one call, and holds no GIL.
    views = np.zeros((len(source), 4), np.int32)
    views[:, 0], views[:, 2], views[:, 3] = read, source, begin
    array = pa.Array.from_buffers(pa.binary_view(), len(views), [None, *map(pa.py_buffer, (views, *buffers))])
    out[:] = np.ndarray((len(views), read), np.uint8, array.cast(pa.large_binary()).buffers()[2])[:, :width]


def spans(buffers: Sequence[Any], starts: np.ndarray, source: np.ndarray, within: np.ndarray, item: int) -> Spans:
    """Rows of varying width. `starts` has, for each buffer, where its int32 offsets and its values of `item` begin."""
    offsets = np.empty((len(source), 2, 4), np.uint8)
    copy_rows(buffers, starts[:, 0], source, within, offsets[:, 0])
    copy_rows(buffers, starts[:, 0] + 4, source, within, offsets[:, 1])
    first, last = offsets.view("<i4")[..., 0].astype(np.int64).T
    if (first < 0).any():
        raise ValueError("a row is out of bounds")
    return _check(Spans(buffers, source, starts[source, 1] + first * item, (last - first) * item))


def copy_spans(rows: Spans, places: np.ndarray, out: np.ndarray) -> None:
    """Copies each row to byte `places[i]` of the flat uint8 `out`."""
    _check(Spans([out], np.zeros(len(places), np.int32), places, _check(rows).size))
    target = out.data
    for place, value in zip(places.tolist(), rows.views(), strict=True):
        target[place : place + len(value)] = value


def objects(rows: Spans, is_text: bool) -> np.ndarray:
    """An object array of each row's `str` or `bytes`."""
    values = [str(view, "utf-8") if is_text else bytes(view) for view in _check(rows).views()]
    return np.fromiter(values, object, len(values))


def _check(rows: Spans) -> Spans:
    if ((rows.begin < 0) | (rows.size < 0) | (rows.size > _lengths(rows.buffers)[rows.source] - rows.begin)).any():
        raise ValueError("a row is out of bounds")
    return rows


def _lengths(buffers: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(len, buffers), np.int64, len(buffers))
