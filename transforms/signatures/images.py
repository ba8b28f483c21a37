"""An image's signature: a perceptual hash of its shapes, and a coarse grid of its colours."""

import numpy as np

from transforms import signatures
from transforms.signatures import IMAGE, SIGNATURE_BYTES

HASH_BITS = 256
HASH = slice(1, 33)  # Of a signature's bytes, like the next.
COLOURS = slice(33, 108)

_SIDE, _FREQUENCIES, _GRID = 64, 16, 5
_GREY = np.array([77, 150, 29])
# Whole numbers, so that every machine gets the same bits.
_COSINES = np.rint(
    1024 * np.cos(np.pi / _SIDE * np.outer(np.arange(1, _FREQUENCIES + 1), np.arange(_SIDE) + 0.5))
).astype(np.int64)
_LEVEL = int(_GREY.sum()) * 1024**2 * _SIDE // 2  # One grey level, as a coefficient of an orthonormal transform.
_LEAST_DETAIL = 1  # In levels. Under it, the bits would tell only of rounding, and most would be equal.


def is_image(value: object) -> bool:
    """Whether `value` is one picture of 8 or 16 bits, with up to four channels."""
    if not isinstance(value, np.ndarray) or value.dtype not in (np.uint8, np.uint16):
        return False
    return bool(value.size) and (value.ndim == 2 or (value.ndim == 3 and value.shape[2] <= 4))


def of_image(pixels: np.ndarray) -> np.ndarray:
    """The signature of `pixels`. Each bit says whether one low frequency of their grey is above the median.

    An image with too little detail for that, such as a blank page or a gradient, is compared by its pixels.
    """
    import cv2

    channels = pixels.reshape(*pixels.shape[:2], -1)
    colour = channels[..., :3] if channels.shape[2] >= 3 else channels[..., :1].repeat(3, axis=2)
    colour = np.ascontiguousarray(colour if colour.dtype == np.uint8 else colour >> 8, np.uint8)
    method = cv2.INTER_AREA if max(colour.shape[:2]) >= _SIDE else cv2.INTER_LINEAR_EXACT
    small = cv2.resize(colour, (_SIDE, _SIDE), interpolation=method)
    frequencies = (_COSINES @ (small @ _GREY) @ _COSINES.T).ravel()
    if np.median(np.abs(frequencies)) < _LEAST_DETAIL * _LEVEL:
        return signatures.of_exact(IMAGE, str(channels.shape).encode() + pixels.tobytes())
    made = np.zeros(SIGNATURE_BYTES, np.uint8)
    made[0] = IMAGE
    made[HASH] = np.packbits(frequencies > np.median(frequencies))
    made[COLOURS] = cv2.resize(small, (_GRID, _GRID), interpolation=cv2.INTER_AREA).ravel()
    return made
