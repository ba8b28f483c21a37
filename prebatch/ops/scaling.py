"""Ops that change the units of pixels, alike for every image."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops.base import Array, Batch, Context, as_float, is_numeric, number, to_bytes
from prebatch.ops.canvas import Canvas
from prebatch.ops.colour import HsvNoise, PixelOp
from prebatch.ops.functions import EachExample
from prebatch.ops.ranges import PixelRange
from prebatch.ops.steps import Step

_MOST_FLOAT_LEVEL = 1024  # Floats in 0..255 may overshoot, from noise or a bicubic resize.


class Scaling(PixelOp):
    """Multiplies and adds, which the compiled kernel can do while it crops and resizes."""

    def coefficients(self, name: str, channels: int, context: Context) -> tuple[Array, Array]:
        """What pixels are multiplied by, and what is then added: a number, or one for each channel."""
        raise NotImplementedError

    def pixels(self, x: Array, name: str, canvas: Canvas, context: Context) -> Array:
        scale, shift = (
            # Spread over the width, because NumPy is slow over a last axis of 3.
            np.full(x.shape[-2:] if np.ndim(value) else (), value, np.float32)
            for value in self.coefficients(name, x.shape[-1], context)
        )
        x = np.multiply(x, scale, out=x) if context.may_overwrite(x) else as_float(x * scale)
        if shift.any():
            x += shift
        return x


@dataclasses.dataclass(frozen=True)
class ValueRange(Scaling):
    low: float
    high: float

    def range_after(self, pixels: PixelRange, text: str) -> PixelRange:
        pixels.require_known()
        return PixelRange(self.low, self.high, text)

    def coefficients(self, name: str, channels: int, context: Context) -> tuple[Array, Array]:
        scale = (self.high - self.low) / context.pixels.span
        return scale, self.low - context.pixels.black * scale


class VideoRange(ValueRange):
    """The part of `video_from_tfds` that touches pixels."""

    presents, inflates = True, ""


class UnitRange(ValueRange):
    """To 0..1. As in S4L, images that come as floats are taken to be there already."""

    def coefficients(self, name: str, channels: int, context: Context) -> tuple[Array, Array]:
        if name in _floats(context) and not context.pixels.set_by:
            return 1.0, 0.0
        return super().coefficients(name, channels, context)


@dataclasses.dataclass(frozen=True)
class Normalize(Scaling):
    """By given numbers, in whatever units the pixels have here: one for all channels, or one for each."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def range_after(self, pixels: PixelRange, text: str) -> PixelRange:
        pixels.require_known()
        if pixels.set_by and not self.suits(pixels):
            raise UsageError(
                f"its numbers are not for pixels in {pixels}, where {pixels.set_by!r} has put them. "
                "Remove that op, or give the mean and std of such pixels."
            )
        if set(self.mean) == {pixels.black} and set(self.std) == {pixels.span}:
            return PixelRange(0, 1, text)
        return PixelRange.normalized(text)

    def suits(self, pixels: PixelRange) -> bool:
        """Whether pixels of that range can have such a mean and deviation."""
        if self.is_for_fractions and (abs(pixels.span) > 16 or (pixels.black < 0 and min(self.mean) >= 0.25)):
            return False
        return max(self.std) <= 2 * abs(pixels.span) and max(map(abs, self.mean)) <= abs(pixels.middle) + abs(
            pixels.span
        )

    def coefficients(self, name: str, channels: int, context: Context) -> tuple[Array, Array]:
        if self.is_for_fractions and not context.pixels.set_by and name not in context.unknown_range:
            raise UsageError(
                f"it has numbers for pixels in 0..1, but {name!r} is in 0..255. "
                "Put 0_to_1 before it, or multiply its numbers by 255."
            )
        for what, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channels):
                raise UsageError(f"{name!r} has {channels} channel(s), but {what} has {len(values)} numbers.")
        return 1 / np.array(self.std), -np.array(self.mean) / self.std

    @property
    def is_for_fractions(self) -> bool:
        return max(self.std) < 1 and max(self.mean) <= 1


class NormalizeByStatistics(Scaling):
    """By the dataset's mean and standard deviation."""

    def range_after(self, pixels: PixelRange, text: str) -> PixelRange:
        pixels.require_levels()
        return PixelRange.normalized(text)

    def coefficients(self, name: str, channels: int, context: Context) -> tuple[Array, Array]:
        known = context.attributes.get("statistics") or {}
        statistics = known.get(name) or (known.get("image") if name == "video" else None)
        if not statistics:
            raise UsageError(
                f"the dataset has no statistics for {name!r}. Build it with the recipe's `analysis`, "
                "give the numbers as in normalize(mean, std), or use a fixed scale such as -1_to_1."
            )
        mean, deviation = (np.asarray(statistics[key], float).reshape(-1) for key in ("mean", "std"))
        if len(mean) != channels:
            raise UsageError(f"{name!r} has {channels} channels, but its statistics have {len(mean)}.")
        deviation = np.where(deviation > 0, deviation, 1)  # A constant channel becomes 0.
        return 1 / deviation, -mean / deviation


