"""Amazon S3, and the stores that speak its protocol."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

import botocore
import botocore.config
import botocore.exceptions
import botocore.parsers
import botocore.session

from prebatch.storage import session
from prebatch.storage.base import FileInfo
from prebatch.storage.buckets import UPLOAD_TIMEOUTS, BucketFiles, Page, bucket_and_key
from prebatch.storage.http import version_time

_PART_BYTES = 32 << 20
_TRANSIENT_CODES = ("RequestTimeout", "BadDigest", "IncompleteBody")  # These come with status 400.
_NETWORK_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.CredentialRetrievalError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.parsers.ResponseParserError,
)

_lock = threading.Lock()  # botocore's clients are thread-safe, but making them is not.


class S3Files(BucketFiles):
    access_advice = (
        "Check AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
        "S3 also says this of a missing file when you may not list its bucket."
    )

    def __init__(self) -> None:
        self.ca_bundle = os.environ.get("AWS_CA_BUNDLE")

    def locate(self, url: str) -> tuple[str, dict[str, str]]:
        with self.translating(url):
            return _client(url).generate_presigned_url("get_object", _object(url)), {}

    def describe(self, url: str) -> FileInfo:
        found = _client(url).head_object(**_object(url))
        return _info(url, found["ContentLength"], found)

    def list_page(self, prefix: str, recursive: bool, token: str | None, limit: int) -> Page:
        bucket, key = bucket_and_key(prefix)
        options = {**({} if recursive else {"Delimiter": "/"}), **({"ContinuationToken": token} if token else {})}
        page = _client(prefix).list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=limit, **options)
        files = [_info(f"s3://{bucket}/{item['Key']}", item["Size"], item) for item in page.get("Contents", ())]
        return Page(files, page.get("NextContinuationToken"))

    def upload(self, url: str, file: BinaryIO, size: int) -> None:
        client = _client(url, UPLOAD_TIMEOUTS)
        if size <= _PART_BYTES:
            client.put_object(Body=file, **_object(url))
            return
        from s3transfer.manager import TransferConfig, TransferManager  # Not in a reader-only install.

        parts = TransferConfig(
            _PART_BYTES, multipart_chunksize=_PART_BYTES, max_request_concurrency=2, max_in_memory_upload_chunks=2
        )
        with TransferManager(client, parts) as manager:
            manager.upload(file, *bucket_and_key(url)).result()

    def upload_new(self, url: str, data: bytes, mark: str) -> None:
        _client(url).put_object(Body=data, IfNoneMatch="*", Metadata={"mark": mark}, **_object(url))

    def mark_of(self, url: str) -> str | None:
        return _client(url).head_object(**_object(url))["Metadata"].get("mark")

    def delete(self, url: str) -> None:
        _client(url).delete_object(**_object(url))

    @contextlib.contextmanager
    def translating(self, url: str) -> Iterator[None]:
        try:
            yield
        except botocore.exceptions.ClientError as error:
            code = error.response["Error"].get("Code", "")
            if code in _TRANSIENT_CODES:
                raise session.TransientError(code) from None
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise session.error_for(
                url, status, error.response["Error"].get("Message", ""), self.access_advice
            ) from None
        except _NETWORK_ERRORS as error:
            raise session.network_error(url, error) from None
        except botocore.exceptions.BotoCoreError as error:
            raise session.StoreError(f"{url}: {error}") from None


def _client(url: str, timeouts: int = 1) -> Any:
    """A client in the bucket's own region, the only one in which a signed address is valid."""
    environment, timeout = session.environment("AWS_"), session.current().policy.timeout
    with _lock:
        region = _region(environment, bucket_and_key(url)[0], timeout)
        return _regional_client(environment, region, timeouts * timeout)


@functools.cache
def _region(environment: tuple[Any, ...], bucket: str, timeout: float) -> str | None:
    client = _regional_client(environment, None, timeout)
    if not client.meta.endpoint_url.endswith((".amazonaws.com", ".amazonaws.com.cn")):
        return None  # Another store, whose region is as configured.
    try:
        reply = client.head_bucket(Bucket=bucket)
    except botocore.exceptions.ClientError as error:
        reply = error.response  # A refusal names the region too.
        if reply["ResponseMetadata"]["HTTPStatusCode"] >= 500:
            raise
    return reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")


@functools.cache
def _regional_client(environment: tuple[Any, ...], region: str | None, timeout: float) -> Any:
    account = _account(environment)
    config = botocore.config.Config(
        signature_version="s3v4" if account.get_credentials() else botocore.UNSIGNED,  # Public buckets need none.
        retries={"total_max_attempts": 1},
        connect_timeout=timeout,
        read_timeout=timeout,
        max_pool_connections=64,
        s3={"us_east_1_regional_endpoint": "regional"},
    )
    return account.create_client("s3", region or os.environ.get("AWS_REGION"), config=config)


@functools.cache
def _account(environment: tuple[Any, ...]) -> Any:
    return botocore.session.Session()


def _object(url: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), bucket_and_key(url), strict=True))


def _info(url: str, size: int, found: dict[str, Any]) -> FileInfo:
    return FileInfo(url, size, version_time(found["LastModified"].timestamp(), found["ETag"]))
