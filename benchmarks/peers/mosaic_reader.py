"""MosaicML Streaming."""

import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import streaming
import torch.utils.data

from benchmarks.peers import BATCH, packed

PACKAGES = ["mosaicml-streaming", "torch"]
FORMAT = "Local MDS shards of 64 MB, no compression or hashes; the py1e shuffle; persistent workers."
SETTINGS = packed.WORKERS


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    with streaming.MDSWriter(out=str(folder), columns={"row": "bytes"}) as writer:
        for row in rows:
            writer.write({"row": row.tobytes()})


def batches(folder: pathlib.Path, dtype: np.dtype, num_workers: int) -> Iterator[dict[str, np.ndarray]]:
    dataset = streaming.StreamingDataset(local=str(folder), batch_size=BATCH, shuffle=True, shuffle_algo="py1e")
    loader = torch.utils.data.DataLoader(
        dataset, BATCH, num_workers=num_workers, persistent_workers=num_workers > 0, collate_fn=_collate
    )
    return packed.epochs(loader, dtype)


def _collate(samples: list[dict[str, bytes]]) -> Any:
    return packed.collate([sample["row"] for sample in samples])
