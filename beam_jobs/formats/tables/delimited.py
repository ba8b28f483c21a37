"""CSV and TSV. Arrow parses blocks of whole rows, once their quoting is known to be sound.

Left alone, Arrow accepts a quote that is never closed, and quietly joins the rows after it into one cell.
"""

import codecs
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from beam_jobs.formats.tables.batch import BLOCK_BYTES, MAX_ROW_BYTES, Batch, flags, fold, not_utf8
from prebatch.errors import InputError

SEPARATORS = ",\t;|"
_HEADER_WITHIN_ROWS = 50
_QUOTED = rb'"(?:[^"]++|"")*+"'


@dataclasses.dataclass(frozen=True)
class Layout:
    columns: list[str]
    separator: str
    quoted: bool
    padded: bool = False  # Spaces follow each separator, and are no part of the cells.
    start: int = 0  # The first byte after the header.
    rows_before: int = 0


def find_header(file: str, head: bytes, likely: Sequence[str], separators: str, quoted: bool) -> Layout:
    """The header is the row with the most `likely` names, or else the first as wide as those below it."""
    mark, text = _decode_head(file, head)
    wanted = {fold(name) for name in likely}
    best: tuple[tuple[int, ...], Layout] | None = None
    for separator in separators:
        rows = list(_first_rows(text, separator, quoted))
        for at, (number, cells, end) in enumerate(rows):
            names = [cell.strip() for cell in cells]
            below = [len(row[1]) == len(cells) for row in rows[at + 1 : at + 4]]
            is_table = sum(map(bool, names)) > 1 and all(below)
            found = len(wanted & set(map(fold, names)))
            # The fewer names there are to go by, the less may be passed over, since it could be data.
            widest_above = max((sum(map(bool, row[1])) for row in rows[:at]), default=0)
            if found < 2 and widest_above > max(sum(map(bool, names)) - 1 if found else 1, 1):
                continue
            if not found and at and number == rows[at - 1][0] + 1 and len(rows[at - 1][1]) != len(cells):
                continue  # With no blank row between them, the row above is the header of one column.
            score = (found, is_table, -at, len(cells) * is_table)
            if best is None or score > best[0]:
                padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                if padded and quoted:
                    names = [name.strip('"') for name in names]
                start = mark + len(text[:end].encode())
                best = score, Layout(names, separator, quoted, padded, start, number)
    if best is None:
        raise InputError(f"{file} has no header row. It is empty, or a quote at its start is never closed.")
    return best[1]


def without_header(file: str, head: bytes, columns: Sequence[str], separators: str, quoted: bool) -> Layout:
    """The separator is the first that gives a row of the right width. Rows above that one stay, and fail."""
    mark, text = _decode_head(file, head)
    for separator in separators:
        if any(len(cells) == len(columns) for _, cells, _ in _first_rows(text, separator, quoted)):
            return Layout(list(columns), separator, quoted, start=mark)
    return Layout(list(columns), separators[0], quoted, start=mark)


def _decode_head(file: str, head: bytes) -> tuple[int, str]:
    """The length of the byte-order mark, and the text after it."""
    body = head.removeprefix(codecs.BOM_UTF8)
    try:
        return len(head) - len(body), codecs.getincrementaldecoder("utf-8")().decode(body)
    except UnicodeDecodeError as error:
        raise not_utf8(file, f"line {len(body[: error.start + 1].splitlines())}") from None


def _first_rows(text: str, separator: str, quoted: bool) -> Iterator[tuple[int, list[str], int]]:
    """The number, cells and end of the first rows that are not blank."""
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
    try:
        for number, cells in enumerate(itertools.islice(reader, _HEADER_WITHIN_ROWS), 1):
            if any(cell.strip() for cell in cells):
                yield number, cells, stream.tell()
    except csv.Error:  # A cell too long for this module, which Arrow will read.
        return


