"""Gives a packed dataset of an earlier release its documents, which only its rows know of."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_jobs.steps import pack
from prebatch.execute import Report
from prebatch.table import fragments, identities, ingest, packs, unpacking
from prebatch.table.commit import Change
from prebatch.table.sieve import Sieve
from prebatch.table.state import REMOVED, Purpose, RowSet
from prebatch.table.unpacking import StagedFragments
from prebatch.writer import pieces, pointers, rows
from prebatch.writer.accounts import Staged, Tally
from prebatch.writer.staging import Staging

_TASK_BYTES = 256 << 20


def is_needed(change: Change) -> bool:
    return not change.state.packs and any(split.packing for split in change.before.splits.values())


def migrate(change: Change) -> None:
    """Its row sets become packs. A row that was removed counts as superseded, so a document may have lost a part."""
    files = change.files
    state = change.state
    of_rows = change.state.stored
    for row_set in state.primary:
        hidden: dict[str, str] = {}
        is_gone = files.any_of(row_set, row_set.hidden.values())
        files.set_bits(hidden, packs.SUPERSEDED, is_gone)
        if not is_gone.all():
            state.packs.append(RowSet(row_set.source, Purpose.PACKED, row_set.segment, hidden=hidden))
    names = {one.source: files.name(pack.documents_part(one.source)) for one in state.packs}
    steps, tasks = unpacking.steps(change, list(names), Sieve.passing_all())
    describe = _Describe(names, packs.token_type(state), change.staging, change.seed)
    stored_batches = dict.fromkeys(names.values(), packs.DOCUMENTS_A_BATCH)
    segments, tally = ingest.of_steps(change, [*steps, describe], tasks, stored_batches)

    state.row_sets = state.dropped
    state.erased = {}
    state.derivations = []
    for source, name in names.items():
        documents = _indexed(change, RowSet(source, Purpose.TRAINING, segments[name]))
        alike = [row_set for row_set in of_rows if row_set.source == source]
        documents.is_positional = alike[0].is_positional and identities.is_position(files.first_key(documents))
        purposes = dict.fromkeys(row_set.purpose for row_set in alike)
        state.row_sets += (documents.copy(purpose=purpose) for purpose in purposes)
        for listed in state.dropped:
            if listed.source == source and not documents.is_positional:
                listed.is_positional = False
    state.notes[packs.COUNTS] = {source: pack.counts_of(tally, [source]) for source in names}
    for name, plan in state.splits.items():
        plan.stored_batch = packs.DOCUMENTS_A_BATCH
        stored = sum(row_set.rows for row_set in state.stored if plan.shows(row_set))
        plan.filtered[REMOVED] = change.before.splits[name].packing["documents"]["stored"] - stored
    packs.keep_tokens_read(change)


def _indexed(change: Change, documents: RowSet) -> RowSet:
    ingest.hash_keys(change, documents)
    scanned = change.files.reader(documents.segment).scan_numpy([fragments.LENGTH], joined=True)
    chunks = (batch[fragments.LENGTH].view(packs.LENGTH_ENTRY) for _, batch in scanned)
    documents.arrays[packs.LENGTHS] = change.files.write_array(packs.LENGTHS, packs.LENGTH_ENTRY, chunks)
    return documents


class _DescribeTask(NamedTuple):
    source: str
    fragments: StagedFragments
    size: int


@dataclasses.dataclass(frozen=True)
class _Describe:
    """From staged fragments to staged documents, without their tokens."""

    names: dict[str, str]  # Of their files, by source.
    dtype: np.dtype
    staging: Staging
    seed: int
    title = "Listing documents"

    def tasks(self, staged: Staged) -> list[_DescribeTask]:
        tasks = []
        for source, size in unpacking.staged_bytes(staged).items():
            ranges = pointers.slices(0, pointers.HASH_END, -(-size // _TASK_BYTES))
            tasks += [
                _DescribeTask(source, own, size // len(ranges)) for own in unpacking.by_range(staged, source, ranges)
            ]
        return tasks

    def run(self, task: _DescribeTask, report: Report) -> Staged:
        tally = Tally()
        tally.counts[task.source, "segments"] = len(task.fragments.entries(self.staging))

        def batches() -> Iterator[tuple[str, pa.RecordBatch]]:
            for whole in task.fragments.documents(self.staging, self.dtype):
                carried = {name: whole[name] for name in fragments.carried_types(whole, self.dtype)}
                tally.counts[task.source, "tokens"] += int(fragments.lengths(whole, self.dtype).sum())
                tally.counts[task.source, "loss_tokens"] += fragments.loss_tokens(whole)
                table = pa.table({"key": whole["key"], **fragments.described(carried, self.dtype)})
                yield self.names[task.source], rows.from_table(table)

        listed = pieces.staged(self.staging, batches(), self.seed)
        return Staged(tally=tally).plus(listed)

    def finish(self, staged: Staged, results: Iterable[Staged]) -> Staged:
        return Staged().plus(results)
