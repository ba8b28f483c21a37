"""From row sets to the splits that readers see."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from prebatch.errors import InputError
from prebatch.format.columns import Spec
from prebatch.format.splits import Split
from prebatch.table.commit import Change
from prebatch.table.state import RowSet, SplitPlan

SET_ASIDE = "set aside"  # In a row set's notes: it holds the rows that were hidden when the dataset was compacted.


class ShownRows(NamedTuple):
    """The rows of a row set that a split shows, and how many of the others are hidden for each reason."""

    row_set: RowSet
    visible: np.ndarray
    hidden: Mapping[str, int]

    @property
    def is_shown(self) -> bool:
        """Whether the split has a segment for it."""
        return SET_ASIDE not in self.row_set.notes or bool(self.visible.any())


def view_of(change: Change, row_set: RowSet) -> ShownRows:
    visible = np.ones(row_set.rows, bool)
    counts = {}
    for reason, rows in change.files.by_reason(row_set).items():
        visible &= ~rows
        counts[reason] = int(np.count_nonzero(rows))
    return ShownRows(row_set, visible, counts)


def counted(change: Change, name: str, plan: SplitPlan, views: Sequence[ShownRows]) -> tuple[int, dict[str, int]]:
    """A split's examples, and its filtered records by reason. Refuses an empty one, and a row without a value."""
    filtered = collections.Counter(plan.filtered)
    for view in views:
        filtered.update(view.hidden)
        _refuse_lacking(change, view)
    filtered = +filtered  # Leaves out the reasons with no record.
    examples = sum(int(np.count_nonzero(view.visible)) for view in views)
    if not examples:
        why = ", ".join(f"{count:,} {reason}" for reason, count in sorted(filtered.items()))
        raise InputError(f"The split {name} would be empty ({why}), so nothing was changed.")
    return examples, dict(sorted(filtered.items()))


def split_of(change: Change, name: str, plan: SplitPlan, views: Sequence[ShownRows]) -> Split:
    examples, filtered = counted(change, name, plan, views)
    shown = [view for view in views if view.is_shown]
    columns = _common([view.row_set.columns for view in shown])
    segments = [change.files.showing(view.row_set.overlaid, view.visible) for view in shown]
    read = examples + sum(filtered.values()) + plan.quarantined
    accounts = Split(read, examples, filtered, plan.quarantined, columns, plan.stored_batch, [], "")
    accounts = dataclasses.replace(accounts, training=plan.is_training, whole_image=plan.whole_image)
    if old := change.before.splits.get(name):
        are_bare = not any(accounts.with_segments([segment], columns).segments for segment in segments)
        if are_bare and not old.segments and old.shards == [path for segment in segments for path in segment.shards]:
            segments = old.all_segments()  # It has their joined index.
    return change.files.split(change.files.name(name), accounts, segments, columns)


def _common(specs: Sequence[Spec]) -> Spec:
    return {name: column for name, column in specs[0].items() if all(spec.get(name) == column for spec in specs)}


def _refuse_lacking(change: Change, view: ShownRows) -> None:
    row_set = view.row_set
    for name, path in row_set.lacking.items():
        lacking = change.files.bits(row_set, path) & view.visible
        if lacking.any():
            column = row_set.own_columns[name]
            earlier = {split.columns.get(name) for split in change.before.splits.values()} - {None, column}
            why = f" as {column}, which the table's values are, in place of {earlier.pop()}" if earlier else ""
            raise InputError(
                f"{np.count_nonzero(lacking):,} row(s) of {row_set.source}, such as "
                f"{change.files.first_key(row_set, lacking)!r}, would have no value in the column {name!r}{why}, so "
                "nothing was changed. A column needs one for every row that is shown: add these rows to the table "
                "that `prebatch annotate` or `prebatch append --table` reads."
            )
