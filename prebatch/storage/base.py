"""What a kind of store must do."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, Protocol


class FileInfo(NamedTuple):
    url: str
    size: int
    mtime_ns: int
    is_folder: bool = False


class Backend(Protocol):
    """See the functions of the same names in `prebatch.storage`."""

    def stat(self, url: str) -> FileInfo | None: ...

    def walk(self, url: str, depth: int | None) -> Iterator[FileInfo]: ...

    def candidates(self, folder: str, pattern: list[str]) -> Iterator[FileInfo]:
        """What `walk` gives, less as much as is cheap to leave out of what the pattern's parts cannot match."""

    def read(self, url: str, offset: int, length: int | None) -> bytes: ...

    def read_into(self, url: str, offset: int, buffer: memoryview) -> int: ...

    def open_read(self, url: str) -> BinaryIO: ...

    def writing(self, url: str, durable: bool) -> AbstractContextManager[BinaryIO]: ...

    def read_tagged(self, url: str) -> tuple[bytes, str] | None: ...

    def replace_if(self, url: str, data: bytes, tag: str | None) -> None: ...

    def remove(self, url: str) -> None: ...

    def remove_all(self, urls: Iterable[str]) -> None: ...

    def remove_empty_folders(self, url: str) -> None: ...
