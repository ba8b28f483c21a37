"""The encoders of a build, which also knows the file that a photo came from."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.format import codecs
from prebatch.writer import encoders
from transforms import images


@dataclasses.dataclass(frozen=True)
class OriginalFile(encoders.Original):
    """Keeps the file's bytes where the reader decodes them alike, or else its pixels."""

    def encode(self, value: Any) -> bytes:
        source = images.source_of(value)
        # Decoding again is what catches a crop, a flip or an edit in place, all of which keep the source.
        if source is not None and source[:2] == codecs.JPEG_START:
            with contextlib.suppress(ValueError):
                if np.array_equal(codecs.decode_original(source), value):
                    return bytes(source)
        if not images.is_as_decoded(value):
            raise UsageError(
                "The original codec keeps an image file as it is, but this image was changed after decoding, or "
                'came from no image file. Set preprocess to "" and crop and resize in online; or use the jpeg codec.'
            )
        return super().encode(value)


def encoder(setting: str | Mapping[str, Any]) -> encoders.Encoder:
    return encoders.encoder(setting, encoders.ENCODERS | {codecs.ORIGINAL: OriginalFile})
