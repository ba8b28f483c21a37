"""Pack: turns the selected documents into rows of tokens, which are then shuffled and written like any others.

Documents are packed in groups, by their rank in the shuffled order, so no row depends on workers or input files.
All of a document but its tokens goes into a part of its own, on which later changes work.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from beam_jobs.sources.numbered import numbered_keys
from beam_jobs.steps.job import Job
from beam_jobs.steps.ledgers import TOKENS_FILTERED, TOKENS_READ
from prebatch.execute import Report
from prebatch.format.columns import arrow_schema, spec_of
from prebatch.format.splits import Split
from prebatch.table import fragments, packs
from prebatch.writer import cuts, fetching, pieces, rows, runs
from prebatch.writer.accounts import Staged, Tally
from prebatch.writer.cuts import Cut, Span
from prebatch.writer.runs import DROPPED, PART, ROWS, Stream
from prebatch.writer.write_phase import lost_rows
from transforms import encoders
from transforms.packed_rows import RowFormat

# Each group leaves about one row part empty.
GROUP_BYTES = 8 << 20
_GROUP_BYTES_A_TOKEN = 128  # Of a row's length, for very long rows.

COUNTED = "segments", "tokens", "loss_tokens"  # In a tally: after the name of some packed rows.


def group_bytes(row_format: RowFormat) -> int:
    return max(GROUP_BYTES, _GROUP_BYTES_A_TOKEN * row_format.sequence_length)


def documents_part(source: str) -> str:
    """The name of the shards that list a split's documents."""
    return f"{source}.documents"


@dataclasses.dataclass(frozen=True)
class Pack:
    """From the parts of documents with their tokens, to staged rows and the parts of documents without them."""

    job: Job
    title = "Packing"
    rewrites_rows = True

    @property
    def _format(self) -> RowFormat:
        assert self.job.packer
        return self.job.packer.row_format

    def tasks(self, staged: Staged) -> list[Span]:
        spans, size = [], group_bytes(self._format)
        for (kind, name), its_runs in sorted(staged.runs.items()):
            if kind == PART:
                cut = Cut.of(name, its_runs, staged.specs[Stream(ROWS, name)][0], stored_batch=1, shard_bytes=size)
                # A task holds its rows, which segment ids make twice as large as their documents.
                spans += cuts.spans(dataclasses.replace(cut, row_bytes=2 * cut.row_bytes), its_runs)
        return spans

    def run(self, span: Span, report: Report) -> Staged:
        staging, name, size = self.job.staging, span.cut.name, span.cut.shard_rows
        entries, tally, described = span.pointers(staging), Tally(), list[pa.RecordBatch]()

        def batches() -> Iterator[tuple[str, pa.RecordBatch]]:
            fetched = fetching.rows_of(staging, entries, arrow_schema(span.cut.staged), size)
            groups = (batch.slice(start, size) for batch, _ in fetched for start in range(0, len(batch), size))
            for number, documents in enumerate(groups):
                described.append(documents.drop_columns(list(fragments.carried_types(documents, self._format.dtype))))
                prefix = f"{name}:{span.first // size + number}"
                for batch in rows_of(self._format, documents, prefix, self.job.recipe.codecs, tally, name):
                    yield name, batch
                report(min((number + 1) * size, span.size))

        packed = pieces.staged(staging, batches(), self.job.recipe.seed)
        return Staged(tally=tally).plus([*packed, self._listed(name, described, entries)])

    def finish(self, staged: Staged, results: Iterable[Staged]) -> Staged:
        """The accounts go on counting documents, and messages go on quoting their keys."""
        made = Staged(tally=staged.tally).plus(results)
        specs = {stream: (spec, staged.specs.get(stream, (spec, key))[1]) for stream, (spec, key) in made.specs.items()}
        dropped = [stream for stream in staged.runs if stream.kind == DROPPED]
        specs |= {stream: staged.specs[stream] for stream in dropped}
        all_runs = made.runs | {stream: staged.runs[stream] for stream in dropped}
        return Staged(all_runs, specs, staged.records, made.tally)

    def _listed(self, name: str, described: list[pa.RecordBatch], entries: np.ndarray) -> Staged:
        """The documents are in order already, so they need no join."""
        documents, stream, listed = pa.concat_batches(described), Stream(PART, documents_part(name)), Staged()
        entries["size"] = rows.sizes(documents)
        with self.job.staging.writing() as file:
            listed.runs[stream] = [runs.write(file, pieces.write_blocks(file, documents, entries))]
        listed.add_spec(stream, spec_of(documents.schema), documents["key"][0].as_py())
        for power, count in enumerate(packs.length_bins(entries["tokens"]).tolist()):
            listed.tally.counts[name, "lengths", power] = count
        return listed


def rows_of(
    row_format: RowFormat, group: pa.RecordBatch, prefix: str, codecs: Mapping[str, Any], tally: Tally, name: str
) -> Iterator[pa.RecordBatch]:
    """A group's rows as they are stored, with keys that start with `prefix`. Counts them under `name`."""
    encoding, done = {column: encoders.encoder(setting) for column, setting in codecs.items()}, 0
    for table in row_format.packed(group):
        batch = rows.from_table(table.append_column("key", numbered_keys(prefix, done, len(table))))
        done += len(batch)
        _count(tally, name, batch)
        yield rows.from_examples(list(rows.to_examples(batch)), encoding) if encoding else batch


def _count(tally: Tally, name: str, batch: pa.RecordBatch) -> None:
    """From the finished rows, so that the accounts check the packing."""
    offsets = batch[fragments.DOCUMENT_OFFSETS].flatten().to_numpy()
    tally.counts[name, "rows"] += len(batch)
    tally.counts[name, "segments"] += len(offsets)
    tally.counts[name, "begun"] += int((offsets == 0).sum())
    for what, column in ("tokens", fragments.SEGMENT_IDS), ("loss_tokens", "loss_mask"):
        if column in batch.schema.names:
            tally.counts[name, what] += int(np.count_nonzero(batch[column].storage.flatten().to_numpy()))


def counts_of(tally: Tally, names: Sequence[str]) -> dict[str, int]:
    return {what: tally.sum(names, what) for what in COUNTED}


def accounts(name: str, split: Split, parts: Sequence[str], staged: Staged) -> dict[str, Any]:
    """A split's `packing`, checked. `split` has its rows, and the documents that were filtered and quarantined."""

    def total(*what: Any) -> int:
        return staged.tally.sum(parts, *what)

    bins = [total("lengths", power) for power in range(packs.LENGTH_BINS)]
    packing = packs.accounts(split, total("begun"), total(TOKENS_READ), counts_of(staged.tally, parts), bins)
    counted = packing["documents"]["read"], packing["tokens"]["filtered"], split.examples
    if counted != (sum(map(staged.records.read, parts)), total(TOKENS_FILTERED), total("rows")):
        raise lost_rows(name)
    return packing
