"""Turns examples, or a source's Arrow table, into rows of the stored column types."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch.errors import InputError, unknown
from prebatch.format.columns import ANY_LENGTH, BYTES, STRING, Column, Spec, arrow_schema, as_rows, edges_of, spec_of
from prebatch.writer.encoders import Encoder
from prebatch.writer.values import EXACT_IN_FLOAT32, as_array, as_exact_array

T = TypeVar("T")
Example = dict[str, Any]

_PLAIN_TYPES = {str, bytes, int, bool, type(None), np.int32, np.float32}
_DTYPE_NAMES = {np.dtype(code): np.dtype(code).name for code in "?bBhHiIqQefd"}  # `dtype.name` takes microseconds.


@dataclasses.dataclass(frozen=True)
class Ragged:
    """Marks an array whose first axis differs from row to row: a list of numbers, or of items such as boxes.

    Args:
        values: The row's array.

    Example:
        row = {"key": "a", "boxes": prebatch.Ragged(np.zeros((3, 4), np.float32))}
    """

    values: np.ndarray

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, place: Any) -> Any:
        return self.values[place]


def from_examples(examples: Sequence[Example], encoders: Mapping[str, Encoder]) -> pa.RecordBatch:
    """Stacks examples, which must have a `key` and the same columns as each other."""
    examples = [{name: plain(name, value) for name, value in example.items()} for example in examples]
    _type_empty_lists(examples)
    spec = spec_of_example(examples[0], encoders)
    for example in examples[1:]:
        if (other := spec_of_example(example, encoders)) != spec:
            check_same(spec, other, repr(examples[0]["key"]), repr(example["key"]))
    return stacked(examples, spec, encoders)


def is_untyped(value: Any) -> bool:
    """Whether `value` is an empty list such as `Ragged([])`, which takes the type and the items of its column."""
    return isinstance(value, Ragged) and np.shape(value.values) == (0,)


def _type_empty_lists(examples: Sequence[Example]) -> None:
    ragged = [name for name, value in examples[0].items() if isinstance(value, Ragged)]
    for name in ragged:
        lists = [example[name] for example in examples if isinstance(example.get(name), Ragged)]
        model = next((one for one in lists if not is_untyped(one)), lists[0])
        for example in examples:
            if is_untyped(example.get(name)) and np.ndim(model.values):
                example[name] = Ragged(model.values[:0])


def plain(name: str, value: Any, role: str | None = None) -> Any:
    """`value` of the column `name` as text, bytes, a number, an array or a `Ragged` one, of the type that is stored."""
    kind = type(value)
    if kind in _PLAIN_TYPES or (kind is np.ndarray and value.dtype.isnative):
        return value
    if kind is float and -EXACT_IN_FLOAT32 <= value <= EXACT_IN_FLOAT32:
        return np.float32(value)
    if isinstance(value, Ragged):
        return Ragged(as_exact_array(name, value.values))
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return value if isinstance(value, str | bytes | np.generic) else as_array(name, value, role)


def stacked(examples: Sequence[Example], spec: Spec, encoders: Mapping[str, Encoder]) -> pa.RecordBatch:
    """For examples of `plain` values that are known to have those columns."""
    arrays = []
    for name, column in spec.items():
        values = [example[name] for example in examples]
        if column.codec:
            arrays.append(pa.array(map(encoders[name].encode, values), column.arrow_type(), size=len(values)))
        elif column.is_fixed_width:
            arrays.append(column.to_arrow(np.array(values, column.dtype)))
        elif column.is_list:
            items = np.concatenate([value.values for value in values])
            arrays.append(column.list_to_arrow(items, edges_of(list(map(len, values)))))
        else:
            arrays.append(pa.array(values, column.arrow_type()))
    return pa.record_batch(arrays, arrow_schema(spec))


def to_examples(rows: pa.RecordBatch) -> Iterator[Example]:
    """The inverse of `from_examples`, for rows without codecs."""
    columns = {}
    for name, column in spec_of(rows.schema).items():
        values = column.to_numpy(rows[name])
        columns[name] = [Ragged(value) for value in values] if column.is_list else values
    return as_rows(columns)


def from_table(table: pa.Table) -> pa.RecordBatch:
    """Gives each Arrow column its stored type, without touching rows one by one."""
    spec = {}
    arrays = []
    for name in sorted(table.column_names, key=_key_first):
        values = table[name].combine_chunks()
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if first_missing(values) is not None:
            raise InputError(f"Column {name!r} has missing values. Its source must fill or drop them.")
        spec[name], array = _conform(name, values)
        arrays.append(array)
    return pa.record_batch(arrays, arrow_schema(spec))


def first_missing(values: pa.Array) -> int | None:
    """The first row that is null, or has a null inside it."""
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    if values.null_count:
        return int(pc.index(values.is_null(), True).as_py())
    if is_list(values.type) and (inner := first_missing(values.flatten())) is not None:
        return int(np.searchsorted(np.cumsum(values.value_lengths().to_numpy()), inner, "right"))
    return None


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def sizes(rows: pa.RecordBatch) -> np.ndarray:
    """The bytes of each row's values."""
    total = np.zeros(len(rows), np.int64)
    for name, column in spec_of(rows.schema).items():
        if column.is_fixed_width:
            total += column.row_bytes
        elif pa.types.is_list(rows[name].type):
            total += pc.list_value_length(rows[name]).to_numpy().astype(np.int64) * column.item_bytes
        else:
            total += pc.binary_length(rows[name]).to_numpy()
    return total


