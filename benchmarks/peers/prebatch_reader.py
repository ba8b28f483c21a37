"""prebatch, with its defaults."""

import pathlib
from collections.abc import Iterator

import numpy as np
import pyarrow.compute  # noqa: F401  Arrow would import it for the first batch, and no figure includes imports.

import prebatch
from benchmarks.peers import BATCH
from tests.datasets import write_dataset

PACKAGES = ["prebatch", "pyarrow"]
FORMAT = "Arrow shards with typed columns and a key; the default order; checksums in the first epoch."
SETTINGS = [{}]
_SHARD_BYTES = 256 << 20


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    stored_batch = 32 if rows.itemsize >= 4096 else BATCH  # As a build would choose, but at most a host's batch.
    columns = {"key": [f"{number:08d}" for number in range(len(rows))]} | {
        name: rows[name] for name in rows.dtype.names
    }
    per_shard = _SHARD_BYTES // (stored_batch * rows.itemsize)
    write_dataset(folder, {"train": columns}, stored_batch=stored_batch, batches_per_shard=per_shard)


def batches(folder: pathlib.Path, dtype: np.dtype) -> Iterator[dict[str, np.ndarray]]:
    return iter(prebatch.open(folder).train(BATCH))
