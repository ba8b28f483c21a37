"""Join: brings together the entries that have the same hash, a bucket of the hash range at a time.

This is where rows meet whatever else is known by their key, and where it is decided which of them are stored.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from prebatch.errors import InputError
from prebatch.format.columns import Spec, arrow_schema
from prebatch.writer import pieces, pointers, runs
from prebatch.writer.census import Staged, Tally
from prebatch.writer.phases import Report
from prebatch.writer.pointers import NO_LABEL
from prebatch.writer.runs import DROPPED, PART, ROWS, Section, Stream
from prebatch.writer.staging import Staging

BUCKET_ENTRIES = 1 << 18  # Buckets grow in number with the dataset, not in size.


def bucket_count(entries: int) -> int:
    return -(-entries // BUCKET_ENTRIES)


class Bucket:
    """The entries of one range of hashes, in order, which the rules may change."""

    def __init__(self, staging: Staging, entries: Mapping[Stream, np.ndarray], specs: Mapping[Stream, Spec]) -> None:
        self.entries = entries  # Has every stream, even if it is empty here.
        self.tally = Tally()
        self._staging, self._specs = staging, specs

    def of_kind(self, kind: str) -> dict[str, np.ndarray]:
        return {stream.name: entries for stream, entries in self.entries.items() if stream.kind == kind}

    def keys_of(self, stream: Stream, wanted: np.ndarray) -> list[str]:
        return pieces.keys_of(self._staging, wanted, arrow_schema(self._specs[stream]))

    def key_of(self, split: str, wanted: np.ndarray) -> str:
        """The key of the first of some rows, for a message."""
        return self.keys_of(Stream(ROWS, split), wanted[:1])[0]

    def refuse_duplicates(self, split: str, members: Sequence[str]) -> None:
        """`members` are the input's splits that make up a split of the dataset."""
        streams = [stream for stream in self.entries if stream.kind in (ROWS, DROPPED) and stream.name in members]
        arrays = [self.entries[stream] for stream in streams]
        ordered = arrays[0] if len(arrays) == 1 else pointers.in_order(pointers.joined(arrays))
        repeated = ordered[np.flatnonzero(pointers.repeats(ordered))[:1]]
        for stream in streams if len(repeated) else ():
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
        """Whether the join uses this stream up."""

    def facts(self, staged: Staged) -> Any:
        """What every bucket needs to know of the whole."""

    def apply(self, bucket: Bucket, facts: Any) -> Mapping[Stream, np.ndarray]:
        """Gives new entries, and may count in `bucket.tally`."""


@dataclasses.dataclass(frozen=True)
class KeepAll:
    """Makes a part of each split's rows."""

    classes: int = 0

    def reads(self, stream: Stream) -> bool:
        return stream.kind in (ROWS, DROPPED)

    def facts(self, staged: Staged) -> None:
        return None

    def apply(self, bucket: Bucket, facts: None) -> dict[Stream, np.ndarray]:
        for split, rows in bucket.of_kind(ROWS).items():
            bucket.refuse_duplicates(split, [split])
            bucket.refuse_unknown_classes(split, rows, self.classes)
        return {Stream(PART, split): rows for split, rows in bucket.of_kind(ROWS).items()}


class Share(NamedTuple):
    sections: dict[Stream, tuple[np.dtype, list[Section]]]
    specs: dict[Stream, Spec]
    facts: Any
    low: int
    high: int
    size: int


@dataclasses.dataclass(frozen=True)
class Join:
    """From `Staged` to `Staged`."""

    staging: Staging
    rules: Rules
    title: str = "Sorting"

    def tasks(self, staged: Staged) -> list[Share]:
        streams = sorted(filter(self.rules.reads, staged.runs))
        if not (total := sum(map(staged.count, streams))):
            return []
        ranges, facts = pointers.slices(0, pointers.HASH_END, bucket_count(total)), self.rules.facts(staged)
        sections = {stream: runs.by_range(staged.runs[stream], ranges) for stream in streams}
        specs = {stream: spec for stream, (spec, _) in staged.specs.items()}
        kinds = {stream: staged.runs[stream][0].kind for stream in streams}
        return [
            Share(
                {one: (kinds[one], sections[one][number]) for one in streams}, specs, facts, *span, total // len(ranges)
            )
            for number, span in enumerate(ranges)
        ]

    def run(self, share: Share, report: Report) -> Staged:
        entries = {
            stream: runs.read_range(self.staging, sections, share.low, share.high) if sections else np.zeros(0, kind)
            for stream, (kind, sections) in share.sections.items()
        }
        bucket = Bucket(self.staging, entries, share.specs)
        made = self.rules.apply(bucket, share.facts)
        with self.staging.writing() as file:
            written = {
                stream: [runs.write(file, pointers.in_order(new), share.low, share.high)]
                for stream, new in made.items()
                if len(new)
            }
        return Staged(written, tally=bucket.tally)

    def finish(self, staged: Staged, joined: Iterable[Staged]) -> Staged:
        return staged.without(filter(self.rules.reads, staged.runs)).plus(joined)
