"""What the reader needs from wherever blocks come from."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import xxhash

from prebatch.errors import CorruptDataError
from prebatch.format.index import Index
from prebatch.reader.gather import Cells
from prebatch.reader.rows import Rows

Get = Callable[[np.ndarray], list[memoryview]]


class Supply(Protocol):
    """Serves one loop. Blocks are named by their place in the index."""

    ahead_bytes: int  # How much of what comes next it wants to be told of. It is always told of about a window.

    def expect(self, blocks: np.ndarray) -> None:
        """Says which will be needed next, soonest first. Any others may be dropped."""

    def get(self, blocks: np.ndarray) -> list[memoryview]:
        """Waits for expected ones, and gives their checked bytes, each followed by `index.SLACK` more."""

    def close(self) -> None:
        """Ends all work, and any `get` that another thread is waiting in."""


class Held:
    """The buffers of one set of rows, which are asked for as its stored batches come into use."""

    def __init__(self, index: Index, get: Get) -> None:
        self._index, self._get = index, get
        self._buffers: dict[int, list[memoryview]] = {}

    def cells(self, rows: Rows, names: Iterable[str]) -> Iterator[Cells]:
        """`rows` is that set, or a part of it."""
        count = len(rows.stored_batches)
        for name in names:
            layer = self._index.blocks[name]
            buffers = self._buffers.setdefault(id(layer), [])
            if len(buffers) < count:
                buffers += self._get(layer[rows.stored_batches[len(buffers) :]])
            yield Cells.of(self._index, name, rows, buffers[:count])


def is_intact(index: Index, block: int, data: Any) -> bool:
    return xxhash.xxh3_64_intdigest(data[: int(index.length[block])]) == int(index.checksum[block])


def check(index: Index, block: int, data: Any) -> None:
    if not is_intact(index, block, data):
        raise CorruptDataError(
            f"{index.url(block)} is damaged: the stored batch at byte {index.offset[block]:,} fails its checksum. "
            "Copy the file again, or rebuild."
        )


def missing(url: str) -> CorruptDataError:
    return CorruptDataError(
        f"{url} is missing. If the dataset was rebuilt or compacted, open it again; otherwise copy the file again."
    )
