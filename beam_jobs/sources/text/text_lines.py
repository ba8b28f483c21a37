"""Text files with one example on each line."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from typing import Annotated

import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from beam_jobs.formats import archives, tfrecord
from beam_jobs.formats.compression import HEAD_BYTES, open_stream
from beam_jobs.source import Plan, Record, Rows, Unit
from beam_jobs.sources import sharing
from beam_jobs.sources.numbered import numbered_keys
from beam_jobs.sources.split_files import SplitFiles
from prebatch.errors import InputError

MAX_LINE_CHARACTERS = 64 << 20
_BLOCK_CHARACTERS = 1 << 20
_SCAN_BYTES = 1 << 20
# In these a line feed is always the byte 10, and a line decodes without those before it.
_BYTEWISE = re.compile(r"utf-8(-sig)?|ascii|iso8859-\d+|cp125\d")
_BINARY = (b"PAR1\x15", b"ARROW1\0", b"\x93NUMPY", b"\xff\xd8\xff", b"\x89PNG")
_NOT_TEXT = re.compile("[\x00-\x08\ufffd]")
_UNDECODED = re.compile("[\udc80-\udcff]")


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding; try utf-8, utf-16 or cp1252") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def _looks_like_text(head: bytes) -> bool:
    return not _NOT_TEXT.search(codecs.getincrementaldecoder("utf-8")("replace").decode(head))


class TextLines(SplitFiles):
    encoding: Annotated[str, pydantic.AfterValidator(_known_encoding)] = "utf-8-sig"
    header_lines: pydantic.NonNegativeInt = 0
    drop_blank: bool = False

    def plan_several(self, inputs: Sequence[str]) -> Plan:
        """Looks at the start of one file, for what would otherwise build into nonsense."""
        plan = super().plan_several(inputs)
        if url := next((unit.where["url"] for unit in plan.units if unit.size), None):
            with open_stream(url, self.compression, _looks_like_text) as stream:
                head = stream.read(HEAD_BYTES)
            if head.startswith(_BINARY) or archives.starts_with_header(head) or tfrecord.starts_with_record(head):
                raise InputError(f"{url} is not a text file.")
            if b"\n" not in head and head.count(b"\r") > 1:
                plan.warnings.append(
                    f"The lines of {url} seem to end in a carriage return alone, so they make one row. "
                    "Save it with LF or CRLF line ends."
                )
        return plan

    def cuts(self, unit: Unit, step: int) -> Iterator[tuple[int, int]]:
        with open_stream(unit.where["url"], self.compression, _looks_like_text) as stream:
            if stream.compression != "none" or not _BYTEWISE.fullmatch(codecs.lookup(self.encoding).name):
                return
            offset, lines, due = 0, 0, step
            while offset < unit.size - step // 2 and (chunk := stream.read(min(_SCAN_BYTES, step))):
                if offset >= due and 0 < (end := chunk.find(b"\n") + 1) < unit.size - offset:
                    yield offset + end, lines + 1
                    due = offset + step
                offset, lines = offset + len(chunk), lines + chunk.count(b"\n")

    def read(self, unit: Unit) -> Iterator[Record | Rows]:
        first = sharing.first_of(unit)
        for lines, position in self._blocks(unit):
            skipped = min(max(self.header_lines - first, 0), len(lines))
            if skipped < len(lines):
                yield from self._items(unit, lines[skipped:], first + skipped, position)
            first += len(lines)

    def _blocks(self, unit: Unit) -> Iterator[tuple[list[str], int]]:
        url, span = unit.where["url"], sharing.span_of(unit)
        stream = open_stream(url, self.compression_of(unit), _looks_like_text, span)
        encoding = self.encoding.removesuffix("-sig") if span[0] else self.encoding
        with io.TextIOWrapper(stream, encoding, "surrogateescape", newline="\n") as text:
            try:
                while block := text.read(_BLOCK_CHARACTERS):
                    rest = text.readline(MAX_LINE_CHARACTERS)
                    if len(rest) == MAX_LINE_CHARACTERS:
                        raise InputError(
                            f"{url} has a line over the limit of {MAX_LINE_CHARACTERS:,} characters. Is it a text file?"
                        )
                    yield (block + rest).replace("\r\n", "\n").removesuffix("\n").split("\n"), stream.position
            except UnicodeError as error:
                raise InputError(f"{url} is not {self.encoding} text: {error}. Set `encoding`.") from None

    def _items(self, unit: Unit, lines: list[str], first: int, position: int) -> Iterator[Record | Rows]:
        split, url, name = unit.where["split"], unit.where["url"], unit.where["name"]
        left_out = pa.repeat(False, len(lines))
        try:
            texts = pa.array(lines, pa.string())
        except UnicodeEncodeError:
            texts = pa.array([None if _UNDECODED.search(line) else line for line in lines], pa.string())
            left_out = texts.is_null()
        if self.drop_blank:
            left_out = pc.equal(pc.utf8_trim_whitespace(texts), "").fill_null(True)
        for row in pc.indices_nonzero(left_out).to_pylist():
            key = f"{name}:{first + row}"
            if texts[row].is_valid:
                yield Record(split, key, url, position=position, filtered="blank")
            else:
                encoding = self.encoding.removesuffix("-sig")
                reason = f"line {first + row + 1} is not {encoding} text; set `encoding` to the file's"
                yield Record(split, key, url, position=position, bad=reason)
        table = pa.table({"key": numbered_keys(name, first, len(lines)), "text": texts})
        if len(table := table.filter(pc.invert(left_out))):
            yield Rows(split, table, url, position)


SOURCE = TextLines
