"""Which row goes where in training and evaluation: index arithmetic, with no I/O.

docs/format.md specifies the training order. It is part of the format: a resumed run relies on it never changing.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prebatch import native
from prebatch.errors import UsageError

RUN = 16  # Stored batches whose rows are mixed together.

_GOLDEN = 0x9E3779B97F4A7C15
_MASK = (1 << 64) - 1
_BATCHES, _ROWS = 0, 1  # Separate streams of draws within an epoch.


def draw(key: int, counters: np.ndarray) -> np.ndarray:
    """Outputs `counters` (from 0) of SplitMix64 seeded with `key`. Distinct counters never draw alike."""
    x = (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(_GOLDEN) + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def derive(*words: int) -> int:
    """A key from several integers. Each is hashed in, so (seed 1, epoch 0) is unrelated to (seed 0, epoch 1)."""
    key = 0
    for word in words:
        key = ((key ^ int(word) & _MASK) + _GOLDEN) & _MASK  # `draw`, without NumPy's cost for each call.
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        key = (key ^ key >> 27) * 0x94D049BB133111EB & _MASK
        key ^= key >> 31
    return key


class Window(NamedTuple):
    """Some consecutive rows of one host's stream. They need not be whole steps."""

    rows: np.ndarray  # Positions in the stored split; -1 is padding.
    epoch: int | np.ndarray  # Or one for each row.


@dataclasses.dataclass(frozen=True)
class Lanes:
    """How a global batch is cut into lanes, and which part of it this host takes."""

    batch_size: int
    stored_batch: int
    host_index: int = 0
    host_count: int = 1
    run: int = RUN  # Order 1 has no other.

    @property
    def host_rows(self) -> int:
        return self.batch_size // self.host_count

    @property
    def host_slice(self) -> tuple[int, int]:
        return self.host_index * self.host_rows, (self.host_index + 1) * self.host_rows

    @property
    def lanes(self) -> int:
        """Lanes a stored batch wide or, failing that, a power of two of them, which suits most host counts."""
        whole, rest = divmod(self.batch_size, self.stored_batch)
        return whole if not rest else 1 << max(whole.bit_length() - 1, 0)

    @property
    def window_steps(self) -> int:
        return -(-self.run * self.stored_batch * self.lanes // self.batch_size)

    def host_lane_edges(self) -> np.ndarray:
        """The edges, within the global batch, of the lanes that overlap this host's slice."""
        edges = np.arange(self.lanes + 1) * self.batch_size // self.lanes
        start, stop = self.host_slice
        return edges[np.searchsorted(edges, start, side="right") - 1 : np.searchsorted(edges, stop) + 1]


def train_windows(batch_rows: np.ndarray, layout: Lanes, seed: int, start_step: int) -> Iterator[Window]:
    """This host's rows from `start_step` on, for ever. `batch_rows` is each stored batch's row count."""
    batch_rows = batch_rows.astype(np.int64, copy=False)
    if not (total := int(batch_rows.sum())):
        raise UsageError("This split has no rows to train on.")
    first_row = np.cumsum(batch_rows) - batch_rows
    span = layout.window_steps * layout.batch_size
    windows = max(total // span, 1)  # The last one takes the remainder too, so that no run is short.
    edges, kernels = layout.host_lane_edges(), native.kernels()
    host = layout.batch_size, *layout.host_slice
    first_epoch, skip = divmod(start_step * layout.batch_size, total)

    for epoch in itertools.count(first_epoch):
        # The epoch's sequence is the rows of the permuted stored batches, end to end.
        batches = np.argsort(draw(derive(seed, epoch, _BATCHES), np.arange(len(batch_rows))))
        ends = np.cumsum(batch_rows[batches])
        shifts = first_row[batches] + batch_rows[batches] - ends
        key = derive(seed, epoch, _ROWS)
        phase = epoch * total % layout.batch_size
        for window in range(min(skip // span, windows - 1), windows):
            start = window * span
            size = span if window < windows - 1 else total - start
            if kernels:
                rows = np.empty((size // layout.batch_size + 2) * layout.host_rows, np.int64)
                rows = rows[: kernels.deal(ends, shifts, edges, key, *host, start, size, phase, skip - start, rows)]
            else:
                places, dealt = _deal(layout, edges, key, start, size, phase, skip - start)
                rows = (places + shifts[np.searchsorted(ends, places, side="right")])[dealt]
            yield Window(rows, epoch)
        skip = 0


def _deal(
    layout: Lanes, edges: np.ndarray, key: int, start: int, size: int, phase: int, skip: int
) -> tuple[np.ndarray, np.ndarray]:
    """Deals places `start` to `start + size` of the sequence to a window's slots.

    Returns the places in this host's lanes, rising, and which of them each of the host's slots gets.
    Slots are numbered along the global batches, from the start of the step in which the window begins.
    """
    batch, end = layout.batch_size, phase + size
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
    return places, dealt[((columns >= first) & (columns < last) & (slots >= phase + skip))[in_window]]


def eval_steps(total: int, batch_size: int) -> int:
    return -(-total // batch_size)


def eval_windows(total: int, layout: Lanes, start_step: int = 0) -> Iterator[Window]:
    """This host's slice of every global batch in stored order, padded to a whole last step."""
    steps = eval_steps(total, layout.batch_size)
    for first in range(start_step, steps, layout.window_steps):
        starts = np.arange(first, min(first + layout.window_steps, steps)) * layout.batch_size
        rows = (starts[:, None] + np.arange(*layout.host_slice)).ravel()
        yield Window(np.where(rows < total, rows, -1), 0)
