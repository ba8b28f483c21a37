"""What the sources that decode photos share: the recipe key `exif`, and what names tell of a picture."""

import re
from typing import ClassVar, Literal

import numpy as np

from beam_jobs.source import Source
from transforms.images import decode_rgb

Exif = Literal["apply", "ignore"]

PHOTO_NAME = r"(?i)\.(jpe?g|jpe|jfif|jp2|png|webp|gif|bmp|tiff?|p[bgnp]m|heic|avif)$"
_ROLE_WORDS = {
    "depth": re.compile(r"depth|disparity"),
    "mask": re.compile(
        r"mask(?!ed)|segm|(^|[^a-z])(seg|gt)($|[^a-z])|annotation|label(?!l?ed)|trimap|instance|panoptic"
    ),
}


def named_role(column: str) -> str | None:
    """`mask` or `depth`, if the name of a column of pictures says so."""
    return next((role for role, words in _ROLE_WORDS.items() if words.search(column.lower())), None)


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
