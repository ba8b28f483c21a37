"""Reads a user's table as columns for a dataset that exists, so under the names and with the types that it has."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from beam_jobs.changes import fitting
from beam_jobs.formats.tables import fold
from beam_jobs.formats.tables.batch import Batch
from beam_jobs.labels.classes import ClassNumbers, Spelling, whole_number
from beam_jobs.labels.deciding import has_class_numbers
from beam_jobs.labels.stored import overlays
from beam_jobs.recipe.keys import validated
from beam_jobs.source import Record
from beam_jobs.sources import split_names
from beam_jobs.sources.tables.column_source import AUTO, ColumnSource, Where
from beam_jobs.sources.tables.column_types import TypedColumn
from prebatch import storage
from prebatch.errors import InputError, UsageError, unknown
from prebatch.format.columns import BYTES, STRING, Column, Spec, arrow_schema, spec_of
from prebatch.table.attach import KeyedRows, KeyedTable
from prebatch.table.commit import Change
from prebatch.table.state import RowSet
from prebatch.table.write import ArrowStream
from prebatch.writer import data_frames
from prebatch.writer import rows as writer_rows
from prebatch.writer.intake import Intake

KEYS = "columns", "key_column", "header", "separator", "quoted", "missing", "config", "unread", "label_values"

_SPLIT = "split"
_UNDERSCORE = "column"  # A source stores no name that starts with `_`, so such a column is read with this before it.


TableInput = str | os.PathLike[str] | ArrowStream


class StoredColumns(ColumnSource):
    """A table whose `label` may hold the names of classes."""

    class_names: list[str] | None = None
    label_type: str | None = None  # Set where `label` is a class.
    label_values: Spelling = "auto"

    def convert(self, batch: Batch, where: Where, typed: Mapping[str, TypedColumn]) -> Any:
        if not (self.label_type and "label" in typed):
            return super().convert(batch, where, typed)
        columns, splits = super().convert(batch, where, {name: typed[name] for name in typed if name != "label"})
        column = typed["label"].column
        labels = self.class_numbers().of(batch, column)
        stored = labels.astype(self.label_type)
        batch.note_bad(column, stored != labels, f"does not fit the column's type, {self.label_type}")
        return {**columns, "label": stored}, splits

    def class_numbers(self) -> ClassNumbers:
        advice = "Say which the table has, with --set label_values=names or --set label_values=numbers"
        return ClassNumbers(self.class_names, self.label_values, advice, none=True)


def settings_for(known: Spec, classes: Sequence[str] | None) -> dict[str, Any]:
    return {"class_names": classes, "label_type": known["label"].dtype if has_class_numbers(known) else None}


def choice_for(column: Column) -> dict[str, Any]:
    if column.is_list and len(column.shape) > 1:
        return {"type": column.dtype, "shape": column.shape}
    return {"type": column.dtype, "length": column.shape[0] if column.is_numeric and len(column.shape) == 1 else None}


def read(change: Change, row_sets: Sequence[RowSet], table: TableInput, keys: Mapping[str, Any]) -> KeyedTable:
    """`keys` say how it is read. A column whose `type` they give may get another than it has."""
    for key in keys:
        if key not in KEYS:
            raise unknown("key for reading a table", key, (*KEYS, "roles"))
    stored = _KnownColumns(change, row_sets)
    if isinstance(table, str | os.PathLike):
        name = storage.absolute(table)
        batches, retyped = _of_files(stored, name, keys, change.warnings)
    elif hasattr(table, "__arrow_c_stream__"):
        name = type(table).__name__
        batches, retyped = _of_arrow(stored, table, keys)
    else:
        raise UsageError(f"A table is a path, a DataFrame or an Arrow table, not a {type(table).__name__}.")
    keyed = (some for rows in batches for some in stored.routed(stored.fitted(rows, retyped)))
    return KeyedTable(change, name, keyed, retyped)


class _KnownColumns:
    """What the dataset has: its columns, and the names that its recipe read them from."""

    def __init__(self, change: Change, row_sets: Sequence[RowSet]) -> None:
        self._change = change
        self.classes = change.classes
        recipe = change.recipe
        self.spec: Spec = {}
        for row_set in (*change.state.stored, *reversed(row_sets)):  # The first split's types count.
            self.spec |= row_set.own_columns
            if has_class_numbers(row_set.own_columns):
                self.spec["label"] = overlays.own_label(row_set)
        chosen = recipe["columns"] if isinstance(recipe.get("columns"), dict) else {}
        read_from = {name: how.get("column") for name, how in chosen.items() if isinstance(how, dict)}
        read_from |= {name: recipe.get(f"{name}_column") for name in ("key", "label", "text")}
        self.read_from = {
            name: column for name, column in read_from.items() if isinstance(column, str) and column != AUTO
        }

    @property
    def is_one_hot(self) -> bool:
        return bool(self.classes and "label" in self.spec and self.spec["label"].shape == (len(self.classes),))

    def name_of(self, column: str) -> str | None:
        """The stored column that a table's `column` means."""
        if column in self.spec:
            return column
        by_recipe = [
            name for name, source in self.read_from.items() if fold(source) == fold(column) and name in self.spec
        ]
        by_spelling = [name for name in self.spec if fold(name).lstrip("_") == fold(column).lstrip("_")]
        if len(names := by_recipe or by_spelling) > 1:
            raise UsageError(f"The table's {column!r} could be {names[0]!r} or {names[1]!r}. Spell it as one of them.")
        return names[0] if names else None

    def fitted(self, rows: pa.RecordBatch, retyped: set[str]) -> pa.RecordBatch:
        spec = spec_of(rows.schema)
        arrays = rows.columns
        for number, (name, given) in enumerate(spec.items()):
            if not (stored := self.spec.get(name)) or name in retyped:
                continue
            if stored.codec:
                raise UsageError(
                    f"The column {name!r} is stored as {stored.codec}, so a table cannot replace it. "
                    "Give the table's column another name, or mend the input and build again."
                )
            if name == "label" and self.is_one_hot and has_class_numbers(spec):
                arrays[number] = fitting.one_hot(rows[name].to_numpy(), stored, self.classes or ())
            else:
                arrays[number] = fitting.fitted(name, rows[name], given, stored, rows["key"])
            spec[name] = stored
        return pa.record_batch(arrays, arrow_schema(spec))

    def routed(self, rows: pa.RecordBatch) -> Iterator[KeyedRows]:
        """A column `split` says which split's row each is for, unless the dataset stores one of that name."""
        if _SPLIT not in rows.schema.names or _SPLIT in self.spec:
            yield KeyedRows(rows)
            return
        plans = self._change.state.splits
        splits = rows[_SPLIT].cast(pa.string())
        for name in splits.unique().to_pylist():
            usual = split_names.WORDS.get(fold(name))
            alike = [own for own in plans if fold(own) == fold(name)]
            if usual and not alike:
                alike = [own for own in plans if split_names.WORDS.get(own) == usual]
            sources = self._change.sources_of(alike if len(alike) == 1 else [name])
            yield KeyedRows(rows.filter(pc.equal(splits, name)).drop_columns(_SPLIT), tuple(sources))


