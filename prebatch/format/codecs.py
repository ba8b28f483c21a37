"""Decodes the columns that are stored with a codec. docs/building/codecs.md specifies each frame.

Decoders raise ValueError for a frame that does not hold what its column says.
"""

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from prebatch.errors import PrebatchError
from prebatch.format import blocks
from prebatch.format.columns import Column

BLOCKS = blocks.NAME
JPEG = "jpeg"
ORIGINAL = "original"
BITMASKS = "bitmasks"
OWN_SIZE = (ORIGINAL, BITMASKS)  # These decode to arrays that have a shape of their own in each row.
COMPRESSORS = ("zstd", "lz4")

MAX_ROW_BYTES = 512 << 20  # Decoded. It holds a photo of 150 megapixels, the most that a build accepts.

JPEG_START = b"\xff\xd8"
LENGTH = struct.Struct("<I")  # Comes before a compressed frame: its size when decoded.
LOSSLESS = struct.Struct("<4sII")  # Starts an original that is not a JPEG: the tag, its height and its width.
LOSSLESS_TAG = b"RGB8"
MASKS_SHAPE = struct.Struct("<III")  # Starts a frame of masks: their number, height and width.

Frame = bytes | memoryview


def require(name: str, column: Column) -> None:
    """Refuses a column that this install cannot decode."""
    if column.codec not in (None, BLOCKS, JPEG, *OWN_SIZE, *COMPRESSORS):
        raise PrebatchError(
            f"Column {name!r} has the codec {column.codec!r}, which is newer than this. Upgrade prebatch."
        )


def empty(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Like `np.empty`, from Arrow's allocator, which reuses the pages of dropped batches."""
    return np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * np.dtype(dtype).itemsize))


def row_decoder(column: Column) -> Callable[[Frame, np.ndarray], None]:
    """For a column of one shape: a function that decodes a frame into its row of the batch."""
    if column.codec == JPEG:
        return _jpeg_into
    if column.codec == BLOCKS:
        return lambda frame, row: blocks.decode(np.frombuffer(frame, np.uint8), column.shape, row)
    codec = pa.Codec(column.codec)

    def decompress_into(frame: Frame, row: np.ndarray) -> None:
        row[...] = np.frombuffer(_decompress(codec, frame, row.nbytes), row.dtype).reshape(row.shape)

    return decompress_into


def value_decoder(column: Column) -> Callable[[Frame], Any]:
    """For any other column: a function from a frame to an array, or to the bytes that a plain column would hold."""
    if column.codec == ORIGINAL:
        return decode_original
    if column.codec == BITMASKS:
        return _decode_bitmasks
    codec = pa.Codec(column.codec)
    return lambda frame: _decompress(codec, frame)


def decode_original(frame: Frame) -> np.ndarray:
    import simplejpeg

    if frame[:2] == JPEG_START:
        height, width, _, _ = simplejpeg.decode_jpeg_header(frame)
        _check_size(height * width * 3)
        photo = empty((height, width, 3), "uint8")
        _jpeg_into(frame, photo)
        return photo
    if len(frame) < LOSSLESS.size or frame[:4] != LOSSLESS_TAG:
        raise ValueError("it is not an image")
    _, height, width = LOSSLESS.unpack_from(frame)
    steps = _decompress(pa.Codec("zstd"), frame[LOSSLESS.size :], height * width * 3)
    return np.frombuffer(steps, np.uint8).reshape(height, width, 3).cumsum(axis=0, dtype=np.uint8)


def _decode_bitmasks(frame: Frame) -> np.ndarray:
    if len(frame) < MASKS_SHAPE.size:
        raise ValueError("it is cut short")
    shape = MASKS_SHAPE.unpack_from(frame)
    count = math.prod(shape)
    _check_size(count)
    bits = _decompress(pa.Codec("zstd"), frame[MASKS_SHAPE.size :], -(-count // 8)) if count else b""
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=count).reshape(shape)


def _jpeg_into(frame: Frame, row: np.ndarray) -> None:
    import simplejpeg

    colours = "RGB" if row.shape[-1] == 3 else "GRAY"
    # simplejpeg refuses a buffer that is too small for the frame, before it writes anything.
    decoded = simplejpeg.decode_jpeg(frame, colours, fastdct=False, fastupsample=False, buffer=row, strict=True)
    if decoded.shape != row.shape:
        raise ValueError(f"it has the shape {decoded.shape}, not {row.shape}")


def _decompress(codec: pa.Codec, frame: Frame, expected: int | None = None) -> memoryview:
    if len(frame) < LENGTH.size:
        raise ValueError("it is cut short")
    (size,) = LENGTH.unpack_from(frame)
    if expected not in (None, size):
        raise ValueError(f"it holds {size:,} bytes, not {expected:,}")
    _check_size(size)
    try:
        if codec.name == "lz4":  # Its `decompress` accepts a short frame, and leaves old memory in the rest.
            data = pa.CompressedInputStream(pa.BufferReader(frame[LENGTH.size :]), "lz4").read_buffer(size + 1)
        else:
            data = codec.decompress(frame[LENGTH.size :], size)
    except OSError as error:
        raise ValueError(str(error)) from None
    if data.size != size:
        raise ValueError(f"it does not hold the {size:,} bytes that it claims")
    return memoryview(data)


def _check_size(size: int) -> None:
    if size > MAX_ROW_BYTES:
        raise ValueError(f"it claims {size:,} bytes, over the limit of {MAX_ROW_BYTES >> 20} MB for a row")
