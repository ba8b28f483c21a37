"""Files behind HTTP. Buckets are read the same way, at addresses that their libraries sign."""

import email.utils
import functools
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple, TypeVar

import xxhash

from prebatch.errors import UsageError
from prebatch.storage import gzipped, session
from prebatch.storage.accounts import Location
from prebatch.storage.base import FileInfo
from prebatch.storage.connections import quoted
from prebatch.storage.failures import Refusal, StoreError, TransientError, error_for
from prebatch.storage.ranges import FetchedRange, RangeReader
from prebatch.storage.replies import Reply

T = TypeVar("T")

MAX_WHOLE_BYTES = 4 << 30  # Of a file that is read into memory with no length given.
MAX_UNSTATED_BYTES = 1 << 30  # Of a reply that does not say how long it is.

_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(-?\d+)/(\d{1,19})")
_ERROR_BYTES = 16 << 10


class _Body(NamedTuple):
    """A reply whose next byte is the first that was asked for."""

    reply: Reply
    size: int | None  # From there to the end of the file.
    file_size: int | None

    @property
    def is_gzipped(self) -> bool:
        return "gzip" in self.reply.headers.get("content-encoding", "").lower()


class HttpFiles:
    access_advice = "Check that the file is public."

    def get(self, url: str, headers: Mapping[str, str]) -> Reply:
        """Makes one try. The reply has the file's bytes, or says that the range is past its end."""
        return self.get_from(Location(quoted(url), {}), url, headers)

    def get_from(self, location: Location, url: str, headers: Mapping[str, str]) -> Reply:
        current = session.current()
        headers = {"Accept-Encoding": "identity", **headers, **location.headers}
        reply = current.connections().get(location.address, headers, current.policy.timeout, location.ca_bundle)
        if reply.status < 300 or reply.status == 416:
            return reply
        with reply:
            text = reply.read(_ERROR_BYTES).decode(errors="replace")
        current.traffic.add(bytes_fetched=reply.received)
        raise self.error(url, Refusal(reply.status, reply.reason, reply.headers, text))

    def error(self, url: str, refusal: Refusal) -> Exception:
        return error_for(url, refusal, refusal.reason, self.access_advice)

    def read(self, url: str, offset: int, length: int | None) -> bytes:
        def take(body: _Body) -> bytes:
            data = _bytes_of(url, body, length)
            if not body.is_gzipped:
                return data
            is_whole = offset == 0 and (length is None or len(data) < length)
            if is_whole and gzipped.is_inflated(url, length):
                data = gzipped.inflate(url, data, MAX_UNSTATED_BYTES + 1 if length is None else length)
                _check_bound(url, len(data) if length is None else 0, MAX_UNSTATED_BYTES)
            else:
                gzipped.check_stored_bytes_serve(url)
            return data

        return self._fetch(url, offset, length, take)

    def read_into(self, url: str, offset: int, buffer: memoryview) -> int:
        def take(body: _Body) -> int:
            if body.is_gzipped:
                gzipped.check_stored_bytes_serve(url)
            count = body.reply.readinto(buffer[: body.size])
            _check_count(count, body, len(buffer))
            return count

        return self._fetch(url, offset, len(buffer), take)

    def open_read(self, url: str) -> BinaryIO:
        patience = session.patience()  # A library may read the stream from threads of its own.

        def take(length: int, body: _Body) -> FetchedRange:
            if body.is_gzipped:
                gzipped.check_stored_bytes_serve(url)
            return _piece_of(url, length, body)

        def fetch(offset: int, length: int) -> FetchedRange:
            with session.patient(max(patience, session.patience())):
                return self._fetch(url, offset, length, functools.partial(take, length))

        return io.BufferedReader(RangeReader(url, fetch))

    def stat(self, url: str) -> FileInfo | None:
        try:  # Signed addresses and some servers allow no HEAD.
            piece = self._fetch(url, 0, 1, functools.partial(_piece_of, url, 1))
        except FileNotFoundError:
            return None
        return FileInfo(url, piece.file_size, piece.version)

    def walk(self, url: str, depth: int | None) -> Iterator[FileInfo]:
        raise UsageError(f"Cannot list {url}: HTTP has no folders. Give one file's URL, or a gs:// or s3:// folder.")

    def candidates(self, folder: str, pattern: list[str]) -> Iterator[FileInfo]:
        return self.walk(folder, None)

    def writing(self, url: str, durable: bool) -> AbstractContextManager[BinaryIO]:
        raise _read_only(url)

    def read_tagged(self, url: str) -> tuple[bytes, str] | None:
        raise _read_only(url)

    def replace_if(self, url: str, data: bytes, tag: str | None) -> None:
        raise _read_only(url)

    def remove(self, url: str) -> None:
        raise _read_only(url)

    def remove_all(self, urls: Iterable[str]) -> None:
        raise _read_only(next(iter(urls)))

    def remove_empty_folders(self, url: str) -> None:
        """There are no folders apart from the files in them."""

    def _fetch(self, url: str, offset: int, length: int | None, take: Callable[[_Body], T]) -> T:
        current = session.current()
        span = f"bytes={offset}-{'' if length is None else offset + max(length, 1) - 1}"

        def attempt() -> T:
            with self.get(url, {"Range": span}) as reply:
                try:
                    return take(_body(url, reply, offset))
                finally:
                    current.traffic.add(bytes_fetched=reply.received)

        return current.retry(url, attempt)


