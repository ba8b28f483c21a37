"""Builds a dataset: plans, runs the pipeline, and tidies up."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from beam_jobs import output as outputs
from beam_jobs import planning, progress, recipe_files, runners, signals
from beam_jobs import recipe as recipes
from beam_jobs.job import Job
from beam_jobs.source import Unit
from beam_jobs.stages import checks
from prebatch import manifest as manifests
from prebatch import storage
from prebatch.errors import PrebatchError, UsageError
from prebatch.manifest import Manifest


class Outcome(NamedTuple):
    manifest: Manifest
    was_built_already: bool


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
    resolved = recipes.resolve(recipe_files.overridden(recipe_files.read(recipe), overrides))
    flags = [*runners.config_flags(runner_config), *beam_flags]
    job, units = planning.plan(*resolved, storage.absolute(input), storage.absolute(output))

    with outputs.locked(job.output):
        there = outputs.current(job.output, overwrite)
        if there and there.fingerprint != job.fingerprint and not overwrite:
            raise UsageError(
                f"{job.output} holds a dataset built from another input or recipe. Pass --overwrite to replace it, "
                "or choose another --output."
            )
        job = dataclasses.replace(job, replaces=there.fingerprint if there else None)
        is_built = bool(
            there and there.fingerprint == job.fingerprint and outputs.is_whole(job.output, there, overwrite)
        )
        if not is_built:
            _run(job, units, flags, show_progress)
        elif there and (updated := checks.reviewed(job, there)) != there:
            outputs.publish(job, updated)
        manifest = manifests.read(job.output)
        outputs.clear(job.output, manifest)
    return Outcome(manifest, is_built)


def _run(job: Job, units: list[tuple[Unit, bool]], flags: list[str], show_progress: bool) -> None:
    runner = runners.Runner(flags, job.input_bytes)
    job = dataclasses.replace(job, retries=not runner.is_local)
    try:
        tasks = planning.write_plan(job, units)
        units.clear()  # They can name millions of files.
        signals.start(job)
        with progress.watching(job, show_progress):
            runner.run(job, tasks)
    except Exception as error:
        reason = signals.failure(job)
        if reason and not os.environ.get("PREBATCH_DEBUG"):
            raise PrebatchError(reason) from error
        raise
    finally:
        signals.stop(job)
        outputs.clear_run(job)
