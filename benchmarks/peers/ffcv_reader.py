"""FFCV."""

import pathlib
from collections.abc import Iterator

import numpy as np
from ffcv.fields import NDArrayField
from ffcv.fields.decoders import NDArrayDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.traversal_order import Random
from ffcv.writer import DatasetWriter

from benchmarks.peers import BATCH, CORES, packed

PACKAGES = ["ffcv", "numba", "torch"]
FORMAT = (
    "One NDArrayField; os_cache on and a random order, as advised for data that fits in memory. "
    "Its file is padded to pages of 8 MB. Its first batch waits for Numba, and later batches overwrite earlier ones."
)
SETTINGS = [{"num_workers": 1}, {"num_workers": CORES}]
_EPOCHS_AT_ONCE = 64


class _ManyEpochs(Random):
    """FFCV allocates its buffers anew for each pass, which would weigh too much in epochs as short as ours."""

    def sample_order(self, epoch: int) -> np.ndarray:
        one = super().sample_order
        return np.concatenate([one(epoch * _EPOCHS_AT_ONCE + number) for number in range(_EPOCHS_AT_ONCE)])


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    field = NDArrayField(np.dtype("uint8"), (rows.itemsize,))
    examples = [(row,) for row in rows.view(np.uint8).reshape(len(rows), -1)]
    DatasetWriter(str(folder / "rows.beton"), {"row": field}, num_workers=1).from_indexed_dataset(examples)


def batches(folder: pathlib.Path, dtype: np.dtype, num_workers: int) -> Iterator[dict[str, np.ndarray]]:
    loader = Loader(
        str(folder / "rows.beton"),
        batch_size=BATCH,
        num_workers=num_workers,
        os_cache=True,
        order=OrderOption.RANDOM,
        seed=0,
        pipelines={"row": [NDArrayDecoder()]},
    )
    loader.traversal_order = _ManyEpochs(loader)
    while True:
        for (batch,) in loader:
            yield packed.columns(batch, dtype)
