"""S4L's ops: each function takes an op's arguments and returns its parts."""

import dataclasses
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops.base import Batch, Context, DoesNotFitError, Op, choice, integer, number, size_of
from prebatch.ops.boxes import BoxLimits
from prebatch.ops.canvas import Canvas
from prebatch.ops.colour import InceptionColour, ToGray
from prebatch.ops.geometry import FiveCrops, FixedCrop, Flip, RandomBox, RandomCrop, Repeat, Resize, ResizeSmall
from prebatch.ops.scaling import UnitRange, ValueRange
from prebatch.ops.taps import CORNER_ALIGNED, METHODS

MAX_VIEWS = 1024
_RANDOMIZE = "randomize_method"


def plain_preprocess() -> list[Op]:
    return []


def value_range(lo: Any = -1, hi: Any = 1) -> Op:
    if abs(number("lo", lo) - number("hi", hi)) < 1e-30:
        raise UsageError("lo and hi must differ.")
    return ValueRange(lo, hi)


def resize(size: Any, width: Any = None, option: Any = None, *, method: Any = "legacy_bilinear") -> Op:
    given = [value for value in (size, width, option) if value is not None]
    words = [value for value in given if isinstance(value, str)]
    sides = [value for value in given if not isinstance(value, str)]
    for word in words:
        if word != _RANDOMIZE:
            raise UsageError(f"{word!r} is neither a size nor {_RANDOMIZE}. A method is given as method=area.")
    if len(sides) not in (1, 2):
        raise UsageError("it takes one size, or a height and a width.")
    return Resize(size_of(sides[0], sides[-1]), choice("method", method, METHODS), CORNER_ALIGNED if words else ())


def resize_small(size: Any, *, method: Any = "area") -> Op:
    return ResizeSmall(integer("the size", size), choice("method", method, METHODS))


def crop(size: Any, width: Any = None) -> Op:
    return RandomCrop(size_of(size, width), centre_in_evaluation=True)


def central_crop(size: Any, width: Any = None) -> Op:
    return FixedCrop(size_of(size, width))


def multi_crop(size: Any, width: Any = None) -> Op:
    return FiveCrops(size_of(size, width))


def inception_crop(*ignored: Any) -> Op:
    return RandomBox(BoxLimits(), "whole")


def to_gray(p: Any = 1) -> Op:
    return ToGray(number("p", p, 0, 1))


def crop_inception_patches(n: Any, size: Any, width: Any = None) -> list[Op]:
    return [_repeat(n), RandomBox(BoxLimits(), "random"), Resize(size_of(size, width), "legacy_bilinear")]


def inception_preprocess(size: Any, width: Any = None) -> list[Op]:
    resized = Resize(size_of(size, width), "legacy_bilinear")
    return [UnitRange(), RandomBox(BoxLimits(), "trimmed"), resized, Flip(), InceptionColour()]


def crop_inception_preprocess_patches(n: Any, size: Any, width: Any = None) -> list[Op]:
    scale, *rest = inception_preprocess(size, width)
    return [scale, _repeat(n), *rest]


def _repeat(n: Any) -> Op:
    return Repeat(integer("the number of patches", n, high=MAX_VIEWS))


class Rotate(Op):
    """Stacks the four counter-clockwise quarter turns, and makes their numbers the label."""

    geometric = True
    inflates = "a stack of views"
    views = 4

    def __call__(self, batch: Batch, context: Context) -> Batch:
        canvas, xp = Canvas.of(batch, context), context.xp
        if canvas.size[0] != canvas.size[1]:
            raise DoesNotFitError(f"it needs square images, not {canvas.size[0]}x{canvas.size[1]}. Crop first.")
        at = len(canvas.leading)
        turned = {
            name: xp.stack([xp.rot90(batch[name], turns, (at, at + 1)) for turns in range(4)], at)
            for name in canvas.names
        }
        return {**batch, **turned, "label": context.per_row(np.arange(4, dtype=np.int32))}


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
