"""LitData."""

import pathlib
from collections.abc import Iterator

import litdata
import numpy as np

from benchmarks.peers import BATCH, Batches, packed

PACKAGES = ["litdata", "torch"]
FORMAT = "Local chunks of 64 MB from optimize, no compression; shuffle on; StreamingDataLoader, persistent workers."
SETTINGS = packed.WORKERS


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    def records(_: int) -> Iterator[bytes]:
        for row in rows:
            yield row.tobytes()

    litdata.optimize(records, [0], output_dir=str(folder), chunk_bytes="64MB", num_workers=1, start_method="fork")


def batches(folder: pathlib.Path, dtype: np.dtype, pixels: str | None, num_workers: int) -> Batches:
    batcher = packed.Batcher(dtype, pixels)
    loader = litdata.StreamingDataLoader(
        litdata.StreamingDataset(str(folder), shuffle=True),
        batch_size=BATCH,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
        collate_fn=batcher.collate,
    )
    return batcher.epochs(loader)
