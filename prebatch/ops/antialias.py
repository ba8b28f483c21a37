"""Pillow's and PyTorch's resizing, whose filter widens as an image shrinks. prebatch/native/antialias.h has it in C.

uint8 goes across and then down, and is rounded after each, as in Pillow. Its weights are whole numbers, so that every
sum is exact in float32, in whatever order a library adds.
"""

from typing import Any, NamedTuple

import numpy as np

from prebatch.ops.backends import NUMPY, ArrayBackend
from prebatch.ops.base import Array, as_float
from prebatch.ops.view import Axis, View, to_float

# By the name that `method=` has for each.
ANTIALIASED = {"bilinear": "antialiased_bilinear", "bicubic": "antialiased_bicubic"}
WEIGHT_ONE = 1 << 14
_PLACES = 1 << 12  # Positions are counted in this part of a pixel.


class Sampling(NamedTuple):
    """Output pixel i is number n = `first` + i `direction` of the resized window, and blank unless n < `scaled`.

    Its centre is at `edge` + (n + 0.5) `step` in the stored image, of which it may use the pixels from `low` to before
    `high`. Each is float32, for each image or for all.
    """

    first: Array
    direction: Array
    scaled: Array
    edge: Array
    step: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, xp: Any, axis: Axis) -> "Sampling":
        first, direction = axis.order()
        edge, step = axis.line(xp)
        begin, end = axis.bounds()
        low = xp.clip(xp.floor(begin + np.float32(1e-3)), 0, axis.stored - 1)
        high = xp.clip(xp.ceil(end - np.float32(1e-3)), low + 1, axis.stored)
        return cls(*(to_float(field) for field in (first, direction, axis.scaled, edge, step, low, high)))


def is_antialiased(methods: tuple[str, ...]) -> bool:
    return len(methods) == 1 and methods[0] in ANTIALIASED.values()


def resize(backend: ArrayBackend, pixels: Array, view: View, method: str) -> Array:
    """[..., H, W, C] to [..., h, w, C]: uint8 from uint8, and otherwise float32."""
    down, across = (Sampling.of(backend.xp, axis) for axis in (view.y, view.x))
    if backend is not NUMPY:
        return _resized(backend, pixels, down, across, view.size, method)
    leading = np.broadcast_shapes(pixels.shape[:-3], *map(np.shape, (*down, *across)))
    result = np.empty((*leading, *view.size, pixels.shape[-1]), np.uint8 if pixels.dtype == np.uint8 else np.float32)
    pixels = np.broadcast_to(pixels, leading + pixels.shape[-3:])
    for at in np.ndindex(leading):
        own = (Sampling(*(np.broadcast_to(field, leading)[at] for field in one)) for one in (down, across))
        result[at] = _resized(backend, pixels[at], next(own), next(own), view.size, method)
    return result


def _resized(
    backend: ArrayBackend, pixels: Array, down: Sampling, across: Sampling, size: tuple[int, int], method: str
) -> Array:
    xp = backend.xp
    is_bytes = pixels.dtype == np.uint8
    for subscripts, sampling, stored, side in (
        ("...hwc,...xw->...hxc", across, pixels.shape[-2], size[1]),
        ("...hxc,...yh->...yxc", down, pixels.shape[-3], size[0]),
    ):
        weights = _weights(backend, sampling, stored, side, method)
        total = xp.maximum(weights.sum(-1, keepdims=True), 1)
        if is_bytes:
            weights = xp.round(weights * (np.float32(WEIGHT_ONE) / total)) / WEIGHT_ONE
            pixels = xp.clip(xp.floor(backend.product(subscripts, as_float(pixels), weights) + 0.5), 0, 255)
        else:
            pixels = backend.product(subscripts, as_float(pixels), weights / total)
    return pixels.astype(np.uint8) if is_bytes else pixels


def _weights(backend: ArrayBackend, sampling: Sampling, stored: int, size: int, method: str) -> Array:
    """[..., size, stored]: whole numbers, still to be divided by their sum."""
    xp = backend.xp
    first, direction, scaled, edge, step, low, high = (
        backend.send(xp.asarray(field)[..., None, None]) for field in sampling
    )
    number = first + direction * np.arange(size, dtype=np.float32)[:, None]
    # Each term is rounded alone, or a compiler could fuse the product with the sum and round otherwise.
    centre = xp.round(edge * _PLACES).astype(np.int32) + xp.round((number + 0.5) * step * _PLACES).astype(np.int32)
    index = np.arange(stored, dtype=np.int32)
    narrowing = np.float32(1 / _PLACES) / xp.maximum(abs(step), 1)
    distance = as_float(abs(index * _PLACES + _PLACES // 2 - centre)) * narrowing
    if method == ANTIALIASED["bilinear"]:
        weights = xp.maximum(1 - distance, 0)
    else:
        distance = xp.minimum(distance, 2)
        near = (1.5 * distance - 2.5) * distance * distance + 1
        weights = xp.where(distance < 1, near, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2)
    is_used = (as_float(index) >= low) & (as_float(index) < high) & (number < scaled)
    return xp.where(is_used, xp.round(weights * WEIGHT_ONE), 0)
