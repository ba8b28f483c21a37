"""MosaicML Streaming."""

import pathlib
from typing import Any

import numpy as np
import streaming
import torch.utils.data

from benchmarks.peers import BATCH, Batches, packed

PACKAGES = ["mosaicml-streaming", "torch"]
FORMAT = "Local MDS shards of 64 MB, no compression or hashes; the py1e shuffle; persistent workers."
SETTINGS = packed.WORKERS


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    with streaming.MDSWriter(out=str(folder), columns={"row": "bytes"}) as writer:
        for row in rows:
            writer.write({"row": row.tobytes()})


def batches(folder: pathlib.Path, dtype: np.dtype, pixels: str | None, num_workers: int) -> Batches:
    def collate(samples: list[dict[str, bytes]]) -> Any:
        return batcher.collate([sample["row"] for sample in samples])

    batcher = packed.Batcher(dtype, pixels)
    dataset = streaming.StreamingDataset(local=str(folder), batch_size=BATCH, shuffle=True, shuffle_algo="py1e")
    loader = torch.utils.data.DataLoader(
        dataset, BATCH, num_workers=num_workers, persistent_workers=num_workers > 0, collate_fn=collate
    )
    return batcher.epochs(loader)
