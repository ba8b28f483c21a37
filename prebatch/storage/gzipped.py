"""Objects stored with `Content-Encoding: gzip`.

A listing gives their compressed size, and a range counts compressed bytes, so streams and ranges give the bytes as
stored. The readers of tables, text, TFRecords and tar archives see gzip in those, and inflate it. Other formats can
only be read whole.
"""

import gzip
import io
import re
import zlib

from prebatch.errors import InputError

_ANY_LENGTH = 16 << 20  # To ask for more is to ask for the whole file, up to a limit.
_SAYS_SO = re.compile(r"\.(gz|gzip|tgz)(\?|$)", re.IGNORECASE)
_NEVER_COMPRESSED = re.compile(
    r"(\.(jpe?g|png|webp|gif|bmp|tiff?|avif|heic|ya?ml|parquet|pq|arrow|feather|zip|xlsx|np[yz]|keras|pb|index)"
    r"|\.array_?record(-\d+-of-\d+)?|/manifest[^/]*\.json)(\?|$)",
    re.IGNORECASE,
)


def is_inflated(url: str, length: int | None) -> bool:
    """Whether a read that brought the whole object gives its content."""
    return not _SAYS_SO.search(url) and (length is None or length > _ANY_LENGTH or bool(_NEVER_COMPRESSED.search(url)))


def inflate(url: str, data: bytes, limit: int) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            parts: list[bytes] = []
            while part := file.read(min(limit, 16 << 20)):
                parts.append(part)
                limit -= len(part)
            return b"".join(parts)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{url} has `Content-Encoding: gzip`, but does not inflate ({error}). Upload it again."
        ) from None


def check_stored_bytes_serve(url: str) -> None:
    if _NEVER_COMPRESSED.search(url):
        raise InputError(
            f"{url} is stored with `Content-Encoding: gzip`, so it cannot be read in parts. Upload it again without "
            "that encoding (with `gcloud storage cp`, leave out -z and -Z)."
        )
