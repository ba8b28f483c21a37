"""Writes and reads prebatch datasets in your own Beam pipeline."""

import contextlib
import dataclasses
import functools
import itertools
import os
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import PCollection
from apache_beam.transforms.window import GlobalWindows

import prebatch
from beam_jobs.steps.on_beam import collected, run_steps, spread_lists, step
from prebatch import storage
from prebatch.errors import PrebatchError, UsageError, unknown
from prebatch.format import manifest as manifests
from prebatch.format.columns import as_rows
from prebatch.format.fingerprints import fingerprint_of
from prebatch.reader.splits import SplitReader
from prebatch.table.state import State
from prebatch.table.target import Target
from prebatch.writer import commits, folder, locks
from prebatch.writer.accounts import Staged
from prebatch.writer.pieces import PieceWriter
from prebatch.writer.rows import Example, Ragged
from prebatch.writer.write_phase import Written

_FAMILY = 16  # The generations that one pipeline writes into one folder share this many digits.
_READ_TASKS, _READ_TASK_BYTES = 64, 256 << 20
_SECONDS_TO_WAIT_FOR_THE_FOLDER = 2 * locks.LEASE_SECONDS

_earlier: "weakref.WeakKeyDictionary[beam.Pipeline, list[Target]]" = weakref.WeakKeyDictionary()


class WriteToPrebatch(beam.PTransform):
    """Shuffles examples, each a dict with a unique `key`, into a dataset.

    It takes one PCollection, or a dict from split name to PCollection, and gives the dataset's fingerprint.

    Args:
        output: The dataset's folder or URL.
        split: The name of the split, for one PCollection.
        seed: The seed of the stored order.
        classes: Class names in label order, or a dict between names and numbers.
        codecs: Compression by column, as in `{"image": "jpeg"}`.
        stored_batch: How many rows are stored together.
        online: The ops that `ds.online` applies by default: one string, or a dict by split.
        roles: How ops treat a column, as in `{"sam": "mask"}`, where its name does not say so.
        overwrite: Whether to replace a dataset that is there.

    Example:
        pipeline | beam.Create([{"key": "a", "label": 1}]) | WriteToPrebatch("written")
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        split: str = "train",
        *,
        seed: int = 0,
        classes: Iterable[Any] | None = None,
        codecs: Mapping[str, Any] | None = None,
        stored_batch: int | None = None,
        online: str | Mapping[str, Any] | None = None,
        roles: Mapping[str, str | None] | None = None,
        overwrite: bool = False,
    ) -> None:
        self._target = Target.of(output, [split], seed, classes, codecs, stored_batch, online, roles)
        self._overwrite = overwrite
        super().__init__(f"WriteToPrebatch({storage.name(self._target.output)}, {split})")

    def expand(self, examples: PCollection | Mapping[str, PCollection]) -> PCollection:
        by_split = examples if isinstance(examples, Mapping) else {self._target.splits[0]: examples}
        if not all(one.is_bounded for one in by_split.values()):
            raise UsageError("WriteToPrebatch shuffles all its rows, so it cannot take an endless stream.")
        target = _beside_earlier(next(iter(by_split.values())).pipeline, self._target.for_splits(by_split))
        start = commits.replaceable(target.output, self._overwrite)
        pieces = [
            one
            | f"Window {name}" >> beam.WindowInto(GlobalWindows())
            | f"Stage {name}" >> beam.ParDo(_StageExamples(target, name))
            for name, one in by_split.items()
        ]
        staged = (pieces | beam.Flatten() if pieces[1:] else pieces[0]) | "Count" >> collected()
        written = run_steps(staged, [functools.partial(_refuse_second_run, target), *target.steps()], None)
        return written | "Publish" >> step(None, _publish, target, start)


def _beside_earlier(pipeline: beam.Pipeline, target: Target) -> Target:
    """Several transforms of one pipeline may each write some splits of one dataset."""
    earlier = [other for other in _earlier.setdefault(pipeline, []) if other.output == target.output]
    for other in earlier:
        if shared := set(other.splits) & set(target.splits):
            raise UsageError(
                f"The split {min(shared)} of {target.output} is written twice. Flatten its examples first."
            )
        if (other.seed, other.classes, other.online) != (target.seed, target.classes, target.online):
            raise UsageError(f"The splits of {target.output} must be written with the same seed, classes and online.")
        if other.roles | target.roles != target.roles | other.roles:
            raise UsageError(f"The splits of {target.output} must give a column the same role.")
    family = (earlier[0].generation if earlier else uuid.uuid4().hex)[:_FAMILY]
    _earlier[pipeline].append(dataclasses.replace(target, generation=family + uuid.uuid4().hex[_FAMILY:]))
    return _earlier[pipeline][-1]


class _StageExamples(beam.DoFn):
    """Rows go to files, and Beam gets only their descriptions. A failed bundle's files are thus never looked at."""

    def __init__(self, target: Target, split: str) -> None:
        self._target = target
        self._split = split
        self._writer: PieceWriter | None = None

    def start_bundle(self) -> None:
        self._intake = self._target.intake(self._split, is_numbered=False)
        self._writer = None

    def process(self, example: Any) -> Any:
        return self._add(self._intake.add(example), is_last=False)

    def finish_bundle(self) -> Any:
        return [GlobalWindows.windowed_value(piece) for piece in self._add(self._intake.flush(), is_last=True)]

    def _add(self, batches: list[pa.RecordBatch], is_last: bool) -> list[Staged]:
        if not (batches or (is_last and self._writer)):
            return []
        with storage.patient():
            writer = self._writer or PieceWriter(self._target.staging)
            self._writer = None
            with contextlib.ExitStack() as unless_kept_open:
                unless_kept_open.push(writer)
                for rows in batches:
                    writer.add_examples(self._split, rows, self._target.seed)
                if is_last or writer.is_full:
                    return [writer.finish()]
                unless_kept_open.pop_all()
        self._writer = writer
        return []


