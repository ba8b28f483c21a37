"""`prebatch label`: changes the rules that give training rows their labels."""

from collections.abc import Mapping, Sequence
from typing import Any

from beam_jobs.changes import finishing, opening
from beam_jobs.changes.finishing import Outcome
from beam_jobs.changes.opening import Path
from beam_jobs.labels import deciding
from beam_jobs.labels.stored import lists, overlays, predictions, teaching, thresholds
from beam_jobs.labels.stored import rows as stored_rows
from beam_jobs.labels.stored import rules as label_rules
from beam_jobs.labels.stored.rules import LabelRules
from beam_jobs.launch.executors import RunOptions
from beam_jobs.recipe import yaml_files
from prebatch.errors import UsageError, unknown
from prebatch.table.commit import Change
from prebatch.writer import folder


def label(
    dataset: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    force: bool = False,
    runner_config: Path = "local",
    beam_flags: Sequence[str] = (),
    show_progress: bool = False,
) -> Outcome:
    """Relabels a dataset in place, as `prebatch label` does.

    Args:
        dataset: The dataset's folder or URL.
        overrides: What `--set` would give: `labelled`, `depends` and the keys of `pseudo_labels`. The others stay.
        force: Whether to make the predictions anew, even if the teacher seems to be the same.
        runner_config: Where a teacher runs: the name of a runner's settings, or a YAML file.
        beam_flags: Further flags for Beam.
        show_progress: Whether to show progress.

    Example:
        manifest, is_changed, warnings = label("built", {"pseudo_labels.min_confidence": 0.9})
    """
    overrides = yaml_files.plain(overrides or {})
    for key in overrides:
        if (name := key.partition(".")[0]) not in label_rules.KEYS:
            raise unknown("key for `label`", name, label_rules.KEYS)
    with opening.changing(dataset, RunOptions(runner_config, beam_flags, show_progress)) as change:
        if change.state.packs:
            raise UsageError(
                "Packed documents have no labels. To score them, use `prebatch derive`, and then `select`."
            )
        if not stored_rows.training(change):
            raise UsageError(f"There is no training split to label among {', '.join(change.state.splits)}.")
        earlier = label_rules.of(change)
        if not overrides and not (force and earlier.pseudo):
            raise UsageError(
                "Say how to label: set labelled, pseudo_labels.table or pseudo_labels.teacher with --set. "
                "A file that has changed is read when you name it again."
            )
        rules = label_rules.updated(label_rules.of(change), overrides)
        if force and rules.pseudo_labels:
            rules.teacher = label_rules.name_of(rules.pseudo_labels, rules.depends)
            rules.is_migrated = False
        if label_rules.is_set(overrides, "labelled"):
            lists.join(change, rules, change.state.stored, is_whole=True)
        if (rules.teacher, rules.labelled) != (earlier.teacher, earlier.labelled):
            rules.keeps_true = _keeps_true(change, rules, earlier)
        rules.save(change)
        _forget_outdated(change, rules, overrides, force)
        if rules.teacher != earlier.teacher:
            _forget_teacher_of_build(change)
        outcome = finishing.finish(change, {"command": "label", "set": overrides})
        _warn(change, earlier, overrides)
        return outcome


def _keeps_true(change: Change, rules: LabelRules, earlier: LabelRules) -> bool:
    """Rows with no label are what a recipe's `unlabelled` gives: beside them, no prediction replaces a true label.

    That stays so while there are predictions, even once those rows have been given labels or taken out. And
    where predictions replace all labels, the next ones do too: a row whose label a build replaced is not unlabelled.
    """
    if change.recipe.get("unlabelled"):
        return True
    if earlier.pseudo and not earlier.has_twins:
        return False
    has_unlabelled = (stored_rows.lacks_truth(change, row_set) for row_set in stored_rows.training(change))
    return bool(rules.pseudo) and (rules.keeps_true or any(has_unlabelled))


def _forget_outdated(change: Change, rules: LabelRules, overrides: Mapping[str, Any], force: bool) -> None:
    """A table is read again whenever it is named. A model's predictions are kept, also while another is in use."""
    pseudo = rules.pseudo
    is_outdated = False
    if pseudo and pseudo.table:
        is_outdated = force or label_rules.is_set(overrides, "pseudo_labels.table")
    elif pseudo and pseudo.teacher and force:
        is_outdated = True
        folder.clear_staging(change.root, teaching.checkpoints(change, rules))
    elif pseudo and pseudo.teacher and label_rules.names_model(overrides):
        is_outdated = teaching.has_other_weights(change, rules, finishing.unseen_by_teachers(change))
        change.verified.add(rules.teacher)
    if is_outdated:
        _forget_teacher_of_build(change)
    predictions.forget(change, lambda name: is_outdated if name == rules.teacher else not label_rules.is_model(name))


def _forget_teacher_of_build(change: Change) -> None:
    change.provenance.pop("teacher", None)
    change.artifacts.pop("predictions", None)


def _warn(change: Change, earlier: LabelRules, overrides: Mapping[str, Any]) -> None:
    pseudo = label_rules.of(change).pseudo
    training = stored_rows.training(change)
    if earlier.pseudo and not pseudo and any(one.baked and stored_rows.lacks_truth(change, one) for one in training):
        change.warnings.append("Some rows have -1 now: they had no true label, or the build did not store it.")
    if not label_rules.is_set(overrides, "pseudo_labels"):
        return
    for name in deciding.covered({name for one in change.state.stored for name in overlays.covered(one)}, pseudo):
        change.warnings.append(
            f"The rows' own column {name!r} is hidden by that of the predictions, until you set pseudo_labels=null."
        )
    for name, plan in change.state.splits.items():
        if lost := sum(plan.filtered.get(why, 0) for why in thresholds.REASONS):
            change.warnings.append(
                f"{lost:,} rows of {name} that `build` or `compact` dropped are not stored, so they cannot return."
            )
