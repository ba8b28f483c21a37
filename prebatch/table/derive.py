"""Derive: a function of stored rows gives a column group. Each task writes one of its shards, and a receipt.

The shards go to a folder that the function's identity names, and outlast a failed command. The same command run
again finds their receipts, and goes on.
"""

import base64
import dataclasses
import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prebatch import storage
from prebatch.execute import OnlyTask, Report
from prebatch.format import index
from prebatch.format.columns import Spec, spec_from_json, spec_of, spec_to_json
from prebatch.format.fingerprints import combined
from prebatch.format.manifest import StoredFile
from prebatch.format.splits import Group
from prebatch.reader.gather import Batch
from prebatch.table import document_contents, functions, overwriting, probes, ranges
from prebatch.table.commit import Change
from prebatch.table.functions import Function, WatchedBatch
from prebatch.table.overwriting import Fresh
from prebatch.table.ranges import RowRange, StoredSegments
from prebatch.table.state import Derivation, RowSet
from prebatch.writer import folder, groups

_BY_RANGE = "by range"  # In a group's notes: it has a shard for each of its segment's ranges.


class Feeding(NamedTuple):
    """How a function is fed."""

    function: Function
    identity: str  # 32 hex digits that follow from its code and settings.
    offered: list[str]  # The columns in its batches, of those that a row set has.
    is_watched: bool  # Whether to note which of them it reads.
    check_files: Callable[[], None] | None = None  # Fails if a file that the function loads has changed.


class Probed(NamedTuple):
    columns: Spec
    reads: list[str]
    is_unchanged: bool  # Whether it still gives the values that are stored.
    token: str  # Stays the same from one attempt to the next only if the function's outputs do.


def computable(change: Change, row_set: RowSet, reads: Iterable[str]) -> np.ndarray:
    """The rows that are not removed, and have a value in each of these columns."""
    lacking = [row_set.lacking[name] for name in reads if name in row_set.lacking]
    return ~(change.files.removed(row_set) | change.files.any_of(row_set, lacking))


def stale_rows(change: Change, row_set: RowSet, derivation: Derivation) -> np.ndarray:
    rows = computable(change, row_set, derivation.reads)
    if row_set.own_columns.keys() >= set(derivation.columns):
        rows &= change.changed_rows(row_set, derivation.reads)
    return rows


def probe(change: Change, call: Feeding, row_set: RowSet, candidates: np.ndarray, compared: Sequence[str]) -> Probed:
    """Runs the function on a few of the `candidates`, whose stored values in the columns `compared` it should give."""
    places = probes.spread(candidates)
    is_probed = np.zeros(row_set.rows, bool)
    is_probed[places] = True
    rows = StoredSegments.of(change.files, document_contents.segments_with(change, {row_set: is_probed}, call.offered))
    phase = _Probe(rows, call, row_set.source, places, list(compared))
    result = change.executor.run([phase], None)
    return Probed(spec_from_json(result["columns"]), result["reads"], result["is_unchanged"], result["token"])


def run(change: Change, call: Feeding, probed: Probed, columns: Spec, stale: Mapping[RowSet, np.ndarray]) -> set[str]:
    """Computes `columns` for the stale rows. Returns the columns that the function read or asked for."""
    if not stale:
        return set()
    row_sets = list(stale)
    rows = StoredSegments.of(change.files, document_contents.segments_with(change, stale, call.offered))
    kept = [_kept_columns(change, row_set, columns, stale[row_set]) for row_set in row_sets]
    earlier = [
        _reusable_group(row_set, columns) if names else None for row_set, names in zip(row_sets, kept, strict=True)
    ]
    phase = _Derive(rows, call, probed, columns, kept, [row_set.source for row_set in row_sets])
    all_ranges = rows.ranges(dict(enumerate(stale.values())))
    folder.claim(change.root, call.identity)
    change.executor.run([phase], [one for one in all_ranges if one.size or not earlier[one.segment]])
    read: set[str] = set()
    for number, row_set in enumerate(row_sets):
        own = [one for one in all_ranges if one.segment == number]
        row_set.add_group(_group(change, phase, own, earlier[number], read))
        for name in columns:
            if kept[number]:
                lacked = change.files.bits(row_set, row_set.lacking.get(name))
            else:
                lacked = ~change.files.removed(row_set)
            change.files.set_bits(row_set.lacking, name, lacked & ~stale[row_set])
            change.note_changed(row_set, name, stale[row_set])
    return read


def _kept_columns(change: Change, row_set: RowSet, columns: Spec, stale: np.ndarray) -> list[str]:
    """None where every row is computed."""
    is_in_place = all(row_set.own_columns.get(name) == column for name, column in columns.items())
    return list(columns) if is_in_place and not (stale | change.files.removed(row_set)).all() else []


def _reusable_group(row_set: RowSet, columns: Spec) -> Group | None:
    """The group whose shards can stay where a range has no stale row."""
    holders = {row_set.segment.holder(name) for name in columns}
    group = row_set.segment.groups[min(holders) - 1] if len(holders) == 1 and min(holders) else None
    return group if group and _BY_RANGE in group.notes and list(group.columns) == list(columns) else None


