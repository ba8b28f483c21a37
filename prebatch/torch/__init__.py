"""Batches as dicts of PyTorch tensors, for any number of ranks and DataLoader workers. See docs/training/pytorch.md."""

import importlib
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Literal

import torch

from prebatch.errors import unknown
from prebatch.ops import Ops
from prebatch.reader import feeds
from prebatch.reader.feeds import Reading
from prebatch.reader.hosts import whole_number
from prebatch.reader.schedules import BatchSize, batch_sizes
from prebatch.reader.source import BatchSource, listed
from prebatch.torch import packed
from prebatch.torch.loader import Loader
from prebatch.torch.plan import LoaderPlan

__all__ = ["Loader", "eval", "paired", "train"]

OpsOn = Literal["host", "device"] | None
Format = Literal["transformers"] | None


def train(
    dataset: BatchSource,
    batch_size: BatchSize,
    *,
    device: torch.device | str | int | None = None,
    seed: int = 0,
    start_step: int = 0,
    host_index: int | None = None,
    host_count: int | None = None,
    columns: Sequence[str] | None = None,
    pad_to: Mapping[str, int] | None = None,
    truncate: bool = False,
    ops: Ops | bool | None = False,
    ops_on: OpsOn = None,
    dtype: torch.dtype | None = None,
    channels_first: bool | Sequence[str] = False,
    format: Format = None,
    threads: int = feeds.THREADS,
) -> Loader:
    """This rank's slice of the endless global batches of `dataset.train`.

    Args:
        dataset: What `prebatch.open` or `prebatch.mix` returned.
        batch_size: The rows of one step, over all ranks; or a schedule, as in `{0: 256, 2000: 1024}`.
        device: Where the tensors go. By default they stay on the CPU.
        seed: Decides the order of the rows, and the draws of the ops.
        start_step: The number of the first batch.
        host_index: By default this process's rank.
        host_count: By default the world size.
        columns: The columns to read; by default, the numeric ones.
        pad_to: One length for each of some columns of lists, as in `{"tokens": 128}`.
        truncate: Whether a list that is longer than its `pad_to` is cut. Otherwise it is an error.
        ops: Ops as `dataset.online` takes them, or True for the recipe's `online`.
        ops_on: "host" or "device". By default they run on a CUDA device, and otherwise on the host.
        dtype: The type of images that are floats, such as `torch.bfloat16`.
        channels_first: True for all images as [..., channels, height, width], or the names of such columns.
        format: "transformers" gives packed rows as the arguments of a causal language model.
        threads: How many threads run the ops.

    Example:
        for batch in prebatch.torch.train(prebatch.open("tokens"), 64, format="transformers"):
            model(**batch).loss.backward()
    """
    reading = Reading(_columns(dataset, columns, format), pad_to, truncate)
    plan = LoaderPlan(
        dataset,
        "train",
        _run(batch_size, seed),
        reading,
        (_chosen(ops),),
        channels_first,
        threads,
        format,
        dtype,
        ops_on,
    )
    return Loader(plan, (host_index, host_count), device, start_step)


def eval(
    dataset: BatchSource,
    batch_size: int,
    *,
    device: torch.device | str | int | None = None,
    seed: int = 0,
    host_index: int | None = None,
    host_count: int | None = None,
    columns: Sequence[str] | None = None,
    pad_to: Mapping[str, int] | None = None,
    truncate: bool = False,
    ops: Ops | bool | None = False,
    ops_on: OpsOn = None,
    dtype: torch.dtype | None = None,
    channels_first: bool | Sequence[str] = False,
    format: Format = None,
    threads: int = feeds.THREADS,
) -> Loader:
    """This rank's slice of the batches of `dataset.eval`. All ranks get as many, and `_mask` marks the real rows.

    Args:
        dataset: What `prebatch.open` or `prebatch.mix` returned.
        batch_size: The rows of one step, over all ranks.
        device: Where the tensors go. By default they stay on the CPU.
        seed: Serves the few ops that stay random in evaluation.
        host_index: By default this process's rank.
        host_count: By default the world size.
        columns: The columns to read; by default, the numeric ones.
        pad_to: One length for each of some columns of lists, as in `{"tokens": 128}`.
        truncate: Whether a list that is longer than its `pad_to` is cut. Otherwise it is an error.
        ops: Ops as `dataset.online` takes them, or True for the recipe's `online`.
        ops_on: "host" or "device". By default they run on a CUDA device, and otherwise on the host.
        dtype: The type of images that are floats, such as `torch.bfloat16`.
        channels_first: True for all images as [..., channels, height, width], or the names of such columns.
        format: "transformers" gives packed rows as the arguments of a causal language model.
        threads: How many threads run the ops.

    Example:
        for batch in prebatch.torch.eval(prebatch.open("built", "validation"), 256, ops=True):
            right += ((model(batch["image"]).argmax(-1) == batch["label"]) & batch["_mask"]).sum()
    """
    reading = Reading(_columns(dataset, columns, format), pad_to, truncate)
    plan = LoaderPlan(
        dataset,
        "eval",
        _run(batch_size, seed),
        reading,
        (_chosen(ops),),
        channels_first,
        threads,
        format,
        dtype,
        ops_on,
    )
    return Loader(plan, (host_index, host_count), device, 0)


