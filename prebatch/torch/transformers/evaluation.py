"""Keeps an evaluation's padding out of the loss and the metrics of a `transformers.Trainer`."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from prebatch.torch import packed, passes
from prebatch.torch.loader import Loader
from prebatch.torch.transformers.inputs import ModelInputs


class Evaluation:
    """What the trainer takes for a DataLoader. Its batches have only real rows."""

    def __init__(self, loader: Loader, trainer: Any, inputs: ModelInputs) -> None:
        self.dataset = loader.plan.source
        self._loader = loader
        self._trainer = trainer
        self._inputs = inputs
        self._rows = passes.rank_rows(loader)
        self._totals = torch.zeros(2, dtype=torch.float64)  # The weighted losses so far, and their weights.
        # Of the current batch:
        self._step = self._weight = 0
        self._places = torch.zeros(0, dtype=torch.int64)  # Of the real rows, among those of all ranks.

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Generator[Any]:
        with contextlib.closing(passes.padded(self._loader)) as batches:
            for self._step, batch in enumerate(batches):
                self._places = _first_places(self._all_ranks(batch["_index"]).tolist())
                real = int(batch["_mask"].sum())
                self._weight = int((batch["labels"] != packed.IGNORED).sum()) if packed.is_formatted(batch) else real
                # A rank with no row left still runs the model, which may wait for all ranks.
                yield self._inputs(batch if real == self._rows else passes.rows_of(batch, 0, max(real, 1)))

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        """Has the trainer take each rank's own mean loss, and gather only the real rows."""
        trainer = self._trainer
        self._totals.zero_()
        hooks: dict[str, Any] = {"gather_function": self._real_rows}
        if trainer.args.batch_eval_metrics and trainer.compute_metrics is not None:
            hooks["compute_metrics"] = functools.partial(self._batch_metrics, trainer.compute_metrics)
        settings = {"average_tokens_across_devices": False, "per_device_eval_batch_size": self._rows}
        with replaced(trainer, **hooks), replaced(trainer.args, **settings):
            yield

    def add_loss(self, mean: torch.Tensor) -> None:
        if self._weight:  # The mean of nothing is NaN.
            self._totals += torch.tensor([mean.item() * self._weight, self._weight], dtype=torch.float64)

    def mean_loss(self) -> float:
        """Over all tokens that have a label or, for other data, over all rows."""
        losses, weights = self._all_ranks(self._totals.float()[None]).cpu().double().sum(0)
        return (losses / weights).item()

    def _all_ranks(self, values: torch.Tensor) -> torch.Tensor:
        return self._trainer.accelerator.gather(values.to(self._trainer.args.device).contiguous())

    def _real_rows(self, values: Any) -> Any:
        if isinstance(values, list | tuple):
            return type(values)(self._real_rows(inner) for inner in values)
        if isinstance(values, dict):
            return {name: self._real_rows(inner) for name, inner in values.items()}
        if not torch.is_tensor(values):
            return values
        if not values.ndim:
            return self._all_ranks(values[None])
        if len(values) != self._rows:
            full = values.new_zeros(self._rows, *values.shape[1:])  # Ranks can gather only equal shapes.
            full[: len(values)] = values[: self._rows]
            values = full
        gathered = self._all_ranks(values)
        return gathered[self._places.to(gathered.device)]

    def _batch_metrics(self, compute: Callable[..., Any], prediction: Any, compute_result: bool) -> Any:
        return compute(prediction, compute_result=self._step == len(self) - 1)


def _first_places(indices: list[int]) -> torch.Tensor:
    """Where each real row first stands. Ranks that share a model have the same rows."""
    places: dict[int, int] = {}
    for place, index in enumerate(indices):
        if index >= 0:
            places.setdefault(index, place)
    return torch.tensor(list(places.values()), dtype=torch.int64)


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
