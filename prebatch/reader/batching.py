"""Turns windows of row numbers into batches, in the background."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Generator, Iterator

import numpy as np

from prebatch import threads
from prebatch.format.columns import as_rows
from prebatch.format.index import Index
from prebatch.format.order import Window
from prebatch.format.schedule import NEVER, Schedule
from prebatch.memory import Pool
from prebatch.reader import gather
from prebatch.reader.gather import Batch
from prebatch.reader.lookahead import AlikeSteps, Lookahead, RowsAhead
from prebatch.reader.rows import LocatedRows, pieces
from prebatch.reader.supply import Held, Supply

# Small batches are gathered several steps at a time, so that Python's share of the work stays small.
_CHUNK_BYTES = 16 << 20
_CHUNK_ROWS = 32_768
_MOST_WINDOWS = 16
_CHUNKS_AHEAD = 2
_CHUNKS_IN_STREAMED_WINDOW = 8  # Larger ones would themselves read windows ahead, which is the lookahead's job.
_SMALL_CHUNK_BYTES = 4 << 20  # In training they need be no smaller than this, or than the window.
_SPARSE = 4  # Steps whose blocks hold this many times their own bytes are read piece by piece.

Shape = tuple[int, ...]  # (rows,) or (devices, rows per device).


@dataclasses.dataclass(frozen=True)
class Request(gather.Form):
    """What every batch of a loop looks like."""

    columns: tuple[str, ...]
    shapes: Schedule[Shape]  # By step, counted from the loop's first.
    training: bool
    stride: int = 1  # The loop gives the first step, and then each this many later.


def batches(
    index: Index, supply: Supply, windows: Iterator[Window], request: Request, decode_threads: int
) -> Generator[Batch]:
    decoders = gather.Decoders(decode_threads)
    request = dataclasses.replace(request, allocate=request.allocate or Pool(2 * _CHUNK_BYTES).take)
    chunks = threads.prefetched(_chunks(index, supply, decoders, windows, request), _CHUNKS_AHEAD, supply.close)
    with decoders, contextlib.closing(chunks):
        for chunk in chunks:
            yield from as_rows(chunk)  # A chunk's leading axis is the step, so each "row" is a batch.
            del chunk  # Frees its buffers for the next one.


def _chunks(
    index: Index, supply: Supply, decoders: gather.Decoders, windows: Iterator[Window], request: Request
) -> Iterator[Batch]:
    """Yields batches with a leading axis of steps, while the supply gets later windows ready."""
    row_bytes = _row_bytes(index, request)
    chunk_rows = 0 if index.has_uneven_shapes else min(_CHUNK_BYTES // row_bytes, _CHUNK_ROWS)
    steps = _steps(windows, request, 0 if supply.ahead_bytes else chunk_rows)
    lookahead = Lookahead(supply, _parts(index, steps, request, row_bytes, supply.ahead_bytes))

    def read(held: Held, rows: LocatedRows) -> Batch:
        cells = held.cells(rows, request.columns)
        return {name: values for each in cells for name, values in each.numpy(request, decoders).items()}

    def finished(chunk: Batch, steps: AlikeSteps, start: int, stop: int) -> Batch:
        numbers = steps.numbers[start:stop]
        if numbers[-1] < 0:
            chunk = _padded(index, chunk, len(numbers), int(np.count_nonzero(numbers >= 0)), request)
        chunk["_index"] = numbers
        if request.training:
            chunk |= {name: values[start:stop] for name, values in steps.counters.items()}
        else:
            chunk["_mask"] = numbers >= 0
        shape = (len(numbers) // steps.step_rows, *steps.shape)
        return {name: values.reshape(*shape, *values.shape[1:]) for name, values in chunk.items()}

    epochs: collections.deque[int] = collections.deque(maxlen=_CHUNKS_AHEAD + 1)  # From the caller's chunk on.
    whole = Batch()
    filled = 0
    is_first = True
    for part in lookahead:
        held = Held(index, supply.get)
        own = part.steps
        count = len(own.numbers)
        step_rows = own.step_rows
        if part.places is not None:
            real = int(np.count_nonzero(own.numbers >= 0))
            lookahead.reach(count, own.epochs[0])
            gather.scatter(read(held, part.rows), part.places, whole, real, request)
            filled += len(part.places)
            if filled == real:
                yield finished(whole, own, 0, count)
                whole = Batch()
                filled = 0
            continue
        chunk_steps = max(chunk_rows // step_rows, 1)
        if supply.ahead_bytes:
            small = min(_SMALL_CHUNK_BYTES, supply.ahead_bytes // 64) // row_bytes if request.training else 0
            chunk_steps = min(chunk_steps, max(count // _CHUNKS_IN_STREAMED_WINDOW, small, step_rows) // step_rows)
        start = 0
        while start < count:
            size = step_rows * (1 if is_first else chunk_steps)
            stop = start - start % size + size
            epochs.append(own.epochs[start])
            rows = part.rows if stop >= count and not start else part.rows[start:stop]
            if not (is_first and supply.hurry(rows, request.columns)):
                lookahead.reach(count - start, epochs[0])
            yield finished(read(held, rows) if len(rows) else {}, own, start, stop)
            start = stop
            is_first = False


def _row_bytes(index: Index, request: Request) -> int:
    """What a row takes in memory, stored or delivered, whichever is more."""
    columns = [index.spec[name] for name in request.columns]
    delivered = sum(column.row_bytes for column in columns if column.is_numeric)
    delivered += sum(
        max(index.spec[name].item_bytes, 8) * length for name, length in request.pad.items() if name in index.spec
    )
    stored = 0
    for block_map in index.block_maps(request.columns):
        stored += int(index.length[block_map[np.diff(block_map, prepend=-1) != 0]].sum())
    return max(delivered, stored // max(int(index.stored_rows.sum()), 1), 1)


def _steps(windows: Iterator[Window], request: Request, least_rows: int) -> Iterator[AlikeSteps]:
    for start, stop, shape in request.shapes.spans():
        step_rows = math.prod(shape)
        own = windows if stop == NEVER else _first_rows(windows, (stop - start) * step_rows)
        yield from _whole_steps(own, shape, start, request.stride, max(least_rows // step_rows, 1) * step_rows)


def _first_rows(windows: Iterator[Window], count: int) -> Iterator[Window]:
    """Takes the windows of one stretch, which has this many rows, and no more."""
    for window in windows:
        yield window
        count -= len(window.rows)
        if count <= 0:
            return


def _whole_steps(
    windows: Iterator[Window], shape: Shape, first: int, stride: int, least_rows: int
) -> Iterator[AlikeSteps]:
    """The rows recut at step boundaries, since an epoch can end in the middle of a batch. They begin with step `first`.

    Windows are joined until they have `least_rows`, but few at first, since the loop may be a short one.
    """
    step_rows = math.prod(shape)
    waiting: list[AlikeSteps] = []
    count = 0
    given = 0
    seen = first * step_rows
    for window in windows:
        epochs = np.full(len(window.rows), window.epoch, np.int32)
        own = AlikeSteps(window.rows, {"_epoch": epochs, **window.counters}, shape)
        if stride > 1:
            own = own.part(np.arange(seen, seen + len(epochs)) // step_rows % stride == 0)
            seen += len(epochs)
        waiting.append(own)
        count += len(own.numbers)
        if count >= least_rows or (count >= step_rows and len(waiting) > min(given, _MOST_WINDOWS)):
            joined = AlikeSteps.joined(waiting)
            cut = count - count % step_rows
            yield joined.part(slice(cut))
            waiting = [joined.part(slice(cut, None))]
            count -= cut
            given += 1
    if count:
        yield AlikeSteps.joined(waiting)


def _parts(
    index: Index, steps: Iterator[AlikeSteps], request: Request, row_bytes: int, ahead_bytes: int
) -> Iterator[RowsAhead]:
    block_maps = index.block_maps(request.columns)

    def part(own: AlikeSteps, rows: LocatedRows, places: np.ndarray | None = None) -> RowsAhead:
        blocks = rows.blocks(block_maps)
        return RowsAhead(own, rows, blocks, int(index.length[blocks].sum()), places)

    for own in steps:
        whole = part(own, LocatedRows.of(index, own.real_numbers))
        # Where most rows are hidden or get no turn, a window's are spread over more blocks than memory could hold.
        leaves_rows_out = index.selection is not None or "_turn" in own.counters
        most_bytes = max(ahead_bytes, _SPARSE * len(whole.rows) * row_bytes)
        if not (leaves_rows_out and ahead_bytes and whole.stored_bytes > most_bytes):
            yield whole
            continue
        for alike in own.one_by_one() if index.has_uneven_shapes else [own]:
            for places, rows in pieces(index, block_maps, alike.real_numbers, max(ahead_bytes // 4, 1)):
                yield part(alike, rows, places)


def _padded(index: Index, chunk: Batch, count: int, real: int, request: Request) -> Batch:
    padded = Batch()
    for name in request.columns:
        padded |= gather.blanks(name, index.spec[name], count, request)
    gather.scatter(chunk, slice(real), padded, count, request)
    return padded
