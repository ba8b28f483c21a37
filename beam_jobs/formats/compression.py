"""Reads a plain or compressed file as one stream. The bytes tell which, whatever the extension."""

import bz2
import io
import lzma
import re
from collections.abc import Callable
from typing import Annotated, Any, BinaryIO, Literal

import pydantic
import zstandard
from zlib_ng import zlib_ng

from beam_jobs.formats.section import FileSection
from prebatch import storage
from prebatch.errors import InputError

Kind = Literal["auto", "none", "gzip", "zlib", "bzip2", "xz", "zstd"]

SUFFIXES: dict[str, Kind] = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}


def _spelling(value: Any) -> Any:
    """Takes extensions, and TensorFlow's spellings: "GZIP", "ZLIB", and an empty value for none."""
    name = str(value or "none").lower()
    return SUFFIXES.get(f".{name}", name)


# The type of a source's `compression` key.
Compression = Annotated[Kind, pydantic.BeforeValidator(_spelling)]

# Where in a file to start and to stop.
Span = tuple[int, int]

HEAD_BYTES = 4096
_ONE_REQUEST_BYTES = 16 << 20
_CHUNK_BYTES = 256 << 10
_INPUT_BYTES = 128 << 10  # Small, because what is left of it is copied after each step.
_MARKS: dict[Kind, re.Pattern[bytes]] = {
    "gzip": re.compile(b"\x1f\x8b\x08"),
    "bzip2": re.compile(b"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(b"\xfd7zXZ\x00"),
    "zstd": re.compile(b"\\(\xb5/\xfd|[P-_]\\*M\x18"),  # Parallel writers start with a frame that is to be skipped.
}
_LONGEST_MARK = 10
_FIRST_BYTES: dict[Kind, bytes] = {"gzip": b"\x1f\x8b", "bzip2": b"BZh", "xz": b"\xfd7zXZ", "zstd": b"(\xb5/"}
_UNSUPPORTED = {b"PK\x03\x04": "ZIP", b"7z\xbc\xaf'\x1c": "7-Zip", b'\x04"M\x18': "LZ4", b"Rar!\x1a\x07": "RAR"}
_MAX_WINDOW_BYTES = 2 << 30  # What `zstd --long=31` asks for.


class InflatedFile(io.BufferedReader):
    """A file's inflated bytes. Reading raises `InputError` where the file is damaged or cut short."""

    def __init__(self, file: BinaryIO, url: str, compression: Kind, buffer_bytes: int = _CHUNK_BYTES) -> None:
        self.url = url
        self.compression = compression
        self._file = file
        raw: Any = file if compression == "none" else _Inflater(file, url, compression)
        super().__init__(raw, buffer_bytes)

    @property
    def position(self) -> int:
        """Roughly how many of the file's own bytes have been read, for showing progress."""
        return self._file.tell()


def shrunk(url: str, planned: int | None = None) -> InputError:
    had = "" if planned is None else f", when it had {planned:,} bytes"
    return InputError(f"{url} was cut short after the build began{had}. Restore it, and build again.")


def open_stream(
    url: str, compression: Kind = "auto", is_plain: Callable[[bytes], bool] | None = None, span: Span | None = None
) -> InflatedFile:
    """Opens a file for reading from start to end. See `detect` for `is_plain`.

    With a `span` those bytes stand for the file, and it is an error if they are no longer all there.
    """
    file = _open_span(url, *span) if span else storage.open_read(url)
    try:
        if compression == "auto":
            compression = detect(url, file.read(HEAD_BYTES), is_plain)
            file.seek(0)
        is_in_memory = compression == "none" and isinstance(file, io.BytesIO)
        return InflatedFile(file, url, compression, io.DEFAULT_BUFFER_SIZE if is_in_memory else _CHUNK_BYTES)
    except BaseException:
        file.close()
        raise


def _open_span(url: str, start: int, end: int) -> BinaryIO:
    if end - start > _ONE_REQUEST_BYTES:
        return FileSection(storage.open_read(url), start, end - start, lambda: shrunk(url), closes=True)  # type: ignore[return-value]
    data = storage.read(url, start, end - start)
    if len(data) < end - start:
        raise shrunk(url)
    return io.BytesIO(data)


def by_suffix(name: str) -> Kind | None:
    """The compression that a file's name claims."""
    return SUFFIXES.get(name[name.rfind(".") :].lower())


def without_suffix(name: str) -> str:
    """`a.csv` for `a.csv.zst`."""
    return name.rpartition(".")[0] if by_suffix(name) else name


def detect(url: str, head: bytes, is_plain: Callable[[bytes], bool] | None = None) -> Kind:
    """Tells the compression from a file's first bytes.

    ZLIB's mark is only two bytes, which plain data can begin with (`x^2`), so a format that can recognise
    its own plain files passes `is_plain`. A wrong guess is never silent: the stream then fails its checksum.
    """
    claimed = by_suffix(url)
    if claimed and len(head) < _LONGEST_MARK and _FIRST_BYTES[claimed].startswith(head[: len(_FIRST_BYTES[claimed])]):
        return claimed  # Cut short before its mark was complete.
    marked = next((kind for kind, mark in _MARKS.items() if mark.match(head)), None)
    if marked != "bzip2" and is_plain and is_plain(head):  # bzip2's long mark is itself plain text.
        return "none"
    if marked:
        return marked
    if _starts_like_zlib(head):
        return "zlib"
    for start, name in _UNSUPPORTED.items():
        if head.startswith(start):
            raise InputError(f"{url} is a {name} file. Unpack it first: gzip, bzip2, xz and zstd are read in place.")
    return "none"


def only_looks_like_zlib(head: bytes) -> bool:
    """One in 16,000 files of random numbers starts with ZLIB's mark."""
    return _starts_like_zlib(head) and not (_inflates(head) and len(head) >= 8)


def _starts_like_zlib(head: bytes) -> bool:
    if len(head) < 2 or head[0] & 0x8F != 8 or head[1] & 0x20 or int.from_bytes(head[:2]) % 31:
        return False
    # 0x78 is the window size that nearly every writer uses. The others need more evidence.
    return head[0] == 0x78 or (_inflates(head) and len(head) >= 8)


def _inflates(head: bytes) -> bool:
    try:
        zlib_ng.decompressobj().decompress(head, _CHUNK_BYTES)
    except zlib_ng.error:  # type: ignore[misc]
        return False
    return True


class _Deflate:
    """zlib-ng behind the interface of `bz2.BZ2Decompressor`.

    It releases the GIL, and is twice as fast as ISA-L on the three-byte repeats of CLEVR's masks.
    """

    def __init__(self, window_bits: int) -> None:
        self._inner = zlib_ng.decompressobj(window_bits)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        inflated = self._inner.decompress(data or self._inner.unconsumed_tail, max_length)
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        self.needs_input = not self._inner.unconsumed_tail and len(inflated) < max_length
        return inflated


class _ZstdFrames:
    """zstandard behind the same interface. It cannot limit its output, so it gets its input in small steps."""

    _STEP = 1 << 10  # At the highest ratio that the format allows, this inflates to 32 MB.

    def __init__(self) -> None:
        self._inner = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES).decompressobj()
        self._input = self._output = memoryview(b"")
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> memoryview:
        self._input = memoryview(data) if data else self._input
        if not self._output:
            parts, size = [], 0
            while self._input and size < max_length and not self._inner.eof:
                parts.append(self._inner.decompress(self._input[: self._STEP]))
                self._input, size = self._input[self._STEP :], size + len(parts[-1])
            self._output = memoryview(b"".join(parts))
        inflated, self._output = self._output[:max_length], self._output[max_length:]
        self.needs_input = not (self._input or self._output)
        if self._inner.eof and not self._output:
            self.eof, self.unused_data = True, self._inner.unused_data + self._input
        return inflated


_DECOMPRESSORS: dict[Kind, Callable[[], Any]] = {
    "gzip": lambda: _Deflate(31),
    "zlib": lambda: _Deflate(15),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, _MAX_WINDOW_BYTES),
    "zstd": _ZstdFrames,
}
_DAMAGE: Any = (zlib_ng.error, OSError, lzma.LZMAError, zstandard.ZstdError)


class _Inflater(io.RawIOBase):
    """Inflates no more than it is asked for, so memory stays flat at any ratio.

    `bz2.open` and `lzma.open` would take a damaged second stream for the end of the file.
    """

    def __init__(self, file: BinaryIO, url: str, compression: Kind) -> None:
        self._file = file
        self._url = url
        self._compression = compression
        self._member = _DECOMPRESSORS[compression]()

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
                self._member = _DECOMPRESSORS[self._compression]()
            elif self._member.needs_input:
                data = self._file.read(_INPUT_BYTES)
            else:
                data = b""
            starved = self._member.needs_input and not data
            try:
                inflated = self._member.decompress(data, min(len(buffer), _CHUNK_BYTES))
            except _DAMAGE as error:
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
