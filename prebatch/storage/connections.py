"""urllib3's pools, set up from the environment, with connections that another thread can cut."""

import contextlib
import functools
import http.client
import os
import socket
import ssl
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urljoin

import requests.certs
import requests.utils
import urllib3
import urllib3.exceptions
import urllib3.util

import prebatch
from prebatch.storage.deadlines import Incoming, KernelTimedSocket
from prebatch.storage.failures import StoreError, TransientError, network_error
from prebatch.storage.replies import Reply

USER_AGENT = f"prebatch/{prebatch.__version__}"

_MAX_IDLE = 256
_MAX_REDIRECTS = 30
_REDIRECTS = (301, 302, 303, 307, 308)
_SEND_BYTES = 256 << 10  # Under TLS the timeout bounds a whole `sendall`.
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HTTP = http.client.HTTPConnection  # Whose methods urllib3's connections wrap.


class _Sockets:
    """Those that are open, so that they can all be cut."""

    def __init__(self) -> None:
        self._open: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.RLock()  # The garbage collector may close a loop from a thread that holds it.
        self._is_cut = False

    def add(self, connected: Any) -> None:
        with self._lock:
            if self._is_cut:
                raise TransientError("reading was stopped")
            self._open.add(getattr(connected, "socket", connected))  # They differ inside a TLS proxy's tunnel.

    def cut(self) -> None:
        """Closing a socket does not wake a thread that waits on it; shutting it down does."""
        with self._lock:
            self._is_cut = True
            for connected in self._open:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connected, socket.SHUT_RDWR)  # Below TLS, whose state is the reader's.


class _Route:
    """The way to one server. Proxies and certificates are the environment's, as `requests` understands it.

    urllib3 pools and connects, and `http.client` speaks. `urlopen` would do both, but it cannot read into a buffer
    without a copy, and its layers double the CPU time of a request for a small stored batch.
    """

    def __init__(self, origin: str, ca_bundle: str | None, sockets: _Sockets) -> None:
        server = urllib3.util.parse_url(quoted(origin))
        proxy = _proxy_for(origin)
        self.origin = f"{server.scheme}://{server.netloc}"
        self._pool = _manager(server, proxy, ca_bundle).connection_from_url(self.origin)
        self._sockets = sockets
        self._is_tunnel = proxy is not None and server.scheme == "https"
        self._prefix = ""  # Of each request's target.
        self._headers = {"Host": str(server.netloc), "User-Agent": USER_AGENT, **_password(server, "basic_auth")}
        if proxy and not self._is_tunnel:
            self._prefix = self.origin
            self._headers |= self._pool.proxy_headers

    def send(self, method: str, target: str, headers: Mapping[str, str], body: bytes, timeout: float) -> Reply:
        connection: Any = self._pool._get_conn()
        try:
            if connection.is_closed:
                self._connect(connection, timeout)
            connected = connection.sock
            connected.settimeout(timeout)
            # A server that refuses an upload may hang up first, and its reply then tells why.
            with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                _HTTP.putrequest(connection, method, self._prefix + target, skip_host=True, skip_accept_encoding=True)
                for name, value in {**self._headers, **headers}.items():
                    _HTTP.putheader(connection, name, value)
                connection.endheaders(_in_steps(body) if body else None)
            incoming = Incoming(connected, timeout)
            connection.response_class = incoming.response
            return Reply(_HTTP.getresponse(connection), incoming, functools.partial(self._release, connection))
        except BaseException:
            self._release(connection, False)
            raise

    def _connect(self, connection: Any, timeout: float) -> None:
        connection.timeout = timeout
        connection.response_class = http.client.HTTPResponse  # For the proxy's answer.
        if self._is_tunnel:
            self._pool._prepare_proxy(connection)
        else:
            connection.connect()
        if type(connection.sock) is socket.socket:
            connection.sock = KernelTimedSocket(fileno=connection.sock.detach())
        self._sockets.add(connection.sock)

    def _release(self, connection: Any, is_reusable: bool) -> None:
        if not is_reusable:
            connection.close()
        self._pool._put_conn(connection)


