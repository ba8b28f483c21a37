"""Arranges documents in rows of one length. A segment is a document, or the part of one that a row holds."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prebatch import native


class Arrangement(NamedTuple):
    edges: np.ndarray  # Where segments start and end among the tokens of all documents, end to end.
    order: np.ndarray  # The segments, row after row.
    rows: np.ndarray  # Where rows start and end in `order`.


def concatenated(lengths: np.ndarray, width: int) -> Arrangement:
    """Cuts wherever a row ends."""
    ends = np.cumsum(lengths)
    starts = np.arange(0, ends[-1], width)
    edges = np.union1d(starts, ends)
    return Arrangement(edges, np.arange(len(edges) - 1), np.append(np.searchsorted(edges, starts), len(edges) - 1))


def one_a_row(lengths: np.ndarray, width: int) -> Arrangement:
    edges = _cut_if_longer(lengths, width)
    return Arrangement(edges, np.arange(len(edges) - 1), np.arange(len(edges)))


def best_fit(lengths: np.ndarray, width: int) -> Arrangement:
    """A row takes the longest segment that is left, then others as they come, and last those that fit its gap best.

    Placing all by falling length would give rows whose documents are alike in length, and leave wider gaps.
    """
    edges = _cut_if_longer(lengths, width)
    sizes = np.diff(edges).astype(np.int64)
    spare = int(np.median(sizes))
    if kernels := native.kernels():
        order, rows = np.empty(len(sizes), np.int64), np.empty(len(sizes) + 1, np.int64)
        return Arrangement(edges, order, rows[: kernels.fit_rows(sizes, width, spare, order, rows) + 1])
    return Arrangement(edges, *_fitted(sizes.tolist(), width, spare))


def _fitted(sizes: list[int], width: int, spare: int) -> tuple[np.ndarray, np.ndarray]:
    """The order and the rows. Segments are added as they come only while that leaves `spare` tokens free."""
    pool, rows, following = _WaitingSegments(sizes, width), [0], 0
    order, waiting = pool.taken, pool.waiting
    while len(order) < len(sizes):
        gap = width - pool.take(pool.longest(width))
        for number in range(following, len(sizes)):
            following, alike = number, waiting[size := sizes[number]]
            if alike and alike[-1] == number:
                if gap - size < spare:
                    break
                gap -= size
                pool.take(size)
        while size := pool.longest(gap):
            gap -= pool.take(size if size == gap else pool.of_a_pair(gap) or size)
        rows.append(len(order))
    return np.array(order), np.array(rows)


METHODS: dict[str, Callable[[np.ndarray, int], Arrangement]] = {
    "best_fit": best_fit,
    "concatenate": concatenated,
    "none": one_a_row,
}


class _WaitingSegments:
    """The segments that have no row yet. Sets of sizes are the bits of integers, so no search loops over sizes."""

    def __init__(self, sizes: list[int], width: int) -> None:
        self.taken: list[int] = []
        self.waiting = collections.defaultdict[int, list[int]](list)  # By size, the earliest last.
        for number in reversed(range(len(sizes))):
            self.waiting[sizes[number]].append(number)
        self._width = width
        self._sizes = sum(1 << size for size in self.waiting)
        self._mirrored = sum(1 << width - size for size in self.waiting)

    def take(self, size: int) -> int:
        self.taken.append(self.waiting[size].pop())
        if not self.waiting[size]:
            self._sizes ^= 1 << size
            self._mirrored ^= 1 << self._width - size
        return size

    def longest(self, gap: int) -> int:
        """The greatest size that fits, or 0."""
        return max((self._sizes & (2 << gap) - 1).bit_length() - 1, 0)

    def of_a_pair(self, gap: int) -> int:
        """The greater of two sizes that fill the gap together, or 0."""
        size = max((self._sizes & self._mirrored >> self._width - gap).bit_length() - 1, 0)
        return size if 2 * size != gap or len(self.waiting[size]) > 1 else 0


def _cut_if_longer(lengths: np.ndarray, width: int) -> np.ndarray:
    counts, ends = -(-lengths // width), np.cumsum(lengths)
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.append(np.repeat(ends - lengths, counts) + within * width, ends[-1])
