"""Turns a runner config and Beam flags into pipeline options, and runs the pipeline."""

import contextlib
import importlib.resources
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from beam_jobs import recipe_files
from beam_jobs.job import Job, Task
from prebatch import storage
from prebatch.errors import PrebatchError, UsageError, unknown

# `DirectRunner` would download Prism or compile it. `FnApiRunner` is the local runner that it falls back on.
_LOCAL_RUNNERS = {"directrunner", "direct", "switchingdirectrunner", "fnapirunner"}
_LOCAL_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"

# Decoders release the GIL, so threads are enough for this many cores, and they start seconds sooner.
_MAX_THREADED_WORKERS = 8
_MIN_BYTES_FOR_PROCESSES = 1 << 30


def config_flags(name_or_file: str) -> list[str]:
    files = importlib.resources.files("runner_configs").iterdir()
    built_in = {file.name[:-5]: file for file in files if file.name.endswith(".yaml")}
    if name_or_file in built_in:
        config = recipe_files.read_mapping(built_in[name_or_file].read_text("utf-8"), name_or_file)
    elif storage.stat(storage.absolute(name_or_file)) or set("./") & set(name_or_file):
        config = recipe_files.read_file(name_or_file)
    else:
        raise unknown("runner config", name_or_file, built_in)
    flags = []
    for key, value in config.items():
        values = value if isinstance(value, list) else [value]
        flags += [
            f"--{key}" if one is True else f"--{key}={one}" for one in values if one is not None and one is not False
        ]
    return flags


class Runner:
    """Checks the options when made, before any work."""

    def __init__(self, flags: Sequence[str], input_bytes: int) -> None:
        with _quiet():
            from apache_beam.options.pipeline_options import PipelineOptions

            self.options = PipelineOptions(["--no_save_main_session", *flags])
            given = _parsed(self.options, flags)
        self.is_local = (given["runner"] or "direct").rpartition(".")[2].lower() in _LOCAL_RUNNERS
        if self.is_local:
            self._use_local_runner(given, flags, input_bytes)

    def run(self, job: Job, tasks: list[Task]) -> None:
        with _quiet():
            import apache_beam as beam

            from beam_jobs.pipeline import construct

            pipeline = beam.Pipeline(options=self.options)
            construct(pipeline, job, tasks)
            state = pipeline.run().wait_until_finish()
        if state not in ("DONE", None):
            raise PrebatchError(f"The Beam job ended in the state {state}.")

    def _use_local_runner(self, given: dict[str, Any], flags: Sequence[str], input_bytes: int) -> None:
        from apache_beam.options.pipeline_options import DirectOptions, StandardOptions

        self.options.view_as(StandardOptions).runner = _LOCAL_RUNNER
        direct = self.options.view_as(DirectOptions)
        if direct.direct_num_workers < 0:
            raise UsageError(
                f"--direct_num_workers must be 0, for all cores, or more, not {direct.direct_num_workers}."
            )
        direct.direct_num_workers = direct.direct_num_workers or usable_cores()
        is_chosen = any(flag.startswith("--direct_running_mode") for flag in flags)
        if (
            not is_chosen
            and direct.direct_num_workers > _MAX_THREADED_WORKERS
            and input_bytes > _MIN_BYTES_FOR_PROCESSES
        ):
            direct.direct_running_mode = "multi_processing"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _parsed(options: Any, flags: Sequence[str]) -> dict[str, Any]:
    """Beam would drop a misspelt flag with a warning that we hide."""
    known = options.get_all_options()
    for flag in flags:
        name = flag.lstrip("-").partition("=")[0]
        if flag.startswith("--") and not any(
            option in known for option in (name, name + "s", name.removeprefix("no_"))
        ):
            raise unknown("Beam flag", name, known)
    return known


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides Beam's, gRPC's and TensorFlow's logs. PREBATCH_DEBUG=1 shows them."""
    if os.environ.get("PREBATCH_DEBUG"):
        logging.basicConfig(level=logging.INFO)
        yield
        return
    for name, value in (("TF_CPP_MIN_LOG_LEVEL", "3"), ("GRPC_VERBOSITY", "NONE"), ("GLOG_minloglevel", "3")):
        os.environ.setdefault(name, value)
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
