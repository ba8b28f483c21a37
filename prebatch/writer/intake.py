"""Takes rows as a program has them, as dicts or as Arrow, and refuses a bad one by its number and column."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch.errors import InputError, PrebatchError, UsageError
from prebatch.format.columns import Spec
from prebatch.writer import encoders, rows
from prebatch.writer.pointers import NO_LABEL
from prebatch.writer.rows import Example, Ragged

_BATCH_BYTES = 4 << 20
_BATCH_EXAMPLES = 4096
_BATCH_ROWS = 1 << 16
_ADDED_BY_READERS = {"_index", "_epoch", "_mask", "_source"}
_PANDAS_INDEX = "__index_level_"


class Intake:
    """For the rows of one split. Where `is_numbered`, a row without a `key` takes its number."""

    def __init__(
        self, split: str, codecs: Mapping[str, Any], classes: Sequence[str] | None, is_numbered: bool = True
    ) -> None:
        self._split, self._is_numbered = split, is_numbered
        self._encoders = {name: encoders.encoder(setting) for name, setting in codecs.items()}
        self._numbers = {name: number for number, name in enumerate(classes or ())}
        self._count = self._held_bytes = 0
        self._first: tuple[Spec, str, bool] | None = None  # The first row's columns, its name, and if it had a key.
        self._held: list[Example] = []

    def batches(self, source: Any) -> Iterator[pa.RecordBatch]:
        if hasattr(source, "__arrow_c_stream__"):
            yield from self._of_arrow(pa.RecordBatchReader.from_stream(source))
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
            self._first = first = self._first or (spec, self._name(self._count, example), "key" in example)
            rows.check_same(first[0], spec, first[1], "this row")
            if first[2] != ("key" in example):
                raise InputError("Column 'key' must be in every row or in none.")
            self._held.append(own)
            self._held_bytes += sum(map(_size, own.values()))
        self._count += 1
        return self.flush() if self._held_bytes >= _BATCH_BYTES or len(self._held) >= _BATCH_EXAMPLES else []

    def flush(self) -> list[pa.RecordBatch]:
        held, self._held, self._held_bytes = self._held, [], 0
        if not held or not self._first:
            return []
        try:
            return [rows.stacked(held, self._first[0], self._encoders)]
        except (PrebatchError, ValueError, OverflowError):
            for number, example in enumerate(held, self._count - len(held)):  # Find the row and the column.
                for name, column in self._first[0].items():
                    with self._blaming(number, example, f"Column {name!r} cannot be stored: "):
                        rows.stacked([example], {name: column}, self._encoders)
            raise

    def _own_copy(self, example: Any) -> Example:
        """A generator may fill the same dict or array again for its next row."""
        if not isinstance(example, Mapping):
            raise InputError(f"It must be a dict from column name to value, not {type(example).__name__}.")
        _check_names(example)
        own = {name: _copied(value) for name, value in example.items()}
        if "key" not in own and not self._is_numbered:
            raise InputError("Column 'key' is absent. Each example needs a unique one.")
        key = own.get("key", self._count)
        if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
            raise InputError(f"Column 'key' must be text or a whole number, not {type(key).__name__}.")
        own["key"] = str(key)
        if self._numbers and isinstance(label := own.get("label"), str | int | np.integer):
            own["label"] = self._label(label)
        return own

    def _label(self, label: Any) -> Any:
        if isinstance(label, str) and label in self._numbers:
            return np.int32(self._numbers[label])
        if isinstance(label, str) or not NO_LABEL <= label < len(self._numbers):
            raise InputError(
                f"Column 'label' is {label!r}, which is not one of the {len(self._numbers):,} `classes`, "
                "numbered from 0. Give -1 for none."
            )
        return label

    def _of_arrow(self, reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
        is_pandas = b"pandas" in (reader.schema.metadata or {})
        names = [name for name in reader.schema.names if not (is_pandas and name.startswith(_PANDAS_INDEX))]
        with self._blaming(0):
            _check_names(names)
        for whole in reader:
            step = min(max(_BATCH_BYTES * len(whole) // max(whole.nbytes, 1), 1), _BATCH_ROWS)
            if any(map(pa.types.is_dictionary, whole.schema.types)):
                step = min(step, max(_BATCH_BYTES // _longest_entry(whole), 1))
            for start in range(0, len(whole), step):
                batch = self._typed(whole.slice(start, step).select(names), is_pandas)
                if self._encoders:
                    yield from itertools.chain.from_iterable(map(self.add, rows.to_examples(batch)))
                else:
                    self._count += len(batch)
                    yield batch

    def _typed(self, batch: pa.RecordBatch, is_pandas: bool) -> pa.RecordBatch:
        columns: dict[str, pa.Array] = {}
        for name, values in itertools.chain.from_iterable(map(_flattened, batch.schema.names, batch.columns)):
            if is_pandas and pa.types.is_floating(values.type) and values.null_count:
                values = pa.array(values.to_numpy(zero_copy_only=False))  # Arrow took pandas' NaN for missing.
            with self._blaming(self._count + ((missing := rows.first_missing(values)) or 0)):
                if missing is not None:
                    raise InputError(f"Column {name!r} has no value. Fill it, or leave the row out.")
                if columns.setdefault(name, values) is not values:
                    raise InputError(f"Column {name!r} is there twice.")
        keys = columns.get("key", pa.array(np.arange(self._count, self._count + len(batch))))
        columns["key"] = keys.cast(pa.string()) if pa.types.is_integer(keys.type) else keys
        if self._numbers and "label" in columns:
            columns["label"] = self._labels(columns["label"])
        with self._blaming(self._count):
            typed = rows.from_table(pa.table(columns))
            if typed["key"].type != pa.string():
                raise InputError(f"Column 'key' must be text or a whole number, not {keys.type}.")
        return typed

    def _labels(self, given: pa.Array) -> pa.Array:
        if given.type in (pa.string(), pa.large_string(), pa.string_view()):
            labels = pc.index_in(given.cast(pa.string()), pa.array(list(self._numbers)))
            wrong = labels.is_null().to_numpy(zero_copy_only=False)
        elif pa.types.is_integer(given.type):
            labels, wrong = given, (given.to_numpy() < NO_LABEL) | (given.to_numpy() >= len(self._numbers))
        else:
            return given
        for row in np.flatnonzero(wrong)[:1].tolist():
            with self._blaming(self._count + row):
                self._label(given[row].as_py())
        return labels

    def _name(self, number: int, example: Any) -> str:
        if self._is_numbered:
            return f"row {number}"
        return f"the row {example['key']!r}" if isinstance(example, Mapping) and "key" in example else "a row"

    @contextlib.contextmanager
    def _blaming(self, number: int, example: Any = None, what: str = "") -> Iterator[None]:
        try:
            yield
        except (PrebatchError, ValueError, OverflowError) as error:
            kind = UsageError if isinstance(error, UsageError) else InputError
            raise kind(f"In {self._name(number, example)} of {self._split}: {what}{error}") from None


def _check_names(names: Iterable[Any]) -> None:
    for name in names:
        if not isinstance(name, str) or not name or name in _ADDED_BY_READERS:
            raise InputError(f"Column {name!r} needs another name: text, and not one that the reader adds.")


def _copied(value: Any) -> Any:
    if isinstance(value, Ragged):
        return Ragged(np.array(value.values))
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, list | tuple):
        with contextlib.suppress(ValueError):  # Uneven lists are refused by name later.
            array = np.array(value)
            return array.astype(np.float32) if array.dtype == np.float64 else array
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return value if isinstance(value, np.generic) else np.asarray(value).copy()
    return value


def _size(value: Any) -> int:
    value = value.values if isinstance(value, Ragged) else value
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8)


def _flattened(name: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Fields of objects become columns, and dates and decimals become text, which loses nothing."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary.cast(_plain(values.type.value_type)).take(values.indices)
    if pa.types.is_struct(values.type):
        for field, inner in zip(values.type, values.flatten(), strict=True):
            yield from _flattened(f"{name}.{field.name}", inner)
    elif pa.types.is_temporal(values.type) or pa.types.is_decimal(values.type):
        yield name, values.cast(pa.string())
    else:
        yield name, values


def _plain(kind: pa.DataType) -> pa.DataType:
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


def _longest_entry(batch: pa.RecordBatch) -> int:
    """A small dictionary can stand for gigabytes."""
    dictionaries = [values.dictionary for values in batch.columns if pa.types.is_dictionary(values.type)]
    texts = [values.cast(pa.large_binary()) for values in dictionaries if not pa.types.is_primitive(values.type)]
    return 1 + sum(pc.max(pc.binary_length(values)).as_py() or 0 for values in texts)
