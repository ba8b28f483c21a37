"""Repack: takes packed rows apart, and packs their documents and an append's into new rows. Nothing is tokenised."""

import collections
import dataclasses
import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_jobs.steps import pack
from prebatch.execute import Report
from prebatch.table import fragments, packs, unpacking
from prebatch.table.ranges import StoredSegments
from prebatch.writer import pieces
from prebatch.writer.accounts import Staged, Tally
from prebatch.writer.staging import Staging
from transforms.packed_rows import RowFormat

TAKEN_OUT = "taken out"  # In a tally, after a source: what its superseded rows showed.


class Fate(enum.IntEnum):
    """Where a document's tokens belong."""

    SHOWN = 1
    ASIDE = 2
    ERASED = 3


# A fragment whose document has another fate than the others of its pack: its row, and its place in that.
MOVE = np.dtype([("row", "<i8"), ("number", "<u4"), ("fate", "u1")])


class Portion(NamedTuple):
    """What a task takes from one pack, or from one row set of documents that carry their tokens."""

    segment: int
    fate: Fate  # Of the fragments that have no move.
    file: int  # A staged file with two blocks: the places of the rows, and the moves.
    blocks: list[tuple[int, int]]


class RepackTask(NamedTuple):
    source: str
    number: int
    portions: list[Portion]
    size: int  # In tokens.


@dataclasses.dataclass(frozen=True)
class Repack:
    """From tasks to staged rows."""

    stored: StoredSegments
    names: dict[tuple[str, Fate], str]  # Of the new packs.
    row_format: RowFormat
    codecs: Mapping[str, Any]
    staging: Staging
    seed: int
    version: int  # Makes the rows' keys differ from all earlier ones.
    title = "Packing"

    def tasks(self, planned: list[RepackTask]) -> list[RepackTask]:
        return planned

    def run(self, task: RepackTask, report: Report) -> Staged:
        tally = Tally()

        def batches() -> Iterator[tuple[str, pa.RecordBatch]]:
            for number, (fate, group) in enumerate(self._groups(task, tally, report)):
                name = self.names[task.source, fate]
                prefix = f"{task.source}:v{self.version}.{task.number}.{number}"
                if self.row_format.method == "concatenate":  # Or each repacking would add to the cuts.
                    group = fragments.rejoined(group, self.row_format.dtype, across_gaps=False)
                for batch in pack.rows_of(self._format_of(fate), group, prefix, self.codecs, tally, name):
                    yield name, batch

        packed = pieces.staged(self.staging, batches(), self.seed)
        return Staged(tally=tally).plus(packed)

    def finish(self, planned: list[RepackTask], results: Iterable[Staged]) -> Staged:
        return Staged().plus(results)

    def _format_of(self, fate: Fate) -> RowFormat:
        """Rows that nobody trains on need only be small, and cut no document again."""
        return self.row_format if fate == Fate.SHOWN else dataclasses.replace(self.row_format, method="best_fit")

    def _groups(self, task: RepackTask, tally: Tally, report: Report) -> Iterator[tuple[Fate, pa.RecordBatch]]:
        held = collections.defaultdict[Fate, list[pa.RecordBatch]](list)
        done = 0
        for portion in task.portions:
            for batch, fates in self._fragments(task.source, portion, tally):
                for fate in (Fate.SHOWN, Fate.ASIDE):
                    if (is_meant := fates == fate).any():
                        held[fate].append(batch if is_meant.all() else batch.filter(is_meant))
                    if sum(some.nbytes for some in held[fate]) >= pack.group_bytes(self.row_format):
                        yield fate, pa.concat_batches(held.pop(fate))
                done += int(fragments.lengths(batch, self.row_format.dtype).sum())
                report(done)
        for fate, rest in sorted(held.items()):
            if rest:
                yield fate, pa.concat_batches(rest)

    def _fragments(self, source: str, portion: Portion, tally: Tally) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Each batch comes with its fragments' fates."""
        reader = self.stored.reader(portion.segment)
        blocks = self.staging.read(portion.file, portion.blocks)
        places = np.frombuffer(blocks[0], np.int64)
        moves = np.frombuffer(blocks[1], MOVE)
        if carried := [name for name in fragments.CARRIED if name in reader.spec]:
            step = 4 * packs.DOCUMENTS_A_BATCH
            for some in np.split(places, range(step, len(places), step)):
                whole = reader.take_arrow(some, ["key", *carried])
                columns = {"key": whole["key"], fragments.OFFSET: pa.array(np.zeros(len(some), np.int32))}
                batch = pa.record_batch(columns | {name: whole[name] for name in carried})
                yield batch, _fates(portion.fate, some, np.ones(len(some), np.int64), moves)
            return
        for some, batch, counts in unpacking.fragments_at(reader, places):
            if portion.fate == Fate.SHOWN:
                self._count(tally, source, batch)
            yield batch, _fates(portion.fate, some, counts, moves)

    def _count(self, tally: Tally, source: str, batch: pa.RecordBatch) -> None:
        tally.counts[source, TAKEN_OUT, "segments"] += len(batch)
        tally.counts[source, TAKEN_OUT, "tokens"] += int(fragments.lengths(batch, self.row_format.dtype).sum())
        tally.counts[source, TAKEN_OUT, "loss_tokens"] += fragments.loss_tokens(batch)


def _fates(usual: Fate, rows: np.ndarray, counts: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """For the fragments of some `rows`, each of which has so many. `moves` are in the order of their rows."""
    fates = np.full(int(counts.sum()), usual, np.uint8)
    start, stop = np.searchsorted(moves["row"], [rows[0], rows[-1] + 1])
    own = moves[start:stop]
    first_fragments = np.cumsum(counts) - counts
    fates[first_fragments[np.searchsorted(rows, own["row"])] + own["number"]] = own["fate"]
    return fates
