"""Whatever belongs to an image follows it here, through each of the two ways in which ops move pixels.

Both have a transform for each row and view, as six numbers that take the output's points to the input's:
`view.matrix(xp)` for a run of crops, flips and resizes, and the `values` of an edit where its kind is WARP.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops import affine, motion
from prebatch.ops.backends import ArrayBackend
from prebatch.ops.base import Array, Batch, Context, as_float
from prebatch.ops.canvas import Canvas
from prebatch.ops.edits import Edit, Kind
from prebatch.ops.motion import IDENTITY, Motion
from prebatch.ops.taps import CORNER_ALIGNED
from prebatch.ops.view import View

# Makes the pixels that a view describes, by these methods.
Kernel = Callable[[ArrayBackend, Array, View, tuple[str, ...]], Array]

PADDING_MASK = "padding_mask"
# Masks and depth are sampled at the places where the image is, and TensorFlow 1's methods have places of their own.
_GRIDS = {"legacy_bilinear": "legacy_", **dict.fromkeys(CORNER_ALIGNED, "aligned_")}
_METHOD_OF_ROLE = {"mask": "nearest", "depth": "bilinear"}


def through_view(batch: Batch, canvas: Canvas, view: View, context: Context, kernel: Kernel) -> Batch:
    """The batch with all but its images moved. `canvas` is the one before the view."""
    backend = context.backend
    result = dict(batch)
    is_image = _unpadded(backend, view) if view.mask_fill is not None else None
    for name in _companions(canvas, context):
        role = context.roles[name]
        pixels = kernel(backend, canvas.stacked_for(view.views, batch[name]), view, _methods(view, role))
        if is_image is not None:
            pixels = backend.xp.where(is_image, pixels, _fill(name, pixels, view.mask_fill or 0, context))
        result[name] = canvas.like(canvas.spread_over(view.views, pixels, backend.xp), batch[name])
    if is_image is not None and PADDING_MASK not in batch:
        result[PADDING_MASK] = canvas.spread_over(view.views, is_image.astype(np.uint8), backend.xp)[..., 0]
    if not motion.has_objects(context):
        return result

    def of_masks(masks: Array) -> Array:
        masks = kernel(backend, masks[..., None], view.stacked(1), _methods(view, "mask"))[..., 0]
        return masks if is_image is None else masks * is_image[..., None, :, :, 0]

    top, bottom = view.y.bounds()
    left, right = view.x.bounds()
    moving = Motion(view.matrix(backend.xp), view.views, view.size, of_masks, (left, top, right, bottom))
    return motion.moved(result, canvas, moving, context)


def through_edits(batch: Batch, canvas: Canvas, edits: Sequence[Edit], context: Context) -> Batch:
    """The batch with all but its images warped."""
    backend = context.backend
    result = dict(batch)
    for name in _companions(canvas, context):
        pixels = canvas.with_channels(batch[name])
        for edit in edits:
            if Kind.WARP not in edit.kinds:
                continue
            filling = edit.filling
            method = "nearest" if filling.method == "nearest" else _METHOD_OF_ROLE[context.roles[name]]
            pixels = pixels if method == "nearest" else as_float(pixels)
            fill = _fill(name, pixels, filling.mask_fill, context)
            warp = functools.partial(affine.warp, backend, method=method, fill=fill, reflects=filling.reflects)
            pixels = backend.warp_some(edit.kind == Kind.WARP, warp, pixels, edit.values)
        result[name] = canvas.like(pixels, batch[name])
    if motion.has_objects(context):
        for edit in edits:
            if Kind.WARP in edit.kinds:
                result = motion.moved(result, canvas, _motion_of(edit, canvas, backend), context)
    return result


def _motion_of(edit: Edit, canvas: Canvas, backend: ArrayBackend) -> Motion:
    """What a mirrored border shows again gets no box, and so no mask."""
    is_warped = edit.kind == Kind.WARP

    def of_masks(masks: Array) -> Array:
        fill = np.zeros(1, masks.dtype)
        warp = functools.partial(affine.warp, backend, method="nearest", fill=fill, reflects=False)
        return backend.warp_some(is_warped[..., None], warp, masks[..., None], edit.values[..., None, :])[..., 0]

    matrix = [backend.xp.where(is_warped, edit.values[..., at], np.float32(one)) for at, one in enumerate(IDENTITY)]
    return Motion(matrix, canvas.views, canvas.size, of_masks)


def _methods(view: View, role: str) -> tuple[str, ...]:
    return (_GRIDS.get(view.methods[0], "") + _METHOD_OF_ROLE[role],) if view.methods else ()


def _companions(canvas: Canvas, context: Context) -> list[str]:
    return [name for name in canvas.names if context.roles[name] != "image"]


def _fill(name: str, pixels: Array, mask_fill: int, context: Context) -> np.ndarray:
    value = mask_fill if context.roles[name] == "mask" and name != PADDING_MASK else 0
    fill = np.array([value]).astype(pixels.dtype)
    if fill[0] != value:
        raise UsageError(f"mask_fill is {value}, which {name!r} cannot hold: it is {pixels.dtype}.")
    return fill


def _unpadded(backend: ArrayBackend, view: View) -> Array:
    """bool [..., h, w, 1]."""
    xp = backend.xp
    inside = []
    for axis in (view.y, view.x):
        first, direction, scaled = (xp.asarray(field)[..., None] for field in (*axis.order(), axis.scaled))
        inside.append(backend.send(first + direction * np.arange(axis.size, dtype=np.int32) < scaled))
    return inside[0][..., :, None, None] & inside[1][..., None, :, None]
