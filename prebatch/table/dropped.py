"""The records that a dataset does not store: their keys and reasons, in row sets of their own."""

import collections
import json
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from prebatch.format.columns import arrow_schema
from prebatch.reader.splits import SplitReader
from prebatch.table import compact
from prebatch.table.commit import Change
from prebatch.table.state import REMOVED, Purpose, RowSet, State
from prebatch.writer import groups
from prebatch.writer.accounts import DROPPED_COLUMNS, Dropped

SUPERSEDED = "superseded"  # Hides the entry of a record that a later append has read again.
QUARANTINE = "quarantine"  # The artifact that lists the damaged records.
QUARANTINE_FILE = "quarantine.jsonl"

_BATCH_ROWS = 1 << 16


def withdraw(change: Change, row_set: RowSet, rows: np.ndarray, why: str) -> None:
    """Takes entries off the list and out of their splits' accounts. Those that are `removed` count as that."""
    files = change.files
    is_listed = ~files.any_of(row_set, row_set.hidden.values())
    if why == REMOVED:
        files.set_bits(row_set.hidden, why, files.removed(row_set) | rows)
    else:
        files.set_bits(row_set.hidden, why, files.bits(row_set, row_set.hidden.get(why)) | (rows & is_listed))
    for (reason, is_bad, is_for_training), count in _counted(change, row_set, rows & is_listed).items():
        _account(change.state, row_set.source, is_for_training, None if is_bad else reason, -count)
        if why == REMOVED:
            _account(change.state, row_set.source, is_for_training, REMOVED, count)


def add(change: Change, row_set: RowSet) -> None:
    """Puts a new row set of dropped records on the list, and into their splits' accounts."""
    change.state.row_sets.append(row_set)
    for (reason, is_bad, is_for_training), count in _counted(change, row_set, np.ones(row_set.rows, bool)).items():
        _account(change.state, row_set.source, is_for_training, None if is_bad else reason, count)


def count_removed(state: State, row_set: RowSet, count: int) -> None:
    """For removed rows of `row_set` that are no longer stored."""
    for plan in state.splits.values():
        if count and plan.shows(row_set):
            plan.filtered[REMOVED] = plan.filtered.get(REMOVED, 0) + count


def rewrite_of(
    change: Change, row_set: RowSet, by_reason: Mapping[str, np.ndarray], is_for_training: bool
) -> compact.Rewrite:
    """What makes dropped records of some stored rows."""
    reasons = pa.array(["", *by_reason])
    numbers = np.zeros(row_set.rows, np.uint8)
    for number, rows in enumerate(by_reason.values(), 1):
        numbers[rows] = number
    spec = {name: column for name, column in DROPPED_COLUMNS.items() if name != "key"}

    def batches() -> Iterator[pa.RecordBatch]:
        for start in range(0, row_set.rows, _BATCH_ROWS):
            some = numbers[start : start + _BATCH_ROWS]
            flags = [spec["is_bad"].to_arrow(np.full(len(some), flag)) for flag in (False, is_for_training)]
            yield pa.record_batch([reasons.take(some), pa.repeat("", len(some)), *flags], arrow_schema(spec))

    listed = RowSet(row_set.source, Purpose.DROPPED, row_set.segment, row_set.is_positional, dict(row_set.arrays))
    listed.add_group(groups.write_group(change.files, change.files.name("reasons"), row_set.segment, spec, batches()))
    listed.retired = [name for name in listed.own_columns if name not in DROPPED_COLUMNS]
    return compact.Rewrite(f"{row_set.source}.dropped", Purpose.DROPPED, [compact.Chosen(listed, numbers > 0)], None)


def damaged(source: str, reader: SplitReader) -> Iterator[Dropped]:
    """The quarantined records among a reader's dropped ones."""
    for _, rows in reader.scan(DROPPED_COLUMNS):
        for record in rows.filter(DROPPED_COLUMNS["is_bad"].to_numpy(rows["is_bad"])).to_pylist():
            yield Dropped(source, record["key"], record["file"], record["reason"], True)


def quarantine_list(records: Iterable[Dropped]) -> bytes:
    """JSON Lines, by file and then by key, with numbers in the order of their values."""

    def place(record: Dropped) -> tuple[str, str, str]:
        return record.file, re.sub(r"\d+", lambda digits: digits[0].zfill(20), record.key), record.split

    lines = (
        json.dumps({"split": record.split, "file": record.file, "key": record.key, "reason": record.reason}) + "\n"
        for record in sorted(records, key=place)
    )
    return "".join(lines).encode()


def refresh_quarantine_list(change: Change) -> None:
    files = change.files
    records: list[Dropped] = []
    for row_set in change.state.dropped:
        is_listed = ~files.any_of(row_set, row_set.hidden.values())
        records += damaged(row_set.source, files.reader(files.showing(row_set.segment, is_listed)))
    change.artifacts.pop(QUARANTINE, None)
    if records:
        change.artifacts[QUARANTINE] = files.write(QUARANTINE_FILE, quarantine_list(records))


def _counted(change: Change, row_set: RowSet, rows: np.ndarray) -> collections.Counter[tuple[str, bool, bool]]:
    """By reason, whether they are damaged, and whether they were dropped only for training."""
    counts = collections.Counter[tuple[str, bool, bool]]()
    if rows.any():
        names = ["reason", "is_bad", "is_for_training"]
        for _, batch in change.files.reader(change.files.showing(row_set.segment, rows)).scan_numpy(names):
            reasons = np.where(batch["is_bad"], "", batch["reason"])
            counts.update(
                zip(reasons.tolist(), batch["is_bad"].tolist(), batch["is_for_training"].tolist(), strict=True)
            )
    return counts


def _account(state: State, source: str, is_for_training: bool, reason: str | None, count: int) -> None:
    """A `reason` of None is for damaged records."""
    for plan in state.splits.values():
        if source not in plan.sources or (is_for_training and not plan.is_training):
            continue
        if reason is None:
            plan.quarantined += count
        else:
            plan.filtered[reason] = plan.filtered.get(reason, 0) + count
