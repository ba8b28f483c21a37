"""Resampling of one image during a build: the rules of `prebatch.ops`, as fast as OpenCV allows."""

from typing import Any

import cv2
import numpy as np

from prebatch.ops.resample import resample
from prebatch.ops.view import View


def resample_stored(xp: Any, pixels: np.ndarray, view: View, methods: tuple[str, ...]) -> np.ndarray:
    """[H,W,C] to [h,w,C] of the same dtype; integers are rounded."""
    y, x = view.y, view.x
    shrinks = y.scaled <= y.length and x.scaled <= x.length
    if methods == ("area",) and shrinks and pixels.dtype == np.uint8 and pixels.ndim == 3 and pixels.shape[2] <= 4:
        cv2.setNumThreads(0)
        window = pixels[y.start : y.start + y.length, x.start : x.start + x.length]
        result = cv2.resize(window, (x.scaled, y.scaled), interpolation=cv2.INTER_AREA)
        return result.reshape(y.scaled, x.scaled, -1)[y.offset : y.offset + y.size, x.offset : x.offset + x.size]
    result = resample(np, pixels, view, methods)
    if result.dtype != pixels.dtype and pixels.dtype.kind in "iu":
        limits = np.iinfo(pixels.dtype)
        result = np.rint(result).clip(limits.min, limits.max)
    return result.astype(pixels.dtype, copy=False)
