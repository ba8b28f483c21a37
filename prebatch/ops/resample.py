"""Makes the pixels that a view describes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from prebatch.ops import antialias
from prebatch.ops.backends import ArrayBackend
from prebatch.ops.base import Array, as_float
from prebatch.ops.taps import Taps, taps_for
from prebatch.ops.view import View


def resample(backend: ArrayBackend, pixels: Array, view: View, methods: tuple[str, ...]) -> Array:
    """[..., H, W, C] to [..., h, w, C]: float32 if interpolated, and otherwise of the same dtype.

    Antialiased uint8 stays uint8. The leading axes broadcast against the view's.
    """
    if antialias.is_antialiased(methods):
        return antialias.resize(backend, pixels, view, methods[0])
    xp = backend.xp
    y, x = view.y, view.x
    if not methods and y.is_uniform and x.is_uniform:
        return pixels[..., y.offset : y.offset + y.size, x.offset : x.offset + x.size, :]
    pick = backend.send(view.pick) if len(methods) > 1 else None
    down, across = (taps_for(xp, axis.mapped(backend.send), methods, pick) for axis in (y, x))
    if xp is np:
        result = _image_by_image(pixels, down, across)
    elif pixels.dtype == np.uint8 and down.weight is not None:
        result = _by_products(backend, pixels, down, across)
    else:  # A product would spread a depth that is not finite over its whole row.
        rows = _along(xp, pixels, down, -3)
        result = _along(xp, rows, across, -2)
    if methods == ("area",) and pixels.dtype == np.uint8:  # Weights can sum to a hair over 1.
        return result.clip(0, 255, out=result) if xp is np else result.clip(0, 255)
    return result


def _by_products(backend: ArrayBackend, pixels: Array, down: Taps, across: Taps) -> Array:
    """Accelerators are built for matrix products, and are poor at picking pixels."""

    def matrix(taps: Taps, stored: int) -> Array:
        index = backend.send(taps.index)
        weight = backend.send(taps.weight)
        pixel = np.arange(stored, dtype=np.int32)
        return sum(as_float(index[..., at, None] == pixel) * weight[..., at, None] for at in range(index.shape[-1]))

    rows = backend.product("...hwc,...yh->...ywc", as_float(pixels), matrix(down, pixels.shape[-3]))
    return backend.product("...ywc,...xw->...yxc", rows, matrix(across, pixels.shape[-2]))


def _blend(take: Callable[[int], Array], weight: Callable[[int], Array], count: int, out: Array = None) -> Array:
    """Sums differences from the first tap, which keeps flat regions exact. `out` is for NumPy only."""
    result = first = as_float(take(0))
    for tap in range(1, count):
        change = as_float(take(tap))
        change -= first
        change *= weight(tap)
        if out is not None:
            result = np.add(result, change, out=out)
        else:
            change += result
            result = change
    if out is not None and count == 1:
        out[...] = result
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
    down, across = without_idle_taps(down), without_idle_taps(across)
    tables = [table for table in (*down, *across) if table is not None]
    leading = np.broadcast_shapes(pixels.shape[:-3], *(table.shape[:-2] for table in tables))
    height = down.index.shape[-2]
    width = across.index.shape[-2]
    channels = pixels.shape[-1]
    dtype = pixels.dtype if down.weight is None else np.float32
    result = np.empty((*leading, height, width, channels), dtype)
    pixels = np.broadcast_to(pixels, leading + pixels.shape[-3:])
    down, across = (
        Taps(*(None if table is None else np.broadcast_to(table, leading + table.shape[-2:]) for table in taps))
        for taps in (down, across)
    )
    scratch = _Scratch()
    for at in np.ndindex(leading):
        rows, columns = down.index[at], across.index[at]
        if down.weight is None:
            _select(pixels[at], rows[:, 0], columns[:, 0], result[at])
        else:
            taps = Taps(rows, down.weight[at]), Taps(columns, across.weight[at])
            _interpolate(pixels[at], *taps, result[at], scratch)
    return result


def without_idle_taps(taps: Taps) -> Taps:
    """Taps are counted for the worst case that a compiler must allow for; NumPy can see the weights."""
    if taps.weight is None:
        return taps
    used = np.flatnonzero(taps.weight.reshape(-1, taps.weight.shape[-1]).any(axis=0))
    return Taps(taps.index[..., used], taps.weight[..., used])


def _flat(columns: np.ndarray, channels: int) -> np.ndarray:
    """Indexes a row whose channels are folded into it, because NumPy is slow over a last axis of 3."""
    return (columns[..., None] * channels + np.arange(channels)).reshape(*columns.shape[:-1], -1)


def _select(image: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    if (np.diff(columns) == 1).all():
        out[...] = image[rows, columns[0] : columns[-1] + 1]
    else:
        flat = image[rows].reshape(len(rows), -1)
        flat.take(_flat(columns, image.shape[-1]), 1, out.reshape(len(rows), -1), "clip")


class _Scratch:
    """Buffers that one image after another reuses: fresh pages would cost more than the arithmetic."""

    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}

    def get(self, name: str, shape: tuple[int, int], dtype: Any = np.float32) -> np.ndarray:
        size = shape[0] * shape[1] * np.dtype(dtype).itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = np.empty(size, np.uint8)
        return np.ndarray(shape, dtype, self._buffers[name])

    def blend(self, x: np.ndarray, axis: int, index: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        def take(tap: int) -> np.ndarray:
            taken = self.get("other" if tap else "first", out.shape)
            if x.dtype == np.float32:
                return x.take(index[tap], axis, taken, "clip")
            taken[...] = x.take(index[tap], axis, self.get("stored", out.shape, x.dtype), "clip")
            return taken

        _blend(take, weight.__getitem__, len(index), out)


def _interpolate(image: np.ndarray, down: Taps, across: Taps, out: np.ndarray, scratch: _Scratch) -> None:
    """Picking columns costs far more than picking rows, so it happens on whichever side has fewer rows."""
    channels = image.shape[-1]
    top = down.index.min()
    bottom = down.index.max() + 1
    image = image[top:bottom].reshape(bottom - top, -1)
    out = out.reshape(len(out), -1)
    vertical = 0, down.index.T - top, down.weight.T[..., None]
    horizontal = 1, _flat(across.index.T, channels), np.repeat(across.weight.T, channels, axis=1)
    if len(image) <= len(out):
        first = horizontal
        second = vertical
        shape = (len(image), out.shape[1])
    else:
        first = vertical
        second = horizontal
        shape = (len(out), image.shape[1])
    halfway = scratch.get("halfway", shape)
    scratch.blend(image, *first, halfway)
    scratch.blend(halfway, *second, out)
