"""prebatch's loaders in the `Trainer` of Hugging Face's transformers. See docs/training/transformers.md."""

import os
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, get_last_checkpoint

from prebatch.errors import UsageError
from prebatch.reader.source import BatchSource
from prebatch.torch import passes
from prebatch.torch.loader import Loader
from prebatch.torch.transformers.evaluation import Evaluation, replaced
from prebatch.torch.transformers.inputs import ModelInputs

__all__ = ["Trainer"]

_STATE_NAME = "prebatch"  # Among the `stateful_callbacks` of trainer_state.json, so that it is saved with the step.
_ONE_CLASS = (None, "single_label_classification")  # Values of a config's `problem_type`.


class Trainer(transformers.Trainer):
    """`transformers.Trainer` for prebatch's loaders: each row once, and an exact resume on any number of ranks.

    It takes the same arguments. The loaders' batch sizes replace those of `args`, and each step of the training
    loader is one forward pass. Datasets that are not prebatch's are read as usual.

    Args:
        model: The model to train.
        args: Its `TrainingArguments`.
        train_dataset: A loader from `prebatch.torch.train`.
        eval_dataset: A loader from `prebatch.torch.eval`, or a dict of them. Its padding reaches no metric.
        data_collator: Gets the rows of a loader's batch, as a list of dicts. By default the batch goes to the model.
        skip_steps: Steps of the training loader to leave out, such as those at which the loss jumped.

    Example:
        loader = prebatch.torch.train(prebatch.open("tokens"), 64, format="transformers")
        Trainer(model, TrainingArguments("run", max_steps=1000), train_dataset=loader).train()
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        args: transformers.TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        *arguments: Any,
        skip_steps: Iterable[int] = (),
        **options: Any,
    ) -> None:
        self._skipped = passes.steps_to_skip(skip_steps)
        self._given_collator = None if data_collator is transformers.default_data_collator else data_collator
        self._epochs: _TrainerEpochs | None = None
        self._evaluation: Evaluation | None = None
        super().__init__(model, args, data_collator, *arguments, **options)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, trial: Any = None, *arguments: Any, **options: Any
    ) -> TrainOutput:
        if not _is_ours(self.train_dataset):
            if self._skipped:
                raise UsageError("skip_steps needs a train_dataset from prebatch.torch.train.")
            return super().train(resume_from_checkpoint, trial, *arguments, **options)
        loader = self._following(passes.checked("train_dataset", self.train_dataset, training=True))
        if loader.plan.method == "paired":
            raise UsageError("This Trainer gives its model one batch at a step, and `paired` has two. Use `train`.")
        if self.args.auto_find_batch_size:
            raise UsageError("The loader fixes the batch size. Turn auto_find_batch_size off.")
        if trial is not None:  # Each trial of a search begins at the same step.
            loader = loader.on_host(*loader.host)
        self._epochs = _TrainerEpochs(loader, self)
        if self.args.max_steps <= 0:
            self._epochs.refuse_counting_epochs()
        if resume_from_checkpoint is True:
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
        if resume_from_checkpoint and resume_from_checkpoint is not True:
            self._resume(self._epochs, resume_from_checkpoint)
        self._train_batch_size = passes.rank_rows(loader)
        self.args.per_device_train_batch_size = max(self._train_batch_size // max(self.args.n_gpu, 1), 1)
        with loader:
            return super().train(resume_from_checkpoint, trial, *arguments, **options)

    def get_train_dataloader(self) -> Any:
        if not _is_ours(self.train_dataset):
            return super().get_train_dataloader()
        if not self.is_in_train or self._epochs is None:  # Looking at a batch takes none from the training.
            loader = self._following(passes.checked("train_dataset", self.train_dataset, training=True))
            return _TrainerEpochs(loader.on_host(*loader.host), self)
        self._epochs.accumulation = self.args.gradient_accumulation_steps  # A search may have set it since.
        return self._epochs

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is already at its step, and has read nothing to get there."""
        return dataloader if dataloader is self._epochs else super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str):
            chosen = self.eval_dataset[chosen]
        if not _is_ours(chosen):
            return super().get_eval_dataloader(eval_dataset)
        return self._evaluation_of("eval_dataset", chosen)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not _is_ours(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return self._evaluation_of("test_dataset", test_dataset)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(*arguments)
        with dataloader.in_charge(), replaced(self, _evaluation=dataloader):
            output = super().evaluation_loop(*arguments)
        if f"{metric_key_prefix}_loss" in output.metrics:
            output.metrics[f"{metric_key_prefix}_loss"] = dataloader.mean_loss()
        return output

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        loss, *outputs = super().prediction_step(model, inputs, *arguments, **options)
        if self._evaluation is not None and loss is not None:
            self._evaluation.add_loss(loss)
        return loss, *outputs

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not self._has_mixed_labels(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        outputs = model(**{name: values for name, values in inputs.items() if name != "labels"})
        loss = torch.nn.functional.cross_entropy(outputs.logits.float(), inputs["labels"])
        return (loss, outputs) if return_outputs else loss

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        """With no count, the library takes a loss for a mean, and averages it over an update's batches."""
        if batch_samples and self._has_mixed_labels(batch_samples[0]):
            return None
        return super()._get_num_items_in_batch(batch_samples, device)

    def _has_mixed_labels(self, inputs: Any) -> bool:
        """Whether ops made shares of classes from one class a row. The library would take those for several labels."""
        if self._epochs is None or self.compute_loss_func is not None:
            return False
        if getattr(getattr(self.model, "config", None), "problem_type", "") not in _ONE_CLASS:
            return False
        stored = self._epochs.dataset.stored_datasets[0].spec.get("label")
        labels = inputs.get("labels")
        is_shares = torch.is_tensor(labels) and labels.is_floating_point() and labels.ndim == 2
        return is_shares and stored is not None and not stored.shape and "int" in stored.dtype

    def _validate_args(self) -> None:
        """The library would ask for max_steps, since a training loader has no length. Its epochs have one."""
        with replaced(self, train_dataset=None if _is_ours(self.train_dataset) else self.train_dataset):
            super()._validate_args()

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if self._epochs is not None:
            self.state.stateful_callbacks[_STATE_NAME] = self._epochs.state()
        super()._save_checkpoint(*arguments, **options)

    def _resume(self, epochs: "_TrainerEpochs", checkpoint: str) -> None:
        saved = transformers.TrainerState.load_from_json(os.path.join(checkpoint, TRAINER_STATE_NAME))
        state = saved.stateful_callbacks.get(_STATE_NAME)
        if self.args.ignore_data_skip and state is not None and not epochs.loader.start_step:
            # Many set that flag only to save time. A state that fits costs none, and repeats no row.
            epochs.resume_if_fitting(state)
        else:
            epochs.resume(state, "ignore_data_skip=True")

    def _evaluation_of(self, name: str, given: Any) -> Evaluation:
        loader = self._following(passes.checked(name, given, training=False))
        return Evaluation(loader, self, ModelInputs(loader, self, self._given_collator))

    def _following(self, loader: Loader) -> Loader:
        if loader.follows_rank and self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise UsageError(
                "Ranks that share one model or one sequence need the same rows. Give the loader the data-parallel "
                "rank as host_index, and the number of those ranks as host_count."
            )
        if self.args.world_size > 1:
            loader.follow(self.args.process_index, self.args.world_size)
        return loader


class _TrainerEpochs(passes.TrainingPasses):
    def __init__(self, loader: Loader, trainer: Trainer) -> None:
        accumulation = trainer.args.gradient_accumulation_steps
        loads_state = not trainer.args.ignore_data_skip
        super().__init__(loader, accumulation, lambda: trainer.state.global_step, trainer._skipped, loads_state)
        self.dataset = loader.run.sources[-1]  # The trainer counts examples by its length.
        self._inputs = ModelInputs(loader, trainer, trainer._given_collator)

    def __iter__(self) -> Generator[Any]:
        yield from map(self._inputs, super().__iter__())


def _is_ours(dataset: Any) -> bool:
    """Also what a user may take for a loader, so that it is refused."""
    return isinstance(dataset, Loader | BatchSource) or isinstance(getattr(dataset, "dataset", None), Loader)
