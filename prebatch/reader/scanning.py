"""Reads columns in stored order, in flat memory. It maps no file, so nothing that it has passed stays resident."""

import contextlib
import functools
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from prebatch import storage, threads
from prebatch.errors import CorruptDataError
from prebatch.format.columns import BYTES, STRING
from prebatch.format.index import Index, stored_width
from prebatch.reader import supply
from prebatch.reader.cache import DiskCache
from prebatch.reader.gather import Cells
from prebatch.reader.memory import Pool
from prebatch.reader.options import Options
from prebatch.reader.rows import Rows
from prebatch.reader.streamed import Fetcher, runs
from prebatch.storage.session import Session

_TASK_BYTES = 1 << 20  # Small stored batches are read together.
_WHOLE_BYTES = 64 << 10  # A block that is no larger costs little more than a part of it.
_VALUE_BYTES = 64  # A guess at a string's size, so that the values usually come with their offsets.


def scan(
    index: Index,
    names: Sequence[str],
    stored_batches: np.ndarray,
    checked: bool,
    options: Options,
    caches: Sequence[DiskCache | None],
    requests: int,
) -> Generator[tuple[int, list[Cells]]]:
    """Yields, for each of these stored batches that has visible rows, the number of its first and its columns."""
    stored_batches, layers = stored_batches[index.rows[stored_batches] > 0], index.layers(names)
    if not len(stored_batches):
        return
    sizes = np.ones(len(stored_batches), np.int64)
    for layer in layers:
        blocks = layer[stored_batches]
        sizes += index.length[blocks] * (np.diff(blocks, prepend=-1) != 0)
    tasks = np.split(stored_batches, np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // _TASK_BYTES)) + 1)
    if checked:
        requests = min(requests, options.read_ahead_bytes // (2 * max(int(sizes.max()), _TASK_BYTES)))

    with contextlib.closing(Session(options.policy)) as session:
        fetcher = Fetcher(index, session, caches, Pool(options.read_ahead_bytes // 8))
        # A group's block serves many stored batches in a row.
        of_group = functools.lru_cache(2 * len(layers))(lambda block: fetcher.fetch([block])[block])

        def read(task: np.ndarray) -> list[tuple[int, list[Cells]]]:
            needed = np.unique([layer[task] for layer in layers]).astype(np.int64)
            whole = {block: of_group(block) for block in needed[index.in_group[needed]].tolist()}
            needed = needed[~index.in_group[needed]]
            for run in runs(index, needed if checked else needed[index.length[needed] <= _WHOLE_BYTES]):
                whole |= fetcher.fetch(run)
            with session.applied():
                return [_stored_batch(index, names, number, whole) for number in task.tolist()]

        results: Iterator[list[tuple[int, list[Cells]]]]
        results = threads.mapped(read, tasks, requests) if requests > 1 else (read(task) for task in tasks)
        with contextlib.closing(results), contextlib.closing(session):  # The session first, which ends any stall.
            for found in results:
                yield from found


def _stored_batch(
    index: Index, names: Sequence[str], number: int, whole: dict[int, memoryview]
) -> tuple[int, list[Cells]]:
    first, cells = int(index.first_row[number]), []
    rows = Rows.of(index, np.arange(first, first + index.rows[number]))
    for name in names:
        if data := whole.get(int(index.blocks[name][number])):
            cells.append(Cells.of(index, name, rows, [data]))
        else:
            data, starts = _column_alone(index, name, number)
            cells.append(Cells(index, name, rows, [data], starts, index.spec[name]))
    return first, cells


def _column_alone(index: Index, name: str, number: int) -> tuple[memoryview, np.ndarray]:
    """Just the bytes of one column of a stored batch, unchecked, and where in them it starts."""
    column, block, count = index.spec[name], int(index.blocks[name][number]), int(index.stored_rows[number])
    starts = index.starts[name][number : number + 1].astype(np.int64)
    first, length, width = int(starts[0, 0]), int(index.length[block]), stored_width(column)

    def read(start: int, stop: int) -> bytes:
        url, size = index.url(block), max(min(stop, length) - start, 0)
        try:
            data = storage.read(url, int(index.offset[block]) + start, size) if size else b""
        except FileNotFoundError:
            raise supply.missing(url) from None
        if len(data) != size:
            raise CorruptDataError(f"{url} is damaged: it is shorter than was written. Copy it again, or rebuild.")
        return data

    if width is not None:
        return memoryview(read(first, first + count * width)), starts - first
    values = starts[0, 1] = max(int(starts[0, 1]), first + 4 * (count + 1))  # No values have no place.
    data = read(first, values + count * _VALUE_BYTES)
    item = 1 if column.codec or column.dtype in (STRING, BYTES) else np.dtype(column.dtype).itemsize
    end = values + item * int.from_bytes(data[4 * count : 4 * count + 4], "little")
    return memoryview(data + read(first + len(data), end)), starts - first
