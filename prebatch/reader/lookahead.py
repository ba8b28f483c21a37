"""Decides how far ahead of the step a supply should work."""

import collections
import dataclasses
from collections.abc import Iterator

import numpy as np

from prebatch.format.index import Index, distinct
from prebatch.format.order import Window
from prebatch.reader.supply import Supply

_STORED_BATCHES_AHEAD = 256  # Of small ones: enough to keep every connection busy.


@dataclasses.dataclass(frozen=True)
class Steps:
    """The rows of a whole number of steps."""

    rows: np.ndarray
    epochs: np.ndarray
    stored_batches: np.ndarray  # Those that hold the rows, in order of first use.
    stored_bytes: int


class Lookahead:
    """Gives out windows, and tells the supply of later ones as they come into reach."""

    def __init__(self, index: Index, supply: Supply, windows: Iterator[Window], step_rows: int) -> None:
        self._supply = supply
        self._parts = _whole_steps(index, windows, step_rows)
        self._told: collections.deque[Steps] = collections.deque()  # The current window first.
        self._untold = next(self._parts, None)
        self._is_news = False

    def __iter__(self) -> Iterator[Steps]:
        while self._told or self._take():
            yield self._told[0]
            self._told.popleft()
            self._is_news = True

    def reach(self, rows_left: int, epoch: int) -> None:
        """Call before each read, with what is left of the current window and the epoch that the caller is in."""
        while self._untold and self._is_due(self._untold, rows_left, epoch):
            self._take()
        if self._is_news:
            self._supply.expect(np.concatenate([part.stored_batches for part in self._told]))
            self._is_news = False

    def _is_due(self, part: Steps, rows_left: int, epoch: int) -> bool:
        budget, (current, *ahead) = self._supply.ahead_bytes, self._told
        if ahead and (
            sum(told.stored_bytes for told in ahead) + part.stored_bytes > budget
            or sum(len(told.stored_batches) for told in ahead) >= _STORED_BATCHES_AHEAD
        ):
            return False
        if not budget or part.epochs[-1] == epoch:
            return True
        # A loop often ends with an epoch, and downloads for the next one are then wasted. So start on it late.
        return not ahead and rows_left < 3 * min(len(part.rows), len(current.rows)) // 4

    def _take(self) -> bool:
        if self._untold is None:
            return False
        self._told.append(self._untold)
        self._untold = next(self._parts, None)
        self._is_news = True
        return True


def _whole_steps(index: Index, windows: Iterator[Window], step_rows: int) -> Iterator[Steps]:
    """Recuts windows at step boundaries: an epoch can end in the middle of a batch."""
    rows, epochs = np.empty(0, np.int64), np.empty(0, np.int32)
    for window in windows:
        rows = np.concatenate([rows, window.rows])
        epochs = np.concatenate([epochs, np.full(len(window.rows), window.epoch, np.int32)])
        if cut := len(rows) - len(rows) % step_rows:
            needed, _ = distinct(index.locate(rows[:cut]))
            needed = needed[needed >= 0]
            yield Steps(rows[:cut], epochs[:cut], needed, int(index.length[needed].sum()))
            rows, epochs = rows[cut:], epochs[cut:]
