"""Lance."""

import pathlib
from collections.abc import Iterator

import lance
import numpy as np
import pyarrow as pa

from benchmarks.peers import BATCH, Batches, packed

PACKAGES = ["pylance"]
FORMAT = (
    "One column of fixed-size binary, no compression; a global shuffle through `take`, "
    "which runs in Lance's own threads, for one batch or several at a time."
)
SETTINGS = [{"batches_a_take": 1}, {"batches_a_take": 8}]


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    field = pa.field("row", pa.binary(rows.itemsize), False, {"lance-encoding:compression": "none"})
    records = pa.Array.from_buffers(field.type, len(rows), [None, pa.py_buffer(rows.view(np.uint8))])
    lance.write_dataset(pa.table([records], schema=pa.schema([field])), folder / "rows.lance")


def batches(folder: pathlib.Path, dtype: np.dtype, pixels: str | None, batches_a_take: int) -> Batches:
    dataset = lance.dataset(folder / "rows.lance")
    batcher = packed.Batcher(dtype, pixels)

    def taken() -> Iterator[np.ndarray]:
        for numbers in packed.shuffled(dataset.count_rows(), batches_a_take * BATCH):
            records = dataset.take(pa.array(numbers))["row"]
            for start in range(0, len(records), BATCH):
                yield batcher.from_arrow(records.slice(start, BATCH))

    return batcher.epochs(taken())
