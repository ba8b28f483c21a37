"""Phases that read entries a range of hashes at a time, and send others on to any hash.

Unlike a join, a pass never holds its whole range, since a million rows can share one band or one keeper.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_jobs.copies.entries import Keyed
from prebatch.execute import Report, Step
from prebatch.execute.threaded import Threads
from prebatch.writer import joins, pieces, pointers, runs
from prebatch.writer.accounts import Staged
from prebatch.writer.joins import BucketPlan
from prebatch.writer.runs import Stream
from prebatch.writer.staging import Staging

TITLE = "Comparing"
HELD_BYTES = 8 << 20  # Of entries, in a range or a piece. Work on them takes several times that.

Sent = tuple[Stream, np.ndarray | Keyed]


class Range:
    """The entries of one range of hashes."""

    def __init__(self, staging: Staging, plan: BucketPlan) -> None:
        self.staging = staging
        self._plan = plan

    @property
    def streams(self) -> list[Stream]:
        return list(self._plan.sections)

    def chunks(self, stream: Stream) -> Iterator[np.ndarray]:
        """Each is in order by itself."""
        if stream not in self._plan.sections:
            return
        kind, sections = self._plan.sections[stream]
        for some in runs.in_groups(sections, min(HELD_BYTES // kind.itemsize, joins.BUCKET_ENTRIES)):
            if len(chunk := runs.read_range(self.staging, some, self._plan.low, self._plan.high)):
                yield chunk

    def whole(self, stream: Stream, dtype: np.dtype) -> np.ndarray:
        """For a stream with only a few entries for each hash."""
        return pointers.in_order(pointers.joined([np.zeros(0, dtype), *self.chunks(stream)]))


def ranges(staged: Staged, streams: Sequence[Stream]) -> list[BucketPlan]:
    size = sum(run.entry_bytes for stream in streams for run in staged.runs[stream])
    return joins.buckets(staged, streams, -(-size // HELD_BYTES))


def written(staging: Staging, sent: Iterable[Sent]) -> Staged:
    size = 0

    def piece_of(one: Sent) -> int:
        nonlocal size
        _, entries = one
        size += entries.entries.nbytes if isinstance(entries, Keyed) else entries.nbytes
        return size // HELD_BYTES

    def add(writer: pieces.PieceWriter, one: Sent) -> None:
        stream, entries = one
        if isinstance(entries, Keyed):
            entries.write(writer, stream)
        else:
            writer.add_entries(stream, entries)

    filled = (pieces.filled(staging, some, add) for _, some in itertools.groupby(sent, piece_of))
    return Staged().plus(itertools.chain.from_iterable(filled))


@dataclasses.dataclass(frozen=True)
class Pass:
    """From `Staged` to `Staged`."""

    staging: Staging
    work: Callable[[Range], Iterable[Sent]]
    reads: Sequence[Stream]  # Without the first, there is nothing to do.
    leaves: Sequence[str] = ()  # Kinds of streams that it reads too, and does not use up.
    title = TITLE
    rewrites_rows = True

    def tasks(self, staged: Staged) -> list[BucketPlan]:
        if self.reads[0] not in staged.runs:
            return []
        streams = sorted(one for one in staged.runs if one in self.reads or one.kind in self.leaves)
        return ranges(staged, streams)

    def run(self, task: BucketPlan, report: Report) -> Staged:
        return written(self.staging, self.work(Range(self.staging, task)))

    def finish(self, staged: Staged, results: Iterable[Staged]) -> Staged:
        return staged.without(stream for stream in self.reads if stream.kind not in self.leaves).plus(results)


class _Whole(NamedTuple):
    staged: Staged
    size: int = 1


@dataclasses.dataclass(frozen=True)
class InOneTask:
    """Steps from `Staged` to `Staged`, for which a cluster would take longer to start than one worker to finish."""

    steps: Sequence[Step]
    title = TITLE

    def tasks(self, staged: Staged) -> list[_Whole]:
        return [_Whole(staged)]

    def run(self, task: _Whole, report: Report) -> Staged:
        return Threads().run(self.steps, task.staged)

    def finish(self, staged: Staged, results: Iterable[Staged]) -> Staged:
        return next(iter(results))
