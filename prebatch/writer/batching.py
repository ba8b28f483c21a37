"""Joins small record batches, so that the work on each is worth its overhead."""

import math
from collections.abc import Iterable, Iterator

import pyarrow as pa

_BYTES_A_BATCH = 1024  # What Arrow holds for one, however few rows it has.


def joined(batches: Iterable[pa.RecordBatch], size: int, rows: float = math.inf) -> Iterator[pa.RecordBatch]:
    """Each result ends once it has `size` bytes, or `rows` rows."""
    held = []
    held_bytes = 0
    held_rows = 0
    for batch in batches:
        held.append(batch)
        held_bytes = held_bytes + batch.nbytes + _BYTES_A_BATCH
        held_rows = held_rows + len(batch)
        if held_bytes >= size or held_rows >= rows:
            yield pa.concat_batches(held)
            held = []
            held_bytes = 0
            held_rows = 0
    if held:
        yield pa.concat_batches(held)
