"""Takes rows as a program has them, as dicts or as Arrow, and refuses a bad one by its number and column."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch.errors import InputError, PrebatchError, UsageError
from prebatch.format.columns import Column, Spec, spec_of
from prebatch.writer import arrow_columns, boxes, data_frames, encoders, rows
from prebatch.writer.class_names import Labels
from prebatch.writer.rows import Example, Ragged

_BATCH_BYTES = 4 << 20
_BATCH_EXAMPLES = 4096
_MOST_WAITING = 16  # Batches of rows that wait for a list to show its type or its shape.
_BATCH_ROWS = 1 << 16
_REFUSALS = PrebatchError, ValueError, OverflowError, pa.ArrowException
_ADDED_BY_READERS = {"_index", "_epoch", "_mask", "_source", "_turn"}


class Intake:
    """For the rows of one split. Where `is_numbered`, a row without a `key` takes its number."""

    def __init__(
        self,
        split: str,
        codecs: Mapping[str, Any],
        classes: Sequence[str] | None,
        is_numbered: bool = True,
        roles: Mapping[str, str] | None = None,
    ) -> None:
        self._split = split
        self._is_numbered = is_numbered
        self._roles = roles or {}
        self._encoders = {name: encoders.encoder(setting) for name, setting in codecs.items()}
        self._works_on_examples = bool(self._encoders or boxes.named_in(self._roles))
        self._labels = Labels(classes) if classes else None
        self._untyped: set[str] = set()  # Columns in which every row so far has had `Ragged([])`.
        self._count = self._held_bytes = 0
        self._first: tuple[Spec, str, bool] | None = None  # The first row's columns, its name, and if it had a key.
        self._held: list[Example] = []
        self._shapes: dict[str, tuple[int, ...]] = {}  # Of the columns that hold lists of lists.

    @property
    def has_made_keys(self) -> bool:
        """Whether the rows so far came without keys."""
        return bool(self._first and not self._first[2])

    def batches(self, source: Any) -> Iterator[pa.RecordBatch]:
        if hasattr(source, "__arrow_c_stream__"):
            yield from self._of_arrow(source)
        elif isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping):
            yield from itertools.chain.from_iterable(
                map(self.add, rows.to_the_end(source, "the code that makes the rows"))
            )
        else:
            raise UsageError(
                f"The rows of {self._split} must be an iterable of dicts or an Arrow stream, "
                f"not {type(source).__name__}."
            )
        yield from self.flush()

    def add(self, example: Any) -> list[pa.RecordBatch]:
        """Gives a batch whenever it has enough."""
        with self._blaming(self._count, example):
            own = self._own_copy(example)
            spec = rows.spec_of_example(own, self._encoders)
            if not self._first:
                self._first = spec, self._name(self._count, example), "key" in example
                self._untyped = {name for name, value in example.items() if rows.is_untyped(value)}
            first = self._first
            now_typed = [name for name in self._untyped if name in example and not rows.is_untyped(example[name])]
            for name in now_typed:
                self._settle(name, spec[name], own[name], first[0])
            rows.check_same(first[0], spec, first[1], "this row")
            if first[2] != ("key" in example):
                raise InputError("Column 'key' must be in every row or in none.")
            self._held.append(own)
            self._held_bytes += sum(map(_size, own.values()))
        self._count += 1
        batches = max(self._held_bytes // _BATCH_BYTES, len(self._held) // _BATCH_EXAMPLES)
        return self.flush() if batches >= (_MOST_WAITING if self._untyped else 1) else []

    def _settle(self, name: str, column: Column, value: Any, spec: Spec) -> None:
        """Gives the empty lists that came before it the type of the first `value` that has one."""
        self._untyped.remove(name)
        if column.is_list and isinstance(value, Ragged):
            spec[name] = column
            for example in self._held:
                example[name] = Ragged(value.values[:0])

    def flush(self) -> list[pa.RecordBatch]:
        held = self._held
        self._held = []
        self._held_bytes = 0
        self._untyped.clear()
        if not held or not self._first:
            return []
        try:
            return [rows.stacked(held, self._first[0], self._encoders)]
        except _REFUSALS:
            for number, example in enumerate(held, self._count - len(held)):  # Find the row and the column.
                for name, column in self._first[0].items():
                    with self._blaming(number, example, f"Column {name!r} cannot be stored: "):
                        rows.stacked([example], {name: column}, self._encoders)
            raise

    def _own_copy(self, example: Any) -> Example:
        """A generator may fill the same dict or array again for its next row."""
        if not isinstance(example, Mapping):
            raise InputError(
                f"It must be a dict from column name to value, not {type(example).__name__}. "
                "To write a dict of whole columns, pass pyarrow.table(columns)."
            )
        _check_names(example)
        own = {name: _copied(rows.plain(name, value, self._roles.get(name))) for name, value in example.items()}
        own = boxes.as_corners(own, self._roles) if self._roles else own
        if self._first and Ragged in map(type, own.values()):
            for name, column in self._first[0].items():
                if column.is_list and rows.is_untyped(own.get(name)):
                    own[name] = Ragged(np.zeros((0, *column.shape[1:]), column.dtype))
        if "key" not in own and not self._is_numbered:
            raise InputError("Column 'key' is absent. Each example needs a unique one.")
        key = example.get("key", self._count)
        if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
            raise InputError(f"Column 'key' must be text or a whole number, not {type(key).__name__}.")
        own["key"] = str(key)
        if self._labels and "label" in own:
            own["label"] = self._labels.of_value(own["label"])
        return own

    def _arrow_batches(self, source: Any) -> Iterator[pa.RecordBatch]:
        """As the stream has them, without the unnamed index of a DataFrame."""
        try:
            reader = pa.RecordBatchReader.from_stream(data_frames.as_arrow(source))
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise InputError(
                f"The rows of {self._split} do not convert to Arrow: {'. '.join(map(str, error.args))}. Give each "
                "column one type or, for arrays of several axes, pass dicts, as from to_dict('records')."
            ) from None
        schema = reader.schema
        kept = [place for place, name in enumerate(schema.names) if not data_frames.is_unnamed_index(name, schema)]
        with self._blaming(0):
            _check_names(schema.names[place] for place in kept)
        try:
            for batch in reader:
                yield data_frames.with_nan(batch).select(kept)
        except (pa.ArrowException, OSError) as error:  # What a stream's producer raises arrives as one of these.
            raise InputError(f"The rows of {self._split} broke off after {self._count:,}: {error}") from error

    def _of_arrow(self, source: Any) -> Iterator[pa.RecordBatch]:
        batches = self._arrow_batches(source)
        start_of_stream = _start(batches, data_frames.is_in_memory(source))
        with self._blaming(0):
            self._shapes = arrow_columns.nested_shapes(start_of_stream)
        for whole in itertools.chain(_emptied(start_of_stream), batches):
            step = min(max(_BATCH_BYTES * len(whole) // max(whole.nbytes, 1), 1), _BATCH_ROWS)
            if any(map(pa.types.is_dictionary, whole.schema.types)):
                step = min(step, max(_BATCH_BYTES // arrow_columns.longest_entry(whole), 1))
            for start in range(0, len(whole), step):
                batch = self._typed(whole.slice(start, step))
                if self._works_on_examples:
                    yield from itertools.chain.from_iterable(map(self.add, rows.to_examples(batch)))
                else:
                    self._count += len(batch)
                    yield batch

    def _typed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns: dict[str, pa.Array] = {}
        flat: list[tuple[str, pa.Array]] = []
        for name, values in zip(batch.schema.names, batch.columns, strict=True):
            with self._blaming(self._count, what=f"Column {name!r}, in this or a later row: "):
                flat += arrow_columns.flattened(name, values)
        for name, values in flat:
            missing = rows.first_missing(values)
            with self._blaming(self._count + (missing or 0)):
                if missing is not None:
                    raise InputError(f"Column {name!r} has no value. Fill it, or leave the row out.")
                if columns.setdefault(name, values) is not values:
                    raise InputError(f"Column {name!r} is there twice.")
            if arrow_columns.is_nested(values.type):
                columns[name] = self._tensors(name, values)
        keys = columns.get("key", pa.array(np.arange(self._count, self._count + len(batch))))
        columns["key"] = keys.cast(pa.string()) if pa.types.is_integer(keys.type) else keys
        if self._labels and "label" in columns and not self._works_on_examples:  # Or `add` sees every row.
            columns["label"] = self._numbered(columns["label"], self._labels)
        with self._blaming(self._count):
            typed = rows.from_table(pa.table(columns))
            if typed["key"].type != pa.string():
                raise InputError(f"Column 'key' must be text or a whole number, not {keys.type}.")
        return typed

    def _tensors(self, name: str, values: pa.Array) -> pa.Array:
        shape = self._shapes[name]
        misfit = arrow_columns.first_misfit(values, shape) if all(shape) else 0
        if misfit is not None:
            with self._blaming(self._count + misfit):
                raise InputError(
                    f"Column {name!r} holds lists of lists, which must be filled and all have the first rows' shape, "
                    f"{list(shape)}. Only the first axis may vary, which a list of fixed-size lists declares."
                )
        return arrow_columns.as_tensors(values, shape)

    def _numbered(self, given: pa.Array, labels: Labels) -> pa.Array:
        """The column `label` as it is stored. Each distinct value is looked at once."""
        with self._blaming(self._count):
            typed = rows.from_table(pa.table({"label": given}))
        column = spec_of(typed.schema)["label"]
        if column.shape:
            has_scores = column.is_fixed_width and column.dtype.startswith("float")  # Only their number is checked.
            for row, listed in enumerate(column.to_numpy(typed["label"])[: 1 if has_scores else None]):
                with self._blaming(self._count + row):
                    labels.check_list(listed)
            return given
        if column.dtype == "bool":
            return given
        coded = pc.dictionary_encode(typed["label"].cast(pa.float32()) if column.dtype == "float16" else typed["label"])
        numbers = []
        firsts = np.unique(coded.indices, return_index=True)[1]
        for label, row in zip(coded.dictionary.to_pylist(), firsts.tolist(), strict=True):
            with self._blaming(self._count + row):
                numbers.append(labels.of_value(label))
        return pa.array(np.array(numbers, column.dtype if column.is_numeric else np.int32)).take(coded.indices)

    def _name(self, number: int, example: Any) -> str:
        if self._is_numbered:
            return f"row {number}"
        return f"the row {example['key']!r}" if isinstance(example, Mapping) and "key" in example else "a row"

    @contextlib.contextmanager
    def _blaming(self, number: int, example: Any = None, what: str = "") -> Iterator[None]:
        try:
            yield
        except _REFUSALS as error:
            kind = UsageError if isinstance(error, UsageError) else InputError
            raise kind(f"In {self._name(number, example)} of {self._split}: {what}{error}") from None


def _start(batches: Iterator[pa.RecordBatch], is_in_memory: bool) -> collections.deque[pa.RecordBatch]:
    """Takes the batches that show the shape of lists of lists: all of a table, or a stream's first."""
    taken = collections.deque[pa.RecordBatch]()
    size = 0
    for batch in batches:
        taken.append(batch)
        size += 0 if is_in_memory else batch.nbytes
        if size >= _MOST_WAITING * _BATCH_BYTES or not arrow_columns.has_nested(batch.schema):
            break
    return taken


def _emptied(batches: collections.deque[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    while batches:
        yield batches.popleft()


def _check_names(names: Iterable[Any]) -> None:
    for name in names:
        if not isinstance(name, str) or not name or name in _ADDED_BY_READERS:
            raise InputError(f"Column {name!r} needs another name: text, and not one that the reader adds.")


def _copied(value: Any) -> Any:
    if isinstance(value, Ragged):
        return Ragged(value.values.copy())
    return value.copy() if isinstance(value, np.ndarray) else value


def _size(value: Any) -> int:
    value = value.values if isinstance(value, Ragged) else value
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8)
