"""A split's binary index: where each stored batch lies, and where its columns lie inside it."""

import numpy as np
import pyarrow as pa

from prebatch import storage
from prebatch.errors import CorruptDataError
from prebatch.format import manifest as manifests
from prebatch.format.columns import Spec
from prebatch.format.manifest import Manifest

# The gather reads at least this many bytes for a value, so a stored batch is held with this many bytes of what
# follows it. The Arrow footer guarantees that they exist.
SLACK = 16
MAX_STORED_BATCH_BYTES = (1 << 31) - 1 - SLACK


def buffer_slots(spec: Spec) -> dict[str, int]:
    """Each column's first slot in an entry's `buffers`: its values, or its offsets and then its values."""
    slots, taken = {}, 0
    for name, column in spec.items():
        slots[name] = taken
        taken += 1 if column.is_fixed_width else 2
    return slots


def entry_type(spec: Spec) -> np.dtype:
    buffers = sum(1 if column.is_fixed_width else 2 for column in spec.values())
    head = [("offset", "<u8"), ("checksum", "<u8"), ("shard", "<u4"), ("length", "<u4"), ("rows", "<u4")]
    return np.dtype([*head, ("buffers", "<u4", (buffers,))])


def distinct(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct int64 values in order of first use, and each number's place among them. Hashing beats sorting."""
    encoded = pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)]).dictionary_encode()
    values, places = encoded.dictionary, encoded.indices
    return np.frombuffer(values.buffers()[1], np.int64, len(values)), np.frombuffer(
        places.buffers()[1], np.int32, len(places)
    )


class Index:
    """Holds each field of the entries as an array over the split's stored batches."""

    def __init__(self, root: str, manifest: Manifest, split_name: str) -> None:
        split = manifest.splits[split_name]
        data = manifests.read_file(root, manifest, split.index)
        kind = entry_type(split.columns)
        entries = np.frombuffer(data, kind, len(data) // kind.itemsize)

        self.spec = split.columns
        self.slots = buffer_slots(self.spec)
        self.urls = [storage.join(root, path) for path in split.shards]
        self.file_sizes = np.array([manifest.files[path].size for path in split.shards], np.int64)
        self.checksum = entries["checksum"]
        self.shard = entries["shard"].astype(np.int64)
        self.offset = entries["offset"].astype(np.int64)
        self.length = entries["length"].astype(np.int64)
        self.rows = entries["rows"].astype(np.int64)
        self.buffers = entries["buffers"]
        self.first_row = np.cumsum(self.rows) - self.rows
        self._is_even = len(self) and (self.rows[:-1] == self.rows[0]).all() and 0 < self.rows[-1] <= self.rows[0]
        if self.rows.sum() != split.examples or not self._is_in_bounds():
            raise CorruptDataError(f"{storage.join(root, split.index)} does not agree with the manifest.")

    def __len__(self) -> int:
        return len(self.rows)

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """The stored batch that holds each row; -1 for padding."""
        if self._is_even:
            return rows // self.rows[0]
        return np.searchsorted(self.first_row, rows, side="right") - 1

    def _is_in_bounds(self) -> bool:
        """The gather copies from these positions unchecked."""
        if (self.shard >= len(self.urls)).any() or (self.length > MAX_STORED_BATCH_BYTES).any():
            return False
        if ((self.offset < 0) | (self.offset > self.file_sizes[self.shard] - self.length - SLACK)).any():
            return False
        for name, column in self.spec.items():
            width, extra = (column.row_bytes, 0) if column.is_fixed_width else (4, 4)
            if not 0 <= width <= MAX_STORED_BATCH_BYTES:
                return False
            if (self.rows * width > self.length - self.buffers[:, self.slots[name]] - extra).any():
                return False
        return True
