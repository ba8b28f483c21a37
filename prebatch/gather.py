"""Copies scattered rows of stored batches into fresh arrays: the one copy that an example costs."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from prebatch.columns import BYTES, STRING, Column
from prebatch.index import SLACK, Index


class Rows:
    """Some rows of a split, and the stored batches that hold them."""

    def __init__(self, index: Index, rows: np.ndarray) -> None:
        owners = index.locate(rows)
        self.stored_batches, self._source = np.unique(owners, return_inverse=True)
        self._index = index
        self._within = rows - index.first_row[owners]
        self._starts = index.buffers[owners]

    def gather(self, name: str, buffers: Sequence[pa.Buffer]) -> np.ndarray:
        """One column. `buffers` are the bytes of `stored_batches`, each with `SLACK` bytes after it."""
        column, slot = self._index.spec[name], self._index.slots[name]
        if column.is_fixed_width:
            flat = self._copy(buffers, slot, column.row_bytes, column.row_bytes)
            return flat.view(column.dtype).reshape(len(flat), *column.shape)
        item = 1 if column.codec or column.dtype in (STRING, BYTES) else np.dtype(column.dtype).itemsize
        bounds = self._copy(buffers, slot, 4, 8).view("<i4") * item + self._starts[:, slot + 1, None]
        views = [memoryview(buffer) for buffer in buffers]
        values = [views[i][a:b] for i, (a, b) in zip(self._source.tolist(), bounds.tolist(), strict=True)]
        return _objects(column, values)

    def _copy(self, buffers: Sequence[pa.Buffer], slot: int, stride: int, width: int) -> np.ndarray:
        """`width` bytes for each row, as uint8 [rows, width].

        Arrow's cast from binary views is a gather from many buffers in one call. It holds no GIL, so a busy
        training thread cannot stall it row by row, and its allocator reuses the pages of dropped batches.
        """
        size = max(width, SLACK)  # A view of 12 bytes or fewer would hold its value inline.
        views = np.zeros((len(self._source), 4), np.int32)
        views[:, 0] = size
        views[:, 2] = self._source
        views[:, 3] = self._starts[:, slot] + self._within * stride
        scattered = pa.Array.from_buffers(pa.binary_view(), len(views), [None, pa.py_buffer(views), *buffers])
        packed = np.ndarray((len(views), size), np.uint8, scattered.cast(pa.large_binary()).buffers()[2])
        return packed if size == width else packed[:, :width].copy()


def blank(column: Column, count: int) -> np.ndarray:
    """`count` rows of padding."""
    if column.is_numeric:
        return np.zeros((count, *column.shape), column.dtype)
    return _objects(column, [memoryview(b"")] * count)


def _objects(column: Column, values: list[memoryview]) -> np.ndarray:
    if column.dtype == STRING:
        return np.fromiter((str(value, "utf-8") for value in values), object, len(values))
    if column.dtype == BYTES:
        return np.fromiter(map(bytes, values), object, len(values))
    return np.fromiter((np.frombuffer(value, column.dtype).copy() for value in values), object, len(values))
