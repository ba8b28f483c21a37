"""Shows a function the `tokens`, `loss_mask` and `text` of documents, as a column group that no version lists."""

import dataclasses
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch import storage
from prebatch.errors import UsageError
from prebatch.execute import Report
from prebatch.format import index
from prebatch.format import manifest as manifests
from prebatch.format.columns import ANY_LENGTH, STRING, Column, Spec, arrow_schema, edges_of
from prebatch.format.manifest import Manifest, StoredFile
from prebatch.format.splits import Segment
from prebatch.reader.splits import SplitReader
from prebatch.table import fragments, overwriting, packs, unpacking
from prebatch.table.commit import Change
from prebatch.table.files import HASH_PAIR, HASHES
from prebatch.table.overwriting import Fresh
from prebatch.table.ranges import RowRange, StoredSegments
from prebatch.table.sieve import Sieve
from prebatch.table.state import RowSet
from prebatch.table.unpacking import StagedFragments
from prebatch.writer import groups, pointers
from prebatch.writer.accounts import Staged
from prebatch.writer.staging import Staging
from prebatch.writer.write_phase import lost_rows

Decode = Callable[[list[int]], str]


def decoder(root: str, manifest: Manifest) -> Decode:
    """From ids to text, by the dataset's own tokenizer."""
    data = manifests.read_file(root, manifest, manifest.artifacts["tokenizer"])
    try:
        import tokenizers

        loaded: Any = tokenizers.Tokenizer.from_str(data.decode())
        ready = loaded.compile() if hasattr(loaded, "compile") else loaded
    except Exception as error:  # Before 1.0 the library raises `Exception` itself.
        raise UsageError(f"To decode tokens, install a recent `tokenizers`: {error!r:.200}.") from None
    return lambda ids: ready.decode(ids, skip_special_tokens=False)


def segments_with(change: Change, wanted: Mapping[RowSet, np.ndarray], columns: Sequence[str]) -> list[Segment]:
    """The segment of each row set, with those of `columns` that must be made from tokens for its `wanted` rows."""
    files = change.files
    row_sets = list(wanted)
    stored_everywhere = set.intersection(*(set(row_set.columns) for row_set in row_sets))
    names = [name for name in packs.contents(change.state) if name in columns and name not in stored_everywhere]
    segments = [row_set.overlaid for row_set in row_sets]
    if not names:
        return segments
    dtype = packs.token_type(change.state)
    types = {
        "text": Column(STRING),
        "tokens": Column(dtype.name, (ANY_LENGTH,)),
        "loss_mask": Column("bool", (ANY_LENGTH,)),
    }
    spec = {name: types[name] for name in names}
    stored = StoredSegments.of(files, segments)
    ranges = [stored.ranges({number: wanted[row_set]}) for number, row_set in enumerate(row_sets)]
    planned = [
        _RowSetPlan(one.source, own, _hash_ranges(change, one, own)) for one, own in zip(row_sets, ranges, strict=True)
    ]
    packed = {row_set: rows for row_set, rows in wanted.items() if fragments.TOKENS not in row_set.columns}
    steps, tasks = unpacking.steps(change, [row_set.source for row_set in packed], Sieve.of(files, packed))
    gather = _Gather(stored, planned, spec, dtype, change.staging, files.folder, change.seed)

    written: list[dict[str, tuple[StoredFile, np.ndarray]]] = [{} for _ in row_sets]
    for segment, _, path, file, (staged_file, length) in sorted(change.executor.run([*steps, gather], tasks)):
        entries = np.frombuffer(change.staging.read(staged_file, [(0, length)])[0], index.entry_type(spec))
        written[segment][path] = StoredFile(*file), entries
    return [
        dataclasses.replace(segment, groups=[*segment.groups, files.group(files.name("contents"), spec, its_shards)])
        for segment, its_shards in zip(segments, written, strict=True)
    ]


def _hash_ranges(change: Change, row_set: RowSet, ranges: list[RowRange]) -> list[tuple[int, int]]:
    starts = np.array([one.rows.start for one in ranges[1:]], np.int64)
    lows = change.files.entries_at(row_set.arrays[HASHES], starts)["hash"].tolist()
    return list(itertools.pairwise([0, *lows, pointers.HASH_END]))


