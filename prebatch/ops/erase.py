"""Random erasing: a box of noise, or of one value, on pixels of any range."""

import dataclasses
import functools
from typing import Any

import numpy as np

from prebatch.ops.adjust import probability, skips
from prebatch.ops.backends import NOISE_BITS, ArrayBackend
from prebatch.ops.base import Array, Context, Op, as_float, interval, number, to_bytes
from prebatch.ops.boxes import first_fit, random_sides
from prebatch.ops.canvas import Canvas
from prebatch.ops.colour import PixelOp
from prebatch.ops.editing import in_box, require_known_range
from prebatch.ops.ranges import PixelRange

_NOISE = "noise"


@dataclasses.dataclass(frozen=True)
class Patch:
    """A box holds `middle` + `spread` z, kept from `low` to `high`, where z is standard normal."""

    middle: float
    spread: float = 0.0
    low: float = -np.inf
    high: float = np.inf


@dataclasses.dataclass(frozen=True)
class Erase(PixelOp):
    p: float
    areas: tuple[float, float]
    ratios: tuple[float, float]
    value: float | None  # None is noise.
    random = True

    def range_after(self, pixels: PixelRange, text: str) -> PixelRange:
        pixels.require_fill(() if self.value is None else (self.value,))
        return pixels

    def _patch(self, pixels: PixelRange) -> Patch:
        if self.value is not None:
            return Patch(self.value)
        if pixels.is_normalized:
            return Patch(0, 1)
        # A quarter of the range is about the deviation of photos.
        return Patch(pixels.middle, abs(pixels.span) / 4, *sorted((pixels.black, pixels.white)))

    def erased(self, name: str, canvas: Canvas, context: Context) -> tuple[Array, Patch]:
        """Boxes as float32 [..., 5], and what they hold. Each is its top, left, bottom, right and its noise's key."""
        if self.value is None:
            require_known_range(name, context)
        xp = context.xp
        draws = canvas.draws(context)
        height, width = canvas.size
        # The ratio is height over width here, unlike a crop's.
        w, h = random_sides(xp, draws, 4, np.float32(height * width), self.areas, self.ratios)
        h, w, _ = first_fit(xp, (h < height) & (w < width), h, w)
        h = h * (1 - skips(draws, self.p))
        top, left = draws.below(1, height - h + 1), draws.below(2, width - w + 1)
        boxes = xp.stack([as_float(field) for field in (top, left, top + h, left + w, draws.bits(3) >> 8)], -1)
        return boxes, self._patch(context.pixels)

    def pixels(self, x: Array, name: str, canvas: Canvas, context: Context) -> Array:
        if not context.training:
            return x
        boxes, patch = self.erased(name, canvas, context)
        backend = context.backend
        cover = functools.partial(_covered, backend, patch)
        is_erased = (boxes[..., 2] > boxes[..., 0]).astype(np.int32)
        return backend.by_kind(is_erased, {1: cover}, x if x.dtype == np.uint8 else as_float(x), boxes)


def erase(p: Any = 0.25, scale: Any = (0.02, 1 / 3), ratio: Any = (0.3, 1 / 0.3), value: Any = _NOISE) -> Op:
    constant = None if value == _NOISE else number(f"value, unless it is {_NOISE},", value)
    return Erase(probability(p), interval("scale", scale, 0, 1), interval("ratio", ratio, 0.01, 100), constant)


def _covered(backend: ArrayBackend, patch: Patch, pixels: Array, boxes: Array) -> Array:
    xp = backend.xp
    values = np.array([patch.middle], np.float32)
    if patch.spread:
        noise = backend.normal_quantiles(_hashed(backend, boxes[..., 4], pixels.shape[-3:]))
        values = xp.clip(noise * np.float32(patch.spread) + np.float32(patch.middle), patch.low, patch.high)
    if pixels.dtype == np.uint8:
        values = to_bytes(xp, values)
    return xp.where(in_box(backend, boxes, pixels.shape[-3:-1]), values, pixels)


def _hashed(backend: ArrayBackend, key: Array, shape: tuple[int, ...]) -> Array:
    """NOISE_BITS random bits for each value of an image, in int32, since PyTorch has no arithmetic on uint32."""
    height, width, channels = shape
    rows = np.arange(height, dtype=np.int32)[:, None, None] * (width * channels)
    places = backend.send(rows) + backend.send(np.arange(width * channels, dtype=np.int32).reshape(width, channels))
    x = places * _signed(0x9E3779B1) + backend.send(key[..., None, None, None].astype(np.int32))
    x = (x ^ (x >> 16 & 0xFFFF)) * _signed(0x85EBCA6B)
    x = (x ^ (x >> 13 & 0x7FFFF)) * _signed(0xC2B2AE35)
    return x >> 32 - NOISE_BITS & (1 << NOISE_BITS) - 1


def _signed(word: int) -> np.int32:
    return np.uint32(word).view(np.int32)
