"""Join: brings together the entries that have the same hash, a bucket of the hash range at a time.

This is where rows meet whatever else is known by their key, and where it is decided which of them are stored.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from prebatch.errors import InputError
from prebatch.execute import Report
from prebatch.format.columns import Spec, arrow_schema
from prebatch.writer import fetching, pieces, pointers, runs
from prebatch.writer import rows as stored_rows
from prebatch.writer.accounts import DROPPED_COLUMNS, Dropped, Staged, Tally, dropped_rows
from prebatch.writer.pointers import NO_LABEL
from prebatch.writer.runs import DROPPED, PART, ROWS, Section, Stream
from prebatch.writer.staging import BlockWriter, Staging

# Buckets grow in number with the dataset, not in size.
BUCKET_ENTRIES = 1 << 18
CARRIED_BYTES = 4 << 20  # Of what its entries hold besides a pointer, such as a signature.


def bucket_count(staged: Staged, streams: Iterable[Stream]) -> int:
    all_runs = [run for stream in streams for run in staged.runs[stream]]
    entries = sum(run.entries for run in all_runs)
    carried = sum(run.entry_bytes for run in all_runs) - entries * pointers.POINTER.itemsize
    return max(-(-entries // BUCKET_ENTRIES), -(-carried // CARRIED_BYTES))


class Bucket:
    """The entries of one range of hashes, in order, which the rules may change."""

    def __init__(
        self, staging: Staging, entries: dict[Stream, np.ndarray], specs: Mapping[Stream, Spec], file: BlockWriter
    ) -> None:
        self.entries = entries  # Has every stream, even if it is empty here.
        self.tally = Tally()
        self._staging = staging
        self._specs = specs
        self._file = file

    def drop(self, split: str, rows: np.ndarray, reason: str, is_for_training: bool = False) -> None:
        """Adds staged rows of a split to its dropped records."""
        if not len(rows):
            return
        stream = Stream(DROPPED, split)
        listed = [self.entries.get(stream, rows[:0])]
        for batch, entries in fetching.rows_of(
            self._staging, rows.copy(), arrow_schema(self._specs[Stream(ROWS, split)])
        ):
            keys = batch["key"].to_pylist()
            records = dropped_rows([Dropped(split, key, "", reason, False, is_for_training) for key in keys])
            entries["size"] = stored_rows.sizes(records)
            listed.append(pieces.write_blocks(self._file, records, entries))
        self.entries[stream] = pointers.in_order(pointers.joined(listed))

    def of_kind(self, kind: str) -> dict[str, np.ndarray]:
        return {stream.name: entries for stream, entries in self.entries.items() if stream.kind == kind}

    def keys_of(self, stream: Stream, wanted: np.ndarray) -> list[str]:
        return fetching.keys_of(self._staging, wanted, arrow_schema(self._specs[stream]))

    def row_of(self, split: str, wanted: np.ndarray) -> pa.RecordBatch:
        """The first of some staged rows."""
        return next(fetching.rows_of(self._staging, wanted[:1], arrow_schema(self._specs[Stream(ROWS, split)])))[0]

    def key_of(self, split: str, wanted: np.ndarray) -> str:
        """The key of the first of some rows, for a message."""
        return self.keys_of(Stream(ROWS, split), wanted[:1])[0]

    def refuse_duplicates(self, split: str, members: Sequence[str]) -> None:
        """`members` are the input's splits that make up a split of the dataset."""
        streams = [stream for stream in self.entries if stream.kind in (ROWS, DROPPED) and stream.name in members]
        if not streams:  # An append may have passed over all their records.
            return
        arrays = [self.entries[stream] for stream in streams]
        ordered = arrays[0] if len(arrays) == 1 else pointers.in_order(pointers.joined(arrays))
        repeated = ordered[np.flatnonzero(pointers.repeats(ordered))[:1]]
        if len(repeated):
            for stream in streams:
                if len(places := pointers.find(self.entries[stream], repeated)[0]):
                    raise pieces.duplicate_key(self.keys_of(stream, self.entries[stream][places[:1]])[0], split)

    def refuse_unknown_classes(self, split: str, rows: np.ndarray, classes: int, field: str = "label") -> None:
        if classes and (wrong := (rows[field] < NO_LABEL) | (rows[field] >= classes)).any():
            raise InputError(
                f"{self.key_of(split, rows[wrong])} has the {field} {rows[field][wrong][0]}, but there are "
                f"{classes:,} classes, numbered from 0."
            )


