"""Which stored rows are visible: one bit for each, from the lowest bit of the first byte."""

from collections.abc import Sequence

import numpy as np
import xxhash

from prebatch import native

_ROWS_AT_ONCE = 1 << 20  # Bounds the memory for bits that are unpacked.


def to_bytes(visible: np.ndarray) -> bytes:
    return np.packbits(np.asarray(visible, bool), bitorder="little").tobytes()


def from_bytes(data: bytes, stored: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(data, np.uint8), count=stored, bitorder="little").view(bool)


class Selection:
    """The bits of consecutive stored batches. It stays packed, at an eighth of a byte for a row."""

    def __init__(self, bits: np.ndarray, first_bit: np.ndarray, stored_rows: np.ndarray) -> None:
        self._bits = bits
        self._first_bit = first_bit
        self._stored_rows = stored_rows

    @classmethod
    def of(cls, data: bytes | None, stored_rows: np.ndarray) -> "Selection":
        """A segment's file or, with None, all its rows. Raises ValueError for a file of another size."""
        size = -(-int(stored_rows.sum()) // 8)
        bits = np.full(size, 255, np.uint8) if data is None else np.frombuffer(data, np.uint8)
        if len(bits) != size:
            raise ValueError(f"it has {len(bits):,} bytes, not {size:,}")
        return cls(bits, np.cumsum(stored_rows) - stored_rows, stored_rows)

    @classmethod
    def joined(cls, parts: Sequence["Selection"]) -> "Selection":
        starts = np.cumsum([0, *(8 * len(part._bits) for part in parts[:-1])])
        return cls(
            np.concatenate([part._bits for part in parts]),
            np.concatenate([part._first_bit + start for part, start in zip(parts, starts, strict=True)]),
            np.concatenate([part._stored_rows for part in parts]),
        )

    def narrowed(self, chosen: np.ndarray) -> "Selection":
        """Shows only some of the rows that this shows. `chosen` has a bool for each of them."""
        first_stored = np.cumsum(self._stored_rows) - self._stored_rows
        shown = np.zeros(int(self._stored_rows.sum()), bool)
        done = 0
        counts = self.counts()
        parts = len(shown) // _ROWS_AT_ONCE + 1
        for stored_batches in np.array_split(np.arange(len(counts)), parts):
            rows = np.repeat(first_stored[stored_batches], counts[stored_batches]) + self.visible(stored_batches)
            shown[rows] = chosen[done : done + len(rows)]
            done += len(rows)
        return Selection.of(to_bytes(shown), self._stored_rows)

    def checksum(self) -> str:
        return xxhash.xxh3_128_hexdigest(self._bits.data)

    def counts(self) -> np.ndarray:
        """The visible rows of each stored batch."""
        edges = np.stack([self._first_bit, self._first_bit + self._stored_rows], axis=1).ravel()
        before = np.zeros(len(edges), np.int64)
        total = 0
        for start in range(0, 8 * len(self._bits), _ROWS_AT_ONCE):
            bits = np.unpackbits(self._bits[start // 8 : (start + _ROWS_AT_ONCE) // 8], bitorder="little")
            sums = np.cumsum(bits, dtype=np.int32)
            first, last = np.searchsorted(edges, [start, start + len(bits)], side="right")
            before[first:last] = sums[edges[first:last] - start - 1].astype(np.int64) + total
            total += int(sums[-1])
        return before[1::2] - before[::2]

    def visible(self, stored_batches: np.ndarray) -> np.ndarray:
        """The visible rows of these stored batches, end to end, each as its place in its stored batch."""
        sizes = self._stored_rows[stored_batches]
        if kernels := native.kernels():
            out = np.empty(sizes.sum(), np.int32)
            return out[: kernels.set_bits(self._bits, self._first_bit[stored_batches], sizes, out)]
        places = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        bits = places + np.repeat(self._first_bit[stored_batches], sizes)
        return places[(self._bits[bits >> 3] >> (bits & 7) & 1).astype(bool)].astype(np.int32)
