"""Predict: feeds a build's teacher the raw input. Its parts make a table that outlasts the build."""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from beam_jobs import cutting
from beam_jobs.formats import keylists
from beam_jobs.labels import deciding
from beam_jobs.labels.teacher import predicting, range_trial
from beam_jobs.labels.teacher.memory import CachedTeacher
from beam_jobs.labels.teacher.predicting import ModelPlan, Predict, Predicted
from beam_jobs.labels.teacher.range_trial import RangeTrial, TrialRows
from beam_jobs.labels.teacher.teachers import Teacher
from beam_jobs.recipe import splits
from beam_jobs.recipe.settings import is_function
from beam_jobs.source import Record, Source, Unit
from beam_jobs.steps import items, prepare
from beam_jobs.steps.items import Item
from beam_jobs.steps.job import InputTask, Job
from prebatch import storage, threads
from prebatch.execute import Report, Step
from prebatch.format import codecs
from prebatch.format.columns import Column, arrow_schema, spec_of
from prebatch.iterables import batched
from prebatch.table import probes
from prebatch.writer import rows as writer_rows
from prebatch.writer.folder import current

Viewed = tuple[str, Any]  # A key, and what the teacher is to see of its row.

_TASKS_SAMPLED = 8  # Each is read to its end.


def phases(job: Job) -> list[Step]:
    feed = _RawInput(job)
    predict = Predict(feed, _model(job, _earlier_table(job)), folder(job), job.watched)
    return [RangeTrial(predict, feed), predict] if range_trial.applies_to(predict.model) else [predict]


def folder(job: Job) -> str:
    return storage.join(job.output, job.provenance["teacher"]["predictions"])


def part(job: Job, task: int) -> str:
    return storage.join(folder(job), f"part-{task:05d}-of-{job.tasks:05d}.parquet")


def description(job: Job) -> dict[str, Any]:
    return predicting.description(part(job, 0))


def is_outdated(job: Job, tasks: Iterable[tuple[InputTask, list[Unit]]]) -> bool:
    """Whether the job's table was made by a function that gives other scores now, as it does with other weights.

    Each of `tasks` comes with its planned units. A function that does not load here is taken to be the same.
    """
    done = {file.url for file in storage.walk(folder(job))}
    if not (done and is_function(job.provenance["teacher"]["location"])):
        return False
    try:
        model = _model(job, None).loaded()
    except Exception:  # The user's code may raise anything.
        return False
    for task, units in tasks:
        url = part(job, task.number)
        if url in done and len(said := predicting.read_part(url, _model(job, None).pseudo)):
            if task.stretch:
                cut = cutting.cut_here(job.source(task), units[0], task.stretch.count)
                units = list(filter(None, itertools.islice(cut, task.stretch.number, task.stretch.number + 1)))
            with contextlib.closing(_viewed(job, task, units, model.teacher)) as stream:
                first = list(itertools.islice(itertools.chain.from_iterable(some for _, some in stream), probes.ROWS))
            return not model.teacher.still_gives([viewed for _, viewed in first], said[: len(first)])
    return False


def _model(job: Job, earlier_table: str | None) -> ModelPlan:
    location = job.provenance["teacher"]["location"]
    return ModelPlan(location, job.keys["pseudo_labels"], job.classes, job.channel.folder, earlier_table)


def _earlier_table(job: Job) -> str | None:
    """That of the dataset which this build replaces, if the same model made it in the same way."""
    there = current(job.output, overwrite=True)
    own = job.provenance["teacher"]
    theirs = there.provenance.get("teacher", {}) if there else {}
    is_alike = theirs.get("model") == own["model"] and not own.get("forced")
    return storage.join(job.output, theirs["predictions"]) if is_alike else None


