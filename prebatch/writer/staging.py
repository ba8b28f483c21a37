"""Files that exist only while a dataset is written. They are made of blocks, each after its checksum."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar

import xxhash

from prebatch import storage, threads
from prebatch.errors import CorruptDataError, PrebatchError

T = TypeVar("T")
U = TypeVar("U")

CHECKSUM_BYTES = 8

_REMOTE_REQUESTS = 16


class LostFileError(PrebatchError):
    """A staged file is damaged or gone."""


class BlockWriter:
    def __init__(self, number: int, file: BinaryIO) -> None:
        self.number = number
        self.size = 0
        self._file = file

    def append(self, data: Any) -> tuple[int, int]:
        """Returns the block's offset and length."""
        length = CHECKSUM_BYTES + memoryview(data).nbytes
        self._file.write(xxhash.xxh3_64_digest(data))
        self._file.write(data)
        self.size += length
        return self.size - length, length


@dataclasses.dataclass(frozen=True)
class Staging:
    """A file is named by a random number, so a repeated attempt never replaces what the first one's result names."""

    folder: str

    @property
    def is_local(self) -> bool:
        return storage.is_local(self.folder)

    def url(self, file: int) -> str:
        return storage.join(self.folder, f"{file:016x}.rows")

    @contextlib.contextmanager
    def writing(self, *, durable: bool = False) -> Iterator[BlockWriter]:
        number = secrets.randbits(63)
        with storage.writing(self.url(number), durable=durable) as file:
            yield BlockWriter(number, file)

    def has(self, files: Mapping[int, int]) -> bool:
        """Whether these files are there, each with at least that many bytes."""
        for file, size in files.items():
            there = storage.stat(self.url(file))
            if not there or there.size < size:
                return False
        return True

    def remove(self, files: Iterable[int]) -> None:
        storage.remove_all(map(self.url, files))

    @property
    def released_url(self) -> str:
        return storage.join(self.folder, "released")

    def begin_releasing(self, write_key: str) -> None:
        """Notes that files which are missing from now on have gone into the shards of that write."""
        storage.write(self.released_url, write_key.encode(), durable=True)

    def releaser(self) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return storage.read(self.released_url).decode(errors="replace")
        return None

    def read(self, file: int, blocks: Sequence[tuple[int, int]]) -> list[memoryview]:
        """The checked content of blocks, given by rising offset and length, in one request."""
        url = self.url(file)
        start = blocks[0][0]

        def attempt() -> list[memoryview]:
            data = memoryview(storage.read(url, start, sum(blocks[-1]) - start))
            contents = [data[offset - start : offset - start + length] for offset, length in blocks]
            if any(xxhash.xxh3_64_digest(block[CHECKSUM_BYTES:]) != block[:CHECKSUM_BYTES] for block in contents):
                raise CorruptDataError(f"{url} fails its checksum.")
            return [block[CHECKSUM_BYTES:] for block in contents]

        try:
            return storage.checked(url, attempt)
        except (FileNotFoundError, CorruptDataError):
            storage.remove_all([url, self.released_url])  # So that the next run misses it, and makes it again.
            raise LostFileError(f"The temporary file {url} is damaged or gone. Run the same command again.") from None

    def each(self, read: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """Like `map`; on a store, with several requests at once."""
        return map(read, items) if self.is_local else threads.mapped(read, items, _REMOTE_REQUESTS)
