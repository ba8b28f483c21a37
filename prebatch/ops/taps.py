"""Resampling rules: which stored pixels make each output pixel along an axis, with what weights.

They follow TensorFlow's kernels, down to computing positions in float32.
"""

from typing import Any, NamedTuple

import numpy as np

from prebatch.ops.base import Array
from prebatch.ops.view import Axis, to_float

# What `method=` accepts. The first four are TensorFlow 2's.
METHODS = ("area", "bilinear", "bicubic", "nearest", "legacy_bilinear")
CORNER_ALIGNED = ("aligned_bilinear", "aligned_nearest", "aligned_bicubic")

_CUBIC_STEPS = 1024  # TensorFlow reads its cubic weights from a table of this size.


class Taps(NamedTuple):
    """[..., output pixels, taps]. Weights sum to 1. With none, there is one tap and values are copied."""

    index: Array
    weight: Array = None


def taps_for(xp: Any, axis: Axis, methods: tuple[str, ...], pick: Array = None) -> Taps:
    """With no method, pixels are only selected. With several, `pick` chooses one for each image."""
    if axis.is_uniform and pick is None:
        xp = np  # A constant, which a compiler cannot round differently.
    axis = axis.stacked().stacked()
    out = np.arange(axis.size, dtype=np.int32)[:, None]
    if axis.flip is not None:
        out = xp.where(axis.flip, axis.size - 1 - out, out)
    out = out + axis.offset
    if not methods:
        return Taps(out + axis.start) if axis.pitch is None else _nearest(xp, axis, out, "nearest")
    options = [_taps(xp, axis, out, method) for method in methods]
    if len(options) == 1:
        return options[0]
    slots = np.arange(max(option.index.shape[-1] for option in options))
    index, weight = 0, np.float32(0)
    for number, option in enumerate(options):
        chosen = pick[..., None, None] == number
        count = option.index.shape[-1]
        source = np.minimum(slots, count - 1)
        weights = np.float32(1) if option.weight is None else option.weight[..., source]
        index = xp.where(chosen, option.index[..., source], index)
        weight = xp.where(chosen & (slots < count), weights, weight)
    return Taps(index, weight)


def _taps(xp: Any, axis: Axis, out: Array, method: str) -> Taps:
    if method == "area":
        return _area(xp, axis, out)
    if method.endswith("nearest"):
        return _nearest(xp, axis, out, method)
    position = _position(xp, axis, to_float(out), method)
    if axis.pitch is None:
        low, high = 0, axis.length - 1
    else:
        position = xp.clip(position, 0, to_float(axis.length - 1))
        position = _stored_coordinate(xp, axis, position + 0.5) - 0.5
        low, high = 0, axis.stored - 1
    floor = xp.floor(position)
    fraction = position - floor
    if method.endswith("bilinear"):
        index = floor.astype(np.int32) + np.arange(2, dtype=np.int32)
        weight = xp.concatenate([1 - fraction, fraction], axis=-1)
    else:
        index = floor.astype(np.int32) + np.arange(-1, 3, dtype=np.int32)
        weight = _cubic(xp, fraction, -0.5 if method == "bicubic" else -0.75)
        if method == "bicubic":
            weight = xp.where((index >= low) & (index <= high), weight, 0)
            weight = weight / weight.sum(-1, keepdims=True)
    index = xp.clip(index, low, high)
    return Taps(_in_window(xp, axis, index) if axis.pitch is None else index, weight)


def _position(xp: Any, axis: Axis, out: Array, method: str) -> Array:
    if method in CORNER_ALIGNED:
        return out * (to_float(axis.length - 1) / to_float(xp.maximum(axis.scaled - 1, 1)))
    ratio = to_float(axis.length) / to_float(axis.scaled)
    return out * ratio if method == "legacy_bilinear" else (out + 0.5) * ratio - 0.5


def _cubic(xp: Any, fraction: Array, a: float) -> Array:
    distance = abs(xp.round(fraction * _CUBIC_STEPS) / _CUBIC_STEPS - np.arange(-1, 3, dtype=np.float32))
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return xp.where(distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a)


def _nearest(xp: Any, axis: Axis, out: Array, method: str) -> Taps:
    # In integers, because a compiler's division may break ties the other way than NumPy's.
    is_exact = not (isinstance(axis.length, int) and isinstance(axis.scaled, int))
    if method == "legacy_nearest":  # The pixel nearest to where `legacy_bilinear` looks.
        index = (2 * out * axis.length + axis.scaled) // (2 * axis.scaled)
    elif method in CORNER_ALIGNED and is_exact:
        span = xp.maximum(axis.scaled - 1, 1)
        index = (2 * out * (axis.length - 1) + span) // (2 * span)
    elif method in CORNER_ALIGNED:
        index = xp.floor(_position(np, axis, to_float(out), method) + 0.5).astype(np.int32)
    elif is_exact:
        index = (2 * out + 1) * axis.length // (2 * axis.scaled)
    else:
        ratio = to_float(axis.length) / to_float(axis.scaled)
        index = xp.floor((to_float(out) + 0.5) * ratio).astype(np.int32)
    index = xp.clip(index, 0, axis.length - 1)
    if axis.pitch is None:
        return Taps(_in_window(xp, axis, index))
    centre = _stored_coordinate(xp, axis, to_float(index) + 0.5)
    # A centre that falls on a pixel's edge must land on the same side however it was rounded.
    return Taps(xp.clip(xp.floor(centre + 1.234e-4).astype(np.int32), 0, axis.stored - 1))


def _area(xp: Any, axis: Axis, out: Array) -> Taps:
    ratio = to_float(axis.length) / to_float(axis.scaled)
    begin = to_float(out) * ratio
    end = to_float(out + 1) * ratio
    if axis.pitch is not None:
        edges = _stored_coordinate(xp, axis, begin), _stored_coordinate(xp, axis, end)
        begin = xp.minimum(*edges)
        end = xp.maximum(*edges)
    if axis.pitch is None and isinstance(axis.length, int) and isinstance(axis.scaled, int):
        count = -(-axis.length // axis.scaled) + (axis.length % axis.scaled > 0)
    else:
        count = -(-axis.stored // axis.size) + 1
    index = xp.floor(begin).astype(np.int32) + np.arange(count, dtype=np.int32)
    overlap = xp.maximum(xp.minimum(end, to_float(index + 1)) - xp.maximum(begin, to_float(index)), 0)
    # Under enormous magnification, float32 cannot tell the two edges apart.
    overlap = overlap + np.where(np.arange(count) == 0, 1e-30, 0).astype(np.float32)
    weight = overlap / overlap.sum(-1, keepdims=True)
    if axis.pitch is not None:
        return Taps(xp.clip(index, 0, axis.stored - 1), weight)
    return Taps(_in_window(xp, axis, xp.minimum(index, axis.length - 1)), weight)


def _in_window(xp: Any, axis: Axis, index: Array) -> Array:
    if axis.mirror is not None:
        index = xp.where(axis.mirror, axis.length - 1 - index, index)
    return axis.start + index


def _stored_coordinate(xp: Any, axis: Axis, coordinate: Array) -> Array:
    """From the window's coordinates, in which pixel i covers [i, i + 1), to the stored image's."""
    if axis.mirror is not None:
        coordinate = xp.where(axis.mirror, to_float(axis.length) - coordinate, coordinate)
    return axis.origin + (to_float(axis.start) + coordinate) * axis.pitch
