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
# libtiff gives samples in the machine's byte order, and Pillow would swap these once more.
_AS_LIBTIFF_GIVES = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


def prepare_tiff(image: TiffImagePlugin.TiffImageFile) -> None:
    """Mends or refuses, before loading, the layouts that Pillow would turn into noise."""
    tags, tile = image.tag_v2, image.tile[0]
    bits = _first(tags, TiffImagePlugin.BITSPERSAMPLE, 1)
    if tile.codec_name == "libtiff" and isinstance(tile.args, tuple):
        image.tile = [tile._replace(args=(_AS_LIBTIFF_GIVES.get(tile.args[0], tile.args[0]), *tile.args[1:]))]
    elif tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and bits > 8 and (bits < 32 or tags.prefix == b"MM"):
        raise BadRecordError(
            f"an uncompressed TIFF with {bits}-bit samples in separate planes is not read. Save it compressed"
        )


def to_stored(image: Image.Image) -> np.ndarray:
    """The samples themselves. Pillow has no signed type of 8 bits, and no unsigned one of 32."""
    tags, values = getattr(image, "tag_v2", {}), np.asarray(image)
    bits, format = _first(tags, TiffImagePlugin.BITSPERSAMPLE, 8), _first(tags, TiffImagePlugin.SAMPLEFORMAT, 1)
    if bits > 8 and values.ndim == 3:
        raise BadRecordError(f"a colour TIFF with {bits}-bit samples cannot keep its values. Save it as PNG")
    if (bits, format) == (8, _SIGNED) or (values.dtype == np.int32 and tags and format == 1 and values.min() < 0):
        return values.view(np.int8 if bits == 8 else np.uint32)
    return values.astype(values.dtype.name, copy=False)


def refuse_dark_colour(data: bytes | memoryview) -> None:
    """For a picture that came out all black: Pillow keeps only the high byte of 16-bit colour."""
    import cv2

    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    if values is not None and values.dtype == np.uint16:
        _from_integers(values, 16)


def to_rgb(image: Image.Image) -> np.ndarray:
    """uint8 [H,W,3]. Pillow's own conversion would clip deep greys to white, and round floats to black."""
    tags = getattr(image, "tag_v2", {})
    bits = _first(tags, TiffImagePlugin.BITSPERSAMPLE, 16)
    if _first(tags, TiffImagePlugin.SAMPLEFORMAT, 1) == _SIGNED and bits < 32:
        raise BadRecordError(f"the TIFF has {bits}-bit signed integer samples, with no set black and white. {_ADVICE}")
    if image.mode[0] not in "IF":
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    values = to_stored(image)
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
