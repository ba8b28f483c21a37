"""Makes the pixels that a view describes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from prebatch.ops.base import Array, as_float
from prebatch.ops.taps import Taps, taps_for
from prebatch.ops.view import View


def resample(xp: Any, pixels: Array, view: View, methods: tuple[str, ...]) -> Array:
    """[..., H, W, C] to [..., h, w, C]: float32 if interpolated, and otherwise of the same dtype.

    The leading axes broadcast against the view's.
    """
    y, x = view.y, view.x
    if not methods and y.is_uniform and x.is_uniform:
        return pixels[..., y.offset : y.offset + y.size, x.offset : x.offset + x.size, :]
    down, across = (taps_for(xp, axis, methods, view.pick if len(methods) > 1 else None) for axis in (y, x))
    if xp is np:
        result = _image_by_image(pixels, down, across)
    else:
        result = _along(xp, _along(xp, pixels, down, -3), across, -2)
    if methods == ("area",) and pixels.dtype == np.uint8:  # Weights can sum to a hair over 1.
        return result.clip(0, 255, out=result if xp is np else None)
    return result


def _blend(take: Callable[[int], Array], weight: Callable[[int], Array], count: int) -> Array:
    """Sums differences from the first tap, which keeps flat regions exact."""
    result = first = as_float(take(0))
    for tap in range(1, count):
        change = as_float(take(tap))
        change -= first
        change *= weight(tap)
        change += result
        result = change
    return result


def _along(xp: Any, pixels: Array, taps: Taps, axis: int) -> Array:
    def spread(values: Array, tap: int) -> Array:
        values = values[..., tap]
        values = values[..., :, None, None] if axis == -3 else values[..., None, :, None]
        return values[(None,) * (pixels.ndim - values.ndim)]

    def take(tap: int) -> Array:
        return xp.take_along_axis(pixels, spread(taps.index, tap), axis, mode="clip")

    if taps.weight is None:
        return take(0)
    return _blend(take, lambda tap: spread(taps.weight, tap), taps.index.shape[-1])


def _image_by_image(pixels: np.ndarray, down: Taps, across: Taps) -> np.ndarray:
    """The same as `_along` twice, but one image's temporaries stay in the processor's cache."""
    tables = [table for table in (*down, *across) if table is not None]
    leading = np.broadcast_shapes(pixels.shape[:-3], *(table.shape[:-2] for table in tables))
    height, width, channels = down.index.shape[-2], across.index.shape[-2], pixels.shape[-1]
    dtype = pixels.dtype if down.weight is None else np.float32
    result = np.empty((*leading, height, width, channels), dtype)
    pixels = np.broadcast_to(pixels, leading + pixels.shape[-3:])
    down, across = (
        Taps(*(None if table is None else np.broadcast_to(table, leading + table.shape[-2:]) for table in taps))
        for taps in (down, across)
    )
    for at in np.ndindex(leading):
        rows, columns = down.index[at], across.index[at]
        left = columns.min()
        window = pixels[at][:, left : columns.max() + 1]
        if down.weight is None:
            window[rows[:, 0]].take(columns[:, 0] - left, axis=1, out=result[at], mode="clip")
        else:
            result[at] = _interpolate(window, Taps(rows, down.weight[at]), Taps(columns - left, across.weight[at]))
    return result


def _interpolate(image: np.ndarray, down: Taps, across: Taps) -> np.ndarray:
    channels = image.shape[-1]
    image = image.reshape(len(image), -1)
    tall = _blend(lambda tap: image[down.index[:, tap]], lambda tap: down.weight[:, tap, None], down.index.shape[1])
    # Channels are folded into the row, because NumPy is slow over a last axis of 3.
    index = (across.index.T[:, :, None] * channels + np.arange(channels)).reshape(across.index.shape[1], -1)
    weight = np.repeat(across.weight.T, channels, axis=1)
    result = _blend(lambda tap: tall.take(index[tap], axis=1, mode="clip"), lambda tap: weight[tap], len(index))
    return result.reshape(len(result), -1, channels)
