"""One example as a card: its pictures, its texts, its label and its other values."""

import collections
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from prebatch.format import roles
from prebatch.format.columns import STRING, Column
from prebatch.format.manifest import Manifest
from prebatch.format.splits import Split
from prebatch.report import outlines, pictures
from prebatch.report.markup import Html, clipped, tag

_PICTURES = 4
_TEXTS = 4
_TEXT_CHARACTERS = 500
_VALUES = 8
_NUMBERS = 6
_CLASSES_NAMED = 6


class Cards:
    def __init__(self, manifest: Manifest, split: Split) -> None:
        spec = roles.with_roles(split.columns, manifest.recipe.get("roles", {}))
        drawn = {}
        for name, column in spec.items():
            if role := _role(column):
                drawn[name] = role
        self._roles = {name: column.role for name, column in spec.items()}
        self._classes = manifest.classes or []
        self._drawn = dict(sorted(drawn.items(), key=lambda item: item[1] == "mask")[:_PICTURES])
        self._texts = [name for name, column in split.columns.items() if column.dtype == STRING and name != "key"]
        self._values = [
            name
            for name, column in split.columns.items()
            if column.is_numeric and math.prod(column.shape) <= _NUMBERS
            if name not in (*drawn, "label", "is_pseudo", "confidence")
        ]

    @property
    def count(self) -> int:
        """How many fill a few lines of the page."""
        return 16 if len(self._drawn) == 1 else 12

    def grid(self, rows: Iterable[Mapping[str, Any]], more: Callable[[Any], Html] | None = None) -> Html:
        """`more` makes a last part of each row's caption."""
        if not (cards := [self._card(row, more(row) if more else None) for row in rows]):
            return tag("p.note", "These rows lie in stored batches too large to read for a report.")
        return tag("div.cards" if len(self._drawn) == 1 else "div.cards wide", *cards)

    def _card(self, row: Mapping[str, Any], more: Html | None) -> Html:
        texts = (
            tag(
                "p.text",
                tag("b", clipped(name)) if len(self._texts) > 1 else None,
                clipped(row[name], _TEXT_CHARACTERS),
                dir="auto",
            )
            for name in self._texts[:_TEXTS]
        )
        values = [f"{clipped(name)} {_numbers(row[name])}" for name in self._values[:_VALUES]]
        confidence = f" {row['confidence']:.2f}" if isinstance(row.get("confidence"), np.floating) else ""
        caption = tag(
            "figcaption",
            tag("strong", self._label(row["label"])) if isinstance(row.get("label"), np.ndarray | np.generic) else None,
            objects_named(row, self._classes),
            tag("span.badge", "model-labelled" + confidence) if row.get("is_pseudo") is np.True_ else None,
            tag("code", clipped(row["key"])) if "key" in row else None,
            tag("small", " · ".join(values)) if values else None,
            more,
        )
        return tag("figure", self._pictures(row), *texts, caption)

    def _pictures(self, row: Mapping[str, Any]) -> Html | None:
        images = []
        under = None
        for name, role in self._drawn.items():
            picture = pictures.overlay(row[name], under) if role == "mask" else pictures.thumbnail(row[name])
            if under is None and role == "image":
                under = picture
            if role == "image":
                picture = outlines.drawn(picture, row[name], row, self._roles)
            kind = "img.exact" if max(picture.shape[:2]) <= pictures.EXACT_SIDE else "img"
            images.append(tag(kind, src=pictures.data_url(picture), alt=clipped(name), title=clipped(name)))
        return tag("div.pictures", *images) if images else None

    def _label(self, label: np.ndarray | np.generic) -> str:
        if isinstance(label, np.integer):
            return "no label" if label == -1 else class_name(self._classes, int(label))
        if isinstance(label, np.ndarray) and label.shape == (len(self._classes),):
            named = [
                class_name(self._classes, at) + ("" if label[at] == 1 else f" {label[at]:.2f}")
                for at in np.flatnonzero(label).tolist()
            ]
            ending = ", …" if len(named) > _CLASSES_NAMED else ""
            return ", ".join(named[:_CLASSES_NAMED]) + ending or "no class"
        return f"label {_numbers(label)}"


def class_name(classes: list[str], label: int) -> str:
    return clipped(classes[label], 60) if 0 <= label < len(classes) else f"label {label}"


def objects_named(row: Mapping[str, Any], classes: list[str]) -> Html | None:
    """The commonest classes among a row's boxes, with their counts."""
    labels = row.get("box_labels")
    if not isinstance(labels, np.ndarray) or labels.ndim != 1 or labels.dtype.kind not in "iu":
        return None
    counts = collections.Counter(labels.tolist())
    named = [f"{count} x {class_name(classes, label)}" for label, count in counts.most_common(_CLASSES_NAMED)]
    ending = ", …" if len(counts) > _CLASSES_NAMED else ""
    return tag("strong", ", ".join(named) + ending or "no objects")


def _role(column: Column) -> str | None:
    """How to draw a column; None for one that is no picture, whatever its name."""
    if len(column.shape) < 2 or 0 in column.shape:
        return None
    if column.role in roles.PICTURES:
        return column.role
    return roles.IMAGE if column.dtype == "uint8" and column.shape[2:] in ((1,), (3,)) else None


def _numbers(value: np.ndarray | np.generic) -> str:
    items = [f"{item:.3g}" if isinstance(item, float) else str(item) for item in value.flat[:_NUMBERS].tolist()]
    ending = ", …" if value.size > _NUMBERS else ""
    return f"[{', '.join(items)}{ending}]" if value.ndim else items[0]
