"""Translates a TFDS `features.json` into declared features."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from beam_jobs.sources.records.features import Feature
from beam_jobs.sources.records.tfds.tfds_folder import read_json
from prebatch.errors import InputError
from prebatch.format.columns import ANY_LENGTH, BYTES, STRING

# Before 2022 the file named only the Python class of a feature.
_OLD_KINDS = {
    "FeaturesDict": "featuresDict",
    "Sequence": "sequence",
    "Dataset": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "LabeledImage": "image",
    "Video": "video",
    "Audio": "audio",
    "ClassLabel": "classLabel",
    "Text": "text",
    "BBoxFeature": "boundingBox",
    "Translation": "translation",
    "TranslationVariableLanguages": "translation",
}
_LIST = (ANY_LENGTH,)


@dataclasses.dataclass
class Schema:
    """Keyed by the names in the records, in which `/` joins nested names."""

    features: dict[str, Feature] = dataclasses.field(default_factory=dict)
    class_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    unreadable: dict[str, str] = dataclasses.field(default_factory=dict)  # With the Python class of each.


def read_schema(url: str) -> Schema:
    schema = Schema()
    try:
        _add(schema, read_json(url), "", ())
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"Cannot understand {url} ({error!r}). Declare `features` in the recipe.") from None
    return schema


def _add(schema: Schema, node: dict[str, Any], key: str, outer: tuple[int, ...]) -> None:
    """`outer` has the lengths of the sequences around the node."""
    python_class = node.get("pythonClassName") or node.get("type", "")
    kind = next((kind for kind in _OLD_KINDS.values() if kind in node), None)
    content = node[kind] if kind else node.get("content", {})
    if "jsonFeature" in node:
        content = json.loads(node["jsonFeature"]["json"])
    if kind is None:
        kind = _OLD_KINDS.get(python_class.rpartition(".")[2])
        content = {"features": content} if kind == "featuresDict" else content
    if kind == "featuresDict":
        for name, child in sorted(content["features"].items()):
            _add(schema, child, f"{key}/{name}".lstrip("/"), outer)
    elif kind == "sequence":
        _add(schema, content["feature"], key, (*outer, int(content.get("length") or ANY_LENGTH)))
    elif kind is None:
        schema.unreadable[key] = python_class
    else:
        if kind == "classLabel" and not outer:
            schema.class_counts[key] = int(content.get("numClasses") or content.get("num_classes") or 0)
        if "VariableLanguages" in python_class:
            content, outer = {"languages": ("language", "translation")}, (*outer, ANY_LENGTH)
        if kind == "video":  # A sequence of images.
            frames, *shape = _shape(content)
            content, outer = {**content, "shape": shape}, (*outer, frames)
        for name, leaf in _leaves(kind, content, key):
            schema.features.update(_in_sequences(name, leaf, outer))


def _shape(content: dict[str, Any]) -> tuple[int, ...]:
    sizes = content.get("shape", ())
    sizes = sizes.get("dimensions", ()) if isinstance(sizes, dict) else sizes
    return tuple(ANY_LENGTH if size is None else int(size) for size in sizes)


def _leaves(kind: str, content: dict[str, Any], key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    shape, dtype = _shape(content), content.get("dtype", "uint8")
    encoding = {"bytes": "raw", "zlib": "zlib"}.get(str(content.get("encoding")).lower(), "none")
    if dtype == "bfloat16":  # No column has this type: keep its values where we have them, or else its bits.
        dtype = "float32" if encoding == "none" else "uint16"
    dtype = STRING if dtype in ("object", "str") else dtype
    if kind == "classLabel":
        yield key, {"dtype": "int32"}
    elif kind == "text":
        yield key, {"dtype": "int64", "shape": _LIST} if content.get("use_encoder") else {"dtype": STRING}
    elif kind == "translation":
        yield from ((f"{key}/{language}", {"dtype": STRING}) for language in content["languages"])
    elif kind == "boundingBox":
        yield key, {"dtype": "float32", "shape": (4,)}
    elif kind in ("image", "video"):
        yield key, {"dtype": dtype, "shape": shape, "encoding": "image"}
    elif kind == "audio" and content.get("lazyDecode"):
        yield key, {"dtype": BYTES}
    elif shape.count(ANY_LENGTH) > 1:
        yield f"{key}/shape", {"dtype": "int32", "shape": (len(shape),)}
        yield f"{key}/value", {"dtype": dtype, "shape": _LIST, "encoding": encoding}
    else:
        default = _absent(dtype) if content.get("optional") and ANY_LENGTH not in shape else None
        yield key, {"dtype": dtype, "shape": shape, "encoding": encoding, "default": default}


def _in_sequences(key: str, leaf: dict[str, Any], outer: tuple[int, ...]) -> Iterator[tuple[str, Feature]]:
    """TFDS flattens sequences of sequences into their values and a list of lengths for each inner level."""
    shape = leaf.get("shape", ())
    if len(outer) > 1:
        for level in range(len(outer) - 1):
            yield f"{key}/ragged_row_lengths_{level}", Feature(dtype="int64", shape=_LIST)
        key, outer = f"{key}/ragged_flat_values", _LIST
    yield key, Feature.model_validate({**leaf, "shape": (*outer, *shape)} | ({"default": None} if outer else {}))


def _absent(dtype: str) -> Any:
    """What TFDS gives for an optional tensor that is absent."""
    if dtype in (STRING, "bool"):
        return "" if dtype == STRING else False
    return float(np.finfo(dtype).min) if dtype.startswith("float") else int(np.iinfo(dtype).min)
