"""A reply's body, read straight into the caller's memory."""

import http.client
from collections.abc import Callable
from typing import Any, TypeVar

from prebatch.storage.deadlines import Incoming
from prebatch.storage.failures import TransientError, network_error

T = TypeVar("T")

_READ_BYTES = 64 << 20  # At a time, since `read` allocates whatever a reply claims to hold.


class Reply:
    """Its headers have come. `release` is told at the end whether the connection can serve another request."""

    def __init__(self, body: http.client.HTTPResponse, incoming: Incoming, release: Callable[[bool], None]) -> None:
        self._body = body
        self._incoming = incoming
        self._release = release
        self.status = body.status
        self.reason = body.reason
        self.headers = {name.lower(): value for name, value in body.headers.raw_items()}
        self.length: int | None = body.length  # Of the body, if it is stated.
        self.received = 0
        self._has_failed = body.status < 200  # The real reply is still on its way.

    def __enter__(self) -> "Reply":
        return self

    def __exit__(self, *_: object) -> None:
        is_finished = self._body.isclosed() or self._body.length == 0
        self._body.close()
        self._release(is_finished and not self._has_failed)

    def readinto(self, buffer: memoryview) -> int:
        """Short only where the body ends."""
        count = self._receive(self._body.readinto, buffer, len(buffer))
        self._count(count, len(buffer))
        return count

    def read(self, limit: int) -> bytes:
        """Short only where the body ends."""
        parts = []
        while limit and not self._body.isclosed():
            step = min(limit, _READ_BYTES)
            parts.append(self._receive(self._body.read, step, step))
            self._count(len(parts[-1]), step)
            limit -= len(parts[-1])
        return b"".join(parts)

    def skip(self, limit: int) -> int:
        start = self.received
        while self.read(min(start + limit - self.received, 1 << 20)):
            pass
        return self.received - start

    def _receive(self, read: Callable[[Any], T], argument: object, size: int) -> T:
        self._incoming.expect(size)
        had_failed = self._has_failed
        self._has_failed = True
        try:
            result = read(argument)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise network_error("", error) from None
        self._has_failed = had_failed
        return result

    def _count(self, count: int, asked: int) -> None:
        self.received += count
        if count < asked and self._body.length:
            self._has_failed = True
            raise TransientError(f"the reply was cut after {self.received:,} bytes")
