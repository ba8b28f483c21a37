"""Brings pictures of any bit depth to 8 bits, or says why their brightness cannot be told."""

import io
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from prebatch.errors import BadRecordError

_SIGNED = 2
_SAMPLE_TYPES = {1: "unsigned integer", _SIGNED: "signed integer", 3: "floating-point"}
_ADVICE = "Save it with 8 or 16 bits that use their full range"
_OVERSHOOT = 0.1  # Resampling a picture of 0 to 1 leaves some values just outside.


def to_rgb(image: Image.Image) -> np.ndarray:
    """uint8 [H,W,3]. Pillow's own conversion would clip deep greys to white, and round floats to black."""
    tags = getattr(image, "tag_v2", {})
    bits = _first(tags, TiffImagePlugin.BITSPERSAMPLE, 16)
    if _first(tags, TiffImagePlugin.SAMPLEFORMAT, 1) == _SIGNED and bits < 32:
        raise BadRecordError(f"the TIFF has {bits}-bit signed integer samples, with no set black and white. {_ADVICE}")
    if image.mode[0] not in "IF":
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    values = np.asarray(image)
    grey = _from_floats(values) if image.mode == "F" else _from_integers(values, bits)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # Zero is white.
        grey = ~grey
    return np.repeat(grey[..., None], 3, axis=2)


def describe_tiff(data: bytes | memoryview) -> str | None:
    """The samples of a TIFF that Pillow does not open, or None if its header is damaged."""
    try:
        tags = TiffImagePlugin.ImageFileDirectory_v2(bytes(data[: 16 if data[2] == 43 else 8]))
        file = io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        kind = _SAMPLE_TYPES.get(_first(tags, TiffImagePlugin.SAMPLEFORMAT, 1), "complex")
        bits, channels = tags[TiffImagePlugin.BITSPERSAMPLE][0], tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    except (SyntaxError, ValueError, TypeError, LookupError, OverflowError, struct.error):
        return None
    return f"a TIFF with {channels} channel(s) of {bits}-bit {kind} samples is not read. {_ADVICE}"


def _first(tags: Mapping[int, Any], tag: int, default: int) -> int:
    return tags.get(tag, (default,))[0]


def _from_integers(values: np.ndarray, bits: int) -> np.ndarray:
    """Keeps the high byte, as TensorFlow does. Pillow writes 16-bit values in 32-bit samples."""
    low, high, shift = int(values.min()), int(values.max()), min(bits, 16) - 8
    if low < 0 or high >> shift > 255:
        raise BadRecordError(f"the image has {bits}-bit integer samples from {low:,} to {high:,}. {_ADVICE}")
    if low < high < 1 << shift:
        raise BadRecordError(f"the image has {bits}-bit samples but none above {high}, so it would be black. {_ADVICE}")
    return (values >> shift).astype(np.uint8)


def _from_floats(values: np.ndarray) -> np.ndarray:
    """White is 1, or 255 where the values plainly are levels."""
    low, high = values.min(), values.max()
    if low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return np.rint(values.clip(0, 1) * 255).astype(np.uint8)
    if low >= 0 and high < 256 and (high >= 128 or (values == values.round()).all()):
        return values.astype(np.uint8)
    raise BadRecordError(
        f"the image has floating-point samples from {low:g} to {high:g}, not from 0 to 1. Scale them to that range"
    )
