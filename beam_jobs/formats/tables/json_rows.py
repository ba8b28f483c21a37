"""JSON Lines, and files that are one JSON array of objects.

Arrow's own reader settles a type per block: it turns long ids into floats and date-like text into times.
"""

import codecs
import contextlib
import dataclasses
import io
import json
import re
from collections.abc import Generator, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from beam_jobs.formats.tables import json_values
from beam_jobs.formats.tables.batch import MAX_ROW_BYTES, NOT_UTF8, Batch, Mark, fold, not_utf8
from beam_jobs.formats.tables.json_values import DECODER, MAX_DEPTH, Path
from beam_jobs.formats.tables.reader import (
    EmptyTableError,
    Opener,
    Reader,
    block_bytes,
    more,
    position_in,
    refuse_mostly_damaged,
    skip_to,
)
from prebatch.errors import InputError
from transforms.json_objects import RepeatedKeyError

MAX_COLUMNS = 100_000
MAX_WRAPPED_BYTES = 256 << 20

_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_OPENING = re.compile(rb'\{\s*"[^"]*"')
_FORMS = "JSON must have one whole object on each line, or be one array of objects"

# Records, their row numbers, and where the next block starts.
_Block = tuple[list[dict[str, Any]], list[int], Mark]


class _BadLine(dict[str, Any]):
    """Stands for a line that is no record, as a record with no fields."""

    def __init__(self, problem: str) -> None:
        self.problem = problem


