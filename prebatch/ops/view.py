"""A run of crops, flips and one resize, kept as coordinates so that pixels are resampled only once."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops.base import Array, DoesNotFitError


@dataclasses.dataclass(frozen=True)
class Axis:
    """Where the output comes from along one axis.

    Take `length` pixels from `start`, mirror them, resize them to `scaled`, take `size` from `offset`, flip.
    Each is a Python int if all images agree on it, and otherwise an array with a value for each image.
    """

    stored: int
    length: Array
    scaled: Array
    size: Array
    start: Array = 0
    offset: Array = 0
    mirror: Array = None
    flip: Array = None
    # No image's `size` is below this.
    least: int = 1
    # When `start` and `length` count the pixels of an image that was not stored, such as the photo before it
    # was squeezed: the width of one of those in stored pixels, and where the first begins.
    pitch: Array = None
    origin: Array = 0.0

    @classmethod
    def whole(cls, stored: int) -> "Axis":
        return cls(stored, stored, stored, stored, least=stored)

    def standing_for(self, length: Array) -> "Axis":
        """The whole axis, counted as `length` pixels."""
        pitch = np.float32(self.stored) / length.astype(np.float32)
        return Axis(self.stored, length, length, length, flip=self.flip, pitch=pitch)

    def cropped(self, xp: Any, offset: Array, size: Array) -> "Axis":
        if self.flip is not None:
            offset = xp.where(self.flip, self.size - size - offset, offset)
        least = size if isinstance(size, int) else 1
        return dataclasses.replace(self, offset=self.offset + offset, size=size, least=least)

    def resized(self, size: Array, least: int) -> "Axis":
        start = self.start + self.offset
        return Axis(self.stored, self.size, size, size, start, 0, self.flip, None, least, self.pitch, self.origin)

    def as_if_stored(self) -> "Axis":
        """Counts in the resized pixels, so that a second resize can replace the first."""
        pitch = np.float32(1) if self.pitch is None else self.pitch
        origin = self.origin + pitch * to_float(self.start)
        pitch = pitch * to_float(self.length) / to_float(self.scaled)
        return dataclasses.replace(self, length=self.scaled, start=0, pitch=pitch, origin=origin)

    def stacked(self) -> "Axis":
        return self.mapped(lambda values: values[..., None])

    def mapped(self, function: Callable[[Array], Array]) -> "Axis":
        """Applies a function to each field that has a value for each image."""
        arrays = {name: function(value) for name, value in vars(self).items() if np.ndim(value)}
        return dataclasses.replace(self, **arrays)

    def order(self) -> tuple[Array, Array]:
        """Which of the `scaled` pixels the output begins with, and whether it counts up (1) or down (-1) from there."""
        if self.flip is None:
            return self.offset, 1
        flip = self.flip.astype(np.int32)
        return self.offset + flip * (self.size - 1), 1 - 2 * flip

    def bounds(self) -> tuple[Array, Array]:
        """Where the window begins and ends in the stored image, in which pixel i covers [i, i + 1)."""
        pitch = np.float32(1) if self.pitch is None else self.pitch
        return self.origin + to_float(self.start) * pitch, self.origin + to_float(self.start + self.length) * pitch

    def line(self, xp: Any) -> tuple[Array, Array]:
        """Where in the stored image the `scaled` pixels begin, and the width of each: negative if they are mirrored."""
        begin, end = self.bounds()
        # A compiler makes a division by a constant into this product, so all do.
        step = to_float(self.length) * (1 / to_float(self.scaled))
        step = step if self.pitch is None else step * self.pitch
        if self.mirror is None:
            return begin, step
        return xp.where(self.mirror, end, begin), xp.where(self.mirror, -step, step)

    @property
    def is_uniform(self) -> bool:
        """Whether all images are treated alike."""
        return all(value is None or type(value) in (int, float) for value in vars(self).values())


@dataclasses.dataclass(frozen=True)
class View:
    """Both axes. Their arrays broadcast against [*rows, *views]."""

    y: Axis
    x: Axis
    views: tuple[int, ...]
    # How to resize images: None, or a name. With several names, `pick` chooses one for each image.
    methods: tuple[str, ...] = ()
    pick: Array = None
    # The photo's own height and width, while the view still shows all of a squeezed photo. It is empty if the batch
    # lacks them.
    original: tuple[Array, ...] | None = None
    # Set if the output may reach past the resized image: what masks hold there.
    mask_fill: int | None = None

    @classmethod
    def whole(cls, size: tuple[int, int], views: tuple[int, ...]) -> "View":
        return cls(Axis.whole(size[0]), Axis.whole(size[1]), views)

    @property
    def size(self) -> tuple[Array, Array]:
        return self.y.size, self.x.size

    @property
    def has_one_size(self) -> bool:
        return isinstance(self.y.size, int) and isinstance(self.x.size, int)

    def matrix(self, xp: Any) -> tuple[Array, ...]:
        """a to f: the output's point (x, y) shows the stored image's (a x + b y + c, d x + e y + f).

        Points are measured from the top left corner. TensorFlow 1's methods sample a little beside these.
        """
        lines = []
        for axis in (self.x, self.y):
            first, direction = map(to_float, axis.order())
            edge, step = axis.line(xp)
            lines.append((step * direction, edge + step * (first + (1 - direction) / 2)))
        (a, c), (e, f) = lines
        return a, np.float32(0), c, np.float32(0), e, f

    def unsqueezed(self) -> "View":
        if self.original is None:
            return self
        if not self.original:
            raise UsageError(
                "these images are whole photos, squeezed to one size, and the batch has no `height` and `width`, so "
                "it would show them distorted. Add both to `columns`."
            )
        return View(self.y.standing_for(self.original[0]), self.x.standing_for(self.original[1]), self.views)

    def require(self, height: int, width: int) -> None:
        """Raises unless every image is at least this large."""
        if height <= self.y.least and width <= self.x.least:
            return
        if self.has_one_size:
            raise DoesNotFitError(f"it needs {height}x{width} pixels, but the image is {self.y.size}x{self.x.size}.")
        raise DoesNotFitError(f"it needs {height}x{width} pixels, and some images may be smaller. Resize them first.")

    def cropped(self, xp: Any, top: Array, left: Array, height: Array, width: Array) -> "View":
        y, x = self.y.cropped(xp, top, height), self.x.cropped(xp, left, width)
        return dataclasses.replace(self, y=y, x=x, original=None)

    def stacked(self, count: int) -> "View":
        pick = None if self.pick is None else self.pick[..., None]
        original = self.original and (self.original[0][..., None], self.original[1][..., None])
        return View(
            self.y.stacked(), self.x.stacked(), (*self.views, count), self.methods, pick, original, self.mask_fill
        )


def to_float(value: Array) -> Array:
    return np.float32(value) if isinstance(value, int | float) else value.astype(np.float32)
