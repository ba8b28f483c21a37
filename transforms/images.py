"""Decodes images by their bytes, whatever the file is called."""

import dataclasses
import io
import re
import struct
import warnings
from collections.abc import Callable

import numpy as np
import simplejpeg
from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from prebatch.errors import BadRecordError
from prebatch.format.codecs import JPEG_START
from transforms import image_alpha, image_depths, image_metadata
from transforms.image_alpha import Alpha
from transforms.image_metadata import UPRIGHT

# 150 megapixels, above any camera's ordinary output; ImageNet's largest photo has about 60.
MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 512 << 20
TOO_LARGE = f"the file is over {MAX_FILE_BYTES >> 20} MB"
MARK_BYTES = 32  # What `is_image` needs of a file's start.

_JPEG_END = b"\xff\xd9"
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
_MARKS = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n\x1a\n|GIF8[79]a|RIFF....WEBP|....ftyp(avi[fs]|m[is]f1.*avif)|\0\0\0\x0cjP  "
    rb"|BM.{8}...\0[\x0c\x28\x38\x6c\x7c]\0\0\0|" + _TIFF.pattern,
    re.DOTALL,
)
_NOT_READ = {
    "HEIC": re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1)", re.DOTALL),
    "JPEG XL": re.compile(rb"\xff\x0a|\0\0\0\x0cJXL "),
    "OpenEXR": re.compile(rb"v/1\x01"),
}
# libjpeg's warnings that leave the pixels intact.
_HARMLESS = ("extraneous bytes", "unknown JFIF revision", "Unknown Adobe color transform", "Invalid SOS", "bad ICC")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)

warnings.filterwarnings("ignore", module=r"PIL\.")  # Damaged EXIF and the like, which leave the pixels intact.


@dataclasses.dataclass(frozen=True)
class Decoding:
    """How a source's pictures are read. The defaults are TensorFlow's, and the fields are `decode_rgb`'s arguments."""

    upright: bool = False
    alpha: Alpha = "drop"
    bit_depth: int | None = 16

    def rgb(self, data: bytes | memoryview) -> np.ndarray:
        """The photo in the file `data`."""
        return decode_rgb(data, upright=self.upright, alpha=self.alpha, bit_depth=self.bit_depth)

    def stored(self, data: bytes | memoryview) -> np.ndarray:
        """The mask or depth map in the file `data`."""
        return decode_stored(data, upright=self.upright)


class _Decoded:
    """Stands as the `base` of a plain array, so that the file's bytes travel with its pixels."""

    def __init__(self, pixels: np.ndarray, source: bytes | memoryview, decoding: Decoding) -> None:
        self.__array_interface__ = pixels.__array_interface__
        self.pixels = pixels
        self.source = source
        self.decoding = decoding


def decode_rgb(
    data: bytes | memoryview, *, upright: bool = False, alpha: Alpha = "drop", bit_depth: int | None = 16
) -> np.ndarray:
    """The file `data` as uint8 [H,W,3]. By default it is what TensorFlow's accurate decode gives.

    Args:
        data: An image file.
        upright: Whether to turn the picture as its orientation tag says.
        alpha: What shows through a transparent picture, or `drop` for the colours that it hides.
        bit_depth: How many bits of 16-bit samples are in use. None is 16, but stops at a picture that belies it.

    Example:
        pixels = decode_rgb(pathlib.Path("logo.png").read_bytes(), alpha="white")
    """
    if data[:2] != JPEG_START:
        pixels = _decode(data, lambda image: _shown(image, data, alpha, bit_depth), upright)
    elif upright:
        pixels = image_metadata.turned(_decode_jpeg(data), image_metadata.of_jpeg(data))
    else:
        pixels = _decode_jpeg(data)
    return np.asarray(_Decoded(pixels, data, Decoding(upright, alpha, bit_depth)))


def decode_stored(data: bytes | memoryview, *, upright: bool = False) -> np.ndarray:
    """The values as the file stores them, [H,W] or [H,W,C], 8 or 16 bits: for masks and depth."""
    if _is_deep_png(data):
        return _decode(data, lambda _: _deep_colour(data), upright)
    return _decode(data, image_depths.to_stored, upright)


