"""Turns a runner config and Beam flags into pipeline options, and runs the pipeline."""

import contextlib
import importlib.resources
import io
import logging
import os
import socket
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from beam_jobs.launch import dataflow
from beam_jobs.recipe import yaml_files
from prebatch import storage, threads
from prebatch.errors import PrebatchError, UsageError, unknown

# `DirectRunner` would download Prism or compile it. `FnApiRunner` is the local runner that it falls back on.
_LOCAL_RUNNERS = {"direct", "switchingdirect", "fnapi"}
_RUNNERS = _LOCAL_RUNNERS | {"dataflow", "flink", "portable", "prism", "spark"}
_LOCAL_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"

# About a tenth of a photo's work holds the GIL, so threads are enough for a few cores. They start seconds sooner.
_MAX_THREADED_WORKERS = 4
_MIN_BYTES_FOR_PROCESSES = 512 << 20


def config_flags(name_or_file: str) -> list[str]:
    files = importlib.resources.files("runner_configs").iterdir()
    built_in = {file.name[:-5]: file for file in files if file.name.endswith(".yaml")}
    if name_or_file in built_in:
        config = yaml_files.read_mapping(built_in[name_or_file].read_text("utf-8"), name_or_file)
    elif storage.stat(storage.absolute(name_or_file)) or set("./") & set(name_or_file):
        config = yaml_files.read_file(name_or_file)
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

    def __init__(self, flags: Sequence[str], files: Mapping[str, Sequence[str]]) -> None:
        """`files` has all that workers must reach, by the flag or key that names it."""
        self._flags = ["--no_save_main_session", "--no_pipeline_type_check", *flags]
        given = _parsed(self._flags)
        kind = (given["runner"] or "direct").rpartition(".")[2].lower().removesuffix("runner")
        if kind not in _RUNNERS:
            raise unknown("runner", given["runner"], (f"{name.capitalize()}Runner" for name in _RUNNERS))
        self.is_local = kind in _LOCAL_RUNNERS
        self.is_portable = not self.is_local and kind != "dataflow"
        self.template: str | None = given["template_location"] if kind == "dataflow" else None
        self._workers = given["direct_num_workers"] or threads.cores()
        if self._workers < 0:
            raise UsageError(f"--direct_num_workers must be 0, for all cores, or more, not {self._workers}.")
        self._result: Any = None
        self._dataflow = given if kind == "dataflow" else None
        if self._dataflow:
            self._flags += dataflow.extra_flags(given, files)
        elif kind == "portable" and given["job_endpoint"]:
            _check_job_server(given["job_endpoint"])

    def run(self, construct: Callable[[Any], None], input_bytes: int) -> None:
        """`construct` fills the pipeline."""
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions

        pipeline = beam.Pipeline(
            options=PipelineOptions(self._local_flags(input_bytes) if self.is_local else self._flags)
        )
        construct(pipeline)
        self._result = pipeline.run()
        if self.template:
            return
        if self._dataflow:
            print(dataflow.announcement(self._dataflow, self._result.job_id()), file=sys.stderr, flush=True)
        if (state := self._result.wait_until_finish()) != "DONE":
            raise PrebatchError(f"The Beam job ended in the state {state}.")

    def cancel(self) -> None:
        if self._result and not self.is_local:
            with contextlib.suppress(Exception):
                self._result.cancel()

    def _local_flags(self, input_bytes: int) -> list[str]:
        is_large = self._workers > _MAX_THREADED_WORKERS and input_bytes > _MIN_BYTES_FOR_PROCESSES
        # `in_memory` runs its workers as threads of this process, with no sockets between them.
        default_mode = f"--direct_running_mode={'multi_processing' if is_large else 'in_memory'}"
        return [default_mode, *self._flags, f"--runner={_LOCAL_RUNNER}", f"--direct_num_workers={self._workers}"]


def _parsed(flags: list[str]) -> dict[str, Any]:
    """Beam would drop a misspelt flag with a warning that we hide, and exit by itself on a bad value."""
    with quiet(), contextlib.redirect_stderr(io.StringIO()) as complaint:
        from apache_beam.options.pipeline_options import PipelineOptions

        try:
            known = PipelineOptions(flags).get_all_options()
            given = PipelineOptions(flags).get_all_options(retain_unknown_options=True)
        except SystemExit:
            raise UsageError(f"Beam flags: {complaint.getvalue().rpartition('error: ')[2].strip()}.") from None
    if "portable" not in str(known["runner"]).lower():  # A job server has options of its own.
        for name in given.keys() - known.keys():
            raise unknown("Beam flag", name, known)
    return known


def _check_job_server(endpoint: str) -> None:
    host, _, port = endpoint.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError) as error:
        raise UsageError(
            f"No Beam job server answers at {endpoint} ({error}). Start one, as `make flink` does, or pass "
            "--job_endpoint=HOST:PORT after `--`."
        ) from None


@contextlib.contextmanager
def quiet() -> Iterator[None]:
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