def _of_files(
    stored: _KnownColumns, url: str, given: Mapping[str, Any], warnings: list[str]
) -> tuple[Iterator[pa.RecordBatch], set[str]]:
    """The rows under their stored names, and the columns whose type was asked for."""
    keys = {
        "key_column": "key",
        "split": split_names.DEFAULT,
        "split_column": None,
        "class_names": stored.classes,
        **given,
    }
    source = validated(StoredColumns, keys)
    if "key_column" not in given and "key" in stored.read_from and not source.survey([url]).has("key"):
        keys["key_column"] = stored.read_from["key"]
        source = validated(StoredColumns, keys)
    plan = source.plan(url)
    guessed = plan.units[0].where["columns"] if plan.units else {}
    asked = {name: choice.model_dump(exclude_none=True) for name, choice in (source.columns or {}).items()}
    names: dict[str, str] = {}
    choices: dict[str, Any] = {}
    retyped: set[str] = set()
    for own, how in guessed.items():
        name = stored.name_of(own if own in asked else how["column"]) or own
        if name in names.values():
            raise UsageError(f"Two columns of the table {url} are both the dataset's {name!r}. Leave one out.")
        read_as = _UNDERSCORE + name if name.startswith("_") else name
        names[read_as] = name
        choices[read_as] = {"column": how["column"], **_hint(how, stored.spec.get(name)), **asked.get(own, {})}
        if "type" in asked.get(own, {}):
            retyped.add(name)
    if not names.keys() - {_SPLIT} and not (names and _SPLIT in stored.spec):
        raise InputError(f"The table {url} needs a `key` column and at least one more.")
    is_class = "label" in choices and (
        has_class_numbers(stored.spec) or (stored.is_one_hot and not guessed[_own(guessed, choices)].get("shape"))
    )
    if is_class and "label" not in retyped:
        keys["label_type"] = "int64"
        choices["label"] = {"column": choices["label"]["column"]}
    source = validated(StoredColumns, keys | {"columns": choices})
    plan = source.plan(url)
    warnings += plan.warnings

    def batches() -> Iterator[pa.RecordBatch]:
        for item in itertools.chain.from_iterable(map(source.read, plan.units)):
            if isinstance(item, Record) and item.bad:
                raise InputError(f"{item.file}: {item.bad}")
            if not isinstance(item, Record) and len(item.table):
                renamed = [names.get(name, name) for name in item.table.column_names]
                yield writer_rows.from_table(item.table.rename_columns(renamed))

    return batches(), retyped


