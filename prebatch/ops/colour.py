"""Ops on the values of image columns."""

import dataclasses
import math
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops.base import Array, Batch, Context, Op, as_float
from prebatch.ops.canvas import Canvas
from prebatch.ops.ranges import PixelRange


class PixelOp(Op):
    """Maps each image column, seen as [..., H, W, C]."""

    inflates = "floats"

    def __call__(self, batch: Batch, context: Context) -> Batch:
        result = dict(batch)
        # With no image column, this raises.
        for name in context.columns(batch, "image") or Canvas.of(batch, context, ("image",)).names:
            canvas = Canvas.of({name: batch[name]}, context)
            pixels = self.pixels(canvas.with_channels(batch[name]), name, canvas, context)
            result[name] = canvas.like(pixels, batch[name])
        return result

    def pixels(self, x: Array, name: str, canvas: Canvas, context: Context) -> Array:
        raise NotImplementedError


class Standardize(PixelOp):
    def range_after(self, pixels: PixelRange, text: str) -> PixelRange:
        return PixelRange.normalized(text)

    def pixels(self, x: Array, name: str, canvas: Canvas, context: Context) -> Array:
        x = as_float(x)
        axes = (-3, -2, -1)
        x = x - x.mean(axes, keepdims=True)
        deviation = context.xp.sqrt((x * x).mean(axes, keepdims=True))
        x /= context.xp.maximum(deviation, np.float32(math.prod(x.shape[-3:]) ** -0.5))
        return x


@dataclasses.dataclass(frozen=True)
class ToGray(PixelOp):
    probability: float

    @property
    def random(self) -> bool:  # type: ignore[override]
        return 0 < self.probability < 1

    def pixels(self, x: Array, name: str, canvas: Canvas, context: Context) -> Array:
        x = as_float(x)
        chosen = np.bool_(self.probability)
        if self.random:
            chosen = canvas.draws(context).uniform(0)[..., None, None, None] < self.probability
        grey = sum(x[..., channel : channel + 1] for channel in range(x.shape[-1])) / x.shape[-1]
        return context.xp.where(chosen, grey, x)


class HsvNoise(PixelOp):
    random = needs_levels = True

    def pixels(self, x: Array, name: str, canvas: Canvas, context: Context) -> Array:
        draws = canvas.draws(context)
        limits = (0.1, 2, 0.5, 0.1, 2, 0.5, 0.1)
        noise = [draws.uniform(number, -limit, limit) for number, limit in enumerate(limits)]
        return _per_image(context.xp, hsv_noise, _rgb(x, name), noise)


class InceptionColour(PixelOp):
    """From 0..1 to -1..1, with random brightness and saturation in training."""

    random = True

    def range_after(self, pixels: PixelRange, text: str) -> PixelRange:
        return PixelRange(-1, 1, text)

    def pixels(self, x: Array, name: str, canvas: Canvas, context: Context) -> Array:
        if context.training:
            draws = canvas.draws(context)
            noise = [draws.uniform(0, -32 / 255, 32 / 255), draws.uniform(1, 0.5, 1.5)]
            x = _per_image(context.xp, brighten_and_saturate, _rgb(x, name), noise)
        x = x - np.float32(0.5)
        x *= 2
        return x


def hsv_noise(xp: Any, x: Array, turn: Array, *noise: Array) -> Array:
    """`noise` is the log2 power, the log2 factor and the shift: of saturation, then of value."""
    hue, *rest = _to_hsv(xp, x / np.float32(255))
    saturation, value = (
        xp.clip(xp.maximum(channel, 0) ** xp.exp2(power) * xp.exp2(factor) + shift, 0, 1)
        for channel, (power, factor, shift) in zip(rest, (noise[:3], noise[3:]), strict=True)
    )
    hue = hue + turn
    return _to_rgb(xp, hue - xp.floor(hue), saturation, value * 255)


def brighten_and_saturate(xp: Any, x: Array, shift: Array, factor: Array) -> Array:
    hue, saturation, value = _to_hsv(xp, x + shift[..., None])
    return xp.clip(_to_rgb(xp, hue, xp.clip(saturation * factor, 0, 1), value), 0, 1)


def _per_image(xp: Any, function: Any, x: Array, noise: list[Array]) -> Array:
    """Calls `function` with each image's noise. NumPy goes one by one, which keeps temporaries in cache."""
    noise = [xp.broadcast_to(values, x.shape[:-3])[..., None, None] for values in noise]
    if xp is not np:
        return function(xp, as_float(x), *noise)
    result = np.empty(x.shape, np.float32)
    for at in np.ndindex(x.shape[:-3]):
        result[at] = function(np, as_float(x[at]), *(values[at] for values in noise))
    return result


def _rgb(x: Array, name: str) -> Array:
    if x.shape[-1] != 3:
        raise UsageError(f"it needs RGB, but {name!r} has {x.shape[-1]} channel(s).")
    return x


def _to_hsv(xp: Any, x: Array) -> tuple[Array, Array, Array]:
    red, green, blue = (x[..., channel].copy() for channel in range(3))
    value = xp.maximum(xp.maximum(red, green), blue)
    spread = value - xp.minimum(xp.minimum(red, green), blue)
    saturation = xp.where(value > 0, spread / xp.maximum(value, np.float32(1e-20)), 0)
    sixths = xp.where(green == value, blue - red + 2 * spread, red - green + 4 * spread)
    hue = xp.where(red == value, green - blue, sixths) / (6 * xp.maximum(spread, np.float32(1e-20)))
    return hue - xp.floor(hue), saturation, value


def _to_rgb(xp: Any, hue: Array, saturation: Array, value: Array) -> Array:
    sixths, chroma = hue * 6, saturation * value
    pure = (abs(sixths - 3) - 1, 2 - abs(sixths - 2), 2 - abs(sixths - 4))
    return xp.stack([value - chroma * (1 - xp.clip(channel, 0, 1)) for channel in pure], axis=-1)
