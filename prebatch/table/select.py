"""Select: hides rows, by their keys for good, or by a condition until that changes."""

from collections.abc import Sequence

import numpy as np

from prebatch.errors import UsageError
from prebatch.format.condition import Condition
from prebatch.reader import choosing
from prebatch.table import dropped, matching
from prebatch.table.commit import Change
from prebatch.table.matching import Lookup, Matches
from prebatch.table.state import REMOVED, Purpose, RowSet

NOT_SELECTED = "not_selected"


def remove(change: Change, sources: Sequence[str], keys: Sequence[str]) -> Matches:
    """Hides the rows and the dropped records with these keys. A key that is gone already counts as matched."""
    files = change.files
    matches = Matches(len(keys))
    lookup = Lookup.of(change.staging, matching.listed(keys, change.seed), matching.LISTED)
    for row_set in change.state.row_sets:
        if row_set.source not in sources:
            continue
        is_listed = np.zeros(row_set.rows, bool)
        for rows, hashes in files.hashes(row_set):
            places, entries = lookup.find(hashes)
            is_listed[places + rows.start] = True
            matches.add(row_set.source, entries["line"])
        if row_set.purpose == Purpose.DROPPED:
            dropped.withdraw(change, row_set, is_listed, REMOVED)
        else:
            files.set_bits(row_set.hidden, REMOVED, files.removed(row_set) | is_listed)
    for source, erased in change.state.erased.items():
        if source in sources:
            for _, hashes in files.chunks(erased):
                matches.add(source, lookup.find(hashes)[1]["line"])
    return matches


def set_condition(change: Change, sources: Sequence[str], text: str | None) -> None:
    """Replaces the condition of these splits of the input. None selects every row."""
    for source in sources:
        if text is None:
            change.state.conditions.pop(source, None)
        else:
            change.state.conditions[source] = text
    for row_set in change.stored_of(sources):
        _evaluate(change, row_set)


def refresh(change: Change) -> None:
    """Applies the conditions to new rows, and again wherever a column that they read has changed."""
    for row_set in change.state.stored:
        if text := change.state.conditions.get(row_set.source):
            columns = Condition(text).columns
            is_intact = all(name in row_set.columns for name in columns)
            if row_set in change.added or not is_intact or set(columns) & set(change.changed_columns(row_set)):
                _evaluate(change, row_set)


def _evaluate(change: Change, row_set: RowSet) -> None:
    files = change.files
    is_hidden = np.zeros(row_set.rows, bool)
    if text := change.state.conditions.get(row_set.source):
        try:
            is_hidden = ~choosing.matches(files.reader(row_set.overlaid), text, change.classes)
        except UsageError as error:
            hint = " Documents have only the columns in the build's `keep`, and those from `annotate` and `derive`."
            raise UsageError(
                f"{error}{hint if change.state.packs else ''} That is in the split {row_set.source}, whose rows "
                f"`{text}` selects. Choose its splits with `prebatch select --split NAME`, or end it with "
                "`prebatch select --all`."
            ) from None
    files.set_bits(row_set.hidden, NOT_SELECTED, is_hidden)
