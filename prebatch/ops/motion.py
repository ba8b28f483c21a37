"""Moves boxes, points and the masks of boxes with their image, and back to the original photo.

A box that leaves the image becomes zeros, as padding is. `object_lists` drops it after the last geometric op.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from prebatch.errors import UsageError
from prebatch.format.objects import BOX_MASKS, BOXES, POINTS, TO_ORIGINAL, kind_of, pairs_of
from prebatch.ops import objects
from prebatch.ops.base import Array, Batch, Context, DoesNotFitError, as_float
from prebatch.ops.canvas import Canvas
from prebatch.ops.objects import LENGTH, aligned

IDENTITY = (1, 0, 0, 0, 1, 0)
_CORNERS = (0, 1), (2, 1), (0, 3), (2, 3)


class Motion(NamedTuple):
    """What an op does to a canvas. Each number is one for all images, or broadcasts against [*rows, *views]."""

    matrix: Sequence[Array]  # a to f: the output's point (x, y) shows the input's (a x + b y + c, d x + e y + f).
    views: tuple[int, ...]
    size: tuple[int, int]  # The output's height and width.
    of_masks: Callable[[Array], Array]  # From [*rows, *views, n, H, W], where a stack of views may be 1 long.
    window: Sequence[Array] | None = None  # x0, y0, x1, y1: the input outside it is not shown.


def has_objects(context: Context) -> bool:
    """Whether the dataset has any, though this batch may not."""
    return any(kind_of(role) in (BOXES, POINTS, BOX_MASKS) for role in context.roles.values())


def moved(batch: Batch, canvas: Canvas, motion: Motion, context: Context) -> Batch:
    """The batch with its objects moved. `canvas` is the one before the motion."""
    if not has_objects(context):
        return batch
    zeros = context.per_row(np.zeros(motion.views, np.float32))
    result = dict(batch)
    window = motion.window or (0, 0, canvas.size[1], canvas.size[0])
    motion = motion._replace(
        matrix=[as_float(zeros + number) for number in motion.matrix],
        window=[as_float(zeros + number) for number in window],
    )
    for name in objects.columns(batch, context, BOXES):
        axes = objects.axes_of(name, batch, context)
        result[name] = _boxes(context.xp, as_float(aligned(batch[name], axes, zeros.ndim)), _spread(motion, axes - 1))
    for name in objects.columns(batch, context, POINTS):
        result[name] = _points(name, batch, motion, context)
    for name in objects.columns(batch, context, BOX_MASKS):
        result[name] = _masks(name, aligned(batch[name], 3, zeros.ndim), canvas, motion, context)
    if TO_ORIGINAL in batch:
        so_far = aligned(batch[TO_ORIGINAL], 1, zeros.ndim)
        result[TO_ORIGINAL] = context.xp.stack(_composed([so_far[..., at] for at in range(6)], motion.matrix), -1)
    elif TO_ORIGINAL not in context.shapes:  # Or it would lead only to the stored image.
        result[TO_ORIGINAL] = context.xp.stack(list(motion.matrix), -1)
    return result


def to_original(boxes: Any, batch: Mapping[str, Any]) -> np.ndarray:
    """Takes a model's boxes back to the pixels of the original photos, for scoring.

    Args:
        boxes: x0, y0, x1, y1 in the pixels that the model saw: [rows, n, 4], or an [n, 4] for each row. Points, of x
            and y, go back too. Tensors must be on the CPU.
        batch: What the ops gave the model. If it has `height` and `width`, boxes are clipped to the photo.

    Example:
        batch = ds.online("scale_jitter(1024)", training=False)(batch)
        boxes = prebatch.ops.to_original(model(batch["image"]), batch)
    """
    if TO_ORIGINAL not in batch:
        raise UsageError(
            f"The batch has no {TO_ORIGINAL!r}. Geometric ops add it where the dataset has boxes or points. If the "
            "build's `preprocess` has stored it, name it in `columns`."
        )
    matrices = np.asarray(batch[TO_ORIGINAL])
    rows = matrices.shape[:-1]
    if len(boxes) != len(matrices):
        raise UsageError(f"The batch has {len(matrices):,} rows, but there are boxes for {len(boxes):,}.")
    sizes = [np.asarray(batch[name]) for name in ("width", "height") if {"width", "height"} <= batch.keys()]
    result = np.empty(rows, object)
    for at in np.ndindex(rows):
        own = np.asarray(functools.reduce(lambda values, index: values[index], at, boxes), np.float32)
        result[at] = _in_original(own if own.shape != (0,) else own.reshape(0, 4), matrices[at])
        if sizes and result[at].shape[-1] == 4:
            result[at] = result[at].clip(0, np.array([side[at[: side.ndim]] for side in sizes] * 2, np.float32))
    is_ragged = isinstance(boxes, list | tuple) or getattr(boxes, "dtype", None) == np.dtype(object)
    return result if is_ragged else np.array(result.tolist())


def _in_original(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    linear = matrix.reshape(2, 3)[:, :2].T
    shift = matrix[2::3]
    if values.shape[-1:] == (4,):
        corners = values[..., np.array(_CORNERS)] @ linear + shift
        return np.concatenate([corners.min(-2), corners.max(-2)], -1)
    if values.shape[-1:] not in ((2,), (3,)):
        raise UsageError(f"to_original takes boxes of 4 numbers or points of 2 or 3, not the shape {values.shape}.")
    return np.concatenate([(values[..., :2] + 0.5) @ linear + shift - 0.5, values[..., 2:]], -1)


def _composed(first: Sequence[Array], then: Sequence[Array]) -> list[Array]:
    a, b, c, d, e, f = then
    rows = first[:3], first[3:]
    return [number for x, y, shift in rows for number in (x * a + y * d, x * b + y * e, x * c + y * f + shift)]


def _spread(motion: Motion, axes: int) -> Motion:
    """So that its numbers broadcast against columns with this many more axes."""
    more = (..., *[None] * axes)
    matrix, window = ([number[more] for number in numbers] for numbers in (motion.matrix, motion.window or ()))
    return motion._replace(matrix=matrix, window=window)


def _forward(matrix: Sequence[Array], x: Array, y: Array) -> tuple[Array, Array]:
    """Where the input's point is in the output."""
    a, b, c, d, e, f = matrix
    x = x - c
    y = y - f
    determinant = a * e - b * d
    return (x * e - y * b) / determinant, (y * a - x * d) / determinant


