"""Google Cloud Storage."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO
from urllib.parse import quote

import google.api_core.exceptions
import google.auth.credentials
import google.auth.exceptions
import google.auth.transport.requests
import google.cloud.storage
import google.cloud.storage.exceptions
import requests

from prebatch.storage import session
from prebatch.storage.base import FileInfo
from prebatch.storage.buckets import UPLOAD_TIMEOUTS, BucketFiles, Page, bucket_and_key
from prebatch.storage.http import version_time

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_LISTED = "items(name,size,updated,generation),nextPageToken"
_UPLOAD_CHUNK = 32 << 20

_lock = threading.Lock()  # So that many threads do not all look for credentials, or all refresh them.


class GcsFiles(BucketFiles):
    access_advice = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."

    def locate(self, url: str) -> tuple[str, dict[str, str]]:
        bucket, key = bucket_and_key(url)
        headers = {"Accept-Encoding": "gzip"}  # Otherwise an object stored that way is inflated, and has no ranges.
        with self.translating(url):
            client, credentials, transport = _connect()
            address = f"{client.api_endpoint}/download/storage/v1/b/{bucket}/o/{quote(key, safe='')}?alt=media"
            with _lock:
                credentials.before_request(transport, "GET", address, headers)
        return address, headers

    def describe(self, url: str) -> FileInfo:
        blob = _blob(url)
        blob.reload(**_one_try())
        return _info(blob)

    def list_page(self, prefix: str, recursive: bool, token: str | None, limit: int) -> Page:
        bucket, key = bucket_and_key(prefix)
        listing = _connect()[0].list_blobs(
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

    def delete(self, url: str) -> None:
        _blob(url).delete(**_one_try())

    @contextlib.contextmanager
    def translating(self, url: str) -> Iterator[None]:
        try:
            yield
        except google.api_core.exceptions.GoogleAPICallError as error:
            raise session.error_for(url, int(error.code or 0), error.message[:300], self.access_advice) from None
        except (
            requests.RequestException,
            google.auth.exceptions.TransportError,
            google.cloud.storage.exceptions.DataCorruption,
        ) as error:
            raise session.network_error(error) from None
        except google.auth.exceptions.GoogleAuthError as error:
            if error.retryable:
                raise session.network_error(error) from None
            raise session.AccessError(f"Cannot sign in for {url}: {error}. {self.access_advice}") from None
        except ValueError as error:  # A name that no bucket can have.
            raise session.StoreError(f"{url}: {error}") from None


def _connect() -> tuple[Any, Any, Any]:
    with _lock:
        return _client(session.environment("STORAGE_EMULATOR_HOST", "GOOGLE_"))


@functools.cache
def _client(environment: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    """The client, its credentials, and the transport that refreshes them."""
    credentials: Any = google.auth.credentials.AnonymousCredentials()
    options = {}
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        options["api_endpoint"] = (emulator if "://" in emulator else f"http://{emulator}").rstrip("/")
    else:
        try:
            credentials, _ = google.auth.default([_SCOPE])
        except google.auth.exceptions.DefaultCredentialsError:  # Public buckets need none.
            if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                raise
    client = google.cloud.storage.Client(None, credentials, client_options=options)
    return client, credentials, google.auth.transport.requests.Request()


def _blob(url: str) -> Any:
    bucket, key = bucket_and_key(url)
    return _connect()[0].bucket(bucket).blob(key)


def _info(blob: Any) -> FileInfo:
    url = f"gs://{blob.bucket.name}/{blob.name}"
    return FileInfo(url, blob.size, version_time(blob.updated.timestamp(), blob.generation))


def _one_try(timeouts: int = 1) -> dict[str, Any]:
    return {"retry": None, "timeout": timeouts * session.current().policy.timeout}
