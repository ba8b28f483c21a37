"""Applies online ops to batches, on the host or on a device."""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.format.columns import ANY_LENGTH
from prebatch.ops.base import Array, Batch, Context, Op, is_numeric
from prebatch.ops.geometry import Flip
from prebatch.ops.own_size import fill_padding, own_size_columns, run_per_image
from prebatch.ops.steps import Step
from prebatch.ops.warp import group, run_group


class Online:
    """A function from batch to batch, for NumPy arrays or, under `jax.jit` too, for JAX's.

    It equals `device(host(batch))`, except that it passes on columns of strings.
    """

    def __init__(self, steps: Sequence[Step], settings: Context, whole_image: bool) -> None:
        self._settings = settings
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
        for at in range(start, stop):
            run = self._groups[at]
            if run[0].op.host_only and context.xp is not np:
                raise UsageError(f"Op {run[0].text!r} runs only on the host: call .host first, and jit .device.")
            if own_size_columns(batch, context) and not run[0].op.host_only:
                batch = run_per_image(run, batch, context, stack=any(step.op.fixes_size for step in run))
            else:
                batch = run_group(run, batch, context, squeezed=at < self._squeezed_until)
        return batch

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