def version_time(seconds: float, tag: object) -> int:
    """Stores tell the time in seconds, so the nanoseconds carry a hash of what else changes with a file."""
    return int(seconds) * 10**9 + xxhash.xxh3_64_intdigest(str(tag).encode()) % 10**9


def _body(url: str, reply: Reply, offset: int) -> _Body:
    if reply.status == 416:  # The file ends at or before `offset`.
        return _Body(reply, 0, offset)
    if reply.status == 200:
        if offset:
            warnings.warn(
                f"{url.split('/')[2]} ignores range requests, so each read fetches its file from the start. "
                "Use a server that supports them.",
                stacklevel=1,
            )
        skipped = reply.skip(offset)
        return _Body(reply, None if reply.length is None else reply.length - skipped, reply.length)
    span = _CONTENT_RANGE.fullmatch(reply.headers.get("content-range", ""))
    if not span or int(span[1]) != offset:
        raise TransientError(f"asked for the bytes from {offset:,}, but got {reply.headers.get('content-range')!r}")
    return _Body(reply, max(int(span[3]) - offset, 0), int(span[3]))


def _bytes_of(url: str, body: _Body, length: int | None) -> bytes:
    if body.size is None:
        data = body.reply.read(MAX_UNSTATED_BYTES + 1 if length is None else min(length, MAX_UNSTATED_BYTES + 1))
        _check_bound(url, len(data), MAX_UNSTATED_BYTES)
        return data
    if length is None:
        length = body.size
        _check_bound(url, length, MAX_WHOLE_BYTES)
    data = body.reply.read(min(length, body.size))
    _check_count(len(data), body, length)
    return data


def _piece_of(url: str, length: int, body: _Body) -> FetchedRange:
    data = _bytes_of(url, body, length)
    reply = body.reply
    file_size = body.file_size
    if file_size is None:
        reply.skip(MAX_UNSTATED_BYTES + 1)
        file_size = reply.received
        _check_bound(url, file_size, MAX_UNSTATED_BYTES)
    if generation := reply.headers.get("x-goog-generation"):  # There the ETag changes with an object's metadata too.
        return FetchedRange(data, file_size, version_time(0, generation))
    modified = email.utils.parsedate_tz(reply.headers.get("last-modified", ""))
    seconds = email.utils.mktime_tz(modified) if modified else 0
    return FetchedRange(data, file_size, version_time(seconds, reply.headers.get("etag")))


def _check_count(count: int, body: _Body, length: int) -> None:
    if body.size is not None and count < (wanted := min(body.size, length)):
        raise TransientError(f"the reply was cut after {count:,} of {wanted:,} bytes")


def _check_bound(url: str, size: int, bound: int) -> None:
    if size > bound:
        raise StoreError(
            f"{url} goes on past {bound:,} bytes, the most that is read in one go. Check that it is the right file, "
            "or copy it to a local disk."
        )


def _read_only(url: str) -> UsageError:
    return UsageError(f"Cannot change {url}: HTTP is read-only. Use a local path, gs:// or s3://.")
