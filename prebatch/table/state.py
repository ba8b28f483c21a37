"""What a dataset stores, apart from what its splits show. It is the manifest's `table`, which no reader needs."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from prebatch.format.columns import Spec
from prebatch.format.splits import Group, Segment

REMOVED = "removed"  # The reason of rows that are hidden for good.


class Purpose(enum.StrEnum):
    EVALUATION = "evaluation"
    TRAINING = "training"
    COPY = "copy"  # Some training rows stored again, so that a split of only those streams no others.
    PACKED = "packed"  # Rows of tokens, for a dataset whose other row sets are documents.
    DROPPED = "dropped"  # Not rows, but the keys of records that were filtered or quarantined.


@dataclasses.dataclass(frozen=True)
class SideArray:
    """An entry for each row of a row set, in files that lie end to end."""

    paths: list[str]
    dtype: np.dtype

    def to_json(self) -> dict[str, Any]:
        return {"paths": self.paths, "fields": [list(field) for field in self.dtype.descr]}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "SideArray":
        dtype = np.dtype([(name, code, *map(tuple, shape)) for name, code, *shape in value["fields"]])
        if dtype.hasobject:
            raise ValueError("a side array holds only numbers")
        return cls(value["paths"], dtype)


@dataclasses.dataclass(eq=False)
class RowSet:
    """The rows that one command stored of one split of its input, in the order of their keys' hashes."""

    source: str  # The input's split.
    purpose: Purpose
    segment: Segment  # With every row, and with the groups that were attached or derived.
    is_positional: bool = False  # Whether keys were made from the rows' places in their files.
    arrays: dict[str, SideArray] = dataclasses.field(default_factory=dict)
    # The next three name files with a bit for each row. One with no bit set is left out.
    hidden: dict[str, str] = dataclasses.field(default_factory=dict)  # By reason.
    lacking: dict[str, str] = dataclasses.field(default_factory=dict)  # By column: rows that were given no value.
    marks: dict[str, str] = dataclasses.field(default_factory=dict)  # A client's own.
    # The overlay has columns that a client's rules lay over all others. Where a build or a compaction stored such
    # columns in the shards, they are `baked`.
    overlay: Group | None = None
    baked: list[str] = dataclasses.field(default_factory=list)
    retired: list[str] = dataclasses.field(default_factory=list)  # Columns that are stored, and no longer shown.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # A client's own.

    @property
    def rows(self) -> int:
        return self.segment.stored

    @property
    def own_columns(self) -> Spec:
        """Those that are shown when no rule lays any over them."""
        return {name: column for name, column in self.segment.all_columns.items() if name not in self.retired}

    @property
    def columns(self) -> Spec:
        return self.own_columns | (self.overlay.columns if self.overlay else {})

    @property
    def overlaid(self) -> Segment:
        """Every row, with the values that readers see."""
        groups = [*self.segment.groups, self.overlay] if self.overlay else self.segment.groups
        return dataclasses.replace(self.segment, groups=groups)

    def add_group(self, group: Group) -> None:
        """Its columns replace any of the same name."""
        still_used = [other for other in self.segment.groups if other.columns.keys() - group.columns.keys()]
        self.segment = dataclasses.replace(self.segment, groups=[*still_used, group])
        self.retired = [name for name in self.retired if name not in group.columns]

    def copy(self, **changes: Any) -> "RowSet":
        """One that shares only files with this one."""
        return dataclasses.replace(RowSet.from_json(self.to_json()), **changes)

    def paths(self) -> Iterator[str]:
        yield from self.overlaid.paths()
        for array in self.arrays.values():
            yield from array.paths
        for bit_files in (self.hidden, self.lacking, self.marks):
            yield from bit_files.values()

    def to_json(self) -> dict[str, Any]:
        value = {name: field.copy() if isinstance(field, dict | list) else field for name, field in vars(self).items()}
        value["purpose"] = self.purpose.value
        value["segment"] = self.segment.to_json()
        value["arrays"] = {name: array.to_json() for name, array in self.arrays.items()}
        value["overlay"] = self.overlay and self.overlay.to_json()
        return {name: field for name, field in value.items() if field}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "RowSet":
        fields: dict[str, Any] = {
            name: field.copy() if isinstance(field, dict | list) else field for name, field in value.items()
        }
        fields["purpose"] = Purpose(value["purpose"])
        fields["segment"] = Segment.from_json(value["segment"])
        fields["arrays"] = {name: SideArray.from_json(array) for name, array in value.get("arrays", {}).items()}
        fields["overlay"] = Group.from_json(value["overlay"]) if "overlay" in value else None
        return cls(**fields)


