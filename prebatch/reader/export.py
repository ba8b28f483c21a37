"""A split as a stream of Arrow record batches, with the types that other tools expect."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from prebatch.errors import CorruptDataError, UsageError
from prebatch.format import codecs
from prebatch.format.columns import BYTES, STRING, Column, edges_of, list_type
from prebatch.reader.splits import SplitReader

# An image that is kept at its own size, laid out as Arrow's variable-shape tensors are.
_PHOTO = pa.struct([("data", pa.large_list(pa.uint8())), ("shape", pa.list_(pa.int32(), 3))])


def record_batches(reader: SplitReader, names: Sequence[str]) -> pa.RecordBatchReader:
    if not names:
        raise UsageError("columns is empty. Name at least one, or leave it out for all.")
    spec = {name: reader.spec[name] for name in names}
    schema = pa.schema([pa.field(name, _type(column), nullable=False) for name, column in spec.items()])

    def converted() -> Iterator[pa.RecordBatch]:
        for first, batch in reader.scan(names):
            yield pa.record_batch([plain(name, batch[name], first) for name in names], schema=schema)

    def plain(name: str, values: pa.Array, first: int) -> pa.Array:
        try:
            return _plain(spec[name], values)
        except ValueError as error:
            raise CorruptDataError(
                f"{reader.root} is damaged: {name!r} of rows {first} to {first + len(values) - 1} does not decode as "
                f"{spec[name]}: {error}. Rebuild the dataset."
            ) from None

    return pa.RecordBatchReader.from_batches(schema, converted())


def _type(column: Column) -> pa.DataType:
    if column.codec in codecs.OWN_SIZE:
        return _PHOTO
    if column.dtype == BYTES:
        return pa.binary()
    if column.dtype == STRING:
        return pa.string()
    value = pa.from_numpy_dtype(np.dtype(column.dtype))
    if not column.is_numeric:
        return list_type(value, column.shape[1:])
    if len(column.shape) > 1:
        return pa.fixed_shape_tensor(value, column.shape)
    return pa.list_(value, column.shape[0]) if column.shape else value


def _plain(column: Column, stored: pa.Array) -> pa.Array:
    kind = _type(column)
    if column.codec in codecs.OWN_SIZE:
        photos = map(codecs.value_decoder(column), _frames(stored))
        return pa.array([(photo.reshape(-1), photo.shape) for photo in photos], kind)
    if not column.codec and stored.type == kind:
        return stored
    if not column.is_numeric:
        if not column.codec:
            return stored.cast(kind)
        values = [bytes(value) for value in map(codecs.value_decoder(column), _frames(stored))]
        if not column.is_list:
            return pa.array(values, kind)
        if any(len(value) % column.item_bytes for value in values):
            raise ValueError("a row ends within an item")
        edges = edges_of([len(value) // column.item_bytes for value in values])
        return column.list_to_arrow(np.frombuffer(b"".join(values), column.dtype), edges).cast(kind)
    if column.codec:
        rows = np.empty((len(stored), *column.shape), column.dtype)
        decode_into = codecs.row_decoder(column)
        for at, frame in enumerate(_frames(stored)):
            decode_into(frame, rows[at, ...])
    else:
        rows = column.to_numpy(stored)
    flat = pa.array(rows.reshape(-1))
    if not column.shape:
        return flat
    lists = pa.Array.from_buffers(pa.list_(flat.type, math.prod(column.shape)), len(rows), [None], children=[flat])
    return pa.ExtensionArray.from_storage(kind, lists) if len(column.shape) > 1 else lists


def _frames(stored: pa.Array) -> Iterator[memoryview]:
    return (memoryview(frame.as_buffer()).cast("B") for frame in stored)
