"""`prebatch compact`: rewrites the rows as a build would have stored them, and deletes what no split needs."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from beam_jobs.changes import erasing, finishing, opening, sifting
from beam_jobs.changes.finishing import Outcome
from beam_jobs.changes.opening import Path
from beam_jobs.labels.stored import overlays, predictions
from beam_jobs.labels.stored import rules as label_rules
from beam_jobs.labels.stored.thresholds import LabelFigures
from beam_jobs.launch.executors import RunOptions
from prebatch.format.splits import LABELLED_SUFFIX
from prebatch.table import compact as compactor
from prebatch.table import dropped, identities, packs, views
from prebatch.table.commit import Change
from prebatch.table.compact import Chosen, Rewrite
from prebatch.table.files import HASHES
from prebatch.table.state import REMOVED, Purpose, RowSet
from prebatch.writer import folder

WARNING = "compact deletes the files of earlier versions. A training loop that is reading one will fail: restart it."

_NEWLY_DROPPED = "newly dropped"


def compact(
    dataset: Path,
    *,
    drop_hidden: bool = False,
    runner_config: Path = "local",
    beam_flags: Sequence[str] = (),
    show_progress: bool = False,
) -> Outcome:
    """Deletes removed rows and earlier versions, as `prebatch compact` does.

    Args:
        dataset: The dataset's folder or URL.
        drop_hidden: Whether to delete the rows that a threshold, a cap or `select` hides too.
        runner_config: Where rows are copied: the name of a runner's settings, or a YAML file.
        beam_flags: Further flags for Beam.
        show_progress: Whether to show progress.

    Example:
        compact("built", drop_hidden=True)
    """
    with opening.changing(dataset, RunOptions(runner_config, beam_flags, show_progress)) as change:
        drops = drop_hidden and any(row_set.hidden for row_set in change.state.stored)
        if not (change.before.earlier or drops or folder.replaced(change.before)):
            outcome = finishing.unchanged(change)
        else:
            erasing.before_deleting(change)
            if change.before.earlier or drops:
                _rewrite(change, drop_hidden)
            change.warnings.append(WARNING)
            outcome = finishing.publish(change, {"command": "compact", "drop_hidden": drop_hidden}, keep_earlier=False)
        erasing.delete_predictions(change.root, outcome.manifest)
        return outcome


def _rewrite(change: Change, drop_hidden: bool) -> None:
    state = change.state
    rules = label_rules.of(change)
    predictions.forget(change, lambda teacher: teacher != rules.teacher)
    figures = LabelFigures(change, rules)
    by_source = collections.defaultdict[str, list[RowSet]](list)
    for row_set in (*state.primary, *state.dropped):
        by_source[row_set.source].append(row_set)
    for source, row_sets in by_source.items():
        identities.erase(change, source, row_sets)
    _keep_contents(change, drop_hidden)
    bakes = not any(map(overlays.covered, state.stored))  # Or the shards would lose a column of the rows' own.
    for row_set in state.stored:
        overlays.prepare_rewriting(row_set)
    planned = [*_of_rows(change, bakes, drop_hidden), *_of_copies(change, bakes, figures), *_of_dropped(change)]
    rewritten = compactor.rewrite(change, [one for one, _ in planned])
    state.row_sets = []
    for (_, role), row_set in zip(planned, rewritten, strict=True):
        row_set.notes.pop(views.SET_ASIDE, None)
        if role == views.SET_ASIDE:
            row_set.notes[views.SET_ASIDE] = True
        if role == _NEWLY_DROPPED:
            dropped.add(change, row_set)
        else:
            state.row_sets.append(row_set)
    if bakes:
        overlays.note_current(change, [row_set for row_set in state.stored if row_set.baked], rules)
    overlays.refresh(change, rules)
    if state.packs:
        packs.compact(change, drop_hidden)


def _keep_contents(change: Change, drop_hidden: bool) -> None:
    """Predictions are about to replace labels in the shards, and a side array survives only if all rows have it.

    A row that is dropped keeps its content's digest too, since it may yet be removed.
    """
    stored = change.state.stored
    if drop_hidden or any(row_set.overlay or identities.CONTENTS in row_set.arrays for row_set in stored):
        for row_set in stored:
            identities.keep_contents(change, row_set)


def _alike(row_sets: Sequence[RowSet]) -> list[list[RowSet]]:
    """Those that can become one."""
    groups = collections.defaultdict(list)
    for row_set in row_sets:
        groups[row_set.source, row_set.purpose, row_set.is_positional].append(row_set)
    return list(groups.values())


def _stored_batch(change: Change, source: str) -> int:
    return next(plan.stored_batch for plan in change.state.splits.values() if source in plan.sources)


def _of_rows(change: Change, bakes: bool, drop_hidden: bool) -> Iterator[tuple[Rewrite, str]]:
    """Hidden rows are set aside, so that a host which streams the others does not download them."""
    for row_sets in _alike([row_set for row_set in change.state.stored if row_set.purpose != Purpose.COPY]):
        first = row_sets[0]
        shown = []
        aside = []
        for row_set in row_sets:
            hidden = change.files.by_reason(row_set)
            is_removed = hidden.pop(REMOVED, np.zeros(row_set.rows, bool))
            dropped.count_removed(change.state, row_set, int(is_removed.sum()))
            shown.append(Chosen(row_set, views.view_of(change, row_set).visible))
            is_aside = ~(shown[-1].rows | is_removed)
            if drop_hidden and is_aside.any():
                is_aside, listed = _dropping(change, row_set, is_aside)
                by_reason = {why: rows & listed for why, rows in hidden.items() if (rows & listed).any()}
                if by_reason:
                    is_for_training = row_set.purpose == Purpose.TRAINING
                    yield dropped.rewrite_of(change, row_set, by_reason, is_for_training), _NEWLY_DROPPED
            aside.append(Chosen(row_set, is_aside))
        stored_batch = _stored_batch(change, first.source)
        if any(some.rows.any() for some in shown):
            yield Rewrite(first.source, first.purpose, shown, stored_batch, bakes), ""
        if any(some.rows.any() for some in aside):
            yield Rewrite(f"{first.source}.hidden", first.purpose, aside, stored_batch, bakes), views.SET_ASIDE


def _dropping(change: Change, row_set: RowSet, is_hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the hidden rows: those that must stay all the same, and those to list as dropped.

    A union stores an evaluation split's rows again, with other labels, so a condition may hide a row in only one of
    the two. The evaluation split's row goes only if both are hidden, and is then listed for both.
    """
    purposes = {Purpose.EVALUATION, Purpose.TRAINING} - {row_set.purpose}
    others = [one for one in change.stored_of([row_set.source]) if one.purpose in purposes]
    records = [one for one in change.state.dropped if one.source == row_set.source] if others else []
    pairs = sifting.same_keys(change, row_set, [one.arrays[HASHES] for one in (*others, *records)])
    is_shown_there = np.zeros(row_set.rows, bool)
    for other, (theirs, ours) in zip(others, pairs, strict=False):
        is_shown_there[ours] = views.view_of(change, other).visible[theirs]
    if row_set.purpose == Purpose.TRAINING:
        is_listed = (is_hidden & is_shown_there) if others else is_hidden
        return np.zeros(row_set.rows, bool), is_listed
    is_dropped = is_hidden & ~is_shown_there
    for listed, (theirs, ours) in zip(records, pairs, strict=True):
        is_listed_anew = np.zeros(listed.rows, bool)
        is_listed_anew[theirs] = is_dropped[ours]
        dropped.withdraw(change, listed, is_listed_anew, dropped.SUPERSEDED)
    return is_hidden & is_shown_there, is_dropped


def _of_copies(change: Change, bakes: bool, figures: LabelFigures) -> Iterator[tuple[Rewrite, str]]:
    if not label_rules.of(change).has_twins:
        return
    for row_sets in _alike([row_set for row_set in change.state.stored if row_set.purpose == Purpose.TRAINING]):
        chosen = [Chosen(row_set, figures.has_true_label[row_set]) for row_set in row_sets]
        source = row_sets[0].source
        if any(some.rows.any() for some in chosen):
            yield Rewrite(source + LABELLED_SUFFIX, Purpose.COPY, chosen, _stored_batch(change, source), bakes), ""


def _of_dropped(change: Change) -> Iterator[tuple[Rewrite, str]]:
    """Each by itself, since two may list one key, as a split and a union of it can."""
    for row_set in change.state.dropped:
        if (is_listed := views.view_of(change, row_set).visible).any():
            yield Rewrite(f"{row_set.source}.dropped", Purpose.DROPPED, [Chosen(row_set, is_listed)], None), ""
