"""prebatch, with its defaults."""

import pathlib

import numpy as np

import prebatch
import prebatch.native
import prebatch.ops
import prebatch.reader.dataset  # `prebatch.open` would import it inside the timing.
from benchmarks.peers import BATCH, SIDE, Batches
from benchmarks.rows import store

PACKAGES = ["prebatch", "pyarrow"]
FORMAT = (
    "Arrow shards with typed columns and a key; the default order; checksums in the first epoch. "
    "It crops with `ds.online`."
)
SETTINGS = [{}]
OPS = {
    "float32": f"inception_crop|resize({SIDE})|flip_lr|-1_to_1",
    "uint8": f"inception_crop|resize({SIDE})|flip_lr|to_uint8",
}

if prebatch.native.kernels() is None:  # Loaded here, since no figure includes imports.
    FORMAT += " Its compiled kernels were missing or turned off."


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    store(folder, rows)


def batches(folder: pathlib.Path, dtype: np.dtype, pixels: str | None) -> Batches:
    ds = prebatch.open(folder)
    return map(ds.online(OPS[pixels], training=True), ds.train(BATCH)) if pixels else iter(ds.train(BATCH))
