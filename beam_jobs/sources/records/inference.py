"""Works out the features of tf.Examples from a sample of them."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_jobs.formats import example
from beam_jobs.formats.compression import Kind
from beam_jobs.formats.example import Features
from beam_jobs.formats.example_block import ExampleBlock, Values
from beam_jobs.formats.tfrecord import read_records
from beam_jobs.sources.records.features import Feature
from prebatch.errors import BadRecordError, InputError
from prebatch.format.columns import ANY_LENGTH, BYTES, STRING
from transforms.images import MARK_BYTES, is_image

_SAMPLE_FILES = 16
_SAMPLE_BYTES = 32 << 20
_SAMPLE_RECORDS = 65_536


def infer_features(urls: Sequence[str], compression: Kind) -> dict[str, Feature | None]:
    """By name in the records. None stands for a feature whose kind is never set."""
    chosen = sorted({urls[round(place)] for place in np.linspace(0, len(urls) - 1, _SAMPLE_FILES)})
    records = [record for url in chosen for record in _first_records(url, compression, len(chosen))]
    block = ExampleBlock(records)
    try:
        block.names()
    except BadRecordError:  # The build quarantines those records.
        block = ExampleBlock(list(filter(_parses, records)))
    if records and not block.names():
        raise InputError(f"The records of {chosen[0]} are not tf.Examples, or have no features.")
    try:
        return {name: _feature(name, block.values(name)) for name in sorted(block.names())}
    except BadRecordError as error:
        raise InputError(
            f"Cannot infer the features of {chosen[0]} and the files beside it: {error}. "
            "Declare `features` in the recipe."
        ) from None


def _first_records(url: str, compression: Kind, files: int) -> list[bytes]:
    records, size = [], 0
    with contextlib.closing(read_records(url, compression)) as stream:
        for data, _ in stream:
            records.append(data)
            size += len(data)
            if size * files >= _SAMPLE_BYTES or len(records) * files >= _SAMPLE_RECORDS:
                break
    return records


def _parses(record: bytes) -> bool:
    try:
        Features(record)
    except BadRecordError:
        return False
    return True


def _feature(name: str, values: Values) -> Feature | None:
    if values.kind is None:
        return None
    most = int(values.counts.max())
    is_fixed = values.counts.min() == most > 0
    shape = (ANY_LENGTH,) if not is_fixed else () if most == 1 else (most,)
    if values.kind != example.BYTES:
        return Feature(key=name, dtype="float32" if values.kind == example.FLOATS else "int64", shape=shape)
    return Feature.model_validate({"key": name, **_strings(values.flat, most, shape)})


def _strings(flat: pa.Array, most: int, shape: tuple[int, ...]) -> dict[str, Any]:
    try:
        flat.cast(pa.string())
        dtype = STRING
    except pa.ArrowInvalid:
        dtype = BYTES
    if most > 1:
        is_pixels = pc.all(pc.equal(pc.binary_length(flat), 1)).as_py() and (
            dtype == BYTES or pc.min(flat).as_py() < b" "
        )
        if is_pixels:
            return {"dtype": "uint8", "shape": shape, "encoding": "raw"}
        return {"dtype": dtype, "shape": (ANY_LENGTH,)}
    # A damaged or absent image or two among the rest must go to quarantine, and not change the column's type.
    starts = pc.binary_slice(flat, 0, MARK_BYTES).to_pylist() if dtype == BYTES else []
    images = sum(map(is_image, starts))
    if 2 * images > len(flat):
        return {"dtype": "image"}
    return {"dtype": dtype, "default": "" if shape else None}