class Rules(Protocol):
    def reads(self, stream: Stream) -> bool:
        """Whether the join uses this stream up. Dropped records that it reads are handed on."""

    def overview(self, staged: Staged) -> Any:
        """What every bucket needs to know of the whole."""

    def apply(self, bucket: Bucket, overview: Any) -> Mapping[Stream, np.ndarray]:
        """Gives new entries, and may count in `bucket.tally`."""


@dataclasses.dataclass(frozen=True)
class KeepAll:
    """Makes a part of each split's rows."""

    classes: int = 0

    def reads(self, stream: Stream) -> bool:
        return stream.kind == ROWS

    def overview(self, staged: Staged) -> None:
        return None

    def apply(self, bucket: Bucket, overview: None) -> dict[Stream, np.ndarray]:
        for split, rows in bucket.of_kind(ROWS).items():
            bucket.refuse_duplicates(split, [split])
            bucket.refuse_unknown_classes(split, rows, self.classes)
        return {Stream(PART, split): rows for split, rows in bucket.of_kind(ROWS).items()}


class BucketPlan(NamedTuple):
    """Where the entries of one range of hashes lie."""

    sections: dict[Stream, tuple[np.dtype, list[Section]]]
    low: int
    high: int
    size: int

    def read(self, staging: Staging) -> dict[Stream, np.ndarray]:
        return {
            stream: runs.read_range(staging, sections, self.low, self.high) if sections else np.zeros(0, kind)
            for stream, (kind, sections) in self.sections.items()
        }


def buckets(staged: Staged, streams: Sequence[Stream], at_least: int = 1) -> list[BucketPlan]:
    if not (total := sum(map(staged.count, streams))):
        return []
    ranges = pointers.slices(0, pointers.HASH_END, max(bucket_count(staged, streams), at_least))
    sections = {stream: runs.by_range(staged.runs[stream], ranges) for stream in streams}
    kinds = {stream: staged.runs[stream][0].kind for stream in streams}
    return [
        BucketPlan({one: (kinds[one], sections[one][number]) for one in streams}, low, high, total // len(ranges))
        for number, (low, high) in enumerate(ranges)
    ]


class JoinTask(NamedTuple):
    bucket: BucketPlan
    specs: dict[Stream, Spec]
    overview: Any
    size: int


@dataclasses.dataclass(frozen=True)
class Join:
    """From `Staged` to `Staged`."""

    staging: Staging
    rules: Rules
    title: str = "Sorting"

    def tasks(self, staged: Staged) -> list[JoinTask]:
        if not (planned := buckets(staged, sorted(filter(self.rules.reads, staged.runs)))):
            return []
        specs = {stream: spec for stream, (spec, _) in staged.specs.items()}
        overview = self.rules.overview(staged)
        return [JoinTask(bucket, specs, overview, bucket.size) for bucket in planned]

    def run(self, task: JoinTask, report: Report) -> Staged:
        entries = task.bucket.read(self.staging)
        with self.staging.writing() as file:
            bucket = Bucket(self.staging, entries, task.specs, file)
            made = dict(self.rules.apply(bucket, task.overview))
            made |= {stream: records for stream, records in bucket.entries.items() if stream.kind == DROPPED}
            written = {
                stream: [runs.write(file, pointers.in_order(new), task.bucket.low, task.bucket.high)]
                for stream, new in made.items()
                if len(new)
            }
        specs = {stream: (DROPPED_COLUMNS, "") for stream in written if stream.kind == DROPPED}
        return Staged(written, specs, tally=bucket.tally)

    def finish(self, staged: Staged, joined: Iterable[Staged]) -> Staged:
        return staged.without(filter(self.rules.reads, staged.runs)).plus(joined)
