"""Runs a teacher over stored rows. Each task leaves a file, so that a run which was killed goes on from there."""

import dataclasses
import functools
import json
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from beam_jobs.labels import deciding
from beam_jobs.labels.teacher.teachers import Teacher
from beam_jobs.launch import fingerprints
from beam_jobs.recipe.settings import PseudoLabels
from prebatch import storage
from prebatch.format import selection
from prebatch.format.manifest import Manifest
from prebatch.format.splits import Segment
from prebatch.reader.splits import SplitReader
from prebatch.writer.phases import Report
from prebatch.writer.pointers import NO_LABEL

TASK_BYTES = 256 << 20
TASK_ROWS = 1 << 16

_loading = threading.Lock()


class Task(NamedTuple):
    stock: int
    first: int
    rows: int
    wanted: bytes  # A bit for each of those rows.
    size: int


@dataclasses.dataclass(frozen=True)
class Predict:
    """A phase whose state is its tasks."""

    root: str
    manifest: Manifest
    segments: dict[int, Segment]  # By stock.
    folder: str
    location: str
    settings: dict[str, Any]
    run_id: str
    title = "Labelling"

    def plan(self, stock: int, wanted: np.ndarray) -> Iterator[Task]:
        segment = self.segments[stock]
        row_bytes = sum(self.manifest.files[path].size for path in segment.shards) // segment.stored
        step = max(min(TASK_BYTES // max(row_bytes, 1), TASK_ROWS), 1)
        for first in range(0, len(wanted), step):
            some = wanted[first : first + step]
            yield Task(stock, first, len(some), selection.to_bytes(some), int(some.sum()))

    def tasks(self, planned: list[Task]) -> list[Task]:
        there = {file.url for file in storage.walk(self.folder)}
        return [task for task in planned if task.size and self._url(task) not in there]

    def run(self, task: Task, report: Report) -> None:
        with _loading:
            teacher = _teacher(self.location, json.dumps([self.settings, self.manifest.classes]), self.run_id)
        reader = SplitReader(self.root, self.manifest, self.segments[task.stock])
        places = np.flatnonzero(selection.from_bytes(task.wanted, task.rows))
        found, names = self._nothing(task), teacher.reads(reader.spec)
        for start in range(0, len(places), teacher.rows_at_once):
            some = places[start : start + teacher.rows_at_once]
            found[some] = teacher.predict_batch(reader.take(some + task.first, names))
            report(start + len(some))
        storage.write(self._url(task), found.tobytes(), durable=True)

    def finish(self, planned: list[Task], results: Iterable[None]) -> int:
        return len(list(results))

    def result(self, task: Task) -> np.ndarray:
        nothing = self._nothing(task)
        return np.frombuffer(storage.read(self._url(task)), nothing.dtype) if task.size else nothing

    def _nothing(self, task: Task) -> np.ndarray:
        found = np.zeros(task.rows, deciding.predicted_fields(PseudoLabels.model_construct(**self.settings)))
        found["prediction"], found["confidence"] = NO_LABEL, np.nan
        return found

    def _url(self, task: Task) -> str:
        segment = self.segments[task.stock]
        indexes = [segment.index, *(group.index for group in segment.groups)]
        content = [self.manifest.files[path].checksum for path in indexes]
        return storage.join(self.folder, f"{fingerprints.of(content, task.first, task.rows, task.wanted.hex())}.rows")


@functools.lru_cache(1)
def _teacher(location: str, described: str, run_id: str) -> Teacher:
    """Once in each process, and again for each run, since the weights may have changed in between."""
    settings, classes = json.loads(described)
    return Teacher(location, PseudoLabels.model_construct(**settings), classes)


def forget_teacher() -> None:
    _teacher.cache_clear()
