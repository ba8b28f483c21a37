"""`resample` on the compiled kernel, which can scale or round the pixels in the same pass."""

import dataclasses
import math
from typing import Any

import numpy as np

from prebatch.format import codecs
from prebatch.ops import buffers, compiled_edits
from prebatch.ops.antialias import is_antialiased
from prebatch.ops.backends import ArrayBackend
from prebatch.ops.base import Array, as_float
from prebatch.ops.resample import resample, without_idle_taps
from prebatch.ops.taps import Taps, taps_for
from prebatch.ops.view import Axis, View, to_float

# By the types that go in and come out. The numbers are those of `Kind` in prebatch/native/resample.h.
_KINDS = {("B", "B"): 0, ("B", "f"): 1, ("f", "B"): 2, ("f", "f"): 3}
_COPY = 4
_HALF_PIXELS = {("bilinear",): 0.5, ("legacy_bilinear",): 0.0}
_BYTES_FOR_A_THREAD = 2 << 20  # Less work would not repay starting one.
_MAX_SIDE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Finish:
    """What becomes of resampled pixels: float32 `pixels * scale + shift`, by channel, or rounded uint8."""

    dtype: type = np.float32
    scale: Array = 1.0
    shift: Array = 0.0


def takes(pixels: Array) -> bool:
    """Whether the kernel can interpolate these, with or without an axis of channels."""
    is_plain = isinstance(pixels, np.ndarray) and pixels.dtype in (np.uint8, np.float32) and pixels.size > 0
    return is_plain and max(pixels.shape[-3:], default=0) <= _MAX_SIDE


@dataclasses.dataclass(frozen=True)
class Resampler:
    """A `Kernel` for NumPy arrays. One with a `finish` must be given pixels that the kernel `takes`."""

    kernels: Any
    threads: int
    finish: Finish | None = None

    def __call__(self, backend: ArrayBackend, pixels: np.ndarray, view: View, methods: tuple[str, ...]) -> np.ndarray:
        if is_antialiased(methods):
            if pixels.dtype != np.uint8 or not compiled_edits.takes(pixels):
                return resample(backend, pixels, view, methods)
            rows = pixels.shape[: pixels.ndim - 3 - len(view.views)]
            leading = np.broadcast_shapes(pixels.shape[:-3], rows + view.views)
            return compiled_edits.run(self.kernels, pixels, compiled_edits.Work(leading, view), self.threads)
        is_window = not methods and view.y.is_uniform and view.x.is_uniform
        if not self.finish and (is_window or not pixels.size or max(pixels.shape[-3:]) > _MAX_SIDE):
            return resample(backend, pixels, view, methods)
        down, across = (self._taps(axis, methods, view.pick) for axis in (view.y, view.x))
        finish = self.finish
        if not finish and down.weight is not None:
            finish = Finish()
        elif not finish and pixels.dtype == np.uint8:
            finish = Finish(np.uint8)  # Vector code, which flips faster than a copy of one pixel at a time.
        is_bounded = methods == ("area",) and pixels.dtype == np.uint8
        pixels = pixels if not finish or takes(pixels) else as_float(pixels)
        return self._run(pixels, down, across, finish, (0, 255) if is_bounded else (-math.inf, math.inf))

    def _taps(self, axis: Axis, methods: tuple[str, ...], pick: Array) -> Taps:
        if methods not in _HALF_PIXELS or axis.is_uniform:
            return without_idle_taps(taps_for(np, axis, methods, pick if len(methods) > 1 else None))
        ratio = to_float(axis.length) / to_float(axis.scaled)
        fields = (axis.start, axis.length, axis.offset, axis.flip, axis.mirror, axis.pitch, axis.origin, ratio)
        values = [0 if field is None else field for field in (*fields, _HALF_PIXELS[methods])]
        axes = np.empty((*np.broadcast(*values).shape, len(values)), np.float32)
        for at, value in enumerate(values):
            axes[..., at] = value
        taps = Taps(*(codecs.empty((*axes.shape[:-1], axis.size, 2), dtype) for dtype in ("int32", "float32")))
        self.kernels.bilinear_taps(axes, axis.stored, axis.size, *taps)
        return taps

    def _run(
        self, pixels: np.ndarray, down: Taps, across: Taps, finish: Finish | None, bounds: tuple[float, float]
    ) -> np.ndarray:
        """With no `finish`, pixels of any type are copied."""
        height, width, channels = pixels.shape[-3:]
        shapes = (pixels.shape[:-3], down.index.shape[:-2], across.index.shape[:-2])
        jobs = np.empty((*np.broadcast_shapes(*shapes), 3), np.int64)
        for at, shape in enumerate(shapes):
            jobs[..., at] = np.arange(math.prod(shape)).reshape(shape)
        size = (down.index.shape[-2], across.index.shape[-2], channels)
        out = buffers.empty((*jobs.shape[:-1], *size), finish.dtype if finish else pixels.dtype)
        coefficients: Any = (b"", b"")
        if finish and out.dtype == np.float32:
            coefficients = [np.full(size[1:], value, np.float32) for value in (finish.scale, finish.shift)]
        self.kernels.resample(
            np.require(pixels, requirements=["C", "A"]),
            out,
            jobs,
            _KINDS[pixels.dtype.char, out.dtype.char] if finish else _COPY,
            channels if finish else channels * pixels.itemsize,
            _tables(down, height, weighted=bool(finish)),
            _tables(across, width, weighted=bool(finish)),
            (*coefficients, *bounds),
            min(self.threads, out.nbytes // _BYTES_FOR_A_THREAD),
        )
        return out


def _tables(taps: Taps, stored: int, weighted: bool) -> tuple[Any, ...]:
    index = np.ascontiguousarray(taps.index, np.int32)
    weight = 1 if taps.weight is None else taps.weight
    weights = np.ascontiguousarray(np.broadcast_to(weight, index.shape), np.float32) if weighted else b""
    return index, weights, stored, *index.shape[-2:]
