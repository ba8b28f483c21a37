"""Ingest: rows become a segment, by the writer. They come from batches here, or from other segments."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from prebatch.execute import Report, Step
from prebatch.execute.threaded import Threads
from prebatch.format.manifest import Manifest, StoredFile
from prebatch.format.splits import Segment
from prebatch.reader.splits import SplitReader
from prebatch.table.commit import Change
from prebatch.table.files import HASH_PAIR, HASHES
from prebatch.table.state import RowSet
from prebatch.writer import batching, pieces, pointers, sequence
from prebatch.writer.accounts import Staged, Tally
from prebatch.writer.staging import Staging
from prebatch.writer.write_phase import Write, Written, lost_rows

_TASK_BYTES = 256 << 20
_BATCH_BYTES = 8 << 20


class Copying(NamedTuple):
    """The visible rows of some segments, which are to become one."""

    segments: list[Segment]
    columns: list[str]
    stored_batch: int | None


def of_batches(change: Change, name: str, batches: Iterable[pa.RecordBatch]) -> Segment:
    """`name` is for the files, and must be new in this change."""
    staged = Staged().plus(pieces.staged(change.staging, zip(itertools.repeat(name), batches), change.seed))
    return _listed(change, Threads().run(_writing(change, {name: None}), staged))[name]


def of_steps(
    change: Change, steps: Sequence[Step], state: Any, stored_batches: Mapping[str, int | None]
) -> tuple[dict[str, Segment], Tally]:
    """For steps that end in staged rows: a segment for each of the names that got any, and the steps' counts."""
    described = change.executor.run([*steps, *_writing(change, stored_batches)], state)
    counts = collections.Counter({tuple(key): count for key, count in described["counts"]})
    return _listed(change, described), Tally(counts)


def of_segments(change: Change, wanted: Mapping[str, Copying]) -> dict[str, Segment]:
    """Values are copied as they are stored, so nothing is decoded."""
    if not wanted:
        return {}
    files = change.files
    tasks = []
    for name, copying in wanted.items():
        for number, segment in enumerate(copying.segments):
            count = len(files.reader(segment).index)
            size = sum(files.files[path].size for path in segment.shards)
            step = max(count * _TASK_BYTES // size, 1)
            for first in range(0, count, step):
                tasks.append(_CopyTask(name, number, range(first, min(first + step, count)), size * step // count))
    copy = _Copy(change.root, files.manifest, dict(wanted), change.staging, change.seed)
    segments, _ = of_steps(change, [copy], tasks, {name: copying.stored_batch for name, copying in wanted.items()})
    for name, copying in wanted.items():
        if name not in segments or segments[name].stored != sum(segment.examples for segment in copying.segments):
            raise lost_rows(name)
    return segments


def hash_keys(change: Change, row_set: RowSet) -> None:
    """Gives a row set the side array by which its rows are found."""
    keys = (rows["key"] for _, rows in change.files.reader(row_set.segment).scan(["key"]))
    hashes = (pointers.hashed(some, change.seed, HASH_PAIR) for some in keys)
    row_set.arrays[HASHES] = change.files.write_array(HASHES, HASH_PAIR, hashes)


class _CopyTask(NamedTuple):
    name: str
    segment: int
    stored_batches: range
    size: int


@dataclasses.dataclass(frozen=True)
class _Copy:
    """From tasks to `Staged`."""

    root: str
    manifest: Manifest
    wanted: dict[str, Copying]
    staging: Staging
    seed: int
    title = "Copying"

    def tasks(self, planned: list[_CopyTask]) -> list[_CopyTask]:
        return planned

    def run(self, task: _CopyTask, report: Report) -> Staged:
        copying = self.wanted[task.name]
        reader = SplitReader(self.root, self.manifest, copying.segments[task.segment])
        batches = batching.joined((rows for _, rows in reader.scan(copying.columns, task.stored_batches)), _BATCH_BYTES)
        return Staged().plus(pieces.staged(self.staging, zip(itertools.repeat(task.name), batches), self.seed))

    def finish(self, planned: list[_CopyTask], results: Iterable[Staged]) -> Staged:
        return Staged().plus(results)


def _writing(change: Change, stored_batches: Mapping[str, int | None]) -> Sequence[Step]:
    write = Write(change.staging, change.root, change.commit.generation)
    writing = sequence.keeping_all(write, stored_batches, change.shard_bytes, may_be_empty=True)
    return [*writing, functools.partial(_described, write)]


def _described(write: Write, written: Written) -> dict[str, Any]:
    segments = {}
    files = written.files
    for name in written.receipts:
        split, files[write.path(f"{name}.index")] = write.split(written, name, [name])
        segments[name] = split.all_segments()[0].to_json()
    return {
        "segments": segments,
        "files": {path: dataclasses.astuple(file) for path, file in files.items()},
        "counts": list(written.layout.staged.tally.counts.items()),
    }


def _listed(change: Change, described: Mapping[str, Any]) -> dict[str, Segment]:
    change.files.files |= {path: StoredFile(*fields) for path, fields in described["files"].items()}
    return {name: Segment.from_json(segment) for name, segment in described["segments"].items()}
