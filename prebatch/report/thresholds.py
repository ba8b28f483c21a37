"""Help in choosing `min_confidence`: what each threshold keeps and how often that is right, and what was dropped."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from prebatch.format.columns import as_rows
from prebatch.format.manifest import Manifest
from prebatch.format.splits import Split
from prebatch.reader.splits import SplitReader
from prebatch.report.cards import Cards, class_name
from prebatch.report.markup import Html, clipped, joined, table, tag
from prebatch.report.survey import ROW_BYTES

_HEAD = "min_confidence", "model-labelled rows", "accuracy", "measured on"


def curve(split: Split) -> list[list[str]]:
    """A heading and rows, as text. Thresholds too low to drop anything are left out."""
    rows = split.labels.get("thresholds", [])
    lines = [list(_HEAD)]
    for place, row in enumerate(rows):
        if not place or (row["kept"], row["scored"]) != (rows[0]["kept"], rows[0]["scored"]):
            accuracy = f"{row['correct'] / row['scored']:.1%}" if row["scored"] else "-"
            lines.append([f"{row['threshold']:g}", f"{row['kept']:,}", accuracy, f"{row['scored']:,}"])
    width = len(_HEAD) if rows and rows[0]["scored"] else 2
    return [line[:width] for line in lines] if rows else []


def section(root: str, manifest: Manifest, split: Split) -> Html:
    parts: list[Html] = []
    if lines := curve(split):
        note = "Accuracy is measured on rows with a true label. It flatters a teacher that was trained on them."
        parts += [tag("h3", "Rows and accuracy by threshold"), table(lines[0], lines[1:], range(4))]
        if len(lines[0]) > 2:
            parts.append(tag("p.note", note))
    if dropped := split.labels.get("dropped"):
        classes = manifest.classes or []
        listed = [
            (clipped(row["key"]), class_name(classes, row["label"]), f"{row['confidence']:.3f}", row["reason"])
            for row in dropped
        ]
        parts.append(tag("h3", "Dropped rows ", tag("span.note", "those that came closest to being kept")))
        if stored := list(_stored(root, manifest, split, dropped)):
            parts.append(Cards(manifest, split).grid(stored))
        parts.append(table(["key", "prediction", "confidence", "dropped as"], listed, [2]))
    return joined(parts)


def _stored(root: str, manifest: Manifest, split: Split, dropped: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A build does not store the rows that it drops, but `label` only hides them."""
    segments = split.all_segments()
    readers: dict[int, SplitReader] = {}
    left = ROW_BYTES
    for row in dropped:
        if "row" not in row:
            continue
        number = row["segment"]
        if number not in readers:
            readers[number] = SplitReader(root, manifest, segments[number].unselected())
        left -= int(np.max(readers[number].index.length))
        if left >= 0:
            yield from as_rows(readers[number].take([row["row"]], split.columns))
