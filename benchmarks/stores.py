"""Real stores on loopback, each behind a proxy that counts requests and injects faults.

    with serve("gs", tmp_path) as store:   # Or "s3", or "http".
        url = store.upload(local_folder)
        store.proxy.inject("503", "cut")
        store.proxy.outage = "503"         # Until it is set to None.
        store.proxy.cut = Cut(3, is_applied=True, action=process.kill)
        store.proxy.by_name("reply_bytes")

While a store is served, the environment points this process and its children at it.
"""

import contextlib
import dataclasses
import functools
import io
import logging
import os
import pathlib
import re
import shutil
import threading
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.servers import BUCKET, Proxy, Server, file_server, object_name, running
from prebatch import storage

KINDS = ("gs", "s3", "http")


@dataclasses.dataclass
class Store:
    kind: str
    root: str  # The URL of the bucket.
    proxy: Proxy
    folder: pathlib.Path  # What plain HTTP serves.

    def new_folder(self) -> str:
        return f"{self.root}/{uuid.uuid4().hex[:8]}"

    def put(self, url: str, data: bytes) -> None:
        if self.kind != "http":
            return storage.write(url, data)
        return storage.write(str(self.folder) + url.removeprefix(self.root), data)

    def upload(self, local: str | os.PathLike[str]) -> str:
        """Copies a local folder to a new one on the store, and gives its URL."""
        url = self.new_folder()
        for file in storage.walk(str(local)):
            self.put(url + file.url.removeprefix(str(local)), storage.read(file.url))
        self.proxy.reset()
        return url


@contextlib.contextmanager
def serve(kind: str, scratch: str | os.PathLike[str]) -> Iterator[Store]:
    folder = pathlib.Path(scratch, f"served-{uuid.uuid4().hex[:8]}")
    if kind == "gs":
        upstream = _gcs_server()
    elif kind == "s3":
        upstream = _s3_server()
    else:
        upstream = file_server(folder)
    with contextlib.ExitStack() as stack, running(upstream) as address:
        proxy = Proxy(address)
        with running(proxy) as endpoint:
            if kind == "gs":
                stack.enter_context(_environment({"STORAGE_EMULATOR_HOST": endpoint, "NO_GCE_CHECK": "true"}))
            if kind == "s3":
                stack.enter_context(_using_s3(endpoint))
            yield Store(kind, endpoint if kind == "http" else f"{kind}://{BUCKET}", proxy, folder)
    shutil.rmtree(folder, ignore_errors=True)


def _gcs_server() -> Server:
    from gcp_storage_emulator import server
    from gcp_storage_emulator.exceptions import NotFound
    from gcp_storage_emulator.handlers import buckets
    from gcp_storage_emulator.storage import Storage

    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
    contents = Storage(use_memory_fs=True)
    lock = threading.Lock()
    buckets.create_bucket(BUCKET, contents)

    class OneAtATime(server.RequestHandler):
        """The emulator's state is not thread-safe, and it ignores conditions."""

        def handle_one_request(self) -> None:
            self.rfile.peek(1)
            with lock:
                super().handle_one_request()

        def do_POST(self) -> None:
            if wanted := re.search(r"ifGenerationMatch=(\d+)", self.path):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                self.rfile = io.BytesIO(body)
                try:
                    generation = contents.get_file_obj(BUCKET, object_name(self.path))["generation"]
                except NotFound:
                    generation = 0
                if int(generation) != int(wanted[1]):
                    return self.send_error(412)
            return super().do_POST()

    return Server(functools.partial(OneAtATime, contents))


def _s3_server() -> Any:
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application = DomainDispatcherApplication(create_backend_app)
    lock = threading.Lock()

    def one_at_a_time(environ: Any, start_response: Any) -> Any:
        """moto tests a write's condition and writes in two steps."""
        with lock:
            return application(environ, start_response)

    return make_server("127.0.0.1", 0, one_at_a_time, threaded=True)


@contextlib.contextmanager
def _using_s3(endpoint: str) -> Iterator[None]:
    import boto3

    settings = {
        **{name: None for name in os.environ if name.startswith("AWS_")},
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    with _environment(settings):
        boto3.Session().client("s3").create_bucket(Bucket=BUCKET)
        yield


@contextlib.contextmanager
def _environment(settings: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in settings}
    apply(settings)
    try:
        yield
    finally:
        apply(before)
