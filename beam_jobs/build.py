"""Builds a dataset: plans, runs the pipeline, and tidies up."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from beam_jobs import pipeline
from beam_jobs.labels import classes
from beam_jobs.launch import estimate, fingerprints, planning, tidy
from beam_jobs.launch.estimate import Estimate
from beam_jobs.launch.executors import Cluster
from beam_jobs.launch.planning import Planned
from beam_jobs.recipe import yaml_files
from beam_jobs.recipe.keys import Recipe
from beam_jobs.source import Source
from beam_jobs.sources import registry
from beam_jobs.steps import checks
from beam_jobs.steps.job import Job
from prebatch import storage
from prebatch.errors import UsageError
from prebatch.format.manifest import Manifest
from prebatch.writer import commits, folder

Path = str | os.PathLike[str]


class BuildOutcome(NamedTuple):
    manifest: Manifest | None  # None where only a Dataflow template was made.
    was_built_already: bool = False
    template: str | None = None


def build(
    recipe: Path,
    input: Path | Sequence[Path],
    output: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    runner_config: Path = "local",
    beam_flags: Sequence[str] = (),
    overwrite: bool = False,
    force: bool = False,
    show_progress: bool = False,
) -> BuildOutcome:
    """Builds a dataset from raw files, as `prebatch build` does. After a failure, the same call goes on.

    Args:
        recipe: The name of a built-in recipe, or a YAML file.
        input: A file, folder or glob, or several.
        output: The dataset's folder or URL.
        overrides: What `--set` would give, as Python values.
        runner_config: Where the work runs: the name of a runner's settings, or a YAML file.
        beam_flags: Flags that override those settings.
        overwrite: Whether to replace a different, changed or damaged dataset in `output`.
        force: Whether to build from scratch, even if nothing seems to have changed.
        show_progress: Whether to draw progress bars.

    Example:
        manifest = build("image_folder", "photos", "built", {"preprocess": "resize(64)"}).manifest
    """
    with tidy.process_restored(), storage.patient():
        inputs = urls(input)
        output = storage.absolute(output)
        resolved = _resolve(recipe, overrides)
        cluster = functools.cache(
            lambda: Cluster(
                os.fspath(runner_config),
                beam_flags,
                {"--input": inputs, "--output": [output], **registry.files_of(*resolved)},
            )
        )
        if beam_flags or runner_config != "local":  # Otherwise nothing can be wrong, and Beam may not be needed at all.
            cluster()
        planned = planning.plan(*resolved, inputs, output, force)
        job = planned.job
        with commits.holding(output, storage.name(job.channel.folder)) as commit:
            there = commit.start.readable(overwrite)
            same = _same_build(there, job, overwrite, force)
            is_built = bool(same and folder.is_whole(output, same, overwrite))
            if same and is_built:
                updated = checks.reviewed(job, same)
                manifest = commit.unchanged() if updated == same else commit.publish(updated)
            else:
                generation = _generation(job, same, commit.start)
                job = dataclasses.replace(job, generation=generation, replaces=commit.start.checksum)
                _run(cluster(), planned._replace(job=job), show_progress)
                if template := cluster().template:
                    return BuildOutcome(None, template=template)
                manifest = commit.published_by_worker(generation)
        for warning in commit.warnings:
            warnings.warn(warning, stacklevel=2)
        return BuildOutcome(manifest, is_built)


def _same_build(there: Manifest | None, job: Job, overwrite: bool, force: bool) -> Manifest | None:
    """The dataset that is there, if this very build made it. Refuses to replace another one unasked."""
    if there is None:
        return None
    if there.history and not overwrite:
        raise UsageError(
            f"{job.output} has been changed since it was built, and is at version {there.version} (see `prebatch "
            "history`). Pass --overwrite to build it anew and lose those changes, or choose another --output."
        )
    if there.provenance.get("build") == job.fingerprint and not (force or there.history):
        return there
    if not (overwrite or force):
        raise UsageError(
            f"{job.output} holds a dataset built from another input or recipe. Pass --overwrite to replace it, "
            "or choose another --output."
        )
    classes.refuse_renumbering(job.output, there.classes or (), job.classes or (), job.keys)
    return None


def _generation(job: Job, damaged: Manifest | None, start: folder.Published) -> str:
    """The same for a build that is run again, but never one with files that a manifest, or another folder, needs."""
    if damaged and not folder.is_linked(job.output, f"data/{damaged.provenance['generation']}"):
        return damaged.provenance["generation"]  # It is mended in place.
    if start.manifest or folder.is_linked(job.output, f"data/{job.generation}"):
        return fingerprints.of(job.generation, job.output, start.checksum)
    return job.generation


def dry_run(
    recipe: Path, input: Path | Sequence[Path], output: Path, overrides: Mapping[str, Any] | None = None
) -> tuple[Estimate, list[str]]:
    """An estimate of a build, and its warnings, as from `prebatch build --dry-run`. It writes nothing.

    Args:
        recipe: The name of a built-in recipe, or a YAML file.
        input: A file, folder or glob, or several.
        output: The dataset's folder or URL.
        overrides: What `--set` would give, as Python values.

    Example:
        estimate, warnings = dry_run("image_folder", "photos", "built")
    """
    with tidy.process_restored():
        job, shares, _ = planning.plan(*_resolve(recipe, overrides), urls(input), storage.absolute(output))
        expected = estimate.estimate(job, shares)
    peak = estimate.peak_bytes(expected.staging_bytes, expected.output_bytes, expected.documents or expected.examples)
    shortage = estimate.disk_shortage(job.output, peak)
    return expected, [*job.warnings, *filter(None, [shortage])]


def urls(input: Path | Sequence[Path]) -> list[str]:
    absolute = [storage.absolute(one) for one in ([input] if isinstance(input, str | os.PathLike) else input)]
    if not absolute or len(set(absolute)) < len(absolute):
        raise UsageError(f"Give each input once, and at least one: not {absolute}.")
    return absolute


def _resolve(recipe: Path, overrides: Mapping[str, Any] | None) -> tuple[Recipe, Source]:
    return registry.resolve(
        yaml_files.overridden(yaml_files.read(os.fspath(recipe)), yaml_files.plain(overrides or {}))
    )


def _run(cluster: Cluster, planned: Planned, show_progress: bool) -> None:
    job = dataclasses.replace(planned.job, channel=dataclasses.replace(planned.job.channel, retries=cluster.retries))
    judge = estimate.Forecast(job.recipe, job.output if show_progress else None)
    # A template runs later, and needs its staging then.
    is_kept = cluster.template is not None
    with contextlib.nullcontext() if is_kept else folder.clearing_staging(job.output, storage.name(job.channel.folder)):
        tasks = planning.write_plan(planned)
        cluster.executor(job.channel, show_progress, job.input_bytes, judge).run(pipeline.steps(job, tasks), tasks)
