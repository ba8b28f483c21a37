"""`prebatch append`: builds further input by the dataset's own recipe, and adds the rows that its rules let in."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from beam_jobs import build
from beam_jobs.changes import annotating, append_build, append_recipe, arrivals, built_in_columns, finishing, opening
from beam_jobs.changes.column_tables import TableInput
from beam_jobs.changes.finishing import Outcome
from beam_jobs.changes.opening import Path
from beam_jobs.inputs import find_files
from beam_jobs.labels.stored import lists, predictions
from beam_jobs.labels.stored import rows as stored_rows
from beam_jobs.labels.stored import rules as label_rules
from beam_jobs.labels.stored.rules import LabelRules
from beam_jobs.launch import fingerprints
from beam_jobs.launch.executors import RunOptions
from beam_jobs.recipe import yaml_files
from beam_jobs.recipe.keys import HELD_OUT
from beam_jobs.sources.coco import appending as coco
from beam_jobs.steps import checks
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.table.commit import Change
from prebatch.table.state import Purpose, RowSet

_FIXED = "seed", "holdout", "unions", "training_splits", "analysis"
_FIXED_COMPARING = "near_dedupe", "near_threshold", "near_distance", "decontaminate", "decontaminate_column"
_FIXED_FOR_DOCUMENTS = "sequence_length", "packing", "codecs"


def append(
    dataset: Path,
    input: Path | Sequence[Path],
    overrides: Mapping[str, Any] | None = None,
    *,
    skip_stored: bool = False,
    table: TableInput | None = None,
    runner_config: Path = "local",
    beam_flags: Sequence[str] = (),
    show_progress: bool = False,
) -> Outcome:
    """Adds rows to a dataset, as `prebatch append` does. They get its derived columns and labels.

    Args:
        dataset: The dataset's folder or URL.
        input: A file, folder or glob, or several.
        overrides: What `--set` would give: recipe keys for this input.
        skip_stored: Whether to pass over the rows that the dataset has, and not refuse them.
        table: The new rows' values in the columns that `annotate` added.
        runner_config: Where the work runs: the name of a runner's settings, or a YAML file.
        beam_flags: Further flags for Beam.
        show_progress: Whether to show progress.

    Example:
        append("built", "all_photos", skip_stored=True)
    """
    inputs = build.urls(input)
    overrides = yaml_files.plain(overrides or {})
    _refuse_fixed(overrides, _FIXED + _FIXED_COMPARING)
    options = RunOptions(runner_config, beam_flags, show_progress)
    with opening.changing(dataset, options) as change:
        if change.state.packs:
            _refuse_fixed(overrides, _FIXED_FOR_DOCUMENTS)
        if change.recipe.get("dedupe") and overrides.get("dedupe") not in (None, "", change.recipe["dedupe"]):
            _refuse_fixed(overrides, ["dedupe"])  # The stored digests are those of that column.
        own_rules = append_recipe.rules_for(change, overrides)
        with append_recipe.keys_for(change, overrides, table is not None) as keys:
            new = append_build.plan(change, inputs, keys, skip_stored)
            request = _request(new.planned.job.fingerprint, table)
            history = change.before.history
            if history and history[-1].get("request") == request:  # Perhaps killed at its end.
                change.warnings.append(
                    f"Version {change.before.version} is this very append, so nothing was added again."
                )
                return finishing.unchanged(change)
            built = append_build.run(change, new, options)
        with append_build.unless_refused(change, new):
            arrived = arrivals.Arrivals(change, built)
            _join_given_files(change, arrived.row_sets, own_rules, overrides, table)
            if not arrived.add(new.recipe, skip_stored):
                return finishing.unchanged(change)
            _refuse_unlabelled_holdout(change)
            if new.planned.job.keys.get("repeated_ids") == "error":
                coco.refuse_repeated_ids(change)
            checks.enforce(new.recipe, change.warnings)
            if (rules := label_rules.of(change)).labelled and not label_rules.is_set(overrides, "labelled"):
                lists.join(change, rules, change.added, is_whole=False)
            return finishing.finish(
                change, {"command": "append", "input": inputs, "set": overrides, "request": request}
            )


def _refuse_fixed(overrides: Mapping[str, Any], keys: Sequence[str]) -> None:
    if fixed := [key for key in keys if label_rules.is_set(overrides, key)]:
        raise UsageError(f"`{fixed[0]}` holds for the whole dataset, so `append` cannot set it.")


def _refuse_unlabelled_holdout(change: Change) -> None:
    """A build holds out none of the photos that `unlabelled` names."""
    if not (change.recipe.get("holdout") and change.recipe.get("unlabelled")):
        return
    held_out = [row_set for row_set in change.state.primary if row_set.source == HELD_OUT]
    lacking = [row_set for row_set in held_out if stored_rows.lacks_truth(change, row_set)]
    if lacking and all(row_set in change.added for row_set in lacking):
        raise InputError(
            f"`holdout` would put rows with no label into the split {HELD_OUT}, so nothing was added. Name their "
            "folder in --set unlabelled=FOLDER too, and they join the training split."
        )


def _request(build_fingerprint: str, table: TableInput | None) -> str:
    files = find_files(storage.absolute(table)) if isinstance(table, str | os.PathLike) else []
    return fingerprints.of(build_fingerprint, fingerprints.of_files(files))


def _join_given_files(
    change: Change, row_sets: list[RowSet], rules: LabelRules, overrides: Mapping[str, Any], table: TableInput | None
) -> None:
    """Files that come with the input name its rows by their keys as they were read, before any is renamed."""
    if not row_sets:
        return
    if table is not None:
        annotating.give_values(change, row_sets, table, {}, may_share_keys=False)
        built_in_columns.retire_stale(change, row_sets)
    if label_rules.is_set(overrides, "labelled"):
        lists.join(change, rules, row_sets, is_whole=False)
    if rules.pseudo and rules.pseudo.table and label_rules.is_set(overrides, "pseudo_labels.table"):
        training = [row_set for row_set in row_sets if row_set.purpose == Purpose.TRAINING]
        predictions.join_table(change, rules, training, rules.pseudo.table, must_agree=False)
