"""What the reader needs from wherever stored batches come from."""

from typing import Protocol

import numpy as np
import pyarrow as pa
import xxhash

from prebatch.errors import CorruptDataError
from prebatch.format.index import Index


class Supply(Protocol):
    """Serves one loop over a split. Stored batches are named by their place in the index."""

    ahead_bytes: int  # How much of what comes next it wants to be told of. It is always told of about a window.

    def expect(self, stored_batches: np.ndarray) -> None:
        """Says which will be needed next, soonest first. Any others may be dropped."""

    def get(self, stored_batches: np.ndarray) -> list[pa.Buffer]:
        """Waits for expected ones, and gives their checked bytes, each followed by `index.SLACK` more."""

    def close(self) -> None:
        """Ends all work, and any `get` that another thread is waiting in."""


def is_intact(index: Index, stored_batch: int, data: pa.Buffer) -> bool:
    return bool(xxhash.xxh3_64_intdigest(data[: int(index.length[stored_batch])]) == index.checksum[stored_batch])


def check(index: Index, stored_batch: int, data: pa.Buffer) -> None:
    if not is_intact(index, stored_batch, data):
        raise CorruptDataError(
            f"{index.urls[index.shard[stored_batch]]} is damaged: the stored batch at byte "
            f"{index.offset[stored_batch]:,} fails its checksum. Copy the file again, or rebuild."
        )