def paired(
    dataset: BatchSource,
    batch_size: BatchSize,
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
    ops: Ops | bool | None = False,
    labelled_ops: Ops | bool | None = False,
    ops_on: OpsOn = None,
    dtype: torch.dtype | None = None,
    channels_first: bool | Sequence[str] = False,
    threads: int = feeds.THREADS,
) -> Loader:
    """The (unlabelled, labelled) pairs of `dataset.paired`, with `ops` for the first and `labelled_ops`.

    Args:
        dataset: What `prebatch.open` or `prebatch.mix` returned.
        batch_size: The labelled rows of one step, over all ranks; or a schedule.
        device: Where the tensors go. By default they stay on the CPU.
        unlabelled_multiplier: How many unlabelled rows come with each labelled one.
        seed: Decides the order of the rows, and the draws of the ops.
        start_step: The number of the first batch.
        host_index: By default this process's rank.
        host_count: By default the world size.
        columns: The columns to read; by default, the numeric ones.
        pad_to: One length for each of some columns of lists, as in `{"tokens": 128}`.
        truncate: Whether a list that is longer than its `pad_to` is cut. Otherwise it is an error.
        ops: Ops as `dataset.online` takes them, or True for the recipe's `online`.
        labelled_ops: The same, for the labelled rows.
        ops_on: "host" or "device". By default they run on a CUDA device, and otherwise on the host.
        dtype: The type of images that are floats, such as `torch.bfloat16`.
        channels_first: True for all images as [..., channels, height, width], or the names of such columns.
        threads: How many threads run the ops.

    Example:
        unlabelled, labelled = next(prebatch.torch.paired(ds, 64, unlabelled_multiplier=7, ops=True))
    """
    run = {**_run(batch_size, seed), "unlabelled_multiplier": float(unlabelled_multiplier)}
    reading = Reading(columns, pad_to, truncate)
    plan = LoaderPlan(
        dataset,
        "paired",
        run,
        reading,
        (_chosen(ops), _chosen(labelled_ops)),
        channels_first,
        threads,
        None,
        dtype,
        ops_on,
    )
    return Loader(plan, (host_index, host_count), device, start_step)


def __getattr__(name: str) -> ModuleType:
    """Each trainer's module loads its library, so it is imported only when it is named."""
    if name in ("lightning", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _run(batch_size: BatchSize, seed: int) -> dict[str, Any]:
    return {"batch_size": batch_sizes(batch_size).plain(), "seed": whole_number("seed", seed)}


def _columns(dataset: BatchSource, columns: Sequence[str] | None, format: Format) -> Sequence[str] | None:
    """A format reads the columns that it needs, whatever `columns` says."""
    if format not in (None, "transformers"):
        raise unknown("format", format, ["transformers"])
    if format is None or columns is None:
        return columns
    has_mask = any("loss_mask" in stored.spec for stored in dataset.stored_datasets)
    return [*listed(columns), *packed.COLUMNS, *(["loss_mask"] if has_mask else [])]


def _chosen(ops: Ops | bool | None) -> Ops | None:
    """As the reader takes them: None is the recipe's."""
    if ops is True:
        return None
    if ops is False:
        return ""
    return ops
