"""What later changes need to know about a dataset, and no reader does. It is a file that each version lists."""

import dataclasses
import json
from typing import Any

import numpy as np

from beam_jobs.recipe.settings import PseudoLabels
from prebatch.format.columns import Spec
from prebatch.format.splits import Group, Segment
from prebatch.writer.pointers import HASHES

FILE_NAME = "record.json"
PROVENANCE_KEY = "record"

# What a stock's rows are for: evaluation, training, or a stored copy of the training rows that have a true label.
PLAIN, TRAINING, TWIN = "plain", "training", "twin"

FACTS = np.dtype([*HASHES, ("label", "<i4")])  # The true label.


@dataclasses.dataclass(frozen=True)
class Stock:
    """The rows that one build or append stored of one split of its input, in the order of their hashes.

    Its paths name files that have an entry, or a bit, for each row. None stands for a file with no bit set.
    """

    source: str
    role: str
    segment: Segment  # With every row, and with the groups that `annotate` wrote.
    facts: str
    relabelled: list[str] = dataclasses.field(default_factory=list)  # The shards' columns that label rules made.
    removed: str | None = None
    unlisted: str | None = None  # Not in the `labelled` list.
    lacking: dict[str, str] = dataclasses.field(default_factory=dict)  # By column, the rows that were given no value.
    predictions: dict[str, str] = dataclasses.field(default_factory=dict)  # By teacher.
    labels: Group | None = None  # The label columns that readers see, unless the shards have them.
    labels_from: list[Any] = dataclasses.field(default_factory=list)  # All that those columns follow from.

    @property
    def columns(self) -> Spec:
        return self.segment.all_columns

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "segment": self.segment.to_json(), "labels": self.labels and self.labels.to_json()}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Stock":
        labels = value["labels"] and Group.from_json(value["labels"])
        return cls(**{**value, "segment": Segment.from_json(value["segment"]), "labels": labels})


@dataclasses.dataclass(frozen=True)
class Shape:
    """A split: the stocks that it shows, and the records that were read for it and are no longer stored."""

    sources: list[str]
    role: str
    stored_batch: int
    whole_image: bool
    filtered: dict[str, int]
    quarantined: int

    def shows(self, stock: Stock) -> bool:
        return stock.source in self.sources and stock.role == self.role


@dataclasses.dataclass(frozen=True)
class Rules:
    labelled: str | None = None
    pseudo_labels: dict[str, Any] | None = None  # As JSON, since the files that it names may be gone.
    teacher: str = ""  # Names the predictions in use, whether a model or a table gave them.
    depends: list[str] = dataclasses.field(default_factory=list)
    keeps_true: bool = False  # Whether true labels stay although no list says so.
    least_merit: dict[str, int] = dataclasses.field(default_factory=dict)  # By class, under `max_per_class`.

    @property
    def origin(self) -> PseudoLabels | None:
        return PseudoLabels.model_construct(**self.pseudo_labels) if self.pseudo_labels else None

    @property
    def has_twins(self) -> bool:
        return bool(self.labelled or self.keeps_true)

    @property
    def apply(self) -> bool:
        return bool(self.has_twins or self.pseudo_labels)


@dataclasses.dataclass
class Record:
    seed: int
    stocks: list[Stock]
    shapes: dict[str, Shape]  # By the split's name. Twins follow from these and the rules.
    rules: Rules
    gone: dict[str, str] = dataclasses.field(default_factory=dict)  # By source, removed rows that `compact` deleted.

    @property
    def sets_labels(self) -> bool:
        """Whether readers get their labels from `facts` and the rules, and not from the shards as they are."""
        return self.rules.apply or any(stock.relabelled for stock in self.stocks)

    def to_bytes(self) -> bytes:
        shapes = {name: vars(shape) for name, shape in self.shapes.items()}
        stocks = [stock.to_json() for stock in self.stocks]
        return json.dumps({**vars(self), "stocks": stocks, "shapes": shapes, "rules": vars(self.rules)}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Record":
        value = json.loads(data)
        shapes = {name: Shape(**shape) for name, shape in value["shapes"].items()}
        stocks = list(map(Stock.from_json, value["stocks"]))
        return cls(value["seed"], stocks, shapes, Rules(**value["rules"]), value["gone"])

    def own_paths(self) -> set[str]:
        """The files that only this record names."""
        return set(self.gone.values()) | {
            path
            for stock in self.stocks
            for path in (
                stock.facts,
                stock.removed,
                stock.unlisted,
                *stock.lacking.values(),
                *stock.predictions.values(),
            )
            if path
        }


def labels_from(stock: Stock, rules: Rules) -> list[Any]:
    """Thresholds are not among these, so a new one rewrites no label."""
    origin = rules.origin
    columns = [stock.facts, bool(origin), origin and origin.top_k]
    if stock.role != TRAINING:
        return columns
    return [*columns, stock.unlisted, rules.has_twins or not origin, stock.predictions.get(rules.teacher)]
