"""Batches as globally sharded `jax.Array`s, sent to the devices ahead of the step. See docs/jax.md."""

import contextlib
import copy
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import jax

from prebatch import threads as background
from prebatch.errors import UsageError
from prebatch.format import codecs
from prebatch.jax.placement import Placement, Share
from prebatch.ops.base import is_numeric
from prebatch.reader import feeds, hosts
from prebatch.reader.dataset import Dataset
from prebatch.reader.feeds import Feed
from prebatch.reader.loops import Loop, Tally

__all__ = ["DeviceLoop", "eval", "paired", "train"]

T = TypeVar("T")
DeviceBatch = dict[str, jax.Array]


class DeviceLoop(Loop[T]):
    """A `Loop` whose batches are on the devices. Call `augment` on each, inside the jitted step."""

    def __init__(
        self, open_at: Callable[[int], Generator[T]], tally: Tally, steps: int | None, augment: Callable[[T], T]
    ) -> None:
        super().__init__(open_at, tally, steps)
        self.augment = augment


def train(
    dataset: Dataset,
    batch_size: int,
    sharding: jax.sharding.NamedSharding,
    *,
    seed: int = 0,
    start_step: int = 0,
    columns: Sequence[str] | None = None,
    ops: str | None = None,
    threads: int = feeds.THREADS,
) -> DeviceLoop[DeviceBatch]:
    """The global batches of `dataset.train`. `ops` defaults to the recipe's `online`; `seed` seeds them too."""
    feed = Feed.of(dataset, columns, ops, True, seed)

    def read(source: Dataset, share: Share, step: int) -> Loop[Any]:
        return source.train(batch_size, seed=seed, start_step=step, columns=feed.columns, **share._asdict())

    return _loop(dataset, read, [feed], Placement(sharding, batch_size), start_step, threads)


def eval(
    dataset: Dataset,
    batch_size: int,
    sharding: jax.sharding.NamedSharding,
    *,
    seed: int = 0,
    columns: Sequence[str] | None = None,
    ops: str | None = None,
    threads: int = feeds.THREADS,
) -> DeviceLoop[DeviceBatch]:
    """The global batches of `dataset.eval`. `seed` serves the few ops that stay random in evaluation."""
    feed = Feed.of(dataset, columns, ops, False, seed)

    def read(source: Dataset, share: Share, _: int) -> Loop[Any]:
        return source.eval(batch_size, columns=feed.columns, **share._asdict())

    return _loop(dataset, read, [feed], Placement(sharding, batch_size), 0, threads)


def paired(
    dataset: Dataset,
    batch_size: int,
    sharding: jax.sharding.NamedSharding,
    *,
    unlabelled_multiplier: float = 1.0,
    seed: int = 0,
    start_step: int = 0,
    columns: Sequence[str] | None = None,
    ops: str | None = None,
    labelled_ops: str | None = None,
    threads: int = feeds.THREADS,
) -> DeviceLoop[tuple[DeviceBatch, DeviceBatch]]:
    """The (unlabelled, labelled) pairs of `dataset.paired`, with `ops` for the first and `labelled_ops`."""
    placement = Placement(sharding, batch_size)
    both = Feed.pair(dataset, columns, ops, labelled_ops, True, seed)

    def read(source: Dataset, share: Share, step: int) -> Loop[Any]:
        return source.paired(
            batch_size,
            unlabelled_multiplier=unlabelled_multiplier,
            seed=seed,
            start_step=step,
            columns=feeds.columns_of(both),
            **share._asdict(),
        )

    # Reads nothing: it checks that the unlabelled rows, too, divide among the devices.
    dataset.paired(
        batch_size, unlabelled_multiplier=unlabelled_multiplier, host_index=0, host_count=1, devices=placement.blocks
    )
    return _loop(dataset, read, both, placement, start_step, threads)


def _loop(
    dataset: Dataset,
    read: Callable[[Dataset, Share, int], Loop[Any]],
    sides: Sequence[Feed],
    placement: Placement,
    start_step: int,
    threads: int,
) -> DeviceLoop[Any]:
    """A step is one batch for one of `sides`, or a tuple of batches for several."""
    threads = hosts.whole_number("threads", threads, 1)
    for feed in sides:
        _check_columns(dataset, feed)
    has_host_work = not all(is_numeric(values) for feed in sides for values in feed.blank.values())

    def split(step: Any) -> Any:
        return step if len(sides) > 1 else (step,)

    def joined(batches: Sequence[Any]) -> Any:
        return tuple(batches) if len(sides) > 1 else batches[0]

    def on_host(by_share: Sequence[Any]) -> list[list[Any]]:
        return [[feed.online.host(split(step)[at]) for step in by_share] for at, feed in enumerate(sides)]

    def put(by_side: Sequence[Any]) -> Any:
        return joined([placement.put(parts) for parts in by_side])

    def augment(step: Any) -> Any:
        return joined([feed.online.device(batch) for feed, batch in zip(sides, split(step), strict=True)])

    def open_at(step: int) -> Generator[Any]:
        # The caller's thread is the one that waits for the readers, so Ctrl-C can interrupt a stalled download.
        with contextlib.ExitStack() as stack:
            readers = [read(source, share, step) for share in placement.shares]
            for reader in readers:
                reader.tally.traffic = tally.traffic
            steps = zip(*(stack.enter_context(contextlib.closing(iter(reader))) for reader in readers), strict=True)
            ready: Any = map(on_host, steps)
            if has_host_work:
                ready = stack.enter_context(contextlib.closing(background.mapped(on_host, steps, threads)))
            yield from background.mapped(put, ready, 1)

    source = copy.copy(dataset)  # Its readers run ahead, so `dataset.stats()` should not report them.
    first = read(source, placement.shares[0], start_step)  # Making one checks the arguments now.
    dataset._latest = tally = Tally(step=first.step)
    return DeviceLoop(open_at, tally, first.steps, augment)


def _check_columns(dataset: Dataset, feed: Feed) -> None:
    for name in feed.columns:
        column = dataset.spec[name]
        if not (column.is_numeric or column.codec == codecs.ORIGINAL or name == "text"):
            raise UsageError(
                f"Column {name!r} is {column}, which a device cannot hold. Leave it out; `_index` identifies each row."
            )
    feed.online.host(feed.blank)  # Raises if images would keep their own sizes.
