"""Resampling of one image during a build, by the rules of `prebatch.ops`.

Each axis is a product with a sparse matrix of that axis's taps. This is faster than OpenCV's
INTER_AREA, is right when an axis grows, and computes only the pixels that a following crop keeps.
The loops in SciPy, NumPy and OpenCV all release the GIL.
"""

import functools
from typing import Any

import cv2
import numpy as np
from scipy import sparse

from prebatch import native
from prebatch.ops.antialias import is_antialiased
from prebatch.ops.backends import ArrayBackend
from prebatch.ops.compiled import Resampler
from prebatch.ops.resample import resample
from prebatch.ops.taps import taps_for
from prebatch.ops.view import Axis, View

# Values converted to float at a time: they stay in cache, and a huge photo needs no huge copy.
_STRIP_VALUES = 500_000


def resample_stored(backend: ArrayBackend, pixels: np.ndarray, view: View, methods: tuple[str, ...]) -> np.ndarray:
    """[H,W,C] to [h,w,C] of the same dtype; integers are rounded."""
    if is_antialiased(methods) and pixels.dtype == np.uint8 and (kernels := native.kernels()):
        return Resampler(kernels, threads=1)(backend, pixels, view, methods)  # The same bytes as without them.
    is_photo = pixels.dtype == np.uint8 and pixels.ndim == 3 and pixels.shape[2] <= 4
    # Bicubic weights can be negative, and so can their result, which the photo path does not clip.
    if is_photo and methods and methods[0] in ("area", "bilinear", "legacy_bilinear"):
        return _resample_photo(pixels, view, methods[0])
    result = resample(backend, pixels, view, methods)
    if result.dtype != pixels.dtype and pixels.dtype.kind != "f":
        result = np.rint(result)
        if pixels.dtype.kind != "b":
            result = result.clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    return result.astype(pixels.dtype, copy=False)


def _resample_photo(pixels: np.ndarray, view: View, method: str) -> np.ndarray:
    cv2.setNumThreads(0)  # The build already runs a worker on every core.
    height, width = view.size
    channels = pixels.shape[2]
    [(_, columns, across)] = _matrices(view.x, method, width)
    pixels = pixels[:, columns]
    values_per_row = pixels[0].size * max(1, view.y.length / view.y.scaled)
    # A power of two, so that photos of one height share their matrices.
    strip_rows = 1 << max(1, int(_STRIP_VALUES / values_per_row)).bit_length() - 1
    result = np.empty((height, width, channels), np.uint8)
    for out, rows, down in _matrices(view.y, method, strip_rows):
        strip = pixels[rows].astype(np.float32)
        strip = down @ strip.reshape(len(strip), -1)
        # Transposed, a column of pixels is contiguous, which is what the product is fast on.
        strip = cv2.transpose(strip.reshape(len(strip), -1, channels))
        strip = cv2.convertScaleAbs(across @ strip.reshape(len(strip), -1))
        cv2.transpose(strip.reshape(width, -1, channels), result[out])
    return result


@functools.lru_cache(maxsize=4096)
def _matrices(axis: Axis, method: str, step: int) -> list[tuple[slice, slice, Any]]:
    """For each `step` output pixels: which they are, the stored pixels that they need, and the weights."""
    taps = taps_for(np, axis, (method,))
    parts = []
    for start in range(0, axis.size, step):
        index, weight = (table[start : start + step] for table in taps)
        used = weight > 0
        index = index[used]
        ends = np.cumsum([0, *used.sum(axis=1).tolist()], dtype=np.int32)
        low = int(index.min())
        high = int(index.max()) + 1
        matrix = sparse.csr_array((weight[used], index - low, ends), shape=(len(weight), high - low))
        parts.append((slice(start, start + step), slice(low, high), matrix))
    return parts
