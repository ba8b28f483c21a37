"""The one layer through which all files are reached. A URL is a local path or `scheme://...`."""

import functools
import itertools
import os
import posixpath
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, TypeVar

from prebatch.errors import UsageError
from prebatch.storage import mounts, patterns, session
from prebatch.storage.base import Backend, FileInfo
from prebatch.storage.failures import Conflict as Conflict
from prebatch.storage.local import LocalFiles

T = TypeVar("T")

_CHUNK_BYTES = 8 << 20


def _backend(url: str) -> Backend:
    backend = LocalFiles() if is_local(url) else _store(url.partition("://")[0])
    if backend is None:
        raise UsageError(f"Cannot open {url}: a URL must start with gs://, s3://, http:// or https://.")
    return backend


@functools.cache
def _store(scheme: str) -> Backend | None:
    """Each store's library is imported only when it is used."""
    if scheme == "gs":
        from prebatch.storage.gcs import GcsFiles

        return GcsFiles()
    if scheme == "s3":
        try:
            from prebatch.storage.s3 import S3Files
        except ModuleNotFoundError:
            raise UsageError("Reading s3:// needs the reader's `s3` extra. Run: pip install botocore") from None
        return S3Files()
    if scheme in ("http", "https"):
        from prebatch.storage.http import HttpFiles

        return HttpFiles()
    return None


def is_local(url: str) -> bool:
    return "://" not in url


def absolute(url: str | os.PathLike[str]) -> str:
    """The form that every other function here expects: no `~`, `file://`, relative path or last slash."""
    text = os.fspath(url).removeprefix("file://")
    return os.path.abspath(os.path.expanduser(text)) if is_local(text) else text.rstrip("/")


def join(url: str, *names: str) -> str:
    return posixpath.join(url, *names)


def name(url: str) -> str:
    return posixpath.basename(url)


def parent(url: str) -> str:
    return posixpath.dirname(url)


def stat(url: str) -> FileInfo | None:
    """Describes a file or folder; None if there is none."""
    return _backend(url).stat(url)


def was_rewritten(then: FileInfo, now: FileInfo) -> bool:
    """Whether a file was written between two descriptions of it, from `stat` or from a listing.

    Args:
        then: The earlier description.
        now: The later one.

    Example:
        storage.was_rewritten(listed, storage.stat(listed.url))
    """
    apart = abs(now.mtime_ns - then.mtime_ns)
    if then.url.startswith("gs://"):
        return apart % 10**9 != 0  # The nanoseconds stand for the generation.
    return apart >= (
        1 if is_local(then.url) else 10**9
    )  # A store's listing is more exact than its answer for one file.


def walk(url: str, depth: int | None = None) -> list[FileInfo]:
    """The files at most `depth` levels below a folder, sorted. Links are followed; hidden folders are not."""
    return sorted(_backend(url).walk(url, depth))


def glob(pattern: str) -> list[FileInfo]:
    """The files that match a pattern, or lie below a folder that does. `**` spans any number of folders."""
    start = patterns.literal_start(pattern)
    if start == pattern:
        return []
    root = parent(pattern[: len(start) + 1])
    wanted = pattern[len(root) :].strip("/").split("/")
    files = _backend(root).candidates(root, wanted)
    return sorted(file for file in files if patterns.matches(file.url[len(root) :].strip("/").split("/"), wanted))


def read(url: str, offset: int = 0, length: int | None = None) -> bytes:
    """Reads one byte range in one request. The result is short where the file ends first."""
    return _backend(url).read(url, offset, length)


def read_into(url: str, offset: int, buffer: Any) -> int:
    """Fills a contiguous, writable buffer in one request. Gives the bytes read: fewer where the file ends first."""
    return _backend(url).read_into(url, offset, memoryview(buffer).cast("B"))


def patient(seconds: float = 600) -> AbstractContextManager[None]:
    """In this block each request rides out an outage of that long, unless a number of retries was chosen."""
    return session.patient(seconds)


def checked(url: str, read_and_check: Callable[[], T]) -> T:
    """Repeats a read from a store that raises `CorruptDataError`, since the damage may be the network's."""
    return read_and_check() if is_local(url) else session.current().reread(read_and_check)


def open_read(url: str) -> BinaryIO:
    """A seekable, buffered stream."""
    return _backend(url).open_read(url)


def read_chunks(url: str) -> Generator[bytes]:
    """A whole file, a few megabytes at a time."""
    with open_read(url) as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def writing(url: str, *, durable: bool = False) -> AbstractContextManager[BinaryIO]:
    """A stream whose file appears whole when the block ends, or not at all. `durable` survives a power cut."""
    return _backend(url).writing(url, durable)


def write(url: str, data: bytes, *, durable: bool = False) -> None:
    with writing(url, durable=durable) as file:
        file.write(data)


def read_tagged(url: str) -> tuple[bytes, str] | None:
    """Reads a small file, with the tag of that version of it. Gives None if there is no such file.

    Args:
        url: A file on a disk or in a bucket.

    Example:
        data, tag = storage.read_tagged(url) or (b"", None)
    """
    return _backend(url).read_tagged(url)


def replace_if(url: str, data: bytes, tag: str | None) -> None:
    """Writes a small file, whole and durably, only if nobody has changed it since it was read.

    On a disk and on S3 a tag stands for the content, so writing the same bytes again leaves it as it was.

    Args:
        url: A file on a disk or in a bucket.
        data: Its new content.
        tag: What `read_tagged` gave, or None to write only if there is no such file.

    Raises:
        Conflict: Another writer came first, and nothing was written. After any other error the file may be either.

    Example:
        storage.replace_if(url, data + b"one more line", tag)
    """
    _backend(url).replace_if(url, data, tag)


def remove(url: str) -> None:
    """Deletes a file if it is there."""
    _backend(url).remove(url)


def remove_all(urls: Iterable[str]) -> None:
    """Deletes the files that are there, in no set order, with the store's bulk call."""
    for _, together in itertools.groupby(urls, lambda url: is_local(url) or url.split("/")[:3]):
        first = next(together)
        _backend(first).remove_all(itertools.chain([first], together))  # noqa: B031


def local_only_lock(folder: str) -> bool:
    """Whether a folder, which need not exist yet, is on a network file system, where `flock` binds one machine."""
    return is_local(folder) and mounts.is_shared(folder)


def remove_empty_folders(url: str) -> None:
    _backend(url).remove_empty_folders(url)
