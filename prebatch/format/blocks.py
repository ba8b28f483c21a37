"""The fixed-rate photo codec, `blocks`. docs/building/codecs.md specifies a frame.

All arithmetic is in integers, so this code, JAX and prebatch/native/blocks.c agree in every bit on any CPU.
"""

import math
from typing import Any

import numpy as np

from prebatch import native

Array = Any  # A NumPy or a JAX array.
Shape = tuple[int, ...]

NAME = "blocks"
MAX_SIDE = 16_384
_BLOCK_BYTES = 8
_TOP = 7  # The highest level.
_SIGN_BITS = np.array([128, 128, 0, 0, 0, 0, 0, 0], np.uint8)  # Of a block's endpoints.
_SHIFTS = np.arange(0, 24, 3, dtype=np.int32)  # Of eight levels in three bytes.


def suits(dtype: str, shape: Shape) -> bool:
    return (
        dtype == "uint8"
        and shape[2:] in ((3,), (1,))
        and all(type(side) is int and 0 < side <= MAX_SIDE for side in shape)
    )


def frame_bytes(shape: Shape) -> int:
    return sum(height * width // 2 for height, width in _plane_sizes(shape))


def encode(image: np.ndarray) -> bytes:
    """uint8 [H,W,3] or [H,W,1]."""
    if not suits(image.dtype.name, image.shape):
        raise ValueError(f"{image.dtype} {image.shape} is not an image")
    if kernels := native.kernels():
        frame = bytearray(frame_bytes(image.shape))
        kernels.encode_blocks(np.ascontiguousarray(image), frame, 1, *image.shape)
        return bytes(frame)
    height, width = _plane_sizes(image.shape)[0]
    padded = np.pad(image, [(0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0)], "edge")
    channels = np.moveaxis(padded, -1, 0).astype(np.int32)
    if len(channels) == 1:
        return _encode_plane(channels[0]).tobytes()
    red, green, blue = channels
    differences = (128 * blue - 43 * red - 85 * green, 128 * red - 107 * green - 21 * blue)
    halves = [np.clip((_halve(_halve(plane).T).T + (1 << 13)) >> 14, -128, 127) for plane in differences]
    chroma = [_encode_plane(half + 128) ^ _SIGN_BITS for half in halves]
    # Brightness is whatever brings the three channels closest, given the colour that the decoder will see.
    offsets = _offsets(np, *(_decode_plane(np, blocks, np.int8) for blocks in chroma))
    luma = np.clip((red + green + blue - sum(offsets) + 1) // 3, 0, 255)
    return b"".join(blocks.tobytes() for blocks in (_encode_plane(luma), *chroma))


def decode(frames: Array, shape: Shape, out: np.ndarray | None = None) -> Array:
    """uint8 [..., frame_bytes] to uint8 [..., *shape]. Any bytes decode, and zeros are black.

    JAX arrays are decoded by JAX, also under `jit`. For NumPy's, `out` may be a contiguous array to fill.
    """
    leading = frames.shape[:-1]
    size = frame_bytes(shape)
    if frames.shape[-1:] != (size,) or frames.dtype != np.uint8:
        raise ValueError(f"it is {frames.dtype} {list(frames.shape)}, where a frame has {size:,} bytes")
    if not isinstance(frames, np.ndarray):
        return _decode(frames.__array_namespace__(), frames, shape)
    out = np.empty((*leading, *shape), np.uint8) if out is None else out
    if kernels := native.kernels():
        kernels.decode_blocks(np.ascontiguousarray(frames), out, math.prod(leading), *shape)
    else:
        for at in np.ndindex(leading):  # One image's temporaries stay in the processor's cache.
            out[at] = _decode(np, frames[at], shape)
    return out


def _plane_sizes(shape: Shape) -> list[tuple[int, int]]:
    height, width = (-(-side // 8) * 8 for side in shape[:2])
    return [(height, width)] + [(height // 2, width // 2)] * (shape[2] - 1)


def _decode(xp: Any, frames: Array, shape: Shape) -> Array:
    planes: list[Array] = []
    start = 0
    for height, width in _plane_sizes(shape):
        stop = start + height * width // 2
        blocks = frames[..., start:stop].reshape(*frames.shape[:-1], height // 4, width // 4, _BLOCK_BYTES)
        start = stop
        planes.append(_decode_plane(xp, blocks, np.int8 if planes else np.uint8))
    luma, *chroma = planes
    channels = [xp.clip(luma + offset, 0, 255) for offset in _offsets(xp, *chroma)] if chroma else [luma]
    return xp.stack([channel.astype(np.uint8) for channel in channels], axis=-1)[..., : shape[0], : shape[1], :]


def _decode_plane(xp: Any, blocks: Array, endpoint_type: type) -> Array:
    """uint8 [..., rows, columns, 8] to int32 [..., 4 rows, 4 columns]."""
    *leading, rows, columns, _ = blocks.shape
    ends = blocks[..., :2].view(endpoint_type).astype(np.int32)
    low, high = ends[..., :1], ends[..., 1:]
    triples = blocks[..., 2:].astype(np.int32).reshape(*leading, rows, columns, 2, 3)
    words = triples[..., :1] | triples[..., 1:2] << 8 | triples[..., 2:] << 16
    levels = (words >> _SHIFTS & _TOP).reshape(*leading, rows, columns, 16)
    values = low + _scaled((high - low) * levels, 4681)  # The nearest whole number to a seventh.
    values = xp.swapaxes(values.reshape(*leading, rows, columns, 4, 4), -3, -2)
    # In two steps, because JAX's explicit sharding follows only one merging of axes at a time.
    return values.reshape(*leading, rows, 4, 4 * columns).reshape(*leading, 4 * rows, 4 * columns)


def _offsets(xp: Any, blue: Array, red: Array) -> tuple[Array, Array, Array]:
    """What the two half-size colour planes add to the brightness of each pixel, for red, green and blue."""
    blue, red = (_double(xp, _double(xp, plane, -2), -1) for plane in (blue, red))
    return _scaled(red, 2871), -_scaled(blue, 705) - _scaled(red, 1463), _scaled(blue, 3629)


def _scaled(values: Array, factor: int) -> Array:
    return (values * factor + (1 << 14)) >> 15


def _double(xp: Any, plane: Array, axis: int) -> Array:
    """Interpolates to twice the length, and four times the values."""

    def part(start: int | None, stop: int | None) -> Array:
        return plane[(..., slice(start, stop), *[slice(None)] * (-1 - axis))]

    before = xp.concatenate([part(None, 1), part(None, -1)], axis)
    after = xp.concatenate([part(1, None), part(-1, None)], axis)
    shape = list(plane.shape)
    shape[axis] *= 2
    return xp.stack([3 * plane + before, 3 * plane + after], axis).reshape(shape)


def _halve(plane: np.ndarray) -> np.ndarray:
    """Half the rows, and eight times the values. It sharpens by about as much as `_double` blurs."""
    plane = np.pad(plane, [(1, 1), (0, 0)], "edge")
    return 5 * (plane[1:-1:2] + plane[2::2]) - plane[:-2:2] - plane[3::2]


def _encode_plane(plane: np.ndarray) -> np.ndarray:
    """Values of 0 to 255, [4 rows, 4 columns], to uint8 [rows, columns, 8]."""
    rows, columns = plane.shape[0] // 4, plane.shape[1] // 4
    values = plane.reshape(rows, 4, columns, 4).swapaxes(1, 2).reshape(rows, columns, 16).astype(np.int64)
    low = values.min(-1, keepdims=True)
    high = values.max(-1, keepdims=True)

    # The least-squares line through those endpoints' levels gives better ones, unless they are exact already.
    levels = _levels(values, low, high)
    x, y, xx, xy = (terms.sum(-1, keepdims=True) for terms in (levels, values, levels * levels, levels * values))
    divisor = np.maximum(16 * xx - x * x, 1)
    intercept = y * xx - x * xy
    slope = 16 * xy - x * y
    fitted = (np.clip((end + divisor // 2) // divisor, 0, 255) for end in (intercept, intercept + _TOP * slope))
    low, high = np.where(high - low > _TOP, tuple(fitted), (low, high))

    words = (_levels(values, low, high).reshape(rows, columns, 2, 8) << _SHIFTS).sum(-1, keepdims=True)
    return np.concatenate([low, high, (words >> [0, 8, 16]).reshape(rows, columns, 6)], -1).astype(np.uint8)


def _levels(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    step = (_TOP << 16) // np.maximum(high - low, 1)
    return np.clip(((values - low) * step + (1 << 15)) >> 16, 0, _TOP)
