"""Builds a dataset: plans, runs the pipeline, and tidies up."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from beam_jobs.launch import estimate, locks, planning, progress, runners
from beam_jobs.launch.estimate import Estimate
from beam_jobs.recipe import yaml_files
from beam_jobs.recipe.keys import Recipe
from beam_jobs.source import Source, Unit
from beam_jobs.sources import registry
from beam_jobs.steps import checks, signals
from beam_jobs.steps import output as outputs
from beam_jobs.steps.job import Job
from prebatch import storage
from prebatch.errors import PrebatchError, UsageError
from prebatch.format import manifest as manifests
from prebatch.format.manifest import Manifest


class Outcome(NamedTuple):
    manifest: Manifest | None  # None where only a Dataflow template was made.
    was_built_already: bool = False
    template: str | None = None


def build(
    recipe: str,
    input: str,
    output: str,
    overrides: Mapping[str, Any],
    *,
    runner_config: str = "local",
    beam_flags: Sequence[str] = (),
    overwrite: bool = False,
    show_progress: bool = False,
) -> Outcome:
    input, output = storage.absolute(input), storage.absolute(output)
    resolved = _resolve(recipe, overrides)
    flags = [*runners.config_flags(runner_config), *beam_flags]
    make_runner = functools.cache(
        lambda: runners.Runner(flags, {"--input": input, "--output": output, **registry.as_json(*resolved)})
    )
    if beam_flags or runner_config != "local":  # Otherwise nothing can be wrong, and Beam may not be needed at all.
        make_runner()
    job, units = planning.plan(*resolved, input, output)

    with locks.exclusive(job) as is_held:
        there = outputs.current(output, overwrite)
        if there and there.fingerprint != job.fingerprint and not overwrite:
            raise UsageError(
                f"{output} holds a dataset built from another input or recipe. Pass --overwrite to replace it, "
                "or choose another --output."
            )
        job = dataclasses.replace(job, replaces=there.fingerprint if there else None)
        is_built = bool(there and there.fingerprint == job.fingerprint and outputs.is_whole(output, there, overwrite))
        if not is_built:
            _run(make_runner(), job, units, show_progress)
            if template := make_runner().template:
                return Outcome(None, template=template)
        elif there and (updated := checks.reviewed(job, there)) != there:
            outputs.publish(job, updated)
        manifest = manifests.read(output)
        if is_held():
            outputs.clear(output, manifest)
    return Outcome(manifest, is_built)


def dry_run(recipe: str, input: str, output: str, overrides: Mapping[str, Any]) -> tuple[Estimate, list[str]]:
    """Returns an estimate and warnings. It writes nothing."""
    job, units = planning.plan(*_resolve(recipe, overrides), storage.absolute(input), storage.absolute(output))
    found = estimate.estimate(job, units)
    shortage = estimate.disk_shortage(job.output, found.output_bytes + found.staging_bytes)
    return found, [*job.warnings, *filter(None, [shortage])]


def _resolve(recipe: str, overrides: Mapping[str, Any]) -> tuple[Recipe, Source]:
    return registry.resolve(yaml_files.overridden(yaml_files.read(recipe), overrides))


def _run(runner: runners.Runner, job: Job, units: list[tuple[Unit, bool]], show_progress: bool) -> None:
    job, is_left_for_later = dataclasses.replace(job, retries=not runner.is_local), False
    try:
        tasks = planning.write_plan(job, units)
        units.clear()  # They can name millions of files.
        signals.start(job)
        with progress.watching(job, show_progress):
            runner.run(job, tasks)
        is_left_for_later = bool(runner.template)
    except Exception as error:
        reason = signals.failure(job)
        if reason and not os.environ.get("PREBATCH_DEBUG"):
            raise PrebatchError(reason) from error
        raise
    finally:
        if not is_left_for_later:
            signals.stop(job)
            with contextlib.suppress(OSError):  # What went wrong before matters more.
                outputs.clear_run(job)
