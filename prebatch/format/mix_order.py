"""Which row of which dataset goes where in a weighted mix: index arithmetic, with no I/O.

The global batches, end to end, are numbered slots. `Share` says which slots are a dataset's, and `_dealt` fills
them with its epochs. docs/training/mixing.md specifies both: a resumed run relies on them never changing.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from prebatch import native
from prebatch.format.order import RUN, Lanes, derive, draw

_DENOMINATOR = 1 << 40
_LEAST_WINDOW_ROWS = 1 << 14  # Fewer at a time would be mostly Python's work.
_BATCHES, _ROWS = 0, 1  # Separate streams of draws within an epoch.


@dataclasses.dataclass(frozen=True)
class Share:
    """A dataset's slots, as the forks that lead to it in a binary tree.

    Of its first n slots, a fork gives `(n * a + c) // b` to a branch. Those of its two branches add up to n.
    """

    weight: Fraction  # Of the whole mix.
    forks: tuple[tuple[int, int, int], ...]  # (a, b, c), from the root down.

    def count(self, slots: int) -> int:
        """How many of the first `slots` slots are this dataset's."""
        for a, b, c in self.forks:
            slots = (slots * a + c) // b
        return slots

    def slots(self, numbers: np.ndarray) -> np.ndarray:
        """Where this dataset's rows of these numbers go."""
        for a, b, c in reversed(self.forks):
            # ((numbers + 1) * b - c - 1) // a. The product may wrap around, but its distance from an estimate is small.
            estimate = (numbers * (b / a)).astype(np.int64)
            numbers = estimate + (numbers * b - estimate * a + (b - c - 1)) // a
        return numbers


