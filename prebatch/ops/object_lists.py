"""Pads lists of objects for the array code and back, and drops the boxes that ops have emptied."""

import functools
from collections.abc import Sequence

import numpy as np

from prebatch.errors import UsageError
from prebatch.format.objects import BOXES, PER_BOX, POINTS
from prebatch.ops import objects
from prebatch.ops.base import Array, Batch, Context, is_numeric
from prebatch.ops.objects import LENGTH, aligned

_LEAST_SIDE = np.float32(0.999)  # One pixel, however float32 has rounded it.


def ragged_columns(batch: Batch, context: Context) -> list[str]:
    return [name for name in objects.columns(batch, context, BOXES, POINTS, PER_BOX) if not is_numeric(batch[name])]


def padded(batch: Batch, names: Sequence[str]) -> Batch:
    """With these object arrays as `pad_to` gives them, each as long as its longest row."""
    result = dict(batch)
    for name in names:
        rows = batch[name]
        if not isinstance(rows, np.ndarray):
            raise UsageError(f"{name!r} must be an array, or an object array of them, not a {type(rows).__name__}.")
        lengths = np.array([len(row) for row in rows.flat], np.int32).reshape(rows.shape)
        result[name] = _stacked(rows, max(lengths.max(), 1))
        result[name + LENGTH] = lengths
    return result


def unpadded(batch: Batch, names: Sequence[str], context: Context) -> Batch:
    """The inverse of `padded`."""
    result = dict(batch)
    for name in names:
        values = np.asarray(batch[name])
        rows = np.empty(values.shape[: values.ndim - objects.axes_of(name, batch, context)], object)
        lengths = np.broadcast_to(aligned(np.asarray(result.pop(name + LENGTH)), 0, rows.ndim), rows.shape)
        for at in np.ndindex(rows.shape):
            rows[at] = values[at][: lengths[at]]
        result[name] = rows
    return result


def with_stacked_masks(batch: Batch, context: Context) -> Batch:
    """Masks that now have one size, as many in each row as its padded boxes."""
    result = dict(batch)
    for name in objects.own_size_masks(batch, context):
        owner = objects.owner_of(name, context)
        if owner and is_numeric(batch.get(owner)):
            result[name] = _stacked(batch[name], batch[owner].shape[-2])
    return result


def without_empty_boxes(batch: Batch, context: Context) -> Batch:
    """Boxes under a pixel wide or high go, with all that belongs to them. The others move up, in their order."""
    xp = context.xp
    result = dict(batch)
    for owner in objects.columns(batch, context, BOXES):
        boxes = batch[owner]
        stays = (boxes[..., 2] - boxes[..., 0] >= _LEAST_SIDE) & (boxes[..., 3] - boxes[..., 1] >= _LEAST_SIDE)
        if objects.axes_of(owner, batch, context) == 1:
            result[owner] = xp.where(stays[..., None], boxes, 0)
            continue
        slots = np.arange(stays.shape[-1], dtype=np.int32)
        ranks = xp.where(stays, slots, slots + len(slots))
        order = context.backend.with_free_sharding(xp.argsort, ranks)
        count = stays.sum(-1).astype(np.int32)
        members = [name for name in objects.columns(batch, context) if objects.owner_of(name, context) == owner]
        for name in (owner, *members):
            if is_numeric(batch[name]):
                result[name] = _moved_up(name, batch, order, count, context)
            else:
                result[name] = _kept_masks(name, batch[name], stays)
            if name == owner or name + LENGTH in batch:
                result[name + LENGTH] = count.copy()
    return result


def _moved_up(name: str, batch: Batch, order: Array, count: Array, context: Context) -> Array:
    xp = context.xp
    axes = objects.axes_of(name, batch, context)
    leading = count.ndim
    values = aligned(batch[name], axes, leading)
    slots = order.shape[-1]
    if values.shape[leading] != slots:
        raise UsageError(
            f"{name!r} has {values.shape[leading]} items in a row, but the boxes that it belongs to have {slots}. "
            "Give both the same length in pad_to."
        )
    items = (..., *[None] * (axes - 1))
    take = functools.partial(xp.take_along_axis, axis=leading)
    values = context.backend.with_free_sharding(take, values, order[items])
    # Where no length says which labels are padding, 0 would pass for a class.
    fill = -1 if values.dtype.kind == "i" and axes == 1 and name + LENGTH not in batch else 0
    return xp.where((count[..., None] > np.arange(slots, dtype=np.int32))[items], values, values.dtype.type(fill))


def _kept_masks(name: str, masks: np.ndarray, stays: np.ndarray) -> np.ndarray:
    kept = np.empty(stays.shape[:-1], object)
    for at in np.ndindex(kept.shape):
        own = masks[at[: masks.ndim]][at[masks.ndim :]]
        if stays[at][len(own) :].any():
            raise UsageError(f"{name!r} has a mask for each box, but a row has only {len(own)}, and more boxes.")
        places = np.flatnonzero(stays[at])
        kept[at] = own if len(places) == len(own) else own[places]
    return kept


def _stacked(rows: np.ndarray, slots: int) -> np.ndarray:
    first = rows.flat[0]
    values = np.zeros((*rows.shape, slots, *first.shape[1:]), first.dtype)
    for at in np.ndindex(rows.shape):
        values[at][: len(rows[at])] = rows[at]
    return values
