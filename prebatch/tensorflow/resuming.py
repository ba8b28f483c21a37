"""A training dataset that knows its step: a second pass goes on or raises, and a checkpoint can hold its place."""

import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable, Generator, Mapping
from typing import Any

import tensorflow as tf

from prebatch.errors import UsageError
from prebatch.reader.hosts import whole_number
from prebatch.reader.states import LoopOrder, State

_UNKNOWN_COUNT = (
    "This dataset was read through a strategy, or through tf.data steps of your own. Those may read ahead, so it "
    "cannot know how many batches you took"
)


class Place:
    """How far a training loop has been read. Each step has one element for each of this worker's replicas."""

    def __init__(self, run: LoopOrder, step: int, replicas: int) -> None:
        self.run = run
        self._replicas = replicas
        self._passes = 0
        self.move_to(step)

    @property
    def step(self) -> int:
        if not self._is_known:
            raise UsageError(f"{_UNKNOWN_COUNT}. Count the steps, and call state_dict(step=...).")
        return self._element // self._replicas

    def move_to(self, step: int) -> None:
        self._element = step * self._replicas
        self._is_known = True
        self._passes += 1

    def elements(self, open_at: Callable[[int], Generator[Any]], is_direct: bool) -> Generator[Any]:
        """A pass over what `open_at` gives from a step on. In a direct one, nothing stands between it and the user."""
        if not self._is_known:
            raise UsageError(
                f"{_UNKNOWN_COUNT}, and a second pass would repeat or skip rows. Keep one iterator, as Keras does with "
                "steps_per_epoch; or first call data.load_state_dict(data.state_dict(step=...)) with the steps so far."
            )
        step, taken = divmod(self._element, self._replicas)
        with contextlib.closing(open_at(step)) as elements:
            if _is_keras_building():
                yield from elements
                return
            own = self._passes + 1
            self._is_known = is_direct
            self._passes = own
            for element in itertools.islice(elements, taken, None):
                if self._passes != own:
                    raise UsageError("Another pass or a state has taken over this dataset. Make a new iterator.")
                self._element += 1
                yield element


class TrainingDataset(tf.data.Dataset):
    """What `train` returns: a `tf.data.Dataset` with the `step`, `state_dict` and `load_state_dict` of a loop.

    Example:
        batches = prebatch.tensorflow.train(ds, 256)
        batches.load_state_dict(json.load(file))
    """

    def __init__(self, place: Place, direct: tf.data.Dataset, indirect: tf.data.Dataset) -> None:
        """Iterating reads `direct`. Whatever else is made from this dataset reads `indirect`, which has equal rows."""
        self._place = place
        self._direct = direct
        self._indirect = indirect
        super().__init__(indirect._variant_tensor)

    @property
    def element_spec(self) -> Any:
        return self._indirect.element_spec

    @property
    def step(self) -> int:
        """The number of the next batch."""
        return self._place.step

    def state_dict(self, step: int | None = None) -> State:
        """Where the dataset is, as a few plain values that are equal on every worker.

        Args:
            step: How many batches the model has had. It is needed after a strategy, `map` or `prefetch` has read.

        Example:
            json.dump(data.state_dict(int(model.optimizer.iterations)), file)
        """
        return self._place.run.state(self.step if step is None else whole_number("step", step, 0))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next pass go on from a checkpoint, on any number of workers.

        Args:
            state: What `state_dict` returned. One of other data, or of another seed or batch size, is refused.

        Example:
            data.load_state_dict(json.load(file))
        """
        self._place.move_to(self._place.run.step_of(state))

    def take(self, count: Any, name: str | None = None) -> "TrainingDataset":
        """Each pass gives the next `count` elements."""
        return TrainingDataset(self._place, self._direct.take(count, name), self._indirect.take(count, name))

    def rebatch(self, *arguments: Any, **named: Any) -> tf.data.Dataset:
        return self._indirect.rebatch(*arguments, **named)  # `cut_once` may have replaced it there.

    def __iter__(self) -> Any:
        # Keras's back ends for JAX and PyTorch convert the batches there, and read ahead.
        is_converted = sys._getframe(1).f_globals.get("__name__", "").startswith("keras.src.trainers.data_adapters")
        return iter(self._indirect if is_converted else self._direct)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._indirect]


def _is_keras_building() -> bool:
    """Before `fit`, Keras may look at one batch for its shapes. Its thread is not the one that tf.data asks from."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(
        frame.f_code.co_name.endswith("_symbolic_build") and frame.f_globals["__name__"].startswith("keras.")
        for frame in frames
    )