def read(file: str, stream: BinaryIO, layout: Layout, columns: Mapping[str, int]) -> Iterator[Batch]:
    """Yields the columns at the given places. Blank rows are no data, and are left out."""
    position = len(stream.read(layout.start))
    grammar = _Grammar(layout)
    rows_before, rest = layout.rows_before, b""
    while True:
        data = stream.read(max(BLOCK_BYTES, len(rest)))
        position += len(data)
        buffer = rest + (data or b"\n")
        end = grammar.whole_rows(buffer, final=not data)
        block, rest = buffer[:end], buffer[end:]
        if block:
            table, rows, count = _parse(file, grammar.unpad(block), layout, rows_before)
            rows_before += count
            if len(rows):
                cells = {name: table.column(place).combine_chunks() for name, place in columns.items()}
                yield Batch(file, cells, rows, position)
        if (rest and not data) or len(rest) > MAX_ROW_BYTES or grammar.is_broken(rest):
            raise InputError(
                f"{file}, row {rows_before + 1}: a cell opens a quote and does not end with one, "
                f"or the row is over {MAX_ROW_BYTES >> 20} MB. The file may be cut short. "
                "Write a quote inside a cell as two or, if quotes are plain text here, set `quoted: false`."
            )
        if not data:
            return


class _Grammar:
    """Finds where rows end in one pass, which skips from quote to quote."""

    def __init__(self, layout: Layout) -> None:
        separator, pad = re.escape(layout.separator.encode()), b" *+" * layout.padded
        plain = rb"[^%b\r\n]*+" % separator
        cell = rb'(?:%b|(?!")%b)' % (_QUOTED, plain) if layout.quoted else plain
        skip = rb'[^"]*' if layout.quoted else rb"(?s:.*)"
        leading = rb'(?:(?>[^"\r\n]*%b)|%b%b%b)*+' % (separator, pad, cell, separator)
        self._rows = re.compile(rb"(?:(?>%b[\r\n])|%b%b%b[\r\n])*+" % (skip, leading, pad, cell))
        self._broken = re.compile(rb"%b%b%b[^%b\r\n]" % (leading, pad, _QUOTED, separator))
        self._padding = re.compile(rb"%b(%b[%b\r\n])" % (pad, cell, separator))
        self._layout = layout

    def whole_rows(self, data: bytes, *, final: bool) -> int:
        """The length of the sound, complete rows that `data` starts with."""
        limit = len(data) - (not final and data.endswith(b"\r"))  # Its line feed may be still to come.
        match = self._rows.match(data, 0, limit)
        return match.end() if match else 0

    def is_broken(self, row: bytes) -> bool:
        """Whether more of this row would not help, because something follows a closing quote."""
        return self._layout.quoted and self._broken.match(row) is not None

    def unpad(self, block: bytes) -> bytes:
        return self._padding.sub(rb"\1", block) if self._layout.padded else block


def _parse(file: str, block: bytes, layout: Layout, rows_before: int) -> tuple[pa.Table, np.ndarray, int]:
    """The block's rows that are not blank, their numbers, and the count of all its rows."""
    try:
        block.decode()
    except UnicodeDecodeError as error:
        sound = block[: _Grammar(layout).whole_rows(block[: error.start], final=True)]
        count = _parse(file, sound, layout, rows_before)[2]
        raise not_utf8(file, f"row {rows_before + count + 1}") from None
    names = [str(place) for place in range(len(layout.columns))]
    uneven: list[pyarrow.csv.InvalidRow] = []

    def is_blank(row: pyarrow.csv.InvalidRow) -> bool:
        return not row.text.replace(layout.separator, "").strip()

    def on_uneven(row: pyarrow.csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    # The blank first row keeps Arrow from dropping a byte-order mark that starts a cell.
    table = pyarrow.csv.read_csv(
        pa.BufferReader(b"\n" + block),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 2, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=layout.separator,
            quote_char='"' if layout.quoted else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_uneven,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    for row in itertools.filterfalse(is_blank, uneven):
        raise InputError(
            f"{file}, row {rows_before + row.number - 1}: expected {row.expected_columns} cells, split at "
            f"{layout.separator!r}, but found {row.actual_columns}, in {row.text[:60]!r}. Remove the row if "
            "it is not data, and put quotes around a cell that holds the separator or a line break."
        )
    count = len(table) + len(uneven)
    rows = rows_before + np.delete(np.arange(count), [row.number - 1 for row in uneven])
    blank = np.arange(len(table))
    for column in table.columns:
        if len(blank):
            blank = blank[flags(pc.equal(pc.utf8_trim_whitespace(column.chunk(0).take(blank)), ""))]
    kept = np.delete(np.arange(len(table)), blank)
    return (table.slice(1) if len(blank) == 1 else table.take(kept)), rows[kept], count - 1
