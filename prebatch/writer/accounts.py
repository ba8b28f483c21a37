"""The accounts of a write: what became of every record, and what has been staged."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prebatch.format.columns import STRING, Column, Spec, arrow_schema
from prebatch.writer import rows
from prebatch.writer.runs import Run, Stream

# A dataset lists the records that it does not store in rows with these columns.
DROPPED_COLUMNS = {
    "key": Column(STRING),
    "reason": Column(STRING),
    "file": Column(STRING),
    "is_bad": Column("bool"),
    "is_for_training": Column("bool"),  # Dropped by a rule for training splits, so an evaluation split may have it.
}
PASSED_OVER = "removed before"  # The reason of records that are counted, and whose keys must not be listed.


class Dropped(NamedTuple):
    split: str
    key: str
    file: str
    reason: str
    is_bad: bool  # Quarantined, as opposed to filtered.
    is_for_training: bool = False
    tokens: int = 0  # Of a document that was tokenised.


def dropped_rows(records: Sequence[Dropped]) -> pa.RecordBatch:
    arrays = []
    for name, column in DROPPED_COLUMNS.items():
        values = [getattr(record, name) for record in records]
        if column.is_numeric:
            arrays.append(column.to_arrow(np.array(values)))
        else:  # A file's name, and so a reason, need not be UTF-8.
            arrays.append(pa.array([value.encode(errors="backslashreplace") for value in values], pa.string()))
    return pa.record_batch(arrays, arrow_schema(DROPPED_COLUMNS))


@dataclasses.dataclass
class RecordCounts:
    """Counts by the input's splits."""

    kept: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    quarantined: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    filtered: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)  # Then by reason.
    first_bad: str | None = None

    def add_dropped(self, record: Dropped) -> None:
        if record.is_bad:
            self.quarantined[record.split] += 1
            self.first_bad = self.first_bad or f"{record.key} in {record.file}: {record.reason}"
        else:
            self.filtered.setdefault(record.split, collections.Counter())[record.reason] += 1

    def add(self, other: "RecordCounts") -> None:
        self.kept += other.kept
        self.quarantined += other.quarantined
        self.first_bad = min(filter(None, (self.first_bad, other.first_bad)), default=None)
        for split, reasons in other.filtered.items():
            self.filtered.setdefault(split, collections.Counter()).update(reasons)

    def read(self, split: str) -> int:
        return self.kept[split] + self.quarantined[split] + sum(self.filtered.get(split, {}).values())

    @property
    def splits(self) -> list[str]:
        return sorted({*self.kept, *self.quarantined, *self.filtered})

    @property
    def total(self) -> int:
        return sum(map(self.read, self.splits))


@dataclasses.dataclass
class Tally:
    """Figures that add up over workers, under keys of the caller's choice."""

    counts: collections.Counter[tuple[Any, ...]] = dataclasses.field(default_factory=collections.Counter)
    highest: dict[tuple[Any, ...], tuple[int, np.ndarray]] = dataclasses.field(default_factory=dict)

    def keep_highest(self, key: tuple[Any, ...], count: int, values: np.ndarray) -> None:
        _, known = self.highest.get(key, (count, values[:0]))
        self.highest[key] = count, np.sort(np.concatenate([known, values]))[-count:]

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        for key, (count, values) in other.highest.items():
            self.keep_highest(key, count, values)

    def sum(self, names: Iterable[str], *what: Any) -> int:
        return sum(self.counts[name, *what] for name in names)


@dataclasses.dataclass
class Staged:
    """Describes what one staged file holds, or all of them."""

    runs: dict[Stream, list[Run]] = dataclasses.field(default_factory=dict)
    # The columns of each stream whose entries have rows, with the key of a row that has them.
    specs: dict[Stream, tuple[Spec, str]] = dataclasses.field(default_factory=dict)
    records: RecordCounts = dataclasses.field(default_factory=RecordCounts)
    tally: Tally = dataclasses.field(default_factory=Tally)

    def add_spec(self, stream: Stream, spec: Spec, key: str) -> None:
        known, known_key = self.specs.setdefault(stream, (spec, key))
        rows.check_same(known, spec, repr(known_key), repr(key))

    def without(self, streams: Iterable[Stream]) -> "Staged":
        """For a phase that has used them up. Their columns stay, since other entries may point at their rows."""
        gone = set(streams)
        return dataclasses.replace(self, runs={name: runs for name, runs in self.runs.items() if name not in gone})

    def plus(self, others: Iterable["Staged"]) -> "Staged":
        total = Staged()
        for part in itertools.chain([self], others):
            for stream, runs in part.runs.items():
                total.runs.setdefault(stream, []).extend(runs)
            for stream, (spec, key) in part.specs.items():
                total.add_spec(stream, spec, key)
            total.records.add(part.records)
            total.tally.add(part.tally)
        return total

    def files(self) -> dict[int, int]:
        """All that hold its runs or their rows, each with the bytes that it must have."""
        ends: dict[int, int] = {}
        for run in itertools.chain.from_iterable(self.runs.values()):
            for file, end in [(run.file, run.end), *run.row_files[["file", "end"]].tolist()]:
                ends[file] = max(end, ends.get(file, 0))
        return ends

    def count(self, stream: Stream) -> int:
        return sum(run.entries for run in self.runs.get(stream, ()))
