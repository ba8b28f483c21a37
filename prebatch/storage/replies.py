"""HTTP/1.1 replies, read into the caller's memory, with a deadline and a bound on everything that a server sends.

`http.client` has no deadline for a whole reply, and its header parser costs more than receiving a small stored batch.
"""

import io
import math
import re
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

from prebatch.storage.failures import TransientError, network_error

STRIDE_BYTES = 64 << 10  # A reply must bring this much...
STRIDE_TIMEOUTS = 3  # ...in this many timeouts.

BUFFER_BYTES = 8 << 10  # A stream asks for more than this only when its caller wants it all.

_MAX_HEAD_BYTES = 256 << 10
_READ_BYTES = 64 << 20  # At a time, since `read` allocates whatever a reply claims to hold.
_WAIT_FOR_ALL = int(socket.MSG_WAITALL)
_STATUS = re.compile(r"HTTP/1\.(\d) (\d{3}) ?(.*)")
_CHUNK_SIZE = re.compile(r"[0-9a-fA-F]{1,16}")


class Incoming(io.RawIOBase):
    """What a socket receives. It fails where that stalls or drips."""

    def __init__(self, connected: Any) -> None:
        self._socket = connected
        self._is_plain = type(connected) is socket.socket
        self._timeout = self._allowed = self._deadline = math.inf
        self._owed = 0

    def set_timeout(self, timeout: float) -> None:
        """Without TLS the kernel keeps the time, so that one call can wait for a whole body."""
        if timeout != self._timeout:
            self._timeout, self._allowed = timeout, STRIDE_TIMEOUTS * timeout
            self._socket.settimeout(None if self._is_plain else timeout)
            if self._is_plain:
                span = struct.pack("ll", *divmod(math.ceil(timeout * 1e6), 10**6))
                for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                    self._socket.setsockopt(socket.SOL_SOCKET, option, span)

    def begin(self) -> None:
        self._owed, self._deadline = STRIDE_BYTES, time.monotonic() + self._allowed

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            wants_all = self._is_plain and len(buffer) > BUFFER_BYTES
            count = self._socket.recv_into(buffer, len(buffer), _WAIT_FOR_ALL if wants_all else 0)
        except OSError as error:
            raise network_error("", error) from None
        self._owed -= count
        if self._owed <= 0:
            self._owed, self._deadline = STRIDE_BYTES, time.monotonic() + self._allowed
        elif time.monotonic() > self._deadline:
            raise TransientError(f"the reply brought under {STRIDE_BYTES >> 10} KiB in {self._allowed:g} s")
        return count


class Reply:
    """Its head has been read. `release` is told at the end whether the connection can serve another request."""

    def __init__(self, stream: "io.BufferedReader[Incoming]", has_body: bool, release: Callable[[bool], None]) -> None:
        self._stream, self._release = stream, release
        self._head_left = _MAX_HEAD_BYTES
        self.status = self.received = 0
        while self.status < 200:
            if not (first := _STATUS.fullmatch(self._line())):
                raise TransientError("the reply is not HTTP")
            self.status, self.reason, self.headers = int(first[2]), first[3], self._fields()
        self._keeps_open = first is not None and first[1] == "1" and self.headers.get("connection", "") != "close"
        self.length: int | None = None  # Of the body, if it is stated.
        self._more_chunks = False
        if not has_body or self.status in (204, 304):
            self.length = 0
        elif "chunked" in self.headers.get("transfer-encoding", "").lower():
            self._more_chunks = True
        elif (stated := self.headers.get("content-length", "")).isdecimal() and len(stated) < 20:
            self.length = int(stated)
        # Of the body, or of its current chunk. None: it ends when the server hangs up.
        self._left = 0 if self._more_chunks else self.length

    def __enter__(self) -> "Reply":
        return self

    def __exit__(self, *_: object) -> None:
        self._release(self._keeps_open and self._left == 0 and not self._more_chunks)

    def readinto(self, buffer: memoryview) -> int:
        """Short only where the body ends."""
        filled = 0
        while step := self._step(len(buffer) - filled):
            count = self._stream.readinto(buffer[filled : filled + step])
            filled += count
            self._took(count, step)
        return filled

    def read(self, limit: int) -> bytes:
        """Short only where the body ends."""
        parts = []
        while step := self._step(min(limit, _READ_BYTES)):
            parts.append(self._stream.read(step))
            limit -= len(parts[-1])
            self._took(len(parts[-1]), step)
        return b"".join(parts)

    def skip(self, limit: int) -> int:
        start = self.received
        while self.read(min(start + limit - self.received, 1 << 20)):
            pass
        return self.received - start

    def _step(self, wanted: int) -> int:
        if self._left == 0 and self._more_chunks:
            self._head_left = _MAX_HEAD_BYTES
            if not (size := _CHUNK_SIZE.match(self._line() or self._line())):  # A line break ends the chunk before.
                raise TransientError("the reply is not HTTP")
            self._left = int(size[0], 16)
            if not self._left:
                self._fields()
                self._more_chunks = False
        return wanted if self._left is None else min(wanted, self._left)

    def _took(self, count: int, asked: int) -> None:
        self.received += count
        if self._left is not None:
            self._left -= count
            if count < asked:
                raise TransientError(f"the reply was cut after {self.received:,} bytes")
        elif count < asked:
            self._left, self._keeps_open = 0, False

    def _fields(self) -> dict[str, str]:
        fields = {}
        while line := self._line():
            name, _, value = line.partition(":")
            fields[name.lower()] = value.strip()
        return fields

    def _line(self) -> str:
        line = self._stream.readline(self._head_left)
        self._head_left -= len(line)
        if not line.endswith(b"\n"):
            raise TransientError("the server hung up" if self._head_left else "the reply's headers do not end")
        return line.decode("latin-1").rstrip()
