"""The iterable that the adapter returns: a loop with a checkpoint, whose steps a DataLoader's workers can share."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Mapping
from typing import Any, Self

import torch
import torch.utils.data

from prebatch.errors import UsageError
from prebatch.reader import consumers, hosts
from prebatch.reader.loops import Loop, LoopTally
from prebatch.reader.states import LoopOrder, State
from prebatch.storage.session import Traffic
from prebatch.torch import tensors
from prebatch.torch.plan import Host, LoaderPlan

_MAX_WORKERS = 1024
_UNKNOWN: Host = (None, None)
_READS_AHEAD = (
    "A DataLoader with workers, or one that accelerate prepared, reads ahead, so this loader cannot know how many "
    "batches you took"
)
_LOADED_IN_A_PASS = (
    "A state was loaded during a pass of a DataLoader, which had already read ahead from the old step. Begin a new "
    "pass after load_state_dict."
)


@dataclasses.dataclass
class _LoaderState:
    """It is apart from the loader so that no reference cycle keeps threads alive."""

    plan: LoaderPlan
    run: LoopOrder
    steps: int | None
    device: torch.device | None
    host: Host
    follows_rank: bool
    start_step: int
    step: int = 0  # In a worker, that of worker 0.
    is_resumed: bool = False  # In a worker, the next pass starts at `step`, and not where the others start.
    loads: int = 0  # How many states have been loaded.
    is_under_lightning: bool = False  # For a worker that is spawned, and so cannot see who started it.
    # Workers have copies of all else. This has where they start, and then whether each has begun a pass. In
    # training, the mark of worker 0 stands for any pass that reads ahead of the model.
    shared: torch.Tensor = dataclasses.field(
        default_factory=lambda: torch.zeros(1 + _MAX_WORKERS, dtype=torch.int64, device="cpu").share_memory_()
    )

    def known_host(self) -> Host:
        """Asked for each pass, since a loader may be made before `init_process_group`."""
        rank = hosts.torch_rank(environment=not hosts.loader_worker()) if self.follows_rank else None
        return rank or self.host

    def current_host(self) -> tuple[int, int]:
        index, count = self.known_host()
        if count is None:
            hosts.refuse_several_tasks()
        return index or 0, count or 1

    def refuse_inexact_consumers(self) -> None:
        consumers.refuse_stock_trainer()
        consumers.refuse_second_split(self.known_host()[1] or 1)


class Loader(torch.utils.data.IterableDataset):
    """Batches of tensors for a `for` loop, for `next`, or for `DataLoader(loader, batch_size=None)`.

    Example:
        loader = prebatch.torch.train(ds, 256)
        batch = next(loader)
    """

    def __init__(self, plan: LoaderPlan, host: Host, device: torch.device | str | int | None, start_step: int) -> None:
        follows_rank = host == _UNKNOWN
        host = (hosts.torch_rank() or _UNKNOWN) if follows_rank else host
        reader = plan.check((0, 1) if host == _UNKNOWN else host)
        start_step = reader.run.checked_start(start_step)
        self._state = _LoaderState(
            plan, reader.run, reader.steps, tensors.device_of(device), host, follows_rank, start_step
        )
        self._move_to(start_step)
        self._loop = _loop_over(self._state)

    @property
    def step(self) -> int:
        """The number of the next batch, prefetched ones aside."""
        if self._state.shared[1] and not hosts.loader_worker():
            raise UsageError(f"{_READS_AHEAD}. Count the steps, and call state_dict(step=...); or use no DataLoader.")
        return self._state.step

    @property
    def start_step(self) -> int:
        """The step at which it was made."""
        return self._state.start_step

    @property
    def plan(self) -> LoaderPlan:
        """What it reads."""
        return self._state.plan

    @property
    def run(self) -> LoopOrder:
        """What decides the rows of each step."""
        return self._state.run

    @property
    def host(self) -> tuple[int, int]:
        """The `host_index` and `host_count` that a pass would have now."""
        return self._state.current_host()

    @property
    def follows_rank(self) -> bool:
        """Whether it was given no `host_index` and `host_count`."""
        return self._state.follows_rank

    def on_host(self, host_index: int, host_count: int) -> "Loader":
        """A new loader of the same steps, which gives another slice of each."""
        copy = Loader(self.plan, (host_index, host_count), self._state.device, 0)
        copy._state.start_step = self.start_step
        copy._move_to(self.step)
        return copy

    def follow(self, host_index: int, host_count: int) -> None:
        """Takes the data-parallel rank from a trainer, in place of the process's. Host arguments of your own stay."""
        if self.follows_rank:
            self.plan.check((host_index, host_count))
            self._state.host = (host_index, host_count)
            self._state.follows_rank = False

    def set_epoch(self, epoch: int) -> None:
        """Changes nothing, since steps run on through epochs. accelerate calls it on every rank, before it reads."""
        self._state.refuse_inexact_consumers()

    def state_dict(self, step: int | None = None) -> State:
        """Where the loader is, as a few plain values that are equal on every rank.

        Args:
            step: How many batches the model has had, if something reads ahead of it. By default, `loader.step`.

        Example:
            torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "run.pt")
        """
        return self._state.run.state(self.step if step is None else hosts.whole_number("step", step, 0))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a checkpoint of any world size. So does a `for` over `train`; one over `eval` ends.

        Args:
            state: What `state_dict` returned. One of other data, or of another seed or batch size, is refused.

        Example:
            loader.load_state_dict(torch.load("run.pt")["loader"])
        """
        step = self._state.run.step_of(state)
        self._state.loads += 1
        if self._state.shared[1]:  # What has been read ahead of the caller is of the old place.
            self.close()
        if not hosts.loader_worker():
            self._loop.move_to(step)
        self._move_to(step)

    def __iter__(self) -> Generator[Any]:
        self._state.refuse_inexact_consumers()
        if worker := hosts.loader_worker():
            return _in_worker(self._state, *worker)
        batches = self._loop.__iter__()
        return _read_ahead(self._state, batches) if self._state.steps is None and consumers.is_accelerate() else batches

    def __next__(self) -> Any:
        return next(self._loop)

    def __len__(self) -> int:
        return len(self._loop)

    def __bool__(self) -> bool:
        return True

    def stats(self) -> dict[str, Any]:
        """As for the reader's loops. It leaves out what a DataLoader's workers did.

        Example:
            loader.stats()["waiting_fraction"]
        """
        return {**self._loop.stats(), "step": self._state.step}

    def close(self) -> None:
        """Stops all reading that the loader has started in this process.

        Example:
            with contextlib.closing(prebatch.torch.train(ds, 256)) as loader:
                batch = next(loader)
        """
        if not hosts.loader_worker():
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> _LoaderState:
        self._state.refuse_inexact_consumers()
        host = self._state.known_host()
        return dataclasses.replace(self._state, host=host, is_under_lightning=consumers.is_lightning())

    def __setstate__(self, state: _LoaderState) -> None:
        self._state, self._loop = state, _loop_over(state)

    def _move_to(self, step: int) -> None:
        state = self._state
        # In a worker the caller is torchdata's StatefulDataLoader, which gives each a state of its own.
        state.step, state.is_resumed = step, bool(hosts.loader_worker())
        if not state.is_resumed:
            state.shared[0] = step
            state.shared[1:] = 0


def _loop_over(state: _LoaderState) -> Loop[Any]:
    tally = LoopTally()
    return Loop(functools.partial(_in_this_process, state, tally.traffic), tally, state.run, state.steps)


def _in_this_process(state: _LoaderState, traffic: Traffic, _: int) -> Generator[Any]:
    shared = state.shared.numpy()
    if state.steps is not None:
        state.step = 0 if shared[1] else int(shared[0])
        shared[0] = 0
    elif shared[1]:
        raise _second_pass(int(shared[0]))
    shared[1:] = 0
    shared[1] = state.steps is None and consumers.is_accelerate()
    with contextlib.closing(state.plan.steps(state.current_host(), state.step, 1, traffic, state.device)) as steps:
        for batch in steps:
            state.step += 1
            if state.steps is None and not shared[1]:
                shared[0] = state.step
            yield batch
    state.step = 0  # So that a checkpoint made after an evaluation leaves the next one whole.


def _read_ahead(state: _LoaderState, batches: Generator[Any]) -> Generator[Any]:
    """A training pass for accelerate. Loading a state closes it, which must not look like the end of an epoch."""
    loads = state.loads
    yield from batches
    if state.loads != loads:
        raise UsageError(_LOADED_IN_A_PASS)


def _in_worker(state: _LoaderState, worker: int, workers: int) -> Generator[Any]:
    """Every `workers`th step. A DataLoader takes from its workers in turn, which puts the steps back in order."""
    if state.device is not None:
        raise UsageError(
            "A DataLoader's workers cannot use a device. Leave device out, and give the DataLoader pin_memory=True; "
            "or use num_workers=0."
        )
    if state.steps is None and state.is_under_lightning:
        consumers.refuse_lightning()
    if workers > _MAX_WORKERS:
        raise UsageError(f"A DataLoader may have at most {_MAX_WORKERS:,} workers, not {workers:,}.")
    shared = state.shared.numpy()
    is_again = shared[1 + worker]
    shared[1 + worker] = 1
    if not state.is_resumed:
        state.step = 0 if is_again and state.steps is not None else int(shared[0])
        if is_again and state.steps is None and worker == 0:
            raise _second_pass(state.step)
    state.is_resumed = False
    with contextlib.closing(state.plan.steps(state.current_host(), state.step + worker, workers, Traffic())) as steps:
        for batch in steps:
            state.step += workers
            yield batch
            if state.steps is None and not shared[1 + worker]:
                raise UsageError(_LOADED_IN_A_PASS)


def _second_pass(step: int) -> UsageError:
    return UsageError(
        f"{_READS_AHEAD} in the pass that began at step {step:,}, and a second pass would repeat or skip rows. Keep "
        "one iterator for all epochs; or first call loader.load_state_dict(loader.state_dict(step=...)) with the steps "
        "so far; or loop over the loader itself, which goes on."
    )
