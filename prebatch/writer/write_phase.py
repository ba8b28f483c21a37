"""Write: gathers each shard's rows from the pieces, and then describes the splits that the shards make."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prebatch import storage
from prebatch.errors import PrebatchError
from prebatch.execute import Report
from prebatch.format import index, pages
from prebatch.format.columns import Spec, spec_from_json, spec_to_json
from prebatch.format.manifest import StoredFile
from prebatch.format.splits import Split
from prebatch.writer import cuts, folder, pointers, receipts, releases, resuming, shards
from prebatch.writer.accounts import Staged, Tally
from prebatch.writer.cuts import Cut, Span
from prebatch.writer.pointers import NO_LABEL
from prebatch.writer.releases import Release
from prebatch.writer.runs import PART, Stream
from prebatch.writer.staging import Staging

_SIDE_ARRAY_STEP_BYTES = 4 << 20

# Adds columns to a shard's stored batches.
Extend = Callable[[Spec, Iterator[pa.RecordBatch]], tuple[Spec, Iterator[pa.RecordBatch]]]


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that is known about the shards before they are written."""

    staged: Staged
    cuts: dict[str, Cut]  # By the name of each part that has rows.
    extend: Extend | None = None
    notes: Any = None  # The caller's own, for when it publishes.
    extend_name: str = ""  # Differs wherever `extend` may.

    def spans(self, parts: Iterable[str]) -> list[Span]:
        return [span for name in parts for span in cuts.spans(self.cuts[name], self.staged.runs[Stream(PART, name)])]


class WriteTask(NamedTuple):
    span: Span
    extend: Extend | None
    size: int
    number: int
    plan: str  # Names all the tasks together, and so their receipts.
    releases: list[Release]  # Those that wait for it.


class Receipt(NamedTuple):
    """For one span. Its index entries wait in a staged file, so that nobody ever holds those of a whole split."""

    part: str
    first: int
    shards: dict[str, StoredFile]
    side_array: dict[str, StoredFile]  # A file for each of the cut's `side_fields`, in their order.
    entries: tuple[int, int]  # The file, and the length of its one block.


_Result = tuple[Receipt, Spec, Tally]  # With the shards' columns, and the count of each label.


@dataclasses.dataclass(frozen=True)
class Written:
    layout: Layout
    specs: dict[str, Spec]  # By part, like the next.
    receipts: dict[str, list[Receipt]]
    labels: Tally

    @property
    def files(self) -> dict[str, StoredFile]:
        ordered = (receipt for part in sorted(self.receipts) for receipt in self.receipts[part])
        return {path: file for receipt in ordered for path, file in (receipt.shards | receipt.side_array).items()}


