"""Runs a teacher over raw input or stored rows. Each task leaves a part of a Parquet table, which is its checkpoint."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_jobs.labels import deciding, prediction_tables
from beam_jobs.labels.classes import whole_number
from beam_jobs.labels.teacher import memory
from beam_jobs.labels.teacher.memory import CachedTeacher
from beam_jobs.labels.teacher.teachers import Teacher
from beam_jobs.recipe.settings import PseudoLabels
from beam_jobs.recipe.watched_files import WatchedFiles
from prebatch import storage
from prebatch.execute import Report
from prebatch.table import functions
from prebatch.writer import pointers

_METADATA_KEY = b"prebatch.teacher"

Predicted = tuple[Sequence[str], np.ndarray]  # Keys, and an entry of `deciding.predicted_fields` for each.


@dataclasses.dataclass(frozen=True)
class ModelPlan:
    """All that a worker needs to load a teacher."""

    location: str
    settings: dict[str, Any]  # `pseudo_labels`.
    classes: list[str] | None
    run: str  # Each run loads it anew, since the weights may have changed in between.
    earlier_table: str | None = None  # What the same teacher said in the build before.

    @property
    def pseudo(self) -> PseudoLabels:
        return PseudoLabels.model_construct(**self.settings)

    def loaded(self) -> CachedTeacher:
        def load() -> CachedTeacher:
            return CachedTeacher(Teacher(self.location, self.pseudo, self.classes), self.pseudo, self.earlier_table)

        return functions.loaded_once(json.dumps(dataclasses.astuple(self)), load)


class TeacherInput(Protocol):
    def part(self, task: Any) -> str:
        """The name of the task's file."""

    def predicted(self, task: Any, model: CachedTeacher, report: Report) -> Iterator[Predicted]:
        """Batches never span tasks, so that no prediction depends on how tasks were dealt to workers."""


@dataclasses.dataclass(frozen=True)
class Predict:
    """A phase whose state is its tasks, before and after."""

    feed: TeacherInput
    model: ModelPlan
    folder: str
    watched: WatchedFiles
    title = "Labelling"
    runs_model = True

    def url(self, task: Any) -> str:
        return storage.join(self.folder, self.feed.part(task))

    def tasks(self, planned: list[Any]) -> list[Any]:
        done = {file.url for file in storage.walk(self.folder)}
        by_url = {self.url(task): task for task in planned}  # Tasks with one file have the same work.
        return [task for url, task in by_url.items() if url not in done]

    def run(self, task: Any, report: Report) -> None:
        model = self.model.loaded()
        keys: list[str] = []
        entries = [np.zeros(0, model.dtype)]
        for some_keys, predictions in self.feed.predicted(task, model, report):
            keys += some_keys
            entries.append(pointers.narrowed(predictions, model.dtype))
        self.watched.check()
        table = _as_table(keys, pointers.joined(entries))
        if any(whole_number(name) is not None for name in self.model.classes or ()):  # `label` could pass for a name.
            table = table.rename_columns({"label": "label_number"})
        with storage.writing(self.url(task), durable=True) as file:
            pq.write_table(table.replace_schema_metadata({_METADATA_KEY: json.dumps(model.teacher.description)}), file)

    def finish(self, planned: list[Any], results: Iterable[None]) -> list[Any]:
        for _ in results:  # An executor may run the tasks only as their results are asked for.
            pass
        functions.unload()
        return planned


def description(url: str) -> dict[str, Any]:
    """How the teacher was run. Every part holds it, so that a command which loads no model knows it too."""
    with storage.open_read(url) as file:
        return json.loads(pq.read_schema(file).metadata[_METADATA_KEY])


def read_part(url: str, pseudo: PseudoLabels) -> np.ndarray:
    """Its predictions, in the order in which they were made."""
    dtype = np.dtype(deciding.predicted_fields(pseudo))
    with storage.open_read(url) as file:
        batches = list(pq.ParquetFile(file).iter_batches())
    entries = [prediction_tables.filled(np.zeros(len(batch), dtype), batch, pseudo) for batch in batches]
    return pointers.joined([np.zeros(0, dtype), *entries])


def _as_table(keys: list[str], entries: np.ndarray) -> pa.Table:
    columns = {"key": pa.array(keys, pa.string())}
    for name in (entries.dtype.names or ())[len(pointers.HASHES) :]:
        values = pa.array(entries[name].flatten())
        shape = entries[name].shape
        columns[name] = pa.FixedSizeListArray.from_arrays(values, shape[1]) if shape[1:] else values
    digests = np.stack([entries["hash"], entries["check"]], axis=1).astype(">u8").tobytes()
    columns[memory.COLUMN] = pa.Array.from_buffers(pa.binary(16), len(entries), [None, pa.py_buffer(digests)])
    return pa.table(columns).rename_columns({"prediction": "label"})
