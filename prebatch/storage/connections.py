"""Pooled HTTP connections that another thread can cut."""

import contextlib
import functools
import socket
import threading
import weakref
from typing import Any
from urllib.parse import urlsplit

import requests
import requests.adapters

_POOL_SIZE = 256


class Connections:
    def __init__(self) -> None:
        self._sockets = _Sockets()
        self._http = requests.Session()
        self._settings: dict[tuple[str, str | None], Any] = {}
        for scheme in ("http://", "https://"):
            self._http.mount(scheme, _Adapter(self._sockets))

    def get(self, address: str, headers: dict[str, str], timeout: float, ca_bundle: str | None) -> requests.Response:
        """Returns when the headers have come. Proxies and certificates are those of the environment."""
        key = urlsplit(address).netloc, ca_bundle
        if key not in self._settings:  # Looking them up costs as much as the rest of a request.
            self._settings[key] = self._http.merge_environment_settings(address, {}, True, ca_bundle, None)
        request = requests.Request("GET", address, headers).prepare()
        return self._http.send(request, timeout=timeout, **self._settings[key])

    def close(self) -> None:
        self._sockets.cut()
        self._http.close()


class _Sockets:
    """Closing a socket does not wake a thread that waits on it; shutting it down does."""

    def __init__(self) -> None:
        self._open: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._lock = threading.RLock()  # The garbage collector may close a loop from a thread that holds it.
        self._is_cut = False

    def add(self, connected: socket.socket) -> None:
        with self._lock:
            self._open.add(connected)
        if self._is_cut:
            self.cut()

    def cut(self) -> None:
        with self._lock:
            self._is_cut = True
            for connected in self._open:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connected, socket.SHUT_RDWR)  # Below TLS, whose state is the reader's.


class _Adapter(requests.adapters.HTTPAdapter):
    def __init__(self, sockets: _Sockets) -> None:
        super().__init__(pool_maxsize=_POOL_SIZE)
        self._sockets = sockets

    def get_connection_with_tls_context(self, *args: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **options)
        pool.ConnectionCls = _watched(type(pool).ConnectionCls)
        pool.conn_kw["sockets"] = self._sockets
        return pool


@functools.cache
def _watched(connection: Any) -> type:
    class Watched(connection):
        def __init__(self, *args: Any, sockets: _Sockets, **options: Any) -> None:
            super().__init__(*args, **options)
            self._sockets = sockets

        def connect(self) -> None:
            super().connect()
            if isinstance(self.sock, socket.socket):  # It is not, inside a TLS proxy's tunnel.
                self._sockets.add(self.sock)

    return Watched
