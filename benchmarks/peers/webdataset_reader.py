"""WebDataset."""

import operator
import pathlib

import numpy as np
import webdataset

from benchmarks.peers import BATCH, CORES, Batches, packed

PACKAGES = ["webdataset", "torch"]
FORMAT = "Plain tars, one member a row; shuffled shards and a buffer of 1,000; batched inside the workers."
_SHARDS = 8  # Equal in size and shared evenly among workers, so that all end an epoch together.
SETTINGS = [{"num_workers": 0}, {"num_workers": max(count for count in (1, 2, 4, 8) if count <= CORES)}]


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    # With a whole-second time, no member needs an extended header.
    with webdataset.ShardWriter(str(folder / "%03d.tar"), maxcount=len(rows) // _SHARDS, mtime=1) as writer:
        for number, row in enumerate(rows):
            writer.write({"__key__": str(number), "bin": row.tobytes()})


def batches(folder: pathlib.Path, dtype: np.dtype, pixels: str | None, num_workers: int) -> Batches:
    batcher = packed.Batcher(dtype, pixels)
    shards = sorted(map(str, folder.glob("*.tar")))
    dataset = webdataset.WebDataset(shards, shardshuffle=_SHARDS).shuffle(1000).map(operator.itemgetter("bin"))
    dataset = dataset.batched(BATCH, collation_fn=batcher.collate).repeat()
    loader = webdataset.WebLoader(dataset, batch_size=None, num_workers=num_workers) if num_workers else dataset
    return batcher.epochs(loader)
