"""Turns weights into *turns*: the whole number of times that each row comes in an epoch.

docs/format.md specifies it. Sums are of integers, so that every host comes to the same counts.
"""

import dataclasses

import numpy as np
import xxhash

from prebatch.native.gather import locate

MAX_TURNS = (1 << 31) - 1  # Of one row in one epoch.

_BITS = 32  # A weight is a whole number, and a fraction of this many bits.
_ONE = 1 << _BITS
_VISIT_STORED_BATCHES = 4  # A visit has at most as many turns as this many stored batches have rows.


@dataclasses.dataclass(frozen=True)
class RowWeights:
    """The rows' fractions lie end to end on a line. An epoch puts a mark on it at each whole unit from some offset,
    and a row with a mark gets one turn more than its whole number."""

    wholes: np.ndarray
    fractions: np.ndarray  # uint32
    ends: np.ndarray  # uint32: where within a unit each row's fraction ends.
    total: int  # The turns of every epoch.

    @classmethod
    def of(cls, weights: np.ndarray, groups: np.ndarray) -> "RowWeights":
        """Rows with equal `groups` are neighbours on the line, so their turns together are within one of their sum."""
        units = np.rint(weights.astype(np.float64) * _ONE).astype(np.int64)
        units += _to_whole_sum(units & (_ONE - 1))
        wholes = units >> _BITS
        fractions = units.astype(np.uint32)
        del units
        line = np.argsort(groups, kind="stable")
        ends = np.empty_like(fractions)
        ends[line] = np.cumsum(fractions[line], dtype=np.uint32)
        total = int(wholes.sum()) + int(fractions.sum(dtype=np.uint64)) // _ONE
        return cls(wholes.astype(np.min_scalar_type(wholes.max(initial=0) + 1)), fractions, ends, total)

    def checksum(self) -> str:
        digest = xxhash.xxh3_128()
        for values in (self.wholes, self.fractions, self.ends):
            digest.update(values.data)
        return digest.hexdigest()

    def weighted_sum(self, counts: np.ndarray) -> int:
        """Of a uint32 for each row, as an epoch would have it on average."""
        counts = counts.astype(np.uint64)
        whole = int((counts * self.wholes).sum())
        parts = counts * self.fractions
        return (
            whole + int((parts >> np.uint64(_BITS)).sum()) + int(parts.astype(np.uint32).sum(dtype=np.uint64)) // _ONE
        )

    def turns(self, key: int, epoch: int) -> np.ndarray:
        """For each row. Offsets halve the gaps between earlier ones, so a weight of 1/4 is one turn in four epochs."""
        mirrored = int(f"{epoch % _ONE:0{_BITS}b}"[::-1], 2)
        offset = np.uint32((key + mirrored) % _ONE)
        return self.wholes + (self.ends + offset < self.fractions)


class Visits:
    """One epoch's turns, in groups that take the place of stored batches in the order, and numbered through them.

    A stored batch is one visit. One with very many turns is several, or its rows would fill whole steps.
    """

    def __init__(self, turns: np.ndarray, batch_rows: np.ndarray, stored_batch: int) -> None:
        self._turns = turns
        self._rows = batch_rows[batch_rows > 0]
        self._first_row = np.cumsum(self._rows) - self._rows
        self._totals = np.add.reduceat(turns, self._first_row, dtype=np.int64)
        counts = -(-self._totals // (_VISIT_STORED_BATCHES * stored_batch))
        # Visit j of a stored batch with n of them has its turns j, j + n, j + 2n...
        self._batch = np.repeat(np.arange(len(counts)), counts)
        self._stride = counts[self._batch]
        self._first_turn = _places_within(counts)
        self.sizes = -((self._first_turn - self._totals[self._batch]) // self._stride)
        self._first_number = np.cumsum(self.sizes) - self.sizes

    def rows(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row of each of these turns, and which of that row's turns it is."""
        visits, source, within = locate(self._first_number, numbers)
        batches = self._batch[visits]
        # Lay out the turns of just these stored batches, row after row.
        sizes, totals = self._rows[batches], self._totals[batches]
        rows = np.repeat(self._first_row[batches] - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())
        turns = self._turns.take(rows).astype(np.int64)
        starts = np.cumsum(totals) - totals + self._first_turn[visits]
        places = starts.take(source) + within * self._stride[visits].take(source)
        owners, source, turn = locate(np.cumsum(turns) - turns, places)
        return rows.take(owners).take(source), turn


def _to_whole_sum(fractions: np.ndarray) -> np.ndarray | int:
    """What to add to each so that they add up to whole turns. None passes a whole number, and 0 stays."""
    shortfall = (_ONE // 2 - int(fractions.sum(dtype=np.uint64))) % _ONE - _ONE // 2
    if not shortfall:
        return 0
    room = np.cumsum(np.minimum(fractions, _ONE - fractions))
    return np.diff(np.rint(room / room[-1] * shortfall).astype(np.int64), prepend=0)


def _places_within(counts: np.ndarray) -> np.ndarray:
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
