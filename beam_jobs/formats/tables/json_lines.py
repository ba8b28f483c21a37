"""JSON Lines, with numbers kept as written.

Arrow's own reader settles a type per block: it turns long ids into floats and date-like text into times.
"""

import codecs
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from beam_jobs.formats.tables.batch import BLOCK_BYTES, MAX_ROW_BYTES, Batch, fold, not_utf8
from prebatch.errors import InputError


def column_names(file: str, stream: BinaryIO) -> list[str]:
    """The keys that occur in the first block."""
    for records, _, _ in _blocks(file, stream):
        keys = dict.fromkeys(key for record in records for key in record)
        return list({fold(key): key.strip() for key in keys}.values())
    raise InputError(f"{file} is empty.")


def read(file: str, stream: BinaryIO, columns: Mapping[str, str], absent: Collection[str]) -> Iterator[Batch]:
    """`absent` names columns that matter and that the first block lacks, so they must not turn up later."""
    for records, rows, position in _blocks(file, stream):
        spellings: dict[str, list[str]] = {}
        for key in sorted(set().union(*records)):
            spellings.setdefault(fold(key), []).append(key)
        for key in (key for name in absent for key in spellings.get(fold(name), ())):
            row = next(row for row, record in zip(rows, records, strict=True) if key in record)
            raise InputError(f"{file}: the key {key!r} first occurs in row {row}. Give it in the first row too.")
        cells = {}
        for name, column in columns.items():
            first, *others = spellings.get(fold(column), [column])
            values = [record.get(first) for record in records]
            for key in others:
                if any(value is not None and key in record for record, value in zip(records, values, strict=True)):
                    raise InputError(f"{file} has records with two keys named like {key!r}. Rename one.")
                values = [record.get(key, value) for record, value in zip(records, values, strict=True)]
            cells[name] = _to_arrow(file, column, values, rows)
        yield Batch(file, cells, np.array(rows), position)


def _blocks(file: str, stream: BinaryIO) -> Iterator[tuple[list[dict[str, Any]], list[int], int]]:
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
    records: list[dict[str, Any]] = []
    rows: list[int] = []
    position = block_start = 0
    for row, line in enumerate(iter(lambda: stream.readline(MAX_ROW_BYTES + 1), b""), 1):
        position += len(line)
        if len(line) > MAX_ROW_BYTES:
            raise InputError(f"{file}, row {row} is over {MAX_ROW_BYTES >> 20} MB. Write one object a line.")
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if not line:
            continue
        try:
            record = decode(line.decode())
        except UnicodeDecodeError:
            raise not_utf8(file, f"row {row}") from None
        except json.JSONDecodeError as error:
            raise _not_an_object(file, row, line, f"{error.msg} at character {error.colno}") from None
        except RecursionError:
            raise _not_an_object(file, row, line, "it is nested too deeply") from None
        if not isinstance(record, dict):
            raise _not_an_object(file, row, line, "it is an array or a single value")
        records.append(record)
        rows.append(row)
        if position - block_start >= BLOCK_BYTES:
            yield records, rows, position
            records, rows, block_start = [], [], position
    if records:
        yield records, rows, position


def _not_an_object(file: str, row: int, line: bytes, why: str) -> InputError:
    return InputError(
        f"{file}, row {row}: {line[:40].decode(errors='replace')!r} is not one JSON object ({why}). "
        "JSON Lines has one whole object on each line, ended by a line feed."
    )


def _to_arrow(file: str, column: str, values: list[Any], rows: list[int]) -> pa.Array:
    """Strings or, if any cell is a list, lists of strings."""
    try:
        return pa.array(values, pa.string())
    except (pa.ArrowException, UnicodeError):
        has_lists = any(isinstance(value, list) for value in values)

    def text(value: Any, row: int) -> str | None:
        if isinstance(value, dict | list):
            raise InputError(f"{file}, row {row}: column {column!r} is nested. Leave it out with `columns`.")
        try:
            return None if value is None else json.dumps(value) if isinstance(value, bool) else _whole(value)
        except UnicodeError:
            raise InputError(f"{file}, row {row}: column {column!r} has half of a \\u escape pair.") from None

    def cell(value: Any, row: int) -> Any:
        if value is None or not has_lists:
            return text(value, row)
        return [text(item, row) for item in (value if isinstance(value, list) else [value])]

    return pa.array(list(map(cell, values, rows)), pa.list_(pa.string()) if has_lists else pa.string())


def _whole(text: str) -> str:
    text.encode()
    return text
