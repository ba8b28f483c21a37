"""Attach: a table with a `key` column becomes a column group, by the writer's join."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prebatch.errors import InputError
from prebatch.format.columns import Spec, arrow_schema
from prebatch.table import contents, overwriting
from prebatch.table.commit import Change
from prebatch.table.matching import STREAM, Lookup, Matches
from prebatch.table.overwriting import Fresh
from prebatch.table.state import RowSet
from prebatch.writer import fetching, groups, pieces, pointers
from prebatch.writer.accounts import Staged

# A table's row, its line, and the one split that it is for: a number from 1, or 0 for any.
_POINTER = np.dtype([*pointers.POINTER.descr, ("line", "<u8"), ("route", "<u4")])


class KeyedRows(NamedTuple):
    rows: pa.RecordBatch
    sources: tuple[str, ...] = ()  # If there are any, the rows are only for those splits of the input.


class Attached(NamedTuple):
    columns: Spec
    given: dict[RowSet, np.ndarray]  # The rows that the table has, for each row set that it touched.
    unmatched: int  # Rows of the table.


class KeyedTable:
    """A user's table, staged in the order of its keys' hashes."""

    def __init__(self, change: Change, name: str, batches: Iterable[KeyedRows], retyped: Collection[str]) -> None:
        """`name` is for messages. Only the columns `retyped` may get another type than they have."""
        self.name = name
        self._change = change
        self._retyped = retyped
        self._routes: list[tuple[str, ...]] = [()]
        self._lines = 0
        staged = Staged().plus(pieces.filled(change.staging, batches, self._add))
        if STREAM not in staged.specs:
            raise InputError(f"The table {name} has no rows.")
        self._staged_columns, self.example_key = staged.specs[STREAM]
        self.columns = {name: column for name, column in self._staged_columns.items() if name != "key"}
        self._lookup = Lookup(change.staging, staged, _POINTER)

    def __len__(self) -> int:
        return self._lines

    def columns_for(self, row_set: RowSet) -> Spec:
        """As it will store them: splits may have a column in different types."""
        columns = dict(self.columns)
        for name, present in row_set.own_columns.items():
            if name in columns and name not in self._retyped:
                if not overwriting.can_keep(columns[name], present):
                    raise InputError(
                        f"The column {name!r} is {present} in {row_set.source}, but {columns[name]} in another split, "
                        "so nothing was changed. Give their values in two tables, each with --split."
                    )
                columns[name] = present
        return columns

    def matched(self, row_set: RowSet) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Places in the row set, in order, and pointers to their rows of the table."""
        is_open = np.array([not sources or row_set.source in sources for sources in self._routes])
        for rows, hashes in self._change.files.hashes(row_set):
            places, entries = self._lookup.find(hashes)
            is_meant = is_open[entries["route"]]
            places = places[is_meant] + rows.start
            entries = entries[is_meant]
            twice = places[1:][places[1:] == places[:-1]]
            if len(twice):
                key = self._change.files.keys(row_set, twice[:1])[0]
                raise InputError(f"Duplicate key {key!r} in the table. Keep one row for each key.")
            yield places, entries

    def values(self, row_set: RowSet) -> Iterator[Fresh]:
        schema = arrow_schema(self._staged_columns)
        spec = self.columns_for(row_set)
        for places, entries in self.matched(row_set):
            done = 0
            if len(entries):
                for rows, _ in fetching.rows_of(self._change.staging, entries, schema):
                    arrays = [
                        overwriting.widened(rows[name], self.columns[name], column) for name, column in spec.items()
                    ]
                    yield places[done : done + len(rows)], pa.record_batch(arrays, arrow_schema(spec))
                    done += len(rows)

    def _add(self, writer: pieces.PieceWriter, keyed: KeyedRows) -> None:
        if keyed.sources not in self._routes:
            self._routes.append(keyed.sources)
        entries = pointers.of_rows(keyed.rows, self._change.seed, _POINTER)
        entries["line"] = self._lines + np.arange(len(entries))
        entries["route"] = self._routes.index(keyed.sources)
        self._lines += len(entries)
        writer.add_rows(STREAM, keyed.rows, entries)


def attach(change: Change, row_sets: Sequence[RowSet], table: KeyedTable, *, may_share_keys: bool) -> Attached:
    """Gives the table's values to the rows with its keys. A split that has none of them is left as it is.

    Unless `may_share_keys`, a row of the table that would change rows of two splits is refused.
    """
    matches = Matches(len(table))
    given = {}
    for row_set in row_sets:
        given[row_set] = np.zeros(row_set.rows, bool)
        for places, entries in table.matched(row_set):
            given[row_set][places] = True
            matches.add(row_set.source, entries["line"])
    if not may_share_keys:
        matches.refuse_shared()
    touched = {row_set.source for row_set in row_sets if given[row_set].any()}
    if not touched:
        raise InputError(
            f"The table {table.name} matches no row: it has the key {table.example_key!r}. "
            f"The dataset's look like {change.files.first_key(row_sets[0])!r}."
        )
    given = {row_set: rows for row_set, rows in given.items() if row_set.source in touched}
    for row_set, rows in given.items():
        _attach_to(change, row_set, table, rows)
    return Attached(table.columns, given, len(matches.unmatched()))


def _attach_to(change: Change, row_set: RowSet, table: KeyedTable, given: np.ndarray) -> None:
    files, present = change.files, row_set.own_columns
    changed = _changed(change, row_set, table, given)
    spec = {
        name: column
        for name, column in table.columns_for(row_set).items()
        if present.get(name) != column or changed[name].any()
    }
    if not spec:
        return
    kept = [name for name, column in spec.items() if overwriting.can_keep(present.get(name), column)]
    rows = overwriting.merged(files.reader(row_set.segment), spec, kept, range(row_set.rows), table.values(row_set))
    row_set.add_group(groups.write_group(files, files.name("columns"), row_set.segment, spec, rows))
    for name in spec:
        lacked = files.bits(row_set, row_set.lacking.get(name)) if name in kept else np.ones(row_set.rows, bool)
        files.set_bits(row_set.lacking, name, lacked & ~given)
        change.note_changed(row_set, name, changed[name])


def _changed(change: Change, row_set: RowSet, table: KeyedTable, given: np.ndarray) -> dict[str, np.ndarray]:
    """By column, the rows whose value will be another."""
    same_type = [name for name, column in table.columns_for(row_set).items() if row_set.own_columns.get(name) == column]
    changed = {name: np.ones(row_set.rows, bool) for name in table.columns if name not in same_type}
    for name in same_type:
        changed[name] = given & change.files.bits(row_set, row_set.lacking.get(name))
    if same_type and given.any():
        reader = change.files.reader(row_set.segment)
        for places, fresh in table.values(row_set):
            stored = reader.take_arrow(places, same_type)
            for name in same_type:
                changed[name][places] |= contents.of_values(stored[name]) != contents.of_values(fresh[name])
    return changed
