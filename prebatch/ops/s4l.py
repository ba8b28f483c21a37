"""S4L's ops: each function takes an op's arguments and returns its parts."""

import dataclasses
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops import motion
from prebatch.ops.base import Array, Batch, Context, DoesNotFitError, Op, integer, number, size_of
from prebatch.ops.boxes import BoxLimits
from prebatch.ops.canvas import Canvas
from prebatch.ops.colour import InceptionColour, ToGray
from prebatch.ops.geometry import FiveCrops, Flip, RandomBox, RandomCrop, Repeat, Resize
from prebatch.ops.scaling import UnitRange, ValueRange

MAX_VIEWS = 1024


def plain_preprocess() -> list[Op]:
    return []


def value_range(lo: Any = -1, hi: Any = 1) -> Op:
    if abs(number("lo", lo) - number("hi", hi)) < 1e-30:
        raise UsageError("lo and hi must differ.")
    return ValueRange(lo, hi)


def crop(size: Any, width: Any = None) -> Op:
    return RandomCrop(size_of(size, width), centre_in_evaluation=True)


def multi_crop(size: Any, width: Any = None) -> Op:
    return FiveCrops(size_of(size, width))


def inception_crop(area_min: Any = None, area_max: Any = 1) -> Op:
    """Without numbers it is S4L's, whose boxes cover at least a tenth."""
    if area_min is None:
        return RandomBox(BoxLimits(areas=(0.05, number("area_max", area_max, 0.1, 1))), "whole")
    least = number("area_min, a fraction of the image,", area_min, 0, 1)
    return RandomBox(BoxLimits(areas=(least, number("area_max", area_max, least, 1)), min_covered=0), "whole")


def to_gray(p: Any = 1) -> Op:
    return ToGray(number("p", p, 0, 1))


def crop_inception_patches(n: Any, size: Any, width: Any = None) -> list[Op]:
    return [repeat(n), RandomBox(BoxLimits(), "random"), Resize(size_of(size, width), "legacy_bilinear")]


def inception_preprocess(size: Any, width: Any = None) -> list[Op]:
    resized = Resize(size_of(size, width), "legacy_bilinear")
    return [UnitRange(0, 1), RandomBox(BoxLimits(), "trimmed"), resized, Flip(), InceptionColour()]


def crop_inception_preprocess_patches(n: Any, size: Any, width: Any = None) -> list[Op]:
    scale, *rest = inception_preprocess(size, width)
    return [scale, repeat(n), *rest]


def repeat(n: Any) -> Op:
    return Repeat(integer("the number of views", n, high=MAX_VIEWS))


class Rotate(Op):
    """Stacks the four counter-clockwise quarter turns, and makes their numbers the label."""

    geometric = True
    inflates = "a stack of views"
    views = 4

    def __call__(self, batch: Batch, context: Context) -> Batch:
        canvas = Canvas.of(batch, context)
        xp = context.xp
        if canvas.size[0] != canvas.size[1]:
            raise DoesNotFitError(f"it needs square images, not {canvas.size[0]}x{canvas.size[1]}. Crop first.")
        at = len(canvas.leading)
        turned = {
            name: xp.stack([xp.rot90(batch[name], turns, (at, at + 1)) for turns in range(4)], at)
            for name in canvas.names
        }
        result = {**batch, **turned, "label": context.per_row(np.arange(4, dtype=np.int32))}

        def of_masks(masks: Array) -> Array:
            return xp.stack([xp.rot90(masks[..., 0, :, :, :], turns, (at + 1, at + 2)) for turns in range(4)], at)

        cosine, sine = np.array([[1, 0, -1, 0], [0, 1, 0, -1]], np.float32)
        half = canvas.size[0] / 2
        matrix = cosine, -sine, half * (1 - cosine + sine), sine, cosine, half * (1 - cosine - sine)
        return motion.moved(result, canvas, motion.Motion(matrix, (*canvas.views, 4), canvas.size, of_masks), context)


@dataclasses.dataclass(frozen=True)
class CopyLabel(Op):
    name: Any = "copy_label"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or self.name.startswith("_"):
            raise UsageError("the name must be a word that does not start with '_'.")

    def __call__(self, batch: Batch, context: Context) -> Batch:
        if "label" not in batch:
            raise UsageError(f"there is no 'label' column among {', '.join(sorted(batch))}.")
        return {**batch, self.name: batch["label"]}