@dataclasses.dataclass(frozen=True)
class _RawInput:
    job: Job

    def part(self, task: InputTask) -> str:
        return storage.name(part(self.job, task.number))

    def predicted(self, task: InputTask, model: CachedTeacher, report: Report) -> Iterator[Predicted]:
        units = self.job.units(task)
        count = 0
        if not units:
            return
        report(0, what=items.name_of(units))
        with contextlib.closing(_viewed(self.job, task, units, model.teacher)) as stream:

            def rows() -> Iterator[Viewed]:
                for position, viewed in stream:
                    report(min(position, task.size), count)
                    yield from viewed

            for batch in batched(rows(), model.teacher.rows_at_once):
                keys = [key for key, _ in batch]
                yield keys, model.predict(keys, [viewed for _, viewed in batch])
                count += len(batch)
        report(task.size, count)

    def sample(self, planned: list[InputTask], model: CachedTeacher) -> TrialRows:
        """Input is often sorted by class, so rows are drawn by their keys' hashes, from tasks that lie apart."""
        job, teacher = self.job, model.teacher
        with_records = [task for task in planned if job.units(task)]
        tasks = [task for task in with_records if not task.is_unlabelled] or with_records
        tasks = tasks[:: math.ceil(len(tasks) / _TASKS_SAMPLED) or 1]
        steps = _steps_before_teacher(job)
        looked: list[Any] = []
        labels = []
        for task in tasks:
            source = job.source(task)
            stream = items.of_units(job.recipe, source, job.units(task), task.is_unlabelled)
            count = range_trial.PHOTOS // len(tasks)
            for item in heapq.nsmallest(count, stream, _draw):
                for _, rows, entries in steps.prepare(source, [item]).finished:
                    first = rows.select(teacher.reads(spec_of(rows.schema))).slice(0, 1)
                    looked += map(teacher.look, writer_rows.to_examples(first))
                    labels.append(entries["label"][0])
        return TrialRows(looked, np.array(labels))


def _draw(item: Item) -> tuple[bool, int]:
    """Records that a subset leaves out come last."""
    if isinstance(item, Record):
        return bool(item.filtered), xxhash.xxh3_64_intdigest(item.key.encode())
    return False, xxhash.xxh3_64_intdigest(item.table["key"][0].as_py().encode())


def _steps_before_teacher(job: Job) -> prepare.Steps:
    """A function sees rows as they will be stored, and a network makes its own crops of the whole photo."""
    undone: dict[str, Any] = {"codecs": job.recipe.lossy_codecs}
    if not is_function(job.provenance["teacher"]["location"]):
        undone = {"codecs": {}, "preprocess": "", "filters_after_preprocess": []}
    return prepare.Steps(job.recipe.model_copy(update=undone | {"near_dedupe": None}))


def _viewed(job: Job, task: InputTask, units: list[Unit], teacher: Teacher) -> Generator[tuple[int, list[Viewed]]]:
    """Decodes ahead of the model, in as many threads as the task's share of the input is worth."""
    trained_on = splits.trained_on(job.recipe)
    steps = _steps_before_teacher(job)
    look = functools.partial(_look, job, job.source(task), steps, teacher)
    stream = items.of_units(job.recipe, job.source(task), units, task.is_unlabelled)
    groups = steps.grouped(item for item in stream if item.split in trained_on)
    yield from threads.mapped(look, _few_at_a_time(groups, teacher.rows_at_once), job.decoder_threads(task))


def _few_at_a_time(groups: Iterator[list[Item]], count: int) -> Iterator[list[Item]]:
    for group in groups:
        yield from (group[start : start + count] for start in range(0, len(group), count))


def _look(
    job: Job, source: Source, steps: prepare.Steps, teacher: Teacher, group: list[Item]
) -> tuple[int, list[Viewed]]:
    """What the teacher sees of the rows that need it. Staging will count the records that are dropped here."""
    listed = keylists.key_set(job.recipe.labelled) if job.recipe.labelled else None
    # A network's rows skip `preprocess`, which may yet make their label.
    has_final_label = not job.recipe.preprocess or is_function(job.provenance["teacher"]["location"])
    viewed: list[Viewed] = []
    for item in group:  # One by one, since photos differ in size.
        for _, rows, entries in steps.prepare(source, [item]).finished:
            spec = spec_of(rows.schema)
            if has_final_label:
                deciding.require_class_numbers(spec, item.split)
            # With no list, no row is skipped: those with a true label are all that the teacher can be scored on.
            entries["is_labelled"] = listed.has(rows["key"].to_pylist()) if listed else False
            needy = rows.filter(~deciding.has_usable_label(entries))
            examples = writer_rows.to_examples(_decoded(needy.select(teacher.reads(spec))))
            viewed += ((example["key"], teacher.look(example)) for example in examples)
    return group[-1].position, viewed


def _decoded(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Lossy codecs are for images of one shape."""
    spec = spec_of(rows.schema)
    arrays = rows.columns
    for number, (name, column) in enumerate(spec.items()):
        if column.codec:
            images = np.empty((len(rows), *column.shape), column.dtype)
            decode = codecs.row_decoder(column)
            for frame, image in zip(rows[name].to_pylist(), images, strict=True):
                decode(frame, image)
            spec[name] = Column(column.dtype, column.shape)
            arrays[number] = spec[name].to_arrow(images)
    return pa.record_batch(arrays, arrow_schema(spec))
