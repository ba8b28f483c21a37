"""The accounts of a write: what became of every record, and what has been staged."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from prebatch.format.columns import Spec
from prebatch.writer import rows
from prebatch.writer.runs import Run, Stream


class Dropped(NamedTuple):
    split: str
    key: str
    file: str
    reason: str
    is_bad: bool  # Quarantined, as opposed to filtered.


@dataclasses.dataclass
class Census:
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

    def add(self, other: "Census") -> None:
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
    census: Census = dataclasses.field(default_factory=Census)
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
        for part in (part for parts in ([self], others) for part in parts):
            for stream, runs in part.runs.items():
                total.runs.setdefault(stream, []).extend(runs)
            for stream, (spec, key) in part.specs.items():
                total.add_spec(stream, spec, key)
            total.census.add(part.census)
            total.tally.add(part.tally)
        return total

    def count(self, stream: Stream) -> int:
        return sum(run.entries for run in self.runs.get(stream, ()))
