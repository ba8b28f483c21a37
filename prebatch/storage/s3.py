"""Amazon S3, and the stores that speak its protocol. botocore does all but the ranged reads."""

import base64
import contextlib
import hashlib
import io
import os
import re
from typing import Any, BinaryIO

import botocore.exceptions
import botocore.parsers
from botocore.retries import standard

from prebatch.storage.accounts import Accounts
from prebatch.storage.base import FileInfo
from prebatch.storage.buckets import MARK, BucketFiles, Page, Version, bucket_and_key, retried
from prebatch.storage.failures import Refusal, SignInError, StoreError, TransientError, error_for, network_error
from prebatch.storage.http import version_time
from prebatch.storage.s3_account import S3Account

_PART_BYTES = 32 << 20
_MAX_PARTS = 10_000
_NO_CACHE = {"CacheControl": "no-cache"}  # For those who read a dataset through a CDN.
_RETRIED_BY_BOTOCORE = standard.TransientRetryableChecker(), standard.ThrottledRetryableChecker()
_RETRIED_WRITES = ("BadDigest", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted")
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired")
_NETWORK_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.CredentialRetrievalError,
    botocore.exceptions.HTTPClientError,
    botocore.parsers.ResponseParserError,
)


class S3Files(BucketFiles[S3Account]):
    accounts = Accounts(S3Account)
    access_advice = (
        "Check AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
        "S3 also says this of a missing file when you may not list its bucket, "
        "and of a requester-pays bucket until you set PREBATCH_REQUESTER_PAYS=1."
    )
    bulk_size = 1000
    conditions = "If-Match and If-None-Match"

    def error(self, url: str, refusal: Refusal) -> Exception:
        code = re.search(r"<Code>(\w{1,80})<", refusal.text)
        return self._coded_error(url, refusal, code[1] if code else "", "")

    def translated(self, url: str, error: Exception) -> Exception:
        if isinstance(error, botocore.exceptions.ClientError):
            reply = error.response["ResponseMetadata"]
            stated = error.response.get("Error", {})
            refusal = Refusal(reply["HTTPStatusCode"], "", reply.get("HTTPHeaders", {}), "")
            return self._coded_error(url, refusal, stated.get("Code", ""), stated.get("Message", ""))
        if isinstance(error, _NETWORK_ERRORS):
            return network_error(url, error)
        if isinstance(error, botocore.exceptions.TokenRetrievalError | botocore.exceptions.NoCredentialsError):
            return SignInError(f"Cannot sign in for {url}: {error}")
        return StoreError(f"{url}: {error}") if isinstance(error, botocore.exceptions.BotoCoreError) else error

    def describe(self, url: str) -> Version:
        def head(account: S3Account) -> Any:
            try:
                return account.call(url, "head_object", Key=_key(url))
            except botocore.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] != 400:
                    raise
            # Only a body, which the reply to a HEAD lacks, tells throttling from an expired token.
            with self.get_from(account.locate(url), url, {"Range": "bytes=0-0"}):
                raise TransientError("HTTP 400")

        stated = self.signed_in(url, head)
        marks = stated.get("Metadata", {}).get(MARK, "").split()
        return Version(_info(url, stated["ContentLength"], stated), stated["ETag"], marks)

    def list_page(self, prefix: str, recursive: bool, token: str | None, limit: int) -> Page:
        bucket, key = bucket_and_key(prefix)
        options = {**({} if recursive else {"Delimiter": "/"}), **({"ContinuationToken": token} if token else {})}
        page = self._call(prefix, "list_objects_v2", Prefix=key, MaxKeys=limit, **options)
        if page.get("IsTruncated") and not page.get("NextContinuationToken"):
            raise StoreError(f"The store lists only part of {prefix}. It must support ListObjectsV2.")
        files = [_info(f"s3://{bucket}/{item['Key']}", item["Size"], item) for item in page.get("Contents", ())]
        folders = [f"s3://{bucket}/{item['Prefix']}" for item in page.get("CommonPrefixes", ())]
        return Page(files, folders, page.get("NextContinuationToken"))

    def upload(self, url: str, file: BinaryIO, size: int) -> None:
        def call(operation: str, **options: Any) -> Any:
            return retried(url, lambda: self._call(url, operation, Key=_key(url), **options))

        file.seek(0)
        if size <= _PART_BYTES:
            call("put_object", **_NO_CACHE, **_content(file.read()))
            return
        mark = os.urandom(16).hex()
        step = max(_PART_BYTES, -(-size // _MAX_PARTS))
        upload = call("create_multipart_upload", Metadata={MARK: mark}, **_NO_CACHE)["UploadId"]
        try:
            parts = []
            for number in range(1, -(-size // step) + 1):
                sent = call("upload_part", UploadId=upload, PartNumber=number, **_content(file.read(step)))
                parts.append({"PartNumber": number, "ETag": sent["ETag"]})
            call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
        except BaseException as error:
            if isinstance(error, FileNotFoundError) and (now := self.version(url)) and mark in now.marks:
                return  # Only a reply was lost.
            with contextlib.suppress(OSError, TransientError):  # Parts are billed until then.
                self._call(url, "abort_multipart_upload", Key=_key(url), UploadId=upload)
            raise

    def upload_if(self, url: str, data: bytes, tag: str | None, marks: list[str]) -> None:
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        options = {"Metadata": {MARK: " ".join(marks)}, **_NO_CACHE, **condition, **_content(data)}
        self._call(url, "put_object", Key=_key(url), **options)

    def honours_conditions(self, probe: str) -> bool:
        """The object must exist, since stores differ in what they say of a condition on a missing one."""
        try:
            self.upload(probe, io.BytesIO(), 0)
            return self.refuses(probe, None) and self.refuses(probe, f'"{"0" * 32}"')
        finally:
            self.remove(probe)

    def delete(self, url: str) -> None:
        self._call(url, "delete_object", Key=_key(url))

    def delete_together(self, urls: list[str]) -> bool:
        objects = [{"Key": _key(url)} for url in urls]
        return not self._call(urls[0], "delete_objects", Delete={"Objects": objects, "Quiet": True}).get("Errors")

    def _call(self, url: str, operation: str, **options: Any) -> Any:
        return self.signed_in(url, lambda account: account.call(url, operation, **options))

    def _coded_error(self, url: str, refusal: Refusal, code: str, message: str) -> Exception:
        context = standard.RetryContext(1, parsed_response={"Error": {"Code": code}})
        if code in _RETRIED_WRITES or any(checker.is_retryable(context) for checker in _RETRIED_BY_BOTOCORE):
            return TransientError(f"HTTP {refusal.status} {code}", refusal.retry_after)
        if code in _EXPIRED_CODES:
            refusal = refusal._replace(status=401)
        return error_for(url, refusal, message or code or refusal.reason, self.access_advice)


def _key(url: str) -> str:
    return bucket_and_key(url)[1]


def _content(data: bytes) -> dict[str, Any]:
    return {"Body": data, "ContentMD5": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}


def _info(url: str, size: int, stated: dict[str, Any]) -> FileInfo:
    return FileInfo(url, size, version_time(stated["LastModified"].timestamp(), stated["ETag"]))
