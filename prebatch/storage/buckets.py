"""What object stores have in common: flat keys that pass for folders, and uploads that appear whole."""

import abc
import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, TypeVar

from prebatch.storage import session
from prebatch.storage.base import FileInfo
from prebatch.storage.http import HttpFiles

T = TypeVar("T")

UPLOAD_TIMEOUTS = 12  # An upload's reply comes only once the store has put it all together.


class Page(NamedTuple):
    files: list[FileInfo]
    next_token: str | None


def bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


class BucketFiles(HttpFiles, abc.ABC):
    """Each abstract method makes one try."""

    @abc.abstractmethod
    def describe(self, url: str) -> FileInfo: ...

    @abc.abstractmethod
    def list_page(self, prefix: str, recursive: bool, token: str | None, limit: int) -> Page: ...

    @abc.abstractmethod
    def upload(self, url: str, file: BinaryIO, size: int) -> None: ...

    @abc.abstractmethod
    def upload_new(self, url: str, data: bytes, mark: str) -> None: ...

    @abc.abstractmethod
    def mark_of(self, url: str) -> str | None: ...

    @abc.abstractmethod
    def delete(self, url: str) -> None: ...

    @abc.abstractmethod
    def translating(self, url: str) -> AbstractContextManager[None]:
        """Turns the library's errors into ours."""

    def stat(self, url: str) -> FileInfo | None:
        with contextlib.suppress(FileNotFoundError):
            if bucket_and_key(url)[1]:
                return self._call(url, lambda: self.describe(url))
        with contextlib.suppress(FileNotFoundError):
            if any(self._call(url, lambda: self.list_page(url.rstrip("/") + "/", True, None, 1))):
                return FileInfo(url, 0, 0, is_folder=True)
        return None

    def walk(self, url: str, depth: int | None) -> Iterator[FileInfo]:
        if depth == 0:
            return
        prefix = url.rstrip("/") + "/"
        # Only one level is listed by itself: a request for each of a thousand class folders would be slower.
        for page in self._pages(prefix, recursive=depth != 1):
            for file in page.files:
                *folders, name = file.url[len(prefix) :].split("/")
                is_hidden = any(folder.startswith(".") for folder in folders)
                if name and not is_hidden and (depth is None or len(folders) < depth):  # No name: a folder marker.
                    yield file

    @contextlib.contextmanager
    def writing(self, url: str, durable: bool) -> Iterator[BinaryIO]:
        """Goes through a nameless local file, so that a failed upload can start again and a crash leaves nothing."""
        with tempfile.TemporaryFile() as spool:
            with open(spool.fileno(), "wb", closefd=False) as file:
                yield file
            size = spool.seek(0, 2)

            def upload() -> None:
                os.lseek(spool.fileno(), 0, os.SEEK_SET)
                with open(spool.fileno(), "rb", closefd=False) as file:  # The libraries close what they are given.
                    self.upload(url, file, size)

            self._call(url, upload)

    def create(self, url: str, data: bytes) -> bool:
        mark = os.urandom(16).hex()
        try:
            self._call(url, lambda: self.upload_new(url, data, mark))
        except FileExistsError:
            with contextlib.suppress(FileNotFoundError):
                return self._call(url, lambda: self.mark_of(url)) == mark
            return False
        return True

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(url, lambda: self.delete(url))

    def _pages(self, prefix: str, recursive: bool) -> Iterator[Page]:
        token = None
        while True:
            try:
                page = self._call(prefix, functools.partial(self.list_page, prefix, recursive, token, 1000))
            except FileNotFoundError:
                if token is None:
                    return
                raise
            yield page
            if not (token := page.next_token):
                return

    def _call(self, url: str, request: Callable[[], T]) -> T:
        def attempt() -> T:
            with self.translating(url):
                return request()

        return session.current().retry(url, attempt)
