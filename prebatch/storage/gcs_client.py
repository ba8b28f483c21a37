"""Google's storage client, sending through our connections."""

import io
import json
import random
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode

import google.auth.credentials
import requests
from google.api_core import client_info, exceptions, retry
from google.cloud.storage._media import _upload
from google.cloud.storage.client import Client
from google.cloud.storage.exceptions import InvalidResponse

from prebatch.storage.buckets import exchange
from prebatch.storage.connections import USER_AGENT, quoted
from prebatch.storage.failures import Refusal

_QUOTED_BOUNDARY = re.compile(rb'multipart/related; boundary="(.+)"')


class _Http:
    """What the client needs of a `requests.Session`."""

    is_mtls = False

    def __init__(self, query: Callable[[], str], sign: Callable[[], dict[str, str]]) -> None:
        self._query = query
        self._sign = sign

    def request(
        self,
        method: str,
        url: str,
        data: bytes | str | None = None,
        headers: Mapping[str, Any] | None = None,
        **unused: Any,
    ) -> requests.Response:
        body = data.encode() if isinstance(data, str) else data or b""
        fields: dict[str, Any] = {name.title(): value for name, value in (headers or {}).items()}
        address, _, query = url.partition("?")
        parameters = dict(parse_qsl(query))
        if parameters.get("uploadType") == "multipart":
            fields["Content-Type"], body, parameters["name"] = _plain_upload(fields["Content-Type"], body)
        if method != "PUT":  # That goes to an address that the store made up.
            url = f"{address}?{urlencode(parameters | dict(parse_qsl(self._query())))}"
        reply, content = exchange(method, quoted(url), fields | self._sign(), body, None)
        response = requests.Response()
        response.status_code, response.reason, response.raw = reply.status, reply.reason, io.BytesIO(content)
        response.headers.update(reply.headers)
        response.request = requests.PreparedRequest()
        response.request.method = method
        response.request.url = address
        return response


def make(endpoint: str, query: Callable[[], str], sign: Callable[[], dict[str, str]]) -> Client:
    """`query` gives the parameters that every request must have, and `sign` its credentials."""
    client = Client(
        project=None,
        credentials=google.auth.credentials.AnonymousCredentials(),
        _http=_Http(query, sign),
        client_info=client_info.ClientInfo(user_agent=USER_AGENT),
        client_options={"api_endpoint": endpoint},
    )
    client._bucket_metadata_cache = None  # For tracing, it would ask about each bucket from a thread of its own.
    # Each upload would draw from the shared generator, and so change rows that a user is making from its seed.
    _upload.random = random.SystemRandom()  # type: ignore[assignment]
    return client


def retrying(is_retried: Callable[[Exception], bool]) -> retry.Retry:
    """Has the client repeat a request for as long as `is_retried`, which does the pausing, says so."""
    return retry.Retry(is_retried, initial=0, maximum=0, timeout=None)


def refusal_in(error: Exception) -> Refusal | None:
    """The reply for which the client raised this error, if it did."""
    if not isinstance(error, exceptions.GoogleAPICallError | InvalidResponse) or error.response is None:
        return None
    response = error.response
    return Refusal(response.status_code, response.reason, response.headers, response.content.decode(errors="replace"))


def _plain_upload(content_type: bytes, body: bytes) -> tuple[bytes, bytes, str]:
    """Gives an upload a boundary that needs no quotes, and finds its object's name.

    Simple stand-ins for the store, and proxies' logs, know an upload only by the name in its address.
    """
    boundary = _QUOTED_BOUNDARY.findall(content_type)[0]
    plain = boundary.replace(b"=", b"_")
    start = body.index(b"\r\n\r\n")
    resource = json.loads(body[start : body.index(b"--" + boundary, start)])
    return b"multipart/related; boundary=" + plain, body.replace(boundary, plain), resource["name"]
