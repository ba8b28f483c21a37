"""Turns examples, or a source's Arrow table, into rows of the stored column types."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch.errors import InputError, unknown
from prebatch.format.columns import ANY_LENGTH, BYTES, STRING, Column, Spec, arrow_schema, spec_of
from prebatch.writer.encoders import Encoder

Example = dict[str, Any]

_DTYPE_NAMES = {np.dtype(code): np.dtype(code).name for code in "?bBhHiIqQefd"}  # `dtype.name` takes microseconds.


@dataclasses.dataclass(frozen=True)
class Ragged:
    """Marks a list of numbers whose length differs from row to row."""

    values: np.ndarray


def from_examples(examples: Sequence[Example], encoders: Mapping[str, Encoder]) -> pa.RecordBatch:
    """Stacks examples, which must have a `key` and the same columns as each other."""
    spec = _spec_of_example(examples[0], encoders)
    for example in examples[1:]:
        check_same(spec, _spec_of_example(example, encoders), examples[0]["key"], example["key"])
    arrays = []
    for name, column in spec.items():
        values = [example[name] for example in examples]
        if column.codec:
            arrays.append(pa.array(map(encoders[name].encode, values), column.arrow_type(), size=len(values)))
        elif column.is_fixed_width:
            arrays.append(column.to_arrow(np.array(values, column.dtype)))
        else:
            values = [value.values if isinstance(value, Ragged) else value for value in values]
            arrays.append(pa.array(values, column.arrow_type()))
    return pa.record_batch(arrays, arrow_schema(spec))


def to_examples(rows: pa.RecordBatch) -> Iterator[Example]:
    """The inverse of `from_examples`, for rows without codecs."""
    columns = {}
    for name, column in spec_of(rows.schema).items():
        values = column.to_numpy(rows[name])
        columns[name] = [Ragged(value) for value in values] if ANY_LENGTH in column.shape else values
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def from_table(table: pa.Table) -> pa.RecordBatch:
    """Gives each Arrow column its stored type, without touching rows one by one."""
    spec, arrays = {}, []
    for name in sorted(table.column_names, key=_key_first):
        values = table[name].combine_chunks()
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if values.null_count:
            raise InputError(f"Column {name!r} has missing values. Its source must fill or drop them.")
        spec[name], array = _conform(name, values)
        arrays.append(array)
    return pa.record_batch(arrays, arrow_schema(spec))


def sizes(rows: pa.RecordBatch) -> np.ndarray:
    """The bytes of each row's values."""
    total = np.zeros(len(rows), np.int64)
    for name, column in spec_of(rows.schema).items():
        if column.is_fixed_width:
            total += column.row_bytes
        elif pa.types.is_list(rows[name].type):
            total += pc.list_value_length(rows[name]).to_numpy() * np.dtype(column.dtype).itemsize
        else:
            total += pc.binary_length(rows[name]).to_numpy()
    return total


def check_same(spec: Spec, other: Spec, key: str, other_key: str) -> None:
    """Refuses two rows that cannot share a batch."""
    for name in spec | other if spec != other else ():
        if spec.get(name) != other.get(name):
            raise InputError(
                f"Column {name!r} is {spec.get(name, 'absent')} in {key!r} but {other.get(name, 'absent')} in "
                f"{other_key!r}. All rows of a split must agree; for images, resize or crop in `preprocess`."
            )


def _spec_of_example(example: Example, encoders: Mapping[str, Encoder]) -> Spec:
    # Sorted, because a record's features come in no fixed order.
    spec = {name: _column_of(name, example[name]) for name in sorted(example, key=_key_first)}
    for name, encoder in encoders.items():
        if name not in spec:
            raise unknown("column in codecs", name, spec)
        spec[name] = encoder.column(spec[name])
    return spec


def _key_first(name: str) -> tuple[bool, str]:
    return name != "key", name


def _column_of(name: str, value: Any) -> Column:
    if isinstance(value, str | bytes):
        return Column(STRING if isinstance(value, str) else BYTES)
    if isinstance(value, Ragged):
        return Column(_number_type(name, np.asarray(value.values)), (ANY_LENGTH,))
    array = np.asarray(value)
    is_python_float = array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic)
    return Column("float32" if is_python_float else _number_type(name, array), array.shape)


def _number_type(name: str, array: np.ndarray) -> str:
    if array.dtype.kind not in "biuf":
        raise InputError(f"Column {name!r} holds {array.dtype} values. Columns hold numbers, one string, or bytes.")
    return _DTYPE_NAMES.get(array.dtype) or array.dtype.name


def _conform(name: str, values: pa.Array) -> tuple[Column, pa.Array]:
    kind = values.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return Column(STRING), values.cast(pa.string())
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return Column(BYTES), values.cast(pa.binary())
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        column = Column(_number_type(name, values.flatten().to_numpy(zero_copy_only=False)), (ANY_LENGTH,))
        return column, values.cast(column.arrow_type())
    count, shape = len(values), []
    if isinstance(kind, pa.FixedShapeTensorType):
        shape, values = kind.shape, values.storage.flatten()
    while pa.types.is_fixed_size_list(values.type):
        shape, values = [*shape, values.type.list_size], values.flatten()
    flat = values.to_numpy(zero_copy_only=False)
    column = Column(_number_type(name, flat), tuple(shape))
    return column, column.to_arrow(flat.reshape(count, *shape))
