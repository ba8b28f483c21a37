"""Peers store a row as one record of raw bytes, and its columns come back as views. No decoding costs them less."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.peers import CORES
from benchmarks.peers.crops import Crops

# In the training process, which costs the least CPU; and on every core, as the libraries advise for speed.
WORKERS = [{"num_workers": 0}, {"num_workers": CORES}]


class Batcher:
    """Makes records into one array of bytes: as they are or, given a type of `pixels`, cropped for training."""

    def __init__(self, dtype: np.dtype, pixels: str | None, reuse: bool = True) -> None:
        self._crops = Crops(dtype, pixels, reuse) if pixels else None
        self._dtype = self._crops.delivered if self._crops else dtype

    def stack(self, records: Sequence[bytes]) -> np.ndarray:
        if self._crops:
            return self._crops(records)
        return np.frombuffer(b"".join(records), np.uint8).reshape(len(records), -1)

    def collate(self, records: Sequence[bytes]) -> Any:
        """In a PyTorch worker, the default stacks straight into shared memory, which saves a copy."""
        import torch.utils.data

        if torch.utils.data.get_worker_info() is None:
            return self.stack(records)
        rows = self._crops(records) if self._crops else records
        return torch.utils.data.default_collate([torch.frombuffer(row, dtype=torch.uint8) for row in rows])

    def from_arrow(self, records: pa.ChunkedArray) -> np.ndarray:
        """Records that already lie end to end are not copied."""
        if self._crops:
            return self._crops([record.as_buffer() for record in records])
        whole = records.chunk(0) if records.num_chunks == 1 else records.combine_chunks()
        size = self._dtype.itemsize
        return np.frombuffer(whole.buffers()[-1], np.uint8, len(whole) * size, whole.offset * size).reshape(-1, size)

    def epochs(self, loader: Iterable[Any]) -> Iterator[dict[str, np.ndarray]]:
        return (columns(batch, self._dtype) for batch in itertools.chain.from_iterable(itertools.repeat(loader)))


def columns(batch: Any, dtype: np.dtype) -> dict[str, np.ndarray]:
    rows = np.asarray(batch).view(dtype)[:, 0]
    return {name: rows[name] for name in dtype.names}


def shuffled(count: int, at_once: int) -> Iterator[np.ndarray]:
    """Endless row numbers, for a library that fetches whichever rows it is asked for."""
    random = np.random.default_rng(0)
    while True:
        yield from random.permutation(count).reshape(-1, at_once)
