"""Reads columns in stored order, in flat memory. It maps no file, so nothing that it has passed stays resident."""

import contextlib
import functools
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from prebatch import threads
from prebatch.format.index import Index
from prebatch.memory import Pool
from prebatch.reader.cache import DiskCache
from prebatch.reader.gather import Cells
from prebatch.reader.options import Options
from prebatch.reader.ranges import Ranges
from prebatch.reader.rows import LocatedRows
from prebatch.reader.streamed import Fetcher, runs
from prebatch.storage.session import Session

_TASK_BYTES = 1 << 20  # Small stored batches are read together.
_ROW_BYTES = 8  # What a row counts for beside its bytes, so that a task of tiny rows stays small.
_WHOLE_BYTES = 64 << 10  # A block that is no larger costs little more than a part of it.


def scan(
    index: Index,
    names: Sequence[str],
    stored_batches: np.ndarray,
    checked: bool,
    options: Options,
    caches: Sequence[DiskCache | None],
    requests: int,
    joined: bool,
) -> Generator[tuple[int, list[Cells]]]:
    """Yields, for each of these stored batches that has visible rows, the number of its first and its columns.

    With `joined`, small stored batches come as one, which saves most of Python's work.
    """
    stored_batches = stored_batches[index.rows[stored_batches] > 0]
    block_maps = index.block_maps(names)
    if not len(stored_batches):
        return
    sizes = index.stored_rows[stored_batches] * _ROW_BYTES
    for block_map in block_maps:
        blocks = block_map[stored_batches]
        sizes += index.length[blocks] * (np.diff(blocks, prepend=-1) != 0)
    task_numbers = (np.cumsum(sizes) - sizes) // _TASK_BYTES
    tasks = np.split(stored_batches, np.flatnonzero(np.diff(task_numbers)) + 1)
    is_paged = np.array([table is not None for table in index.page_tables], bool)
    if checked:
        requests = min(requests, options.read_ahead_bytes // (2 * max(int(sizes.max()), _TASK_BYTES)))

    with contextlib.closing(Session(options.policy)) as session:
        fetcher = Fetcher(index, session, caches, Pool(options.read_ahead_bytes // 8))
        # A group's block serves many stored batches in a row.
        of_group = functools.lru_cache(2 * len(block_maps))(lambda block: fetcher.fetch([block])[block])

        ranges = Ranges(index)

        def read(task: np.ndarray) -> list[tuple[int, list[Cells]]]:
            needed = np.unique([block_map[task] for block_map in block_maps]).astype(np.int64)
            whole = {block: of_group(block) for block in needed[index.in_group[needed]].tolist()}
            needed = needed[~index.in_group[needed]]
            is_apart = (index.length[needed] > _WHOLE_BYTES) & (is_paged[index.shard[needed]] | (not checked))
            for run in runs(index, needed[~is_apart]):
                whole |= fetcher.fetch(run)
            with session.applied():
                parts = [task] if joined else np.split(task, len(task))
                return [_columns(index, names, part, whole, ranges) for part in parts]

        results: Iterator[list[tuple[int, list[Cells]]]]
        results = threads.mapped(read, tasks, requests) if requests > 1 else (read(task) for task in tasks)
        with contextlib.closing(results), contextlib.closing(session):  # The session first, which ends any stall.
            for parts in results:
                yield from parts


def _columns(
    index: Index, names: Sequence[str], stored_batches: np.ndarray, whole: dict[int, memoryview], ranges: Ranges
) -> tuple[int, list[Cells]]:
    rows = LocatedRows.all_of(index, stored_batches)
    cells = []
    edges = np.cumsum([0, *index.rows[stored_batches].tolist()])
    for name in names:
        buffers = []
        starts = index.starts[name][stored_batches].astype(np.int64)
        for place, block in enumerate(index.blocks[name][stored_batches].tolist()):
            data = whole.get(block)
            if data is None:
                data, starts[place] = ranges.holding(name, rows[edges[place] : edges[place + 1]])
            buffers.append(data)
        cells.append(Cells(index, name, rows, buffers, starts, index.spec[name]))
    return int(rows.numbers[0]), cells
