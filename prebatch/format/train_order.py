"""Which row of one dataset goes where in training: index arithmetic, with no I/O.

docs/format.md specifies it. It is part of the format: a resumed run relies on it never changing.
"""

import functools
from collections.abc import Iterator

import numpy as np

from prebatch import native
from prebatch.format.course import Course, StepRange
from prebatch.format.epochs import Epochs
from prebatch.format.order import Lanes, Window, draw
from prebatch.format.schedule import Schedule

_host_lane_edges = functools.lru_cache(16)(Lanes.host_lane_edges)


def train_windows(epochs: Epochs, layouts: Schedule[Lanes], seed: int, start_step: int) -> Iterator[Window]:
    """This host's rows from `start_step` on, for ever."""
    stretches = []
    given = 0
    for start, stop, lanes in layouts.spans():
        size = lanes.batch_size
        stretches.append(StepRange(lanes, given, start * size - given, lanes.window_steps * size))
        given += (stop - start) * size
    course = _PlainCourse(epochs, (seed,), stretches)

    for at, (start, stop, lanes) in enumerate(layouts.spans()):
        start = max(start, start_step)
        shift = stretches[at].shift
        if start >= stop:
            continue
        first_slot = start * lanes.host_rows
        due = stop * lanes.batch_size - shift
        for dealt in course.dealt(at, start * lanes.batch_size - shift):
            own = slice(
                dealt.slots.searchsorted(first_slot),
                dealt.slots.searchsorted(stop * lanes.host_rows) if dealt.reach > due else None,
            )
            yield Window(dealt.rows[own], dealt.epoch, {} if dealt.turns is None else {"_turn": dealt.turns[own]})
            if dealt.reach >= due:
                break


class _PlainCourse(Course):
    """Every slot is this dataset's."""

    def _slots(self, at: int, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) + self.stretches[at].shift

    def _deal(self, at: int, lanes: Lanes, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        ends, shifts, key, _ = self._epoch_of(start)
        step, phase = divmod(start + self.stretches[at].shift, lanes.batch_size)
        edges = _host_lane_edges(lanes)
        left, right = lanes.host_slice
        place = start % self._length
        size = stop - start
        if kernels := native.kernels():
            rows = np.empty((size // lanes.batch_size + 2) * lanes.host_rows, np.int64)
            host = lanes.batch_size, left, right
            rows = rows[: kernels.deal(ends, shifts, edges, key, *host, place, size, phase, 0, rows)]
        else:
            places, dealt = _deal(lanes, edges, key, place, size, phase)
            rows = (places + shifts[np.searchsorted(ends, places, side="right")])[dealt]
        first_slot = step * lanes.host_rows + min(max(phase, left), right) - left
        return np.arange(first_slot, first_slot + len(rows)), rows


def _deal(
    layout: Lanes, edges: np.ndarray, key: int, start: int, size: int, phase: int
) -> tuple[np.ndarray, np.ndarray]:
    """Deals places `start` to `start + size` of the sequence to a window's slots.

    Returns the places in this host's lanes, rising, and which of them each of the host's slots gets.
    Slots are numbered along the global batches, from the start of the step in which the window begins.
    """
    batch = layout.batch_size
    end = phase + size
    slots_left_of = end // batch * edges + np.minimum(end % batch, edges) - np.minimum(phase, edges)
    lanes = np.arange(len(edges) - 1, dtype=np.min_scalar_type(len(edges)))  # Narrow types sort by radix.

    places = np.arange(start + slots_left_of[0], start + slots_left_of[-1])
    shuffled = np.argsort(draw(key, places))
    runs = shuffled[np.argsort(np.repeat(lanes, np.diff(slots_left_of))[shuffled], kind="stable")]

    columns = np.arange(edges[0], edges[-1])
    slots = np.arange(0, end, batch)[:, None] + columns
    in_window = (slots >= phase) & (slots < end)
    lane_of_slot = np.broadcast_to(np.repeat(lanes, np.diff(edges)), slots.shape)[in_window]
    dealt = np.empty_like(runs)
    dealt[np.argsort(lane_of_slot, kind="stable")] = runs

    first, last = layout.host_slice
    return places, dealt[np.broadcast_to((columns >= first) & (columns < last), slots.shape)[in_window]]
