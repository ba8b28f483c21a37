"""Finds, checks and copies scattered rows. Each function runs its kernel, or else the NumPy code that defines it.

All raise ValueError where a row would lie outside its buffer.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from prebatch import native

PAGE_BYTES = 16 << 10
_INLINE_BYTES = 16  # Arrow holds a shorter value in its view, so at least this many are read.
_LONG_INPUT = 241  # XXH3 works in other ways on shorter ones.


class Pages(NamedTuple):
    """A whole file, the checksum of each of its pages, and a flag for each that has passed."""

    file: memoryview
    sums: memoryview
    passed: np.ndarray


class Spans(NamedTuple):
    """Row `i` is `size[i]` bytes of `buffers[source[i]]`, from `begin[i]`."""

    buffers: list[Any]
    source: np.ndarray  # int32
    begin: np.ndarray  # int64
    size: np.ndarray  # int64; one may stand for all.
    pages: list[Pages | None] | None = None  # For each buffer that is an unchecked part of a file.

    def views(self) -> list[memoryview]:
        buffers = [memoryview(buffer) for buffer in self.buffers]
        places = zip(self.source.tolist(), self.begin.tolist(), (self.begin + self.size).tolist(), strict=True)
        return [buffers[source][begin:end] for source, begin, end in places]


def checksum(data: Any) -> int:
    if len(data) >= _LONG_INPUT and (kernels := native.kernels()):
        return kernels.long_checksum(data)
    return xxhash.xxh3_64_intdigest(data)


def locate(first_row: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The stored batches that hold `rows`, in order of first use; each row's place in that list; and in its batch."""
    if kernels := native.kernels():
        stored_batches = np.empty(min(len(first_row), len(rows)), np.int64)
        places = np.empty((2, len(rows)), np.int32)
        return (
            stored_batches[: kernels.locate(first_row, rows, stored_batches, places[0], places[1])],
            places[0],
            places[1],
        )
    owners = np.searchsorted(first_row, rows, side="right") - 1
    if len(rows) and owners.min() < 0:
        raise ValueError("a row is out of bounds")
    distinct, first_use, source = np.unique(owners, return_index=True, return_inverse=True)
    by_use = np.argsort(first_use)
    return distinct[by_use], np.argsort(by_use).astype(np.int32)[source], (rows - first_row[owners]).astype(np.int32)


def copy(rows: Spans, out: np.ndarray | None = None, places: np.ndarray | None = None) -> int | None:
    """Checks the rows' pages, and returns the first row in a damaged one.

    It also copies each row to byte `places[i]` of a uint8 `out`. Rows of one size need no places, and lie end to end.
    """
    if kernels := native.kernels():
        damaged = kernels.copy_spans(*rows, *(each for each in (out, places) if each is not None))
        return None if damaged < 0 else damaged
    _check_bounds(rows)
    if (damaged := _first_damaged(rows)) is not None or out is None or not len(rows.source):
        return damaged
    if places is None:
        _copy_alike(rows, out.reshape(-1))
        return None
    _check_bounds(Spans([out.reshape(-1)], np.zeros(len(places), np.int32), places, rows.size))
    target = out.reshape(-1).data
    for place, value in zip(places.tolist(), rows.views(), strict=True):
        target[place : place + len(value)] = value
    return None


def objects(rows: Spans, is_text: bool) -> np.ndarray:
    """An object array of each row's `str` or `bytes`. It checks no pages."""
    if kernels := native.kernels():
        values = kernels.span_objects(*rows[:4], is_text)
    else:
        _check_bounds(rows)
        values = [str(view, "utf-8") if is_text else bytes(view) for view in rows.views()]
    return np.fromiter(values, object, len(values))


def _copy_alike(rows: Spans, out: np.ndarray) -> None:
    """Arrow's cast from binary views is a gather from many buffers in one call, and holds no GIL."""
    buffers = rows.buffers
    count = len(rows.source)
    width = rows.size.item()
    read = max(width, _INLINE_BYTES)
    if (rows.begin + read > _lengths(buffers)[rows.source]).any():
        buffers = [bytes(buffer) + bytes(read) for buffer in buffers]
    views = np.zeros((count, 4), np.int32)
    views[:, 0] = read
    views[:, 2] = rows.source
    views[:, 3] = rows.begin
    array = pa.Array.from_buffers(pa.binary_view(), count, [None, *map(pa.py_buffer, (views, *buffers))])
    packed = np.ndarray((count, read), np.uint8, array.cast(pa.large_binary()).buffers()[2])
    out[: count * width].reshape(count, width)[:] = packed[:, :width]


def _first_damaged(rows: Spans) -> int | None:
    if rows.pages is None:
        return None
    offsets = [
        pages and pa.py_buffer(buffer).address - pa.py_buffer(pages.file).address
        for buffer, pages in zip(rows.buffers, rows.pages, strict=True)
    ]
    places = zip(rows.source.tolist(), rows.begin.tolist(), (rows.begin + rows.size).tolist(), strict=True)
    for row, (source, begin, end) in enumerate(places):
        if (pages := rows.pages[source]) and end > begin:
            first = (offsets[source] + begin) // PAGE_BYTES
            last = (offsets[source] + end - 1) // PAGE_BYTES
            if 0 in pages.passed.data[first : last + 1]:
                for page in range(first, last + 1):
                    data = pages.file[: (page + 1) * PAGE_BYTES][-PAGE_BYTES:]
                    if not pages.passed[page] and checksum(data).to_bytes(8, "little") != pages.sums[8 * page :][:8]:
                        return row
                    pages.passed[page] = 1
    return None


def _check_bounds(rows: Spans) -> None:
    if ((rows.source < 0) | (rows.source >= len(rows.buffers))).any() or (
        (rows.begin < 0) | (rows.size < 0) | (rows.size > _lengths(rows.buffers)[rows.source] - rows.begin)
    ).any():
        raise ValueError("a row is out of bounds")


def _lengths(buffers: list[Any]) -> np.ndarray:
    return np.fromiter(map(len, buffers), np.int64, len(buffers))
