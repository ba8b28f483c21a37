"""Pooled HTTP connections that another thread can cut. urllib3 makes them, with TLS and through proxies."""

import collections
import contextlib
import functools
import http.client
import io
import os
import select
import socket
import ssl
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

import requests.certs
import requests.utils
import urllib3.connection
import urllib3.exceptions
import urllib3.util

from prebatch.storage.failures import StoreError, TransientError, network_error
from prebatch.storage.replies import BUFFER_BYTES, Incoming, Reply

_MAX_IDLE = 256
_MAX_REDIRECTS = 30
_REDIRECTS = (301, 302, 303, 307, 308)
_SEND_BYTES = 256 << 10  # Under TLS the timeout bounds a whole `sendall`.


class _Route(NamedTuple):
    server: urllib3.util.Url
    proxy: urllib3.util.Url | None
    ca_bundle: str
    prefix: str  # Of each request's target.
    fields: str  # The header lines that each request has.
    idle: collections.deque["_Connection"]


class _Connection:
    def __init__(self, connected: Any) -> None:
        self.socket = connected
        self.incoming = Incoming(connected)
        self.stream = io.BufferedReader(self.incoming, BUFFER_BYTES)
        self.events = select.poll()
        self.events.register(connected, select.POLLIN)
        self.close = weakref.finalize(self, connected.close)

    def send(self, head: bytes, body: Iterable[bytes], timeout: float) -> None:
        self.incoming.set_timeout(timeout)
        # A server that refuses an upload may hang up first, and its reply then tells why.
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            self.socket.sendall(head)
            for part in body:
                for start in range(0, len(part), _SEND_BYTES):
                    self.socket.sendall(memoryview(part)[start : start + _SEND_BYTES])
        self.incoming.begin()

    def cut(self) -> None:
        """Closing a socket does not wake a thread that waits on it; shutting it down does."""
        beneath = getattr(self.socket, "socket", self.socket)  # They differ inside a TLS proxy's tunnel.
        with contextlib.suppress(OSError):
            socket.socket.shutdown(beneath, socket.SHUT_RDWR)  # Below TLS, whose state is the reader's.


class Connections:
    """Those of one process."""

    def __init__(self) -> None:
        self._routes: dict[tuple[str, str, str | None], _Route] = {}
        self._open: weakref.WeakSet[_Connection] = weakref.WeakSet()
        self._lock = threading.RLock()  # The garbage collector may close a loop from a thread that holds it.
        self._is_cut = False

    def get(self, address: str, headers: Mapping[str, str], timeout: float, ca_bundle: str | None) -> Reply:
        """Follows redirects."""
        for _ in range(_MAX_REDIRECTS):
            reply = self.send("GET", address, headers, (), timeout, ca_bundle)
            if reply.status not in _REDIRECTS or "location" not in reply.headers:
                return reply
            with reply:
                reply.skip(_SEND_BYTES)
            before, address = address, quoted(urljoin(address, reply.headers["location"]))
            if address.split("/")[:3] != before.split("/")[:3]:
                headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        raise StoreError(f"{address.partition('?')[0]} redirects in a loop. Check the address.")

    def send(
        self,
        method: str,
        address: str,
        headers: Mapping[str, str],
        body: Iterable[bytes],
        timeout: float,
        ca_bundle: str | None,
    ) -> Reply:
        """Returns when the reply's headers have come. The address is quoted, and `headers` has any body's length."""
        scheme, _, host, target = address.split("/", 3)
        if not (route := self._routes.get((scheme, host, ca_bundle))):
            route = self._routes.setdefault((scheme, host, ca_bundle), _route(f"{scheme}//{host}", ca_bundle))
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if fields.count("\n") != len(headers):
            raise StoreError(f"A key, token or project for {route.server.host} holds a line break. Remove it.")
        head = f"{method} {route.prefix}/{target} HTTP/1.1\r\n{route.fields}{fields}\r\n".encode()
        connection = None
        try:
            connection = self._take(route, timeout)
            connection.send(head, body, timeout)
            return Reply(connection.stream, method != "HEAD", functools.partial(self._release, route, connection))
        except BaseException as error:
            if connection:
                self._release(route, connection, False)
            is_network = isinstance(error, OSError | urllib3.exceptions.HTTPError | http.client.HTTPException)
            if is_network and not isinstance(error, StoreError):
                raise network_error(f"{scheme}//{route.server.netloc}", error) from None
            raise

    def close(self) -> None:
        with self._lock:
            self._is_cut = True
            for connection in self._open:
                connection.cut()
            self._routes = {}

    def _take(self, route: _Route, timeout: float) -> _Connection:
        with contextlib.suppress(IndexError):
            while (connection := route.idle.pop()).events.poll(0):  # Its server has hung up.
                self._release(route, connection, False)
            return connection
        connection = _Connection(_connect(route, timeout))
        with self._lock:
            if self._is_cut:
                raise TransientError("reading was stopped")
            self._open.add(connection)
        return connection

    def _release(self, route: _Route, connection: _Connection, is_reusable: bool) -> None:
        if is_reusable:
            route.idle.append(connection)
        else:
            with self._lock:
                connection.close()


