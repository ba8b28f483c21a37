"""Brings the columns of a program's Arrow stream to types that can be stored."""

import collections
import json
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch.errors import InputError
from prebatch.format.columns import ANY_LENGTH, edges_of, numbers_in
from prebatch.writer import arrow_values
from prebatch.writer.rows import is_list
from prebatch.writer.values import EXACT_IN_FLOAT64


def flattened(name: str, values: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Fields of objects become columns, dates become text, and decimals numbers."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary.cast(_plain(values.type.value_type)).take(values.indices)
    if isinstance(values.type, pa.JsonType):
        values = values.storage
    if pa.types.is_struct(values.type):
        for field, inner in zip(values.type, values.flatten(), strict=True):
            yield from flattened(f"{name}.{field.name}", inner)
    elif pa.types.is_interval(values.type):
        raise InputError("an interval of months, days and seconds is no one number. Convert it, such as to seconds.")
    elif pa.types.is_temporal(values.type):
        yield name, arrow_values.as_text(values)
    elif pa.types.is_decimal(values.type):
        yield name, values.cast(pa.int64()) if values.type.scale <= 0 else _as_floats(values)
    elif pa.types.is_map(values.type) or (is_list(values.type) and not _holds_numbers(values.type)):
        encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
        cells = map(arrow_values.converter(values.type, json.loads), values.to_pylist())
        yield name, pa.array([None if cell is None else encode(cell) for cell in cells], pa.string())
    else:
        yield name, values


def is_nested(kind: pa.DataType) -> bool:
    """Whether it is lists of lists of numbers whose type leaves the length of an inner one open."""
    levels = []
    leaf = kind
    while is_list(leaf):
        levels.append(pa.types.is_fixed_size_list(leaf))
        leaf = leaf.value_type
    return not all(levels[1:]) and _holds_numbers(kind)


def has_nested(fields: Iterable[pa.Field]) -> bool:
    """Whether one of the `fields`, or of their objects' fields, `is_nested`."""
    return any(has_nested(field.type) if pa.types.is_struct(field.type) else is_nested(field.type) for field in fields)


def nested_shapes(batches: Iterable[pa.RecordBatch]) -> dict[str, tuple[int, ...]]:
    """For each column that `is_nested`: the shape of its first filled row, with -1 first if the rows' lengths vary."""
    items: dict[str, tuple[int, ...]] = {}
    lengths = collections.defaultdict[str, set[int]](set)
    for batch in batches:
        columns = zip(batch.schema, batch.columns, strict=True)
        inner = (pair for field, values in columns if has_nested([field]) for pair in flattened(field.name, values))
        for name, values in inner:
            if not is_nested(values.type):
                continue
            lengths[name].update(pc.unique(values.value_lengths().drop_null()).to_pylist())
            if not all(items.get(name, (0,))):
                items[name] = _shape_of_first(values.flatten())
    return {name: (min(seen) if len(seen) == 1 else ANY_LENGTH, *items[name]) for name, seen in lengths.items()}


def _shape_of_first(values: pa.Array) -> tuple[int, ...]:
    shape = []
    while is_list(values.type):
        values = values[:1].flatten()
        shape.append(len(values))
    return tuple(shape)


def first_misfit(values: pa.Array, shape: tuple[int, ...]) -> int | None:
    """The first row of lists of lists that has another shape."""
    owners = np.arange(len(values))
    wrong: list[int] = []
    for size in shape:
        lengths = values.value_lengths().to_numpy()
        wrong += owners[lengths != size][:1].tolist() if size != ANY_LENGTH else []
        owners = np.repeat(owners, lengths)
        values = values.flatten()
    return min(wrong, default=None)


def as_tensors(values: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """Lists of lists that fit `shape`, with a type that says so."""
    shaped = numbers_in(values)
    for size in reversed(shape):
        if size == ANY_LENGTH:
            return pa.LargeListArray.from_arrays(edges_of(values.value_lengths().to_numpy()), shaped)
        shaped = pa.FixedSizeListArray.from_arrays(shaped, size)
    return shaped


def longest_entry(batch: pa.RecordBatch) -> int:
    """A small dictionary can stand for gigabytes."""
    dictionaries = [values.dictionary for values in batch.columns if pa.types.is_dictionary(values.type)]
    kinds = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
    texts = [values.cast(pa.large_binary()) for values in dictionaries if _plain(values.type) in kinds]
    return 1 + sum(pc.max(pc.binary_length(values)).as_py() or 0 for values in texts)


def _holds_numbers(kind: pa.DataType) -> bool:
    while is_list(kind):
        kind = kind.value_type
    return any(is_kind(kind) for is_kind in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean))


def _as_floats(decimals: pa.Array) -> pa.Array:
    """By way of text, since Arrow's direct cast can miss the nearest float."""
    floats = decimals.cast(pa.string()).cast(pa.float64())
    if (pc.max(pc.abs(floats)).as_py() or 0) >= EXACT_IN_FLOAT64:
        raise InputError("a decimal is too large for float64 to keep its whole units. Cast it to text or to a float.")
    return floats


def _plain(kind: pa.DataType) -> pa.DataType:
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)
