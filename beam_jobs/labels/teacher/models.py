"""Loads each kind of teacher as one function from images to scores, with what it states about its input."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from beam_jobs.labels.teacher import files
from beam_jobs.recipe.settings import HUB, PseudoLabels
from prebatch.errors import InputError, PrebatchError, UsageError, unknown

_SIGNATURES = "representation", "serving_default", "default"  # The first is S4L's.
_OUTPUTS = "logits", "classes", "probabilities"  # S4L's logits are called `classes`.
_KEEP_LEVELS = ("InputLayer", "Resizing", "CenterCrop", "Random")

Levels = tuple[Any, Any]  # A pixel of 0 to 255 is multiplied by the first, and the second is added.
RAW: Levels = (1.0, 0.0)


@dataclasses.dataclass(frozen=True)
class Model:
    call: Callable[[Any], Any]
    shape: tuple[int | None, ...]  # Of a batch, with None where any size will do.
    dtype: Any
    size: tuple[int, int] | None = None  # For a model that takes any size, the one that it was trained at.
    levels: Levels | None = None
    crop_fraction: float | None = None
    owner: Any = None  # A SavedModel's signature does not keep its variables alive.


def load(location: str, settings: PseudoLabels) -> Model:
    with files.fetched(location) as path:
        try:
            if location.startswith(HUB):
                return _from_hub(path, settings)
            if files.is_keras_file(location):
                import keras

                return _from_keras(keras.saving.load_model(path, compile=False), settings)
            return _from_saved_model(path, settings)
        except PrebatchError:
            raise
        except Exception as error:  # Loaders raise anything at a damaged or foreign file.
            raise InputError(f"Cannot load the teacher {location}: {' '.join(str(error).split())[:300]}") from error


def _from_saved_model(path: str, settings: PseudoLabels) -> Model:
    # A TF Hub module, as S4L exports, has a graph for training too. The one without tags is for inference.
    loaded = tf.saved_model.load(path, tags=[] if os.path.exists(os.path.join(path, "tfhub_module.pb")) else None)
    signature = _pick("signature", loaded.signatures, settings.signature, _SIGNATURES)
    inputs = signature.structured_input_signature[1]
    if len(inputs) != 1:
        raise UsageError(f"The teacher must take one batch of images, but takes: {', '.join(inputs) or 'nothing'}.")
    [(name, spec)] = inputs.items()
    shape = (None, None, None, 3) if spec.shape.rank is None else tuple(spec.shape.as_list())
    return Model(lambda images: _scores(signature(**{name: images}), settings), shape, spec.dtype, owner=loaded)


def _from_hub(path: str, settings: PseudoLabels) -> Model:
    import keras_hub

    with open(os.path.join(path, "config.json"), "rb") as file:
        stated = json.load(file).get("pretrained_cfg", {})
    model = _from_keras(keras_hub.models.ImageClassifier.from_preset(path, compile=False), settings)
    return dataclasses.replace(model, crop_fraction=stated.get("crop_pct"))


def _from_keras(network: Any, settings: PseudoLabels) -> Model:
    inputs = getattr(network, "inputs", None)  # A subclassed model states none.
    if inputs and len(inputs) != 1:
        raise UsageError(f"The teacher must take one batch of images, but has {len(inputs)} inputs.")
    shape, dtype = (tuple(inputs[0].shape), inputs[0].dtype) if inputs else ((None, None, None, 3), "float32")
    model = Model(lambda images: _scores(network(images, training=False), settings), shape, tf.as_dtype(dtype))
    # KerasHub keeps the preprocessing beside the network, and a plain call leaves it out.
    if converter := getattr(getattr(network, "preprocessor", None), "image_converter", None):
        levels = (1.0 if converter.scale is None else converter.scale, converter.offset or 0.0)
        return dataclasses.replace(model, size=converter.image_size, levels=levels)
    return dataclasses.replace(model, levels=RAW if _scales_raw_pixels(network) else None)


def _scales_raw_pixels(network: Any) -> bool | None:
    """Whether the first layer that computes expects 0 to 255, as EfficientNet's does. None if there is none."""
    for layer in network.layers:
        kind = type(layer).__name__
        if hasattr(layer, "layers"):
            if (inner := _scales_raw_pixels(layer)) is not None:
                return inner
        elif kind == "Rescaling":
            return bool(np.max(np.abs(layer.scale)) < 0.1)
        elif kind == "Normalization":
            return bool(np.max(layer.mean) > 2)
        elif not kind.startswith(_KEEP_LEVELS):
            return False
    return None


def _scores(outputs: Any, settings: PseudoLabels) -> Any:
    if isinstance(outputs, list | tuple):
        outputs = {str(number): output for number, output in enumerate(outputs)}
    if not isinstance(outputs, Mapping):
        return outputs
    floats = {name: output for name, output in outputs.items() if tf.as_dtype(output.dtype).is_floating}
    return _pick("output", floats, settings.output, _OUTPUTS)


def _pick(key: str, offered: Mapping[str, Any], named: str | None, usual: tuple[str, ...]) -> Any:
    if named is not None and named not in offered:
        raise unknown(f"teacher {key}", named, offered)
    if named:
        return offered[named]
    names = list(offered) if len(offered) == 1 else [name for name in usual if name in offered]
    if not names:
        advice = f"Set pseudo_labels.{key} to one of: {', '.join(sorted(offered))}"
        raise UsageError(
            f"Cannot tell which {key} of the teacher gives class scores. {advice if offered else 'It has none'}."
        )
    return offered[names[0]]
