"""Runs ops image by image, for datasets that keep images at their own size."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from prebatch.ops.base import Batch, Context, DoesNotFitError, is_numeric
from prebatch.ops.layout import ROLES
from prebatch.ops.steps import Step
from prebatch.ops.warp import run_group

# Stands in for a padding row's image when the batch has no real one.
_BLANK_SIDE = 8


def run_per_image(steps: Sequence[Step], batch: Batch, context: Context, stack: bool) -> Batch:
    """Images, masks and depth stay object arrays, unless `stack` says that their sizes now agree."""
    ragged = [name for name in context.columns(batch, *ROLES) if not is_numeric(batch[name])]
    index, epoch = (np.broadcast_to(counter, context.rows) for counter in (context.index, context.epoch))
    result: Batch = {}
    for at in np.ndindex(context.rows):
        row = (*at, None)
        example = {name: value[row] for name, value in batch.items()}
        is_padding = index[at] < 0
        for name in ragged:
            image = batch[name][at]
            example[name] = (_blank(image, name, steps, context) if is_padding else image)[None]
        alone = dataclasses.replace(context, rows=(1,), index=index[row], epoch=epoch[row])
        try:
            example = run_group(steps, example, alone)
        except DoesNotFitError as error:
            raise DoesNotFitError(f"The row with _index {index[at]}: {error}") from None
        for name, value in example.items():
            if name not in result:
                loose = not stack and context.roles.get(name) in ROLES
                shape = context.rows if loose else context.rows + value.shape[1:]
                result[name] = np.empty(shape, object if loose else value.dtype)
            result[name][at] = value[0]
    return result


def _blank(image: object, name: str, steps: Sequence[Step], context: Context) -> np.ndarray:
    """Zeros for a padding row, large enough for any crop among the steps."""
    side = _BLANK_SIDE
    for step in steps:
        size, corner = getattr(step.op, "size", ()), getattr(step.op, "corner", None) or (0,)
        side = max(side, int(np.max(size, initial=0)) + max(corner))
    if isinstance(image, np.ndarray) and image.size and side == _BLANK_SIDE:
        return image
    stored = context.shapes.get(name, (-1, -1, 3))
    if isinstance(image, np.ndarray) and image.size:
        frames = (1,) if "video" not in context.shapes and image.ndim > len(stored) - (name == "video") * 0 else ()
        return np.zeros((*frames, side, side, *image.shape[len(frames) + 2 :]), image.dtype)
    return np.zeros([side if size < 0 else size for size in stored], getattr(image, "dtype", np.uint8))