def _group(change: Change, phase: "_Derive", own: list[RowRange], earlier: Group | None, read: set[str]) -> Group:
    files = change.files
    written: dict[str, tuple[StoredFile, np.ndarray]] = {}
    entry_type = index.entry_type(phase.columns)
    old_entries = np.frombuffer(files.read(earlier.index) if earlier else b"", entry_type)
    fresh = [one for one in own if one.size or not earlier]
    receipts = change.staging.each(lambda one: json.loads(storage.read(phase.receipt(one))), fresh)
    for one in own:
        if earlier and not one.size:
            path = earlier.shards[one.number]
            written[path] = files.files[path], old_entries[old_entries["shard"] == one.number]
        else:
            receipt = next(receipts)
            written[receipt["path"]] = (
                StoredFile(*receipt["file"]),
                np.frombuffer(base64.b64decode(receipt["entries"]), entry_type),
            )
            read.update(receipt["reads"])
    return dataclasses.replace(files.group(files.name("derived"), phase.columns, written), notes={_BY_RANGE: True})


def _called(call: Feeding, source: str, batch: Batch, read: set[str], expected: Spec | None) -> pa.RecordBatch:
    keys = batch["key"].copy()
    outputs = call.function.call(WatchedBatch(batch, read) if call.is_watched else batch, source)
    return functions.columns_of(call.function.name, outputs, keys, expected)


def _as_numpy(rows: pa.RecordBatch) -> Batch:
    return {name: column.to_numpy(rows[name]) for name, column in spec_of(rows.schema).items()}


@dataclasses.dataclass(frozen=True)
class _Probe:
    """A phase of one task, since only a worker may be able to load the function."""

    rows: StoredSegments
    call: Feeding
    source: str
    places: np.ndarray
    compared: list[str]
    title = "Loading"
    runs_model = True

    def tasks(self, state: None) -> list[OnlyTask]:
        return [OnlyTask()]

    def run(self, task: OnlyTask, report: Report) -> dict[str, Any]:
        reader = self.rows.reader(0)
        read: set[str] = set()
        offered = [name for name in self.call.offered if name in reader.spec]
        places = self.places[: self.call.function.rows_at_once]
        fresh = _called(self.call, self.source, reader.take(places, offered), read, None)
        columns = spec_of(fresh.schema)

        def gave(earlier: Batch) -> bool:
            def model(batch: Batch) -> Batch:
                return _as_numpy(_called(self.call, self.source, batch, read, columns))

            return probes.agrees(model, reader.take(places, offered), _as_numpy(fresh), earlier)

        name = combined([self.rows.content(0, offered), places.tolist()])
        url = storage.join(self.rows.root, folder.STAGING, self.call.identity, f"{name}.probe")
        attempt = pa.ipc.open_stream(storage.read(url)).read_next_batch() if storage.stat(url) else None
        if attempt is not None and spec_of(attempt.schema) == columns and gave(_as_numpy(attempt)):
            token = attempt.schema.metadata[b"token"].decode()
        else:
            token = uuid.uuid4().hex
            noted = fresh.replace_schema_metadata({"token": token})
            storage.write(url, noted.schema.serialize().to_pybytes() + noted.serialize().to_pybytes())
        is_unchanged = not self.compared or gave(_as_numpy(reader.take_arrow(places, self.compared)))
        reads = sorted(read if self.call.is_watched else offered)
        return {"columns": spec_to_json(columns), "reads": reads, "is_unchanged": is_unchanged, "token": token}

    def finish(self, state: None, results: Iterable[dict[str, Any]]) -> dict[str, Any]:
        return next(iter(results))


@dataclasses.dataclass(frozen=True)
class _Derive:
    """Its state is its ranges. Ranges of equal rows, as in a split and a union that copies it, are computed once."""

    rows: StoredSegments
    call: Feeding
    probed: Probed
    columns: Spec
    kept: list[list[str]]  # By segment: the columns whose present values stay where a row is not wanted.
    sources: list[str]  # By segment.
    title = "Deriving"
    runs_model = True

    def receipt(self, task: RowRange) -> str:
        content = self.rows.content(task.segment, [*self.call.offered, *self.kept[task.segment]])
        name = combined([self.probed.token, list(self.columns), content, task.rows.start, task.wanted.hex()])
        return storage.join(self.rows.root, folder.STAGING, self.call.identity, f"{name}.ledger")

    def tasks(self, planned: list[RowRange]) -> list[RowRange]:
        done = {file.url for file in storage.walk(storage.join(self.rows.root, folder.STAGING, self.call.identity))}
        by_receipt = {self.receipt(task): task for task in planned}
        return [task for receipt, task in by_receipt.items() if receipt not in done]

    def run(self, task: RowRange, report: Report) -> None:
        reader = self.rows.reader(task.segment)
        read: set[str] = set()
        offered = [name for name in self.call.offered if name in reader.spec]

        def fresh() -> Iterator[Fresh]:
            done = 0
            for places, batch in ranges.batches(reader, task.places, offered, self.call.function.rows_at_once):
                yield places, _called(self.call, self.sources[task.segment], batch, read, self.probed.columns)
                done += len(places)
                report(done, done)

        values = overwriting.merged(reader, self.columns, self.kept[task.segment], task.rows, fresh())
        path = f"data/{self.call.identity}/derived-{uuid.uuid4().hex[:12]}.{task.number}.arrow"
        url = storage.join(self.rows.root, path)
        file, entries = groups.write_file(url, self.columns, values, task.edges - task.rows.start)
        if self.call.check_files:
            self.call.check_files()
        receipt = {
            "path": path,
            "file": dataclasses.astuple(file),
            "entries": base64.b64encode(entries.tobytes()).decode(),
            "reads": sorted(read),
        }
        storage.write(self.receipt(task), json.dumps(receipt).encode(), durable=True)

    def finish(self, planned: list[RowRange], results: Iterable[None]) -> int:
        return len(list(results))
