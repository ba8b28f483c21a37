"""A loader as the trainers of other libraries want it: with a length, epochs, and no padding."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

import torch

from prebatch.errors import UsageError
from prebatch.reader.hosts import whole_number
from prebatch.reader.states import State
from prebatch.torch import packed
from prebatch.torch.loader import Loader
from prebatch.torch.tensors import TensorBatch

_MAX_SKIPPED = 1_000_000
_BEGAN_AT = "began_at"  # In the state of a run that was told to load none: its loader's `start_step`.


def checked(name: str, loader: Any, *, training: bool) -> Loader:
    """The argument `name` of a trainer, once it is certain to be a loader of that kind."""
    wanted = "prebatch.torch.train" if training else "prebatch.torch.eval"
    if not isinstance(loader, Loader):
        raise UsageError(
            f"{name} is {loader!r:.80}. Pass what {wanted}(ds, batch_size) returns, with no DataLoader around it."
        )
    if (loader.plan.method != "eval") != training:
        raise UsageError(f"{name} comes from prebatch.torch.{loader.plan.method}. Make it with {wanted}.")
    return loader


def steps_to_skip(given: Iterable[int]) -> frozenset[int]:
    """A trainer's `skip_steps`, checked."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise UsageError(f"skip_steps takes the loader's steps, as in range(700, 710) or [5, 9], not {given!r:.80}.")
    steps = list(itertools.islice(given, _MAX_SKIPPED + 1))
    if len(steps) > _MAX_SKIPPED:
        raise UsageError(f"skip_steps may have at most {_MAX_SKIPPED:,} steps.")
    return frozenset(whole_number("A step in skip_steps", step, 0) for step in steps)


def rank_rows(loader: Loader) -> int:
    """How many rows the next batch has."""
    return loader.run.batch_sizes.at(loader.step) // loader.host[1]


class TrainingPasses:
    """The endless steps of a training loader, cut into passes. Each pass goes on where the last one stopped.

    Its state counts only the batches whose gradients have reached the weights, since a checkpoint keeps no others.
    """

    def __init__(
        self, loader: Loader, accumulation: int, updates: Callable[[], int], skipped: frozenset[int], loads_state: bool
    ) -> None:
        """`updates` gives the trainer's count of optimiser steps, each of which takes `accumulation` batches."""
        self.loader = loader
        self.accumulation = accumulation
        self._updates = updates
        self._skipped = skipped
        self._loads_state = loads_state
        self._seen_updates: int | None = None  # At the latest batch.
        self._step_at_update = 0  # The loader's, when that count was first seen.

    def __len__(self) -> int:
        """Enough whole updates for each row to come once, at the first batch size."""
        run = self.loader.run
        return math.ceil(len(run.sources[-1]) / (run.batch_sizes.at(0) * self.accumulation)) * self.accumulation

    def __iter__(self) -> Generator[Any]:
        for _ in range(len(self)):
            self._seen_updates, self._step_at_update = self._updates(), self._learned_steps()
            if self.loader.step in self._skipped:
                wanted = next(step for step in itertools.count(self.loader.step) if step not in self._skipped)
                self.loader.load_state_dict(self.loader.state_dict(wanted))
            yield next(self.loader)  # It reads ahead across the end of a pass.

    def state(self) -> State:
        state = self.loader.state_dict(self._learned_steps())
        return state if self._loads_state else state | {_BEGAN_AT: self.loader.start_step}

    def resume(self, state: Mapping[str, Any] | None, way_out: str) -> None:
        """`way_out` is the trainer's setting that resumes the model and leaves the loader alone."""
        if not self._loads_state:
            # After a crash the same program runs again, and must not go back to its start_step.
            if state is not None and state.get(_BEGAN_AT) == self.loader.start_step:
                self.resume_if_fitting(state)
            return
        advice = f"To load no state and begin at the loader's start_step, set {way_out}."
        if state is None:
            raise UsageError(f"The checkpoint has no state of a prebatch loader, so its place is unknown. {advice}")
        try:
            self.loader.load_state_dict(state)
        except UsageError as error:
            raise UsageError(f"{error} {advice}") from None
        self._seen_updates = None

    def resume_if_fitting(self, state: Mapping[str, Any]) -> None:
        """Leaves the loader alone if the state is of other rows."""
        with contextlib.suppress(UsageError):
            self.loader.load_state_dict(state)

    def refuse_counting_epochs(self) -> None:
        """For a run whose end is given in epochs."""
        if not self.loader.run.batch_sizes.is_constant:
            raise UsageError(
                "With a schedule of batch sizes, epochs differ in their steps. Give the trainer max_steps."
            )

    def _learned_steps(self) -> int:
        return self._step_at_update if self._updates() == self._seen_updates else self.loader.step


def padded(loader: Loader) -> Generator[TensorBatch]:
    """The batches of an evaluation, for a trainer that attends to `_mask` itself."""
    yield from loader


class Unpadded:
    """The real rows of an evaluation. Every rank gets as many batches, and none is empty.

    A rank with fewer batches would leave the others waiting in a collective, and the mean of an empty one is NaN. So
    where a rank's last batch is all padding, the rows of the last two steps are cut anew.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._rank, self._ranks = loader.host
        rows = len(loader.plan.source)
        batch_size = loader.run.batch_sizes.at(0)
        if 0 < rows < self._ranks:
            raise UsageError(f"{loader.plan.source!r} has fewer rows than the {self._ranks} ranks. Use fewer ranks.")
        self._has_idle_rank = 0 < rows % batch_size <= batch_size - rank_rows(loader)
        # A batch of one row cannot be halved, so the other ranks join their last two instead.
        self._joins_last = self._has_idle_rank and rank_rows(loader) == 1

    def __len__(self) -> int:
        return len(self._loader) - self._joins_last

    def __iter__(self) -> Generator[TensorBatch]:
        steps = len(self._loader)
        if self._has_idle_rank and steps == 1:
            (whole,) = self._loader.on_host(0, 1)
            count = len(self._loader.plan.source)
            yield rows_of(whole, count * self._rank // self._ranks, count * (self._rank + 1) // self._ranks)
            return
        with contextlib.closing(iter(self._loader)) as batches:
            yield from itertools.islice(batches, max(steps - 2, 0))
            tail = [rows_of(batch, 0, int(batch["_mask"].sum())) for batch in batches]
        if self._joins_last:
            yield _joined(tail) if len(tail[-1]["_mask"]) else tail[0]
        elif tail and not len(tail[-1]["_mask"]):
            count = len(tail[0]["_mask"])
            yield rows_of(tail[0], 0, count // 2)
            yield rows_of(tail[0], count // 2, count)
        else:
            yield from tail


def rows_of(batch: TensorBatch, start: int, stop: int) -> TensorBatch:
    """Some of a batch's rows, as a batch."""
    rows = {name: values[start:stop] for name, values in batch.items() if name not in packed.ISOLATION}
    return rows | packed.isolation(rows["position_ids"]) if packed.is_formatted(batch) and stop > start else rows


def _joined(batches: Sequence[TensorBatch]) -> TensorBatch:
    rows: TensorBatch = {}
    for name in batches[0]:
        if name not in packed.ISOLATION:
            parts = [batch[name] for batch in batches]
            rows[name] = torch.cat(parts) if torch.is_tensor(parts[0]) else list(itertools.chain(*parts))
    return rows | packed.isolation(rows["position_ids"]) if packed.is_formatted(batches[0]) else rows
