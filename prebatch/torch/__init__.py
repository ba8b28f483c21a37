"""Batches as dicts of PyTorch tensors, for any number of ranks and DataLoader workers. See docs/training/pytorch.md."""

from collections.abc import Mapping, Sequence

import torch

from prebatch.reader import feeds
from prebatch.reader.feeds import Reading
from prebatch.reader.hosts import whole_number
from prebatch.reader.source import Source
from prebatch.torch.loader import Loader
from prebatch.torch.plan import Plan

__all__ = ["Loader", "eval", "paired", "train"]

Ops = str | bool | None


def train(
    dataset: Source,
    batch_size: int,
    *,
    device: torch.device | str | int | None = None,
    seed: int = 0,
    start_step: int = 0,
    host_index: int | None = None,
    host_count: int | None = None,
    columns: Sequence[str] | None = None,
    pad_to: Mapping[str, int] | None = None,
    truncate: bool = False,
    ops: Ops = False,
    channels_first: bool | Sequence[str] = False,
    threads: int = feeds.THREADS,
) -> Loader:
    """This rank's slice of the endless global batches of `dataset.train`.

    `ops` is an op string, or True for the recipe's `online`; `seed` seeds them too.
    """
    reading = Reading(columns, pad_to, truncate)
    plan = Plan(dataset, "train", _run(batch_size, seed), reading, (_text(ops),), channels_first, threads)
    return Loader(plan, (host_index, host_count), device, start_step)


def eval(
    dataset: Source,
    batch_size: int,
    *,
    device: torch.device | str | int | None = None,
    seed: int = 0,
    host_index: int | None = None,
    host_count: int | None = None,
    columns: Sequence[str] | None = None,
    pad_to: Mapping[str, int] | None = None,
    truncate: bool = False,
    ops: Ops = False,
    channels_first: bool | Sequence[str] = False,
    threads: int = feeds.THREADS,
) -> Loader:
    """This rank's slice of the batches of `dataset.eval`. All ranks get as many; `_mask` marks real rows."""
    reading = Reading(columns, pad_to, truncate)
    plan = Plan(dataset, "eval", _run(batch_size, seed), reading, (_text(ops),), channels_first, threads)
    return Loader(plan, (host_index, host_count), device, 0)


def paired(
    dataset: Source,
    batch_size: int,
    *,
    device: torch.device | str | int | None = None,
    unlabelled_multiplier: float = 1.0,
    seed: int = 0,
    start_step: int = 0,
    host_index: int | None = None,
    host_count: int | None = None,
    columns: Sequence[str] | None = None,
    pad_to: Mapping[str, int] | None = None,
    truncate: bool = False,
    ops: Ops = False,
    labelled_ops: Ops = False,
    channels_first: bool | Sequence[str] = False,
    threads: int = feeds.THREADS,
) -> Loader:
    """The (unlabelled, labelled) pairs of `dataset.paired`, with `ops` for the first and `labelled_ops`."""
    run = {**_run(batch_size, seed), "unlabelled_multiplier": float(unlabelled_multiplier)}
    reading = Reading(columns, pad_to, truncate)
    plan = Plan(dataset, "paired", run, reading, (_text(ops), _text(labelled_ops)), channels_first, threads)
    return Loader(plan, (host_index, host_count), device, start_step)


def _run(batch_size: int, seed: int) -> dict[str, int]:
    """As Python's own numbers, which `torch.load` reads by default."""
    return {"batch_size": whole_number("batch_size", batch_size, 1), "seed": whole_number("seed", seed)}


def _text(ops: Ops) -> str | None:
    """As the reader takes them: None is the recipe's."""
    return None if ops is True else "" if ops is False else ops
