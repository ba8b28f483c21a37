"""What a dataset and a mix of datasets have in common: training loops, pairs and online ops."""

import abc
import contextlib
import dataclasses
import math
import operator
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import numpy as np

from prebatch.errors import UsageError
from prebatch.format import objects, order
from prebatch.format.columns import Column, Spec
from prebatch.format.order import Lanes, Window
from prebatch.format.schedule import Schedule
from prebatch.reader import consumers, hosts
from prebatch.reader.batching import Request, Shape
from prebatch.reader.gather import LENGTH_SUFFIX, Batch
from prebatch.reader.loops import Loop, LoopTally
from prebatch.reader.schedules import BatchSize, batch_sizes
from prebatch.reader.states import LoopOrder, OpenSplit, StoredFingerprint
from prebatch.storage.session import Traffic

if TYPE_CHECKING:
    from prebatch.ops import Online, Ops

MAX_PADDED_LENGTH = 1 << 26
_ADDED = ("_index", "_epoch", "_mask", "_source", "_turn")

OF_SPLIT: StoredFingerprint = operator.attrgetter("split_fingerprint")


class LoopOptions(TypedDict, total=False):
    """The arguments that `train`, `eval` and `paired` share."""

    host_index: int | None
    host_count: int | None
    devices: int | None
    columns: Sequence[str] | None
    pad_to: Mapping[str, int] | None
    truncate: bool


@dataclasses.dataclass(frozen=True)
class OpSettings:
    """An op string, and what the dataset tells it."""

    ops: "Ops"
    dialect: str
    roles: Mapping[str, str]
    whole_image: bool
    attributes: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Delivery:
    """What only an adapter asks of a loop."""

    first: int = 0  # Steps to leave out at the start.
    stride: int = 1  # The loop gives one step in this many.
    undecoded: tuple[str, ...] = ()
    allocate: Callable[[int], Any] | None = None  # Gives the memory that rows are gathered into.


