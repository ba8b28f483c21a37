"""Which staged files may be deleted once which tasks have written their shards."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prebatch.writer import cuts
from prebatch.writer.cuts import Span
from prebatch.writer.runs import Run
from prebatch.writer.staging import Staging

_STEPS = 64  # Tasks count in this many groups, which bounds the releases that each is told of.


class Release(NamedTuple):
    """Files that only the tasks from `first` to `last` read. They are listed in a block of a staged file."""

    first: int
    last: int
    file: int
    block: tuple[int, int]

    def files(self, staging: Staging) -> list[int]:
        return np.frombuffer(staging.read(self.file, [self.block])[0], np.uint64).tolist()


def planned(staging: Staging, parts: Sequence[tuple[Sequence[Run], Sequence[Span]]]) -> list[Release]:
    """Tasks are numbered through the spans of all `parts`. What the last one reads is left for the clean-up."""
    count = sum(len(spans) for _, spans in parts)
    if count < 2:
        return []
    files, first, last = _readers(parts)
    step = max(count // _STEPS, 1)
    first = first // step * step
    last = (last // step + 1) * step - 1
    ranges = np.unique(np.column_stack([first, last])[last < count - 1], axis=0).tolist()
    if not ranges:
        return []
    with staging.writing() as listing:
        return [
            Release(low, high, listing.number, listing.append(files[(first == low) & (last == high)]))
            for low, high in ranges
        ]


def _readers(parts: Sequence[tuple[Sequence[Run], Sequence[Span]]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each file, with the first and the last task that reads it."""
    files = []
    firsts = []
    lasts = []
    tasks_before = 0
    for runs, spans in parts:
        ordered = cuts.in_order(runs)
        span_rows = spans[0].size
        for run, rank in zip(ordered, itertools.accumulate((run.entries for run in ordered), initial=0), strict=False):
            files.append(np.append(run.row_files["file"], np.uint64(run.file)))
            firsts.append(tasks_before + (rank + np.append(run.row_files["first"], 0)) // span_rows)
            lasts.append(tasks_before + (rank + np.append(run.row_files["last"], run.entries - 1)) // span_rows)
        tasks_before += len(spans)
    distinct, owners = np.unique(np.concatenate(files), return_inverse=True)
    first = np.full(len(distinct), tasks_before)
    last = np.zeros(len(distinct), np.int64)
    np.minimum.at(first, owners, np.concatenate(firsts))
    np.maximum.at(last, owners, np.concatenate(lasts))
    return distinct, first, last
