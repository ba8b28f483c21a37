"""Keeps derived columns up to date, and never lets one hold the outputs of two models."""

from collections.abc import Iterable, Sequence

import numpy as np

from beam_jobs.changes import built_in_columns, user_functions
from beam_jobs.labels.stored import overlays
from beam_jobs.steps import lineage
from prebatch.errors import UsageError
from prebatch.table import derive, packs
from prebatch.table.commit import Change
from prebatch.table.derive import Feeding, Probed
from prebatch.table.state import Derivation, RowSet


def from_labels(change: Change) -> list[Derivation]:
    """Those that read a label, or a column that came from one."""
    return downstream(change, overlays.COLUMNS)


def downstream(change: Change, columns: Sequence[str]) -> list[Derivation]:
    """The derivations that these columns reach, at any remove. Each comes after those whose columns it reads."""
    reached = set(columns)
    derivations = []
    for derivation in change.state.derivations:
        if reached.intersection(derivation.reads):
            derivations.append(derivation)
            reached.update(derivation.columns)
    return derivations


def is_out_of_order(change: Change) -> bool:
    """Whether a derivation reads a column that a later one makes."""
    read: set[str] = set()
    for derivation in change.state.derivations:
        if read.intersection(derivation.columns):
            return True
        read.update(derivation.reads)
    return False


def maker_of(change: Change, column: str) -> Derivation | None:
    return next((derivation for derivation in change.state.derivations if column in derivation.columns), None)


def row_sets_of(change: Change, derivation: Derivation) -> list[RowSet]:
    return [row_set for row_set in change.state.stored if derivation.covers(row_set)]


def refresh(change: Change, derivations: Sequence[Derivation]) -> None:
    """Computes their columns for new rows, and for rows in which a column that they read has changed."""
    for derivation in derivations:
        if lineage.is_built_in(derivation):
            built_in_columns.cover(change, derivation)
            if stale := stale_rows(change, derivation):
                _refuse_other_features(change, derivation, stale)
                built_in_columns.refresh(change, derivation, stale)
        elif stale := stale_rows(change, derivation):
            _refresh_users(change, derivation, stale)


def why_fixed(derivation: Derivation, column: str) -> str:
    """Why a table cannot replace one of its columns, and what to do instead."""
    if lineage.is_built_in(derivation):
        return built_in_columns.why_fixed(derivation, column)
    return (
        f"The column {column!r} is derived from {', '.join(_needed(derivation)) or 'the keys'}, so a table cannot "
        f"replace it. Change those, or the function and then run `{user_functions.command(derivation)}`."
    )


def _refresh_users(change: Change, derivation: Derivation, stale: dict[RowSet, np.ndarray]) -> None:
    command = user_functions.command(derivation)
    refuse_absent(change, derivation, list(stale), f"To change what it reads, run `{command}` again.")
    call = user_functions.call_of(change, derivation)
    probed = probe(change, derivation, call, stale)
    if not probed.is_unchanged:
        raise UsageError(
            f"{call.function.name} gives other values than when it made {derivation.columns[0]!r}, as it does with "
            f"other weights, so nothing was changed. Run `{command}` first, so that all rows have one model's."
        )
    asked = derive.run(change, call, probed, {name: probed.columns[name] for name in derivation.columns}, stale)
    asked -= {*call.offered, *made_by(change, derivation.function["location"])}
    if withheld := sorted(asked.intersection(readable(change, derivation))):
        raise UsageError(
            f"{call.function.name} now asks for the column {withheld[0]!r}, which it did not when it made "
            f"{derivation.columns[0]!r}, so nothing was changed. Name all that it needs: run `{command}` with "
            f"--set reads=[{','.join([*_needed(derivation), *withheld])}]."
        )
    note_reads(change, derivation, asked)


def readable(change: Change, derivation: Derivation) -> list[str]:
    """The columns that some of its rows have."""
    stored = (name for row_set in row_sets_of(change, derivation) for name in row_set.columns)
    return [*dict.fromkeys(stored), *packs.contents(change.state)]


def made_by(change: Change, location: str) -> list[str]:
    """The columns of the function at `location`, and those that came from them. It is never shown these."""
    own = [name for one in change.state.derivations if one.function["location"] == location for name in one.columns]
    return own + [name for later in downstream(change, own) for name in later.columns]


def note_reads(change: Change, derivation: Derivation, asked: Iterable[str]) -> None:
    """A column that the function asked for in vain counts as read, so that it runs again once that is added."""
    own = {"key", *derivation.columns, *made_by(change, derivation.function["location"])}
    present = set(readable(change, derivation))
    new = set(asked).difference(own, derivation.reads)
    derivation.reads = sorted({*derivation.reads, *new})
    derivation.optional = sorted({*derivation.optional, *(new - present)})


def _needed(derivation: Derivation) -> list[str]:
    return [name for name in derivation.reads if name not in derivation.optional]


def _refuse_other_features(change: Change, derivation: Derivation, stale: dict[RowSet, np.ndarray]) -> None:
    """A recipe's own ops run after the source has made the text features, and may have changed them or the text."""
    if derivation.function["location"] != lineage.TEXT_FEATURES or derivation.lost or not change.recipe.get("ops"):
        return
    if not probe(change, derivation, built_in_columns.call_of(change, [derivation])[0], stale).is_unchanged:
        raise UsageError(
            f"The stored {derivation.columns[0]!r} is not that of the stored text, since an op in `preprocess` changed "
            "one of them. So it cannot be computed again, and nothing was changed. Mend the input, and run "
            "`prebatch build --overwrite`."
        )


def stale_rows(change: Change, derivation: Derivation) -> dict[RowSet, np.ndarray]:
    """For each row set that has some, or that lacks the columns."""
    stale = {}
    for row_set in row_sets_of(change, derivation):
        rows = derive.stale_rows(change, row_set, derivation)
        if rows.any() or not row_set.own_columns.keys() >= set(derivation.columns):
            stale[row_set] = rows
    return stale


def probe(change: Change, derivation: Derivation, call: Feeding, stale: dict[RowSet, np.ndarray]) -> Probed:
    """On rows whose stored values the function should still give; if there are none, on stale ones."""
    for row_set in row_sets_of(change, derivation):
        current = derive.computable(change, row_set, [*derivation.reads, *derivation.columns])
        if row_set in stale:
            current &= ~stale[row_set]
        if current.any() and row_set.own_columns.keys() >= set(derivation.columns):
            return derive.probe(change, call, row_set, current, derivation.columns)
    row_set = max(stale, key=lambda row_set: stale[row_set].any())
    probed = derive.probe(change, call, row_set, stale[row_set], [])
    return probed._replace(is_unchanged=probed.columns.keys() >= set(derivation.columns))


def refuse_absent(change: Change, derivation: Derivation, row_sets: Sequence[RowSet], advice: str) -> None:
    for row_set in row_sets:
        for name in _needed(derivation):
            if name not in row_set.columns and name not in packs.contents(change.state):
                raise UsageError(
                    f"{derivation.function['location']} reads the column {name!r}, which the rows of {row_set.source} "
                    f"would lack, so nothing was changed. {advice}"
                )
