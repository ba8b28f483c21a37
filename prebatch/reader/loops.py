"""The iterables that `train` and `eval` return."""

import contextlib
import dataclasses
import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Mapping
from typing import Any, Generic, Self, TypeVar

from prebatch import threads
from prebatch.errors import UsageError
from prebatch.reader import consumers
from prebatch.reader.hosts import loader_worker, whole_number
from prebatch.reader.states import LoopOrder, State
from prebatch.storage.session import Traffic

T = TypeVar("T")


@dataclasses.dataclass
class LoopTally:
    """What a loop has done so far. It is apart from the loop so that no reference cycle keeps threads alive."""

    step: int = 0
    batches: int = 0
    waiting_seconds: float = 0.0
    working_seconds: float = 0.0
    traffic: Traffic = dataclasses.field(default_factory=Traffic)
    passes: int = 0
    has_ended: bool = False  # The latest pass over `eval` came to its end.
    thread: int = 0  # The one that began the latest pass.
    reading: object = None  # In training, stands for the one pass whose batches in waiting begin at `step`.

    def stats(self) -> dict[str, Any]:
        total = self.waiting_seconds + self.working_seconds
        return {
            "step": self.step,
            "batches": self.batches,
            "waiting_seconds": self.waiting_seconds,
            "working_seconds": self.working_seconds,
            "waiting_fraction": self.waiting_seconds / total if total else 0.0,
            **self.traffic.totals(),
        }


class Loop(Generic[T]):
    """Batches for a `for` loop or for `next`. Reading starts with the first batch and ends with the loop.

    A second pass over `eval` starts again. A second pass over `train` goes on from the next step, so that
    nothing is repeated by accident. Threads may share a loop through `next`, which gives each batch to one of them.

    Example:
        loop = ds.train(256)
        batch = next(loop)
    """

    def __init__(
        self, open_at: Callable[[int], Generator[T]], tally: LoopTally, run: LoopOrder, steps: int | None = None
    ) -> None:
        self.open_at = open_at  # The batches from a step on, which the tally does not count.
        self.run = run
        self._worker = loader_worker()  # Of a DataLoader, if one is making this loop.
        self._is_resumed = False  # The next pass over `eval` starts at `step`.
        self.tally = tally
        self._cursor: Generator[T] | None = None
        self._locks: dict[int, threading.RLock] = {}  # By process, since a fork may copy one that is held.
        # Weak, so that leaving a `for` loop ends its pass at once.
        self._passes = weakref.WeakSet[Generator[T]]()
        self._latest_pass: weakref.ref[Generator[T]] | None = None
        self.steps = steps  # None for training, which never ends.

    @property
    def step(self) -> int:
        """The number of the next batch."""
        return self.tally.step

    def state_dict(self, step: int | None = None) -> State:
        """Where the loop is, as a few plain values that are equal on every host. Save it with a checkpoint.

        Args:
            step: How many batches the model has had, if code of your own reads ahead of it. By default, `loop.step`.

        Example:
            json.dump(loop.state_dict(), file)
        """
        if step is None:
            step = 0 if self.tally.has_ended else self.step  # After an evaluation, the next one is whole.
        return self.run.state(whole_number("step", step, 0))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a checkpoint, on any number of hosts. So does a `for` over `train`; one over `eval` ends.

        Args:
            state: What `state_dict` returned. One of other data, or of another seed or batch size, is refused.

        Example:
            loop = ds.train(256, seed=0)
            loop.load_state_dict(json.load(file))
        """
        self.move_to(self.run.step_of(state))

    def move_to(self, step: int) -> None:
        """What `load_state_dict` does once it has checked the state."""
        if self.steps is not None:
            self.close()
        self._cursor = None
        self._is_resumed = True
        self.tally.step = step
        self.tally.has_ended = False
        self.tally.reading = None

    def __iter__(self) -> Generator[T]:
        if self.steps is None and loader_worker() != self._worker:
            raise UsageError(
                "A DataLoader's worker has only a copy of this loop, so every worker and every pass would give the "
                "same rows. Give the DataLoader a loader from prebatch.torch.train, or use num_workers=0."
            )
        start = self.step if self._is_resumed else 0
        batches = _tallied(self.open_at, start, self.tally, self.steps is None)
        self._cursor = None
        self._is_resumed = False
        self._passes.add(batches)
        self._latest_pass = weakref.ref(batches)
        return batches

    def __next__(self) -> T:
        pid = os.getpid()
        lock = self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock())
        with lock:
            cursor = self._cursor or self._training_pass()
            if cursor is None:
                cursor = self._cursor = self.__iter__()
            try:
                return next(cursor)
            except StopIteration:
                raise
            except BaseException:
                self._cursor = None  # Otherwise the next call would look like the end of the data.
                raise

    def __len__(self) -> int:
        if self.steps is None:
            raise TypeError("train never ends, so it has no length")
        return self.steps

    def __bool__(self) -> bool:
        return True

    def stats(self) -> dict[str, Any]:
        """Totals so far. `waiting_fraction` is the share of the loop's time spent waiting for a batch.

        Example:
            loop.stats()["waiting_fraction"]
        """
        return self.tally.stats()

    def close(self) -> None:
        """Stops all reading that the loop has started.

        Example:
            with contextlib.closing(ds.train(256)) as loop:
                batch = next(loop)
        """
        self._cursor = None
        for batches in list(self._passes):
            batches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _training_pass(self) -> Generator[T] | None:
        """The `for` over `train` that this thread is in. `next` takes from it, and so reads nothing a second time."""
        if self.steps is not None or self.tally.thread != id(threading.current_thread()):
            return None
        batches = self._latest_pass() if self._latest_pass else None
        return batches if batches and inspect.getgeneratorstate(batches) == inspect.GEN_SUSPENDED else None


def _following(open_at: Callable[[int], Generator[T]], tally: LoopTally) -> Generator[T]:
    """Endless batches from the loop's step on. It reads anew whenever a state or another pass has moved that step."""
    while True:
        own = object()
        tally.reading = own
        with contextlib.closing(open_at(tally.step)) as batches:
            while tally.reading is own:
                yield next(batches)


def _tallied(open_at: Callable[[int], Generator[T]], start: int, tally: LoopTally, is_training: bool) -> Generator[T]:
    if is_training and consumers.is_lightning():
        consumers.refuse_lightning()
    asked = time.perf_counter()
    pid = os.getpid()
    thread = threading.current_thread()
    own = tally.passes + 1
    tally.passes = own
    tally.thread = id(thread)
    tally.has_ended = False
    with contextlib.closing(_following(open_at, tally) if is_training else open_at(start)) as batches:
        for step, batch in enumerate(batches, start + 1):
            given = time.perf_counter()
            tally.step = tally.step + 1 if is_training else step
            tally.batches += 1
            tally.waiting_seconds += given - asked
            yield batch
            asked = time.perf_counter()
            tally.working_seconds += asked - given
            threads.refuse_fork(pid)
            if tally.passes != own and tally.thread != id(thread):
                raise UsageError(
                    "Another thread began a pass over this loop, so both would get the same rows. Let the threads "
                    "share it by calling next(loop), or give each a loop of its own."
                )
    tally.has_ended = True
