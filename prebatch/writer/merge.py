"""Merge: rewrites many pieces that each span all hashes as pieces that each span a few.

Without it, every shard would ask every piece for a range, and requests would grow with the square of the data.
"""

import collections
import dataclasses
import json
from collections.abc import Iterable
from typing import NamedTuple

from prebatch.execute import Report
from prebatch.format.columns import Spec, arrow_schema
from prebatch.writer import cuts, fetching, joins, pieces, pointers, receipts, runs
from prebatch.writer.accounts import Staged
from prebatch.writer.runs import PART, ROWS, Run, Section, Stream
from prebatch.writer.staging import BlockWriter, Staging

LEVELS = 2  # On a store, each keeps ranges near a megabyte for about a hundred times more data.
FAN_IN = 256
LOCAL_RANGE_BYTES = 128 << 10
REMOTE_RANGE_BYTES = 1 << 20
LOCAL_RANGE_ROWS = 1024  # Merging this many rows, however small, costs more than a read from a disk.
_ENTRY_BYTES = 32 << 20  # In a task.
# A section has up to two blocks more than its range.
_MOST_ENTRIES = cuts.MAX_SHARD_ROWS + 3 * FAN_IN * runs.BLOCK_ENTRIES


class MergeTask(NamedTuple):
    """Each task reads from every run of its group, so they share one list of those, in a staged file."""

    stream: Stream
    spec: Spec | None
    listing: int
    block: tuple[int, int]
    low: int
    high: int
    size: int


@dataclasses.dataclass(frozen=True)
class Merge:
    """From `Staged` to `Staged`. It has no tasks where ranges are large enough as they are."""

    staging: Staging
    shard_bytes: int
    title = "Merging"
    rewrites_rows = True

    def tasks(self, staged: Staged) -> list[MergeTask]:
        if not (streams := self.streams(staged)):
            return []
        with self.staging.writing() as listing:
            return [task for stream in streams for task in _tasks(staged, stream, listing)]

    def run(self, task: MergeTask, report: Report) -> Staged:
        """A range is cut for the average, and makes several runs only if very many entries have one hash."""
        group = receipts.runs_from_json(json.loads(bytes(self.staging.read(task.listing, [task.block])[0])))
        (sections,) = runs.by_range(group, [(task.low, task.high)])
        most = min(_MOST_ENTRIES, 2 * _ENTRY_BYTES // group[0].kind.itemsize)
        return Staged().plus(self._merged(task, some, report) for some in runs.in_groups(sections, most))

    def _merged(self, task: MergeTask, sections: list[Section], report: Report) -> Staged:
        if not len(entries := runs.read_range(self.staging, sections, task.low, task.high)):
            return Staged()
        with self.staging.writing() as file:
            if task.spec:
                for rows, row_pointers in fetching.rows_of(self.staging, entries, arrow_schema(task.spec)):
                    pieces.write_blocks(file, rows, row_pointers)
                    report(min(file.size, task.size))
            return Staged({task.stream: [runs.write(file, entries, task.low, task.high)]})

    def finish(self, staged: Staged, merged: Iterable[Staged]) -> Staged:
        return staged.without(self.streams(staged)).plus(merged)

    def streams(self, staged: Staged) -> list[Stream]:
        """Those to merge: the scattered ones, and smaller ones that would keep their files from being deleted."""
        scattered = self._scattered(staged)
        files = {run.file for stream in scattered for run in staged.runs[stream]}
        sizes = {stream: sum(run.size for run in all_runs) for stream, all_runs in staged.runs.items()}
        largest = max((sizes[stream] for stream in scattered), default=0)

        def is_in_the_way(stream: Stream) -> bool:
            is_small = stream.kind != PART and sizes[stream] <= largest
            return is_small and any(run.file in files for run in staged.runs[stream])

        return [stream for stream in staged.runs if stream in scattered or is_in_the_way(stream)]

    def _scattered(self, staged: Staged) -> list[Stream]:
        """The streams whose readers would make too many requests for the bytes that they get."""
        buckets = joins.bucket_count(staged, staged.runs)
        least = LOCAL_RANGE_BYTES if self.staging.is_local else REMOTE_RANGE_BYTES
        scattered = []
        for stream, all_runs in staged.runs.items():
            worth = sum(run.size for run in all_runs) / least
            if self.staging.is_local:
                worth = max(worth, staged.count(stream) / LOCAL_RANGE_ROWS)
            writers = cuts.writer_count(all_runs, self.shard_bytes) if stream.kind == ROWS else 0
            requests = 0.0
            for run in all_runs:
                width = (run.high - run.low) / pointers.HASH_END
                requests += width * buckets + min(width * writers, run.entries)
            # Merging itself asks each run twice, and no reader can do with less than one request.
            if stream.kind != PART and requests > worth + 4 * len(all_runs) + 2 * (buckets + writers):
                scattered.append(stream)
        return scattered


def _tasks(staged: Staged, stream: Stream, listing: BlockWriter) -> Iterable[MergeTask]:
    spec = staged.specs[stream][0] if stream in staged.specs else None
    by_range: dict[tuple[int, int], list[Run]] = collections.defaultdict(list)
    for run in staged.runs[stream]:
        by_range[run.low, run.high].append(run)
    for (low, high), alike in by_range.items():
        count = -(-len(alike) // FAN_IN)
        groups = [alike[number::count] for number in range(count)]
        # The same cut for all groups, so that the next level finds runs with equal ranges.
        slices = max(
            -(-sum(run.size for run in alike) // (count * pieces.PIECE_BYTES)),
            -(-sum(run.entries for run in alike) // (count * cuts.MAX_SHARD_ROWS)),
            -(-sum(run.entry_bytes for run in alike) // (count * _ENTRY_BYTES)),
        )
        ranges = pointers.slices(low, high, slices)
        for group in groups:
            size = sum(run.size for run in group) // slices
            bare = [run._replace(row_files=run.row_files[:0]) for run in group]
            block = listing.append(json.dumps(receipts.runs_to_json(bare)).encode())
            yield from (MergeTask(stream, spec, listing.number, block, *span, size) for span in ranges)
