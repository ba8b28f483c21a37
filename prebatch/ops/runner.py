"""Applies online ops to batches, on the host or on a device."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.format.columns import ANY_LENGTH
from prebatch.ops.base import Array, Batch, Context, Op, is_numeric
from prebatch.ops.fuse import first_pass, run_pass
from prebatch.ops.geometry import Flip
from prebatch.ops.own_size import fill_padding, own_size_columns, run_per_image
from prebatch.ops.scaling import Normalize
from prebatch.ops.steps import Step
from prebatch.ops.warp import group


class Online:
    """A function from batch to batch, for NumPy arrays or, under `jax.jit` too, for JAX's.

    It equals `device(host(batch))`, except that it passes on columns of strings.
    """

    def __init__(self, steps: Sequence[Step], settings: Context, whole_image: bool, threads: int) -> None:
        self._settings = settings
        self._threads = threads
        self._rescaler = next((step for step in steps if step.op.rescales), None)
        self._groups = group(steps)
        self._squeezed_until = self._through_first(lambda op: op.geometric and not isinstance(op, Flip))
        if not whole_image:
            self._squeezed_until = 0
        self._own_size_until = self._through_first(lambda op: op.fixes_size)
        on_host = [at + 1 for at, run in enumerate(self._groups) if run[0].op.host_only]
        if any(ANY_LENGTH in settings.shapes.get(name, ()) for name in settings.roles):
            on_host.append(self._own_size_until)
        self._host_until = max(on_host, default=0)

    def __call__(self, batch: Mapping[str, Array]) -> Batch:
        return self._run(batch, 0, len(self._groups))

    def host(self, batch: Mapping[str, Array]) -> Batch:
        """Runs the ops that need strings or images of many sizes, and keeps what a device can hold."""
        result = self._run(batch, 0, self._host_until)
        for name in own_size_columns(result, self._settings):
            raise UsageError(f"{name!r} is kept at its own size. Add an op that crops or resizes it to one size.")
        return {name: value for name, value in result.items() if is_numeric(value)}

    def device(self, batch: Mapping[str, Array]) -> Batch:
        """Runs the rest, on what `host` returned. It can be jitted."""
        return self._run(batch, self._host_until, len(self._groups))

    def _through_first(self, test: Callable[[Op], bool]) -> int:
        """How many groups there are up to and including the first with such an op."""
        found = (at + 1 for at, run in enumerate(self._groups) if any(test(step.op) for step in run))
        return next(found, len(self._groups))

    def _run(self, given: Mapping[str, Array], start: int, stop: int) -> Batch:
        if not isinstance(given, Mapping):
            raise UsageError(f"Online ops take one batch, a dict of arrays, not a {type(given).__name__}.")
        batch = dict(given)
        if start == stop:
            return batch
        context = dataclasses.replace(self._context(batch), given=tuple(batch.values()))
        if own_size_columns(batch, context):
            leading = [step for run in self._groups[: self._own_size_until] for step in run]
            batch = fill_padding(leading, batch, context)
        if start == 0:
            self._check_units(batch, context)
        while start < stop:
            groups = first_pass(self._groups[start:stop])
            first = groups[0][0]
            if first.op.host_only and context.xp is not np:
                raise UsageError(f"Op {first.text!r} runs only on the host: call .host first, and jit .device.")
            if not first.op.host_only and own_size_columns(batch, context):
                stack = any(step.op.fixes_size for run in groups for step in run)
                alone = functools.partial(run_pass, groups, squeezed=False, threads=1)
                batch = run_per_image(alone, batch, context, stack)
            else:
                batch = run_pass(groups, batch, context, start < self._squeezed_until, self._threads)
            start += len(groups)
        return batch

    def _check_units(self, batch: Batch, context: Context) -> None:
        """Published means are nearly always for pixels in 0..1. Used on 0..255, they would spoil a run in silence."""
        step = self._rescaler
        if step and isinstance(step.op, Normalize) and step.op.is_for_fractions:
            for name in context.columns(batch, "image"):
                if getattr(batch[name], "dtype", None) in (np.uint8, object):
                    raise UsageError(
                        f"Op {step.text!r} has numbers for pixels in 0..1, but {name!r} is in 0..255. "
                        "Put 0_to_1 before it (video_from_tfds in the isa dialect), or multiply its numbers by 255."
                    )

    def _context(self, batch: Batch) -> Context:
        xp, index = _namespace(batch), batch.get("_index")
        if index is None:
            rows = self._rows(batch)
            index = np.arange(math.prod(rows), dtype=np.int32).reshape(rows)
        epoch = batch.get("_epoch", 0)
        return dataclasses.replace(self._settings, xp=xp, rows=np.shape(index), index=index, epoch=epoch)

    def _rows(self, batch: Batch) -> tuple[int, ...]:
        """The leading shape of a batch that was made by hand."""
        shapes = self._settings.shapes
        for name in sorted(batch.keys() & shapes.keys(), key=lambda name: (name in self._settings.roles, name)):
            shape = np.shape(batch[name])
            return shape[: len(shape) - len(shapes[name])] if is_numeric(batch[name]) else shape
        return next((np.shape(value)[:1] for value in batch.values()), ())


def _namespace(batch: Batch) -> Any:
    jax = sys.modules.get("jax")
    if jax is not None and any(isinstance(value, jax.Array) for value in batch.values()):
        return jax.numpy
    return np