@dataclasses.dataclass
class JsonRows(Reader):
    is_array: bool = False

    def read(self, places: Mapping[str, int], start: Mark) -> Iterator[Batch]:
        names = self.columns + self.objects
        leaves, known = set(map(fold, self.columns)), set(map(fold, names))
        for (records, rows, end), position in self.blocks(start):
            paths = json_values.paths(records)
            spellings: dict[str, list[Path]] = {}
            for path in paths:
                spellings.setdefault(fold(_name(path)), []).append(path)
            batch = Batch(self.file, {}, np.array(rows), position, end.index - len(rows), end)
            for index, record in enumerate(records):
                if isinstance(record, _BadLine):
                    batch.note_damaged(index, record.problem)
            for name, place in places.items():
                ways = spellings.get(fold(names[place])) or [tuple(names[place].split("."))]
                batch.add_json(name, self._values(records, rows, ways))
            for path in {tuple(names[place].split("."))[:-1] for place in places.values()} - {()}:
                _note_odd_objects(batch, records, path)
            late = {
                path
                for name, (path, *_) in spellings.items()
                if name not in known and not paths[path]
                if not any(fold(_name(path[:depth])) in leaves for depth in range(1, len(path)))
            }
            if late:
                for record, row in zip(records, rows, strict=True):
                    for path in filter(late.__contains__, json_values.paths([record])):
                        batch.late.setdefault(_name(path), row)
                    if len(batch.late) >= len(late):
                        break
            yield batch

    def marks(self, start: Mark) -> Generator[Mark]:
        if self.is_array:
            yield from (end for (_, _, end), _ in self.blocks(start))
        else:
            with self.open() as stream:
                skip_to(stream, start.byte)
                yield from (end for _, _, end in self._lines(stream, start))

    def likely_row_start(self, stream: BinaryIO) -> int:
        """In an array: after an object that is followed by one which starts as the file's first does."""
        if not self.is_array:
            return super().likely_row_start(stream)
        with self.open() as from_start:
            opening = _OPENING.search(from_start.read(block_bytes(0)))
        between = opening and re.search(rb"\}(?=\s*,\s*%b)" % re.escape(opening[0]), stream.read(block_bytes(0)))
        return between.end() if between else 0

    def blocks(self, start: Mark) -> Generator[tuple[_Block, int]]:
        with self.open() as stream:
            skip_to(stream, start.byte)
            lines = ((list(map(_record, lines)), rows, end) for lines, rows, end in self._lines(stream, start))
            for block in self._elements(stream, start) if self.is_array else lines:
                yield block, position_in(stream, block[2])

    def _values(self, records: list[dict[str, Any]], rows: list[int], ways: list[Path]) -> list[Any]:
        values = json_values.at(records, ways[0])
        for path in ways[1:]:
            for index, value in enumerate(json_values.at(records, path)):
                if value is not None and values[index] is not None:
                    raise InputError(
                        f"{self.file}, row {rows[index]} has two keys named like {_name(path)!r}. Rename one."
                    )
                values[index] = values[index] if value is None else value
        return values

    def _lines(self, stream: BinaryIO, end: Mark) -> Iterator[tuple[list[bytes], list[int], Mark]]:
        while data := stream.read(block_bytes(len(self.columns))):
            lines = data.split(b"\n")
            rest = stream.readline(MAX_ROW_BYTES + 1 - len(lines[-1])) if lines[-1] else b""
            if len(lines[-1]) + len(rest) > MAX_ROW_BYTES:
                raise self._too_long(end.row + len(lines))
            lines[-1:] = [lines[-1] + rest] if lines[-1] else []
            lines = [line.removeprefix(codecs.BOM_UTF8).strip() for line in lines]
            rows = [row for row, line in enumerate(lines, end.row + 1) if line]
            end = Mark(end.index + len(rows), end.byte + len(data) + len(rest), end.row + len(lines))
            if rows:
                yield list(filter(None, lines)), rows, end

    def _elements(self, stream: BinaryIO, end: Mark) -> Iterator[_Block]:
        """A mark stands just after an element. One that fails to parse may only be unfinished, so it gets more."""
        held, is_closed = b"", False
        while True:
            data = more(stream, block_bytes(len(self.columns)), len(held))
            held += data
            try:
                text = codecs.utf_8_decode(held, "strict", not data)[0]
            except UnicodeDecodeError as error:
                raise not_utf8(self.file, f"byte {end.byte + error.start + 1}") from None
            records: list[dict[str, Any]] = []
            used, why = 0, "the file ends before the array's closing ]"
            while (at := _after_space(text, used)) < len(text):
                row = end.row + len(records) + 1
                if is_closed:
                    raise InputError(f"{self.file} goes on after its first array, with {text[at:][:20]!r}. {_FORMS}.")
                begin = _after_space(text, at + 1)
                if text[at] == "]" or (row == 1 and text[begin : begin + 1] == "]"):
                    is_closed, used = True, (at if text[at] == "]" else begin) + 1
                    continue
                if text[at] != ("[" if row == 1 else ","):
                    raise self._not_an_object(row, text[at:], "a comma is missing before it")
                try:
                    record, used = _element(text, begin)
                except json.JSONDecodeError as error:
                    why = f"{error.msg} at character {error.pos - begin + 1}" if begin < len(text) else why
                    if error.pos < len(text) - 16 and not error.msg.startswith("Unterminated"):
                        raise self._not_an_object(row, text[begin:], why) from None
                    break
                except RecursionError:
                    raise self._not_an_object(row, text[begin:], "it is nested too deeply") from None
                records.append(record)
            size = len(text[:used].encode())
            held, rows = held[size:], list(range(end.row + 1, end.row + len(records) + 1))
            end = Mark(end.index + len(rows), end.byte + size, end.row + len(rows))
            if rows:
                yield records, rows, end
            if len(held) > MAX_ROW_BYTES:
                raise self._too_long(end.row + 1)
            if not data:
                if not is_closed:
                    raise self._not_an_object(end.row + 1, text[used:].lstrip("[, \r\n"), why)
                return

    def _too_long(self, row: int) -> InputError:
        return InputError(f"{self.file}, row {row} is over {MAX_ROW_BYTES >> 20} MB. {_FORMS}.")

    def _not_an_object(self, row: int, text: str, why: str) -> InputError:
        return InputError(f"{self.file}, row {row}: {_bad_line(text, why).problem}.")


def _element(text: str, begin: int) -> tuple[dict[str, Any], int]:
    """The record that starts at `begin` in an array, and where it ends."""
    try:
        record, end = DECODER.raw_decode(text, begin)
    except RepeatedKeyError as error:
        return _BadLine(str(error)), json.JSONDecoder(parse_int=str).raw_decode(text, begin)[1]
    return _checked(record, text[begin:end]), end