@dataclasses.dataclass
class SplitPlan:
    """Which row sets a split shows, and how many of its records are not stored."""

    sources: list[str]
    is_training: bool
    stored_batch: int
    whole_image: bool = False
    filtered: dict[str, int] = dataclasses.field(default_factory=dict)  # By reason.
    quarantined: int = 0

    @property
    def purpose(self) -> Purpose:
        return Purpose.TRAINING if self.is_training else Purpose.EVALUATION

    def shows(self, row_set: RowSet) -> bool:
        return row_set.source in self.sources and row_set.purpose == self.purpose


@dataclasses.dataclass
class Derivation:
    """Where some columns came from."""

    function: dict[str, Any]  # Which one, and its settings, as the client that runs it describes them.
    reads: list[str]
    columns: list[str]
    sources: list[str] | None = None  # None for all, also those that an append adds.
    lost: list[str] = dataclasses.field(default_factory=list)  # It read them too, and they are not stored as it did.
    optional: list[str] = dataclasses.field(default_factory=list)  # Of `reads`, those that it has done without.

    def covers(self, row_set: RowSet) -> bool:
        return self.sources is None or row_set.source in self.sources


@dataclasses.dataclass
class State:
    row_sets: list[RowSet]
    splits: dict[str, SplitPlan]
    derivations: list[Derivation] = dataclasses.field(default_factory=list)
    conditions: dict[str, str] = dataclasses.field(default_factory=dict)  # By source: which rows are selected.
    erased: dict[str, SideArray] = dataclasses.field(default_factory=dict)  # By source: removed rows, since deleted.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # The clients' own.
    packs: list[RowSet] = dataclasses.field(default_factory=list)  # If there are any, the splits show these.

    @property
    def stored(self) -> list[RowSet]:
        """The row sets that hold rows."""
        return [row_set for row_set in self.row_sets if row_set.purpose != Purpose.DROPPED]

    @property
    def primary(self) -> list[RowSet]:
        """Those that hold each row once. A training union has its own row sets of an evaluation split's rows."""
        evaluated = {row_set.source for row_set in self.row_sets if row_set.purpose == Purpose.EVALUATION}
        return [
            row_set
            for row_set in self.row_sets
            if row_set.purpose == (Purpose.EVALUATION if row_set.source in evaluated else Purpose.TRAINING)
        ]

    @property
    def dropped(self) -> list[RowSet]:
        return [row_set for row_set in self.row_sets if row_set.purpose == Purpose.DROPPED]

    def paths(self) -> set[str]:
        erased = {path for array in self.erased.values() for path in array.paths}
        return erased.union(*(row_set.paths() for row_set in (*self.row_sets, *self.packs)))

    def to_json(self) -> dict[str, Any]:
        value = {
            "row_sets": [row_set.to_json() for row_set in self.row_sets],
            "splits": {name: dataclasses.asdict(plan) for name, plan in self.splits.items()},
            "derivations": [dataclasses.asdict(derivation) for derivation in self.derivations],
            "conditions": dict(self.conditions),
            "erased": {source: array.to_json() for source, array in self.erased.items()},
            "notes": dict(self.notes),
            "packs": [pack.to_json() for pack in self.packs],
        }
        return {name: field for name, field in value.items() if field}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "State":
        return cls(
            [RowSet.from_json(row_set) for row_set in value.get("row_sets", [])],
            {name: SplitPlan(**plan) for name, plan in value.get("splits", {}).items()},
            [Derivation(**derivation) for derivation in value.get("derivations", [])],
            dict(value.get("conditions", {})),
            {source: SideArray.from_json(array) for source, array in value.get("erased", {}).items()},
            dict(value.get("notes", {})),
            [RowSet.from_json(pack) for pack in value.get("packs", [])],
        )