@functools.lru_cache(16384)
def quoted(url: str) -> str:
    """A URL as typed, in the form in which it is sent."""
    try:
        parts = urllib3.util.parse_url(url)
        if parts.scheme in ("http", "https") and parts.host:
            return parts._replace(path=parts.path or "/", fragment=None).url
    except urllib3.exceptions.LocationParseError:
        pass
    raise StoreError(f"{url.partition('?')[0]} is not an HTTP address. Check its scheme, host and port.")


def _route(origin: str, ca_bundle: str | None) -> _Route:
    """Proxies and certificates are those of the environment, as `requests` understands it."""
    server = urllib3.util.parse_url(quoted(origin))
    named = requests.utils.select_proxy(origin, requests.utils.get_environ_proxies(origin))
    proxy = urllib3.util.parse_url(quoted(named if "://" in named else f"http://{named}")) if named else None
    fields = {"Host": server.netloc, **_password(server, "basic_auth")}
    is_forwarded = proxy and server.scheme == "http"
    if proxy and is_forwarded:
        fields |= _password(proxy, "proxy_basic_auth")
    return _Route(
        server,
        proxy,
        ca_bundle or os.getenv("REQUESTS_CA_BUNDLE") or os.getenv("CURL_CA_BUNDLE") or requests.certs.where(),
        f"http://{server.netloc}" if is_forwarded else "",
        "".join(f"{name}: {value}\r\n" for name, value in fields.items()),
        collections.deque(maxlen=_MAX_IDLE),
    )


def _password(url: urllib3.util.Url, kind: str) -> dict[str, str]:
    options: dict[str, Any] = {kind: url.auth and unquote(url.auth)}
    return urllib3.util.make_headers(**options)


def _connect(route: _Route, timeout: float) -> Any:
    server, proxy = route.server, route.proxy
    nearest = proxy or server
    host, port = str(nearest.host).strip("[]"), nearest.port or (443 if nearest.scheme == "https" else 80)
    connection: Any
    if "https" in (server.scheme, nearest.scheme):
        context = _trusting(route.ca_bundle)
        connection = urllib3.connection.HTTPSConnection(host, port, timeout=timeout, ssl_context=context)
        if proxy and server.scheme == "https":
            connection.proxy_config = urllib3.connection.ProxyConfig(context, False, None, None)
            connection.set_tunnel(server.host, server.port or 443, _password(proxy, "proxy_basic_auth"), proxy.scheme)
    else:
        connection = urllib3.connection.HTTPConnection(host, port, timeout=timeout)
    connection.connect()
    return connection.sock


@functools.cache
def _trusting(ca_bundle: str) -> ssl.SSLContext:
    """Shared, since loading the authorities costs more than a handshake."""
    context = urllib3.util.create_urllib3_context()
    try:
        context.load_verify_locations(*((None, ca_bundle) if os.path.isdir(ca_bundle) else (ca_bundle,)))
    except OSError as error:
        raise StoreError(
            f"Cannot load certificates from {ca_bundle}: {error}. Check REQUESTS_CA_BUNDLE and AWS_CA_BUNDLE."
        ) from None
    return context
