"""Files on this machine."""

import contextlib
import errno
import io
import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

from prebatch.storage.base import FileInfo

PARTIAL_SUFFIX = ".partial"

_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


class _EagerFile(io.FileIO):
    """Starts each write on its way to the disk at once, so that the disk works while the next is being made."""

    def write(self, data: Any) -> int:
        size = super().write(data)
        if hasattr(os, "posix_fadvise") and size:  # On pages that are still dirty, this advice only starts writing.
            os.posix_fadvise(self.fileno(), self.tell() - size, size, os.POSIX_FADV_DONTNEED)
        return size


class LocalFiles:
    def stat(self, url: str) -> FileInfo | None:
        try:
            return _info(url)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def walk(self, url: str, depth: int | None, parents: frozenset[str] = frozenset()) -> Iterator[FileInfo]:
        real = os.path.realpath(url)
        if depth == 0 or real in parents or not os.path.isdir(url):  # In `parents`: a loop of links.
            return
        with os.scandir(url) as entries:
            for entry in entries:
                if entry.is_dir():
                    if not entry.name.startswith("."):
                        yield from self.walk(entry.path, depth and depth - 1, parents | {real})
                elif info := self.stat(entry.path):
                    yield info
                elif entry.is_symlink():  # Listed, so that reading it fails and no example goes missing quietly.
                    yield FileInfo(entry.path, 0, 0)

    def read(self, url: str, offset: int, length: int | None) -> bytes:
        with open(url, "rb") as file:
            # `read` allocates what it is asked for, which a false length field could make enormous.
            left = max(os.fstat(file.fileno()).st_size - offset, 0)
            file.seek(offset)
            return file.read(left if length is None else min(length, left))

    def read_into(self, url: str, offset: int, buffer: memoryview) -> int:
        with open(url, "rb") as file:
            file.seek(offset)
            return file.readinto(buffer)

    def open_read(self, url: str) -> BinaryIO:
        return open(url, "rb")

    def writing(self, url: str, durable: bool) -> AbstractContextManager[BinaryIO]:
        return _placing(url, durable, os.replace)

    def create(self, url: str, data: bytes) -> bool:
        try:
            with _placing(url, True, _move_if_absent) as file:
                file.write(data)
        except FileExistsError:
            if os.path.lexists(url):  # Otherwise a file stands where its folder should.
                return False
            raise
        return True

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(url)

    def remove_all(self, urls: Iterable[str]) -> None:
        for url in urls:
            self.remove(url)

    def remove_empty_folders(self, url: str) -> None:
        for folder, _, _ in os.walk(url, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


@contextlib.contextmanager
def _placing(path: str, durable: bool, move: Callable[[str, str], None]) -> Iterator[BinaryIO]:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    partial = f"{path}.{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}"
    try:
        with io.BufferedWriter((_EagerFile if durable else io.FileIO)(partial, "w")) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        move(partial, path)
    except BaseException as error:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = path
        raise
    if durable:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _move_if_absent(partial: str, path: str) -> None:
    try:
        os.link(partial, path)
    except FileExistsError:
        if os.stat(partial).st_nlink < 2:  # NFS sends a call again when its reply is lost, and it then meets itself.
            raise
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        open(path, "x").close()  # As on exFAT or a mounted bucket. The file is empty for a moment.
        os.replace(partial, path)
        return
    os.remove(partial)


def _info(path: str) -> FileInfo:
    found = os.stat(path)
    return FileInfo(path, found.st_size, found.st_mtime_ns, stat.S_ISDIR(found.st_mode))