def normalize(mean: Any = None, std: Any = None) -> Scaling:
    if mean is None and std is None:
        return NormalizeByStatistics()
    if mean is None or std is None:
        raise UsageError("give both mean and std, or neither to use the dataset's own.")
    return Normalize(_numbers("mean", mean, -1e9), _numbers("std", std, 1e-9))


def _numbers(name: str, value: Any, low: float) -> tuple[float, ...]:
    return tuple(number(name, one, low, 1e9) for one in (value if isinstance(value, tuple) and value else [value]))


class ToUint8(PixelOp):
    inflates = ""

    def range_after(self, pixels: PixelRange, text: str) -> PixelRange:
        pixels.require_levels()
        return PixelRange(set_by=text)

    def pixels(self, x: Array, name: str, canvas: Canvas, context: Context) -> Array:
        return to_bytes(context.xp, x)


def composed(scalings: Sequence[Step], name: str, channels: int, context: Context) -> tuple[Array, Array]:
    """The one multiplication and addition that these come to."""
    scale, shift = 1.0, 0.0
    for step in scalings:
        op: Any = step.op
        with step.named():
            factor, offset = op.coefficients(name, channels, step.within(context))
        scale = scale * factor
        shift = shift * factor + offset
    return scale, shift


def check_floats(steps: Sequence[Step], batch: Batch, context: Context) -> None:
    """Floats do not say what range they are in. Raises if the values show that the steps assume the wrong one."""
    for step in steps:
        if step.pixels.set_by or isinstance(step.op, EachExample):
            return
        wants_fractions = isinstance(step.op, UnitRange) or (
            isinstance(step.op, Normalize) and step.op.is_for_fractions
        )
        wants_levels = isinstance(step.op, ValueRange | ToUint8 | HsvNoise)
        wants_levels |= isinstance(step.op, Normalize) and min(step.op.std) > 16
        for name in context.unknown_range:
            pixels = batch[name]
            is_float = name in _floats(context)
            if not isinstance(pixels, np.ndarray) or not pixels.size:
                continue
            with step.named():
                if is_float and wants_fractions and pixels.max() > 16:
                    raise UsageError(
                        f"it takes {name!r}, which is {pixels.dtype}, to be in 0..1, but it reaches {pixels.max():g}. "
                        "For pixels in 0..255, put 0_to_1 before it."
                    )
                if isinstance(step.op, ValueRange):
                    _check_levels(name, pixels)
                if is_float and wants_levels and not wants_fractions and _are_fractions(pixels):
                    raise UsageError(
                        f"it takes {name!r} to be in 0..255, but it holds fractions of at most 1, so it is scaled "
                        "already. Leave the op out; normalize(0.5, 0.5) goes from 0..1 to -1..1."
                    )


def _check_levels(name: str, pixels: np.ndarray) -> None:
    most = 255 if pixels.dtype.kind in "iu" else _MOST_FLOAT_LEVEL
    if pixels.max() > most:
        raise UsageError(
            f"it takes {name!r}, which is {pixels.dtype}, to be in 0..255, but it reaches {pixels.max():g}. "
            "Scale it by its own numbers: normalize(0, 65535) takes 16 bits to 0..1."
        )


def check_kept_range(steps: Sequence[Step], batch: Batch, context: Context) -> None:
    """Raises if a user's function took scaled pixels out of their range, and the `steps` after it scale them."""
    ahead = itertools.takewhile(lambda step: not isinstance(step.op, EachExample), steps)
    step = next((step for step in ahead if isinstance(step.op, Scaling)), None)
    if step is None or not steps[0].pixels.set_by:
        return
    for name in context.columns(batch, "image"):
        pixels = batch[name]
        if not isinstance(pixels, np.ndarray) or not is_numeric(pixels) or not pixels.size:
            continue
        if step.pixels.is_far_from(highest := float(pixels.max())):
            with step.named():
                raise UsageError(
                    f"it takes {name!r} to be in {step.pixels}, where {step.pixels.set_by!r} put it, but after your "
                    f"function it reaches {highest:g}. A function must leave pixels in the range that it got them in."
                )


def _floats(context: Context) -> list[str]:
    return [name for name, dtype in context.unknown_range.items() if dtype.kind not in "iu"]


def _are_fractions(pixels: np.ndarray) -> bool:
    if not pixels.max() <= 1:
        return False
    return bool((pixels != np.round(pixels)).any())
