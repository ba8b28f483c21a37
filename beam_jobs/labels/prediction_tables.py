"""Reads a table of predictions, `key,label[,confidence]`: one file, or a folder of part files."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from beam_jobs import inputs
from beam_jobs.formats.tables import Table, is_table_name, open_table
from beam_jobs.labels.classes import ClassNumbers, Spelling
from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo

SCHEMA = pa.schema({"key": pa.string(), "label": pa.int32(), "confidence": pa.float32()})

# The last two say which is meant where class names are themselves numbers.
_LABEL_COLUMNS: dict[str, Spelling] = {"label": "auto", "label_name": "names", "label_number": "numbers"}
_IF_AMBIGUOUS = "Rename the column to label_name or label_number"


def files(url: str) -> list[FileInfo]:
    """The file, or the folder's parts in order."""
    parts = inputs.find_files(url, lambda file: file.size > 0 and _is_part(storage.name(file.url)))
    if not parts:
        raise InputError(f"{url} holds no prediction table: no CSV, TSV, JSON Lines or Parquet file.")
    return parts


def check(url: str) -> bool:
    """Reads only the start of each part. Returns whether there is a confidence column."""
    tables = [_open(file.url)[0] for file in files(url)]
    lacking = [table.file for table in tables if not table.has("confidence")]
    if 0 < len(lacking) < len(tables):
        raise InputError(f"{lacking[0]} has no confidence column, though other parts of {url} have one.")
    return not lacking


def read(url: str, classes: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    """Yields batches of `SCHEMA`. Confidence is NaN where the table has no such column."""
    for file in files(url):
        table, label = _open(file.url)
        numbers = ClassNumbers(classes, _LABEL_COLUMNS[label], _IF_AMBIGUOUS)
        has_confidence = table.has("confidence")
        for batch in table.batches(["key", label] + ["confidence"] * has_confidence):
            keys, labels = batch.words("key"), numbers.of(batch, label)
            confidence = batch.numbers("confidence") if has_confidence else np.full(len(batch), np.nan, "f4")
            batch.note_bad("confidence", (confidence < 0) | (confidence > 1), "is outside 0 to 1")
            batch.raise_first_problem()
            yield pa.record_batch([keys, labels, confidence], schema=SCHEMA)


def _is_part(name: str) -> bool:
    return is_table_name(name) or (name.startswith("part-") and not name.endswith((".crc", ".partial")))


def _open(file: str) -> tuple[Table, str]:
    table = open_table(file, ["key"], likely=[*_LABEL_COLUMNS, "confidence"])
    label = next((name for name in _LABEL_COLUMNS if table.has(name)), "label")
    table.place(label)
    return table, label
