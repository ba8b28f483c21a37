"""Files on this machine."""

import contextlib
import errno
import fnmatch
import glob
import hashlib
import io
import os
import random
import stat
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

from prebatch.storage import patterns
from prebatch.storage.base import FileInfo
from prebatch.storage.failures import Conflict

PARTIAL_SUFFIX = ".partial"

_OFFER_SUFFIX = f".offer{PARTIAL_SUFFIX}"
_LONGEST_PAUSE = 0.05
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)  # A folder on CIFS or FUSE.


class _EagerFile(io.FileIO):
    """Starts each write on its way to the disk at once, so that the disk works while the next is being made.

    What has reached the disk leaves the page cache. Its pages then serve the next write, and do not push out the
    staged rows that are still to be read.
    """

    def write(self, data: Any) -> int:
        size = super().write(data)
        if hasattr(os, "posix_fadvise") and size:  # On pages that are still dirty, this advice only starts writing.
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return size


class LocalFiles:
    def stat(self, url: str) -> FileInfo | None:
        try:
            return _info(url)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def walk(self, url: str, depth: int | None) -> Iterator[FileInfo]:
        return self._below(url, depth, [], frozenset())

    def candidates(self, folder: str, pattern: list[str]) -> Iterator[FileInfo]:
        return self._below(folder, None, patterns.single_levels(pattern), frozenset())

    def _below(self, url: str, depth: int | None, levels: list[str], parents: frozenset[str]) -> Iterator[FileInfo]:
        """`levels` has a pattern for the names at each of the first depths."""
        real = os.path.realpath(url)
        if depth == 0 or real in parents or not os.path.isdir(url):  # In `parents`: a loop of links.
            return
        with os.scandir(url) as entries:
            for entry in entries:
                if levels and not fnmatch.fnmatchcase(entry.name, levels[0]):
                    continue
                if entry.is_dir():
                    if not entry.name.startswith("."):
                        yield from self._below(entry.path, depth and depth - 1, levels[1:], parents | {real})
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
        return _placing(url, durable)

    def read_tagged(self, url: str) -> tuple[bytes, str] | None:
        try:
            data = self.read(url, 0, None)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return data, hashlib.sha256(data).hexdigest()

    def replace_if(self, url: str, data: bytes, tag: str | None) -> None:
        """Needs no lock, which NFS may lack and a stalled writer would keep, but only that a rename is atomic.

        Each writer puts its offer beside the file, deletes all other offers, checks the tag, and renames its own. Of
        two writers one sees the other's offer, so either that can no longer be renamed or the tag has changed.
        """
        folder = os.path.dirname(url)
        os.makedirs(folder, exist_ok=True)
        while not self._offer(url, data, tag):
            time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE))  # Each may have deleted the other's offer.
        _sync_folder(folder)

    def _offer(self, url: str, data: bytes, tag: str | None) -> bool:
        """False if another writer deleted the offer."""
        offer = f"{url}.{uuid.uuid4().hex}{_OFFER_SUFFIX}"
        try:
            with open(offer, "xb") as file:  # While it is open, no other file gets its inode.
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                offered = os.fstat(file.fileno())
                self.remove_all(set(glob.glob(f"{glob.escape(url)}.{'?' * 32}{_OFFER_SUFFIX}")) - {offer})
                current = self.read_tagged(url)
                if (current[1] if current else None) != tag:
                    raise Conflict(url)
                try:
                    os.replace(offer, url)
                except FileNotFoundError:  # NFS sends a call again when its reply is lost, and it then meets itself.
                    is_ours = os.path.exists(url) and os.path.samestat(offered, os.stat(url))
                    return is_ours and self.read(url, 0, None) == data
                return True
        except OSError as error:
            if error.errno == errno.ESTALE:  # How NFS says that another machine deleted an open file.
                return False
            error.filename = url
            raise
        finally:
            self.remove(offer)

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
def _placing(path: str, durable: bool) -> Iterator[BinaryIO]:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    partial = f"{path}.{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}"
    try:
        with io.BufferedWriter((_EagerFile if durable else io.FileIO)(partial, "w")) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = path
        raise
    if durable:
        _sync_folder(folder)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)


def _info(path: str) -> FileInfo:
    status = os.stat(path)
    return FileInfo(path, status.st_size, status.st_mtime_ns, stat.S_ISDIR(status.st_mode))
