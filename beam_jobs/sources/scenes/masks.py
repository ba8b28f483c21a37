"""Turns the masks that datasets ship into the `segmentations` column: int16 [H,W]."""

import numpy as np

from prebatch.errors import BadRecordError

_LARGEST_ID = np.iinfo(np.int16).max


def as_segmentations(ids: np.ndarray) -> np.ndarray:
    if ids.ndim != 2:
        raise BadRecordError(f"the mask has shape {list(ids.shape)}, but must have one channel")
    if ids.max() > _LARGEST_ID:
        raise BadRecordError(f"the mask has the id {ids.max()}, over the limit of {_LARGEST_ID}")
    return ids.astype(np.int16)


def strongest(masks: np.ndarray) -> np.ndarray:
    """`masks.argmax(axis=0)` for uint8 [K,H,W], in whole-plane steps that are many times faster."""
    count = len(masks)
    countdown = np.arange(count, 0, -1, dtype=np.min_scalar_type(count))[:, None, None]
    first = ((masks == masks.max(axis=0)).view(np.uint8) * countdown).max(axis=0)
    return (count - first).astype(np.int16)
