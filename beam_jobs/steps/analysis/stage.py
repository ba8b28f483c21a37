"""Analyse: full passes over the training split, which end in one graph for every split."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.pvalue import AsSingleton, PCollection

from beam_jobs.labels import joining
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import Analysis
from beam_jobs.steps import items, prepare
from beam_jobs.steps.analysis import portable, results
from beam_jobs.steps.analysis.function import AnalysisFunction
from beam_jobs.steps.analysis.portable import Graph
from beam_jobs.steps.heartbeats import Heartbeat
from beam_jobs.steps.job import InputTask, Job
from beam_jobs.steps.on_beam import spread_lists, step
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.format.columns import Spec, spec_of
from prebatch.writer import batching, cuts, receipts
from prebatch.writer.cuts import Span
from prebatch.writer.write_phase import Layout

# Analysers reduce a batch before Beam sees it, so larger batches make less work.
_BATCH_ROWS = 16_384
_BATCH_BYTES = 8 << 20


@dataclasses.dataclass(frozen=True)
class Analyse:
    """The step from a layout to one whose shards get the graph's columns. tf.Transform needs Beam for it."""

    job: Job
    tasks: list[InputTask]

    def on_beam(self, layout: PCollection) -> PCollection:
        analysed = layout | "Analyse" >> _analyse(self.job, self.tasks, self.job.recipe.analysis)
        return layout | "Extend" >> step(self.job.channel, _extended, AsSingleton(analysed))


def _extended(layout: Layout, analysed: results.Analysed) -> Layout:
    notes = dataclasses.replace(layout.notes, analysed=analysed)
    return dataclasses.replace(layout, extend=analysed.applied, extend_name=analysed.graph.url, notes=notes)


@beam.ptransform_fn
def _analyse(layout: PCollection, job: Job, tasks: list[InputTask], settings: Analysis) -> PCollection:
    """Gives one `results.Analysed`."""
    function = AnalysisFunction(settings, _first_columns(job, tasks))
    read, dtypes = function.trace()

    def run_pass(graph: AsSingleton) -> PCollection:
        spans = layout | "Spans" >> step(job.channel, _spans, job.recipe.training_splits[0]) | spread_lists()
        return spans | beam.FlatMap(_run_pass, job, function, read, graph)

    receipt = receipts.url_of(job.staging, "analysis", job.fingerprint)
    if (saved := receipts.read(receipt)) and storage.stat(saved["graph"]):  # Shards may have been written with it.
        graph = layout.pipeline | beam.Create([Graph(saved["graph"])])
        assets = saved["assets"]
    else:
        graph, assets = portable.analyse(layout.pipeline, job, function, run_pass)
        graph |= "Note" >> step(job.channel, _noted, receipt, assets)
    return graph | "Save" >> step(job.channel, results.save, job, function, dtypes, assets)


def _noted(graph: Graph, receipt: str, assets: dict[str, str]) -> Graph:
    receipts.write(receipt, {"graph": graph.url, "assets": assets})
    return graph


def _first_columns(job: Job, tasks: list[InputTask]) -> Spec:
    """tf.Transform needs the columns while the job is being put together, so the launcher decodes one row."""
    split = job.recipe.training_splits[0]
    steps = prepare.Steps(job.recipe)
    members = splits.members(job.recipe, split)
    if job.recipe.splits and split not in job.recipe.splits:
        raise UsageError(f"`analysis` runs over the split {split}, which `splits` leaves out. Add it there.")
    bad = None
    for task in tasks:
        if task.stretch and task.stretch.number:  # Each file once, and whole.
            continue
        for item in items.of_units(job.recipe, job.source(task), job.planned_units(task), task.is_unlabelled):
            if item.split in members:
                prepared = steps.prepare(job.source(task), [item])
                if prepared.finished:
                    spec = spec_of(prepared.finished[0].rows.schema)
                    return spec | joining.label_columns(job.recipe, spec)
                bad = bad or next((record for record in prepared.dropped if record.is_bad), None)
    cause = f" {bad.key} in {bad.file}: {bad.reason}." if bad else " Set training_splits, or loosen the filters."
    raise InputError(f"`analysis` runs over the split {split}, which has no rows.{cause}")


def _spans(layout: Layout, split: str) -> list[tuple[int, int, Span]]:
    spans = layout.spans(part.name for part in layout.notes.splits[split] if part.name in layout.cuts)
    total = sum(span.size for span in spans)
    return [(number, total, span) for number, span in enumerate(spans)]


def _run_pass(
    numbered: Any, job: Job, function: AnalysisFunction, read: list[str], graph: Graph
) -> Iterator[dict[str, Any]]:
    number, total, span = numbered
    with job.channel.working():
        heartbeat = Heartbeat(job.channel, "Analysing", number, total)
        done = 0
        spec = span.cut.spec
        model = results.loaded(graph, tuple(read))
        batches = cuts.stored_batches(job.staging, span.cut, span.pointers(job.staging))
        for batch in batching.joined(batches, _BATCH_BYTES, _batch_rows(spec, read)):
            outputs = results.run(model, function.feed(batch, spec, read), len(batch), batch["key"][0].as_py())
            yield {name: np.asarray(value) for name, value in outputs.items()}
            done += len(batch)
            heartbeat.beat(done, done)
        heartbeat.end(done)


def _batch_rows(spec: Spec, read: list[str]) -> int:
    """Counts rows as they are fed, since a codec can make them far smaller while they are stored."""
    row_bytes = sum(spec[name].row_bytes for name in read if name in spec and spec[name].is_numeric)
    return min(_BATCH_ROWS, _BATCH_BYTES // max(row_bytes, 1))
