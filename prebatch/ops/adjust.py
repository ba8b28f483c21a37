"""Ops that make one edit, or a few of colour: each function takes an op's arguments."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops import affine, edits
from prebatch.ops.antialias import WEIGHT_ONE
from prebatch.ops.base import MAX_SIDE, Array, Context, Op, choice, integer, interval, number, size_of
from prebatch.ops.canvas import Canvas
from prebatch.ops.draws import Draws
from prebatch.ops.editing import EditOp, require_known_range
from prebatch.ops.edits import MAX_FACTOR, WARP_METHODS, Edit, Filling, Kind, Option, one_of
from prebatch.ops.ranges import PixelRange

Limits = tuple[float, float]

MAX_SIGMA = 20
GREY = Option(Kind.SATURATION, (0,))


@dataclasses.dataclass(frozen=True)
class Adjust(EditOp):
    """One edit, with probability `p`, by amounts between their limits. If it draws at all, evaluation leaves it out."""

    limits: tuple[Limits, ...] = ()
    p: float = 1.0
    filling: Filling = dataclasses.field(default_factory=Filling)

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.p < 1 or any(low < high for low, high in self.limits)

    def compounds(self, stored: Op) -> bool:
        return not self.random  # One that draws cannot be the one that the build ran.

    def option(self, xp: Any, size: tuple[int, int], *amounts: Array) -> Option:
        raise NotImplementedError

    def edits(self, canvas: Canvas, context: Context) -> list[Edit]:
        xp = context.xp
        if not self.random:
            return [one_of(np, [self.option(np, canvas.size, *(low for low, _ in self.limits))], 0, self.filling)]
        if not context.training:
            return []
        draws = canvas.draws(context)
        amounts = [draws.uniform(1 + at, *limits) for at, limits in enumerate(self.limits)]
        return [one_of(xp, [self.option(xp, canvas.size, *amounts)], skips(draws, self.p), self.filling)]


def skips(draws: Draws, p: float) -> Array:
    """int32: 0 with probability `p`, and else 1."""
    return (draws.uniform(0) >= p).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Tone(Adjust):
    kind: Kind = Kind.NONE

    def compounds(self, stored: Op) -> bool:
        is_grey = (self.kind, self.limits) == (Kind.SATURATION, ((0, 0),))
        return super().compounds(stored) and not is_grey and self.kind not in (Kind.POSTERIZE, Kind.AUTOCONTRAST)

    def option(self, xp: Any, size: tuple[int, int], *amounts: Array) -> Option:
        if self.kind == Kind.HUE:
            return edits.turn_hue(xp, *amounts)
        if self.kind in (Kind.BRIGHTNESS, Kind.CONTRAST, Kind.SATURATION, Kind.SHARPNESS):
            return edits.enhance(xp, self.kind, *amounts)
        return Option(self.kind, amounts)


def enhancer(kind: Kind) -> Callable[..., Op]:
    def enhance(f: Any, p: Any = 1) -> Op:
        return Tone((_limits("the factor", f, 0, MAX_FACTOR),), probability(p), kind=kind)

    return enhance


def hue(turns: Any, p: Any = 1) -> Op:
    return Tone((_limits("turns", turns, -0.5, 0.5),), probability(p), kind=Kind.HUE)


def grayscale(p: Any = 1) -> Op:
    return Tone(((0, 0),), probability(p), kind=Kind.SATURATION)


def solarize(threshold: Any = 128, p: Any = 1) -> Op:
    if 0 < number("threshold", threshold, 0, 256) < 1:
        raise UsageError(f"threshold is a level from 0 to 256. For {threshold} of white, write {threshold * 255:g}.")
    return Tone(((math.ceil(threshold),) * 2,), probability(p), kind=Kind.SOLARIZE)


def invert(p: Any = 1) -> Op:
    return solarize(0, p)


def posterize(bits: Any, p: Any = 1) -> Op:
    return Tone(((integer("bits", bits, 0, 8),) * 2,), probability(p), kind=Kind.POSTERIZE)


def equalize(p: Any = 1) -> Op:
    return Tone((), probability(p), kind=Kind.EQUALIZE)


def autocontrast(p: Any = 1) -> Op:
    return Tone((), probability(p), kind=Kind.AUTOCONTRAST)


@dataclasses.dataclass(frozen=True)
class Blur(Adjust):
    radius: int = 1

    def option(self, xp: Any, size: tuple[int, int], *amounts: Array) -> Option:
        return edits.gaussian(xp, amounts[0], self.radius, WEIGHT_ONE)


def blur(sigma: Any = (0.1, 2), p: Any = 1, *, size: Any = None) -> Op:
    limits = _limits("sigma", sigma, 0.01, MAX_SIGMA)
    if size is not None and integer("size", size, 3, 6 * MAX_SIGMA + 1) % 2 == 0:
        raise UsageError(f"size must be odd, not {size}.")
    return Blur((limits,), probability(p), radius=math.ceil(3 * limits[1]) if size is None else size // 2)


@dataclasses.dataclass(frozen=True)
class ColorJitter(EditOp):
    """Its parts come in a new order for each image."""

    parts: tuple[Tone, ...]
    p: float
    random = True

    def edits(self, canvas: Canvas, context: Context) -> list[Edit]:
        if not context.training or not self.parts:
            return []
        xp = context.xp
        draws = canvas.draws(context)
        count = len(self.parts)
        options = [
            part.option(xp, canvas.size, draws.uniform(1 + at, *part.limits[0])) for at, part in enumerate(self.parts)
        ]
        # A part's turn is the rank of its key, whose lowest bits break ties.
        keys = [(draws.bits(8 + at) >> 3 << 2).astype(np.int32) + at for at in range(count)]
        turns = [sum((other < key).astype(np.int32) for other in keys) for key in keys]
        skipped = count * skips(draws, self.p)
        choices = [sum(xp.where(turn == now, at, 0) for at, turn in enumerate(turns)) for now in range(count)]
        return [one_of(xp, options, chosen + skipped) for chosen in choices]


def color_jitter(brightness: Any = 0, contrast: Any = 0, saturation: Any = 0, hue: Any = 0, p: Any = 1) -> Op:
    parts = []
    for kind, value in ((Kind.BRIGHTNESS, brightness), (Kind.CONTRAST, contrast), (Kind.SATURATION, saturation)):
        if not isinstance(value, tuple):
            spread = number(kind.name.lower(), value, 0, MAX_FACTOR - 1)
            value = max(1 - spread, 0), 1 + spread
        if (limits := interval(kind.name.lower(), value, 0, MAX_FACTOR)) != (1, 1):
            parts.append(Tone((limits,), kind=kind))
    if not isinstance(hue, tuple):
        hue = -number("hue", hue, 0, 0.5), hue
    if (limits := interval("hue", hue, -0.5, 0.5)) != (0, 0):
        parts.append(Tone((limits,), kind=Kind.HUE))
    return ColorJitter(tuple(parts), probability(p))


class Affine(Adjust):
    geometric, needs_levels = True, False

    def range_after(self, pixels: PixelRange, text: str) -> PixelRange:
        pixels.require_fill(self.filling.fill)
        return pixels

    def option(self, xp: Any, size: tuple[int, int], *amounts: Array) -> Option:
        degrees, right, down, scale, shear_x, shear_y = amounts
        return affine.about_centre(xp, size, degrees, (right, down), scale, (shear_x, shear_y))


def affine_warp(
    degrees: Any = 0,
    translate: Any = (0, 0),
    scale: Any = 1,
    shear: Any = (0, 0),
    *,
    method: Any = "bilinear",
    fill: Any = 0,
    mask_fill: Any = 0,
    p: Any = 1,
) -> Op:
    moves = [_limits("translate", one, -MAX_SIDE, MAX_SIDE) for one in _x_and_y("translate", translate)]
    shears = [_limits("shear", one, -80, 80) for one in _x_and_y("shear", shear)]
    limits = (_limits("degrees", degrees, -360, 360), *moves, _limits("scale", scale, 0.05, 20), *shears)
    return Affine(limits, probability(p), filling_of(method, fill, mask_fill))


@dataclasses.dataclass(frozen=True)
class PadCrop(EditOp):
    """Padding on every side, and then a random crop of the old size, is a shift by whole pixels."""

    pad: int
    filling: Filling
    random = geometric = True
    needs_levels = False

    def range_after(self, pixels: PixelRange, text: str) -> PixelRange:
        pixels.require_fill(self.filling.fill)
        return pixels

    def edits(self, canvas: Canvas, context: Context) -> list[Edit]:
        if not context.training:
            return []
        draws = canvas.draws(context)
        right, down = (draws.below(axis, 2 * self.pad + 1) - self.pad for axis in range(2))
        return [one_of(context.xp, [affine.shift(right, down)], 0 * right, self.filling)]


def pad_crop(pad: Any, mode: Any = "constant", *, fill: Any = 0, mask_fill: Any = 0) -> Op:
    reflects = choice("mode", mode, ("constant", "reflect")) == "reflect"
    return PadCrop(
        integer("pad", pad, 0), dataclasses.replace(filling_of("nearest", fill, mask_fill), reflects=reflects)
    )


@dataclasses.dataclass(frozen=True)
class Cutout(EditOp):
    size: tuple[int, int]
    p: float
    fill: tuple[float, ...] | None  # None is the middle of the pixels' range.
    random = True
    needs_levels = False

    def range_after(self, pixels: PixelRange, text: str) -> PixelRange:
        pixels.require_fill(self.fill or ())
        return pixels

    def checked_edits(self, name: str, channels: int, canvas: Canvas, context: Context) -> list[Edit]:
        if self.fill is None and context.training:
            require_known_range(name, context)
        return super().checked_edits(name, channels, canvas, context)

    def edits(self, canvas: Canvas, context: Context) -> list[Edit]:
        if not context.training:
            return []
        draws = canvas.draws(context)
        middle = [draws.below(1 + axis, side) for axis, side in enumerate(canvas.size)]
        box = edits.cut_out(context.xp, middle, self.size, canvas.size)
        return [one_of(context.xp, [box], skips(draws, self.p), Filling(fill=self.fill or (context.pixels.middle,)))]


def cutout(size: Any, p: Any = 1, *, fill: Any = None) -> Op:
    return Cutout(size_of(size), probability(p), None if fill is None else _fill(fill))


def probability(p: Any) -> float:
    return number("p", p, 0, 1)


def filling_of(method: Any, fill: Any, mask_fill: Any) -> Filling:
    return Filling(choice("method", method, WARP_METHODS), _fill(fill), mask_id(mask_fill))


def mask_id(mask_fill: Any) -> int:
    return integer("mask_fill", mask_fill, -(2**31), 2**31 - 1)


def _fill(fill: Any) -> tuple[float, ...]:
    return tuple(number("fill", one) for one in (fill if isinstance(fill, tuple) and fill else [fill]))


def _limits(name: str, value: Any, low: float, high: float) -> Limits:
    """One number is fixed, and a pair is a range to draw from."""
    if isinstance(value, tuple):
        return interval(name, value, low, high)
    return number(name, value, low, high), float(value)


def _x_and_y(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple) or len(value) != 2:
        raise UsageError(f"{name} must be (x, y), where each is a number or a range, as in ((-8, 8), 0).")
    return value
