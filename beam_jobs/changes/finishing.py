"""How every change ends: what has become stale is computed again, and the splits are published."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from beam_jobs.changes import derivations, manifest_figures, repacking
from beam_jobs.labels.stored import overlays, predictions, thresholds
from beam_jobs.labels.stored import rules as label_rules
from beam_jobs.labels.stored.thresholds import LabelFigures
from prebatch.errors import UsageError
from prebatch.format.manifest import Manifest
from prebatch.format.splits import LABELLED_SUFFIX, Split
from prebatch.table import dropped, packs, select, views
from prebatch.table.commit import Change
from prebatch.table.state import Purpose, SplitPlan
from prebatch.table.views import ShownRows


class Outcome(NamedTuple):
    manifest: Manifest
    is_changed: bool  # False where the dataset was as asked already.
    warnings: list[str]


def refresh(change: Change) -> int:
    """Each step may read what those before it made. Returns how many rows a teacher was asked about."""
    from_labels = derivations.from_labels(change)
    derivations.refresh(change, [one for one in change.state.derivations if one not in from_labels])
    predicted = predictions.refresh(change, unseen_by_teachers(change))
    overlays.refresh(change, label_rules.of(change))
    derivations.refresh(change, from_labels)
    select.refresh(change)
    repacking.refresh(change)
    return predicted


def unseen_by_teachers(change: Change) -> list[str]:
    return [name for derivation in derivations.from_labels(change) for name in derivation.columns]


def finish(change: Change, entry: Mapping[str, Any]) -> Outcome:
    """`entry` joins the history, if anything has changed."""
    predicted = refresh(change)
    if not change.is_changed:
        return unchanged(change)
    if predicted or "set" in entry:
        entry = {**entry, "predicted": predicted}
    return publish(change, entry)


def unchanged(change: Change) -> Outcome:
    """Also clears what a change that was killed has left."""
    return Outcome(change.commit.unchanged(), False, change.warnings)


def publish(change: Change, entry: Mapping[str, Any], *, keep_earlier: bool = True) -> Outcome:
    """For a change in which nothing is stale."""
    rules = label_rules.of(change)
    splits: dict[str, Split] = {}
    figures = LabelFigures(change, rules)
    for name, plan in change.state.splits.items():
        splits[name] = _split(change, name, plan, figures)
        if plan.is_training and rules.has_twins and (labelled := _labelled_rows(change, plan, figures)):
            splits[name + LABELLED_SUFFIX] = _labelled_split(change, name + LABELLED_SUFFIX, plan, labelled, figures)
    if [row_set.to_json() for row_set in change.state.dropped] != change.dropped_at_start:
        dropped.refresh_quarantine_list(change)
    manifest_figures.refresh(change, splits)
    return Outcome(change.publish(entry, splits, keep_earlier=keep_earlier), True, change.warnings)


def _labelled_rows(change: Change, plan: SplitPlan, figures: LabelFigures) -> list[ShownRows]:
    """The rows with a true label: the stored copies where they hold all, since a stream of those fetches no others."""

    def of(source: str, purpose: Purpose) -> list[ShownRows]:
        row_sets = [row_set for row_set in change.stored_of([source]) if row_set.purpose == purpose]
        return [
            ShownRows(one, figures.has_true_label[one], {}) for one in row_sets if figures.has_true_label[one].any()
        ]

    chosen = []
    for source in plan.sources:
        copies, originals = of(source, Purpose.COPY), of(source, Purpose.TRAINING)
        is_whole = sum(view.visible.sum() for view in copies) == sum(view.visible.sum() for view in originals)
        chosen += copies if is_whole else originals
    return chosen


def _split(change: Change, name: str, plan: SplitPlan, figures: LabelFigures) -> Split:
    own = [views.view_of(change, row_set) for row_set in change.state.stored if plan.shows(row_set)]
    if change.state.packs:
        return packs.split_of(change, name, plan, own)
    split = views.split_of(change, name, plan, own)
    in_order = sorted(own, key=lambda view: not view.is_shown)
    labels = figures.of_split([view.row_set for view in in_order], sum(view.is_shown for view in own), plan.is_training)
    if old := change.before.splits.get(name):
        if label_rules.is_as_before(change):
            labels = thresholds.with_earlier_scores(labels, old.labels)
        _refuse_lost_columns(name, old, split, own)
    return dataclasses.replace(split, labels=labels)


def _labelled_split(
    change: Change, name: str, plan: SplitPlan, chosen: list[ShownRows], figures: LabelFigures
) -> Split:
    if name in change.state.splits:
        raise UsageError(f"The dataset has a split of its own called {name}, a name that labelling needs.")
    split = views.split_of(change, name, dataclasses.replace(plan, filtered={}, quarantined=0), chosen)
    return dataclasses.replace(split, labels=figures.of_twin([view.row_set for view in chosen]))


def _refuse_lost_columns(name: str, old: Split, new: Split, own: list[ShownRows]) -> None:
    for column in old.columns.keys() - new.columns.keys():
        types = {view.row_set.source: view.row_set.columns.get(column) for view in own}
        if all(types.values()):
            described = " and ".join(f"{kind} in {source}" for source, kind in types.items())
            raise UsageError(
                f"The column {column!r} would be {described}, which the split {name} cannot show together, so "
                f"nothing was changed. Change it for all the rows of {name}."
            )
