"""The figures that a build put in the manifest. A change counts them again, or drops those that it outdates."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_jobs.changes import derivations
from beam_jobs.steps.lineage import ANALYSIS
from prebatch.format.splits import Split
from prebatch.reader.splits import SplitReader
from prebatch.table.commit import Change
from prebatch.table.state import REMOVED
from transforms import statistics

_CLASS_COUNTS = "class_counts"
_OF_RECORDS = "read", "quarantined", "first_quarantined", "lists"  # In `provenance`. The splits have today's counts.


def refresh(change: Change, splits: Mapping[str, Split]) -> None:
    """`splits` are those that the change is about to publish."""
    _drop_outdated(change, splits)
    analysed = change.recipe.get("training_splits", ["train"])[0]
    for column in list(change.attributes.get(_CLASS_COUNTS, ())):
        split = splits[analysed]
        before = change.before.splits[analysed]
        maker = derivations.maker_of(change, column)
        is_replaced = maker is not None and maker.function["location"] == ANALYSIS
        if not is_replaced and column in split.columns and statistics.has_classes(split.columns[column]):
            change.attributes[_CLASS_COUNTS][column] = _class_figures(change, analysed, split, column)
        elif not is_replaced or _rows_of(split) != _rows_of(before):
            del change.attributes[_CLASS_COUNTS][column]
            change.warnings.append(
                f"The class counts of {column!r} were dropped from the manifest. They cannot be made again, since "
                "the column no longer holds what the build counted."
            )


def _drop_outdated(change: Change, splits: Mapping[str, Split]) -> None:
    """These speak of the records as the build read them, so hiding a row does not outdate them."""
    has_other_records = _records_of(change, splits) != _records_of(change, change.before.splits)
    changed = {name for row_set in change.state.stored for name in change.changed_columns(row_set)}
    compared = change.recipe.get("dedupe")
    read_by_figure = {
        **dict.fromkeys(_OF_RECORDS, ()),
        "texts_cut": ("text",),
        "evaluation_overlap": (compared,),
        "label_conflicts": (compared, "label"),
    }
    for figure, columns in read_by_figure.items():
        if has_other_records or changed.intersection(columns):
            change.provenance.pop(figure, None)


def _records_of(change: Change, splits: Mapping[str, Split]) -> dict[str, tuple[int, int, int]]:
    own = {name: split for name, split in splits.items() if name in change.state.splits}
    read = {name: split.packing["documents"]["read"] if split.packing else split.read for name, split in own.items()}
    return {name: (read[name], split.quarantined, split.filtered.get(REMOVED, 0)) for name, split in own.items()}


def _rows_of(split: Split) -> list[Any]:
    return [(segment.shards, segment.selection) for segment in split.all_segments()]


def _class_figures(change: Change, name: str, split: Split, column: str) -> dict[str, Any]:
    """The list of counts never gets shorter, since a model's weights are as long."""
    kind = split.columns[column]
    earlier = change.attributes[_CLASS_COUNTS][column]["counts"]
    if column == "label" and _CLASS_COUNTS in split.labels and not kind.shape:
        return statistics.class_figures(split.labels[_CLASS_COUNTS])
    reader = SplitReader(change.root, dataclasses.replace(change.files.manifest, splits={name: split}), name)
    chunks = (chunk[column] for _, chunk in reader.scan_numpy([column], joined=True))
    if statistics.is_multi_hot(kind):
        totals = np.zeros(kind.shape, np.int64)
        for chunk in chunks:
            totals += np.count_nonzero(chunk.astype(np.float32) >= 0.5, axis=0)
        return statistics.class_figures(totals.tolist(), split.examples)
    tally = collections.Counter({-1: 0})
    for chunk in chunks:
        labels, counts = np.unique(np.concatenate(chunk) if kind.shape else chunk, return_counts=True)
        tally.update(dict(zip(map(int, labels), counts.tolist(), strict=True)))
    classes = max(len(earlier), len(change.classes or ()) if column == "label" else 0)
    return statistics.label_figures(column, np.array(list(tally)), np.array(list(tally.values())), classes)
