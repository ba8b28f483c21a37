"""The crops of a photo that a teacher sees, and the forms of its scores."""

import numpy as np

from prebatch.ops.base import Context
from prebatch.ops.geometry import ResizeSmall
from prebatch.ops.view import Axis, View
from transforms.kernels import resample_stored

CROPS_AND_TURNS = {"center": (1, 1), "five_crops": (5, 1), "five_crops_four_rotations": (5, 4)}


def views_of(photo: np.ndarray, views: str, size: tuple[int, int], resize_small: int) -> np.ndarray:
    """uint8 [views, *size, 3]: S4L's `resize_small`, `multi_crop` and `rotate`, as far as `views` goes."""
    whole = View(Axis.whole(photo.shape[0]), Axis.whole(photo.shape[1]), ())
    resized = ResizeSmall(resize_small, "area").move(whole, Context(np, (), {}, {}))
    bottom, right = resized.y.size - size[0], resized.x.size - size[1]
    corners = [(bottom // 2, right // 2), (0, 0), (0, right), (bottom, 0), (bottom, right)]
    crop_count, turns = CROPS_AND_TURNS[views]
    # Each crop is resampled alone, so that a long thin photo is never enlarged whole.
    windows = (resized.cropped(np, top, left, *size) for top, left in corners[:crop_count])
    crops = [resample_stored(np, photo, window, window.methods) for window in windows]
    return np.stack([np.rot90(crop, turn) for crop in crops for turn in range(turns)])


def are_probabilities(scores: np.ndarray) -> bool:
    """Whether [rows, classes] came out of a softmax. The tolerance is for 16-bit floats."""
    return bool((scores >= 0).all() and np.allclose(scores.sum(axis=-1), 1, atol=0.02))


def softmax(logits: np.ndarray) -> np.ndarray:
    """NaN for a row whose greatest logit is not finite."""
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def logits_of(probabilities: np.ndarray) -> np.ndarray:
    """Right up to a constant for each row, which changes neither the mean's argmax nor its softmax."""
    return np.log(np.maximum(probabilities, np.finfo(np.float32).tiny))
