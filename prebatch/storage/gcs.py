"""Google Cloud Storage.

Reading needs only google-auth. The client library, which a reader-only install has no room for, is imported to
list and write.
"""

import contextlib
import functools
import json
import os
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO
from urllib.parse import quote

import google.auth.credentials
import google.auth.exceptions
import google.auth.transport.requests
import requests

from prebatch.storage import session
from prebatch.storage.base import FileInfo
from prebatch.storage.buckets import UPLOAD_TIMEOUTS, BucketFiles, Page, bucket_and_key
from prebatch.storage.http import version_time

_ENDPOINT = "https://storage.googleapis.com"
_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_LISTED = "items(name,size,updated,generation),nextPageToken"
_UPLOAD_CHUNK = 32 << 20

_lock = threading.Lock()  # So that many threads do not all look for credentials, or all refresh them.


class GcsFiles(BucketFiles):
    access_advice = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."

    def locate(self, url: str) -> tuple[str, dict[str, str]]:
        bucket, key = bucket_and_key(url)
        headers = {"Accept-Encoding": "gzip"}  # Otherwise an object stored that way is inflated, and has no ranges.
        with self._signing_in(url):
            account = _account()
            address = f"{account.endpoint}/download/storage/v1/b/{bucket}/o/{quote(key, safe='')}?alt=media"
            with _lock:
                account.credentials.before_request(account.transport, "GET", address, headers)
        return address, headers

    def describe(self, url: str) -> FileInfo:
        blob = _blob(url)
        blob.reload(**_one_try())
        return _info(blob)

    def list_page(self, prefix: str, recursive: bool, token: str | None, limit: int) -> Page:
        bucket, key = bucket_and_key(prefix)
        listing = _account().client.list_blobs(
            bucket,
            prefix=key,
            delimiter=None if recursive else "/",
            page_token=token,
            page_size=limit,
            fields=_LISTED,
            **_one_try(),
        )
        return Page([_info(blob) for blob in next(listing.pages)], listing.next_page_token)

    def upload(self, url: str, file: BinaryIO, size: int) -> None:
        blob = _blob(url)
        blob.chunk_size = _UPLOAD_CHUNK
        blob.upload_from_file(file, size=size, **_one_try(UPLOAD_TIMEOUTS))

    def upload_new(self, url: str, data: bytes, mark: str) -> None:
        (bucket, key), account = bucket_and_key(url), _account()
        meta = json.dumps({"name": key, "metadata": {"mark": mark}}).encode()
        edge = f"--{mark}0".encode()
        body = b"%b\r\nContent-Type: application/json\r\n\r\n%b\r\n" % (edge, meta)
        body += b"%b\r\nContent-Type: application/octet-stream\r\n\r\n%b\r\n%b--" % (edge, data, edge)
        reply = requests.post(
            f"{account.endpoint}/upload/storage/v1/b/{bucket}/o",
            body,
            params={"uploadType": "multipart", "name": key, "ifGenerationMatch": "0"},
            headers={**self.locate(url)[1], "Content-Type": f"multipart/related; boundary={mark}0"},
            timeout=session.current().policy.timeout,
        )
        if not reply.ok:
            raise session.error_for(url, reply.status_code, reply.reason, self.access_advice)

    def mark_of(self, url: str) -> str | None:
        blob = _blob(url)
        blob.reload(**_one_try())
        return (blob.metadata or {}).get("mark")

    def delete(self, url: str) -> None:
        _blob(url).delete(**_one_try())

    @contextlib.contextmanager
    def translating(self, url: str) -> Iterator[None]:
        from google.api_core.exceptions import GoogleAPICallError
        from google.cloud.storage.exceptions import DataCorruption

        try:
            with self._signing_in(url):
                yield
        except GoogleAPICallError as error:
            raise session.error_for(url, int(error.code or 0), error.message[:300], self.access_advice) from None
        except (requests.RequestException, DataCorruption) as error:
            raise session.network_error(url, error) from None
        except ValueError as error:  # A name that no bucket can have.
            raise session.StoreError(f"{url}: {error}") from None

    @contextlib.contextmanager
    def _signing_in(self, url: str) -> Iterator[None]:
        try:
            yield
        except google.auth.exceptions.GoogleAuthError as error:
            if error.retryable or isinstance(error, google.auth.exceptions.TransportError):
                raise session.network_error(url, error) from None
            raise session.AccessError(f"Cannot sign in for {url}: {error} {self.access_advice}") from None


class _Account:
    def __init__(self) -> None:
        self.credentials: Any = google.auth.credentials.AnonymousCredentials()
        self.transport = google.auth.transport.requests.Request()
        self.endpoint = _ENDPOINT
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            self.endpoint = (emulator if "://" in emulator else f"http://{emulator}").rstrip("/")
            return
        try:
            self.credentials, _ = google.auth.default([_SCOPE])
        except google.auth.exceptions.DefaultCredentialsError:  # Public buckets need none.
            if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                raise

    @functools.cached_property
    def client(self) -> Any:
        from google.cloud.storage import Client

        return Client(None, self.credentials, client_options={"api_endpoint": self.endpoint})


def _account() -> _Account:
    with _lock:
        return _account_in(session.environment("STORAGE_EMULATOR_HOST", "GOOGLE_"))


@functools.cache
def _account_in(environment: tuple[Any, ...]) -> _Account:
    return _Account()


def _blob(url: str) -> Any:
    bucket, key = bucket_and_key(url)
    return _account().client.bucket(bucket).blob(key)


def _info(blob: Any) -> FileInfo:
    url = f"gs://{blob.bucket.name}/{blob.name}"
    return FileInfo(url, blob.size, version_time(blob.updated.timestamp(), blob.generation))


def _one_try(timeouts: int = 1) -> dict[str, Any]:
    return {"retry": None, "timeout": timeouts * session.current().policy.timeout}
