"""Predict: runs the teacher over a unit, and leaves one part of a lasting table. Parts are its checkpoints."""

import contextlib
import functools
import itertools
import json
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_jobs.formats import keylists
from beam_jobs.labels import deciding, prediction_tables
from beam_jobs.labels.classes import whole_number
from beam_jobs.labels.teacher import views
from beam_jobs.recipe import splits
from beam_jobs.source import Record, Rows, Source
from beam_jobs.steps import items, prepare
from beam_jobs.steps.items import Item
from beam_jobs.steps.job import Job, Task
from beam_jobs.steps.signals import Heartbeat
from prebatch import storage, threads
from prebatch.errors import InputError, UsageError
from prebatch.format.columns import spec_of

if TYPE_CHECKING:
    from beam_jobs.labels.teacher.labeller import Labeller

_METADATA_KEY = b"prebatch.teacher"

Viewed = tuple[str, np.ndarray]  # A key, and the views of its photo.


def folder(job: Job) -> str:
    return storage.join(job.output, job.provenance["teacher"]["predictions"])


def part(job: Job, unit: int) -> str:
    return storage.join(folder(job), f"part-{unit:05d}-of-{job.tasks:05d}.parquet")


def unfinished(job: Job, tasks: list[Task]) -> list[Task]:
    there = {file.url for file in storage.walk(folder(job))}
    return [task for task in tasks if part(job, task.number) not in there]


def description(job: Job) -> dict[str, Any]:
    """How the teacher was run. Every part holds it, so that a build which loads no model knows it too."""
    with storage.open_read(part(job, 0)) as file:
        return json.loads(pq.read_schema(file).metadata[_METADATA_KEY])


def predict_unit(task: Task, job: Job, labeller: "Labeller", total_bytes: int) -> str:
    """Batches never span units, so that no prediction depends on how units were dealt to workers."""
    heartbeat = Heartbeat(job.channel, "Labelling", task.number, total_bytes, items.name_of(job.units(task)))
    batches, done = [], 0
    with contextlib.closing(_viewed(job, task, labeller)) as stream:

        def photos() -> Iterator[Viewed]:
            for position, viewed in stream:
                heartbeat.beat(min(position, task.size), done)
                yield from viewed

        waiting = photos()
        while batch := list(itertools.islice(waiting, labeller.photos_at_once)):
            batches.append(_predictions(labeller, batch))
            done += len(batch)
    _write_part(job, task, pa.Table.from_batches(batches, prediction_tables.SCHEMA), labeller.description)
    heartbeat.beat(task.size, done, final=True)
    return part(job, task.number)


def _predictions(labeller: "Labeller", batch: list[Viewed]) -> pa.RecordBatch:
    keys = [key for key, _ in batch]
    label, confidence = views.vote(labeller.logits(np.stack([viewed for _, viewed in batch])))
    if (broken := np.isnan(confidence)).any():
        raise InputError(f"The teacher gives NaN or infinite scores for {keys[broken.argmax()]!r}. Check its weights.")
    return pa.record_batch([keys, label, confidence], schema=prediction_tables.SCHEMA)


def _write_part(job: Job, task: Task, table: pa.Table, how: dict[str, Any]) -> None:
    if any(whole_number(name) is not None for name in job.classes or ()):  # `label` could be read as a name.
        table = table.rename_columns({"label": "label_number"})
    with storage.writing(part(job, task.number), durable=True) as file:
        pq.write_table(table.replace_schema_metadata({_METADATA_KEY: json.dumps(how)}), file)


def _viewed(job: Job, task: Task, labeller: "Labeller") -> Generator[tuple[int, list[Viewed]]]:
    """Decodes ahead of the model, in as many threads as the unit's share of the input is worth."""
    trained_on = splits.trained_on(job.recipe)
    as_decoded = prepare.Steps(
        job.recipe.model_copy(update={"preprocess": "", "codecs": {}, "filters_after_preprocess": []})
    )
    look = functools.partial(_look, job, job.source(task), as_decoded, labeller)
    decoders = job.decoder_threads(task)
    stream = items.of_units(job.recipe, job.source(task), job.units(task), task.is_unlabelled)
    groups = as_decoded.grouped(item for item in stream if item.split in trained_on)
    yield from threads.mapped(look, _few_at_a_time(groups, labeller.photos_at_once), decoders)


def _few_at_a_time(groups: Iterator[list[Item]], count: int) -> Iterator[list[Item]]:
    for group in groups:
        yield from (group[start : start + count] for start in range(0, len(group), count))


def _look(
    job: Job, source: Source, as_decoded: prepare.Steps, labeller: "Labeller", group: list[Item]
) -> tuple[int, list[Viewed]]:
    """The views of the rows that need a prediction. Staging will count the records that are dropped here."""
    listed = keylists.key_set(job.recipe.labelled) if job.recipe.labelled else frozenset()
    viewed = []
    for item in group:  # One by one, since photos differ in size.
        for _, rows, found in as_decoded.prepare(source, [item]).finished:
            keys = rows["key"].to_pylist()
            found["is_labelled"] = [key in listed or splits.is_labelled_by_default(job.recipe) for key in keys]
            for row in np.flatnonzero(~deciding.has_usable_label(found)):
                viewed.append((keys[row], labeller.views_of(_photo(rows[row : row + 1], item))))
    return group[-1].position, viewed


def _photo(row: pa.RecordBatch, item: Record | Rows) -> np.ndarray:
    column = spec_of(row.schema).get("image")
    if not column or column.dtype != "uint8" or len(column.shape) < 2 or column.shape[2:] not in ((), (1,), (3,)):
        raise UsageError(
            f"A teacher needs a uint8 `image`, RGB or grey, but in {item.file} it is {column or 'absent'}."
        )
    pixels = np.atleast_3d(column.to_numpy(row["image"])[0])
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)
