"""Decodes images by their bytes, whatever the file is called."""

import io
import struct
import warnings

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from prebatch.errors import BadRecordError
from prebatch.format.codecs import JPEG_START

# 150 megapixels, above any camera's ordinary output; ImageNet's largest photo has about 60.
MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 512 << 20
TOO_LARGE = f"the file is over {MAX_FILE_BYTES >> 20} MB"

_JPEG_END = b"\xff\xd9"
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
# libjpeg's warnings that leave the pixels intact.
_HARMLESS = ("extraneous bytes", "unknown JFIF revision", "Unknown Adobe color transform", "Invalid SOS")

warnings.filterwarnings("ignore", module=r"PIL\.")  # Damaged EXIF and the like: we use no metadata.


class _Decoded:
    """Stands as the `base` of a plain array, so that the file's bytes travel with its pixels."""

    def __init__(self, pixels: np.ndarray, source: bytes | memoryview) -> None:
        self.__array_interface__ = pixels.__array_interface__
        self.pixels = pixels
        self.source = source


def decode_rgb(data: bytes | memoryview) -> np.ndarray:
    """uint8 [H,W,3], as TensorFlow's accurate decode gives it: alpha is dropped, EXIF rotation ignored."""
    return np.asarray(_Decoded(_decode_rgb(data), data))


def source_of(pixels: np.ndarray) -> bytes | memoryview | None:
    """The file from which `decode_rgb` made this array, or the array that this is a view of."""
    owner: object = pixels
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner.source if isinstance(owner, _Decoded) else None


def _decode_rgb(data: bytes | memoryview) -> np.ndarray:
    if data[:2] == JPEG_START:
        return _decode_jpeg(data)
    image = _load(data)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
    return np.asarray(image.convert("RGB"))


def decode_stored(data: bytes | memoryview) -> np.ndarray:
    """The values as the file stores them, [H,W] or [H,W,C], 8 or 16 bits: for masks and depth."""
    return np.asarray(_load(data))


def _decode_jpeg(data: bytes | memoryview) -> np.ndarray:
    """Decodes strictly, because lenient decoders fill missing data with grey."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        _check_size(height, width)
        if colours not in ("CMYK", "YCCK"):
            return simplejpeg.decode_jpeg(data, "RGB", fastdct=False, fastupsample=False, strict=True)
        simplejpeg.decode_jpeg(data, "CMYK", strict=True)  # Only for the check: Pillow converts the colours.
    except ValueError as error:
        message = str(error)
        if "subsampling" not in message and not any(harmless in message for harmless in _HARMLESS):
            raise BadRecordError(f"damaged JPEG: {message}") from None
        return _decode_odd_jpeg(bytes(data))
    return np.asarray(_load(data).convert("RGB"))


def _decode_odd_jpeg(data: bytes) -> np.ndarray:
    """libjpeg reports only its first complaint, so a harmless one could hide that the file was cut.

    A whole image ignores bytes put before its end marker; a cut one decodes them as pixels.
    """
    body, marker, rest = data.rpartition(_JPEG_END)
    pixels = np.asarray(_load(data).convert("RGB"))
    if marker and (pixels != np.asarray(_load(body + bytes(range(1, 255)) + marker + rest).convert("RGB"))).any():
        raise BadRecordError("damaged JPEG: premature end of data")
    return pixels


def _load(data: bytes | memoryview) -> Image.Image:
    if not len(data):
        raise BadRecordError("the image is empty (0 bytes)")
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(image.height, image.width)
        image.load()
    except UnidentifiedImageError:
        raise BadRecordError(f"not an image: it starts with {bytes(data[:8])!r}") from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError) as error:
        raise BadRecordError(f"damaged image: {error}") from None
    return image


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadRecordError(f"the image is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels")
