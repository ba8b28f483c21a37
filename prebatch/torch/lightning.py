"""prebatch's loaders in PyTorch Lightning. See docs/training/lightning.md."""

import functools
import importlib.util
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prebatch.errors import UsageError
from prebatch.reader.states import State
from prebatch.torch import passes
from prebatch.torch.loader import Loader

# The library has two names, and the trainer of each knows only its own classes.
if "lightning" in sys.modules or ("pytorch_lightning" not in sys.modules and importlib.util.find_spec("lightning")):
    from lightning.pytorch import Callback, LightningDataModule
else:
    from pytorch_lightning import Callback, LightningDataModule

__all__ = ["DataModule"]

Loaders = Loader | Sequence[Loader] | Mapping[str, Loader] | None


class DataModule(LightningDataModule):
    """Feeds a Lightning `Trainer`, and resumes exactly from any of its checkpoints, on any number of ranks.

    Args:
        train: A loader from `prebatch.torch.train` or `paired`. Each of its steps is one `training_step`.
        val: A loader from `prebatch.torch.eval`, or a list or dict of them. The model gets only the real rows.
        test: The same, for `trainer.test`.
        predict: The same, for `trainer.predict`.
        load_state: False resumes a checkpoint's model on other data, from the `start_step` of `train`. That run's own
            checkpoints still resume exactly.
        skip_steps: Steps of `train` to leave out, such as those at which the loss jumped.

    Example:
        data = DataModule(prebatch.torch.train(ds, 256), val=prebatch.torch.eval(held_out, 256))
        trainer.fit(model, datamodule=data, ckpt_path="last")
    """

    def __init__(
        self,
        train: Loader | None = None,
        val: Loaders = None,
        test: Loaders = None,
        predict: Loaders = None,
        *,
        load_state: bool = True,
        skip_steps: Iterable[int] = (),
    ) -> None:
        super().__init__()
        self._train = None if train is None else passes.checked("train", train, training=True)
        self._evaluations = {"val": val, "test": test, "predict": predict}
        for name, given in self._evaluations.items():
            for loader in _listed(given):
                passes.checked(name, loader, training=False)
        self._loads_state = load_state
        self._skipped = passes.steps_to_skip(skip_steps)
        self._saved: State | None = None  # From a checkpoint, until training takes it up.
        self._checkpoint_path = None  # The one that training last took up.
        self._epochs: _LightningEpochs | None = None

    def train_dataloader(self) -> Any:
        if self._train is None:
            raise UsageError("This DataModule has nothing to train on. Pass train=prebatch.torch.train(...).")
        trainer = self.trainer
        if trainer is None:
            return self._train
        updates = functools.partial(_updates, trainer)
        self._epochs = _LightningEpochs(
            self._following(self._train), trainer.accumulate_grad_batches, updates, self._skipped, self._loads_state
        )
        if trainer.max_steps == -1 and trainer.max_epochs != -1:
            self._epochs.refuse_counting_epochs()
        if self._saved is not None or trainer.ckpt_path not in (None, self._checkpoint_path):
            self._epochs.resume(self._saved, "DataModule(load_state=False)")
            _restart_accumulation(trainer)
        self._saved = None
        self._checkpoint_path = trainer.ckpt_path
        return self._epochs

    def val_dataloader(self) -> Any:
        return self._unpadded("val")

    def test_dataloader(self) -> Any:
        return self._unpadded("test")

    def predict_dataloader(self) -> Any:
        return self._unpadded("predict")

    def state_dict(self) -> State:
        """The training loader's state at the latest optimiser step. Lightning puts it in every checkpoint."""
        if self._saved is not None:
            return self._saved
        if self._epochs is not None:
            return self._epochs.state()
        return {} if self._train is None else self._train.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Lightning calls this also to test a checkpoint, which needs no training data. So training checks it."""
        if self.trainer is None or self.trainer.state.fn == "fit":
            self._saved = dict(state_dict)

    def teardown(self, stage: str) -> None:
        if stage == "fit" and self._train is not None:
            self._train.close()

    def _unpadded(self, name: str) -> Any:
        given = self._evaluations[name]
        if given is None and name != "val":
            raise UsageError(f"This DataModule has no {name} loader. Pass {name}=prebatch.torch.eval(...).")
        if self.trainer is not None and not any(isinstance(one, _ExactMeans) for one in self.trainer.callbacks):
            self.trainer.callbacks = [_ExactMeans(), *self.trainer.callbacks]
        ready = [passes.Unpadded(self._following(loader)) for loader in _listed(given)]
        if isinstance(given, Mapping):
            return dict(zip(given, ready, strict=True))
        return ready[0] if isinstance(given, Loader) else ready

    def _following(self, loader: Loader) -> Loader:
        """The strategy knows which ranks share a model, and has ranks also where there is no process group."""
        if self.trainer is not None and (ranks := self.trainer.distributed_sampler_kwargs):
            loader.follow(ranks["rank"], ranks["num_replicas"])
        return loader


class _LightningEpochs(passes.TrainingPasses):
    """Lightning reads ahead of an iterable that has no length, and warns of one that has no state."""

    def state_dict(self) -> State:
        """Empty, since Lightning would not load it after an epoch's end. The `DataModule` has the real one."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class _ExactMeans(Callback):
    """For `self.log(sync_dist=True)`, Lightning averages the ranks' counts of rows as integers, and so rounds down.

    Without padding those counts differ, and 53 rows on two ranks would be divided by 52.
    """

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        for metric in trainer._results.values():
            if hasattr(metric, "cumulated_batch_size"):
                metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)

    on_test_batch_end = on_validation_batch_end


def _updates(trainer: Any) -> int:
    """A model that steps its optimisers behind Lightning's back is taken to learn from each batch."""
    if trainer.global_step or trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed


def _restart_accumulation(trainer: Any) -> None:
    """A checkpoint between two updates has lost the gradients so far. Those batches come again, and count again."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    if not progress.is_last_batch:
        progress.increment_by(-(progress.current.processed % trainer.accumulate_grad_batches))


def _listed(given: Loaders) -> list[Any]:
    if isinstance(given, Mapping):
        return list(given.values())
    if isinstance(given, list | tuple):
        return list(given)
    return [] if given is None else [given]
