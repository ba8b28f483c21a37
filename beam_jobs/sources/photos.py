"""The recipe key `exif`, for every source that decodes photos."""

from typing import ClassVar, Literal

import numpy as np

from beam_jobs.source import Source
from transforms.images import decode_rgb

Exif = Literal["apply", "ignore"]


class DecodesPhotos(Source):
    """`exif` stays None unless the user sets it, so each source of one build can keep its own default."""

    DEFAULT_EXIF: ClassVar[Exif] = "apply"

    exif: Exif | None = None

    @property
    def upright(self) -> bool:
        """Whether pictures are turned as their orientation tag says."""
        return (self.exif or self.DEFAULT_EXIF) == "apply"

    def decode_photo(self, data: bytes | memoryview) -> np.ndarray:
        """uint8 [H,W,3], or a `BadRecordError`."""
        return decode_rgb(data, upright=self.upright)