def is_image(start: bytes) -> bool:
    """Whether the first `MARK_BYTES` of some bytes are those of an image file."""
    return _MARKS.match(start) is not None


def source_of(pixels: np.ndarray) -> bytes | memoryview | None:
    """The file from which `decode_rgb` made this array, or the array that this is a view of."""
    origin = _origin(pixels)
    return origin.source if origin else None


def is_as_decoded(pixels: np.ndarray) -> bool:
    """Whether `decode_rgb` made this array, and nothing has cropped, flipped or edited it since."""
    origin = _origin(pixels)
    return origin is not None and np.array_equal(origin.decoding.rgb(origin.source), pixels)


def _origin(pixels: np.ndarray) -> _Decoded | None:
    owner: object = pixels
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, _Decoded) else None


def _shown(image: Image.Image, data: bytes | memoryview, alpha: Alpha, bit_depth: int | None) -> np.ndarray:
    pixels = image_depths.to_rgb(image, bit_depth)
    if _is_deep_png(data) or image_depths.is_deep_colour_tiff(image):
        pixels = image_depths.from_deep_colour(pixels, data, bit_depth)
    return image_alpha.over_background(pixels, image, alpha)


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
    return _decode(data, image_depths.to_rgb)


def _decode_odd_jpeg(data: bytes) -> np.ndarray:
    """libjpeg reports only its first complaint, so a harmless one could hide that the file was cut.

    A whole image ignores bytes put before its end marker; a cut one decodes them as pixels.
    """
    body, marker, rest = data.rpartition(_JPEG_END)
    pixels = _decode(data, image_depths.to_rgb)
    if marker and (pixels != _decode(body + bytes(range(1, 255)) + marker + rest, image_depths.to_rgb)).any():
        raise BadRecordError("damaged JPEG: premature end of data")
    return pixels


def _decode(
    data: bytes | memoryview, to_array: Callable[[Image.Image], np.ndarray], upright: bool = False
) -> np.ndarray:
    try:
        pixels, orientation, is_turned = _load(data, to_array)
    except BadRecordError:
        if not (bare := image_metadata.stripped(data)):
            raise
        pixels, orientation, is_turned = _load(bare[0], to_array)
        orientation = bare[1] or orientation
    if upright == is_turned:
        return pixels
    return image_metadata.turned(pixels, orientation if upright else image_metadata.opposite(orientation))


def _load(data: bytes | memoryview, to_array: Callable[[Image.Image], np.ndarray]) -> tuple[np.ndarray, int, bool]:
    """The pixels, the orientation, and whether they are already turned: Pillow turns a TIFF as it loads it."""
    if not len(data):
        raise BadRecordError("the image is empty (0 bytes)")
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(image.height, image.width)
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            image_depths.prepare_tiff(image)
        is_turned = image.format == "TIFF"
        orientation = image_metadata.of_image(image) if is_turned else UPRIGHT
        image.load()
        return to_array(image), orientation if is_turned else image_metadata.of_image(image), is_turned
    except BadRecordError:
        raise
    except UnidentifiedImageError:
        raise BadRecordError(_why_unread(data)) from None
    except (*_DAMAGE, Image.DecompressionBombError) as error:
        raise BadRecordError(f"damaged image: {error}") from None


def _why_unread(data: bytes | memoryview) -> str:
    start = bytes(data[:MARK_BYTES])
    if _TIFF.match(start) and (samples := image_depths.describe_tiff(data)):
        return samples
    if is_image(start):
        return "damaged image: its header cannot be read"
    if name := next((name for name, mark in _NOT_READ.items() if mark.match(start)), None):
        return f"{name} images are not read. Convert it to JPEG, PNG or AVIF"
    return f"not an image: it starts with {start[:8]!r}"


def _is_deep_png(data: bytes | memoryview) -> bool:
    """Whether it has several channels of 16 bits."""
    return data[:8] == image_metadata.PNG_START and data[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")


def _deep_colour(png: bytes | memoryview) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour, which would ruin optical flow and normals."""
    import cv2

    pixels = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise BadRecordError("damaged image: its 16-bit colours cannot be read")
    return pixels[..., [2, 1, 0, 3][: 3 if png[25] == 2 else 4]]


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadRecordError(f"the image is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels")
