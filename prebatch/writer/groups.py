"""Writes a column group: columns for every stored row of a segment, in a file of their own."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from prebatch import storage
from prebatch.format import index
from prebatch.format.columns import Spec, arrow_schema, edges_of
from prebatch.format.manifest import StoredFile
from prebatch.format.splits import Group, Segment
from prebatch.format.versions import Draft
from prebatch.writer.shards import write_shard

BLOCK_BYTES = 64 << 10  # Narrow columns of many stored batches share a record batch, and so a request.


def write_group(draft: Draft, name: str, segment: Segment, spec: Spec, rows: Iterable[pa.RecordBatch]) -> Group:
    """`rows` has every stored row of the segment, hidden ones too, in stored order and cut in any way."""
    stored_rows = index.read_entries(draft.root, draft.manifest, segment)["rows"]
    path = f"{draft.folder}/{name}.arrow"
    written = write_file(storage.join(draft.root, path), spec, rows, edges_of(stored_rows))
    return draft.group(name, spec, {path: written})


def write_file(
    url: str, spec: Spec, rows: Iterable[pa.RecordBatch], edges: np.ndarray
) -> tuple[StoredFile, np.ndarray]:
    """One shard of a group. `edges` has the first row of each of its stored batches, from 0, and then their end."""
    return write_shard(url, spec, _in_blocks(rows, edges, spec))


def _in_blocks(rows: Iterable[pa.RecordBatch], edges: np.ndarray, spec: Spec) -> Iterator[pa.RecordBatch]:
    """Ends a record batch at the first edge of a stored batch at which it is full."""
    held: list[pa.RecordBatch] = []
    schema = arrow_schema(spec)
    place = 0
    size = 0
    for given in rows:
        batch = pa.record_batch([given[name] for name in schema.names], schema)
        if place + len(batch) > edges[-1]:
            raise ValueError(f"A group was given more than its segment's {edges[-1]} rows.")
        while len(batch):
            edge = int(edges[np.searchsorted(edges, place, side="right")])
            part, batch = batch[: edge - place], batch[edge - place :]
            held.append(part)
            place += len(part)
            size += _bytes(part)
            if place == edge and (size >= BLOCK_BYTES or place == edges[-1]):
                yield pa.concat_batches(held)  # A copy, without the neighbours that a slice would write as padding.
                held = []
                size = 0
    if place != edges[-1]:
        raise ValueError(f"A group was given {place} of its segment's {edges[-1]} rows.")


def _bytes(batch: pa.RecordBatch) -> int:
    """Adds up to the same however rows are cut, which `nbytes` does not where a column has a validity bitmap."""

    def of(values: pa.Array) -> int:
        if isinstance(values, pa.ExtensionArray):
            return of(values.storage)
        if pa.types.is_list(values.type) or pa.types.is_fixed_size_list(values.type):
            return 4 * len(values) + of(values.flatten())
        if pa.types.is_string(values.type) or pa.types.is_binary(values.type):
            ends = np.frombuffer(values.buffers()[1], np.int32)
            return 4 * len(values) + int(ends[values.offset + len(values)] - ends[values.offset])
        return len(values) * values.type.byte_width

    return sum(map(of, batch.columns))
