"""The steps of a build, from its tasks to its manifest. An append runs the same."""

import functools

from beam_jobs.labels import joining
from beam_jobs.steps import (
    checks,
    decontaminate,
    dedupe,
    layout,
    near_dedupe,
    pack,
    pairs,
    predict,
    publish,
    scan,
    side_keys,
    stage,
)
from beam_jobs.steps.job import InputTask, Job
from prebatch.execute import Step
from prebatch.writer import cuts, resuming, sequence
from prebatch.writer.joins import Join, KeepAll, Rules
from transforms import quiet_import


def steps(job: Job, tasks: list[InputTask]) -> list[Step]:
    """Their first state is `tasks`."""
    recipe = job.recipe
    listed: list[Step] = []
    if any(task.stretch for task in tasks):
        listed.append(scan.ScanFiles(job))
    if recipe.decontaminate:
        listed.append(decontaminate.GatherBenchmarks(job))
    if recipe.pseudo_labels and recipe.pseudo_labels.teacher:
        listed += predict.phases(job)
    read_bytes = cuts.SPAN_BYTES if job.packs else recipe.shard_bytes
    decoding: list[Step] = [stage.Stage(job), functools.partial(checks.check_staged, job)]
    decoding += sequence.merges(job.staging, read_bytes)
    selecting = _selecting(job, read_bytes)
    if job.packs:
        selecting += [pack.Pack(job), *sequence.joining(job.staging, KeepAll(), recipe.shard_bytes)]
    keyed_steps = [(job.rows_fingerprint, decoding), (job.fingerprint, selecting)]
    listed += resuming.resumable(job.staging, keyed_steps, job.write.key)
    listed.append(functools.partial(layout.lay_out, job))
    if recipe.analysis:
        listed.append(quiet_import.with_tensorflow("beam_jobs.steps.analysis.stage").Analyse(job, tasks))
    return [*listed, job.write, functools.partial(publish.publish, job)]


def _selecting(job: Job, read_bytes: int) -> list[Step]:
    """From staged and merged rows to the parts that will be stored, in order."""
    recipe = job.recipe
    staging = job.staging
    phases: list[Step] = []
    rules: Rules = joining.Labelling(recipe, len(job.classes or ()))
    if side_keys.has_any(recipe):
        phases.append(side_keys.StageSideKeys(job))
    dedupes = recipe.dedupe and not (job.addition and job.addition.keeps_copies)
    if dedupes:
        phases.append(Join(staging, dedupe.FindDuplicates(recipe), "Comparing"))
    if job.clusters:
        phases += near_dedupe.steps(job, read_bytes)
    if dedupes or job.clusters:
        rules = dedupe.WithoutDuplicates(rules, recipe)
    if job.clusters:
        rules = pairs.WithGlimpses(rules, str(recipe.near_dedupe))
    if phases:  # They have added streams.
        phases += sequence.merges(staging, read_bytes)
    phases.append(Join(staging, rules))
    if recipe.pseudo_labels and recipe.pseudo_labels.max_per_class:
        phases.append(Join(staging, joining.ClassCap()))
    return phases
