"""Ops that consist of edits, and how array code carries those out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops import affine, follow
from prebatch.ops.backends import ArrayBackend
from prebatch.ops.base import Array, Batch, Context, Op, as_float, to_bytes
from prebatch.ops.canvas import Canvas
from prebatch.ops.edits import Edit, Kind
from prebatch.ops.tones import TONES

_OF_COLOUR = {Kind.CONTRAST, Kind.SATURATION, Kind.HUE}


class EditOp(Op):
    """Every image column gets the same edits. Masks and depth follow the warps, and are spared the rest."""

    needs_levels = True
    reframes = False

    def edits(self, canvas: Canvas, context: Context) -> list[Edit]:
        raise NotImplementedError

    def __call__(self, batch: Batch, context: Context) -> Batch:
        result = dict(batch)
        # With no image column, this raises.
        for name in context.columns(batch, "image") or Canvas.of(batch, context, ("image",)).names:
            canvas = Canvas.of({name: batch[name]}, context)
            pixels = canvas.with_channels(batch[name])
            edits = self.checked_edits(name, pixels.shape[-1], canvas, context)
            if self.needs_levels:
                pixels = to_bytes(context.xp, pixels)
            for edit in edits:
                pixels = edited(context.backend, pixels, edit)
            result[name] = canvas.like(pixels, batch[name])
        if self.geometric:
            result = follow.through_edits(result, Canvas.of(result, context), edits, context)
        return result

    def checked_edits(self, name: str, channels: int, canvas: Canvas, context: Context) -> list[Edit]:
        """Raises if they do not suit this column."""
        if self.needs_levels:
            require_known_range(name, context)
        edits = self.edits(canvas, context)
        for edit in edits:
            if channels not in (1, 3) and not _OF_COLOUR.isdisjoint(edit.kinds):
                raise UsageError(f"it needs RGB or grey, but {name!r} has {channels} channels.")
            if channels > 1 and len(edit.filling.fill) not in (1, channels):
                raise UsageError(f"{name!r} has {channels} channels, but fill has {len(edit.filling.fill)} numbers.")
        return edits


def require_known_range(name: str, context: Context) -> None:
    if name in context.unknown_range and not context.pixels.set_by:
        raise UsageError(
            f"it works on levels from 0 to 255, and {name!r} is {context.unknown_range[name]}, which does not say its "
            "range. If it is in 0..255, put to_uint8 before this op."
        )


def edited(backend: ArrayBackend, pixels: Array, edit: Edit) -> Array:
    """[..., H, W, C] to the same. Only a warp or a cutout takes other pixels than uint8."""
    if pixels.dtype != np.uint8 and edit.filling.method != "nearest":
        pixels = as_float(pixels)
    fill = fill_of(edit.filling.fill, pixels.shape[-1], pixels.dtype)
    if Kind.WARP in edit.kinds:
        options: dict[str, Any] = {"method": edit.filling.method, "fill": fill, "reflects": edit.filling.reflects}
        warp = functools.partial(affine.warp, backend, **options)
        pixels = backend.warp_some(edit.kind == Kind.WARP, warp, pixels, edit.values)
    table: dict[Kind, Callable[..., Array]] = {**TONES, Kind.CUTOUT: functools.partial(_covered, fill=fill)}
    functions = {kind: functools.partial(table[kind], backend) for kind in edit.kinds if kind != Kind.WARP}
    return backend.by_kind(edit.kind, functions, pixels, edit.values) if functions else pixels


def fill_of(fill: tuple[float, ...], channels: int, dtype: Any) -> np.ndarray:
    """One value for each channel. A grey image takes the mean of a colour."""
    values = np.broadcast_to(np.mean(fill) if channels == 1 else fill, channels)
    if np.dtype(dtype).kind in "iu":
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


def in_box(backend: ArrayBackend, box: Array, size: Sequence[int]) -> Array:
    """bool [..., H, W, 1], from the top, left, bottom and right in the last axis."""
    y, x = (as_float(np.arange(side)) for side in size)
    rows = (y >= box[..., 0:1]) & (y < box[..., 2:3])
    columns = (x >= box[..., 1:2]) & (x < box[..., 3:4])
    return backend.send(rows[..., :, None, None]) & backend.send(columns[..., None, :, None])


def _covered(backend: ArrayBackend, pixels: Array, box: Array, fill: np.ndarray) -> Array:
    return backend.xp.where(in_box(backend, box, pixels.shape[-3:-1]), fill, pixels)
