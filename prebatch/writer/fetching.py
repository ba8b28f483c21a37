"""Reads staged rows by their pointers."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from prebatch.writer.staging import Staging

LOCAL_WINDOW_BYTES = 8 << 20
REMOTE_WINDOW_BYTES = 288 << 20  # It holds a usual shard whole.

_STEP_BYTES = 8 << 20  # Rows are moved this many bytes at a time.
_OFFSET_BITS = 40
_GAP_BYTES = 256 << 10  # Reading over a gap this small is cheaper than another request.


class _Blocks:
    """Those that hold the rows of some pointers, in the order of their files and offsets."""

    def __init__(self, wanted: np.ndarray) -> None:
        files, file_numbers = distinct(wanted["file"].astype(np.int64))
        blocks, owners = distinct(file_numbers.astype(np.int64) << _OFFSET_BITS | wanted["offset"].astype(np.int64))
        order = np.argsort(blocks)
        self.owners = np.argsort(order)[owners]  # Each pointer's block.
        self._file = files[blocks[order] >> _OFFSET_BITS]
        self._offset = blocks[order] % (1 << _OFFSET_BITS)
        self._length = np.empty(len(blocks), np.int64)
        self._length[self.owners] = wanted["length"]
        gaps = np.diff(self._offset) - self._length[:-1]
        is_apart = (np.diff(self._file) != 0) | (gaps > _GAP_BYTES)
        self._request_starts = [0, *(np.flatnonzero(is_apart) + 1).tolist()]
        self.read_bytes = int(self._length.sum() + gaps[~is_apart].sum())

    def read(self, staging: Staging) -> list[pa.Buffer]:
        places = list(zip(self._offset.tolist(), self._length.tolist(), strict=True))

        def request(span: tuple[int, int]) -> list[pa.Buffer]:
            start, stop = span
            return list(map(pa.py_buffer, staging.read(int(self._file[start]), places[start:stop])))

        spans = itertools.pairwise([*self._request_starts, len(places)])
        return list(itertools.chain.from_iterable(staging.each(request, spans)))


def rows_of(
    staging: Staging, wanted: np.ndarray, schema: pa.Schema, multiple: int = 1
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """The rows with their pointers, some megabytes and a `multiple` of rows at a time."""
    for window, blocks in _windows(staging, wanted, multiple):
        yield from _rows_in(window, blocks.owners, blocks.read(staging), schema, multiple)


def keys_of(staging: Staging, wanted: np.ndarray, schema: pa.Schema) -> list[str]:
    """Pointers carry only a key's hash."""
    return [key for rows, _ in rows_of(staging, wanted, schema) for key in rows["key"].to_pylist()]


def _windows(staging: Staging, wanted: np.ndarray, multiple: int) -> Iterator[tuple[np.ndarray, _Blocks]]:
    """Cuts the pointers into those whose blocks are held together."""
    if not len(wanted):
        return
    window_bytes = _window_bytes(staging, wanted)
    row_bytes = max(int(wanted["size"].mean()), 1)
    multiples = max(window_bytes // (row_bytes * multiple), 1)
    start = 0
    while start < len(wanted):
        window = wanted[start : start + multiples * multiple]
        blocks = _Blocks(window)
        # Where few of a block's rows are wanted, blocks take far more memory than the rows do.
        if blocks.read_bytes > 1.5 * window_bytes and len(window) > multiple:
            multiples = max(len(window) * window_bytes // (blocks.read_bytes * multiple), 1)
            continue
        yield window, blocks
        start += len(window)


def _window_bytes(staging: Staging, wanted: np.ndarray) -> int:
    """Small, where that costs neither requests nor half-used blocks."""
    if not staging.is_local:
        return REMOTE_WINDOW_BYTES
    if not wanted["row"].any():
        return LOCAL_WINDOW_BYTES
    a_block_of_each_file = len(pa.array(wanted["file"]).unique()) * int(wanted["length"].mean())
    return min(max(LOCAL_WINDOW_BYTES, 4 * a_block_of_each_file), REMOTE_WINDOW_BYTES)


def _rows_in(
    window: np.ndarray, owners: np.ndarray, blocks: list[pa.Buffer], schema: pa.Schema, multiple: int
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    for step in steps(window, multiple):
        used, numbers = distinct(owners[step])
        batches = [pa.ipc.read_record_batch(blocks[block], schema) for block in used.tolist()]
        yield picked(batches, numbers, window["row"][step]), window[step]


def picked(batches: list[pa.RecordBatch], owners: np.ndarray, rows: np.ndarray) -> pa.RecordBatch:
    """Row `rows[i]` of `batches[owners[i]]`. Batches are sorted, so each gives rows that lie together."""
    rows = rows.astype(np.int64)
    starts = np.full(len(batches), np.iinfo(np.int64).max)
    stops = np.zeros(len(batches), np.int64)
    np.minimum.at(starts, owners, rows)
    np.maximum.at(stops, owners, rows + 1)
    sizes = stops - starts
    parts = [
        batch if size == batch.num_rows else batch.slice(start, size)
        for batch, start, size in zip(batches, starts.tolist(), sizes.tolist(), strict=True)
    ]
    if (sizes == 1).all():  # Large rows: one copy instead of two.
        return pa.concat_batches([parts[owner] for owner in owners.tolist()])
    return pa.concat_batches(parts).take((np.cumsum(sizes) - stops)[owners] + rows)


def distinct(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and each number's place among them. Hashing beats the sort of `np.unique`."""
    encoded = pa.array(numbers).dictionary_encode()
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy().astype(np.intp)


def steps(row_pointers: np.ndarray, multiple: int) -> list[slice]:
    """Cuts rows into some megabytes and a `multiple` of rows at a time."""
    starts = np.arange(0, len(row_pointers), multiple)
    before = (np.cumsum(row_pointers["size"], dtype=np.int64) - row_pointers["size"])[starts]
    edges = starts[np.flatnonzero(np.diff(before // _STEP_BYTES, prepend=-1))]
    return list(itertools.starmap(slice, itertools.pairwise([*edges.tolist(), len(row_pointers)])))
