"""The Beam pipeline. Its steps are plain functions in `stages`; only pointers pass between them."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsDict, AsIter, AsSingleton, PCollection

from beam_jobs.labels import prediction_tables
from beam_jobs.steps import checks, predict, publish, rank, scatter, select, signals, stage, write
from beam_jobs.steps.job import Job, Task
from beam_jobs.steps.ledgers import Census
from transforms import quiet_import


def construct(pipeline: beam.Pipeline, job: Job, tasks: list[Task]) -> None:
    tables = pipeline | "Predict" >> _prediction_files(job, tasks)
    units = pipeline | "Plan" >> spread(tasks) | "AfterPredict" >> after(tables)

    pieces = units | "Stage" >> step(stage.stage_unit, job)
    census = AsSingleton(pieces | "Count" >> _count(job))

    buckets = (pieces, tables) | "Scatter" >> _scatter(job, census) | "Select" >> step(select.join, job, census)
    if job.recipe.pseudo_labels and job.recipe.pseudo_labels.max_per_class:
        buckets |= "CapClasses" >> _cap_classes(job, job.recipe.pseudo_labels.max_per_class)

    layout = buckets | "LayOut" >> _lay_out(job, census)
    ranked = buckets | "Rank" >> step(rank.to_shards, job, AsSingleton(layout))

    analysed = None
    if job.recipe.analysis:
        analyse = quiet_import.with_tensorflow("beam_jobs.steps.analysis.stage").analyse
        analysed = AsSingleton(ranked | "Analyse" >> analyse(job, tasks, job.recipe.analysis, AsSingleton(layout)))

    shards = ranked | "ByShard" >> beam.GroupByKey()
    receipts = shards | "Write" >> step(write.write_shard, job, AsSingleton(layout), analysed)
    layout | "Publish" >> step(publish.publish, job, AsIter(receipts), AsIter(pieces), analysed)


def step(function: Callable[..., Iterable[Any]], job: Job, *side_inputs: Any) -> beam.PTransform:
    """Runs `function(element, job, *side_inputs)`, with its errors reported to the launcher."""
    return beam.FlatMap(_run_step, function, job, *side_inputs)


def _run_step(element: Any, function: Any, job: Job, *side_inputs: Any) -> Iterator[Any]:
    with signals.reporting(job):
        yield from function(element, job, *side_inputs)


def after(work: PCollection) -> beam.PTransform:
    """Holds elements back until `work` is complete."""
    return beam.Map(lambda element, _: element, AsIter(work))


@beam.ptransform_fn
def spread(start: Any, values: list[Any]) -> PCollection:
    """Hands the values to different workers, in order. `Reshuffle` would lose the order, largest first."""
    numbered = start | beam.Create(list(enumerate(values)), reshuffle=False).with_output_types(tuple[int, Any])
    return numbered | beam.GroupByKey() | beam.FlatMap(operator.itemgetter(1))


@beam.ptransform_fn
def _prediction_files(start: Any, job: Job, tasks: list[Task]) -> PCollection:
    origin = job.recipe.pseudo_labels
    if not (origin and origin.teacher):
        files = prediction_tables.files(origin.table) if origin and origin.table else []
        return start | spread([file.url for file in files])
    parts = start | "Parts" >> spread([predict.part(job, task.number) for task in tasks])
    if not (unfinished := predict.unfinished(job, tasks)):
        return parts
    from beam_jobs.steps.inference import run_teacher

    written = start | "Unfinished" >> spread(unfinished) | run_teacher(job, unfinished)
    return parts | "AfterTeacher" >> after(written)


@beam.ptransform_fn
def _count(pieces: PCollection, job: Job) -> PCollection:
    def merge(parts: Iterable[Census]) -> Census:
        with signals.reporting(job):
            return Census.merged(parts)

    censuses = pieces | beam.Map(operator.attrgetter("census")) | beam.CombineGlobally(merge)
    return censuses | "Check" >> step(checks.check_census, job)


@beam.ptransform_fn
def _scatter(inputs: tuple[PCollection, PCollection], job: Job, census: AsSingleton) -> PCollection:
    pieces, tables = inputs
    lists = pieces.pipeline | "NameLists" >> spread([name for name in scatter.LISTS if getattr(job.recipe, name)])
    parcels = (
        pieces | "Pointers" >> step(scatter.scatter_piece, job, census),
        tables | "Predictions" >> step(scatter.scatter_predictions, job, census),
        lists | "Lists" >> step(scatter.scatter_list, job, census),
    )
    return parcels | beam.Flatten() | beam.GroupByKey()


@beam.ptransform_fn
def _cap_classes(buckets: PCollection, job: Job, cap: int) -> PCollection:
    least_merit = (
        buckets
        | beam.FlatMap(select.merits_by_class).with_output_types(tuple[int, Any])
        | beam.CombinePerKey(select.best_merits, cap)
        | beam.MapTuple(lambda label, best: (label, int(best[0])))
    )
    return buckets | "Apply" >> step(select.apply_cap, job, AsDict(least_merit))


@beam.ptransform_fn
def _lay_out(buckets: PCollection, job: Job, census: AsSingleton) -> PCollection:
    tally = buckets | "Tally" >> beam.Map(rank.Tally.of, job) | beam.CombineGlobally(rank.Tally.merged)
    return tally | "Cut" >> step(rank.lay_out, job, census)
