"""Turns windows of row numbers into batches, in the background."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Generator, Iterator

import numpy as np

from prebatch import threads
from prebatch.format.index import Index
from prebatch.format.order import Window
from prebatch.reader import gather
from prebatch.reader.lookahead import Lookahead
from prebatch.reader.supply import Supply

Batch = dict[str, np.ndarray]

# Small batches are gathered several steps at a time, so that Python's share of the work stays small.
_CHUNK_BYTES = 16 << 20
_CHUNK_STEPS = 64
_CHUNKS_AHEAD = 2
_CHUNKS_IN_STREAMED_WINDOW = 8  # Larger ones would themselves read windows ahead, which is the lookahead's job.


@dataclasses.dataclass(frozen=True)
class Request:
    """What every batch of a loop looks like."""

    columns: tuple[str, ...]
    shape: tuple[int, ...]  # (rows,) or (devices, rows per device).
    training: bool


def batches(
    index: Index, supply: Supply, windows: Iterator[Window], request: Request, decode_threads: int
) -> Generator[Batch]:
    decoders = gather.Decoders(decode_threads)
    chunks = threads.prefetched(_chunks(index, supply, decoders, windows, request), _CHUNKS_AHEAD, supply.close)
    with contextlib.closing(decoders), contextlib.closing(chunks):
        for chunk in chunks:
            for values in zip(*chunk.values(), strict=True):
                yield dict(zip(chunk, values, strict=True))


def _chunks(
    index: Index, supply: Supply, decoders: gather.Decoders, windows: Iterator[Window], request: Request
) -> Iterator[Batch]:
    """Yields batches with a leading axis of steps, while the supply gets later windows ready."""
    step_rows = math.prod(request.shape)
    decoded_bytes = sum(column.row_bytes for column in index.spec.values() if column.is_numeric)
    row_bytes = max(decoded_bytes, int(index.length.sum() // index.rows.sum()))
    most_steps = min(_CHUNK_BYTES // (step_rows * row_bytes), _CHUNK_STEPS)

    lookahead = Lookahead(index, supply, windows, step_rows)
    epochs: collections.deque[int] = collections.deque(maxlen=_CHUNKS_AHEAD + 1)  # From the caller's chunk on.
    for steps in lookahead:
        share = len(steps.rows) // step_rows // _CHUNKS_IN_STREAMED_WINDOW if supply.ahead_bytes else most_steps
        chunk_rows = step_rows * max(min(most_steps, share), 1)
        # A training step touches nearly all of its window's stored batches, so local ones are looked up just once.
        span = len(steps.rows) if request.training and not supply.ahead_bytes else chunk_rows
        for start in range(0, len(steps.rows), chunk_rows):
            epochs.append(steps.epochs[start])
            lookahead.reach(len(steps.rows) - start, epochs[0])
            if start % span == 0:
                columns = _read(index, supply, decoders, steps.rows[start : start + span], request.columns, chunk_rows)
            chunk = {name: next(parts) for name, parts in columns.items()}
            chunk["_index"] = rows = steps.rows[start : start + chunk_rows]
            if request.training:
                chunk["_epoch"] = steps.epochs[start : start + chunk_rows]
            else:
                chunk["_mask"] = rows >= 0
            steps_shape = (len(rows) // step_rows, *request.shape)
            yield {name: values.reshape(*steps_shape, *values.shape[1:]) for name, values in chunk.items()}


def _read(
    index: Index, supply: Supply, decoders: gather.Decoders, rows: np.ndarray, columns: tuple[str, ...], size: int
) -> dict[str, Iterator[np.ndarray]]:
    """Each column, `size` rows at a time. Rows with padding, which only ever comes last, must fit in one part."""
    if rows[-1] >= 0:
        located = gather.Rows(index, rows)
        buffers = supply.get(located.stored_batches)
        return {name: located.gather(name, buffers, decoders, size) for name in columns}
    padded = {name: gather.blank(index.spec[name], len(rows)) for name in columns}
    if real := np.count_nonzero(rows >= 0):
        for name, parts in _read(index, supply, decoders, rows[:real], columns, size).items():
            padded[name][:real] = next(parts)
    return {name: iter([values]) for name, values in padded.items()}
