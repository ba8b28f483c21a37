"""Makes rows of one length from documents, or from the fragments of other rows."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from prebatch.table import fragments
from prebatch.table.fragments import CARRIED, DOCUMENT_KEYS, DOCUMENT_OFFSETS, OFFSET, SEGMENT_IDS
from transforms import packing

_BATCH_TOKENS = 1 << 20


@dataclasses.dataclass(frozen=True)
class RowFormat:
    sequence_length: int
    method: str  # One of `packing.METHODS`.
    dtype: np.dtype  # Of a token.

    def packed(self, documents: pa.RecordBatch) -> Iterator[pa.Table]:
        """Rows without keys, some megabytes at a time. Where `documents` has no `OFFSET`, each is whole."""
        width = self.sequence_length
        lengths = fragments.lengths(documents, self.dtype)
        edges, order, rows = packing.METHODS[self.method](lengths, width)
        ends = np.cumsum(lengths)
        sizes = np.diff(edges)
        owners = np.searchsorted(ends, edges[:-1], "right")
        offsets = (edges[:-1] - (ends - lengths)[owners]).astype(np.int32)
        if OFFSET in documents.schema.names:
            offsets += documents[OFFSET].to_numpy()[owners]
        types = fragments.carried_types(documents, self.dtype)
        segments = {
            name: fragments.as_bytes(fragments.from_bytes(documents[name], kind), sizes) for name, kind in types.items()
        }
        step = max(_BATCH_TOKENS // width, 1)
        for first in range(0, len(rows) - 1, step):
            bounds = rows[first : first + step + 1]
            chosen = order[bounds[0] : bounds[-1]]
            starts = bounds - bounds[0]
            counts = np.diff(bounds)
            gaps = width - np.add.reduceat(sizes[chosen], starts[:-1])
            numbers = (np.arange(1, len(chosen) + 1) - np.repeat(starts[:-1], counts)).astype(np.min_scalar_type(width))
            ids = np.repeat(np.insert(numbers, starts[1:], 0), np.insert(sizes[chosen], starts[1:], gaps))
            columns = {SEGMENT_IDS: ids}
            is_token = ids > 0
            for name, kind in types.items():
                columns[CARRIED[name]] = flat = np.zeros(len(ids), kind)
                flat[is_token] = fragments.from_bytes(segments[name].take(chosen), kind)
            yield pa.table(
                {
                    DOCUMENT_KEYS: fragments.as_document_keys(documents["key"].take(owners[chosen]), counts),
                    DOCUMENT_OFFSETS: fragments.as_lists(offsets[chosen], counts),
                    **{
                        name: pa.FixedSizeListArray.from_arrays(pa.array(flat), width) for name, flat in columns.items()
                    },
                }
            )
