"""Hugging Face `datasets`. It runs beside prebatch, since MosaicML Streaming needs an older `huggingface_hub`."""

import pathlib

import datasets
import numpy as np

from benchmarks.peers import BATCH, Batches, packed

PACKAGES = ["datasets"]
FORMAT = (
    "One binary column in mapped Arrow files, from `save_to_disk`; a global shuffle by indexing with a batch of "
    "row numbers, in the `arrow` format, which makes no Python objects; no workers."
)
SETTINGS = [{}]


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    datasets.Dataset.from_dict({"row": [row.tobytes() for row in rows]}).save_to_disk(folder)


def batches(folder: pathlib.Path, dtype: np.dtype, pixels: str | None) -> Batches:
    dataset = datasets.load_from_disk(folder).with_format("arrow")
    batcher = packed.Batcher(dtype, pixels)
    return batcher.epochs(batcher.from_arrow(dataset[at]["row"]) for at in packed.shuffled(len(dataset), BATCH))
