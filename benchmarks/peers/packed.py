"""Peers store a row as one record of raw bytes, and its columns come back as views. No decoding costs them less."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.peers import CORES

# In the training process, which costs the least CPU; and on every core, as the libraries advise for speed.
WORKERS = [{"num_workers": 0}, {"num_workers": CORES}]


def stack(records: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(records), np.uint8).reshape(len(records), -1)


def columns(batch: Any, dtype: np.dtype) -> dict[str, np.ndarray]:
    rows = np.asarray(batch).view(dtype)[:, 0]
    return {name: rows[name] for name in dtype.names}


def collate(records: Sequence[bytes]) -> Any:
    """In a PyTorch worker, the default stacks straight into shared memory, which saves a copy."""
    import torch.utils.data

    if torch.utils.data.get_worker_info() is None:
        return stack(records)
    return torch.utils.data.default_collate([torch.frombuffer(record, dtype=torch.uint8) for record in records])


def epochs(loader: Iterable[Any], dtype: np.dtype) -> Iterator[dict[str, np.ndarray]]:
    return (columns(batch, dtype) for batch in itertools.chain.from_iterable(itertools.repeat(loader)))
