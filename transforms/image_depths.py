"""Brings pictures of any bit depth to 8 bits, or says why their brightness cannot be told."""

import io
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from prebatch.errors import BadRecordError, InputError

_SIGNED = 2
_SAMPLE_TYPES = {1: "unsigned integer", _SIGNED: "signed integer", 3: "floating-point"}
_ADVICE = "Save it with 8 or 16 bits that use their full range"
_SURELY_16_BITS = 14  # A picture that uses no more may be from a sensor of 10, 12 or 14 bits.
_OVERSHOOT = 0.1  # Resampling a picture of 0 to 1 leaves some values just outside.
# libtiff gives samples in the machine's byte order, and Pillow would swap these once more.
_AS_LIBTIFF_GIVES = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


def prepare_tiff(image: TiffImagePlugin.TiffImageFile) -> None:
    """Mends or refuses, before loading, the layouts that Pillow would turn into noise."""
    tags = image.tag_v2
    tile = image.tile[0]
    bits = _first(tags, TiffImagePlugin.BITSPERSAMPLE, 1)
    if tile.codec_name == "libtiff" and isinstance(tile.args, tuple):
        image.tile = [tile._replace(args=(_AS_LIBTIFF_GIVES.get(tile.args[0], tile.args[0]), *tile.args[1:]))]
    elif tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and bits > 8 and (bits < 32 or tags.prefix == b"MM"):
        raise BadRecordError(
            f"an uncompressed TIFF with {bits}-bit samples in separate planes is not read. Save it compressed"
        )


def to_stored(image: Image.Image) -> np.ndarray:
    """The samples themselves. Pillow has no signed type of 8 bits, and no unsigned one of 32."""
    tags = getattr(image, "tag_v2", {})
    values = np.asarray(image)
    bits = _first(tags, TiffImagePlugin.BITSPERSAMPLE, 8)
    format = _first(tags, TiffImagePlugin.SAMPLEFORMAT, 1)
    if bits > 8 and values.ndim == 3:
        raise BadRecordError(f"a colour TIFF with {bits}-bit samples cannot keep its values. Save it as PNG")
    if (bits, format) == (8, _SIGNED) or (values.dtype == np.int32 and tags and format == 1 and values.min() < 0):
        return values.view(np.int8 if bits == 8 else np.uint32)
    return values.astype(values.dtype.name, copy=False)


def is_deep_colour_tiff(image: Image.Image) -> bool:
    """Whether `image` is a TIFF with red, green and blue of 16 bits each."""
    return image.mode.startswith("RGB") and _first(getattr(image, "tag_v2", {}), TiffImagePlugin.BITSPERSAMPLE, 8) == 16


def from_deep_colour(high_bytes: np.ndarray, data: bytes | memoryview, bit_depth: int | None) -> np.ndarray:
    """uint8 [H,W,3] of the file `data`, whose colours use `bit_depth` of 16 bits. Pillow keeps only `high_bytes`."""
    brightest = int(high_bytes.max()) << 8
    if (bit_depth == 16 and brightest) or (bit_depth is None and brightest >> _SURELY_16_BITS):
        return high_bytes
    import cv2

    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.ndim != 3 or not np.array_equal(values[..., 2::-1] >> 8, high_bytes):
        if bit_depth == 16:
            return high_bytes
        raise BadRecordError("the low bits of its 16-bit colours cannot be read. Save it as PNG, or set bit_depth=16")
    return _from_integers(values[..., 2::-1], 16, bit_depth)


def to_rgb(image: Image.Image, bit_depth: int | None = 16) -> np.ndarray:
    """uint8 [H,W,3]. Pillow's own conversion would clip deep greys to white, and round floats to black.

    `bit_depth` is how many bits of 16-bit samples are in use, or None if nobody has said.
    """
    tags = getattr(image, "tag_v2", {})
    bits = _first(tags, TiffImagePlugin.BITSPERSAMPLE, 16)
    if _first(tags, TiffImagePlugin.SAMPLEFORMAT, 1) == _SIGNED and bits < 32:
        raise BadRecordError(f"the TIFF has {bits}-bit signed integer samples, with no set black and white. {_ADVICE}")
    if image.mode[0] not in "IF":
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    values = to_stored(image)
    grey = _from_floats(values) if image.mode == "F" else _from_integers(values, bits, bit_depth)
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


def _from_integers(values: np.ndarray, bits: int, bit_depth: int | None) -> np.ndarray:
    """Keeps the highest 8 bits in use, as TensorFlow does of 16. Pillow writes 16-bit values in 32-bit samples."""
    low = int(values.min())
    high = int(values.max())
    if bit_depth is None and bits >= 16 and 0 <= low < high < 1 << _SURELY_16_BITS:
        # Scaling each picture by itself would make a dark one as bright as the others.
        likely = next(depth for depth in (8, 12, 14) if high < 1 << depth)
        raise InputError(
            f"An image has 16-bit samples but none above {high:,}, so as 16 bits it would keep {(high >> 8) + 1} "
            f"level(s). Say how many bits the pictures use, as in --set bit_depth={likely}; 16 means that it is dark."
        )
    shift = (bits if bits < 16 else bit_depth or 16) - 8
    if low < 0 or high >> shift > 255:
        advice = f"That is more than bit_depth={bit_depth} allows" if 0 <= low <= high < 1 << 16 else _ADVICE
        raise BadRecordError(f"the image has {bits}-bit integer samples from {low:,} to {high:,}. {advice}")
    if low < high < 1 << shift:
        raise BadRecordError(f"the image has {bits}-bit samples but none above {high}, so it would be black. {_ADVICE}")
    return (values >> shift).astype(np.uint8)


def _from_floats(values: np.ndarray) -> np.ndarray:
    """White is 1, or 255 where the values plainly are levels."""
    low = values.min()
    high = values.max()
    if low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return np.rint(values.clip(0, 1) * 255).astype(np.uint8)
    if low >= 0 and high < 256 and (high >= 128 or (values == values.round()).all()):
        return values.astype(np.uint8)
    raise BadRecordError(
        f"the image has floating-point samples from {low:g} to {high:g}, not from 0 to 1. Scale them to that range"
    )
