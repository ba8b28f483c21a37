"""Google Cloud Storage. google-cloud-storage does all but the ranged reads."""

import base64
import datetime
import io
import itertools
import re
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

import google.auth.exceptions
import google_crc32c

from prebatch.storage import session
from prebatch.storage.accounts import Accounts
from prebatch.storage.base import FileInfo
from prebatch.storage.buckets import MARK, BucketFiles, Page, Version, bucket_and_key
from prebatch.storage.failures import AccessError, Refusal, SignInError, TransientError, error_for, network_error
from prebatch.storage.gcs_account import GcsAccount
from prebatch.storage.http import version_time

T = TypeVar("T")

_LISTED = "items(name,size,timeCreated,generation),prefixes,nextPageToken"
_CHUNK_BYTES = 32 << 20
_REPEATS_IN_UPLOAD = 4
_THROTTLED_PAUSE = 1.0  # One name takes one write a second.
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)  # What the client makes of other JSON.


class _LostUpload(TransientError):
    """It must start again from its first byte."""


class GcsFiles(BucketFiles[GcsAccount]):
    accounts = Accounts(GcsAccount)
    access_advice = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
    bulk_size = 100
    conditions = "ifGenerationMatch"

    def error(self, url: str, refusal: Refusal) -> Exception:
        if refusal.status == 400 and re.search("requester.pays", refusal.text, re.IGNORECASE):
            return AccessError(
                f"{url} is in a requester-pays bucket. Set PREBATCH_BILLING_PROJECT to the project that is to pay."
            )
        if refusal.status == 400 and "CRC32C" in refusal.text:
            return _LostUpload("the upload was damaged on the way")
        if refusal.status in (308, 410):
            return _LostUpload("the store lost part of the upload")
        stated = re.search(r'"message": *"([^"]{,300})', refusal.text)
        return error_for(url, refusal, stated[1] if stated else refusal.reason, self.access_advice)

    def translated(self, url: str, error: Exception) -> Exception:
        if not isinstance(error, google.auth.exceptions.GoogleAuthError):
            return error
        causes = error, error.__cause__  # The client of a VM's metadata server wraps its failures.
        if error.retryable or any(isinstance(cause, google.auth.exceptions.TransportError) for cause in causes):
            return network_error(url, error)
        kind = SignInError if isinstance(error, google.auth.exceptions.RefreshError) else AccessError
        return kind(f"Cannot sign in for {url}: {error} {self.access_advice}")

    def describe(self, url: str) -> Version:
        def request(account: GcsAccount) -> Version:
            blob = account.blob(url)
            blob.reload(retry=None)
            return Version(
                _info(url, blob._properties), str(blob.generation), (blob.metadata or {}).get(MARK, "").split()
            )

        return self._call(url, request)

    def list_page(self, prefix: str, recursive: bool, token: str | None, limit: int) -> Page:
        bucket, key = bucket_and_key(prefix)

        def request(account: GcsAccount) -> Page:
            listing = account.bucket(prefix).list_blobs(
                prefix=key or None,
                delimiter=None if recursive else "/",
                page_token=token,
                page_size=limit,
                fields=_LISTED,
                retry=None,
            )
            page = next(listing.pages).raw_page
            files = [_info(f"gs://{bucket}/{item['name']}", item) for item in page.get("items", ())]
            folders = [f"gs://{bucket}/{name}" for name in page.get("prefixes", ())]
            return Page(files, folders, page.get("nextPageToken"))

        return self._call(prefix, request)

    def upload(self, url: str, file: BinaryIO, size: int) -> None:
        """The client repeats a request that fails, and so goes on from its last chunk. If that lasts, all restarts."""
        from prebatch.storage import gcs_client

        checksum = _checksum(file)
        tries = session.Tries(session.current(), url)

        def attempt() -> None:
            repeats = itertools.count()

            def is_repeated(error: Exception) -> bool:
                failure = self._of_client(url, error, is_write=True)
                if type(failure) is not TransientError or next(repeats) >= _REPEATS_IN_UPLOAD:
                    return False
                tries.pause_after(failure)
                return True

            self._send(url, file, size, checksum, [], retry=gcs_client.retrying(is_repeated))

        tries.run(attempt)

    def upload_if(self, url: str, data: bytes, tag: str | None, marks: list[str]) -> None:
        file = io.BytesIO(data)
        self._send(url, file, len(data), _checksum(file), marks, if_generation_match=int(tag or 0), retry=None)

    def honours_conditions(self, probe: str) -> bool:
        if self.refuses(probe, "1"):
            return True
        self.remove(probe)
        return False

    def delete(self, url: str) -> None:
        self._call(url, lambda account: account.blob(url).delete(retry=None), is_write=True)

    def delete_together(self, urls: list[str]) -> bool:
        def request(account: GcsAccount) -> bool:
            try:
                with account.client.batch(raise_exception=False) as batch:
                    for url in urls:
                        account.blob(url).delete(retry=None)
            except ValueError:  # Not an answer for each file.
                return False
            return all(response.ok or response.status_code == 404 for response in batch._responses)

        return self._call(urls[0], request, is_write=True)

    def _send(self, url: str, file: BinaryIO, size: int, checksum: str, marks: list[str], **options: Any) -> None:
        """The store checks the checksum. The client would, for a large file, only once that had replaced the old."""

        def request(account: GcsAccount) -> None:
            blob = account.blob(url)
            blob.crc32c = checksum
            blob.chunk_size = _CHUNK_BYTES
            blob.cache_control = "no-cache"  # For those who read a public dataset over HTTPS, without our parameter.
            if marks:
                blob.metadata = {MARK: " ".join(marks)}
            blob.upload_from_file(file, rewind=True, size=size, checksum=None, **options)

        self._call(url, request, is_write=True)

    def _call(self, url: str, request: Callable[[GcsAccount], T], is_write: bool = False) -> T:
        def attempt(account: GcsAccount) -> T:
            try:
                return request(account)
            except Exception as error:
                raise self._of_client(url, error, is_write) from error.__cause__

        return self.signed_in(url, attempt)

    def _of_client(self, url: str, error: Exception, is_write: bool) -> Exception:
        from prebatch.storage import gcs_client

        if refusal := gcs_client.refusal_in(error):
            if is_write and refusal.status == 429:
                return TransientError("HTTP 429, too many writes", max(refusal.retry_after, _THROTTLED_PAUSE))
            return self.error(url, refusal)
        if isinstance(error, _MALFORMED) and not isinstance(error, google.auth.exceptions.GoogleAuthError):
            return TransientError(f"the reply is not the store's JSON ({type(error).__name__}: {error})")
        return error


def _checksum(file: BinaryIO) -> str:
    file.seek(0)
    checksum = google_crc32c.Checksum()
    while block := file.read(1 << 20):
        checksum.update(block)
    return base64.b64encode(checksum.digest()).decode()


def _info(url: str, resource: dict[str, Any]) -> FileInfo:
    """Not by `updated`, which also changes with the object's metadata or storage class."""
    seconds = datetime.datetime.fromisoformat(resource["timeCreated"]).timestamp()
    return FileInfo(url, int(resource["size"]), version_time(seconds, resource["generation"]))
