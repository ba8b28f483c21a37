"""A seekable stream over ranged requests."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

from prebatch.storage.failures import StoreError

_FIRST_BLOCK = 256 << 10  # Most photos are smaller.
_SMALLEST_BLOCK = 64 << 10
_LARGEST_BLOCK = 16 << 20
_SMALL_FILE = 4 << 20  # Its second request brings all the rest.
_NEAR = 512 << 10  # Reading through a gap this small is quicker than another round trip.


class FetchedRange(NamedTuple):
    data: bytes
    file_size: int
    version: int


class RangeReader(io.RawIOBase):
    """Blocks grow while reading goes forward, as in streaming, and start small again after a far seek."""

    def __init__(self, url: str, fetch: Callable[[int, int], FetchedRange]) -> None:
        self.name = url
        self._fetch = fetch
        self._block, self._size, self._version = fetch(0, _FIRST_BLOCK)
        self._block_start = 0
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(22, "Cannot seek before the start", self.name)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(_LARGEST_BLOCK), b""))

    def close(self) -> None:
        self._block = b""
        super().close()

    def _take(self, count: int) -> memoryview:
        if self._position >= self._size:
            return memoryview(b"")
        if not 0 <= self._position - self._block_start < len(self._block):
            self._load(count)
        start = self._position - self._block_start
        data = memoryview(self._block)[start : start + count]
        self._position += len(data)
        return data

    def _load(self, count: int) -> None:
        kept = b""
        start = self._position
        if self._size <= _SMALL_FILE:
            kept = self._block
            start = 0
            length = self._size - len(self._block)
        else:
            gap = self._position - self._block_start - len(self._block)
            ahead = 4 * len(self._block) if 0 <= gap <= _NEAR else 0
            length = min(max(count, ahead, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        piece = self._fetch(start + len(kept), length)
        if (piece.file_size, piece.version) != (self._size, self._version):
            raise StoreError(f"{self.name} was replaced while it was being read. Run again.")
        self._block = kept + piece.data
        self._block_start = start
