"""A loaded teacher with its input settled: from photos to labels and confidences."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from beam_jobs.labels.teacher import models, views
from beam_jobs.labels.teacher.models import Levels, Model
from beam_jobs.labels.teacher.scores import PROBABILITIES, ScoreReader
from beam_jobs.recipe.settings import PseudoLabels
from prebatch.errors import PrebatchError, UsageError

# What S4L's labelling script uses.
_SIZE = 224, 224
_CROP_FRACTION = 224 / 256
_VALUE_RANGE = -1.0, 1.0


class Labeller:
    """Making one checks the model against the dataset. Threads can share it."""

    def __init__(self, location: str, settings: PseudoLabels, classes: Sequence[str] | None) -> None:
        self._settings = settings
        self._model = models.load(location, settings)
        shape = self._model.shape
        self._channels_first = len(shape) == 4 and shape[1] == 3 and shape[3] != 3
        if len(shape) != 4 or not (self._channels_first or shape[3] in (3, None)):
            raise UsageError(f"The teacher must take RGB images, [batch, height, width, 3], but takes {list(shape)}.")
        self._size, size_from = _input_size(self._model, shape[2:] if self._channels_first else shape[1:3], settings)
        crop_fraction = min(self._model.crop_fraction or _CROP_FRACTION, 1)
        self._resize_small = settings.resize_small or int(max(self._size) / crop_fraction)
        if self._resize_small < max(self._size):
            raise UsageError(f"pseudo_labels.resize_small must be at least the teacher's input size, {self._size}.")
        crops, turns = views.CROPS_AND_TURNS[settings.views]
        if turns > 1 and self._size[0] != self._size[1]:
            raise UsageError(f"Rotated views need a square input, but the teacher's is {self._size}.")
        levels, levels_from = _levels(self._model, settings)
        self._take_levels(levels)
        self._batch_size = shape[0] or settings.batch_size
        self.photos_at_once = self._batch_size // math.gcd(self._batch_size, crops * turns)  # So that all are full.

        probe = self._probe()
        _check_classes(probe.shape[1], settings, classes)
        self._reader = ScoreReader(settings)
        self._reader.probe(probe)
        self.description = {
            "views": settings.views,
            "image_size": list(self._size),
            "image_size_from": size_from,
            "resize_small": self._resize_small,
            "scale": self._scale.tolist(),
            "offset": self._offset.tolist(),
            "normalisation_from": levels_from,
            "bgr": settings.bgr,
            "outputs": self._reader.kind or PROBABILITIES,
            "classes": probe.shape[1] - settings.background_class,
        }

    def _take_levels(self, levels: Levels) -> None:
        self._scale, self._offset = (np.broadcast_to(np.asarray(part, np.float32).ravel(), 3) for part in levels)
        images = tf.TensorSpec((self._model.shape[0], *self._size, 3), tf.uint8)
        self._run = tf.function(self._forward, input_signature=[images], autograph=False)

    def under(self, keys: Mapping[str, Any]) -> "Labeller":
        """The same model with other keys for its pixels' range."""
        other = copy.copy(self)
        other._settings = self._settings.model_copy(update=keys)
        other._take_levels(_levels(self._model, other._settings)[0])
        other._reader = ScoreReader(other._settings)
        other._reader.kind = self._reader.kind
        other.description = dict(self.description)
        return other

    def views_of(self, photo: np.ndarray, true_size: tuple[int, int] | None = None) -> np.ndarray:
        """`true_size` is the height and width of a photo that was stored squeezed."""
        if true_size:
            photo = views.unsqueezed(photo, true_size, self._resize_small)
        return views.views_of(photo, self._settings.views, self._size, self._resize_small)

    def shares(self, viewed: np.ndarray) -> np.ndarray:
        """From `viewed`, of [photos, views, height, width, 3], to probabilities of [photos, classes]."""
        flat = viewed.reshape(-1, *viewed.shape[2:])
        step = self._batch_size
        scores = np.concatenate([self._scores(flat[start : start + step]) for start in range(0, len(flat), step)])
        shares = self._reader.shares(scores.reshape(*viewed.shape[:2], -1))
        self.description["outputs"] = self._reader.kind
        return shares

    def _scores(self, images: np.ndarray) -> np.ndarray:
        count = len(images)
        if self._model.shape[0]:  # Padding costs time, so only a model with a fixed batch gets it.
            images = np.resize(images, (self._batch_size, *images.shape[1:]))
        return self._run(images).numpy()[:count]

    def _forward(self, pixels: Any) -> Any:
        """Runs where the model does, so that a device is sent bytes and not floats."""
        images = tf.cast(pixels, tf.float32) * self._scale + self._offset
        images = tf.reverse(images, [3]) if self._settings.bgr else images
        images = tf.transpose(images, [0, 3, 1, 2]) if self._channels_first else images
        return tf.cast(self._model.call(tf.cast(images, self._model.dtype)), tf.float32)

    def _probe(self) -> np.ndarray:
        """The scores of two images of noise, which show how many classes there are, and may prove to be logits."""
        try:
            scores = self._scores(np.random.default_rng(0).integers(0, 256, (2, *self._size, 3), np.uint8))
        except PrebatchError:
            raise
        except Exception as error:
            raise UsageError(
                f"The teacher fails on images of {self._size[0]}x{self._size[1]}; if it needs another size, set "
                f"pseudo_labels.image_size. It said: {' '.join(str(error).split())[-300:]}"
            ) from error
        if scores.ndim != 2:
            raise UsageError(f"The teacher must give one score a class, but gives the shape {list(scores.shape[1:])}.")
        return scores


def _input_size(model: Model, required: tuple[Any, ...], settings: PseudoLabels) -> tuple[tuple[int, int], str]:
    asked = settings.image_size
    if all(required):
        if asked and (asked, asked) != required:
            raise UsageError(f"pseudo_labels.image_size is {asked}, but the teacher takes {required}. Leave it out.")
        return (required[0], required[1]), "model"
    if asked:
        return (asked, asked), "recipe"
    if model.size:
        return (model.size[0], model.size[1]), "model"
    return _SIZE, "default"


def _levels(model: Model, settings: PseudoLabels) -> tuple[Levels, str]:
    if not model.dtype.is_floating:
        if not model.dtype.is_integer or model.dtype.max < 255:
            raise UsageError(f"The teacher must take pixels, as floats or uint8, but takes {model.dtype.name}.")
        if settings.value_range:
            raise UsageError(f"The teacher takes {model.dtype.name} pixels, so leave out pseudo_labels.value_range.")
        return models.RAW, "model"
    if model.levels and not settings.value_range:
        return model.levels, "model"
    low, high = settings.value_range or _VALUE_RANGE
    mean, std = np.array(settings.mean or 0.0), np.array(settings.std or 1.0)
    levels = (high - low) / 255 / std, (low - mean) / std
    origin = "recipe" if settings.value_range else "default"
    return levels, origin


def _check_classes(outputs: int, settings: PseudoLabels, classes: Sequence[str] | None) -> None:
    if classes is None or outputs - settings.background_class == len(classes):
        return
    if outputs == len(classes):
        advice = "Leave out pseudo_labels.background_class"
    elif outputs == len(classes) + 1:
        advice = "If its first class is a background class, set pseudo_labels.background_class=true"
    else:
        advice = "Set `classes` to a file of the teacher's class names in its order, or use another teacher"
    raise UsageError(f"The teacher gives {outputs:,} classes, but the dataset has {len(classes):,}. {advice}.")