def _record(line: bytes) -> dict[str, Any]:
    try:
        text = line.decode()
        record, end = DECODER.raw_decode(text)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except UnicodeDecodeError:
        return _BadLine(NOT_UTF8)
    except RepeatedKeyError as error:
        return _BadLine(str(error))
    except json.JSONDecodeError as error:
        return _bad_line(text, f"{error.msg} at character {error.pos + 1}")
    except RecursionError:
        return _bad_line(text, "it is nested too deeply")
    return _checked(record, text)


def _checked(record: Any, text: str) -> dict[str, Any]:
    if type(record) is not dict:
        return _bad_line(text, "it is an array or a single value")
    has_nesting = "[" in text or text.rfind("{") > 0  # Far quicker than counting.
    if has_nesting and text.count("[") + text.count("{") > MAX_DEPTH and json_values.is_too_deep(record):
        return _bad_line(text, f"it is nested too deeply, over {MAX_DEPTH} levels")
    return record


def _bad_line(text: str, why: str) -> _BadLine:
    return _BadLine(f"{text[:40]!r} is not one JSON object ({why}). {_FORMS}")


def _note_odd_objects(batch: Batch, records: list[dict[str, Any]], path: Path) -> None:
    """A value in the place of an object whose fields are columns would be in none of them."""
    for depth in range(1, len(path) + 1):
        for index, value in enumerate(json_values.at(records, path[:depth])):
            if value is not None and type(value) is not dict:
                batch.note_damaged(index, f"{_name(path[:depth])!r} is no object, as it is in other rows")


def opened(file: str, opener: Opener, head: bytes, *, is_lines: bool) -> JsonRows:
    """The columns are the keys that occur in the first block. `is_lines` says that the file's name promises lines."""
    reader = JsonRows(file, opener, is_array=head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["))
    with contextlib.closing(reader.blocks(Mark())) as blocks:
        records, rows, _ = next((block for block, _ in blocks), ([], [], None))
        if not records:
            raise EmptyTableError(f"{file} is empty.")
        problems = {row: one.problem for row, one in zip(rows, records, strict=True) if isinstance(one, _BadLine)}
        refuse_mostly_damaged(file, problems, len(records))
        if len(records) == 1 and not is_lines and not reader.is_array and next(blocks, None) is None:
            _refuse_wrapped(file, records[0])
    paths = json_values.paths(records)
    if len(paths) > MAX_COLUMNS:
        raise InputError(f"{file} has over {MAX_COLUMNS:,} different keys. Give all rows the same ones.")
    for names, are_objects in ((reader.columns, False), (reader.objects, True)):
        names += {fold(_name(path)): _name(path) for path in paths if paths[path] == are_objects}.values()
    leaves = set(map(fold, reader.columns))
    reader.objects = [name for name in reader.objects if fold(name) not in leaves]
    return reader


def inner_rows(file: str, opener: Opener, field: str) -> Opener:
    """Opens the array that the one object in `file` holds under the key `field`. The file is read whole."""
    with opener() as stream:
        data = stream.read(MAX_WRAPPED_BYTES + 1)
    if len(data) > MAX_WRAPPED_BYTES:
        raise InputError(f"{file} is one object of over {MAX_WRAPPED_BYTES >> 20} MB. Write its rows as JSON Lines.")
    try:
        rows = DECODER.decode(data.decode("utf-8-sig"))[field]
        if type(rows) is not list:
            raise TypeError("it is no array")
        array = json_values.SURROGATE.sub(lambda half: f"\\u{ord(half[0]):x}", json_values.text(rows)).encode()
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is no JSON object with its rows under {field!r} ({error!r:.100}).") from None
    return lambda: io.BytesIO(array)


def _refuse_wrapped(file: str, record: dict[str, Any]) -> None:
    """COCO, SQuAD and pandas' `to_json` put a whole table inside one object, which must not become one row."""
    has_rows = any(type(value) is list and value and type(value[0]) in (dict, list) for value in record.values())
    if has_rows or json_values.kinds(list(record.values())) <= {dict, list}:
        raise InputError(
            f"{file} is one object, with the keys {', '.join(list(record)[:5])}, and not a table. {_FORMS}, as pandas "
            "writes with orient='records'. If it is one row, name the file .jsonl."
        )


def _name(path: Path) -> str:
    return ".".join(key.strip() for key in path)


def _after_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at
