"""Columns of images, sounds and other files: their own bytes, or paths that start at the table's folder."""

import itertools
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_jobs import cutting
from beam_jobs.formats.archives import Member
from beam_jobs.formats.tables import Batch, Table, TableRange
from beam_jobs.formats.tables.batch import Mark, flags, is_binary, is_file
from beam_jobs.source import Example, Record, Rows
from beam_jobs.sources.tables import linked_files
from beam_jobs.sources.tables.table_cutter import TableCutter
from prebatch import storage
from prebatch.errors import BadRecordError
from prebatch.storage import FileInfo
from prebatch.writer.rows import from_table, to_examples
from transforms.images import Decoding

UNDECODED = "bytes"  # In place of a role, for a file that is stored as it is.

_PATH = "/path"  # Ends the name under which an image's path travels beside its bytes.


class Linked(NamedTuple):
    """What the paths of one table lead to."""

    cut: list[tuple[TableRange, int]]  # Shares of rows, with the size of their files.
    files: list[FileInfo]
    zips: list[FileInfo]
    members: set[Member]  # Of the zips.
    folders: set[str]  # Those of the main column's paths, as `places` gives them.


def plan(table: Table, columns: Sequence[str], main: str, zips: Sequence[FileInfo]) -> Linked:
    """Reads through the paths of the files to store, in `columns`, and those in `main`. `zips` may hold the files."""
    finder, sizes, marks = linked_files.Finder(table.file, zips), [0], [Mark()]
    folders = set[str]()
    for batch in table.batches([main, *columns]):
        for paths in zip(*(cells_of(batch, column)[1].to_pylist() for column in columns), strict=True):
            known = (finder.size_of(linked_files.resolve(table.file, path)) for path in paths if path)
            sizes.append(max(sum(filter(None, known)), 1))
        folders.update(posixpath.dirname(path) for path in places(batch, main, sorted(finder.zips)) if path)
        marks.append(batch.end)
    ends, indices = np.cumsum(sizes), np.array([mark.index for mark in marks])
    step = cutting.task_bytes(int(ends[-1]), cutting.LEAST_BYTES * TableCutter.costliness)
    cuts = np.unique(np.append(np.searchsorted(ends, np.arange(0, ends[-1], step)), len(sizes) - 1)).tolist()
    shares = [
        (TableRange(first, stop, marks[indices.searchsorted(first, "right") - 1]), int(ends[stop] - ends[first]))
        for first, stop in itertools.pairwise(cuts)
    ]
    return Linked(shares, sorted(finder.files), sorted(finder.zips), finder.members, folders)


def places(batch: Batch, column: str, zips: Sequence[FileInfo]) -> list[str]:
    """Each row's path: from the table's folder, as `./a.png`, if it lies below that. Empty where there is none."""
    above = storage.parent(batch.file) + "/"

    def place(path: str) -> str:
        url = linked_files.unpacked_url(linked_files.resolve(batch.file, path), zips)
        return f"./{url.removeprefix(above)}" if url.startswith(above) else url

    return [path and place(path) for path in cells_of(batch, column)[1].to_pylist()]


def convert(batch: Batch, name: str, column: str) -> dict[str, pa.Array]:
    data, paths = cells_of(batch, column)
    batch.note_missing(column, flags(pc.equal(pc.binary_length(data), 0)) & flags(pc.equal(paths, "")))
    return {name: data, name + _PATH: paths}


def records(rows: Rows, roles: Mapping[str, str], zips: Sequence[FileInfo]) -> Iterator[Record]:
    """`roles` says whether each stored column is an image, a mask, depth or `UNDECODED`."""
    for example in to_examples(from_table(rows.table)):
        paths = {name: example.pop(name + _PATH) for name in roles}
        size = sum(len(example[name]) for name in roles)
        urls = {name: linked_files.resolve(rows.file, paths[name]) for name in roles if not example[name]}
        file = urls.get(next(iter(roles)), rows.file)
        yield Record(rows.split, example.pop("key"), file, (example | urls, roles, zips), size, rows.position)


def decode(record: Record, *, decoding: Decoding) -> Example:
    example, roles, zips = record.payload
    decoded: dict[str, Any] = {}
    for name, role in roles.items():
        try:
            data = linked_files.fetch(example[name], zips) if isinstance(example[name], str) else example[name]
            if role == UNDECODED:
                decoded[name] = data
                continue
            pixels = decoding.rgb(data) if role == "image" else decoding.stored(data)
        except BadRecordError as error:
            raise BadRecordError(f"column {name!r}: {error}" if len(roles) > 1 else str(error)) from None
        decoded[name] = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
    return example | decoded


def cells_of(batch: Batch, column: str) -> tuple[pa.Array, pa.Array]:
    """Each image's bytes and its path, empty where there are none."""
    cells = batch.columns[column]
    if is_file(cells.type):
        data, paths = pc.struct_field(cells, "bytes"), pc.struct_field(cells, "path")
    elif is_binary(cells.type):
        data, paths = cells, pa.nulls(len(cells))
    else:
        data, paths = pa.nulls(len(cells)), batch.words(column, required=False)
    data = data.cast(pa.binary())
    return data.fill_null(b"") if data.null_count else data, paths.cast(pa.string()).fill_null("")
