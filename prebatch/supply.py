"""What the reader needs from wherever stored batches come from."""

from typing import Protocol

import numpy as np
import pyarrow as pa
import xxhash

from prebatch.errors import CorruptDataError
from prebatch.index import Index


class Supply(Protocol):
    """Serves one loop over a split. Stored batches are named by their place in the index."""

    def expect(self, stored_batches: np.ndarray) -> None:
        """Says which will be needed next, soonest first. Any others may be dropped."""

    def get(self, stored_batches: np.ndarray) -> list[pa.Buffer]:
        """Waits for expected ones, and gives their checked bytes, each followed by `index.SLACK` more."""

    def close(self) -> None:
        """Ends all work, and any `get` that another thread is waiting in."""


def check(index: Index, stored_batch: int, data: pa.Buffer) -> None:
    if xxhash.xxh3_64_intdigest(data[: int(index.length[stored_batch])]) != index.checksum[stored_batch]:
        raise CorruptDataError(
            f"{index.urls[index.shard[stored_batch]]} is damaged: the stored batch at byte "
            f"{index.offset[stored_batch]:,} fails its checksum. Copy the file again, or rebuild."
        )
