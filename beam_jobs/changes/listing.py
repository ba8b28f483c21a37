"""`prebatch dropped`: lists the records that a dataset does not show, each with its reason."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_jobs.changes import keepers
from beam_jobs.copies import benchmarks
from beam_jobs.copies.benchmarks import CONTAMINATED, Quote
from prebatch import storage
from prebatch.errors import UsageError, unknown
from prebatch.format import manifest as manifests
from prebatch.format.columns import BYTES, as_rows
from prebatch.format.manifest import Manifest
from prebatch.table import fragments
from prebatch.table.files import Files
from prebatch.table.state import REMOVED, RowSet, State

_ROWS_AT_ONCE = 1 << 20  # Each such stretch of copies reads the stored digests and signatures once.
_DOCUMENTS_AT_ONCE = 1 << 14
QUARANTINED = "quarantined"


class DroppedRecord(NamedTuple):
    split: str
    key: str
    reason: str
    kept: str | None = None  # The key of the row that stayed in its place, if that is still stored.
    kept_split: str | None = None
    is_hidden: bool = False  # Still stored, so that another threshold or condition can show it again.
    file: str | None = None
    detail: str | None = None  # What is wrong with a quarantined record, or the words that a benchmark has too.
    benchmark: str | None = None  # For a contaminated text: a file and its row, or `split:NAME` with the row in `kept`.
    columns: dict[str, Any] | None = None  # Of a hidden document: those that hold a number or a text.


def dropped(
    dataset: str | os.PathLike[str], *, splits: Sequence[str] = (), version: int | None = None
) -> Iterator[DroppedRecord]:
    """The records that were filtered, quarantined, hidden or removed. `compact` takes removed ones off the list.

    Args:
        dataset: The dataset's folder or URL.
        splits: Whose records to list; by default, every split's.
        version: An earlier version of the dataset.

    Example:
        copies = {record.key: record.kept for record in dropped("built") if record.reason == "duplicate"}
    """
    root = storage.absolute(dataset)
    manifest = manifests.read(root, version)
    if not manifest.table:
        raise UsageError(
            f"{root} was written by an earlier release, which kept only the counts that `prebatch inspect` shows. "
            "Build it again to have its dropped records listed."
        )
    state = State.from_json(manifest.table)
    names = [splits] if isinstance(splits, str) else list(splits)
    for name in names:
        if name not in state.splits:
            raise unknown("split", name, state.splits)
    return _records(root, manifest, state, names)


def _records(root: str, manifest: Manifest, state: State, names: list[str]) -> Iterator[DroppedRecord]:
    files = Files(root, manifest, "")
    plans = [state.splits[name] for name in names or state.splits]
    for row_set in state.dropped:
        own = [plan for plan in plans if row_set.source in plan.sources]
        if own or not names:
            yield from _of_list(files, state, row_set, with_training=any(plan.is_training for plan in own))
    for row_set in state.stored:
        if any(plan.shows(row_set) for plan in plans):
            primary = [one for one in state.primary if one.source == row_set.source]
            is_repeat = row_set not in primary and any(plan.shows(one) for plan in plans for one in primary)
            yield from _of_hidden(files, state, row_set, is_repeat)


def _of_list(files: Files, state: State, row_set: RowSet, with_training: bool) -> Iterator[DroppedRecord]:
    is_removed = files.removed(row_set)
    is_listed = ~files.any_of(row_set, row_set.hidden.values())
    reader = files.reader(row_set.segment)
    quoted = benchmarks.QuotedRows(files, state)
    for places in _stretches(is_listed | is_removed):
        batch = reader.take(places, ["key", "reason", "file", "is_bad", "is_for_training"])
        kept = keepers.of_rows(files, state, row_set, places, batch["reason"])
        records = zip(places, kept, *batch.values(), strict=True)
        for place, keeper, key, reason, file, is_bad, is_for_training in records:
            if is_removed[place]:
                yield DroppedRecord(row_set.source, key, REMOVED)
            elif is_bad:
                yield DroppedRecord(row_set.source, key, QUARANTINED, file=file, detail=reason)
            elif reason == CONTAMINATED and "\n" in file:
                quote = Quote.from_text(file)
                keeper = (quoted.key_of(quote), quote.split)
                yield DroppedRecord(
                    row_set.source, key, reason, *keeper, detail=quote.words or None, benchmark=quote.place
                )
            elif with_training or not is_for_training:
                split = _training_split(state, row_set.source) if is_for_training else row_set.source
                yield DroppedRecord(split, key, reason, keeper[0], keeper[1], file=file or None)


def _of_hidden(files: Files, state: State, row_set: RowSet, is_repeat: bool) -> Iterator[DroppedRecord]:
    """With `is_repeat`, another row set has listed what is hidden for every split."""
    for reason, rows in files.by_reason(row_set).items():
        is_shared = any(reason in one.hidden for one in state.primary if one.source == row_set.source)
        if is_repeat and is_shared:
            continue
        split = row_set.source if is_shared else _training_split(state, row_set.source)
        for places in _stretches(rows):
            kept = keepers.of_rows(files, state, row_set, places, np.full(len(places), reason, object))
            described = _columns(files, row_set, places) if state.packs and reason != REMOVED else [None] * len(places)
            for key, keeper, columns in zip(files.keys(row_set, places), kept, described, strict=True):
                yield DroppedRecord(split, key, reason, *keeper, is_hidden=reason != REMOVED, columns=columns)


def _columns(files: Files, documents: RowSet, places: np.ndarray) -> Iterator[dict[str, Any]]:
    """A value is None where a document has none, and where JSON has no such number."""
    left_out = ("key", "text", "messages", fragments.CHECKSUM)
    reader = files.reader(documents.segment)
    plain = (name for name, column in documents.columns.items() if not column.shape and column.dtype != BYTES)
    is_lacking = {name: files.bits(documents, documents.lacking.get(name)) for name in plain if name not in left_out}
    for some in np.split(places, range(_DOCUMENTS_AT_ONCE, len(places), _DOCUMENTS_AT_ONCE)):
        batch = reader.take(some, is_lacking)
        for name, values in batch.items():
            is_missing = is_lacking[name][some]
            if values.dtype.kind == "f":
                is_missing = is_missing | ~np.isfinite(values)
            batch[name] = np.where(is_missing, np.array(None), values.astype(object))
        yield from as_rows(batch)


def _training_split(state: State, source: str) -> str:
    """Label rules drop an evaluation split's row only from a union that is trained on."""
    names = [name for name, plan in state.splits.items() if plan.is_training and source in plan.sources]
    return source if source in names or not names else names[0]


def _stretches(rows: np.ndarray) -> Iterator[np.ndarray]:
    places = np.flatnonzero(rows)
    return (places[start : start + _ROWS_AT_ONCE] for start in range(0, len(places), _ROWS_AT_ONCE))
