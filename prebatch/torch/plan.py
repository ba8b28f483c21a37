"""What a loader reads, as plain data, so that it reaches a DataLoader's worker that is spawned."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from prebatch import threads
from prebatch.errors import UsageError, unknown
from prebatch.ops import Ops
from prebatch.ops.base import is_numeric
from prebatch.ops.canvas import is_own_size
from prebatch.reader import feeds, hosts
from prebatch.reader.feeds import Feed, Reading
from prebatch.reader.loops import Loop
from prebatch.reader.source import BatchSource
from prebatch.storage.session import Traffic
from prebatch.torch import packed, tensors

Host = tuple[int | None, int | None]  # The reader's `host_index` and `host_count`.


@dataclasses.dataclass(frozen=True)
class LoaderPlan:
    source: BatchSource
    method: str  # "train", "eval" or "paired".
    run: dict[str, Any]  # The arguments that decide which rows a step has, and so belong in a checkpoint.
    reading: Reading
    ops: tuple[Ops | None, ...]  # For each batch of a step.
    channels_first: bool | Sequence[str]
    threads: int
    format: str | None = None  # "transformers", for packed rows as a model's arguments.
    dtype: torch.dtype | None = None
    ops_on: str | None = None  # "host" or "device". By default the device, if it is CUDA's.

    def check(self, host: Host) -> Loop[Any]:
        """Raises for any bad argument, and reads nothing. Returns the reader's loop."""
        hosts.whole_number("threads", self.threads, 1)
        if self.dtype is not None and not (isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point):
            raise UsageError(f"dtype must be a type of floats, such as torch.bfloat16, not {self.dtype!r}.")
        if self.ops_on not in (None, "host", "device"):
            raise unknown("ops_on", self.ops_on, ["host", "device"])
        sides = self._feeds()
        self._moved(sides)
        if self.format and not all(name in sides[0].blank for name in packed.COLUMNS):
            raise UsageError(
                f"format={self.format!r} is for the packed rows of the documents recipe, and {self.source!r} lacks "
                "`tokens` and `segment_ids`. Leave format out."
            )
        return self._loop(sides, host, 0, 1)

    def steps(
        self, host: Host, first: int, stride: int, traffic: Traffic, device: torch.device | None = None
    ) -> Generator[Any]:
        """Steps `first`, `first + stride` and so on, as tensors on the device or, with none, on the CPU."""
        sides = self._feeds()
        is_split = self._has_ops_on_device(sides, device)
        undecoded = feeds.packed_columns(sides) if is_split else {}
        ways = [
            tensors.Finishing(feed, moved, self.dtype, undecoded)
            for feed, moved in zip(sides, self._moved(sides), strict=True)
        ]

        def of_each(method: Callable[..., Any], step: Any, *arguments: Any) -> Any:
            if len(ways) == 1:
                return method(ways[0], step, *arguments)
            return tuple(method(way, batch, *arguments) for way, batch in zip(ways, step, strict=True))

        def on_host(step: Any) -> Any:
            if self.format:
                inputs = ways[0].presented(tensors.from_arrays(packed.model_inputs(sides[0].all_ops(step))))
                return inputs | packed.isolation(inputs["position_ids"])
            return of_each(tensors.Finishing.before_transfer if is_split else tensors.Finishing.on_host, step)

        def on_device(step: Any, device: torch.device) -> Any:
            return of_each(tensors.Finishing.after_transfer, step, device) if is_split else step

        has_work = self.format or any(feed.online.has_host_work if is_split else feed.ops for feed in sides)
        allocate = None if has_work else tensors.allocator(device)
        loop = self._loop(sides, host, first, stride, undecoded=tuple(undecoded), allocate=allocate)
        loop.tally.traffic = traffic
        with contextlib.closing(iter(loop)) as steps, contextlib.ExitStack() as stack:
            ready: Iterator[Any] = map(on_host, steps)
            if has_work:
                ready = stack.enter_context(contextlib.closing(threads.mapped(on_host, steps, self.threads)))
            yield from tensors.sent(ready, device or tensors.CPU, on_device) if device or is_split else ready

    def _has_ops_on_device(self, sides: Sequence[Feed], device: torch.device | None) -> bool:
        """Text and images that never get one size are finished on the host."""
        wanted = self.ops_on == "device" or (self.ops_on is None and device is not None and device.type == "cuda")
        if not wanted or self.format or any(feed.online.has("expand_projection") for feed in sides):
            return False
        return not any(is_own_size(values) for feed in sides for values in feed.all_ops(feed.blank).values())

    def _feeds(self) -> tuple[Feed, ...]:
        training = self.method != "eval"
        seed = self.run["seed"]
        if self.method == "paired":
            return Feed.pair(self.source, self.reading, self.ops[0], self.ops[1], training, seed)
        return (Feed.of(self.source, self.reading, self.ops[0], training, seed),)

    def _loop(self, sides: Sequence[Feed], host: Host, first: int, stride: int, **delivery: Any) -> Loop[Any]:
        options = {**self.run, **feeds.arguments(sides), "host_index": host[0], "host_count": host[1]}
        if self.method == "eval":
            del options["seed"]
        return getattr(self.source.for_adapter(first=first, stride=stride, **delivery), self.method)(**options)

    def _moved(self, sides: Sequence[Feed]) -> list[list[str]]:
        """For each side, the columns whose channels come first."""
        result = []
        for feed in sides:
            blank = feed.all_ops(feed.blank)
            axes = {
                name: values.ndim - 1 if is_numeric(values) else getattr(values[0], "ndim", 0)
                for name, values in blank.items()
            }
            if isinstance(self.channels_first, bool):
                names = [name for name in feed.images if self.channels_first and axes.get(name, 0) >= 3]
            else:
                names = [self.channels_first] if isinstance(self.channels_first, str) else list(self.channels_first)
            for name in names:
                if name not in axes:
                    raise unknown("column", name, axes)
                if axes[name] < 3:
                    raise UsageError(f"channels_first names {name!r}, whose rows are not [height, width, channels].")
            if self.channels_first and not names:
                raise UsageError(
                    "channels_first finds no image of [height, width, channels]. Name the columns, as in "
                    "channels_first=['photo']."
                )
            result.append(list(dict.fromkeys(names)))
        return result
