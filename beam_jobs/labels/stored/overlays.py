"""The label columns that readers see, which the rules lay over a row set's own."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from beam_jobs.labels import deciding
from beam_jobs.labels.stored import rows as stored_rows
from beam_jobs.labels.stored.rows import CORRECTED, TRUTH, UNLISTED
from beam_jobs.labels.stored.rules import LabelRules
from prebatch.format.columns import Column, Spec, arrow_schema
from prebatch.format.splits import Segment
from prebatch.table import contents
from prebatch.table.commit import Change
from prebatch.table.state import Purpose, RowSet
from prebatch.writer import groups
from prebatch.writer.pointers import NO_LABEL

COLUMNS = "label", *deciding.PSEUDO_COLUMNS

# In a row set's notes.
_INPUTS = "labels from"  # All that its label columns follow from. Not thresholds, so a new one writes no label.
_OWN_TYPE = "label type"  # Where the shards have labels of another type than the rows came with.


def refresh(change: Change, rules: LabelRules) -> None:
    """Writes the label columns that are out of date."""
    needed = _range_needed(change, rules)
    for row_set in change.state.stored:
        if row_set.purpose == Purpose.TRAINING and rules.apply:
            deciding.require_class_numbers(row_set.own_columns, row_set.source)
        before = row_set.overlaid
        spec = _columns(row_set, rules, needed)
        attached = {name for group in row_set.segment.groups for name in group.columns}
        unwanted = [name for name in row_set.baked if name != "label" and name not in spec and name not in attached]
        row_set.retired = [name for name in row_set.retired if name not in COLUMNS] + unwanted
        inputs = _inputs(row_set, rules, spec)
        if row_set.notes.get(_INPUTS, []) == inputs:
            continue
        row_set.overlay = None
        row_set.notes[_INPUTS] = inputs
        if spec:
            batches = _batches(change, row_set, rules, spec)
            row_set.overlay = groups.write_group(
                change.files, change.files.name("labels"), row_set.segment, spec, batches
            )
        _note_changes(change, row_set, before)


def note_current(change: Change, row_sets: list[RowSet], rules: LabelRules) -> None:
    """For row sets whose label columns are known to be those that the rules give."""
    needed = _range_needed(change, rules)
    for row_set in row_sets:
        spec = _columns(row_set, rules, needed)
        if all(row_set.overlaid.all_columns.get(name) == column for name, column in spec.items()):
            row_set.notes[_INPUTS] = _inputs(row_set, rules, spec)


def prepare_rewriting(row_set: RowSet) -> None:
    """Before its rows go into new shards, perhaps with the overlay's labels."""
    row_set.notes.pop(_INPUTS, None)
    if row_set.overlay:
        row_set.notes.setdefault(_OWN_TYPE, row_set.own_columns["label"].dtype)


def covered(row_set: RowSet) -> list[str]:
    """The rows' own columns that those of the predictions hide."""
    attached = {name for group in row_set.segment.groups for name in group.columns}
    own = [name for name in row_set.own_columns if name in attached or name not in row_set.baked]
    return [name for name in own if name != "label" and row_set.overlay and name in row_set.overlay.columns]


def own_label(row_set: RowSet) -> Column:
    """The type that its labels came with."""
    return Column(row_set.notes[_OWN_TYPE]) if _OWN_TYPE in row_set.notes else row_set.own_columns["label"]


def set_own_label(row_set: RowSet, dtype: str) -> None:
    if _OWN_TYPE in row_set.notes:
        row_set.notes[_OWN_TYPE] = dtype


def _columns(row_set: RowSet, rules: LabelRules, needed: tuple[int, int]) -> Spec:
    """None where its own label is shown. The label keeps its type, unless that cannot hold the `needed` range."""
    if TRUTH not in row_set.arrays or not (rules.apply or row_set.baked):
        return {}
    label = own_label(row_set)
    limits = np.iinfo(label.dtype)
    if not limits.min <= needed[0] <= needed[1] <= limits.max:
        label = Column("int32" if np.can_cast(label.dtype, np.int32) else "int64")
    spec = deciding.columns(rules.pseudo) | {"label": label}
    keeps_labels = row_set.purpose != Purpose.TRAINING and not row_set.baked
    if keeps_labels and spec == {"label": row_set.own_columns["label"]}:
        return {}
    return spec


def _range_needed(change: Change, rules: LabelRules) -> tuple[int, int]:
    """Of the labels that the rules bring."""
    if not rules.pseudo:
        lowest = NO_LABEL if rules.labelled else 0
        return lowest, 0
    name = stored_rows.predictions_name(rules.teacher)
    highest = 0
    for row_set in stored_rows.training(change):
        if name in row_set.arrays and TRUTH in row_set.arrays and own_label(row_set).row_bytes < 4:
            for _, chunk in change.files.chunks(row_set.arrays[name]):
                highest = max(highest, int(chunk["prediction"].max()))
    return 0, highest


def _inputs(row_set: RowSet, rules: LabelRules, spec: Spec) -> list[Any]:
    if not spec:
        return []
    under = [group.index for group in row_set.segment.groups if group.columns.keys() & spec.keys()]
    inputs: list[Any] = [[f"{name} {column}" for name, column in spec.items()], row_set.arrays[TRUTH].paths, under]
    if row_set.purpose == Purpose.TRAINING:
        predictions = row_set.arrays.get(stored_rows.predictions_name(rules.teacher))
        marks = [row_set.marks.get(UNLISTED), None if rules.labelled else row_set.marks.get(CORRECTED)]
        inputs += [*marks, rules.has_twins or not rules.pseudo, predictions and predictions.paths]
    return inputs


def _batches(change: Change, row_set: RowSet, rules: LabelRules, spec: Spec) -> Iterator[pa.RecordBatch]:
    is_removed = change.files.removed(row_set)
    for rows in stored_rows.of(change, row_set, rules):
        if row_set.purpose == Purpose.TRAINING and rules.apply:
            is_kept = ~is_removed[rows["place"]]
            kept = rows[is_kept]
            deciding.relabel(kept, rules.pseudo, functools.partial(keys_of, change, row_set))
            rows["label"] = NO_LABEL
            rows[is_kept] = kept
        else:
            deciding.keep_true(rows)
        yield pa.record_batch([column.to_arrow(rows[name]) for name, column in spec.items()], arrow_schema(spec))


def keys_of(change: Change, row_set: RowSet, rows: np.ndarray) -> list[str]:
    return change.files.keys(row_set, rows["place"])


def _note_changes(change: Change, row_set: RowSet, before: Segment) -> None:
    """Row by row only where a derived column would otherwise be computed again for all."""
    read = {name for derivation in change.state.derivations for name in derivation.reads}
    for name in COLUMNS:
        rows = np.ones(row_set.rows, bool)
        if name in read and name in row_set.columns and before.all_columns.get(name) == row_set.columns[name]:
            old, new = (change.files.reader(segment).scan([name]) for segment in (before, row_set.overlaid))
            for (first, ours), (_, theirs) in zip(old, new, strict=True):
                rows[first : first + len(ours)] = contents.of_rows(ours) != contents.of_rows(theirs)
        if name in row_set.columns or name in before.all_columns:
            change.note_changed(row_set, name, rows)
