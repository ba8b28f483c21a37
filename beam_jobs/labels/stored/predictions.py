"""Keeps a prediction for each training row, from a table or a teacher, and never from two of them."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from beam_jobs.labels import deciding, joining, prediction_tables
from beam_jobs.labels.stored import overlays, teaching
from beam_jobs.labels.stored import rows as stored_rows
from beam_jobs.labels.stored import rules as label_rules
from beam_jobs.labels.stored.rules import LabelRules
from beam_jobs.recipe.settings import PseudoLabels
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.table import derive
from prebatch.table.commit import Change
from prebatch.table.matching import Lookup
from prebatch.table.state import RowSet
from prebatch.writer import folder, pointers
from prebatch.writer.pointers import NO_LABEL


def refresh(change: Change, unseen: Sequence[str]) -> int:
    """Predicts the rows that are new, or whose values changed. Returns how many a model was asked about.

    A teacher is not shown the columns `unseen`.
    """
    rules = label_rules.of(change)
    _forget_changed(change, rules)
    if not (pseudo := rules.pseudo):
        return 0
    for row_set in stored_rows.training(change):  # Before a model has run for hours.
        deciding.require_class_numbers(row_set.own_columns, row_set.source)
    lacking = {row_set: _unpredicted(change, row_set, rules) for row_set in stored_rows.training(change)}
    lacking = {row_set: rows for row_set, rows in lacking.items() if rows.any()}
    if lacking and pseudo.table:
        if storage.stat(pseudo.table) is None and "*" not in pseudo.table:
            raise InputError(f"Some rows need predictions, but {pseudo.table} is gone. Set pseudo_labels.table.")
        join_table(change, rules, stored_rows.training(change), pseudo.table, must_agree=True)
    elif lacking and pseudo.teacher:
        teaching.refuse_another(change, rules, unseen)
        for row_set, fresh in teaching.predict(change, rules, lacking, unseen).items():
            _fill(change, rules, row_set, fresh)
        folder.clear_staging(change.root, teaching.checkpoints(change, rules))
        return sum(int(rows.sum()) for rows in lacking.values())
    return 0


def forget(change: Change, is_forgotten: Callable[[str], bool]) -> None:
    """Drops the kept predictions of some teachers."""
    for row_set in change.state.row_sets:
        for teacher in filter(is_forgotten, stored_rows.teachers_of(row_set)):
            del row_set.arrays[stored_rows.predictions_name(teacher)]
    rules = label_rules.of(change)
    rules.reads = {teacher: reads for teacher, reads in rules.reads.items() if not is_forgotten(teacher)}
    rules.save(change)


def join_table(change: Change, rules: LabelRules, row_sets: Sequence[RowSet], url: str, *, must_agree: bool) -> None:
    """Gives the table's predictions to the rows that have none. With `must_agree`, the others must have the table's."""
    pseudo = rules.pseudo
    assert pseudo
    if pseudo.table and pseudo.selects and not prediction_tables.check(url):
        raise UsageError(f"min_confidence and max_per_class need a confidence column, which {url} lacks.")
    dtype = np.dtype([*pointers.HASHES, *deciding.predicted_fields(pseudo)])
    lookup = Lookup.of(change.staging, prediction_tables.entries(url, pseudo, change.classes, change.seed), dtype)

    def joined(row_set: RowSet) -> Iterator[np.ndarray]:
        keys_of = functools.partial(overlays.keys_of, change, row_set)
        is_removed = change.files.removed(row_set)
        for rows in stored_rows.of(change, row_set, rules):
            known = rows.copy()
            joining.take_predictions(rows, *lookup.find(rows), keys_of)
            shift = np.nan_to_num(rows["confidence"], nan=1) - np.nan_to_num(known["confidence"], nan=1)
            differs = (rows["prediction"] != known["prediction"]) | (abs(shift) > 0)
            differs &= (known["prediction"] != NO_LABEL) & ~is_removed[rows["place"]]
            if must_agree and differs.any():
                raise UsageError(
                    f"{url} now has another prediction for {keys_of(rows[differs][:1])[0]!r} than the dataset has, so "
                    f"nothing was changed. Run `prebatch label` with --set pseudo_labels.table={url} first, so that "
                    "all rows have their predictions from one table."
                )
            yield rows

    for row_set in row_sets:
        _fill(change, rules, row_set, joined(row_set))


def _forget_changed(change: Change, rules: LabelRules) -> None:
    """Where it is not known what a model read, that may be any column which was there."""
    were_there = [name for split in change.before.splits.values() for name in split.columns]
    for row_set in stored_rows.training(change):
        for teacher in filter(label_rules.is_model, stored_rows.teachers_of(row_set)):
            reads = [name for name in rules.reads.get(teacher, were_there) if name not in overlays.COLUMNS]
            is_stale = change.changed_rows(row_set, reads)
            name = stored_rows.predictions_name(teacher)
            if is_stale.any() and row_set not in change.added:
                array = row_set.arrays[name]
                chunks = (_without(chunk, is_stale[rows]) for rows, chunk in change.files.chunks(array))
                row_set.arrays[name] = change.files.write_array("predictions", array.dtype, chunks)


def _without(predictions: np.ndarray, which: np.ndarray) -> np.ndarray:
    predictions[which] = 0
    predictions["prediction"][which] = NO_LABEL
    predictions["confidence"][which] = np.nan
    return predictions


def _unpredicted(change: Change, row_set: RowSet, rules: LabelRules) -> np.ndarray:
    """Rows with a true label are predicted too, to score the teacher, but it is not run again just for those."""
    lacking = derive.computable(change, row_set, rules.reads.get(rules.teacher, ()))
    is_needed = rules.teacher not in stored_rows.teachers_of(row_set)
    for rows in stored_rows.of(change, row_set, rules):
        lacking[rows["place"]] &= rows["prediction"] == NO_LABEL
        is_needed |= bool((lacking[rows["place"]] & ~deciding.has_usable_label(rows)).any())
    return lacking & is_needed


def _fill(change: Change, rules: LabelRules, row_set: RowSet, fresh: Iterable[np.ndarray]) -> None:
    """Gives the rows that have no prediction those of `fresh`, which is cut as side arrays are."""
    pseudo: PseudoLabels | None = rules.pseudo
    dtype = np.dtype(deciding.predicted_fields(pseudo))

    def chunks() -> Iterator[np.ndarray]:
        for known, new in zip(stored_rows.of(change, row_set, rules), fresh, strict=True):
            yield np.where(
                known["prediction"] == NO_LABEL, pointers.narrowed(new, dtype), pointers.narrowed(known, dtype)
            )

    array = change.files.write_array("predictions", dtype, chunks())
    row_set.arrays[stored_rows.predictions_name(rules.teacher)] = array
