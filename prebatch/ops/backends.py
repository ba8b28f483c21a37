"""The few steps on pixels that each array library does best in a way of its own. All else is written over `xp`."""

import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from prebatch.ops.draws import Array

# Takes images [..., H, W, C] and their numbers [..., n], and gives images of the same shape and type.
ImageFunction = Callable[[Array, Array], Array]

NOISE_BITS = 12


class ArrayBackend:
    """NumPy's ways, from which the others differ."""

    xp: Any = np
    has_uint32 = True

    def send(self, array: Array) -> Array:
        """Puts a small array where the pixels are, before it is made into a large one."""
        return array

    def by_kind(self, kind: Array, functions: Mapping[Any, ImageFunction], pixels: Array, values: Array) -> Array:
        """Gives each image to the function of its kind, if there is one."""
        leading = pixels.shape[:-3]
        result = pixels.copy()
        kind = np.broadcast_to(kind, leading)
        values = np.broadcast_to(values, leading + values.shape[-1:])
        for at in np.ndindex(leading):  # One image's temporaries stay in the processor's cache.
            if function := functions.get(int(kind[at])):
                result[at] = function(pixels[at], values[at])
        return result

    def warp_some(self, is_warped: Array, warp: ImageFunction, pixels: Array, matrices: Array) -> Array:
        return self.by_kind(is_warped, {True: warp}, pixels, matrices)

    def histogram(self, pixels: Array) -> Array:
        """uint8 [..., H, W, C] to int32 [..., C, 256]."""
        planes = np.moveaxis(pixels, -1, -3).reshape(*pixels.shape[:-3], pixels.shape[-1], -1)
        return np.apply_along_axis(np.bincount, -1, planes, minlength=256).astype(np.int32)

    def product(self, subscripts: str, first: Array, second: Array) -> Array:
        """`einsum`, with all of float32's precision."""
        return np.einsum(subscripts, first, second, optimize=True)

    def normal_quantiles(self, steps: Array) -> Array:
        """float32, from whole numbers below 2 ** NOISE_BITS."""
        return self.send(quantile_table())[steps]

    def running_maximum(self, values: Array) -> Array:
        """Along the last axis."""
        return np.maximum.accumulate(values, axis=-1)

    def with_free_sharding(self, function: Callable[..., Any], *arrays: Array) -> Any:
        """Calls a function, however the arrays lie on devices. Its results are shaped like the first array."""
        return function(*arrays)


NUMPY = ArrayBackend()


@functools.cache
def quantile_table() -> np.ndarray:
    count = 1 << NOISE_BITS
    return np.array([statistics.NormalDist().inv_cdf((step + 0.5) / count) for step in range(count)], np.float32)
