"""Checksums of a shard's pages, with which a row or a column is checked without the rest of its stored batch."""

from typing import Any

import numpy as np

from prebatch import storage
from prebatch.errors import CorruptDataError
from prebatch.native.gather import PAGE_BYTES, checksum

SUFFIX = ".pages"
LARGE_STORED_BATCH = 512 << 10  # Smaller ones are quick to check whole, and their shards get no such file.


def table_bytes(file_bytes: int) -> int:
    return 8 * -(-file_bytes // PAGE_BYTES)


class PageChecksums:
    """Takes a shard's bytes as they are written."""

    def __init__(self) -> None:
        self._sums: list[int] = []
        self._size = 0
        self._last = b""  # The latest `PAGE_BYTES`.

    def update(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        begun = self._size % PAGE_BYTES
        start = -begun % PAGE_BYTES
        if begun and len(view) >= start:
            self._sums.append(checksum(self._last[-begun:] + view[:start]))
        self._sums += [
            checksum(view[at : at + PAGE_BYTES]) for at in range(start, len(view) - PAGE_BYTES + 1, PAGE_BYTES)
        ]
        self._size += len(view)
        self._last = (self._last + view[-PAGE_BYTES:])[-PAGE_BYTES:]

    def write(self, shard_url: str, stored_batches: int) -> str | None:
        """Writes the table beside a shard of large stored batches, and returns its checksum for `StoredFile.pages`."""
        if self._size < LARGE_STORED_BATCH * max(stored_batches, 1):
            return None
        sums = list(self._sums)
        if self._size % PAGE_BYTES:
            sums.append(checksum(self._last))
        data = np.array(sums, "<u8").tobytes()
        storage.write(shard_url + SUFFIX, data, durable=True)
        return f"{checksum(data):016x}"


def check_table(url: str, file_bytes: int, table: Any, expected: str) -> None:
    if file_bytes < PAGE_BYTES or len(table) != table_bytes(file_bytes) or f"{checksum(table):016x}" != expected:
        raise CorruptDataError(f"{url}{SUFFIX} is damaged: its checksum differs from the manifest's.")


def read_table(url: str, file_bytes: int, expected: str) -> np.ndarray:
    def read() -> np.ndarray:
        table = storage.read(url + SUFFIX, 0, table_bytes(file_bytes) + 1)
        check_table(url, file_bytes, table, expected)
        return np.frombuffer(table, "<u8")

    return storage.checked(url, read)


def read_range(url: str, file_bytes: int, table: np.ndarray, start: int, stop: int) -> memoryview:
    """Checked bytes of a shard, in one request."""
    pages = range(start // PAGE_BYTES, -(-stop // PAGE_BYTES))
    ends = [min((page + 1) * PAGE_BYTES, file_bytes) for page in pages]
    first = ends[0] - PAGE_BYTES

    def read() -> memoryview:
        data = memoryview(storage.read(url, first, ends[-1] - first))
        for page, end in zip(pages, ends, strict=True):
            if checksum(data[end - PAGE_BYTES - first : end - first]) != int(table[page]):
                raise damaged(url, end - PAGE_BYTES)
        return data[start - first : stop - first]

    return storage.checked(url, read)


def damaged(url: str, byte: int) -> CorruptDataError:
    return CorruptDataError(
        f"{url} is damaged: the data near byte {byte:,} fails its checksum. Copy the file again, or rebuild."
    )