def _own(guessed: Mapping[str, Any], choices: Mapping[str, Any]) -> str:
    """The name under which the label's column was first read."""
    return next(own for own, how in guessed.items() if how["column"] == choices["label"]["column"])


def _hint(guessed: Mapping[str, Any], stored: Column | None) -> dict[str, Any]:
    """The type to read a column with: text for text, though it looks like numbers, and floats in full."""
    if stored is None or stored.codec:
        return {}
    if stored.is_list and len(stored.shape) > 1:  # A few rows may all be equally long, or empty.
        return {"shape": stored.shape}
    if stored.dtype == STRING and guessed["type"] not in ("json", BYTES) and not guessed.get("shape"):
        return {"type": STRING}
    return {"type": "float64"} if guessed["type"].startswith("float") and len(guessed.get("shape", ())) < 2 else {}


def _of_arrow(
    stored: _KnownColumns, table: ArrowStream, given: Mapping[str, Any]
) -> tuple[Iterator[pa.RecordBatch], set[str]]:
    if others := given.keys() - {"key_column", "columns", "label_values"}:
        raise UsageError(f"`{min(others)}` is for files. Give the table's columns their names and types beforehand.")
    if hasattr(table, "reset_index"):  # A frame's index is no key, unless it is named like one.
        table = table.reset_index(drop=not any(table.index.names))  # type: ignore[attr-defined]
    stream = pa.RecordBatchReader.from_stream(data_frames.as_arrow(table))
    whole = pa.Table.from_batches(map(data_frames.with_nan, stream), stream.schema).replace_schema_metadata()
    names = ["key" if name == given.get("key_column") else stored.name_of(name) or name for name in whole.column_names]
    if "key" not in names or len(set(names)) < max(len(names), 2):
        raise InputError(f"A table needs a `key` column and at least one more, each once, but has {', '.join(names)}.")
    retyped = {name for name, choice in dict(given.get("columns", {})).items() if choice and "type" in choice}
    whole = whole.rename_columns(names)
    has_numbers_as_names = any(whole_number(name) is not None for name in stored.classes or ())
    if has_numbers_as_names and "label" in names and "label" not in retyped:
        source = validated(
            StoredColumns, {"class_names": stored.classes, "label_values": given.get("label_values", "auto")}
        )
        whole = whole.set_column(names.index("label"), "label", _numbered(whole["label"], source.class_numbers()))
    return Intake("the table", {}, stored.classes).batches(whole), retyped


def _numbered(labels: pa.ChunkedArray, numbers: ClassNumbers) -> pa.ChunkedArray:
    """Where classes are named like numbers, a cell's type does not tell a name from a number."""
    if pa.types.is_nested(labels.type) or pa.types.is_boolean(labels.type) or labels.null_count:
        return labels
    words = labels.cast(pa.string())
    distinct = words.unique()
    classes = []
    for word in distinct.to_pylist():
        if isinstance(number := numbers.of_word(word), str):
            raise InputError(f"{word!r} in the table's column 'label' {number}.")
        classes.append(number)
    return pa.array(classes, pa.int32()).take(pc.index_in(words, distinct))
