"""CSV and TSV. Arrow parses blocks of whole rows, once their quoting is known to be sound.

Left alone, Arrow accepts a quote that is never closed, and quietly joins the rows after it into one cell.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from beam_jobs.formats.tables.batch import MAX_ROW_BYTES, Batch, Mark, flags, not_utf8
from beam_jobs.formats.tables.dialects import Dialect, find_header, without_header
from beam_jobs.formats.tables.reader import Opener, Reader, block_bytes, more, position_in, skip_to
from prebatch.errors import InputError

SEPARATORS = ",\t;|"
HEAD_BYTES = 1 << 20

_QUOTED = rb'"(?:[^"]++|"")*+"'


@dataclasses.dataclass(kw_only=True)
class Delimited(Reader):
    dialect: Dialect
    doubts_quotes: bool  # Many TSV files have no quoting, and nothing in them says so.

    def read(self, places: Mapping[str, int], start: Mark) -> Iterator[Batch]:
        """Blank rows are no data, and are left out."""
        dialect, grammar, rest = self.dialect, _Grammar(self.dialect), b""
        end = start if start.byte else Mark(0, dialect.start, dialect.rows_before)
        with self.open() as stream:
            skip_to(stream, end.byte)
            while True:
                data = more(stream, block_bytes(len(self.columns)), len(rest))
                buffer = rest + (data or b"\n")
                size = grammar.whole_rows(buffer, final=not data)
                block, rest = buffer[:size], buffer[size:]
                del buffer
                if block:
                    table, rows, count = _parse(self.file, grammar.unpad(block), dialect, end.row)
                    if self.doubts_quotes and b'"' in block:
                        _refuse_joined_rows(self.file, table, rows)
                    first, end = end.index, Mark(end.index + len(rows), end.byte + size, end.row + count)
                    if len(rows):
                        cells = {name: table.column(place).combine_chunks() for name, place in places.items()}
                        yield Batch(self.file, cells, rows, position_in(stream, end), first, end)
                if (rest and not data) or len(rest) > MAX_ROW_BYTES or grammar.is_broken(rest):
                    raise _unended(self.file, end.row + 1, rest)
                if not data:
                    return


def opened(
    file: str,
    opener: Opener,
    head: bytes,
    header: Sequence[str] | None,
    likely: Sequence[str],
    separators: str,
    quoted: bool | None,
) -> Delimited:
    """Unless `quoted` says, quotes are read as in CSV."""
    if len(head) == HEAD_BYTES:
        head = head[: max(head.rfind(b"\n"), head.rfind(b"\r", 0, -1)) + 1]
        if not head and not header:
            raise InputError(f"{file} has no header row: its first line is over {HEAD_BYTES >> 20} MB.")
    if header:
        dialect = without_header(file, head, header, separators, quoted is not False)
    else:
        dialect = find_header(file, head, likely, separators, quoted is not False)
    doubts_quotes = quoted is None and dialect.separator == "\t"
    return Delimited(file, opener, dialect.columns, dialect=dialect, doubts_quotes=doubts_quotes)


def _unended(file: str, row: int, rest: bytes) -> InputError:
    if b'"' not in rest:
        return InputError(f"{file}, row {row} is over {MAX_ROW_BYTES >> 20} MB. Shorten it, or remove it.")
    return InputError(
        f"{file}, row {row}: a cell opens a quote and does not end with one, "
        f"or the row is over {MAX_ROW_BYTES >> 20} MB. The file may be cut short. "
        "Write a quote inside a cell as two or, if quotes are plain text here, set `quoted: false`."
    )


def _refuse_joined_rows(file: str, table: pa.Table, rows: np.ndarray) -> None:
    """A text that starts with a quote and a later one that ends with one make one cell of all between them."""
    suspects = np.zeros(len(table), bool)
    for column in table.columns:
        breaks = pc.or_(pc.match_substring(column, "\n"), pc.match_substring(column, "\r"))
        suspects |= flags(pc.and_(breaks, pc.match_substring(column, "\t")) if table.num_columns > 1 else breaks)
    for index in np.flatnonzero(suspects).tolist():
        lines = re.split("[\r\n]+", "\t".join(column[index].as_py() for column in table.columns))
        if all(line.count("\t") == table.num_columns - 1 for line in lines):
            raise InputError(
                f"{file}, row {rows[index]}: quotes join {len(lines)} lines into one row, but each line is a whole "
                "row as well. Set `quoted: false` if quotes are plain text here, or else `quoted: true`."
            )


class _Grammar:
    """Finds where rows end in one pass, which skips from quote to quote."""

    def __init__(self, dialect: Dialect) -> None:
        separator, pad = re.escape(dialect.separator.encode()), b" *+" * dialect.padded
        plain = rb"[^%b\r\n]*+" % separator
        cell = rb'(?:%b|(?!")%b)' % (_QUOTED, plain) if dialect.quoted else plain
        leading = rb'(?:(?>[^"\r\n]*%b)|%b%b%b)*+' % (separator, pad, cell, separator)
        self._rows = re.compile(rb'(?:(?>[^"]*[\r\n])|%b%b%b[\r\n])*+' % (leading, pad, cell))
        self._broken = re.compile(rb"%b%b%b[^%b\r\n]" % (leading, pad, _QUOTED, separator))
        self._padding = re.compile(rb"%b(%b[%b\r\n])" % (pad, cell, separator))
        self._dialect = dialect

    def whole_rows(self, data: bytes, *, final: bool) -> int:
        """The length of the sound, complete rows that `data` starts with."""
        limit = len(data) - (not final and data.endswith(b"\r"))  # Its line feed may be still to come.
        if not self._dialect.quoted or b'"' not in data:
            return max(data.rfind(b"\n", 0, limit), data.rfind(b"\r", 0, limit)) + 1
        match = self._rows.match(data, 0, limit)
        return match.end() if match else 0

    def is_broken(self, row: bytes) -> bool:
        """Whether more of this row would not help, because something follows a closing quote."""
        return self._dialect.quoted and b'"' in row and self._broken.match(row) is not None

    def unpad(self, block: bytes) -> bytes:
        return self._padding.sub(rb"\1", block) if self._dialect.padded else block


def _parse(file: str, block: bytes, dialect: Dialect, rows_before: int) -> tuple[pa.Table, np.ndarray, int]:
    """The block's rows that are not blank, their numbers, and the count of all its rows."""
    try:
        block.decode()
    except UnicodeDecodeError as error:
        sound = block[: _Grammar(dialect).whole_rows(block[: error.start], final=True)]
        count = _parse(file, sound, dialect, rows_before)[2]
        raise not_utf8(file, f"row {rows_before + count + 1}") from None
    names = [str(place) for place in range(len(dialect.columns))]
    uneven: list[pyarrow.csv.InvalidRow] = []

    def is_blank(row: pyarrow.csv.InvalidRow) -> bool:
        return not row.text.replace(dialect.separator, "").strip()

    def on_uneven(row: pyarrow.csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    # The blank first row keeps Arrow from dropping a byte-order mark that starts a cell.
    table = pyarrow.csv.read_csv(
        pa.BufferReader(b"\n" + block),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 2, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.separator,
            quote_char='"' if dialect.quoted else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_uneven,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    for row in itertools.filterfalse(is_blank, uneven):
        raise InputError(
            f"{file}, row {rows_before + row.number - 1}: expected {row.expected_columns} cells, split at "
            f"{dialect.separator!r}, but found {row.actual_columns}, in {row.text[:60]!r}. Remove the row if "
            "it is not data, and put quotes around a cell that holds the separator or a line break."
            + " If quotes are plain text here, set `quoted: false`."
            * (dialect.quoted and '"' in row.text)
        )
    count = len(table) + len(uneven)
    rows = rows_before + np.delete(np.arange(count), [row.number - 1 for row in uneven])
    blank = np.arange(len(table))
    for column in table.columns:
        if len(blank):
            blank = blank[flags(pc.equal(pc.utf8_trim_whitespace(column.chunk(0).take(blank)), ""))]
    kept = np.delete(np.arange(len(table)), blank)
    return (table.slice(1) if len(blank) == 1 else table.take(kept)), rows[kept], count - 1
