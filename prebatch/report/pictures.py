"""Small pictures of image and mask columns, as data URLs."""

import base64
import struct
import zlib

import numpy as np
import simplejpeg

SIDE = 256
EXACT_SIDE = 96  # Smaller pictures are shown enlarged, where JPEG's blur would pass for data.

_COLOURS = (
    "e6194b",
    "3cb44b",
    "ffe119",
    "4363d8",
    "f58231",
    "911eb4",
    "42d4f4",
    "f032e6",
    "bfef45",
    "fabed4",
    "469990",
)
PALETTE = np.frombuffer(bytes.fromhex("".join(_COLOURS)), np.uint8).reshape(-1, 3)
_TINT = 0.55


def thumbnail(values: np.ndarray) -> np.ndarray:
    """uint8 RGB, at most `SIDE` each way. A video gives its first frame, and other number types are stretched."""
    values = values if values.ndim > 2 and values.shape[-1] <= 4 else values[..., None]
    frame = values.reshape(-1, *values.shape[-3:])[0]
    # Averaging over three samples a side is enough for a thumbnail, and bounds the work on a huge photo.
    factor = -(-max(frame.shape[:2]) // SIDE)
    height, width = (max(size // factor, 1) for size in frame.shape[:2])
    samples = min(factor, 3)
    pixels = _sampled(frame, height * samples, width * samples)[..., [0, 1, 2] if frame.shape[2] > 2 else [0, 0, 0]]
    pixels = pixels.astype(np.float64)
    if values.dtype != np.uint8:
        finite = pixels[np.isfinite(pixels)]
        low, high = (finite.min() / 2, finite.max() / 2) if finite.size else (0, 0)  # Halves cannot overflow.
        pixels = (np.nan_to_num(pixels / 2, nan=low, posinf=high, neginf=low) - low) / (high - low or 1) * 255
    return pixels.reshape(height, samples, width, samples, 3).mean(axis=(1, 3)).round().astype(np.uint8)


def overlay(mask: np.ndarray, picture: np.ndarray | None) -> np.ndarray:
    """Tints each id but 0 in its own colour, over a thumbnail or over grey."""
    mask = mask[..., 0] if mask.ndim > 2 and mask.shape[-1] == 1 else mask
    frame = mask.reshape(-1, *mask.shape[-2:])[0]
    if picture is None:
        picture = np.full_like(thumbnail(frame), 128)
    ids = np.nan_to_num(_sampled(frame, *picture.shape[:2])).astype(np.int64)
    grey = picture.mean(axis=2, keepdims=True)  # So that all colour in the result is the mask's.
    tinted = (1 - _TINT) * grey + _TINT * PALETTE[(ids - 1) % len(PALETTE)]
    return np.where(ids[..., None] == 0, grey, tinted).round().astype(np.uint8)


def data_url(picture: np.ndarray) -> str:
    if max(picture.shape[:2]) <= EXACT_SIDE:
        kind = "png"
        data = _png(picture)
    else:
        kind = "jpeg"
        data = simplejpeg.encode_jpeg(np.ascontiguousarray(picture), quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _sampled(frame: np.ndarray, height: int, width: int) -> np.ndarray:
    """The nearest pixels, on a grid of this size."""
    rows = (2 * np.arange(height) + 1) * frame.shape[0] // (2 * height)
    columns = (2 * np.arange(width) + 1) * frame.shape[1] // (2 * width)
    return frame[rows[:, None], columns]


def _png(picture: np.ndarray) -> bytes:
    """A reader-only install has no library that writes one."""
    height, width, _ = picture.shape
    lines = np.pad(picture.reshape(height, -1), [(0, 0), (1, 0)])  # Each starts with its filter: none.
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
