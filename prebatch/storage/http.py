"""Files behind HTTP. Buckets are read the same way, at addresses that their libraries sign."""

import email.utils
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO

import requests
import urllib3
import xxhash

from prebatch.errors import UsageError
from prebatch.storage import session
from prebatch.storage.base import FileInfo
from prebatch.storage.ranges import Piece, RangeReader
from prebatch.storage.session import TransientError

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(-?\d+)/(\d+)")
_READ_BYTES = 64 << 20  # At a time, since `read` allocates whatever a reply claims to hold.
_NETWORK_ERRORS = (requests.ConnectionError, requests.Timeout, urllib3.exceptions.HTTPError)


class HttpFiles:
    access_advice = "Check that the file is public."
    ca_bundle: str | None = None

    def locate(self, url: str) -> tuple[str, dict[str, str]]:
        """The address and headers with which to GET a file."""
        return url, {}

    def read(self, url: str, offset: int, length: int | None) -> bytes:
        data = self._piece(url, offset, length).data
        return data[:0] if length == 0 else data

    def read_into(self, url: str, offset: int, buffer: memoryview) -> int:
        data = self.read(url, offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def open_read(self, url: str) -> BinaryIO:
        return io.BufferedReader(RangeReader(url, lambda offset, length: self._piece(url, offset, length)))

    def stat(self, url: str) -> FileInfo | None:
        try:
            piece = self._piece(url, 0, 1)  # Signed addresses and some servers allow no HEAD.
        except FileNotFoundError:
            return None
        return FileInfo(url, piece.file_size, piece.version)

    def walk(self, url: str, depth: int | None) -> Iterator[FileInfo]:
        raise UsageError(f"Cannot list {url}: HTTP has no folders. Give one file's URL, or a gs:// or s3:// folder.")

    def writing(self, url: str, durable: bool) -> AbstractContextManager[BinaryIO]:
        raise _read_only(url)

    def remove(self, url: str) -> None:
        raise _read_only(url)

    def create(self, url: str, data: bytes) -> bool:
        raise _read_only(url)

    def remove_all(self, urls: Iterable[str]) -> None:
        for url in urls:
            self.remove(url)

    def remove_empty_folders(self, url: str) -> None:
        """There are no folders apart from the files in them."""

    def _piece(self, url: str, offset: int, length: int | None) -> Piece:
        current = session.current()
        return current.retry(url, lambda: self._get(current, url, offset, length))

    def _get(self, current: session.Session, url: str, offset: int, length: int | None) -> Piece:
        address, headers = self.locate(url)
        last = "" if length is None else offset + max(length, 1) - 1
        headers = {"Accept-Encoding": "identity", "Range": f"bytes={offset}-{last}", **headers}
        try:
            with current.connections().get(address, headers, current.policy.timeout, self.ca_bundle) as reply:
                try:
                    if reply.status_code not in (200, 206, 416):
                        raise session.error_for(url, reply.status_code, reply.reason, self.access_advice)
                    return _piece_of(url, reply, offset, length)
                finally:
                    current.traffic.add(bytes_fetched=reply.raw.tell())
        except _NETWORK_ERRORS as error:
            raise session.network_error(url, error) from None
        except requests.RequestException as error:
            raise session.StoreError(f"Cannot read {url}: {session.network_error(url, error)}.") from None


def version_time(seconds: float, tag: object) -> int:
    """Stores tell the time in seconds, so the nanoseconds carry a hash of what else changes with a file."""
    return int(seconds) * 10**9 + xxhash.xxh3_64_intdigest(str(tag).encode()) % 10**9


def _piece_of(url: str, reply: requests.Response, offset: int, length: int | None) -> Piece:
    modified = email.utils.parsedate_tz(reply.headers.get("Last-Modified", ""))
    version = version_time(email.utils.mktime_tz(modified) if modified else 0, reply.headers.get("ETag"))
    if reply.status_code == 416:  # The file ends at or before `offset`.
        return Piece(b"", offset, version)
    if reply.status_code == 200:
        return Piece(*_from_whole_file(url, reply, offset, length), version)
    span = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
    if not span or int(span[1]) != offset:
        raise TransientError(f"asked for the bytes from {offset:,}, but got {reply.headers.get('Content-Range')!r}")
    file_size = int(span[3])
    wanted = max(min(file_size - offset, file_size if length is None else length), 0)
    data = b"".join(_body(reply, wanted))
    if len(data) < wanted:
        raise TransientError(f"the reply was cut after {len(data):,} of {wanted:,} bytes")
    return Piece(data, file_size, version)


def _from_whole_file(url: str, reply: requests.Response, offset: int, length: int | None) -> tuple[bytes, int]:
    if offset:
        warnings.warn(
            f"{url.split('/')[2]} ignores range requests, so each read fetches its file from the start. "
            "Use a server that supports them.",
            stacklevel=1,
        )
    stated_size = reply.raw.length_remaining
    skipped = sum(map(len, _body(reply, offset)))
    data = b"".join(_body(reply, length))
    if stated_size is None:
        return data, skipped + len(data) + sum(map(len, _body(reply, None)))
    return data, stated_size


def _body(reply: requests.Response, limit: int | None) -> Iterator[bytes]:
    while limit != 0 and (data := reply.raw.read(min(limit or _READ_BYTES, _READ_BYTES))):
        limit = limit and limit - len(data)
        yield data


def _read_only(url: str) -> UsageError:
    return UsageError(f"Cannot change {url}: HTTP is read-only. Use a local path, gs:// or s3://.")