def check_same(spec: Spec, other: Spec, where: str, other_where: str) -> None:
    """Refuses two rows that cannot share a batch."""
    if spec != other:
        for name in spec | other:
            if spec.get(name) != other.get(name):
                raise InputError(
                    f"Column {name!r} is {spec.get(name, 'absent')} in {where} but {other.get(name, 'absent')} in "
                    f"{other_where}. All rows of a split must agree: resize or crop images (in `preprocess`), and "
                    "wrap lists of varying length in `Ragged`."
                )


def spec_of_example(example: Example, encoders: Mapping[str, Encoder]) -> Spec:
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
    if value is None:
        raise InputError(f"Column {name!r} is None. There are no missing values: fill it, or leave the row out.")
    if isinstance(value, Ragged):
        if not (shape := np.shape(value.values)) or 0 in shape[1:]:
            raise InputError(f"Column {name!r} is Ragged, which takes a list of numbers, or of filled lists of them.")
        return Column(_number_type(name, np.asarray(value.values)), (ANY_LENGTH, *shape[1:]))
    array = np.asarray(value)
    return Column(_number_type(name, array), array.shape)


def _number_type(name: str, array: np.ndarray) -> str:
    if array.dtype not in _DTYPE_NAMES:
        raise InputError(
            f"Column {name!r} holds {array.dtype} values. Columns hold numbers of up to 64 bits, one string, or bytes."
        )
    return _DTYPE_NAMES[array.dtype]


def _conform(name: str, values: pa.Array) -> tuple[Column, pa.Array]:
    kind = values.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return Column(STRING), values.cast(pa.string())
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return Column(BYTES), values.cast(pa.binary())
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item, items = _conform(name, values.flatten())
        if not item.is_numeric or 0 in item.shape:
            raise InputError(f"Column {name!r} holds lists of {item}. A list holds numbers, or items of one shape.")
        column = Column(item.dtype, (ANY_LENGTH, *item.shape))
        return column, column.list_to_arrow(item.to_numpy(items), edges_of(values.value_lengths().to_numpy()))
    if kind == pa.bool8():
        values = values.storage.cast(pa.bool_())
    count = len(values)
    shape = []
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and kind.permutation != sorted(kind.permutation):
            raise InputError(f"Column {name!r} holds tensors with permuted axes. Make them contiguous first.")
        shape = kind.shape
        values = values.storage.flatten()
    while pa.types.is_fixed_size_list(values.type):
        shape = [*shape, values.type.list_size]
        values = values.flatten()
    flat = values.to_numpy(zero_copy_only=False)
    column = Column(_number_type(name, flat), tuple(shape))
    return column, column.to_arrow(flat.reshape(count, *shape))


def to_the_end(items: Iterable[T], maker: str) -> Iterator[T]:
    """Iterates over what a user's code makes. `map(f, ...)` would pass a StopIteration in `f` on as the end."""
    remaining = iter(items)
    while True:
        try:
            item = next(remaining)
        except StopIteration as end:
            inner = end.__traceback__ and end.__traceback__.tb_next
            if inner and inner.tb_frame.f_code.co_name != "__next__":
                raise RuntimeError(f"{maker} raised StopIteration in {inner.tb_frame.f_code.co_name}") from end
            return
        yield item
