"""Reads a bounded part of a split: a few whole rows, and narrow columns of many stored batches."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prebatch import storage
from prebatch.format.columns import STRING, Column
from prebatch.format.manifest import Manifest
from prebatch.reader.splits import SplitReader

ROW_BYTES = 256 << 20  # Of stored batches, read whole for one set of example rows.
SCAN_ROWS = 2_000_000
SCAN_BYTES = 64 << 20
SCAN_BATCHES_LOCAL = 50_000  # All of ImageNet.
SCAN_BATCHES_REMOTE = 2_000  # Each is a request.
_KEY_BATCHES = 400
_KEYS = 1_600
_KEY_BYTES = 1_024


class ScannedRows(NamedTuple):
    positions: np.ndarray  # In the stored split, rising.
    columns: dict[str, np.ndarray]


class SplitSurvey:
    def __init__(self, root: str, manifest: Manifest, split: str) -> None:
        self._reader = SplitReader(root, manifest, split)
        self._index = self._reader.index
        self._is_local = storage.is_local(root)

    def spread(self, count: int) -> list[int]:
        """Positions of `count` rows, from a few stored batches that span the split."""
        index = self._index
        batches = self._spaced(max(4, -(-count * len(index) // int(index.rows.sum()))))
        each = -(-count // len(batches))
        return [int(index.first_row[at]) + row for at in batches for row in range(min(each, index.rows[at]))][:count]

    def rows(self, positions: Sequence[int]) -> Iterator[dict[str, Any]]:
        """Whole rows from checked stored batches, one at a time. It leaves out those that `ROW_BYTES` cannot cover."""
        index = self._index
        left = ROW_BYTES
        held: set[int] = set()
        for position, number in zip(positions, index.locate(np.array(positions, np.int64)).tolist(), strict=True):
            new = {int(block_map[number]) for block_map in index.block_maps(index.spec)} - held
            if (size := int(index.length[list(new)].sum())) <= left:
                left, held = left - size, held | new
                yield {name: values[0] for name, values in self._reader.take([position], index.spec).items()}

    def scan(self, names: Sequence[str]) -> ScannedRows:
        """Fixed-width columns, of every stored batch if the limits allow, or else of evenly spaced ones."""
        index = self._index
        row_bytes = sum(index.spec[name].row_bytes for name in names)
        most_rows = min(SCAN_ROWS, SCAN_BYTES // max(row_bytes, 1))
        most = SCAN_BATCHES_LOCAL if self._is_local else SCAN_BATCHES_REMOTE
        batches = self._spaced(min(most, most_rows // int(index.rows.max())) if names else 0)
        if not batches:
            return ScannedRows(np.arange(0), {})
        parts = [batch for _, batch in self._reader.scan_numpy(names, batches, checked=False)]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in names}
        positions = np.concatenate([index.first_row[at] + np.arange(index.rows[at]) for at in batches])
        return ScannedRows(positions, columns)

    def keys(self) -> dict[int, str]:
        """Some keys, by position, from all along the split."""
        if self._index.spec.get("key") != Column(STRING):
            return {}
        batches = self._spaced(_KEY_BATCHES)
        return {
            first + row: batch["key"][row][:_KEY_BYTES]
            for first, batch in self._reader.scan_numpy(["key"], batches, checked=False)
            for row in range(0, len(batch["key"]), -(-len(batch["key"]) // (_KEYS // len(batches))))
        }

    def _spaced(self, count: int) -> list[int]:
        filled = np.flatnonzero(self._index.rows)
        return filled[np.linspace(0, len(filled) - 1, min(count, len(filled))).round().astype(int)].tolist()
