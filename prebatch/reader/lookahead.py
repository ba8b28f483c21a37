"""Decides how far ahead of the step a supply should work."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prebatch.reader.rows import LocatedRows
from prebatch.reader.supply import Supply

_BLOCKS_AHEAD = 256  # Of small ones: enough to keep every connection busy.


class AlikeSteps(NamedTuple):
    """The rows of some consecutive steps that have one shape."""

    numbers: np.ndarray  # With any padding, which comes last.
    counters: dict[str, np.ndarray]  # `_epoch`, and whatever else the order says of each row.
    shape: tuple[int, ...]  # Of one step.

    @staticmethod
    def joined(parts: Sequence["AlikeSteps"]) -> "AlikeSteps":
        counters = {name: np.concatenate([part.counters[name] for part in parts]) for name in parts[0].counters}
        return AlikeSteps(np.concatenate([part.numbers for part in parts]), counters, parts[0].shape)

    @property
    def epochs(self) -> np.ndarray:
        return self.counters["_epoch"]

    @property
    def step_rows(self) -> int:
        return math.prod(self.shape)

    @property
    def real_numbers(self) -> np.ndarray:
        return self.numbers if self.numbers[-1] >= 0 else self.numbers[self.numbers >= 0]

    def part(self, rows: slice | np.ndarray) -> "AlikeSteps":
        return AlikeSteps(
            self.numbers[rows], {name: values[rows] for name, values in self.counters.items()}, self.shape
        )

    def one_by_one(self) -> list["AlikeSteps"]:
        starts = range(0, len(self.numbers), self.step_rows)
        return [self.part(slice(start, start + self.step_rows)) for start in starts]


@dataclasses.dataclass(frozen=True)
class RowsAhead:
    """The rows of a whole number of steps, or a piece of them."""

    steps: AlikeSteps
    rows: LocatedRows  # Those that this part reads.
    blocks: np.ndarray
    stored_bytes: int
    places: np.ndarray | None = None  # For a piece: where in `steps` its rows are.


class Lookahead:
    """Gives out parts, and tells the supply of later ones as they come into reach."""

    def __init__(self, supply: Supply, parts: Iterator[RowsAhead]) -> None:
        self._supply = supply
        self._parts = parts
        self._told: collections.deque[RowsAhead] = collections.deque()  # The current one first.
        self._untold: RowsAhead | None = None
        self._is_news = False

    def __iter__(self) -> Iterator[RowsAhead]:
        while self._told or self._take():
            yield self._told[0]
            self._told.popleft()
            self._is_news = True

    def reach(self, rows_left: int, epoch: int) -> None:
        """Call before each read, with what is left of the current part and the epoch that the caller is in."""
        while (part := self._next()) and self._is_due(part, rows_left, epoch):
            self._take()
        if self._is_news:
            self._supply.expect(np.concatenate([part.blocks for part in self._told]))
            self._is_news = False

    def _is_due(self, part: RowsAhead, rows_left: int, epoch: int) -> bool:
        budget = self._supply.ahead_bytes
        current, *ahead = self._told
        if ahead and (
            not (budget and len(part.blocks))  # A loop that reads no column has nothing to get ready.
            or sum(told.stored_bytes for told in ahead) + part.stored_bytes > budget
            or sum(len(told.blocks) for told in ahead) >= _BLOCKS_AHEAD
        ):
            return False
        if not budget or part.steps.epochs[-1] == epoch or part.places is not None:
            return True
        # A loop often ends with an epoch, and downloads for the next one are then wasted. So start on it late.
        return not ahead and rows_left < 3 * min(len(part.steps.numbers), len(current.steps.numbers)) // 4

    def _next(self) -> RowsAhead | None:
        self._untold = self._untold or next(self._parts, None)
        return self._untold

    def _take(self) -> bool:
        if part := self._next():
            self._told.append(part)
            self._untold = None
            self._is_news = True
        return part is not None
