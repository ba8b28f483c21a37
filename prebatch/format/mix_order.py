"""Which row of which dataset goes where in a weighted mix: index arithmetic, with no I/O.

The global batches, end to end, are numbered slots. `DatasetSlots` says which slots are a dataset's, and its `Course`
fills them with its epochs. docs/format.md specifies both: a resumed run relies on them never changing.
"""

import dataclasses
import heapq
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from prebatch import native
from prebatch.format.course import Course, Dealt, StepRange
from prebatch.format.epochs import Epochs
from prebatch.format.order import RUN, Lanes, Window, draw
from prebatch.format.schedule import Schedule

_DENOMINATOR = 1 << 40
_LEAST_WINDOW_ROWS = 1 << 14  # Fewer at a time would be mostly Python's work.


@dataclasses.dataclass(frozen=True)
class DatasetSlots:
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


def shares_of(weights: Sequence[Fraction]) -> dict[int, DatasetSlots]:
    """By place in `weights`, for those above zero. Huffman's tree keeps every count within two rows of its weight."""
    total = sum(weights)
    trees = [(weight, [place]) for place, weight in enumerate(weights) if weight]
    forks: dict[int, tuple[tuple[int, int, int], ...]] = {places[0]: () for _, places in trees}
    heapq.heapify(trees)
    while len(trees) > 1:
        light, left = heapq.heappop(trees)
        heavy, right = heapq.heappop(trees)
        part = max((light / (light + heavy)).limit_denominator(_DENOMINATOR), Fraction(1, _DENOMINATOR))
        a, b = part.as_integer_ratio()
        for places, fork in ((left, (a, b, b // 2)), (right, (b - a, b, b - 1 - b // 2))):
            for place in places:
                forks[place] = (fork, *forks[place])
        heapq.heappush(trees, (light + heavy, left + right))
    return {place: DatasetSlots(weights[place] / total, path) for place, path in forks.items()}


class MixPart(NamedTuple):
    """One dataset of a mix."""

    place: int
    epochs: Epochs
    first_row: int  # What its rows are numbered from.


_EVERY_SLOT = DatasetSlots(Fraction(1), ())


def mixed_windows(
    mix_parts: Sequence[MixPart],
    shares: Schedule[Mapping[int, DatasetSlots]],
    per_batch: bool,
    layouts: Schedule[Lanes],
    seed: int,
    start_step: int,
) -> Iterator[Window]:
    """This host's rows from `start_step` on, for ever, in whole steps. With `per_batch`, shares are of steps."""
    settings = layouts.beside(shares)
    courses = [_MixedCourse(one, settings, per_batch, seed) for one in mix_parts]
    first_rows = np.zeros(max(one.place for one in mix_parts) + 1, np.int64)
    first_rows[[one.place for one in mix_parts]] = [one.first_row for one in mix_parts]
    has_turns = any(one.epochs.weights for one in mix_parts)

    for begin, end, (lanes, used) in settings.spans():
        if (first_step := max(begin, start_step)) >= end:
            continue
        hands = [_Hand(course, begin, first_step) for course in courses if course.place in used]
        window = lanes.window_steps * lanes.host_rows
        steps = lanes.window_steps * -(-2 * _LEAST_WINDOW_ROWS // window)
        for step in range(first_step, end, steps):
            stop = min(step + steps, end)
            own_rows, tags = np.empty((2, (stop - step) * lanes.host_rows), np.int64)
            turns = np.zeros(len(tags) if has_turns else 0, np.int32)
            for hand in hands:
                hand.fill(step * lanes.host_rows, stop, own_rows, tags, turns)
            epochs, places = (tags >> 32).astype(np.int32), tags.astype(np.int32)
            rows = own_rows + first_rows.take(places)
            counters: dict[str, np.ndarray] = {"_index": own_rows, "_source": places}
            if has_turns:
                counters["_turn"] = turns
            for start in range(0, len(rows), window):
                part = slice(start, start + window)
                yield Window(rows[part], epochs[part], {name: values[part] for name, values in counters.items()})


class _MixedCourse(Course):
    """It has only the stretches in which the dataset has a share.

    With `per_batch`, it deals as if the dataset's steps were the only ones.
    """

    def __init__(
        self,
        one: MixPart,
        settings: Schedule[tuple[Lanes, Mapping[int, DatasetSlots]]],
        per_batch: bool,
        seed: int,
    ) -> None:
        self.place = one.place
        self._per_batch = per_batch
        self.by_start: dict[int, int] = {}  # The number of the stretch that begins at each step.
        self._shares: list[DatasetSlots] = []
        stretches: list[StepRange] = []
        given = 0
        for start, stop, (layout, shares) in settings.spans():
            if share := shares.get(one.place):
                lanes = dataclasses.replace(layout, stored_batch=one.epochs.stored_batch)
                span = max(lanes.window_steps * lanes.batch_size, _LEAST_WINDOW_ROWS)
                before = self._count(share, lanes, start)
                self.by_start[start] = len(stretches)
                self._shares.append(share)
                stretches.append(StepRange(lanes, given, before - given, span))
                given += self._count(share, lanes, stop) - before
        super().__init__(one.epochs, (seed, one.place), stretches)

    def given_before(self, at: int, step: int) -> int:
        """How many rows the dataset has given, on all hosts, before a step of stretch `at`."""
        stretch = self.stretches[at]
        return self._count(self._shares[at], stretch.lanes, step) - stretch.shift

    def dealt(self, at: int, number: int) -> Iterator[Dealt]:
        host_rows = self.stretches[at].lanes.host_rows
        for dealt in super().dealt(at, number):
            if self._per_batch:
                own_steps, columns = np.divmod(dealt.slots, host_rows)
                dealt = dealt._replace(slots=self._shares[at].slots(own_steps) * host_rows + columns)
            yield dealt

    def _count(self, share: DatasetSlots, lanes: Lanes, steps: int) -> int:
        return share.count(steps) * lanes.batch_size if self._per_batch else share.count(steps * lanes.batch_size)

    def _share_of_slots(self, at: int) -> DatasetSlots:
        return _EVERY_SLOT if self._per_batch else self._shares[at]

    def _slots(self, at: int, start: int, stop: int) -> np.ndarray:
        return self._share_of_slots(at).slots(np.arange(start, stop) + self.stretches[at].shift)

    def _deal(self, at: int, lanes: Lanes, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """As in a plain loop, a lane gets consecutive places of its own."""
        ends, shifts, key, _ = self._epoch_of(start)
        # The datasets share one plain loop's worth of stored batches to mix rows from, which bounds memory in all.
        run = max(round(RUN * self._shares[at].weight), 1)
        edges = lanes.host_lane_edges()
        place = start % self._length
        # 0 is left of this host's lanes, and `len(edges)` right of them.
        lane_of_column = np.repeat(np.arange(len(edges) + 1), np.diff([0, *edges.tolist(), lanes.batch_size]))
        if not (kernels := native.kernels()):
            return _deal(self._slots(at, start, stop), lanes, lane_of_column, ends, shifts, key, place, run)
        forks = np.array(self._share_of_slots(at).forks, np.int64)
        slots, rows = np.empty((2, stop - start), np.int64)
        where = start + self.stretches[at].shift, place, run, len(edges) - 1, *lanes.host_slice
        count = kernels.mix_deal(forks, ends, shifts, lane_of_column, key, *where, slots, rows)
        return slots[:count], rows[:count]


class _Hand:
    """What a dataset has been dealt in one stretch and has not played yet. It deals nothing before a row is due."""

    def __init__(self, course: _MixedCourse, stretch_start: int, first_step: int) -> None:
        self._course = course
        self._at = course.by_start[stretch_start]
        self._first = course.given_before(self._at, first_step)
        self._windows = course.dealt(self._at, self._first)
        self._held: Dealt | None = None

    def fill(self, first_slot: int, stop_step: int, rows: np.ndarray, tags: np.ndarray, turns: np.ndarray) -> None:
        """Fills the dataset's slots in arrays that begin at `first_slot`. A tag is an epoch and a dataset's place."""
        due = self._course.given_before(self._at, stop_step)
        if due == self._first:
            return
        while True:
            dealt = self._held = self._held or next(self._windows)
            own = slice(*dealt.slots.searchsorted((first_slot, first_slot + len(rows))).tolist())
            slots = dealt.slots[own] - first_slot
            rows[slots] = dealt.rows[own]
            tags[slots] = (dealt.epoch & 0x7FFFFFFF) << 32 | self._course.place
            if dealt.turns is not None:
                turns[slots] = dealt.turns[own]
            if dealt.reach >= due:
                return
            self._held = None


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
    edges = len(lanes.host_lane_edges())
    columns = slots % lanes.batch_size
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
    is_own, own_slots = lanes.host_slots(slots)
    return own_slots, rows[is_own]