class _RowSetPlan(NamedTuple):
    """For one row set."""

    source: str
    ranges: list[RowRange]
    hash_ranges: list[tuple[int, int]]


class _GatherTask(NamedTuple):
    documents: RowRange
    fragments: StagedFragments
    size: int


@dataclasses.dataclass(frozen=True)
class _Gather:
    """From staged fragments to a description of each shard of the groups."""

    stored: StoredSegments
    planned: list[_RowSetPlan]
    spec: Spec
    dtype: np.dtype
    staging: Staging
    folder: str
    seed: int
    title = "Gathering"

    def tasks(self, staged: Staged) -> list[_GatherTask]:
        return [
            _GatherTask(documents, own, documents.size)
            for source, ranges, hash_ranges in self.planned
            for documents, own in zip(ranges, unpacking.by_range(staged, source, hash_ranges), strict=True)
        ]

    def run(self, task: _GatherTask, report: Report) -> list[Any]:
        wanted = task.documents
        reader = self.stored.reader(wanted.segment)
        decode = decoder(self.stored.root, self.stored.manifest) if "text" in self.spec and wanted.size else None
        fresh = ((places, self._columns(whole, decode)) for places, whole in self._documents(reader, task))
        values = overwriting.merged(reader, self.spec, [], wanted.rows, fresh)
        path = f"{self.folder}/contents-{uuid.uuid4().hex[:12]}.{wanted.number}.arrow"
        url = storage.join(self.stored.root, path)
        file, entries = groups.write_file(url, self.spec, values, wanted.edges - wanted.rows.start)
        with self.staging.writing() as staged:
            _, length = staged.append(entries.tobytes())
        return [wanted.segment, wanted.number, path, dataclasses.astuple(file), (staged.number, length)]

    def finish(self, staged: Staged, results: Iterable[list[Any]]) -> list[list[Any]]:
        return list(results)

    def _documents(self, reader: SplitReader, task: _GatherTask) -> Iterator[Fresh]:
        """An append's own documents are not packed yet, and still carry their tokens."""
        places = task.documents.places
        if carried := [name for name in fragments.CARRIED if name in reader.spec]:
            for start in range(0, len(places), packs.DOCUMENTS_A_BATCH):
                some = places[start : start + packs.DOCUMENTS_A_BATCH]
                yield some, reader.take_arrow(some, carried)
        elif len(places):
            keys = reader.take_arrow(places, ["key"])["key"]
            done = 0
            hashes = pointers.hashed(keys, self.seed, HASH_PAIR)
            for whole in task.fragments.documents(self.staging, self.dtype, hashes):
                if not pc.all(pc.equal(whole["key"], keys[done : done + len(whole)])).as_py():
                    break
                yield places[done : done + len(whole)], whole
                done += len(whole)
            if done != len(places):
                raise lost_rows(self.planned[task.documents.segment].source)

    def _columns(self, documents: pa.RecordBatch, decode: Decode | None) -> pa.RecordBatch:
        edges = edges_of(fragments.lengths(documents, self.dtype))
        arrays = {}
        for name, kind in fragments.carried_types(documents, self.dtype).items():
            if column := self.spec.get(fragments.CARRIED[name]):
                arrays[fragments.CARRIED[name]] = column.list_to_arrow(
                    fragments.from_bytes(documents[name], kind), edges
                )
        if decode:
            tokens = fragments.from_bytes(documents[fragments.TOKENS], self.dtype)
            starts = edges[:-1]
            stops = edges[1:]
            if fragments.LOSS_MASK not in documents.schema.names:  # Then the BOS and the EOS were added to the text.
                described = self.stored.manifest.attributes["documents"]
                if described["bos_id"] is not None:
                    starts = starts + 1
                stops = stops - 1
            texts = [decode(tokens[start:stop].tolist()) for start, stop in zip(starts, stops, strict=True)]
            arrays["text"] = pa.array(texts, pa.string())
        return pa.record_batch([arrays[name] for name in self.spec], arrow_schema(self.spec))
