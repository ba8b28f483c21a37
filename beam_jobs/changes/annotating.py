"""`prebatch annotate`: adds or replaces columns, with the values of a table that is joined by `key`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_jobs.changes import column_tables, derivations, duplicates, finishing, near_copies, opening
from beam_jobs.changes.column_tables import TableInput
from beam_jobs.changes.finishing import Outcome
from beam_jobs.changes.opening import Path
from beam_jobs.labels import deciding
from beam_jobs.labels.stored import overlays
from beam_jobs.labels.stored import rows as stored_rows
from beam_jobs.labels.stored import rules as label_rules
from beam_jobs.labels.stored.rows import CORRECTED, TRUE_LABEL, TRUTH, UNLISTED
from beam_jobs.launch.executors import RunOptions
from beam_jobs.recipe import yaml_files
from prebatch import storage
from prebatch.errors import UsageError
from prebatch.table import attach, identities, packs
from prebatch.table.attach import Attached, KeyedTable
from prebatch.table.commit import Change
from prebatch.table.state import Purpose, RowSet


def annotate(
    dataset: Path,
    table: TableInput,
    overrides: Mapping[str, Any] | None = None,
    *,
    splits: Sequence[str] = (),
    runner_config: Path = "local",
    beam_flags: Sequence[str] = (),
    show_progress: bool = False,
) -> Outcome:
    """Adds or corrects columns, as `prebatch annotate` does. Whatever came from a corrected value is computed again.

    Args:
        dataset: The dataset's folder or URL.
        table: A file, folder or glob, a DataFrame or an Arrow table. It has `key`, and maybe `split`.
        overrides: What `--set` would give: `roles`, and keys that say how the table is read, such as `columns`.
        splits: Which splits' rows are meant. Needed only where a key names a row in each of several.
        runner_config: Where derived columns and predictions are computed again: a runner's name, or a YAML file.
        beam_flags: Further flags for Beam.
        show_progress: Whether to show progress.

    Example:
        annotate("built", pandas.DataFrame({"key": ["cat/17.jpg"], "label": ["dog"]}))
    """
    given = yaml_files.overridden({}, yaml_files.plain(overrides or {}))
    new_roles = given.pop("roles", {})
    with opening.changing(dataset, RunOptions(runner_config, beam_flags, show_progress)) as change:
        row_sets = change.stored_of(change.sources_of(splits))
        attached = give_values(change, row_sets, table, given, may_share_keys=bool(splits))
        duplicates.among_corrected(change)
        change.set_roles(new_roles)
        _warn(change, attached)
        url = storage.absolute(table) if isinstance(table, str | os.PathLike) else None
        return finishing.finish(change, {"command": "annotate", "table": url, "columns": list(attached.columns)})


def give_values(
    change: Change, row_sets: Sequence[RowSet], table: TableInput, keys: Mapping[str, Any], *, may_share_keys: bool
) -> Attached:
    """Attaches a table, and keeps the row sets' side arrays true."""
    keyed = column_tables.read(change, row_sets, table, keys)
    _refuse_made_columns(change, keyed)
    for row_set in row_sets:
        identities.keep_contents(change, row_set, keyed.columns)
    attached = attach.attach(change, row_sets, keyed, may_share_keys=may_share_keys)
    for row_set, given in attached.given.items():
        if "label" in keyed.columns:
            _correct_labels(change, row_set, keyed, given)
        duplicates.refresh_digests(change, row_set)
        near_copies.refresh_signatures(change, row_set)
    return attached


def _refuse_made_columns(change: Change, table: KeyedTable) -> None:
    for name in table.columns:
        if name in packs.fixed_columns(change.state):
            raise UsageError(
                f"The column {name!r} stands for a document's tokens, so a table cannot give it. To replace a "
                "document, remove it, and append the new one under another key."
            )
        if name in deciding.PSEUDO_COLUMNS and label_rules.of(change).pseudo:
            raise UsageError(f"The column {name!r} follows from the predictions. Change it with `prebatch label`.")
        if maker := derivations.maker_of(change, name):
            raise UsageError(derivations.why_fixed(maker, name))


def _correct_labels(change: Change, row_set: RowSet, table: KeyedTable, given: np.ndarray) -> None:
    """A label is a correction if it replaces another, or a prediction."""
    files = change.files
    if TRUTH not in row_set.arrays or not deciding.has_class_numbers(table.columns):
        stored_rows.read_truth(change, row_set)
        return
    labels = np.zeros(row_set.rows, np.int64)
    for places, rows in table.values(row_set):
        labels[places] = rows["label"].to_numpy()
    is_corrected = given & bool(label_rules.of(change).pseudo)

    def chunks() -> Iterator[np.ndarray]:
        for rows, truth in files.chunks(row_set.arrays[TRUTH]):
            is_corrected[rows] |= given[rows] & (labels[rows] != truth["label"])
            yield np.where(given[rows], labels[rows], truth["label"]).view(TRUE_LABEL)

    row_set.arrays[TRUTH] = files.write_array("labels", TRUE_LABEL, chunks())
    overlays.set_own_label(row_set, table.columns["label"].dtype)
    if row_set.purpose != Purpose.EVALUATION and row_set not in change.added:
        files.set_bits(row_set.marks, CORRECTED, files.bits(row_set, row_set.marks.get(CORRECTED)) | is_corrected)


def _warn(change: Change, attached: Attached) -> None:
    if attached.unmatched:
        change.warnings.append(f"The table has {attached.unmatched:,} key(s) that no row has.")
    sources = {row_set.source for row_set in attached.given}
    for name, plan in change.state.splits.items():
        untouched = [one for one in change.state.stored if plan.shows(one) and one.source not in sources]
        for column in attached.columns:
            if any(column not in one.columns for one in untouched):
                change.warnings.append(
                    f"The split {name} has rows with none of the table's keys, so it lacks {column!r}."
                )
                break
    hidden = 0
    for row_set, given in attached.given.items():
        if row_set.purpose == Purpose.TRAINING:
            is_unlisted = change.files.bits(row_set, row_set.marks.get(UNLISTED))
            hidden += int((is_unlisted & given).sum())
    if hidden and "label" in attached.columns:
        change.warnings.append(
            f"{hidden:,} of the rows are not in the `labelled` list, so training does not see their true label. "
            "To show it, add their keys to the list and run `prebatch label` with --set labelled=FILE."
        )
