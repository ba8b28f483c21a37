"""Servers on loopback: one for a folder, and a proxy that counts requests and injects faults."""

import collections
import contextlib
import http.client
import http.server
import itertools
import os
import pathlib
import re
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

FAULTS = ("503", "reset", "stall", "stall_in_body", "cut", "corrupt")
BUCKET = "bucket"

_BEFORE_NAME = re.compile(rf"(/\w+)?/storage/v1(/b/{BUCKET}/o/?)?|/{BUCKET}(/|$)|/")


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    reply_bytes: int
    body_bytes: int
    name: str  # The object's, inside its bucket; empty for a listing or a bulk call.


class Cut:
    """Drops the connection of one request. Set it as a proxy's `cut`.

    Args:
        number: Which request from now on, counted from 0.
        is_applied: Whether the store acts on it first.
        action: Runs while the client still waits for the reply: kill it, say, or let another writer in.

    Example:
        store.proxy.cut = Cut(3, is_applied=True, action=process.kill)
    """

    def __init__(self, number: int, is_applied: bool, action: Callable[[], object] = lambda: None) -> None:
        self.is_applied = is_applied
        self.action = action
        self.request: Request | None = None  # The one that was cut.
        self._countdown = itertools.count(number, -1)

    def takes(self, request: Request) -> bool:
        is_due = next(self._countdown) == 0
        if is_due:
            self.request = request
        return is_due


def object_name(target: str) -> str:
    parts = urllib.parse.urlsplit(target)
    named = urllib.parse.parse_qs(parts.query).get("name")
    return named[0] if named else urllib.parse.unquote(_BEFORE_NAME.sub("", parts.path, count=1))


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler: Any) -> None:
        super().__init__(("127.0.0.1", 0), handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients hang up on purpose."""


@contextlib.contextmanager
def running(server: Any) -> Iterator[str]:
    """Gives the server's address."""
    thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: Any) -> None:
        pass

    def start(self, status: int, length: Any, headers: Iterable[tuple[str, str]] = ()) -> None:
        self.send_response_only(status)
        for name, value in [*headers, ("Content-Length", length)]:
            self.send_header(name, value)
        self.end_headers()


def file_server(folder: str | os.PathLike[str], delay: float = 0.0) -> Server:
    """Serves a folder with range requests, each after `delay` seconds."""

    class Files(Handler):
        def do_GET(self) -> Any:
            if delay:
                time.sleep(delay)
            path = pathlib.Path(folder, urllib.parse.unquote(self.path).lstrip("/"))
            if not path.is_file():
                return self.start(404, 0)
            found = path.stat()
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            start = int(first)
            stop = min(int(last) + 1 if last else found.st_size, found.st_size)
            if start >= found.st_size:
                return self.start(416, 0)
            span = f"bytes {start}-{stop - 1}/{found.st_size}"
            self.start(206, stop - start, [("Content-Range", span), ("ETag", f'"{found.st_mtime_ns}"')])
            with path.open("rb") as file:
                return self.connection.sendfile(file, start, stop - start)

    return Server(Files)


class Proxy(Server):
    """`fault` is asked about each request, with its method and path; it answers one of FAULTS, a status, or None.

    Two more faults: "drip" sends the reply a byte at a time, and "lost" lets the store act but drops its reply.
    While `outage` is set to a fault, every request meets that.
    """

    def __init__(self, upstream: str) -> None:
        super().__init__(Forward)
        self.upstream = upstream.removeprefix("http://")
        self.stalls_end = threading.Event()
        self.reset()

    def reset(self) -> None:
        self.stalls_end.set()
        self.stalls_end = threading.Event()
        self.fault: Callable[[str, str], str | None] = lambda method, path: None
        self.outage: str | None = None
        self.cut: Cut | None = None
        self.requests: list[Request] = []

    def inject(self, *faults: str, where: str = "") -> collections.deque[str]:
        """Spoils the next requests whose path holds `where`, one fault each. Returns those still to come."""
        left = collections.deque(faults)

        def fault(method: str, path: str) -> str | None:
            with contextlib.suppress(IndexError):
                return left.popleft() if where in path else None
            return None

        self.fault = fault
        return left

    def bytes_sent(self, where: str = "") -> int:
        return sum(request.reply_bytes for request in self.requests if where in request.path)

    def bytes_received(self, where: str = "") -> int:
        return sum(request.body_bytes for request in self.requests if where in request.path)

    def by_name(self, counted: str | None = None) -> collections.Counter[str]:
        """For each object, its requests, or the sum of their "reply_bytes" or "body_bytes"."""
        totals: collections.Counter[str] = collections.Counter()
        for request in list(self.requests):
            totals[request.name] += getattr(request, counted) if counted else 1
        return totals

    def server_close(self) -> None:
        self.stalls_end.set()
        super().server_close()


class Forward(Handler):
    server: Proxy

    def forward(self) -> None:
        proxy = self.server
        path = urllib.parse.unquote(self.path)
        stalls_end, requests = proxy.stalls_end, proxy.requests
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if len(body) < int(self.headers.get("Content-Length", 0)):  # The client died while it was sending.
            self.close_connection = True
            return None
        fault = proxy.outage or proxy.fault(self.command, path) or ""
        request = Request(self.command, path, self.headers["Range"], 0, len(body), object_name(self.path))
        if (cut := proxy.cut) and cut.takes(request):
            requests.append(request)
            if cut.is_applied:
                self.ask_upstream(body)
            cut.action()
            self.close_connection = True
            return None
        if fault in ("reset", "stall") or fault.isdigit():
            requests.append(request)
            if fault.isdigit():
                return self.start(int(fault), 0)
        else:
            status, length, headers, data = self.ask_upstream(body)
            requests.append(request._replace(reply_bytes=len(data)))
            if fault == "lost":
                self.close_connection = True
                return None
            self.start(status, length, headers)
            middle = len(data) // 2
            if fault == "corrupt" and data:
                data = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
            while fault == "drip" and data and not stalls_end.wait(0.02):
                self.wfile.write(data[:1])
                data = data[1:]
            self.wfile.write(data[:middle] if fault in ("cut", "stall_in_body") else data)
        if fault in ("stall", "stall_in_body"):
            stalls_end.wait()
        self.close_connection |= fault not in ("", "corrupt")
        return None

    def ask_upstream(self, body: bytes) -> tuple[int, Any, list[tuple[str, str]], bytes]:
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as connection:
            sent = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            connection.request(self.command, self.path, body, sent)
            reply = connection.getresponse()
            data = reply.read()
        dropped = ("connection", "content-length", "transfer-encoding")
        headers = [(name, value) for name, value in reply.getheaders() if name.lower() not in dropped]
        length = reply.getheader("Content-Length", 0) if self.command == "HEAD" else len(data)
        return reply.status, length, headers, data

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
