"""Crops, resizes and flips. They only edit a view; `warp.py` makes the pixels."""

import dataclasses
from typing import Any

import numpy as np

from prebatch.ops.base import Array, Context, Op
from prebatch.ops.boxes import BoxLimits, pytorch_box, random_box
from prebatch.ops.view import View, to_float


class Move(Op):
    """One geometry for every image, mask and depth column."""

    geometric = True
    resizes = False

    def move(self, view: View, context: Context) -> View:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Resize(Move):
    """With several methods, training draws one for each image, and evaluation uses `method`."""

    size: tuple[int, int]
    method: str
    random_methods: tuple[str, ...] = ()
    resizes = fixes_size = True

    @property
    def random(self) -> bool:  # type: ignore[override]
        return bool(self.random_methods)

    def move(self, view: View, context: Context) -> View:
        y, x = (axis.resized(side, side) for axis, side in zip((view.y, view.x), self.size, strict=True))
        if self.random_methods and context.training:
            pick = context.draws(view.views).below(0, len(self.random_methods))
            return View(y, x, view.views, self.random_methods, pick)
        return View(y, x, view.views, (self.method,))


@dataclasses.dataclass(frozen=True)
class ResizeSmall(Move):
    """Keeps the aspect ratio, and makes the shorter side `size` unless the longer would pass `max_size`."""

    size: int
    method: str
    max_size: int | None = None
    rounds_down: bool = False  # The longer side, as in PyTorch.
    resizes = True

    def move(self, view: View, context: Context) -> View:
        view = view.unsqueezed()
        xp = np if view.has_one_size else context.xp
        height, width = (to_float(side) for side in view.size)
        shorter = xp.minimum(height, width)
        longer = xp.maximum(height, width)
        size = np.float32(self.size)
        if self.max_size is not None:
            reduced = xp.floor(self.max_size * shorter / longer)
            size = xp.where(longer / shorter * size > self.max_size, reduced, size)
        sides = [xp.maximum(xp.round(side * (size / shorter)), 1).astype(np.int32) for side in (height, width)]
        if self.rounds_down:
            sides = self._rounded_down(xp, *view.size)
        least = [self.size if self.max_size is None else 1] * 2
        if view.has_one_size:
            least = sides = [int(side) for side in sides]
        y, x = view.y.resized(sides[0], least[0]), view.x.resized(sides[1], least[1])
        return View(y, x, view.views, (self.method,))

    def _rounded_down(self, xp: Any, height: Array, width: Array) -> list[Array]:
        short = self.size
        long = self.size * xp.maximum(height, width) // xp.minimum(height, width)
        if self.max_size is not None:
            short = xp.where(long > self.max_size, xp.maximum(self.max_size * self.size // long, 1), short)
            long = xp.minimum(long, self.max_size)
        return [xp.where(height > width, *sides).astype(np.int32) for sides in ((long, short), (short, long))]


@dataclasses.dataclass(frozen=True)
class FixedCrop(Move):
    """The window with this top left corner or, with none, the central one."""

    size: tuple[int, int]
    corner: tuple[int, int] | None = None
    rounds_to_even: bool = False  # An odd margin is halved as in torchvision, and otherwise rounded down.
    fixes_size = True

    def compounds(self, stored: Op) -> bool:
        return self == stored and any(self.corner or ())

    def move(self, view: View, context: Context) -> View:
        height, width = self.size
        top, left = self.corner or (0, 0)
        view.require(top + height, left + width)
        top, left = self.corner or (self._half(view.y.size - height), self._half(view.x.size - width))
        return view.cropped(context.xp, top, left, height, width)

    def _half(self, margin: Array) -> Array:
        return (margin + margin // 2 % 2) // 2 if self.rounds_to_even else margin // 2


@dataclasses.dataclass(frozen=True)
class RandomCrop(Move):
    size: tuple[int, int]
    centre_in_evaluation: bool
    random = fixes_size = True

    def move(self, view: View, context: Context) -> View:
        if self.centre_in_evaluation and not context.training:
            return FixedCrop(self.size).move(view, context)
        view.require(*self.size)
        draws = context.draws(view.views)
        top, left = (draws.below(axis, view.size[axis] - self.size[axis] + 1) for axis in range(2))
        return view.cropped(context.xp, top, left, *self.size)


@dataclasses.dataclass(frozen=True)
class FiveCrops(Move):
    """Centre, top left, top right, bottom left, bottom right."""

    size: tuple[int, int]
    fixes_size = True
    inflates = "a stack of views"
    views = 5

    def move(self, view: View, context: Context) -> View:
        view.require(*self.size)
        view = view.stacked(self.views)
        top = (view.y.size - self.size[0]) * np.array([1, 0, 0, 2, 2], np.int32) // 2
        left = (view.x.size - self.size[1]) * np.array([1, 0, 2, 0, 2], np.int32) // 2
        return view.cropped(context.xp, top, left, *self.size)


@dataclasses.dataclass(frozen=True)
class RandomBox(Move):
    """A box of any size, so a resize must follow. In evaluation it may be `random`, `whole` or `trimmed`."""

    limits: BoxLimits
    evaluation: str
    random = True

    def move(self, view: View, context: Context) -> View:
        mode = "random" if context.training else self.evaluation
        if mode == "whole":
            return view
        view = view.unsqueezed()
        height, width = view.size
        if mode == "trimmed":
            top, left = height // 16, width // 16
            return view.cropped(context.xp, top, left, height - 2 * top, width - 2 * left)
        box = random_box(context.xp, context.draws(view.views), height, width, self.limits)
        return view.cropped(context.xp, *box)


@dataclasses.dataclass(frozen=True)
class PytorchBox(Move):
    """A box by PyTorch's rule, which a resize to `size` follows. Evaluation takes the usual central 87.5%."""

    size: tuple[int, int]
    areas: tuple[float, float]
    ratios: tuple[float, float]
    random = True

    def move(self, view: View, context: Context) -> View:
        view = view.unsqueezed()
        xp = context.xp
        height, width = view.size
        if context.training:
            return view.cropped(xp, *pytorch_box(xp, context.draws(view.views), height, width, self.areas, self.ratios))
        scale = 0.875 * xp.minimum(to_float(height) * (1 / self.size[0]), to_float(width) * (1 / self.size[1]))
        h, w = (xp.maximum(xp.floor(scale * side + 0.51), 1).astype(np.int32) for side in self.size)
        return view.cropped(xp, (height - h) // 2, (width - w) // 2, h, w)


@dataclasses.dataclass(frozen=True)
class ScaleJitter(Move):
    """Fits the image into `size`, enlarges it by a random factor, and crops it or pads it below and to the right."""

    size: tuple[int, int]
    scales: tuple[float, float]
    method: str
    mask_fill: int
    random = resizes = fixes_size = True

    def move(self, view: View, context: Context) -> View:
        view = view.unsqueezed()
        xp = context.xp
        sides = [to_float(side) for side in view.size]
        scale = xp.minimum(self.size[0] / sides[0], self.size[1] / sides[1])
        draws = context.draws(view.views) if context.training else None
        scale = scale * draws.uniform(2, *self.scales) if draws else scale
        axes = []
        for at, (axis, side, size) in enumerate(zip((view.y, view.x), sides, self.size, strict=True)):
            scaled = xp.maximum(xp.floor(side * scale + 0.01), 1).astype(np.int32)
            offset = draws.below(at, scaled - size + 1) if draws else 0
            axes.append(axis.resized(scaled, 1).cropped(xp, offset, size))
        return View(axes[0], axes[1], view.views, (self.method,), mask_fill=self.mask_fill)


class Flip(Move):
    """Mirrors half of the images in training."""

    random = True
    reframes = False

    def move(self, view: View, context: Context) -> View:
        if not context.training:
            return view
        flip = context.draws(view.views).uniform(0) < 0.5
        flip = flip if view.x.flip is None else flip ^ view.x.flip
        return dataclasses.replace(view, x=dataclasses.replace(view.x, flip=flip))


@dataclasses.dataclass(frozen=True)
class Repeat(Move):
    """Stacks copies, which later ops treat apart."""

    views: int
    inflates = "a stack of views"

    def move(self, view: View, context: Context) -> View:
        return view.stacked(self.views)
