"""Turns a runner config and Beam flags into pipeline options, and runs the pipeline."""

import argparse
import contextlib
import importlib.resources
import io
import json
import logging
import os
import re
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from beam_jobs import hub_copies
from beam_jobs.labels.teacher import files as teacher_files
from beam_jobs.launch import dataflow
from beam_jobs.recipe import yaml_files
from beam_jobs.recipe.settings import HUB
from beam_jobs.sources.text.documents import tokenizer_files
from prebatch import storage, threads
from prebatch.errors import PrebatchError, UsageError, unknown

# `DirectRunner` would download Prism or compile it. `FnApiRunner` is the local runner that it falls back on.
_LOCAL_RUNNERS = {"direct", "switchingdirect", "fnapi"}
_RUNNERS = _LOCAL_RUNNERS | {"dataflow", "flink", "portable", "prism", "spark"}
_LOCAL_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"

# About a tenth of a photo's work holds the GIL, so threads are enough for a few cores. They start seconds sooner.
_MAX_THREADED_WORKERS = 4
_MIN_BYTES_FOR_PROCESSES = 512 << 20


def config_text(name_or_file: str) -> str:
    files = importlib.resources.files("runner_configs").iterdir()
    built_in = {file.name[:-5]: file for file in files if file.name.endswith(".yaml")}
    if name_or_file in built_in:
        return built_in[name_or_file].read_text("utf-8")
    if storage.stat(storage.absolute(name_or_file)) or set("./") & set(name_or_file):
        return yaml_files.file_text(name_or_file)
    raise unknown("runner config", name_or_file, built_in)


def config_flags(name_or_file: str) -> list[str]:
    config = yaml_files.read_mapping(config_text(name_or_file), name_or_file)
    return [flag for key, value in config.items() for flag in _flags(key, value)]


def _flags(key: str, value: Any) -> list[str]:
    if isinstance(value, list):
        return [flag for item in value for flag in _flags(key, item)]
    if isinstance(value, bool):
        return _switch(key, value)
    if isinstance(value, dict):
        return [f"--{key}={json.dumps(value)}"]
    return [] if value is None else [f"--{key}={value}"]


def _switch(key: str, is_on: bool) -> list[str]:
    """Beam turns an option off with another flag, such as --no_use_public_ips, or by its default."""
    actions = _beam_actions()
    own = next((action for action in actions if f"--{key}" in action.option_strings), None)
    if own is None and any(f"--no_{key}" in action.option_strings for action in actions):
        return [] if is_on else [f"--no_{key}"]
    if own is None or own.nargs != 0:
        return [f"--{key}={json.dumps(is_on)}"]
    if is_on:
        return [f"--{key}"]
    opposites = [action for action in actions if action.dest == own.dest and action.const is (not own.const)]
    if not opposites and own.default == own.const:
        raise UsageError(f"Beam cannot turn {key} off. Take it out of the runner config.")
    return [opposites[0].option_strings[0]] if opposites else []


def _beam_actions() -> list[argparse.Action]:
    parsers: list[argparse.ArgumentParser] = []
    with quiet():
        from apache_beam.options.pipeline_options import PipelineOptions

        PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)
    return parsers[0]._actions


def copy_hub_files(files: Mapping[str, Sequence[str]], folder: str) -> dict[str, str]:
    """Leaves a tokenizer or teacher from the Hub there for a cluster. Gives the variables that tell its workers."""
    variables = {}
    for key, download in ("tokenizer", tokenizer_files.download), ("teacher", teacher_files.download):
        for location in files.get(key, ()):
            if location.startswith(HUB):
                variables = hub_copies.save(folder, *download(location))
    return variables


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
        self._given = given
        self._files = files
        self._is_dataflow = kind == "dataflow"
        if self._is_dataflow:
            dataflow.check(given, files)
        elif kind == "portable" and given["job_endpoint"]:
            _check_job_server(given["job_endpoint"])

    def copy_hub_files(self, folder: str) -> dict[str, str]:
        return {} if self.is_local else copy_hub_files(self._files, folder)

    def run(self, construct: Callable[[Any], None], input_bytes: int) -> None:
        """`construct` fills the pipeline."""
        import apache_beam as beam

        with tempfile.TemporaryDirectory() if self._is_dataflow else contextlib.nullcontext("") as scratch:
            pipeline = beam.Pipeline(options=self.options(input_bytes, scratch))
            construct(pipeline)
            self._result = pipeline.run()
        if self.template:
            return
        if self._is_dataflow:
            print(dataflow.announcement(self._given, self._result.job_id()), file=sys.stderr, flush=True)
        with dataflow.showing_warnings() if self._is_dataflow else contextlib.nullcontext():
            state = self._result.wait_until_finish()
        if state != "DONE":
            raise PrebatchError(f"The Beam job ended in the state {state}.")

    def options(self, input_bytes: int, scratch: str) -> Any:
        """Beam's `PipelineOptions`. Dataflow's name files in the local folder `scratch`."""
        from apache_beam.options.pipeline_options import PipelineOptions

        if self.is_local:
            return PipelineOptions(self._local_flags(input_bytes))
        if self._is_dataflow:
            return PipelineOptions([*self._flags, *dataflow.installing_flags(self._given, self._files, scratch)])
        # As a flag, a job server's own switch takes no value, and turns its default round.
        flags = []
        switches = {}
        for flag in self._flags:
            switch = re.fullmatch(r"--(\w+)=(true|false)", flag)
            if switch and switch[1] not in self._given:
                switches[switch[1]] = switch[2] == "true"
            else:
                flags.append(flag)
        return PipelineOptions(flags, **switches)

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
    misspelt = given.keys() - known.keys()
    if misspelt and "portable" not in str(known["runner"]).lower():  # A job server has options of its own.
        raise unknown("Beam flag", min(misspelt), known)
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
