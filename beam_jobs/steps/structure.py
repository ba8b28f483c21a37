"""What a build records for later changes: its row sets, the code that made them, and their columns' lineage."""

import dataclasses

import numpy as np

from beam_jobs.labels.joining import SIGNATURE_FIELD, VALUE_FIELDS
from beam_jobs.recipe.splits import ShardSet
from beam_jobs.steps import lineage, pack
from beam_jobs.steps.job import Job
from beam_jobs.steps.layout import dropped_part
from prebatch.format.manifest import StoredFile
from prebatch.format.splits import Split
from prebatch.table import packs
from prebatch.table.files import HASH_PAIR, HASHES
from prebatch.table.state import Purpose, RowSet, SideArray, SplitPlan, State
from prebatch.writer import pointers
from prebatch.writer.write_phase import Written
from transforms.signatures import SIGNATURE_BYTES

DIGESTS = "digests"  # The side array of a dataset with `dedupe`: the digest of each row's value, as it was read.
SIGNATURES = "signatures"  # The same, for `near_dedupe`.
SIGNATURE_ENTRY = np.dtype([(SIGNATURE_FIELD, "u1", (SIGNATURE_BYTES,))])
CODE = "code"  # In a table's notes: the checksum of each plug-in, and of each file that they depend on.

# The side arrays that a build keeps of its pointers, by their first field there.
_SIDE_ARRAYS = {
    VALUE_FIELDS[0]: (DIGESTS, HASH_PAIR),
    SIGNATURE_FIELD: (SIGNATURES, SIGNATURE_ENTRY),
    "hash": (HASHES, HASH_PAIR),
    pointers.TOKENS: (packs.LENGTHS, packs.LENGTH_ENTRY),
}


def recorded(job: Job, written: Written, described: dict[str, Split]) -> tuple[State, dict[str, StoredFile]]:
    """The table's state, and the indexes that only it needs."""
    arranged: dict[str, list[ShardSet]] = written.layout.notes.splits
    state = State([], {}, notes={CODE: job.code} if job.code else {})
    indexes = {}
    segments = {parts[0].name: described[name].all_segments()[0] for name, parts in arranged.items() if not parts[1:]}

    def row_set(part: str, source: str, purpose: Purpose) -> RowSet:
        if part not in segments:
            alone, indexes[job.write.path(f"{part}.part.index")] = job.write.split(written, f"{part}.part", [part])
            segments[part] = alone.all_segments()[0]
        return _row_set(job, written, part, RowSet(source, purpose, segments[part]))

    made: dict[tuple[str, Purpose], RowSet] = {}
    for name, parts in arranged.items():
        split = described[name]
        plan = SplitPlan([part.source for part in parts], split.training, split.stored_batch, split.whole_image)
        if not parts[0].labelled_only:
            state.splits[name] = dataclasses.replace(plan, filtered=dict(split.filtered), quarantined=split.quarantined)
        for part in parts:
            purpose = Purpose.COPY if part.labelled_only else plan.purpose
            if part.name in written.receipts and (part.source, purpose) not in made:
                listing = pack.documents_part(part.name) if job.packs else part.name
                made[part.source, purpose] = row_set(listing, part.source, purpose)
    state.row_sets = list(made.values())
    if job.packs:
        sources = dict.fromkeys(source for source, _ in made)
        tally = written.layout.staged.tally
        state.packs = [row_set(source, source, Purpose.PACKED) for source in sources]
        state.notes[packs.COUNTS] = {source: pack.counts_of(tally, [source]) for source in sources}
        for plan in state.splits.values():
            plan.stored_batch = packs.DOCUMENTS_A_BATCH
    analysed = written.layout.notes.analysed
    graph = lineage.GraphColumns(analysed.function.columns, analysed.needs) if analysed else lineage.GraphColumns()
    state.derivations = lineage.of_build(job.attributes, graph, state.row_sets)
    for source in written.layout.staged.records.splits:
        if dropped_part(source) in written.receipts:
            state.row_sets.append(row_set(dropped_part(source), source, Purpose.DROPPED))
    return state, indexes


def _row_set(job: Job, written: Written, part: str, row_set: RowSet) -> RowSet:
    row_set.is_positional = job.has_positional_keys
    row_set.baked = list(written.layout.cuts[part].from_pointers)
    for number, fields in enumerate(written.layout.cuts[part].side_fields):
        name, dtype = _SIDE_ARRAYS[fields[0]]
        row_set.arrays[name] = SideArray(
            [list(receipt.side_array)[number] for receipt in written.receipts[part]], dtype
        )
    return row_set
