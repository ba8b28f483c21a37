"""Tables with a column of image paths, which start at the table's own folder."""

import itertools
import posixpath
from collections.abc import Iterator

import numpy as np

from beam_jobs.formats.tables import Table
from beam_jobs.source import Example, Record, Rows
from prebatch import storage
from prebatch.errors import BadRecordError
from prebatch.storage import FileInfo
from prebatch.writer.rows import from_table, to_examples
from transforms import images

_UNIT_BYTES = 64 << 20
# Every unit parses the table up to its own rows, so their number is bounded.
_MAX_UNITS = 512


def plan(table: Table, column: str) -> tuple[list[tuple[list[int], int]], list[FileInfo]]:
    """Ranges of rows with the size of their images, and the images. Listing folders spares a request each."""
    folders: dict[str, dict[str, FileInfo]] = {}
    found: list[FileInfo | None] = []
    for batch in table.batches([column]):
        for path in batch.words(column).to_pylist():
            url = _resolve(table.file, path)
            if (folder := storage.parent(url)) not in folders:
                folders[folder] = {file.url: file for file in storage.walk(folder, depth=1)}
            found.append(folders[folder].get(url))
    ends = np.cumsum([0] + [max(file.size, 1) if file else 1 for file in found])
    step = max(_UNIT_BYTES, ends[-1] // _MAX_UNITS)
    cuts = np.unique(np.append(np.searchsorted(ends, np.arange(0, ends[-1], step)), len(found))).tolist()
    ranges = [([first, stop], int(ends[stop] - ends[first])) for first, stop in itertools.pairwise(cuts)]
    return ranges, [file for file in found if file]


def records(rows: Rows, position: int) -> Iterator[Record]:
    for example in to_examples(from_table(rows.table)):
        key, url = example.pop("key"), _resolve(rows.file, example.pop("image"))
        yield Record(rows.split, key, url, example, position=position)


def decode(record: Record) -> Example:
    try:
        data = storage.read(record.file, 0, images.MAX_FILE_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise BadRecordError("there is no such image. Paths in a table start at its own folder") from None
    if len(data) > images.MAX_FILE_BYTES:
        raise BadRecordError(images.TOO_LARGE)
    return {**record.payload, "image": images.decode_rgb(data)}


def _resolve(table: str, path: str) -> str:
    path = path.replace("\\", "/").replace("\0", "\\0").removeprefix("file://")
    url = storage.join(storage.parent(table), path) if storage.is_local(path) else path
    scheme, mark, rest = url.rpartition("://")
    return scheme + mark + posixpath.normpath(rest)
