"""What image files carry beside their pixels. Only the orientation matters, and no fault in the rest may."""

import re
import struct
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image

from prebatch.format.codecs import JPEG_START

UPRIGHT = 1
PNG_START = b"\x89PNG\r\n\x1a\n"

_EXIF = b"Exif\0\0"
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')
_APP1, _START_OF_SCAN = 0xE1, 0xDA
_JPEG_METADATA = {*range(_APP1, 0xEE), 0xEF, 0xFE}  # JFIF's and Adobe's segments say how colours are coded.
_JPEG_SEGMENT = re.compile(rb"\xff([^\x00\x01\xd0-\xd9\xff])(..)", re.DOTALL)
_AVIF_EXIF_ITEM = re.compile(rb"(infe\x02.{7})Exif", re.DOTALL)
_PNG_PICTURE = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_PNG_CHUNK = struct.Struct(">I4s")
# For each orientation: whether to swap the axes, and then the steps along the rows and the columns.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """The picture as a viewer shows it."""
    if orientation not in _TURNS:
        return pixels
    swaps, down, across = _TURNS[orientation]
    if pixels.dtype != np.uint8:
        return np.ascontiguousarray((pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across])
    import cv2  # Three times as fast as NumPy, on a phone's photo.

    pixels = cv2.transpose(pixels) if swaps else pixels
    return pixels if down == across == 1 else cv2.flip(pixels, {(-1, 1): 0, (1, -1): 1, (-1, -1): -1}[down, across])


def opposite(orientation: int) -> int:
    """The turn that undoes this one."""
    return {6: 8, 8: 6}.get(orientation, orientation)


def of_jpeg(data: bytes | memoryview) -> int:
    """From EXIF, or else from XMP. A photo with neither costs a few microseconds."""
    notes = [bytes(data[start + 4 : end]) for marker, start, end in _jpeg_segments(data) if marker == _APP1]
    for note in notes:
        if note.startswith(_EXIF) and (in_exif := _of_exif(note)):
            return in_exif
    return next((int(match[1]) for match in map(_XMP_ORIENTATION.search, notes) if match), UPRIGHT)


def of_image(image: Image.Image) -> int:
    try:
        return _number(image.getexif().get(ExifTags.Base.Orientation)) or UPRIGHT
    except Exception:  # Pillow raises many kinds for damaged EXIF, which viewers pass over too.
        return UPRIGHT


def stripped(data: bytes | memoryview) -> tuple[bytes, int | None] | None:
    """A picture without its metadata, and any orientation in that: Pillow refuses large or damaged notes."""
    if data[4:8] == b"ftyp":  # AVIF passes over an item of an unknown type, and keeps its orientation elsewhere.
        renamed, count = _AVIF_EXIF_ITEM.subn(rb"\1skip", bytes(data), 1)
        return (renamed, None) if count else None
    if data[:2] == JPEG_START:
        cuts = [(start, end) for marker, start, end in _jpeg_segments(data) if marker in _JPEG_METADATA]
        orientation = of_jpeg(data)
    elif data[:8] == PNG_START:
        chunks = [chunk for chunk in _png_chunks(data) if chunk[0] not in _PNG_PICTURE]
        cuts = [(start, end) for _, start, end in chunks]
        tags = (_of_exif(bytes(data[start + 8 : end - 4])) for kind, start, end in chunks if kind == b"eXIf")
        orientation = next(tags, None) or UPRIGHT
    else:
        return None
    starts = [0, *(end for _, end in cuts)]
    ends = [*(start for start, _ in cuts), len(data)]
    kept = b"".join(data[start:end] for start, end in zip(starts, ends, strict=True))
    return (kept, orientation) if cuts else None


def _of_exif(note: bytes) -> int | None:
    try:
        exif = Image.Exif()
        exif.load(note)
        return _number(exif.get(ExifTags.Base.Orientation))
    except Exception:  # As in `of_image`.
        return None


def _number(tag: object) -> int | None:
    return next((number for number in range(1, 9) if tag == number), None)


def _jpeg_segments(data: bytes | memoryview) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment before the pixels."""
    end = len(JPEG_START)
    while (segment := _JPEG_SEGMENT.search(data, end)) and segment[1][0] != _START_OF_SCAN:
        end = segment.start() + 2 + max(int.from_bytes(segment[2]), 2)
        yield segment[1][0], segment.start(), end


def _png_chunks(data: bytes | memoryview) -> Iterator[tuple[bytes, int, int]]:
    start = len(PNG_START)
    kind = b""
    while kind != b"IEND" and start + _PNG_CHUNK.size <= len(data):
        length, kind = _PNG_CHUNK.unpack_from(data, start)
        if not kind.isalpha():
            return
        yield kind, start, start + length + 12
        start += length + 12
