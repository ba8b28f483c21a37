"""Reads a table of predictions, `key,label[,confidence]`: one file, or a folder of part files."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_jobs import inputs
from beam_jobs.formats.tables import EmptyTableError, Table, is_table_name, open_table
from beam_jobs.labels import deciding
from beam_jobs.labels.classes import ClassNumbers, Spelling
from beam_jobs.recipe.settings import PseudoLabels
from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo
from prebatch.writer import pointers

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
    tables = [table for table, _ in _opened(url, url)]
    lacking = [table.file for table in tables if not table.has("confidence")]
    if 0 < len(lacking) < len(tables):
        raise InputError(f"{lacking[0]} has no confidence column, though other parts of {url} have one.")
    return not lacking


def read(url: str, classes: Sequence[str] | None, root: str | None = None) -> Iterator[pa.RecordBatch]:
    """Yields batches of `SCHEMA`. Confidence is NaN where there is none. `root` is the whole, if `url` is a part."""
    for table, label in _opened(url, root or url):
        numbers = ClassNumbers(classes, _LABEL_COLUMNS[label], _IF_AMBIGUOUS)
        has_confidence = table.has("confidence")
        for batch in table.batches(["key", label, "confidence"] if has_confidence else ["key", label]):
            keys = batch.keys("key")
            labels = numbers.of(batch, label)
            confidence = batch.numbers("confidence") if has_confidence else np.full(len(batch), np.nan, "f4")
            batch.note_bad("confidence", (confidence < 0) | (confidence > 1), "is outside 0 to 1")
            batch.raise_first_problem()
            yield pa.record_batch([keys, labels, confidence], schema=SCHEMA)


def entries(url: str, pseudo: PseudoLabels, classes: Sequence[str] | None, seed: int) -> Iterator[np.ndarray]:
    """The predictions of a table, or of one of its parts, under the hashes of their keys."""
    kind = np.dtype([*pointers.HASHES, *deciding.predicted_fields(pseudo)])
    for batch in _of_teacher(url) if pseudo.teacher else read(url, classes, pseudo.table):
        yield filled(pointers.hashed(batch["key"], seed, kind), batch, pseudo)


def filled(hashed: np.ndarray, batch: pa.RecordBatch, pseudo: PseudoLabels) -> np.ndarray:
    hashed["prediction"] = batch.column(1)
    hashed["confidence"] = batch["confidence"]
    for name, _, shape in deciding.soft_fields(pseudo):
        hashed[name] = batch[name].flatten().to_numpy().reshape(-1, *shape)
    return hashed


def _of_teacher(url: str) -> Iterator[pa.RecordBatch]:
    for file in files(url):
        with storage.open_read(file.url) as stream:
            yield from pq.ParquetFile(stream).iter_batches()


def _is_part(name: str) -> bool:
    return is_table_name(name) or (name.startswith("part-") and not name.endswith((".crc", ".partial")))


def _opened(url: str, root: str) -> Iterator[tuple[Table, str]]:
    """Each part with the name of its label column."""
    for file in files(url):
        try:
            table = open_table(file.url, ["key"], likely=[*_LABEL_COLUMNS, "confidence"], root=root)
        except EmptyTableError:
            if file.url == root:
                raise
            continue
        label = next((name for name in _LABEL_COLUMNS if table.has(name)), "label")
        table.place(label)
        yield table, label
