"""Reads a plain, GZIP or ZLIB file as one stream. The bytes tell which, whatever the extension."""

import io
from collections.abc import Callable
from typing import Annotated, Any, BinaryIO, Literal

import pydantic
from zlib_ng import zlib_ng

from prebatch import storage
from prebatch.errors import InputError

Kind = Literal["auto", "none", "gzip", "zlib"]


def _spelling(value: Any) -> Any:
    """Takes TensorFlow's spellings too: "GZIP", "ZLIB", and an empty value for none."""
    return str(value or "none").lower()


# The type of a source's `compression` key.
Compression = Annotated[Kind, pydantic.BeforeValidator(_spelling)]

_HEAD_BYTES = 4096
_CHUNK_BYTES = 256 << 10
_INPUT_BYTES = 128 << 10  # Small, because what is left of it is copied at the end of each GZIP member.
_GZIP_START = b"\x1f\x8b\x08"
_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_UNSUPPORTED = {
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\xfd7zXZ\x00": "XZ",
    b"BZh91AY&SY": "bzip2",
    b"PK\x03\x04": "ZIP",
}


class Stream(io.BufferedReader):
    """A file's inflated bytes. Reading raises `InputError` where the file is damaged or cut short."""

    def __init__(self, file: BinaryIO, url: str, compression: Kind) -> None:
        self.url = url
        self.compression = compression
        self._file = file
        raw: Any = file if compression == "none" else _Inflater(file, url, compression)
        super().__init__(raw, _CHUNK_BYTES)

    @property
    def position(self) -> int:
        """Roughly how many of the file's own bytes have been read, for showing progress."""
        return self._file.tell()


def open_stream(url: str, compression: Kind = "auto", is_plain: Callable[[bytes], bool] | None = None) -> Stream:
    """Opens a file for reading from start to end. See `detect` for `is_plain`."""
    file = storage.open_read(url)
    try:
        if compression == "auto":
            compression = detect(url, file.read(_HEAD_BYTES), is_plain)
            file.seek(0)
        return Stream(file, url, compression)
    except BaseException:
        file.close()
        raise


def detect(url: str, head: bytes, is_plain: Callable[[bytes], bool] | None = None) -> Kind:
    """Tells the compression from a file's first bytes.

    ZLIB's mark is only two bytes, which plain data can begin with (`x^2`), so a format that can recognise
    its own plain files passes `is_plain`. A wrong guess is never silent: the stream then fails its checksum.
    """
    if url.endswith(".gz") and _GZIP_START.startswith(head):  # Cut short before its mark was complete.
        return "gzip"
    if is_plain and is_plain(head):
        return "none"
    if head.startswith(_GZIP_START):
        return "gzip"
    if _starts_like_zlib(head):
        return "zlib"
    for start, name in _UNSUPPORTED.items():
        if head.startswith(start):
            raise InputError(f"{url} is a {name} file. Unpack it first: only GZIP and ZLIB are read in place.")
    return "none"


def _starts_like_zlib(head: bytes) -> bool:
    if len(head) < 2 or head[0] & 0x8F != 8 or head[1] & 0x20 or int.from_bytes(head[:2]) % 31:
        return False
    if head[0] == 0x78:  # The window size that nearly every writer uses. The others need more evidence.
        return True
    try:
        zlib_ng.decompressobj().decompress(head, _CHUNK_BYTES)
    except zlib_ng.error:  # type: ignore[misc]
        return False
    return len(head) >= 8


class _Inflater(io.RawIOBase):
    """Inflates no more than it is asked for, so memory stays flat at any ratio.

    zlib-ng releases the GIL, and is twice as fast as ISA-L on the three-byte repeats of CLEVR's masks.
    Its `_ZlibDecompressor`, which `gzip` uses too, allocates its output once and does not copy its input.
    """

    def __init__(self, file: BinaryIO, url: str, compression: Kind) -> None:
        self._file = file
        self._url = url
        self._compression = compression
        self._member = zlib_ng._ZlibDecompressor(_WINDOW_BITS[compression])

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        while len(buffer):
            if self._member.eof:
                data = self._after_member()
                if not data:
                    break
                self._member = zlib_ng._ZlibDecompressor(_WINDOW_BITS[self._compression])
            elif self._member.needs_input:
                data = self._file.read(_INPUT_BYTES)
            else:
                data = b""
            starved = self._member.needs_input and not data
            try:
                inflated = self._member.decompress(data, min(len(buffer), 16 * _CHUNK_BYTES))
            except zlib_ng.error as error:  # type: ignore[misc]
                raise self._error(f"is damaged ({error})") from None
            if inflated:
                buffer[: len(inflated)] = inflated
                return len(inflated)
            if starved and not self._member.eof:
                raise self._error("is cut short")
        return 0

    def _after_member(self) -> bytes:
        """Files joined with `cat` hold several streams, and tape tools pad the last with zeros."""
        data = self._member.unused_data.lstrip(b"\0")
        while not data and (chunk := self._file.read(_INPUT_BYTES)):
            data = chunk.lstrip(b"\0")
        return data

    def _error(self, problem: str) -> InputError:
        guess = ", or set `compression: none` if it is not compressed" if self._compression == "zlib" else ""
        return InputError(
            f"{self._url}: its {self._compression.upper()} stream {problem}. Fetch the file again{guess}."
        )