def shares_of(weights: Sequence[Fraction]) -> dict[int, Share]:
    """By place in `weights`, for those above zero. Huffman's tree keeps every count within two rows of its weight."""
    total = sum(weights)
    trees = [(weight, [place]) for place, weight in enumerate(weights) if weight]
    forks: dict[int, tuple[tuple[int, int, int], ...]] = {places[0]: () for _, places in trees}
    heapq.heapify(trees)
    while len(trees) > 1:
        (light, left), (heavy, right) = heapq.heappop(trees), heapq.heappop(trees)
        part = max((light / (light + heavy)).limit_denominator(_DENOMINATOR), Fraction(1, _DENOMINATOR))
        a, b = part.as_integer_ratio()
        for places, fork in ((left, (a, b, b // 2)), (right, (b - a, b, b - 1 - b // 2))):
            for place in places:
                forks[place] = (fork, *forks[place])
        heapq.heappush(trees, (light + heavy, left + right))
    return {place: Share(weights[place] / total, path) for place, path in forks.items()}


class Ingredient(NamedTuple):
    """One dataset of a mix."""

    place: int
    share: Share
    batch_rows: np.ndarray  # Each stored batch's row count.
    stored_batch: int
    first_row: int  # What its rows are numbered from.


def mixed_windows(
    ingredients: Sequence[Ingredient], lanes: Lanes, seed: int, start_step: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """From `start_step` on, for ever, in whole steps: this host's rows, their epochs and their datasets' places."""
    window = lanes.window_steps * lanes.host_rows
    size = window * -(-2 * _LEAST_WINDOW_ROWS // window)
    streams = [
        _dealt(one, dataclasses.replace(lanes, stored_batch=one.stored_batch), seed, start_step) for one in ingredients
    ]
    held = [_Dealt(np.empty(0, np.int64), np.empty(0, np.int64), 0, 0)] * len(streams)
    for start in itertools.count(start_step * lanes.host_rows, size):
        rows, tags = np.empty(size, np.int64), np.empty(size, np.int64)
        slots_done = (start + size) // lanes.host_rows * lanes.batch_size
        for at, (one, stream) in enumerate(zip(ingredients, streams, strict=True)):
            dealt, due = held[at], one.share.count(slots_done)
            if due == one.share.count(start_step * lanes.batch_size):
                continue
            while True:
                first, last = dealt.slots.searchsorted((start, start + size)).tolist()
                slots = dealt.slots[first:last] - start
                rows[slots], tags[slots] = dealt.rows[first:last], (dealt.epoch & 0x7FFFFFFF) << 32 | one.place
                if dealt.reach >= due:
                    break
                dealt = held[at] = next(stream)
        epochs, places = (tags >> 32).astype(np.int32), tags.astype(np.int32)
        yield from zip(*(values.reshape(-1, window) for values in (rows, epochs, places)), strict=True)


class _Dealt(NamedTuple):
    slots: np.ndarray  # Rising, and numbered along this host's slices alone.
    rows: np.ndarray
    epoch: int
    reach: int  # How many of the dataset's rows, on all hosts, have been dealt with these.


def _dealt(one: Ingredient, lanes: Lanes, seed: int, start_step: int) -> Iterator[_Dealt]:
    """Deals each window of a dataset's epochs to its slots. As in a plain loop, a lane gets a stretch of its own."""
    total = int(one.batch_rows.sum())
    first_row = np.cumsum(one.batch_rows) - one.batch_rows + one.first_row
    span = max(lanes.window_steps * lanes.batch_size, _LEAST_WINDOW_ROWS)
    windows = max(total // span, 1)
    # The datasets share one plain loop's worth of stored batches to mix rows from, which bounds memory in all.
    run = max(round(RUN * one.share.weight), 1)
    first_epoch, skip = divmod(one.share.count(start_step * lanes.batch_size), total)
    edges, (left, right) = lanes.host_lane_edges(), lanes.host_slice
    # 0 is left of this host's lanes, and `len(edges)` right of them.
    lane_of_column = np.searchsorted(edges, np.arange(lanes.batch_size), side="right").astype(np.int64)
    forks, kernels = np.array(one.share.forks, np.int64), native.kernels()

    for epoch in itertools.count(first_epoch):
        batches = np.argsort(draw(derive(seed, one.place, epoch, _BATCHES), np.arange(len(one.batch_rows))))
        batches = batches[one.batch_rows[batches] > 0]
        ends = np.cumsum(one.batch_rows[batches])
        shifts = first_row[batches] + one.batch_rows[batches] - ends
        key = derive(seed, one.place, epoch, _ROWS)
        for window in range(min(skip // span, windows - 1), windows):
            start, stop = window * span, (window + 1) * span if window < windows - 1 else total
            number, size = epoch * total + start, stop - start
            if kernels:
                slots, rows = np.empty((2, size), np.int64)
                where = number, start, run, len(edges) - 1, left, right
                count = kernels.mix_deal(forks, ends, shifts, lane_of_column, key, *where, slots, rows)
                slots, rows = slots[:count], rows[:count]
            else:
                slots = one.share.slots(np.arange(number, number + size))
                slots, rows = _deal(slots, lanes, lane_of_column, ends, shifts, key, start, run)
            yield _Dealt(slots, rows, epoch, number + size)
        skip = 0


def _deal(
    slots: np.ndarray,
    lanes: Lanes,
    lane_of_column: np.ndarray,
    ends: np.ndarray,
    shifts: np.ndarray,
    key: int,
    start: int,
    run: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Deals the places from `start` to a window's slots. Returns this host's slots, and their rows."""
    edges, (left, right) = len(lanes.host_lane_edges()), lanes.host_slice
    steps = slots // lanes.batch_size
    columns = slots - steps * lanes.batch_size
    lane = lane_of_column.astype(np.min_scalar_type(edges))[columns]  # Narrow types sort by radix.
    counts = np.bincount(lane, minlength=edges + 1)

    places = np.arange(start + counts[0], start + len(slots) - counts[-1])
    owners = np.searchsorted(ends, places, side="right")
    runs = owners // run + np.repeat(np.arange(edges - 1), counts[1:-1])
    runs = (runs - runs[:1]).astype(np.min_scalar_type(np.ptp(runs) if len(runs) else 0))
    shuffled = np.argsort(draw(key, places))
    shuffled = shuffled[np.argsort(runs[shuffled], kind="stable")]

    rows = np.empty(len(slots), np.int64)
    rows[np.argsort(lane, kind="stable")[counts[0] :][: len(places)]] = (places + shifts[owners])[shuffled]
    own = (columns >= left) & (columns < right)
    return (steps * lanes.host_rows + columns - left)[own], rows[own]
