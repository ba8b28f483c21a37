"""Bounds on how slowly, and how much, a server may send. urllib3 notices only a complete stall."""

import http.client
import io
import math
import socket
import struct
import time
from typing import Any

from prebatch.storage.failures import TransientError

_STRIDE_BYTES = 64 << 10  # A reply must bring this much...
_STRIDE_TIMEOUTS = 3  # ...in this many timeouts.
_HEAD_BYTES = 256 << 10  # The most that headers may take, before a body or after it.
_CHUNKED_FACTOR = 8  # A body in chunks of one byte is six times as long as its content.
_BUFFER_BYTES = 8 << 10  # A buffered stream asks for more than this only when its caller wants it all.
_WAIT_FOR_ALL = int(socket.MSG_WAITALL)


class KernelTimedSocket(socket.socket):
    """Without TLS the kernel can keep the time, so that one call waits for a whole body."""

    _seconds: float | None = None

    def settimeout(self, seconds: float | None) -> None:
        if seconds and seconds != self._seconds:
            self._seconds = seconds
            super().settimeout(None)
            span = struct.pack("ll", *divmod(math.ceil(seconds * 1e6), 10**6))
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self.setsockopt(socket.SOL_SOCKET, option, span)


class Incoming(io.RawIOBase):
    """The bytes of one reply, for `http.client` to parse. It fails where they stall, drip or never end."""

    def __init__(self, connected: Any, timeout: float) -> None:
        self._socket = connected
        self._holder = connected.makefile("rb", 0)  # Keeps the socket open after a `Connection: close`.
        self._can_wait_for_all = isinstance(connected, KernelTimedSocket)
        self._seconds = _STRIDE_TIMEOUTS * timeout
        self._owed = _STRIDE_BYTES
        self._deadline = time.monotonic() + self._seconds
        self._allowed_bytes = _HEAD_BYTES
        self._is_in_body = False

    def response(self, _: object, method: str) -> http.client.HTTPResponse:
        """A connection's `response_class`."""
        return http.client.HTTPResponse(self, method=method)  # type: ignore[arg-type]

    def makefile(self, mode: str) -> "io.BufferedReader[Incoming]":
        return io.BufferedReader(self, _BUFFER_BYTES)

    def expect(self, body_bytes: int) -> None:
        """Says that the headers have come, and how much of the body the next read wants."""
        self._is_in_body = True
        self._allowed_bytes = _HEAD_BYTES + _CHUNKED_FACTOR * body_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        wants_all = self._can_wait_for_all and len(buffer) > _BUFFER_BYTES
        count = self._socket.recv_into(buffer, len(buffer), _WAIT_FOR_ALL if wants_all else 0)
        if not count and not self._is_in_body:  # `http.client` would take it for the end of the headers.
            raise TransientError("the server hung up")
        self._allowed_bytes -= count
        if self._allowed_bytes < 0:
            raise TransientError("the reply's headers do not end")
        self._owed -= count
        if self._owed <= 0:
            self._owed, self._deadline = _STRIDE_BYTES, time.monotonic() + self._seconds
        elif time.monotonic() > self._deadline:
            raise TransientError(f"the reply brought under {_STRIDE_BYTES >> 10} KiB in {self._seconds:g} s")
        return count

    def close(self) -> None:
        self._holder.close()
        super().close()