class BatchSource(abc.ABC):
    def __init__(self) -> None:
        self._delivery = Delivery()
        self._latest = LoopTally()

    @property
    @abc.abstractmethod
    def spec(self) -> Spec:
        """Each column's `dtype` and the `shape` of one row."""

    @property
    @abc.abstractmethod
    def classes(self) -> list[str] | None:
        """Class names in label order, if there are any."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever the rows or their order may have."""
        return self.fingerprint_before(sys.maxsize)

    @abc.abstractmethod
    def fingerprint_before(self, step: int, stored: StoredFingerprint = OF_SPLIT) -> str:
        """Of all that chooses the rows of the steps below `step`: stored rows, conditions, and the weights so far.

        A state holds it, so a schedule's later stretches must leave it alone. `stored` gives the fingerprint of a
        dataset's stored rows. With no condition, row weights or schedule, the rest must stay as db502f8 hashed it.
        """

    @property
    @abc.abstractmethod
    def stored_datasets(self) -> Sequence[OpenSplit]:
        """The opened splits that it reads."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def eval(self, batch_size: int, **options: Any) -> Loop[Batch]: ...

    @abc.abstractmethod
    def labelled(self) -> "BatchSource": ...

    @abc.abstractmethod
    def op_settings(self, ops: "Ops | None") -> OpSettings:
        """None stands for the recipe's `online`."""

    @property
    @abc.abstractmethod
    def _stored_batch(self) -> int: ...

    @abc.abstractmethod
    def _checked_columns(self, names: Sequence[str] | None) -> list[str]:
        """These columns, or the default ones, once it is certain that they can be read."""

    @abc.abstractmethod
    def _windows(self, layouts: Schedule[Lanes], seed: int, step: int) -> Iterator[Window]:
        """This host's rows in training, from a step on."""

    @abc.abstractmethod
    def _batches(self, windows: Iterator[Window], request: Request, traffic: Traffic) -> Generator[Batch]: ...

    @property
    def specs(self) -> list[Spec]:
        """Every spec that a batch may have. There are several only in a mix whose batches differ in shape."""
        return [self.spec]

    def stats(self) -> dict[str, Any]:
        """The `stats()` of the loop that this object made last.

        Example:
            ds.stats()["waiting_fraction"]
        """
        return self._latest.stats()

    def train(
        self,
        batch_size: BatchSize,
        *,
        seed: int = 0,
        start_step: int = 0,
        host_index: int | None = None,
        host_count: int | None = None,
        devices: int | None = None,
        columns: Sequence[str] | None = None,
        pad_to: Mapping[str, int] | None = None,
        truncate: bool = False,
    ) -> Loop[Batch]:
        """This host's slice of endless shuffled global batches. Resume with the loop's `load_state_dict`.

        Args:
            batch_size: The rows of one step, over all hosts; or a schedule, as in `{0: 256, 2000: 1024}`.
            seed: Decides the order of the rows.
            start_step: The number of the first batch.
            host_index: Which contiguous slice of each global batch this host gets.
            host_count: How many hosts share each global batch.
            devices: Shapes arrays as [devices, rows per device, ...].
            columns: The columns to read; by default, the numeric ones.
            pad_to: One length for each of some columns of lists, as in `{"tokens": 128}`.
            truncate: Whether a list that is longer than its `pad_to` is cut. Otherwise it is an error.

        Example:
            for batch in ds.train(256, seed=0):
                state = step(state, batch["image"], batch["label"])
        """
        sizes = batch_sizes(batch_size)
        # Only the last size is certain to come: a state may yet move the loop past the others.
        last = hosts.layout_for(sizes.values[-1], self._stored_batch, host_index, host_count)
        last_shape = Schedule.of([(0, hosts.batch_shape(last, devices))])
        request = self._request(last_shape, columns, pad_to, truncate, training=True)
        seed = hosts.whole_number("seed", seed)
        run = LoopOrder("train", (self,), sizes, {"seed": seed})
        tally = LoopTally(step=run.checked_start(start_step))
        self._require_rows()
        hosts.warn_of_shared_lanes(last)

        def batches(step: int) -> Generator[Batch]:
            layouts = hosts.layouts_from(step, sizes, last)
            shapes = layouts.since(step).map(lambda lanes: hosts.batch_shape(lanes, devices))
            from_step = dataclasses.replace(request, shapes=shapes)
            return self._batches(self._windows(layouts, seed, step), from_step, tally.traffic)

        return self._loop(batches, tally, run, None, host_count)

    def counters_of_step(self, step: int, batch_size: BatchSize, *, seed: int = 0) -> Batch:
        """The columns that `train` adds to a global batch, such as `_index`, worked out without reading any row.

        Args:
            step: The batch's number, from 0.
            batch_size: The run's, or its whole schedule.
            seed: The run's.

        Example:
            mixed.counters_of_step(41250, 256, seed=0)["_source"]
        """
        layouts = batch_sizes(batch_size).map(lambda size: hosts.layout_for(size, self._stored_batch, 0, 1))
        step = hosts.whole_number("step", step, 0)
        seed = hosts.whole_number("seed", seed)
        self._require_rows()
        size = layouts.at(step).batch_size
        parts: list[Batch] = []
        windows = self._windows(layouts, seed, step)
        count = 0
        while count < size:
            rows, epoch, counters = next(windows)
            parts.append({"_index": rows, "_epoch": np.full(len(rows), epoch, np.int32), **counters})
            count += len(rows)
        return {name: np.concatenate([part[name] for part in parts])[:size] for name in parts[0]}

    def rows_of_step(self, step: int, batch_size: BatchSize, *, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The `_index` and `_epoch` of `counters_of_step`.

        Args:
            step: The batch's number, from 0.
            batch_size: The run's, or its whole schedule.
            seed: The run's.

        Example:
            indices, epochs = ds.rows_of_step(41250, 256, seed=0)
        """
        counters = self.counters_of_step(step, batch_size, seed=seed)
        return counters["_index"], counters["_epoch"]

    def paired(
        self,
        batch_size: BatchSize,
        *,
        unlabelled_multiplier: float = 1.0,
        seed: int = 0,
        start_step: int = 0,
        **options: Unpack[LoopOptions],
    ) -> Loop[tuple[Batch, Batch]]:
        """Endless (unlabelled, labelled) pairs: all rows, and those of `labelled()`.

        Args:
            batch_size: The labelled rows of one step, over all hosts; or a schedule.
            unlabelled_multiplier: How many unlabelled rows come with each labelled one.
            seed: Each stream's own seed follows from it.
            start_step: The number of the first batch.
            options: The other arguments of `train`, from `host_index` on.

        Example:
            unlabelled, labelled = next(ds.paired(64, unlabelled_multiplier=7))
        """
        labelled_sizes = batch_sizes(batch_size)
        unlabelled_sizes = labelled_sizes.map(lambda size: unlabelled_size(size, unlabelled_multiplier))
        sizes = unlabelled_sizes, labelled_sizes
        sides = [side.for_adapter(**vars(self._delivery)) for side in (self, self.labelled())]
        seed = hosts.whole_number("seed", seed)
        settings = {"seed": seed, "unlabelled_multiplier": float(unlabelled_multiplier)}
        run = LoopOrder("paired", tuple(sides), labelled_sizes, settings)
        tally = LoopTally(step=run.checked_start(start_step))
        self._latest = tally
        loops = [
            side.train(size, seed=own_seed, **options)
            for side, size, own_seed in zip(sides, sizes, pair_seeds(seed), strict=True)
        ]

        def open_at(step: int) -> Generator[tuple[Batch, Batch]]:
            for loop in loops:
                loop.tally.traffic = tally.traffic
            first, second = (loop.open_at(step) for loop in loops)
            with contextlib.closing(first), contextlib.closing(second):
                yield from zip(first, second, strict=True)

        return Loop(open_at, tally, run)

    def online(
        self, ops: "Ops | None" = None, *, training: bool, seed: int = 0, threads: int | None = None
    ) -> "Online":
        """A function from batch to batch that applies ops.

        Args:
            ops: A string, a list of strings and functions, or a dict of those for views. By default, the recipe's
                `online` for this split.
            training: Turns the random ops on.
            seed: Seeds them.
            threads: The most that the compiled kernels use.

        Example:
            augment = ds.online("inception_crop|resize(224)|flip_lr|-1_to_1", training=True)
            batch = augment(next(ds.train(256)))
        """
        from prebatch.ops import online

        settings = self.op_settings(ops)
        return online(
            settings.ops,
            dialect=settings.dialect,
            training=training,
            seed=seed,
            roles=settings.roles,
            shapes={name: column.shape for name, column in self.spec.items()},
            whole_image=settings.whole_image,
            attributes=settings.attributes,
            classes=len(self.classes) if self.classes else None,
            threads=threads,
        )

    def for_adapter(self, **delivery: Any) -> Self:
        """The same rows, for loops that an adapter runs ahead of its caller. See `Delivery` for the options."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _delivery=Delivery(**delivery))
        return copy

    def report(self, tally: LoopTally) -> None:
        """Has `stats()` tell of an adapter's loop."""
        self._latest = tally

    def chosen_columns(
        self, columns: Sequence[str] | None, pad_to: Mapping[str, int] | None, *, may_be_empty: bool = False
    ) -> tuple[tuple[str, ...], dict[str, int]]:
        """The columns that these arguments of `train` ask for, and the lengths of those that are padded."""
        if not isinstance(pad_to, Mapping | None):
            raise UsageError(f"pad_to takes columns and their lengths, as in {{'tokens': 128}}, not {pad_to!r}.")
        padded = self._checked_columns(list(pad_to or ()))
        if columns is not None:
            added = {*_ADDED, *(name + LENGTH_SUFFIX for name in padded)}
            columns = [name for name in listed(columns) if name not in added]
        names = tuple(dict.fromkeys([*self._checked_columns(columns), *padded]))
        spec = self.spec
        if columns is None and not names and not may_be_empty:
            described = ", ".join(f"{name} ({column})" for name, column in list(spec.items())[:20])
            raise UsageError(
                f"Batches hold the numeric columns by default, and {self!r} has none. Pass columns=[...] to choose "
                f"from {described}."
            )
        lengths = {name: _length(name, spec[name], length) for name, length in (pad_to or {}).items()}
        if asked := [lengths[name] for name in lengths if spec[name].role == objects.BOXES]:
            with_boxes = [name for name in names if spec[name].is_list and objects.goes_with_boxes(spec[name])]
            lengths = dict.fromkeys(with_boxes, asked[0]) | lengths
        for name in lengths:
            if name + LENGTH_SUFFIX in names:
                raise UsageError(
                    f"Padding {name!r} adds {name + LENGTH_SUFFIX!r}, which is a stored column too. "
                    "Leave the stored one out with columns=."
                )
        return names, lengths

    def blank_counters(self, training: bool) -> Batch:
        """The columns that a loop adds, for one row of padding."""
        kind = {"_epoch": np.zeros(1, np.int32)} if training else {"_mask": np.zeros(1, bool)}
        return {"_index": np.full(1, -1, np.int64), **kind}

    def _require_rows(self) -> None:
        if not len(self):
            raise UsageError(f"{self!r} has no rows to train on.")

    def _request(
        self,
        shapes: Schedule[Shape],
        columns: Sequence[str] | None,
        pad_to: Mapping[str, int] | None,
        truncate: bool,
        training: bool,
    ) -> Request:
        names, lengths = self.chosen_columns(columns, pad_to)
        delivery = self._delivery
        return Request(
            names,
            shapes,
            training,
            delivery.stride,
            pad=lengths,
            truncate=bool(truncate),
            undecoded=delivery.undecoded,
            allocate=delivery.allocate,
        )

    def _loop(
        self,
        batches: Callable[[int], Generator[Batch]],
        tally: LoopTally,
        run: LoopOrder,
        steps: int | None,
        host_count: int | None,
    ) -> Loop[Batch]:
        def open_at(step: int) -> Generator[Batch]:
            if host_count is None:  # The loop may have been made before the ranks or workers were.
                hosts.refuse_several_readers()
            consumers.refuse_second_split(host_count or 1)
            return batches(step + self._delivery.first)

        self._latest = tally
        return Loop(open_at, tally, run, steps)


def listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def unlabelled_size(batch_size: int, multiplier: float) -> int:
    size = int(batch_size * multiplier + 1e-9)  # 100 * 0.29 is just under 29.
    if size < 1:
        raise UsageError(f"unlabelled_multiplier {multiplier} leaves no rows of {batch_size}.")
    return size


def pair_seeds(seed: int) -> tuple[int, int]:
    """The seeds of the unlabelled and the labelled stream. With one seed, equal splits would pair rows alike."""
    return order.derive(seed, 0), order.derive(seed, 1)


def _length(name: str, column: Column, value: Any) -> int:
    if not column.is_list:
        raise UsageError(f"pad_to is for columns of lists that vary in length, and {name!r} is {column}.")
    most = MAX_PADDED_LENGTH // math.prod(column.shape[1:])
    length = hosts.whole_number(f"The length of {name!r} in pad_to", value, 1)
    if length > most:
        raise UsageError(f"pad_to gives {name!r} the length {length:,}; the limit is {most:,}.")
    return length