@dataclasses.dataclass(frozen=True)
class Write:
    """From a `Layout` to `Written`. The files go to the folder `generation` below the output's `data`.

    With a `key`, which names the write, a later attempt keeps finished shards, and rows are deleted once stored.
    """

    staging: Staging
    output: str
    generation: str
    classes: int = 0
    key: str | None = None
    title = "Writing"

    def tasks(self, layout: Layout) -> list[WriteTask]:
        folder.claim(self.output, self.generation)
        # A small part may read from every file that a large one does, and so comes first.
        names = sorted(layout.cuts, key=lambda name: (layout.cuts[name].shards, name))
        parts = [(layout.staged.runs[Stream(PART, name)], layout.spans([name])) for name in names]
        plan = receipts.name_of(self.key, layout.extend_name, [[run.file for run in runs] for runs, _ in parts])
        planned: list[Release] = []
        if self.key and (planned := releases.planned(self.staging, parts)):
            self.staging.begin_releasing(self.key)
        spans = (span for _, of_part in parts for span in of_part)
        tasks = [WriteTask(span, layout.extend, span.size, number, plan, []) for number, span in enumerate(spans)]
        for release in planned:
            for task in tasks[release.first : release.last + 1]:
                task.releases.append(release)
        return tasks

    def run(self, task: WriteTask, report: Report) -> _Result:
        if not self.key:
            return self._write(task, report)
        return resuming.once(lambda: self._saved(task), lambda: self._write_and_save(task, report))

    def _write(self, task: WriteTask, report: Report) -> _Result:
        span = task.span
        cut = task.span.cut
        wanted = span.pointers(self.staging)
        spec = cut.spec
        batches = _reporting(cuts.stored_batches(self.staging, cut, wanted), report)
        if task.extend:
            spec, batches = task.extend(spec, batches)
        files = {}
        entries = []
        for number, _ in enumerate(range(0, span.size, cut.shard_rows), span.first // cut.shard_rows):
            path = self.path(f"{cut.name}-{number:05d}-of-{cut.shards:05d}.arrow")
            own = itertools.islice(batches, cut.shard_rows // cut.stored_batch)
            files[path], written = shards.write_shard(storage.join(self.output, path), spec, own)
            written["shard"] = number
            entries.append(written.tobytes())
        side_array = {}
        for fields in cut.side_fields:
            path = self.path(f"{cut.name}.{fields[0]}.{span.first}.entries")
            side_array[path] = StoredFile.written(storage.join(self.output, path), _side_array(wanted, fields))
        with self.staging.writing(durable=bool(self.key)) as file:
            _, length = file.append(b"".join(entries))
        labels = Tally()
        if self.classes:
            for label, count in zip(*np.unique(wanted["label"], return_counts=True), strict=True):
                labels.counts[cut.name, int(label)] = int(count)
        return Receipt(cut.name, span.first, files, side_array, (file.number, length)), spec, labels

    def _write_and_save(self, task: WriteTask, report: Report) -> _Result:
        receipt, spec, labels = result = self._write(task, report)
        files = [
            {path: dataclasses.astuple(file) for path, file in some.items()}
            for some in (receipt.shards, receipt.side_array)
        ]
        saved = [*files, receipt.entries, spec_to_json(spec), receipts.tally_to_json(labels)]
        receipts.write(self._receipt_url(task, task.number), saved, durable=True)
        self._release(task, task.releases)
        return result

    def _saved(self, task: WriteTask) -> _Result | None:
        """What an earlier attempt gave, if its files are still there."""
        if not (saved := receipts.read(self._receipt_url(task, task.number))):
            return None
        *listed, (entries_file, entries_bytes), spec, labels = saved
        files, side_array = ({path: StoredFile(*file) for path, file in some.items()} for some in listed)
        sizes = {path: file.size for path, file in (files | side_array).items()}
        sizes |= {path + pages.SUFFIX: pages.table_bytes(file.size) for path, file in files.items() if file.pages}
        for path, size in sizes.items():
            if not (there := storage.stat(storage.join(self.output, path))) or there.size != size:
                return None
        if not self.staging.has({entries_file: entries_bytes}):
            return None
        self._release(task, [release for release in task.releases if release.last == task.number])
        receipt = Receipt(task.span.cut.name, task.span.first, files, side_array, (entries_file, entries_bytes))
        return receipt, spec_from_json(spec), receipts.tally_from_json(labels)

    def _release(self, task: WriteTask, candidates: list[Release]) -> None:
        """Of two tasks that end together, at least one sees the other's receipt."""

        @functools.cache
        def is_done(number: int) -> bool:
            return storage.stat(self._receipt_url(task, number)) is not None

        for release in candidates:
            if all(map(is_done, range(release.last, release.first - 1, -1))):
                self.staging.remove(release.files(self.staging))

    def _receipt_url(self, task: WriteTask, number: int) -> str:
        return receipts.url_of(self.staging, task.plan, number)

    def finish(self, layout: Layout, results: Iterable[_Result]) -> Written:
        written = Written(layout, {}, {name: [] for name in layout.cuts}, Tally())
        for receipt, spec, labels in results:
            written.receipts[receipt.part].append(receipt)
            written.specs[receipt.part] = spec
            written.labels.add(labels)
        for of_part in written.receipts.values():
            of_part.sort(key=lambda receipt: receipt.first)
        return written

    def path(self, name: str) -> str:
        """Where a file of the dataset goes, relative to the output."""
        return f"data/{self.generation}/{name}"

    def split(self, written: Written, name: str, parts: Sequence[str]) -> tuple[Split, StoredFile]:
        """Writes the index of a split that is those parts end to end. Its accounts know of no dropped record."""
        spec = written.specs[parts[0]]
        path = self.path(f"{name}.index")
        paths: list[str] = []
        examples = 0

        def blocks() -> Iterator[bytes]:
            nonlocal examples
            for part in parts:
                for block in self.staging.each(self._entries, written.receipts[part]):
                    entries = np.frombuffer(bytearray(block), index.entry_type(spec))
                    entries["shard"] += len(paths)
                    examples += int(entries["rows"].sum())
                    yield entries.tobytes()
                paths.extend(shard for receipt in written.receipts[part] for shard in receipt.shards)

        index_file = StoredFile.written(storage.join(self.output, path), blocks())
        if examples != sum(written.layout.cuts[part].rows for part in parts) or len(set(paths)) < len(paths):
            raise lost_rows(name)
        counts = [written.labels.sum(parts, label) for label in range(self.classes)]
        labels = {"class_counts": counts, "unlabelled": written.labels.sum(parts, NO_LABEL)} if any(counts) else {}
        stored_batch = written.layout.cuts[parts[0]].stored_batch
        split = Split(examples, examples, {}, 0, spec, stored_batch, paths, path, labels=labels)
        return split, index_file

    def _entries(self, receipt: Receipt) -> memoryview:
        file, length = receipt.entries
        return self.staging.read(file, [(0, length)])[0]


def lost_rows(split: str) -> PrebatchError:
    return PrebatchError(f"The runner lost or repeated rows of {split}, so nothing was published. Run it again.")


def _side_array(entries: np.ndarray, fields: Sequence[str]) -> Iterator[bytes]:
    kind = np.dtype([(name, entries.dtype[name]) for name in fields])
    step = _SIDE_ARRAY_STEP_BYTES // kind.itemsize
    for start in range(0, len(entries), step):
        yield pointers.narrowed(entries[start : start + step], kind).tobytes()


def _reporting(batches: Iterable[pa.RecordBatch], report: Report) -> Iterator[pa.RecordBatch]:
    done = 0
    for batch in batches:
        done += len(batch)
        report(done)
        yield batch