class Connections:
    """Those of one process."""

    def __init__(self) -> None:
        self._routes: dict[tuple[str, str, str | None], _Route] = {}
        self._sockets = _Sockets()

    def get(self, address: str, headers: Mapping[str, str], timeout: float, ca_bundle: str | None) -> Reply:
        """Follows redirects. urllib3 would read each one's body to its end, however long."""
        for _ in range(_MAX_REDIRECTS):
            reply = self.send("GET", address, headers, b"", timeout, ca_bundle)
            if reply.status not in _REDIRECTS or "location" not in reply.headers:
                return reply
            with reply:
                reply.skip(_SEND_BYTES)
            before = address
            address = quoted(urljoin(address, reply.headers["location"]))
            if address.split("/")[:3] != before.split("/")[:3]:
                headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        raise StoreError(f"{address.partition('?')[0]} redirects in a loop. Check the address.")

    def send(
        self, method: str, address: str, headers: Mapping[str, str], body: bytes, timeout: float, ca_bundle: str | None
    ) -> Reply:
        """Returns when the reply's headers have come. The address is quoted, and `headers` has the body's length."""
        scheme, _, host, target = address.split("/", 3)
        key = scheme, host, ca_bundle
        if not (route := self._routes.get(key)):
            route = self._routes.setdefault(key, _Route(f"{scheme}//{host}", ca_bundle, self._sockets))
        try:
            return route.send(method, f"/{target}", headers, body, timeout)
        except (OSError, urllib3.exceptions.HTTPError, http.client.HTTPException) as error:
            raise network_error(route.origin, error) from None
        except ValueError:  # Its text would quote the secret.
            raise StoreError(
                f"A key, token or project for {route.origin} holds a line break or a special character. Remove it."
            ) from None

    def close(self) -> None:
        self._sockets.cut()
        self._routes = {}


@functools.lru_cache(16384)
def quoted(url: str) -> str:
    """A URL as typed, in the form in which it is sent. Signatures leave out a default port, so `Host` must too."""
    with contextlib.suppress(urllib3.exceptions.LocationParseError):
        parts = urllib3.util.parse_url(url)
        if parts.scheme in _DEFAULT_PORTS and parts.host:
            port = None if parts.port == _DEFAULT_PORTS[parts.scheme] else parts.port
            return parts._replace(port=port, path=parts.path or "/", fragment=None).url
    raise StoreError(f"{url.partition('?')[0]} is not an HTTP address. Check its scheme, host and port.")


def _in_steps(body: bytes) -> Iterator[Any]:
    return (memoryview(body)[start : start + _SEND_BYTES] for start in range(0, len(body), _SEND_BYTES))


def _proxy_for(origin: str) -> urllib3.util.Url | None:
    named = requests.utils.select_proxy(origin, requests.utils.get_environ_proxies(origin))
    return urllib3.util.parse_url(quoted(named if "://" in named else f"http://{named}")) if named else None


def _manager(server: urllib3.util.Url, proxy: urllib3.util.Url | None, ca_bundle: str | None) -> urllib3.PoolManager:
    trusted = ca_bundle or os.getenv("REQUESTS_CA_BUNDLE") or os.getenv("CURL_CA_BUNDLE") or requests.certs.where()
    options: dict[str, Any] = {"maxsize": _MAX_IDLE}
    if server.scheme == "https":
        options["ssl_context"] = _trusting(trusted)
    if proxy is None:
        return urllib3.PoolManager(**options)
    if proxy.scheme == "https":
        options["proxy_ssl_context"] = _trusting(trusted)
    return urllib3.ProxyManager(proxy.url, proxy_headers=_password(proxy, "proxy_basic_auth"), **options)


def _password(url: urllib3.util.Url, kind: str) -> dict[str, str]:
    options: dict[str, Any] = {kind: url.auth and unquote(url.auth)}
    return urllib3.util.make_headers(**options)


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
