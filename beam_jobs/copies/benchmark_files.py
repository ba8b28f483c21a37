"""Reads the files that `decontaminate` names. Only their words matter, so JSON and CSV may have any layout."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from beam_jobs import inputs
from beam_jobs.copies.benchmarks import SUFFIX, Grams
from beam_jobs.formats import compression, tables
from beam_jobs.formats.tables.batch import has_bytes
from beam_jobs.recipe.keys import SPLIT_PREFIX
from prebatch import storage
from prebatch.errors import InputError
from prebatch.iterables import batched
from prebatch.storage import FileInfo

_MAX_TEXT_BYTES = 512 << 20
_ROWS_AT_ONCE = 1024
_NOT_SPACE = re.compile(r"\S")


def files_of(named: Sequence[str]) -> list[FileInfo]:
    """The files among what `decontaminate` names."""
    files = []
    for url in named:
        if url.startswith(SPLIT_PREFIX):
            continue
        if not (own := inputs.find_files(url, may_be_absent=True)):
            raise InputError(
                f"`decontaminate` names {url}, where there is no file. For a split of the input, write "
                f"{SPLIT_PREFIX}{storage.name(url)}."
            )
        files += own
    return files


def of_file(url: str) -> Iterator[Grams]:
    """A row of a table is one text, with the strings of all its columns. Any other file is one text."""
    if url.endswith(SUFFIX):
        yield Grams.read(url)
        return
    for some in batched(_rows(url), _ROWS_AT_ONCE):
        names = [f"{url}, row {number}" if number else url for number, _ in some]
        yield Grams.of_texts(names, [" ".join(strings_in(row)).encode(errors="replace") for _, row in some])


def strings_in(value: Any) -> Iterator[str]:
    """Those of a value as JSON has them, without the names of fields."""
    waiting = [value]
    while waiting:
        one = waiting.pop()
        if isinstance(one, dict | list):
            waiting += reversed(one.values() if isinstance(one, dict) else one)
        elif isinstance(one, str):
            yield one


def _rows(url: str) -> Iterator[tuple[int, Any]]:
    """Each with its number, from 1. A file that has no rows is number 0."""
    kind = tables.format_of(url)
    if kind in ("parquet", "arrow"):
        return enumerate(_typed_rows(url), 1)
    text = _text_of(url)
    if kind in ("json", "jsonl"):
        return _json_rows(url, text)
    if kind in ("csv", "tsv"):
        return enumerate(_csv_rows(url, text, kind), 1)
    return iter([(0, text)])


def _typed_rows(url: str) -> Iterator[list[Any]]:
    table = tables.open_table(url)
    kinds = {name: table.type(name) for name in table.columns}
    names = [name for name, kind in kinds.items() if not (kind and has_bytes(kind))]
    for batch in table.batches(names):
        yield from map(list, zip(*(batch.columns[name].to_pylist() for name in names), strict=True))


def _csv_rows(url: str, text: str, kind: str) -> Iterator[list[str]]:
    """A header is a row like any other. Separators are no words, so a wrong one loses none."""
    try:
        yield from csv.reader(io.StringIO(text, newline=""), "excel-tab" if kind == "tsv" else "excel")
    except csv.Error as error:
        raise InputError(f"{url} cannot be read as CSV: {error}. Save it as JSON Lines or Parquet.") from None


def _json_rows(url: str, text: str) -> Iterator[tuple[int, Any]]:
    """The items of a file that is one list, or else the values that follow each other in it."""
    decoder = json.JSONDecoder()
    values = []
    end = 0
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{url}, which `decontaminate` names, is not valid JSON: {error}.") from None
    return enumerate(values[0] if len(values) == 1 and isinstance(values[0], list) else values, 1)


def _text_of(url: str) -> str:
    with compression.open_stream(url) as stream:
        data = stream.read(_MAX_TEXT_BYTES + 1)
    if len(data) > _MAX_TEXT_BYTES:
        raise InputError(
            f"{url}, which `decontaminate` names, is over the limit of 512 MiB for a file of text. Split it."
        )
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(
            f"{url}, which `decontaminate` names, is neither a table nor UTF-8 text. Save it as one, or name the "
            "other files with a glob."
        ) from None
