"""Runs one list of steps on a batch, on the host or on a device."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from prebatch.errors import UsageError
from prebatch.format.columns import ANY_LENGTH
from prebatch.format.objects import BOX_MASKS, kind_of
from prebatch.ops import object_lists, objects
from prebatch.ops.base import Array, Batch, Context, Op, is_numeric, to_bytes
from prebatch.ops.canvas import ROLES, added_roles, pictures_of
from prebatch.ops.colour import Standardize
from prebatch.ops.functions import EachExample
from prebatch.ops.fuse import Groups, resampling_length, run_pass
from prebatch.ops.geometry import Flip
from prebatch.ops.libraries import backend_of
from prebatch.ops.own_size import fill_padding, own_size_columns, run_per_image
from prebatch.ops.ranges import PixelRange
from prebatch.ops.scaling import Scaling, check_floats, check_kept_range, composed
from prebatch.ops.steps import Step
from prebatch.ops.warp import group

_TURN_SPREAD = 0x4F1BBCDD  # 2^31 over the golden ratio, and odd.


class Chain:
    """`all` is `device` after `host`. The steps are in groups: a run of crops, flips and resizes is one."""

    def __init__(self, steps: Sequence[Step], settings: Context, whole_image: bool, threads: int) -> None:
        self.steps = tuple(steps)
        self._settings = settings
        self._threads = threads
        self._groups = group(steps)
        self._squeezed_until = self._through_first(lambda op: op.reframes) if whole_image else 0
        self._own_size_until = self._through_first(lambda op: op.fixes_size)
        on_host = [at + 1 for at, run in enumerate(self._groups) if run[0].op.host_only]
        self._geometry_ends = _ends_of_geometry(self._groups)
        self._geometry_until = max(self._geometry_ends, default=0)
        varying = {
            kind_of(role) for name, role in settings.roles.items() if ANY_LENGTH in settings.shapes.get(name, ())
        }
        if varying.intersection(ROLES):
            on_host.append(self._own_size_until)
        if BOX_MASKS in varying:
            on_host.append(self._geometry_until)
        self._host_until = max(on_host, default=0)

    @property
    def has_host_work(self) -> bool:
        return self._host_until > 0

    @property
    def image_names(self) -> list[str]:
        return [name for name, role in self._settings.roles.items() if role == "image"]

    @property
    def picture_names(self) -> list[str]:
        return [name for name, role in self._settings.roles.items() if role in ROLES]

    def images(self, batch: Batch) -> list[str]:
        return self._settings.columns(batch, "image")

    def pictures(self, batch: Batch) -> list[str]:
        """The batch's images, masks and depth maps."""
        return pictures_of(batch, self._context(batch), ROLES)

    def of_objects(self, batch: Batch) -> list[str]:
        """The batch's boxes and points, and what belongs to them."""
        return objects.with_lengths(batch, self._settings)

    def roles(self, result: Batch) -> dict[str, str]:
        context = self._context(result)
        return {name: context.roles[name] for name in pictures_of(result, context, ROLES)}

    def as_levels(self, name: str, pixels: np.ndarray) -> np.ndarray:
        """Undoes the scaling of an image that the steps made."""
        last = self.steps[-1].op.range_after(self.steps[-1].pixels, "") if self.steps else PixelRange()
        scale = last.span / 255
        shift = last.black
        if last.is_normalized:
            if any(isinstance(step.op, Standardize) for step in self.steps):
                return pixels
            scalings = [step for step in self.steps if isinstance(step.op, Scaling)]
            channels = 1 if len(self._settings.shapes.get(name, ())) == 2 else pixels.shape[-1]
            context = dataclasses.replace(self._settings, unknown_range={name: pixels.dtype})
            scale, shift = composed(scalings, name, channels, context)
        levels = (pixels - shift) / scale
        return levels if levels.max() < 1.01 else to_bytes(np, levels)  # Floats may have been stored in 0..1.

    def all(self, batch: Batch) -> Batch:
        return self._run(batch, 0, len(self._groups))

    def host(self, batch: Batch) -> Batch:
        return self._run(batch, 0, self._host_until)

    def device(self, batch: Batch) -> Batch:
        return self._run(batch, self._host_until, len(self._groups))

    def _through_first(self, test: Callable[[Op], bool]) -> int:
        """How many groups there are up to and including the first with such an op."""
        ends = (at + 1 for at, run in enumerate(self._groups) if any(test(step.op) for step in run))
        return next(ends, len(self._groups))

    def _run(self, batch: Batch, start: int, stop: int) -> Batch:
        if not self._groups:
            return batch
        context = self._resumed(batch, start)
        if own_size_columns(batch, context):
            leading = [step for run in self._groups[: self._own_size_until] for step in run]
            batch = fill_padding(leading, batch, context)
        while start < stop:
            first = self._groups[start][0]
            if first.op.host_only and context.xp is not np:
                raise UsageError(f"Op {first.text!r} runs only on the host: call .host first, and then .device.")
            may_move = start < self._geometry_until and not first.op.host_only
            batch, count = (self._pass_with_objects if may_move else self._pass)(batch, context, start, stop)
            start += count
            if isinstance(first.op, EachExample):
                context = self._resumed(batch, start)
        return batch

    def _pass(self, batch: Batch, context: Context, start: int, stop: int) -> tuple[Batch, int]:
        """Runs the groups from `start` that go together, and counts them."""
        groups = self._groups[start:stop]
        is_own_size = bool(own_size_columns(batch, context))
        squeezed = start < self._squeezed_until
        has_loose_masks = start < self._geometry_until and objects.own_size_masks(batch, context)
        if groups[0][0].op.host_only or not (is_own_size or has_loose_masks):
            return run_pass(groups, batch, context, squeezed, self._threads)
        groups = groups[: max(resampling_length(groups), 1)]
        stack = not is_own_size or any(step.op.fixes_size for run in groups for step in run)
        alone = functools.partial(_alone, groups, squeezed and not is_own_size)
        return run_per_image(alone, batch, context, stack), len(groups)

    def _pass_with_objects(self, batch: Batch, context: Context, start: int, stop: int) -> tuple[Batch, int]:
        before = [step for run in self._groups[:start] for step in run]
        ahead = [step for run in self._groups[start:] for step in run]
        moving = next(step for step in ahead if step.op.geometric)
        lists = object_lists.ragged_columns(batch, context)
        with moving.named():
            flips = context.training and any(isinstance(step.op, Flip) for step in ahead)
            objects.check_roles(batch, context, flips)
            batch = object_lists.padded(batch, lists)
            if not any(step.op.geometric for step in before):
                objects.check_values(batch, context)
        batch, count = self._pass(batch, context, start, stop)
        if not any(start < end <= start + count for end in self._geometry_ends):
            return object_lists.unpadded(batch, lists, context), count
        with moving.named():
            batch = object_lists.unpadded(object_lists.without_empty_boxes(batch, context), lists, context)
        return batch if own_size_columns(batch, context) else object_lists.with_stacked_masks(batch, context), count

    def _resumed(self, batch: Batch, start: int) -> Context:
        """The context for a batch that comes from outside: from the reader, from `host` or from a user's function."""
        context = self._context(batch)
        done = [step.op for run in self._groups[:start] for step in run]
        if done and not isinstance(done[-1], EachExample) and any(op.geometric for op in done):
            return context  # Its floats are those of a resize.
        context = context.seeing(batch)
        ahead = [step for run in self._groups[start:] for step in run]
        check_floats(ahead, batch, context)
        if done and isinstance(done[-1], EachExample):
            check_kept_range(ahead, batch, context)
        return context

    def _context(self, batch: Batch) -> Context:
        index = batch.get("_index")
        if index is None:
            rows = self._rows(batch)
            index = np.arange(math.prod(rows), dtype=np.int32).reshape(rows)
        # An evaluation batch, which `_mask` marks, has no epoch.
        is_single_pass = "_mask" in batch or not self._settings.training
        context = dataclasses.replace(
            self._settings,
            backend=backend_of(batch.values()),
            rows=tuple(np.shape(index)),
            index=index,
            epoch=_epoch_of_draws(batch, is_single_pass),
            photo_size=(batch["height"], batch["width"]) if "height" in batch and "width" in batch else None,
            given=tuple(batch.values()),
        )
        added = added_roles(batch, context)
        return dataclasses.replace(context, roles={**context.roles, **added}) if added else context

    def _rows(self, batch: Batch) -> tuple[int, ...]:
        """The leading shape of a batch that was made by hand."""
        shapes = self._settings.shapes
        batch = {name: values for name, values in batch.items() if name != "_epoch"}
        if known := batch.keys() & shapes.keys():
            name = min(known, key=lambda name: (name in self._settings.roles, name))
            shape = np.shape(batch[name])
            return shape[: len(shape) - len(shapes[name])] if is_numeric(batch[name]) else shape
        return next((np.shape(value)[:1] for value in batch.values()), ())


def _epoch_of_draws(batch: Batch, is_single_pass: bool) -> Array:
    """A weighted row's further turns each count as an epoch far from any other, so that each is augmented anew."""
    epoch = batch.get("_epoch", 0 if is_single_pass else None)
    if epoch is None or "_turn" not in batch:
        return epoch
    return epoch ^ (batch["_turn"] * _TURN_SPREAD & 0x7FFFFFFF)


def _ends_of_geometry(groups: Groups) -> list[int]:
    """After how many groups empty boxes are dropped: at the last geometric op, and the last before each function."""
    ends = []
    latest = 0
    for count, run in enumerate(groups, 1):
        if isinstance(run[0].op, EachExample):
            ends.append(latest)
        elif run[0].op.geometric:
            latest = count
    return [*ends, latest]


def _alone(groups: Groups, squeezed: bool, example: Batch, context: Context) -> Batch:
    while groups:
        example, count = run_pass(groups, example, context, squeezed, threads=1)
        groups = groups[count:]
    return example
