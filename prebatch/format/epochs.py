"""What each epoch of a dataset holds, and the order of its stored batches."""

import dataclasses
from typing import NamedTuple

import numpy as np

from prebatch.format.order import derive, draw
from prebatch.format.turns import RowWeights, Visits

_BATCHES, _ROWS, _TURNS = 0, 1, 2  # Separate streams of draws within an epoch.


class Epoch(NamedTuple):
    """The rows of the permuted stored batches, end to end. A row's position among them is its *place*."""

    ends: np.ndarray  # The place after each stored batch.
    shifts: np.ndarray  # What turns each one's places into row numbers or, with `visits`, into numbers of turns.
    key: int  # For the draws that shuffle places.
    visits: Visits | None


@dataclasses.dataclass(frozen=True)
class Epochs:
    """A dataset, as far as the training order needs to know it."""

    batch_rows: np.ndarray  # Each stored batch's visible rows.
    stored_batch: int
    weights: RowWeights | None = None  # Without them, each row has one turn.

    @property
    def length(self) -> int:
        return self.weights.total if self.weights else int(self.batch_rows.sum())

    def shuffled(self, seeds: tuple[int, ...], epoch: int) -> Epoch:
        sizes = self.batch_rows.astype(np.int64, copy=False)
        visits = None
        if self.weights:
            visits = Visits(self.weights.turns(derive(*seeds, 0, _TURNS), epoch), sizes, self.stored_batch)
            sizes = visits.sizes
        batches = np.argsort(draw(derive(*seeds, epoch, _BATCHES), np.arange(len(sizes))))
        batches = batches[sizes[batches] > 0]
        ends = np.cumsum(sizes[batches])
        return Epoch(ends, np.cumsum(sizes)[batches] - ends, derive(*seeds, epoch, _ROWS), visits)
