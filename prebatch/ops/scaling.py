"""Ops that change the units of pixels, alike for every image."""

import dataclasses
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops.base import Array, Context, as_float, number
from prebatch.ops.canvas import Canvas
from prebatch.ops.colour import PixelOp


class Scaling(PixelOp):
    """Multiplies and adds, which the compiled kernel can do while it crops and resizes."""

    rescales = True

    def coefficients(self, name: str, channels: int, is_integer: bool, context: Context) -> tuple[Array, Array]:
        """What pixels are multiplied by, and what is then added: a number, or one for each channel."""
        raise NotImplementedError

    def pixels(self, x: Array, name: str, canvas: Canvas, context: Context) -> Array:
        scale, shift = (
            # Spread over the width, because NumPy is slow over a last axis of 3.
            np.full(x.shape[-2:] if np.ndim(value) else (), value, np.float32)
            for value in self.coefficients(name, x.shape[-1], x.dtype.kind in "iu", context)
        )
        x = np.multiply(x, scale, out=x) if context.may_overwrite(x) else as_float(x * scale)
        if shift.any():
            x += shift
        return x


@dataclasses.dataclass(frozen=True)
class ValueRange(Scaling):
    low: float
    high: float

    def coefficients(self, name: str, channels: int, is_integer: bool, context: Context) -> tuple[Array, Array]:
        return (self.high - self.low) / 255, self.low


class VideoRange(ValueRange):
    """The part of `video_from_tfds` that touches pixels."""

    presents, inflates = True, ""


class UnitRange(Scaling):
    """Integers go to 0..1. Floats are taken to be there already."""

    def coefficients(self, name: str, channels: int, is_integer: bool, context: Context) -> tuple[Array, Array]:
        return 1 / 255 if is_integer else 1.0, 0.0


@dataclasses.dataclass(frozen=True)
class Normalize(Scaling):
    """By given numbers, in whatever units the pixels have here: one for all channels, or one for each."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def coefficients(self, name: str, channels: int, is_integer: bool, context: Context) -> tuple[Array, Array]:
        for what, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channels):
                raise UsageError(f"{name!r} has {channels} channel(s), but {what} has {len(values)} numbers.")
        return 1 / np.array(self.std), -np.array(self.mean) / self.std

    @property
    def is_for_fractions(self) -> bool:
        return max(self.std) < 1 and max(self.mean) <= 1


class NormalizeByStatistics(Scaling):
    """By the dataset's mean and standard deviation."""

    needs_levels = True

    def coefficients(self, name: str, channels: int, is_integer: bool, context: Context) -> tuple[Array, Array]:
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
    needs_levels, inflates = True, ""

    def pixels(self, x: Array, name: str, canvas: Canvas, context: Context) -> Array:
        return x if x.dtype == np.uint8 else context.xp.round(as_float(x).clip(0, 255)).astype(np.uint8)