def _refuse_second_run(target: Target, staged: Staged) -> Staged:
    if target.generation in folder.generations(folder.current(target.output, overwrite=True)):
        raise UsageError(f"This pipeline has already written {target.output}. Make a new one to write it again.")
    return staged


def _publish(written: Written, target: Target, start: commits.Replaceable) -> str:
    deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_THE_FOLDER
    while True:
        try:
            with storage.patient(), commits.holding(target.output, uuid.uuid4().hex) as commit:
                return _publish_beside_siblings(commit, written, target, start)
        except locks.BusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1 + uuid.uuid4().int % 100 / 100)  # Two that keep meeting would keep giving way.


def _publish_beside_siblings(
    commit: commits.Commit, written: Written, target: Target, start: commits.Replaceable
) -> str:
    def is_sibling(generation: str) -> bool:
        return generation != target.generation and generation[:_FAMILY] == target.generation[:_FAMILY]

    there = commit.start.manifest
    if there and target.generation in folder.generations(there):  # An earlier attempt got this far.
        return commit.unchanged(is_sibling).fingerprint
    manifest = target.described(written)
    if there and not there.history and any(map(is_sibling, folder.generations(there))):
        splits = dict(sorted((there.splits | manifest.splits).items()))
        if roles := there.recipe.get("roles"):
            manifest = dataclasses.replace(manifest, recipe=manifest.recipe | {"roles": roles | target.roles})
        ours, theirs = State.from_json(manifest.table), State.from_json(there.table)
        state = State([*theirs.row_sets, *ours.row_sets], dict(sorted((theirs.splits | ours.splits).items())))
        manifest = dataclasses.replace(
            manifest, splits=splits, files=there.files | manifest.files, table=state.to_json()
        )
        manifest = dataclasses.replace(manifest, fingerprint=fingerprint_of(manifest))
        return commit.publish(manifest, is_sibling).fingerprint
    return commit.replace(manifest, start, is_sibling).fingerprint


class ReadFromPrebatch(beam.PTransform):
    """Every row of a split once, decoded, as a dict that `WriteToPrebatch` takes.

    Args:
        path: The dataset's folder or URL.
        split: The split's name.
        columns: The columns to read; by default, all.
        version: By default, the latest.

    Example:
        pipeline | ReadFromPrebatch("built", columns=["key", "label"]) | beam.Map(print)
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: str = "train",
        columns: Sequence[str] | None = None,
        *,
        version: int | None = None,
    ) -> None:
        root = storage.absolute(path)
        super().__init__(f"ReadFromPrebatch({storage.name(root)}, {split})")
        manifest = manifests.read(root, version)
        spec = prebatch.Dataset(root, manifest, split).spec
        if isinstance(columns, str):
            columns = [columns]
        names = list(spec if columns is None else columns)
        for name in names:
            if name not in spec:
                raise unknown("column", name, spec)
        self._read = _Read(root, manifest.version, manifest.fingerprint, split, names)
        self._tasks = max(manifest.shard_bytes(manifest.splits[split]) // _READ_TASK_BYTES, _READ_TASKS)

    def expand(self, start: Any) -> PCollection:
        ranges = start | beam.Create([self._tasks], reshuffle=False) | "Plan" >> beam.Map(_ranges, self._read)
        return ranges | spread_lists() | "Read" >> beam.ParDo(self._read)


class _Read(beam.DoFn):
    def __init__(self, root: str, version: int, fingerprint: str, split: str, columns: list[str]) -> None:
        self._root = root
        self._version = version
        self._fingerprint = fingerprint
        self._split = split
        self._columns = columns

    def setup(self) -> None:
        with storage.patient():
            manifest = manifests.read(self._root, self._version)
            if manifest.fingerprint != self._fingerprint:
                raise PrebatchError(f"{self._root} was replaced after this pipeline was put together. Run it again.")
            self.reader = SplitReader(self._root, manifest, self._split)

    def process(self, stored_batches: Any) -> Iterator[Example]:
        lists = [name for name in self._columns if self.reader.spec[name].is_list]
        for _, batch in self.reader.scan_numpy(self._columns, range(*stored_batches)):
            columns: dict[str, Any] = batch | {name: map(Ragged, batch[name]) for name in lists}
            yield from as_rows(columns)


def _ranges(count: int, read: _Read) -> Any:
    read.setup()
    edges = sorted({len(read.reader.index) * number // count for number in range(count + 1)})
    return list(itertools.pairwise(edges))
