"""The edits of colour and sharpness, by Pillow's rules, from uint8 [..., H, W, C] to the same."""

from collections.abc import Callable

import numpy as np

from prebatch.ops.antialias import WEIGHT_ONE
from prebatch.ops.backends import ArrayBackend
from prebatch.ops.base import Array
from prebatch.ops.edits import FACTOR_BITS, Kind


def brightness(backend: ArrayBackend, pixels: Array, values: Array) -> Array:
    return _blend(backend, 0, pixels, values)


def contrast(backend: ArrayBackend, pixels: Array, values: Array) -> Array:
    height, width = pixels.shape[-3:-1]
    # The rounded mean, by way of each row's, since the sum of a large image would not fit in 32 bits.
    sums = _grey(pixels).sum(-2, keepdims=True, dtype=np.int32)
    whole, rest = (part.sum(-3, keepdims=True, dtype=np.int32) for part in (sums // width, sums % width))
    return _blend(backend, (2 * whole + 2 * rest // width + height) // (2 * height), pixels, values)


def saturation(backend: ArrayBackend, pixels: Array, values: Array) -> Array:
    return _blend(backend, _grey(pixels), pixels, values)


def sharpness(backend: ArrayBackend, pixels: Array, values: Array) -> Array:
    """Away from, or towards, a smoothing over 3 x 3 that leaves the border alone."""
    height, width = pixels.shape[-3:-1]
    if min(height, width) < 3:
        return pixels
    levels = pixels.astype(np.int32)
    rows = levels[..., :-2, :, :] + levels[..., 1:-1, :, :] + levels[..., 2:, :, :]
    centre = levels[..., 1:-1, 1:-1, :]
    smooth = (rows[..., :-2, :] + rows[..., 1:-1, :] + rows[..., 2:, :] + 4 * centre + 6) // 13
    change = backend.xp.pad(smooth - centre, [(0, 0)] * (pixels.ndim - 3) + [(1, 1), (1, 1), (0, 0)])
    return _blend(backend, levels + change, pixels, values)


def hue(backend: ArrayBackend, pixels: Array, values: Array) -> Array:
    """A turn in HSV keeps a pixel's highest and lowest level. Its hue is a place on a circle of 6 times their gap."""
    if pixels.shape[-1] == 1:
        return pixels
    xp = backend.xp
    red, green, blue = (pixels[..., at : at + 1].astype(np.int32) for at in range(3))
    top = xp.maximum(xp.maximum(red, green), blue)
    gap = top - xp.minimum(xp.minimum(red, green), blue)
    place = xp.where(green == top, 2 * gap + blue - red, 4 * gap + red - green)
    place = xp.where(red == top, green - blue, place)
    place = place + ((gap * _amount(backend, values) + (1 << FACTOR_BITS - 1)) >> FACTOR_BITS)
    places = (place + gap * np.array([5, 3, 1], np.int32)) % xp.maximum(6 * gap, 1)
    return (top - xp.minimum(xp.maximum(xp.minimum(places, 4 * gap - places), 0), gap)).astype(np.uint8)


def posterize(backend: ArrayBackend, pixels: Array, values: Array) -> Array:
    kept = 256 - (1 << (8 - values[..., 0].astype(np.int32).clip(0, 8)))
    return pixels & backend.xp.asarray(kept).astype(np.uint8)[..., None, None, None]


def solarize(backend: ArrayBackend, pixels: Array, values: Array) -> Array:
    return backend.xp.where(pixels >= _amount(backend, values), 255 - pixels, pixels)


def solarize_add(backend: ArrayBackend, pixels: Array, values: Array) -> Array:
    return backend.xp.where(pixels < 128, _bytes(backend, pixels + _amount(backend, values)), pixels)


def equalize(backend: ArrayBackend, pixels: Array, values: Array) -> Array:
    xp = backend.xp
    levels = np.arange(256, dtype=np.int32)
    height, width, channels = pixels.shape[-3:]
    counts = backend.histogram(pixels)
    before = xp.cumsum(counts, -1).astype(np.int32) - counts
    step = xp.where(counts > 0, before, 0).max(-1, keepdims=True) // 255
    table = xp.where(step > 0, xp.minimum((step // 2 + before) // xp.maximum(step, 1), 255), levels)
    flat = pixels.reshape(*pixels.shape[:-3], height * width, channels).astype(np.int32)
    return xp.take_along_axis(xp.swapaxes(table.astype(np.uint8), -1, -2), flat, -2).reshape(pixels.shape)


def autocontrast(backend: ArrayBackend, pixels: Array, values: Array) -> Array:
    xp = backend.xp
    low = pixels.min((-3, -2), keepdims=True).astype(np.int32)
    gap = pixels.max((-3, -2), keepdims=True).astype(np.int32) - low
    return xp.where(gap > 0, ((pixels - low) * 255 // xp.maximum(gap, 1)).astype(np.uint8), pixels)


def blur(backend: ArrayBackend, pixels: Array, values: Array) -> Array:
    """Across and then down, with the image mirrored at its edges."""
    xp = backend.xp
    radius = values.shape[-1] - 1
    weights = backend.send(values.astype(np.int32)[..., None, None, None])
    for axis in (-2, -3):
        margins = [(0, 0)] * pixels.ndim
        margins[axis], side = (radius, radius), pixels.shape[axis]
        padded = xp.pad(pixels, margins, mode="reflect").astype(np.int32)
        shifted = [padded[(..., slice(at, at + side), *[slice(None)] * (-1 - axis))] for at in range(2 * radius + 1)]
        total = shifted[radius] * weights[..., 0, :, :, :] + WEIGHT_ONE // 2
        for at in range(1, radius + 1):
            total = total + (shifted[radius - at] + shifted[radius + at]) * weights[..., at, :, :, :]
        pixels = _bytes(backend, total // WEIGHT_ONE)
    return pixels


TONES: dict[Kind, Callable[[ArrayBackend, Array, Array], Array]] = {
    Kind.BRIGHTNESS: brightness,
    Kind.CONTRAST: contrast,
    Kind.SATURATION: saturation,
    Kind.SHARPNESS: sharpness,
    Kind.HUE: hue,
    Kind.POSTERIZE: posterize,
    Kind.SOLARIZE: solarize,
    Kind.SOLARIZE_ADD: solarize_add,
    Kind.EQUALIZE: equalize,
    Kind.AUTOCONTRAST: autocontrast,
    Kind.BLUR: blur,
}


def _amount(backend: ArrayBackend, values: Array) -> Array:
    return backend.send(values[..., 0, None, None, None].astype(np.int32))


def _grey(pixels: Array) -> Array:
    levels = pixels.astype(np.int32)
    if pixels.shape[-1] == 1:
        return levels
    return (19595 * levels[..., :1] + 38470 * levels[..., 1:2] + 7471 * levels[..., 2:] + (1 << 15)) >> 16


def _blend(backend: ArrayBackend, base: Array, pixels: Array, values: Array) -> Array:
    """base + factor (pixels - base), rounded down."""
    return _bytes(backend, base + ((pixels.astype(np.int32) - base) * _amount(backend, values) >> FACTOR_BITS))


def _bytes(backend: ArrayBackend, levels: Array) -> Array:
    return backend.xp.clip(levels, 0, 255).astype(np.uint8)