def _boxes(xp: Any, boxes: Array, motion: Motion) -> Array:
    left, top, right, bottom = motion.window or ()
    limits = [(left, right), (top, bottom)] * 2
    edges = [xp.minimum(xp.maximum(boxes[..., at], low), high) for at, (low, high) in enumerate(limits)]
    xs, ys = zip(*(_forward(motion.matrix, edges[x], edges[y]) for x, y in _CORNERS), strict=True)
    x0, y0, x1, y1 = (
        xp.clip(functools.reduce(extreme, places), 0, side)
        for extreme in (xp.minimum, xp.maximum)
        for places, side in ((xs, motion.size[1]), (ys, motion.size[0]))
    )
    is_there = (edges[2] > edges[0]) & (edges[3] > edges[1]) & (x1 > x0) & (y1 > y0)
    return xp.where(is_there[..., None], xp.stack([x0, y0, x1, y1], -1), np.float32(0))


def _points(name: str, batch: Batch, motion: Motion, context: Context) -> Array:
    """A point counts pixels, as in COCO: (0, 0) is the centre of the first."""
    xp = context.xp
    axes = objects.axes_of(name, batch, context)
    leading = len(context.rows) + len(motion.views)
    points = as_float(aligned(batch[name], axes, leading))
    motion = _spread(motion, axes - 1)
    old_x, old_y = points[..., 0] + 0.5, points[..., 1] + 0.5
    x, y = _forward(motion.matrix, old_x, old_y)
    if points.shape[-1] == 2:
        points = xp.stack([x - 0.5, y - 0.5], -1)
    else:
        left, top, right, bottom = motion.window or ()
        is_seen = (points[..., 2] > 0) & (old_x >= left) & (old_x <= right) & (old_y >= top) & (old_y <= bottom)
        is_seen = is_seen & (x >= 0) & (x <= motion.size[1]) & (y >= 0) & (y <= motion.size[0])
        points = xp.stack([xp.where(is_seen, one, np.float32(0)) for one in (x - 0.5, y - 0.5, points[..., 2])], -1)
    if pairs := pairs_of(context.roles[name]):
        order = np.arange(points.shape[-2])
        a, b, _, d, e, _ = motion.matrix
        order[np.array(pairs)] = np.array(pairs)[:, ::-1]
        swapped = context.backend.with_free_sharding(lambda values: values[..., order, :], points)
        points = xp.where((a * e - b * d < 0)[..., None], swapped, points)
    if name + LENGTH in batch:
        is_real = aligned(batch[name + LENGTH], 0, leading)[..., None] > np.arange(points.shape[leading])
        points = xp.where(is_real[(..., *[None] * (axes - 1))], points, np.float32(0))
    return points


def _masks(name: str, masks: Array, canvas: Canvas, motion: Motion, context: Context) -> Array:
    shape = (*context.rows, *motion.views, masks.shape[-3], *motion.size)
    if not masks.shape[-3]:
        return np.zeros(shape, masks.dtype)
    if tuple(masks.shape[-2:]) != canvas.size:
        raise DoesNotFitError(f"the image is {list(canvas.size)}, but each of {name!r} is {list(masks.shape[-2:])}.")
    masks = motion.of_masks(masks)
    return masks if tuple(masks.shape) == shape else context.xp.broadcast_to(masks, shape).copy()
