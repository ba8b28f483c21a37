"""What the reader needs from wherever blocks come from."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from prebatch.errors import CorruptDataError
from prebatch.format.index import Index
from prebatch.native.gather import Pages, checksum
from prebatch.reader.gather import Cells
from prebatch.reader.rows import LocatedRows

# Blocks' bytes, each followed by `index.SLACK` more. They are checked, but for those that come with their file's pages.
Blocks = tuple[list[memoryview], list[Pages | None] | None]


class Supply(Protocol):
    """Serves one loop. Blocks are named by their place in the index."""

    ahead_bytes: int  # How much of what comes next it wants to be told of. It is always told of about a window.

    def expect(self, blocks: np.ndarray) -> None:
        """Says which will be needed next, soonest first. Any others may be dropped."""

    def get(self, blocks: np.ndarray) -> Blocks:
        """Waits for expected ones."""

    def hurry(self, rows: LocatedRows, names: Iterable[str]) -> bool:
        """Tells of the first batch. Returns whether it can be had sooner if nothing is expected before it."""

    def close(self) -> None:
        """Ends all work, and any `get` that another thread is waiting in."""


class Held:
    """The buffers of one set of rows, which are asked for as its stored batches come into use."""

    def __init__(self, index: Index, get: Callable[[np.ndarray], Blocks]) -> None:
        self._index = index
        self._get = get
        self._buffers: dict[int, tuple[list[memoryview], list[Pages | None]]] = {}

    def cells(self, rows: LocatedRows, names: Iterable[str]) -> Iterator[Cells]:
        """`rows` is that set, or a part of it."""
        count = len(rows.stored_batches)
        for name in names:
            block_map = self._index.blocks[name]
            buffers, pages = self._buffers.setdefault(id(block_map), ([], []))
            if len(buffers) < count:
                more, their_pages = self._get(block_map[rows.stored_batches[len(buffers) :]])
                buffers += more
                pages += their_pages or [None] * len(more)
            yield Cells.of(self._index, name, rows, buffers[:count], pages[:count] if any(pages) else None)


def is_intact(index: Index, block: int, data: Any) -> bool:
    return checksum(data[: int(index.length[block])]) == int(index.checksum[block])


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
