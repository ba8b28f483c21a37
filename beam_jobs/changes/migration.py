"""Describes a dataset of an earlier release, whose manifest has no `table`, as row sets.

A build of formats 1 and 2 told its parts by the names of its shards. Commit db502f8 kept what its changes did in a
file, `provenance.record`.
"""

import collections
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from beam_jobs.changes import built_in_columns
from beam_jobs.labels import deciding
from beam_jobs.labels.stored import overlays
from beam_jobs.labels.stored import rows as stored_rows
from beam_jobs.labels.stored import rules as label_rules
from beam_jobs.labels.stored.rules import LabelRules
from prebatch import storage
from prebatch.errors import UsageError
from prebatch.format import index
from prebatch.format.columns import STRING, Column
from prebatch.format.splits import LABELLED_SUFFIX, Group, Segment, Split
from prebatch.table import dropped, identities, ingest
from prebatch.table.commit import Change
from prebatch.table.files import HASH_PAIR, HASHES
from prebatch.table.state import REMOVED, Purpose, RowSet, SideArray, SplitPlan
from prebatch.writer import pointers
from prebatch.writer.accounts import Dropped, dropped_rows

_RECORD = "record"
_MIGRATED = "is migrated"  # In a table's notes.
_HASHES_AND_LABEL = np.dtype([*pointers.HASHES, ("label", "<i4")])
_PURPOSES = {"plain": Purpose.EVALUATION, "training": Purpose.TRAINING, "twin": Purpose.COPY}


def was_migrated(change: Change) -> bool:
    """Such a dataset has counted filtered records that it does not list."""
    return _MIGRATED in change.state.notes


def migrate(change: Change) -> None:
    change.state.notes[_MIGRATED] = True
    if path := change.provenance.pop(_RECORD, None):
        _of_record(change, json.loads(change.files.read(path)))
    else:
        _of_build(change)
    names_no_key = "source" in change.recipe and change.recipe.get("key_column", "auto") in ("auto", None)
    for row_set in change.state.row_sets:
        row_set.is_positional = names_no_key and identities.is_position(change.files.first_key(row_set))
    _of_quarantine_lists(change)
    built_in_columns.infer(change)


def _of_build(change: Change) -> None:
    rules = label_rules.of_build(change.before)
    row_sets: dict[tuple[str, Purpose], RowSet] = {}
    for name, split in change.before.splits.items():
        if split.columns.get("key") != Column(STRING) or split.segments:
            raise UsageError(f"The split {name} of {change.root} was not written by prebatch, so it cannot be changed.")
        is_twin = rules.has_twins and split.training and name.endswith(LABELLED_SUFFIX)
        plan = SplitPlan(
            [], split.training, split.stored_batch, split.whole_image, dict(split.filtered), split.quarantined
        )
        purpose = Purpose.COPY if is_twin else plan.purpose
        for part, segment in _parts(change, split):
            of_whole_split = part.removesuffix(LABELLED_SUFFIX) if is_twin else part
            source = of_whole_split.partition(".")[0]
            plan.sources.append(source)
            row_set = row_sets.setdefault((source, purpose), RowSet(source, purpose, segment))
            if rules.apply and deciding.has_class_numbers(segment.columns):
                row_set.baked = list(deciding.columns(rules.pseudo))
        if not is_twin:
            change.state.splits[name] = plan
    change.state.row_sets = list(row_sets.values())


def _parts(change: Change, split: Split) -> Iterator[tuple[str, Segment]]:
    """Takes a union apart again."""
    files, first = change.files, 0
    for part, together in itertools.groupby(split.shards, lambda path: storage.name(path).rsplit("-", 3)[0]):
        shards = list(together)
        if alone := next((other for other in change.before.splits.values() if other.shards == shards), None):
            yield part, alone.all_segments()[0]
        else:
            entries = index.read_entries(files.root, files.manifest, split.all_segments()[0])
            entries = entries[(entries["shard"] >= first) & (entries["shard"] < first + len(shards))]
            entries["shard"] -= first
            path = files.write(f"{files.name(part)}.index", entries.tobytes())
            rows = int(entries["rows"].sum())
            yield part, Segment(split.columns, shards, path, rows, rows)
        first += len(shards)


def _of_record(change: Change, record: dict[str, Any]) -> None:
    old = record["rules"]
    state = change.state
    teacher = old["teacher"] if label_rules.is_model(old["teacher"]) or not old["teacher"] else label_rules.STORED
    rules = LabelRules(
        old["labelled"], old["pseudo_labels"], teacher, old["depends"], old["keeps_true"], is_migrated=True
    )
    rules.save(change)
    for name, shape in record["shapes"].items():
        fields = {key: value for key, value in shape.items() if key != "role"}
        state.splits[name] = SplitPlan(is_training=shape["role"] == "training", **fields)
    for stock in record["stocks"]:  # That commit's name for a row set.
        row_set = _of_stock(change, stock)
        state.row_sets.append(row_set)
        if path := stock["predictions"].get(old["teacher"]):
            dtype = np.dtype(deciding.predicted_fields(rules.pseudo))
            row_set.arrays[stored_rows.predictions_name(teacher)] = SideArray([path], dtype)
    for source, path in record["gone"].items():
        chunks = (chunk for _, chunk in change.files.chunks(SideArray([path], _HASHES_AND_LABEL)))
        state.erased[source] = change.files.write_array("erased", identities.ERASED, chunks)
    overlays.note_current(change, [row_set for row_set in state.stored if row_set.baked or row_set.overlay], rules)


def _of_stock(change: Change, stock: dict[str, Any]) -> RowSet:
    files = change.files
    segment = Segment.from_json(stock["segment"])
    row_set = RowSet(
        stock["source"], _PURPOSES[stock["role"]], segment, lacking=stock["lacking"], baked=stock["relabelled"]
    )
    row_set.overlay = Group.from_json(stock["labels"]) if stock["labels"] else None
    if stock["removed"]:
        row_set.hidden[REMOVED] = stock["removed"]
    if stock["unlisted"]:
        row_set.marks[stored_rows.UNLISTED] = stock["unlisted"]
    known = SideArray([stock["facts"]], _HASHES_AND_LABEL)
    row_set.arrays[HASHES] = files.write_array(HASHES, HASH_PAIR, (chunk for _, chunk in files.chunks(known)))
    if row_set.baked:
        labels = (chunk for _, chunk in files.chunks(known))
        row_set.arrays[stored_rows.TRUTH] = files.write_array("labels", stored_rows.TRUE_LABEL, labels)
    else:
        stored_rows.read_truth(change, row_set)
    return row_set


def _of_quarantine_lists(change: Change) -> None:
    """Each command had a list of its own. The splits' accounts have their records already."""
    by_source = collections.defaultdict[str, dict[str, Dropped]](dict)
    lists = [name for name in change.artifacts if name.startswith(dropped.QUARANTINE)]
    for name in lists:
        for line in change.files.read(change.artifacts.pop(name)).splitlines():
            record = Dropped(is_bad=True, **json.loads(line))
            by_source[record.split][record.key] = record
    for source, records in by_source.items():
        segment = ingest.of_batches(
            change, change.files.name(f"{source}.dropped"), [dropped_rows(list(records.values()))]
        )
        is_positional = any(row_set.is_positional for row_set in change.stored_of([source]))
        row_set = RowSet(source, Purpose.DROPPED, segment, is_positional)
        change.state.row_sets.append(row_set)
        ingest.hash_keys(change, row_set)
    dropped.refresh_quarantine_list(change)
