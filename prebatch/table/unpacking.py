"""Unpack: the fragments in packed rows are sorted by their keys' hashes, and so become whole documents again."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prebatch.execute import Report, Step
from prebatch.format.columns import Spec, arrow_schema
from prebatch.reader.splits import SplitReader
from prebatch.table import fragments, packs
from prebatch.table.commit import Change
from prebatch.table.files import HASH_PAIR
from prebatch.table.ranges import RowRange, StoredSegments
from prebatch.table.sieve import Sieve
from prebatch.writer import fetching, pieces, pointers, rows, runs, sequence
from prebatch.writer.accounts import Staged
from prebatch.writer.runs import Section, Stream
from prebatch.writer.staging import Staging

_FRAGMENTS = "fragments"  # The kind of their streams, which are named by source.
_READ_TOKENS = 1 << 21
_GATHER_BYTES = 32 << 20


class RowKeys(NamedTuple):
    """The fragments in some rows of a pack."""

    keys: pa.Array
    rows: np.ndarray  # Each one's row.
    numbers: np.ndarray  # Its place among that row's.


def keys_of(reader: SplitReader, stored_batches: Iterable[int] | None = None) -> Iterator[RowKeys]:
    """Reads no tokens. `reader` is a pack's, and shows all its rows."""
    for first, batch in reader.scan_numpy([fragments.DOCUMENT_KEYS], stored_batches, joined=True):
        keys, counts = fragments.keys_in(batch[fragments.DOCUMENT_KEYS])
        numbers = np.arange(len(keys)) - np.repeat(np.cumsum(counts) - counts, counts)
        yield RowKeys(keys, np.repeat(np.arange(first, first + len(counts)), counts), numbers)


def fragments_at(reader: SplitReader, places: np.ndarray) -> Iterator[tuple[np.ndarray, pa.RecordBatch, np.ndarray]]:
    """Some of a pack's `places` at a time, with those rows' fragments and how many each has."""
    step = max(_READ_TOKENS // reader.spec["tokens"].shape[0], 1)
    for start in range(0, len(places), step):
        some = places[start : start + step]
        yield some, *fragments.of_rows(reader.take(some, fragments.columns_to_read(reader.spec)))


def steps(change: Change, sources: Sequence[str], sieve: Sieve) -> tuple[list[Step], list[RowRange]]:
    """Steps that end in `Staged`, with the fragments of the documents that pass the sieve; and their first state."""
    own = [pack for pack in change.state.packs if pack.source in sources]
    stored = StoredSegments.of(change.files, [pack.segment for pack in own])
    ranges = stored.ranges({number: packs.is_live(change.files, pack) for number, pack in enumerate(own)})
    unpack = _Unpack(stored, [pack.source for pack in own], sieve, change.staging, change.seed)
    return [unpack, *sequence.merges(change.staging, _GATHER_BYTES)], [one for one in ranges if one.size]


class StagedFragments(NamedTuple):
    """Where those of one source and one range of hashes lie."""

    spec: Spec
    sections: list[Section]
    low: int
    high: int

    def entries(self, staging: Staging) -> np.ndarray:
        if not self.sections:
            return np.zeros(0, pointers.POINTER)
        return runs.read_range(staging, self.sections, self.low, self.high)

    def documents(
        self, staging: Staging, dtype: np.dtype, wanted: np.ndarray | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Whole ones, in the order of their hashes: all, or those with the hashes `wanted`."""
        entries = self.entries(staging)
        if wanted is not None:
            entries = entries[np.sort(pointers.find(entries, wanted)[0])]
        firsts = np.flatnonzero(~pointers.repeats(entries))
        bytes_before = (np.cumsum(entries["size"], dtype=np.int64) - entries["size"])[firsts]
        edges = firsts[np.flatnonzero(np.diff(bytes_before // _GATHER_BYTES, prepend=-1))]
        for start, stop in itertools.pairwise([*edges.tolist(), len(entries)]):
            fetched = [batch for batch, _ in fetching.rows_of(staging, entries[start:stop], arrow_schema(self.spec))]
            yield fragments.rejoined(pa.concat_batches(fetched), dtype, across_gaps=True)


def by_range(staged: Staged, source: str, ranges: Sequence[tuple[int, int]]) -> list[StagedFragments]:
    """For each of some adjacent ranges of hashes."""
    stream = Stream(_FRAGMENTS, source)
    spec, _ = staged.specs.get(stream, ({}, ""))
    sections = runs.by_range(staged.runs.get(stream, []), ranges)
    return [StagedFragments(spec, own, *bounds) for own, bounds in zip(sections, ranges, strict=True)]


def staged_bytes(staged: Staged) -> Mapping[str, int]:
    """By source."""
    return {stream.name: sum(run.size for run in its_runs) for stream, its_runs in staged.runs.items()}


@dataclasses.dataclass(frozen=True)
class _Unpack:
    """From ranges of packed rows to `Staged`."""

    stored: StoredSegments
    sources: list[str]  # By segment.
    sieve: Sieve
    staging: Staging
    seed: int
    title = "Unpacking"

    def tasks(self, planned: list[RowRange]) -> list[RowRange]:
        return planned

    def run(self, task: RowRange, report: Report) -> Staged:
        reader = self.stored.reader(task.segment)
        stream = Stream(_FRAGMENTS, self.sources[task.segment])
        first = int(np.searchsorted(np.cumsum(reader.index.rows), task.rows.start, "right"))
        holding = [
            listed.rows[self.sieve.passes(pointers.hashed(listed.keys, self.seed, HASH_PAIR))]
            for listed in keys_of(reader, range(first, first + len(task.edges) - 1))
        ]

        def add(writer: pieces.PieceWriter, unpacked: pa.RecordBatch) -> None:
            batch = rows.from_table(pa.Table.from_batches([unpacked]))
            entries = pointers.of_rows(batch, self.seed)
            passes = self.sieve.passes(entries)
            writer.add_rows(stream, batch.filter(passes), entries[passes])

        batches = (batch for _, batch, _ in fragments_at(reader, np.intersect1d(np.concatenate(holding), task.places)))
        return Staged().plus(pieces.filled(self.staging, batches, add))

    def finish(self, planned: list[RowRange], results: Iterable[Staged]) -> Staged:
        return Staged().plus(results)
