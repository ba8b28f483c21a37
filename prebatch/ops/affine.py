"""Affine warps: their matrices, and their pixels by Pillow's rules. prebatch/native/warp.h does the same in C.

A pixel (x, y) covers the square from that point to (x + 1, y + 1). A matrix takes the output's points to the input's.
"""

import functools
import math
import operator
from typing import Any

import numpy as np

from prebatch.ops.backends import ArrayBackend
from prebatch.ops.base import Array, as_float
from prebatch.ops.edits import Kind, Option
from prebatch.ops.view import to_float

_PLACE_BITS = 10  # Positions are whole numbers of this part of a pixel, and so are weights of 1.
_ONE = 1 << _PLACE_BITS
_FARTHEST = 1 << 29


def shift(right: Array, down: Array) -> Option:
    return Option(Kind.WARP, (1, 0, -right, 0, 1, -down))


def shear_x(slope: Array) -> Option:
    """About the top left corner."""
    return Option(Kind.WARP, (1, slope, 0, 0, 1, 0))


def shear_y(slope: Array) -> Option:
    return Option(Kind.WARP, (1, 0, 0, slope, 1, 0))


def about_centre(
    xp: Any,
    size: tuple[int, int],
    degrees: Array,
    moved: tuple[Array, Array] = (0, 0),
    scale: Array = 1,
    shear: tuple[Array, Array] = (0, 0),
) -> Option:
    """Shears, scales, turns clockwise, and then moves right and down, as torchvision's `affine` does."""
    turn, skew_x, skew_y = (to_float(angle) * np.float32(math.pi / 180) for angle in (degrees, *shear))
    # The shears and the turn have a determinant of 1, so the inverse has their entries, rearranged.
    cosine = xp.cos(turn - skew_y) / xp.cos(skew_y)
    sine = xp.sin(turn - skew_y) / xp.cos(skew_y)
    slope = xp.tan(skew_x)
    scale = to_float(scale)
    a = (xp.cos(turn) - sine * slope) / scale
    b = (xp.sin(turn) + cosine * slope) / scale
    d = -sine / scale
    e = cosine / scale
    centre_y, centre_x = (np.float32(side / 2) for side in size)
    x, y = centre_x + to_float(moved[0]), centre_y + to_float(moved[1])
    return Option(Kind.WARP, (a, b, centre_x - a * x - b * y, d, e, centre_y - d * x - e * y))


def warp(backend: ArrayBackend, pixels: Array, matrix: Array, method: str, fill: np.ndarray, reflects: bool) -> Array:
    """[..., H, W, C] to the same shape and type. To be interpolated, they are uint8 or float32."""
    xp = backend.xp
    height, width, channels = pixels.shape[-3:]
    x, y = (_places(backend, matrix[..., at : at + 3], height, width) for at in (0, 3))
    flat = pixels.reshape(*pixels.shape[:-3], height * width, channels)

    def taken(rows: Array, columns: Array) -> Array:
        """[..., H, W, taps] to [..., H, W, taps, C]."""
        index = rows * width + columns
        taps = index.shape[-1]
        index = index.reshape(*index.shape[:-3], height * width * taps, 1)
        picked = xp.take_along_axis(flat, index[(None,) * (flat.ndim - index.ndim)], -2)
        return picked.reshape(*picked.shape[:-2], height, width, taps, channels)

    if method == "nearest":
        rows, columns = (
            _mirrored(xp, place >> _PLACE_BITS, side) if reflects else xp.clip(place >> _PLACE_BITS, 0, side - 1)
            for place, side in ((y, height), (x, width))
        )
        result = taken(rows, columns)[..., 0, :]
    else:
        rows, down = _taps(xp, y, height, method)
        columns, across = _taps(xp, x, width, method)
        dtype = np.int32 if pixels.dtype == np.uint8 else np.float32
        down = down.astype(dtype)
        across = across.astype(dtype)[..., None]

        def weighed(values: Array, weights: Array) -> Array:
            """A tap with no weight must not pass on a depth that is not finite."""
            return (values if dtype == np.int32 else xp.where(weights == 0, 0, values)) * weights

        result = 0
        for tap in range(rows.shape[-1]):
            terms = weighed(taken(rows[..., tap : tap + 1], columns).astype(dtype), across)
            # Not a reduction, which XLA's code for CPUs can crash in when it has seven axes.
            along = functools.reduce(operator.add, (terms[..., at, :] for at in range(terms.shape[-2])))
            result = result + weighed(along, down[..., tap : tap + 1])
        if pixels.dtype == np.uint8:
            result = xp.clip((result + _ONE * _ONE // 2) >> 2 * _PLACE_BITS, 0, 255).astype(np.uint8)
        else:
            result = result / (_ONE * _ONE)
    if reflects:
        return result
    return xp.where((x >= 0) & (x < width * _ONE) & (y >= 0) & (y < height * _ONE), result, fill)


def _places(backend: ArrayBackend, row: Array, height: int, width: int) -> Array:
    """One coordinate of the input for each output pixel's centre: int32 [..., H, W, 1]."""
    xp = backend.xp

    def whole(term: Array) -> Array:
        return xp.round(xp.clip(term * _ONE, -_FARTHEST, _FARTHEST)).astype(np.int32)

    across = whole(row[..., :1] * (as_float(np.arange(width)) + 0.5))
    down = whole(row[..., 1:2] * (as_float(np.arange(height)) + 0.5)) + whole(row[..., 2:])
    return backend.send(down[..., :, None, None]) + backend.send(across[..., None, :, None])


def _mirrored(xp: Any, index: Array, side: int) -> Array:
    period = max(2 * side - 2, 1)
    index = index % period
    return xp.minimum(index, period - index)


def _taps(xp: Any, place: Array, side: int, method: str) -> tuple[Array, Array]:
    """The pixels around each place, and their weights, which sum to `_ONE`."""
    place = (place - _ONE // 2 + 2) >> 2  # In 256ths, from the first pixel's centre.
    past = place & 255
    if method == "bilinear":
        offsets = np.array([0, 1], np.int32)
        weights = [_ONE - 4 * past, 4 * past]
    else:
        rest, half = 256 - past, 1 << 13
        first = -((past * rest * rest + half) >> 14)
        last = -((past * past * rest + half) >> 14)
        third = (past * (65536 + past * rest) + half) >> 14
        offsets = np.array([-1, 0, 1, 2], np.int32)
        weights = [first, _ONE - first - third - last, third, last]
    return xp.clip((place >> 8) + offsets, 0, side - 1), xp.concatenate(weights, -1)
