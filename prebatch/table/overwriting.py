"""The rows of a new column group: fresh values for some rows of a segment, and the present ones for the others."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from prebatch.format.columns import BYTES, STRING, Column, Spec, arrow_schema
from prebatch.reader.splits import SplitReader

Fresh = tuple[np.ndarray, pa.RecordBatch]  # Places in the segment, in order, and their values.

_STEP_BYTES = 32 << 20
_MOST_STEP_ROWS = 1 << 17


def can_keep(present: Column | None, wanted: Column) -> bool:
    """Whether present values are still exact in the wanted type."""
    if present is None:
        return False
    if present == wanted:
        return True
    are_alike = present.is_numeric and wanted.is_numeric and present.shape == wanted.shape and not present.codec
    return are_alike and bool(np.can_cast(present.dtype, wanted.dtype))


def merged(
    reader: SplitReader, spec: Spec, kept: list[str], rows: range, fresh: Iterable[Fresh]
) -> Iterator[pa.RecordBatch]:
    """All of `rows`. Those without fresh values have the present ones in the columns `kept`, and else blanks."""
    schema = arrow_schema(spec)
    row_bytes = sum(column.row_bytes for column in spec.values() if column.is_fixed_width)
    step = min(max(_STEP_BYTES // max(row_bytes, 1), 1), _MOST_STEP_ROWS)

    def present(places: np.ndarray) -> pa.RecordBatch:
        stored = reader.take_arrow(places, kept) if kept else None
        arrays = [
            widened(stored[name], reader.spec[name], column) if stored and name in kept else _blank(column, len(places))
            for name, column in spec.items()
        ]
        return pa.record_batch(arrays, schema)

    def between(start: int, stop: int, places: np.ndarray, values: pa.RecordBatch | None) -> Iterator[pa.RecordBatch]:
        for first in range(start, stop, step):
            here = np.arange(first, min(first + step, stop))
            low, high = np.searchsorted(places, [first, first + step])
            if values is None or low == high:
                yield present(here)
            elif high - low == len(here):
                yield values[low:high]
            else:
                others = np.delete(here, places[low:high] - first)
                order = np.argsort(np.concatenate([places[low:high], others]))
                yield pa.concat_batches([values[low:high], present(others)]).take(order)

    done = rows.start
    for places, values in fresh:
        if len(places):
            stop = int(places[-1]) + 1
            yield from between(done, stop, places, pa.record_batch(values.select(list(spec)).columns, schema))
            done = stop
    yield from between(done, rows.stop, np.zeros(0, np.int64), None)


def widened(values: pa.Array, present: Column, wanted: Column) -> pa.Array:
    if present == wanted:
        return values
    if wanted.is_fixed_width:
        return wanted.to_arrow(present.to_numpy(values).astype(wanted.dtype))
    return values.cast(wanted.arrow_type())


def _blank(column: Column, count: int) -> pa.Array:
    """Fills the places of rows that have no value, none of which is ever shown."""
    if column.is_fixed_width:
        return column.to_arrow(np.zeros((count, *column.shape), column.dtype))
    empty = {BYTES: b"", STRING: ""}.get(column.dtype, [])
    return pa.array([empty] * count, column.arrow_type())
