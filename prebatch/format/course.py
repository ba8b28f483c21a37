"""One dataset's course through a run whose batch size or weights may change.

The rows that it gives are numbered from 0, through its epochs, and cut into windows. A window is dealt by the
stretch in which it begins. What is left of it when that stretch ends comes first in the next, so a change neither
repeats nor loses a row, and no step depends on a later stretch.
"""

import abc
import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prebatch.format.epochs import Epoch, Epochs
from prebatch.format.order import Lanes


class StepRange(NamedTuple):
    """Steps that have one batch size and one set of weights, as a dataset sees them."""

    lanes: Lanes
    first: int  # How many rows it gave before.
    shift: int  # How many more it would have given, had the run been like this from step 0.
    span: int  # The rows of a window.


class Dealt(NamedTuple):
    """This host's part of a window."""

    slots: np.ndarray  # Rising, and numbered along this host's slices alone.
    rows: np.ndarray
    turns: np.ndarray | None  # Of a weighted dataset: which of its row's turns in this epoch each is.
    epoch: int
    reach: int  # How many of the dataset's rows, on all hosts, have been dealt with these.


class Course(abc.ABC):
    def __init__(self, epochs: Epochs, seeds: tuple[int, ...], stretches: Sequence[StepRange]) -> None:
        self._epochs = epochs
        self._seeds = seeds
        self._length = epochs.length
        self.stretches = stretches
        self._origins = [0]  # For each stretch, the row at which its own windows begin.
        for before, stretch in enumerate(stretches[1:]):
            has_dealt = stretch.first > self._origins[before]
            self._origins.append(self._window(before, stretch.first - 1)[1] if has_dealt else self._origins[before])
        self._latest_epoch: tuple[int, Epoch] | None = None
        self._latest_leftover = -1, np.empty(0, np.int64)

    @abc.abstractmethod
    def _slots(self, at: int, start: int, stop: int) -> np.ndarray:
        """Where in the global batches, end to end, stretch `at` would put the rows from `start` to before `stop`."""

    @abc.abstractmethod
    def _deal(self, at: int, lanes: Lanes, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The slots that the host of `lanes` has in a window of stretch `at`, and what goes in them."""

    def dealt(self, at: int, number: int) -> Iterator[Dealt]:
        """From the window with the row `number` on, as if stretch `at` never ended."""
        stretch, origin = self.stretches[at], self._origins[at]
        if number < origin:
            slots = self._slots(at, stretch.first, origin)
            rows = np.empty(len(slots), np.int64)
            rows[_by_lane(slots, stretch.lanes)] = self._leftover(at)
            is_own, own_slots = stretch.lanes.host_slots(slots)
            yield self._finished(own_slots, rows[is_own], origin)
            number = origin
        while True:
            start, number = self._window(at, number)
            yield self._finished(*self._deal(at, stretch.lanes, start, number), number)

    def _epoch_of(self, number: int) -> Epoch:
        epoch = number // self._length
        if self._latest_epoch is None or self._latest_epoch[0] != epoch:
            self._latest_epoch = epoch, self._epochs.shuffled(self._seeds, epoch)
        return self._latest_epoch[1]

    def _window(self, at: int, number: int) -> tuple[int, int]:
        """The bounds of the one with this row. An epoch's last takes the remainder too, so that no run is short."""
        span = self.stretches[at].span
        epoch_start = number - number % self._length
        begin = max(epoch_start, self._origins[at])
        end = epoch_start + self._length
        last_start = begin + max((end - begin) // span - 1, 0) * span
        if number >= last_start:
            return last_start, end
        start = number - (number - begin) % span
        return start, start + span

    def _leftover(self, at: int) -> np.ndarray:
        """What earlier stretches left of a window, lane after lane, so that hosts go on with the bytes they have."""
        stop = self._origins[at]
        dealer = bisect.bisect_left(self._origins, stop) - 1
        known, rows = self._latest_leftover
        if not dealer < known <= at:
            start = self._window(dealer, stop - 1)[0]
            everyone = dataclasses.replace(self.stretches[dealer].lanes, host_index=0, host_count=1)
            slots, rows = self._deal(dealer, everyone, start, stop)
            known = dealer + 1
            given = self.stretches[known].first - start
            rows = rows[given:][_by_lane(slots[given:], everyone)]
        for between in range(known, at):
            stretch = self.stretches[between]
            if given := self.stretches[between + 1].first - stretch.first:
                rows = rows[_by_lane(self._slots(between, stretch.first, stop), stretch.lanes) >= given]
        self._latest_leftover = at, rows
        return rows

    def _finished(self, slots: np.ndarray, rows: np.ndarray, reach: int) -> Dealt:
        visits = self._epoch_of(reach - 1).visits
        turns = None
        if visits:
            rows, turns = visits.rows(rows)
        return Dealt(slots, rows, turns, (reach - 1) // self._length, reach)


def _by_lane(slots: np.ndarray, lanes: Lanes) -> np.ndarray:
    """The order that sorts rising slots by their lanes."""
    edges = lanes.lane_edges()
    lane_of_column = np.repeat(np.arange(lanes.lanes, dtype=np.min_scalar_type(lanes.lanes)), np.diff(edges))
    return np.argsort(lane_of_column.take(slots % lanes.batch_size), kind="stable")  # Narrow types sort by radix.
