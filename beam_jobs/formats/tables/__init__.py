"""Streams CSV, TSV, JSON Lines and Parquet as batches of Arrow columns, in flat memory."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO

from beam_jobs.formats import compression
from beam_jobs.formats.tables import delimited, json_lines, parquet
from beam_jobs.formats.tables.batch import Batch, fold
from prebatch import storage
from prebatch.errors import InputError, unknown

__all__ = ["Batch", "Table", "fold", "is_table_name", "open_table"]

Opener = Callable[[], AbstractContextManager[BinaryIO]]

_JSON_SUFFIXES = {"jsonl", "ndjson", "json"}
_HEAD_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Table:
    """A file whose header has been read. Column names match in any letter case."""

    file: str
    columns: list[str]
    open: Opener
    format: str
    layout: delimited.Layout | None = None
    likely: Sequence[str] = ()

    @functools.cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, column in enumerate(self.columns):
            places.setdefault(fold(column), []).append(place)
        return places

    def has(self, name: str) -> bool:
        return fold(name) in self._places

    def place(self, name: str) -> int:
        places = self._places.get(fold(name), [])
        if len(places) > 1:
            places = [place for place in places if self.columns[place] == name] or places
        if len(places) > 1:
            raise InputError(f"{self.file} has {len(places)} columns named {name!r}. Rename all but one.")
        if not places:
            header = ", ".join(column[:30] for column in self.columns[:12])
            raise InputError(f"{self.file} (header: {header}): {unknown('column', name, self.columns)}")
        return places[0]

    def batches(self, names: Iterable[str]) -> Generator[Batch]:
        """Yields the named columns, under the names as given here."""
        places = {name: self.place(name) for name in names}
        columns = {name: self.columns[place] for name, place in places.items()}
        with self.open() as stream:
            if self.layout:
                batches = delimited.read(self.file, stream, self.layout, places)
            elif self.format == "parquet":
                batches = parquet.read(self.file, stream, columns)
            else:
                batches = json_lines.read(self.file, stream, columns, [n for n in self.likely if not self.has(n)])
            for batch in batches:
                if isinstance(stream, compression.Stream) and stream.compression != "none":
                    batch.position = stream.position
                yield batch


def open_table(
    file: str,
    required: Sequence[str] = (),
    *,
    likely: Sequence[str] = (),
    header: Sequence[str] | None = None,
    separator: str | None = None,
    quoted: bool = True,
    opener: Opener | None = None,
) -> Table:
    """Reads the start of a table and checks that it has the `required` columns.

    `likely` names help to find the header below a title. `header` names the columns of a CSV or TSV file
    that has no header row. With an `opener`, `file` is only a name, such as that of an archive's member.
    """
    opener = opener or functools.partial(compression.open_stream, file)
    suffixes = _suffixes(file)
    with opener() as stream:
        head = stream.read(_HEAD_BYTES)
    if head.startswith(parquet.MAGIC + b"\x15") or "parquet" in suffixes:
        with opener() as stream:
            table = Table(file, parquet.column_names(file, stream), opener, "parquet")
    elif suffixes & _JSON_SUFFIXES or (head.lstrip().startswith(b'{"') and not suffixes & {"csv", "tsv"}):
        with opener() as stream:
            table = Table(file, json_lines.column_names(file, stream), opener, "jsonl", likely=likely)
    else:
        separators = separator or ("\t" if "tsv" in suffixes else "") + delimited.SEPARATORS
        if header:
            layout = delimited.without_header(file, head, header, separators, quoted)
        else:
            layout = delimited.find_header(file, head, [*required, *likely], separators, quoted)
        table = Table(file, layout.columns, opener, "delimited", layout)
    for name in required:
        table.place(name)
    return table


def is_table_name(file: str) -> bool:
    """Whether a file found in a folder is a table, and not a note, a checksum or a marker."""
    known = _suffixes(file) & {"csv", "tsv", "jsonl", "ndjson", "parquet"}
    return bool(known) and not storage.name(file).startswith((".", "_"))


def _suffixes(file: str) -> set[str]:
    """`a.csv.gz` has two, and `a.csv-00000-of-00002` has `csv`."""
    return {suffix.partition("-")[0] for suffix in storage.name(file).lower().split(".")[1:][-2:]}
