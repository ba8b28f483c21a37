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


def by_object(values: np.ndarray, size: tuple[int, int], objects_last: bool) -> np.ndarray:
    """[K,H,W], from the values of [K,H,W] or [H,W,K]."""
    return values.reshape(*size, -1).transpose(2, 0, 1).copy() if objects_last else values.reshape(-1, *size)


def has_objects_last(values: np.ndarray, size: tuple[int, int]) -> bool | None:
    """A record does not state the order of its axes, but the wrong order tears the masks. None if both look alike."""
    first, last = (by_object(values, size, objects_last) > 0 for objects_last in (False, True))
    first_tiles, last_tiles = (bool((masks.sum(axis=0) == 1).all()) for masks in (first, last))
    if first_tiles != last_tiles:
        return last_tiles
    first_edges, last_edges = (int((masks[..., 1:] != masks[..., :-1]).sum()) for masks in (first, last))
    return last_edges < first_edges if max(first_edges, last_edges) > 2 * min(first_edges, last_edges) else None


def strongest(masks: np.ndarray) -> np.ndarray:
    """`masks.argmax(axis=0)` for uint8 [K,H,W], in whole-plane steps that are many times faster."""
    count = len(masks)
    countdown = np.arange(count, 0, -1, dtype=np.min_scalar_type(count))[:, None, None]
    first = ((masks == masks.max(axis=0)).view(np.uint8) * countdown).max(axis=0)
    return (count - first).astype(np.int16)
