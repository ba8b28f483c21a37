"""Turns windows of row numbers into batches, in the background."""

import contextlib
import dataclasses
import math
from collections.abc import Generator, Iterator

import numpy as np

from prebatch import gather, threads
from prebatch.index import Index
from prebatch.order import Window
from prebatch.supply import Supply

Batch = dict[str, np.ndarray]

# Small batches are gathered several steps at a time, so that Python's share of the work stays small.
_CHUNK_BYTES = 16 << 20
_CHUNK_STEPS = 64
_CHUNKS_AHEAD = 2


@dataclasses.dataclass(frozen=True)
class Request:
    """What every batch of a loop looks like."""

    columns: tuple[str, ...]
    shape: tuple[int, ...]  # (rows,) or (devices, rows per device).
    training: bool


@dataclasses.dataclass(frozen=True)
class _Steps:
    """The rows of a whole number of steps."""

    rows: np.ndarray
    epochs: np.ndarray
    stored_batches: np.ndarray  # Those that hold the rows, in order of first use.


def batches(index: Index, supply: Supply, windows: Iterator[Window], request: Request) -> Generator[Batch]:
    chunks = threads.prefetched(_chunks(index, supply, windows, request), _CHUNKS_AHEAD, supply.close)
    with contextlib.closing(chunks):
        for chunk in chunks:
            for values in zip(*chunk.values(), strict=True):
                yield dict(zip(chunk, values, strict=True))


def _chunks(index: Index, supply: Supply, windows: Iterator[Window], request: Request) -> Iterator[Batch]:
    """Yields batches with a leading axis of steps, while the supply gets the next window ready."""
    step_rows = math.prod(request.shape)
    decoded_bytes = sum(column.row_bytes for column in index.spec.values() if column.is_numeric)
    row_bytes = max(decoded_bytes, int(index.length.sum() // index.rows.sum()))
    chunk_rows = step_rows * min(max(_CHUNK_BYTES // (step_rows * row_bytes), 1), _CHUNK_STEPS)

    upcoming = _whole_steps(index, windows, step_rows)
    following = next(upcoming, None)
    while steps := following:
        following = next(upcoming, None)
        supply.expect(np.concatenate([part.stored_batches for part in (steps, following) if part]))
        for start in range(0, len(steps.rows), chunk_rows):
            rows = steps.rows[start : start + chunk_rows]
            chunk = _read(index, supply, rows, request.columns)
            chunk["_index"] = rows
            if request.training:
                chunk["_epoch"] = steps.epochs[start : start + chunk_rows]
            else:
                chunk["_mask"] = rows >= 0
            steps_shape = (len(rows) // step_rows, *request.shape)
            yield {name: values.reshape(*steps_shape, *values.shape[1:]) for name, values in chunk.items()}


def _whole_steps(index: Index, windows: Iterator[Window], step_rows: int) -> Iterator[_Steps]:
    """Recuts windows at step boundaries: an epoch can end in the middle of a batch."""
    rows, epochs = np.empty(0, np.int64), np.empty(0, np.int32)
    for window in windows:
        rows = np.concatenate([rows, window.rows])
        epochs = np.concatenate([epochs, np.full(len(window.rows), window.epoch, np.int32)])
        if cut := len(rows) - len(rows) % step_rows:
            needed, first_use = np.unique(index.locate(rows[:cut]), return_index=True)
            needed = needed[np.argsort(first_use)]
            yield _Steps(rows[:cut], epochs[:cut], needed[needed >= 0])
            rows, epochs = rows[cut:], epochs[cut:]


def _read(index: Index, supply: Supply, rows: np.ndarray, columns: tuple[str, ...]) -> Batch:
    if rows[-1] >= 0:
        located = gather.Rows(index, rows)
        buffers = supply.get(located.stored_batches)
        return {name: located.gather(name, buffers) for name in columns}
    padded = {name: gather.blank(index.spec[name], len(rows)) for name in columns}
    if real := np.count_nonzero(rows >= 0):  # Padding only ever comes last.
        for name, values in _read(index, supply, rows[:real], columns).items():
            padded[name][:real] = values
    return padded
