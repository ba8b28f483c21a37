"""Real stores on loopback, each behind a proxy that counts requests and injects faults.

    with serve("gs", tmp_path) as store:   # Or "s3", or "http".
        url = store.upload(local_folder)
        store.proxy.inject("503", "cut")

While a store is served, the environment points this process and its children at it.
"""

import collections
import contextlib
import dataclasses
import functools
import http.client
import http.server
import logging
import os
import pathlib
import re
import shutil
import threading
import urllib.parse
import uuid

import pytest

from prebatch import storage

KINDS = ("gs", "s3", "http")
FAULTS = ("503", "reset", "stall", "stall_in_body", "cut", "corrupt")
BUCKET = "bucket"

Request = collections.namedtuple("Request", "method path range reply_bytes")


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


@contextlib.contextmanager
def running(server):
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

    def log_message(self, *_):
        pass

    def start(self, status, length, headers=()):
        self.send_response_only(status)
        for name, value in [*headers, ("Content-Length", length)]:
            self.send_header(name, value)
        self.end_headers()


def file_server(folder, delay=0.0):
    """Serves a folder with range requests, each after `delay` seconds."""

    class Files(Handler):
        def do_GET(self):
            threading.Event().wait(delay)
            path = pathlib.Path(folder, urllib.parse.unquote(self.path).lstrip("/"))
            if not path.is_file():
                return self.start(404, 0)
            found = path.stat()
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
            start, stop = int(first), min(int(last) + 1 if last else found.st_size, found.st_size)
            if start >= found.st_size:
                return self.start(416, 0)
            span = f"bytes {start}-{stop - 1}/{found.st_size}"
            self.start(206, stop - start, [("Content-Range", span), ("ETag", f'"{found.st_mtime_ns}"')])
            with path.open("rb") as file:
                return self.connection.sendfile(file, start, stop - start)

    return Server(Files)


class Proxy(Server):
    """`fault` is asked about each request, with its method and path; it answers one of FAULTS, a status, or None."""

    def __init__(self, upstream):
        super().__init__(_Forward)
        self.upstream = upstream.removeprefix("http://")
        self.stalls_end = threading.Event()
        self.reset()

    def reset(self):
        self.stalls_end.set()
        self.stalls_end = threading.Event()
        self.fault = lambda method, path: None
        self.requests = []

    def inject(self, *faults, where=""):
        """Spoils the next requests whose path holds `where`, one fault each. Returns those still to come."""
        left = collections.deque(faults)

        def fault(method, path):
            with contextlib.suppress(IndexError):
                return left.popleft() if where in path else None

        self.fault = fault
        return left

    def bytes_sent(self, where=""):
        return sum(request.reply_bytes for request in self.requests if where in request.path)

    def server_close(self):
        self.stalls_end.set()
        super().server_close()


class _Forward(Handler):
    def forward(self):
        proxy, path = self.server, urllib.parse.unquote(self.path)
        stalls_end, requests = proxy.stalls_end, proxy.requests
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = proxy.fault(self.command, path)
        if fault in ("reset", "stall") or (fault or "").isdigit():
            requests.append(Request(self.command, path, self.headers["Range"], 0))
            if fault.isdigit():
                return self.start(int(fault), 0)
        else:
            status, length, headers, data = self.ask_upstream(body)
            requests.append(Request(self.command, path, self.headers["Range"], len(data)))
            self.start(status, length, headers)
            middle = len(data) // 2
            if fault == "corrupt" and data:
                data = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
            self.wfile.write(data[:middle] if fault in ("cut", "stall_in_body") else data)
        if fault in ("stall", "stall_in_body"):
            stalls_end.wait()
        self.close_connection |= fault not in (None, "corrupt")
        return None

    def ask_upstream(self, body):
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


@dataclasses.dataclass
class Store:
    kind: str
    root: str  # The URL of the bucket.
    proxy: Proxy
    folder: pathlib.Path  # What plain HTTP serves.

    def new_folder(self):
        return f"{self.root}/{uuid.uuid4().hex[:8]}"

    def put(self, url, data):
        if self.kind != "http":
            return storage.write(url, data)
        return storage.write(str(self.folder) + url.removeprefix(self.root), data)

    def upload(self, local):
        """Copies a local folder to a new one on the store, and gives its URL."""
        url = self.new_folder()
        for file in storage.walk(str(local)):
            self.put(url + file.url.removeprefix(str(local)), storage.read(file.url))
        self.proxy.reset()
        return url


@contextlib.contextmanager
def serve(kind, scratch):
    folder = pathlib.Path(scratch, f"served-{uuid.uuid4().hex[:8]}")
    upstream = {"gs": _gcs_server, "s3": _s3_server, "http": lambda: file_server(folder)}[kind]()
    with pytest.MonkeyPatch.context() as patch, running(upstream) as address:
        proxy = Proxy(address)
        with running(proxy) as endpoint:
            if kind == "gs":
                patch.setenv("STORAGE_EMULATOR_HOST", endpoint)
            if kind == "s3":
                _use_s3(patch, endpoint)
            yield Store(kind, endpoint if kind == "http" else f"{kind}://{BUCKET}", proxy, folder)
    shutil.rmtree(folder, ignore_errors=True)


def _gcs_server():
    from gcp_storage_emulator import server
    from gcp_storage_emulator.handlers import buckets
    from gcp_storage_emulator.storage import Storage

    contents, lock = Storage(use_memory_fs=True), threading.Lock()
    buckets.create_bucket(BUCKET, contents)

    class OneAtATime(server.RequestHandler):
        """The emulator's state is not thread-safe."""

        def handle_one_request(self):
            self.rfile.peek(1)
            with lock:
                super().handle_one_request()

    return Server(functools.partial(OneAtATime, contents))


def _s3_server():
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    return make_server("127.0.0.1", 0, DomainDispatcherApplication(create_backend_app), threaded=True)


def _use_s3(patch, endpoint):
    import boto3

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        patch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in settings.items():
        patch.setenv(name, value)
    boto3.Session().client("s3").create_bucket(Bucket=BUCKET)


@pytest.fixture(scope="module", params=KINDS)
def served(request, tmp_path_factory):
    with serve(request.param, tmp_path_factory.mktemp("store")) as running_store:
        yield running_store


@pytest.fixture
def store(served):
    """Each kind of store in turn, with no faults and no requests counted yet. Import it with `served`."""
    served.proxy.reset()
    return served
