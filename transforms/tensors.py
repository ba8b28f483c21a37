"""Stored columns as the tensors that a tf.Transform graph takes, and its outputs as stored columns."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from prebatch.errors import UsageError
from prebatch.format import codecs
from prebatch.format.columns import ANY_LENGTH, BYTES, STRING, Column, numbers_in


def widened(dtype: Any) -> Any:
    """One of the three types of a tf.Example, which are all that tf.Transform gives out."""
    if dtype == tf.string:
        return tf.string
    return tf.float32 if dtype.is_floating else tf.int64


def parts_of(tensor: Any) -> list[Any]:
    """The dense tensors that make up a ragged or sparse one."""
    return tf.nest.flatten(tensor, expand_composites=True)


def can_feed(column: Column) -> bool:
    return column.codec not in codecs.OWN_SIZE


def spec_of(column: Column, sparse: bool) -> Any:
    dtype = tf.string if column.dtype in (STRING, BYTES) else tf.as_dtype(column.dtype)
    if ANY_LENGTH in column.shape:
        shape = (None, None)
        dtype = widened(dtype)
        return tf.SparseTensorSpec(shape, dtype) if sparse else tf.RaggedTensorSpec(shape, dtype, ragged_rank=1)
    is_pixels = dtype == tf.uint8 and len(column.shape) > 1
    return tf.TensorSpec((None, *column.shape), dtype if is_pixels else widened(dtype))


def decoded(column: Column, values: pa.Array) -> Any:
    """A column's rows without their codec: one array or, where they differ in size, a sequence."""
    if not column.codec:
        return column.to_numpy(values)
    if not column.is_numeric:
        rows = map(codecs.value_decoder(column), values.to_pylist())
        if column.codec in codecs.OWN_SIZE:
            return rows  # Lazily, since photos can be huge.
        return [np.frombuffer(row, column.dtype) if column.shape else bytes(row) for row in rows]
    result = np.empty((len(values), *column.shape), column.dtype)
    decode = codecs.row_decoder(column)
    for number, frame in enumerate(values.to_pylist()):
        decode(frame, result[number, ...])
    return result


def to_tensor(column: Column, values: pa.Array, sparse: bool) -> Any:
    spec = spec_of(column, sparse)
    if ANY_LENGTH not in column.shape or column.codec:
        return of_rows(spec, decoded(column, values))
    lengths = values.value_lengths().to_numpy().astype(np.int64) * math.prod(column.shape[1:])
    return _lists(spec, numbers_in(values).to_numpy(), lengths)


def can_take(spec: Any, rows: np.ndarray) -> bool:
    """Whether a column of a batch can be fed as `spec`, with no value changed but by rounding."""
    first = np.asarray(rows[0])
    if spec.dtype == tf.string:
        kinds = "SUO"
    elif spec.dtype.is_floating:
        kinds = "biuf"
    else:
        kinds = "biu"
    if first.dtype.kind not in kinds:
        return False
    if not isinstance(spec, tf.TensorSpec):
        return first.ndim > 0
    is_narrowed = spec.dtype == tf.uint8 and first.dtype != np.uint8
    are_lists = rows.dtype == object and first.ndim > 0
    return not (is_narrowed or are_lists) and spec.shape.is_compatible_with(rows.shape)


def of_rows(spec: Any, rows: Any) -> Any:
    """Decoded rows as `spec` has them."""
    if isinstance(spec, tf.TensorSpec):
        return tf.constant(np.asarray(rows, spec.dtype.as_numpy_dtype), spec.dtype)
    return _lists(spec, np.concatenate([row.ravel() for row in rows]), np.array([row.size for row in rows], np.int64))


def _lists(spec: Any, flat: np.ndarray, lengths: np.ndarray) -> Any:
    """Items of several numbers are laid end to end, as in a tf.Example."""
    lists = tf.RaggedTensor.from_row_lengths(flat.astype(spec.dtype.as_numpy_dtype), lengths, validate=False)
    return lists.to_sparse() if isinstance(spec, tf.SparseTensorSpec) else lists


def column_of(name: str, output: Any, dtype: str) -> Column:
    """How an output is stored. `dtype` is the type that it had before it was `widened`."""
    rank = output.shape.rank
    is_dense = isinstance(output, tf.Tensor)
    if not rank:
        raise UsageError(
            f"The output {name!r} needs one value a row, and a known rank. Broadcast an analyser's result over the "
            "batch, or use tf.ensure_shape."
        )
    if dtype == STRING and rank > 1:
        raise UsageError(f"The output {name!r} holds several strings a row. Join them, or apply a vocabulary.")
    if not is_dense and rank != 2:
        raise UsageError(f"The output {name!r} is ragged or sparse with rank {rank}. Give one list a row, or a tensor.")
    return Column(dtype, tuple(output.shape.as_list()[1:]) if is_dense else (ANY_LENGTH,))


def to_arrow(name: str, column: Column, output: Any, rows: int) -> pa.Array:
    count = int(output.dense_shape[0]) if isinstance(output, tf.SparseTensor) else output.shape[0]
    if count != rows:
        raise UsageError(f"The output {name!r} has {count} rows for a batch of {rows}. It must have one for each.")
    if column.dtype == STRING:
        try:
            return pa.array(output.numpy(), pa.binary()).cast(pa.string())
        except pa.ArrowInvalid:
            raise UsageError(f"The output {name!r} is not UTF-8 text. Use tf.io.decode_raw or base64.") from None
    if isinstance(output, tf.Tensor):
        return column.to_arrow(output.numpy())
    offsets = output.row_splits.numpy() if isinstance(output, tf.RaggedTensor) else None
    if offsets is None:
        output = tf.sparse.reorder(output)
        row, place = output.indices.numpy().T
        offsets = np.searchsorted(row, np.arange(rows + 1))
        if (place != np.arange(len(row)) - offsets[row]).any():
            raise UsageError(f"The sparse output {name!r} has gaps, which a list would lose. Use tf.sparse.to_dense.")
    flat = Column("uint8" if column.dtype == "bool" else column.dtype).to_arrow(output.values.numpy())
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), flat, column.arrow_type())
