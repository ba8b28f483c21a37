"""Chooses what runs a command's steps, and has the executors for Beam and Slurm."""

import dataclasses
import functools
import json
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from beam_jobs.launch import runners, watch
from beam_jobs.launch.progress import Judge
from beam_jobs.launch.slurm import commands, settings
from beam_jobs.launch.slurm.settings import SlurmSettings
from beam_jobs.steps.signals import Channel
from prebatch import storage
from prebatch.errors import UsageError
from prebatch.execute import Executor, Step
from prebatch.execute.progress import Progress
from prebatch.execute.threaded import Threads
from prebatch.writer import folder

_RESULT = "result.json"
_HUB = "hub"
_MOST_BYTES_IN_THREADS = 16 << 20  # Of raw input. Beam takes seconds to start, and then uses every core.


@dataclasses.dataclass(frozen=True)
class OnBeam:
    """The caller holds the dataset's folder, and clears the channel's afterwards."""

    runner: runners.Runner
    channel: Channel
    show_progress: bool
    input_bytes: int = 0
    judge: Judge = lambda by_phase: None

    def run(self, steps: Sequence[Step], state: Any) -> Any:
        """Gives None where the runner only makes a template."""
        environment = self.channel.environment | self.runner.copy_hub_files(storage.join(self.channel.folder, _HUB))
        channel = dataclasses.replace(self.channel, retries=not self.runner.is_local, environment=environment)
        url = storage.join(channel.folder, _RESULT)

        def construct(pipeline: Any) -> None:
            from beam_jobs.steps import on_beam

            start = pipeline | "Start" >> on_beam.start_with(state)
            on_beam.run_steps(start, [*steps, functools.partial(_hand_back, url)], channel)

        watch.run(self.runner, watch.Watcher(channel, self.show_progress, self.judge), construct, self.input_bytes)
        return None if self.runner.template else json.loads(storage.read(url))


def _hand_back(url: str, result: Any) -> None:
    storage.write(url, json.dumps(result).encode())


@dataclasses.dataclass(frozen=True)
class OnSlurm:
    """The caller holds the dataset's folder, and clears the channel's afterwards."""

    settings: SlurmSettings
    files: Mapping[str, Sequence[str]]
    channel: Channel
    show_progress: bool
    judge: Judge

    def run(self, steps: Sequence[Step], state: Any) -> Any:
        from beam_jobs.launch.slurm import executor

        copies = runners.copy_hub_files(self.files, storage.join(self.channel.folder, _HUB))
        channel = dataclasses.replace(self.channel, retries=True, environment=self.channel.environment | copies)
        return executor.run(self.settings, watch.Watcher(channel, self.show_progress, self.judge), steps, state)


class Cluster:
    """What a runner config describes, be it one machine. Making one checks it, before any work."""

    def __init__(self, config: str, flags: Sequence[str], files: Mapping[str, Sequence[str]]) -> None:
        """`files` has all that workers must reach, by the flag or key that names it."""
        self._runner: runners.Runner | SlurmSettings
        self.template: str | None
        self._files = files
        if slurm := settings.read(runners.config_text(config), config, flags):
            commands.require_slurm()
            self._runner = slurm
            self.template = None
            self.retries = True
        else:
            beam = runners.Runner([*runners.config_flags(config), *flags], files)
            self._runner = beam
            self.template = beam.template
            self.retries = not beam.is_local

    def executor(
        self, channel: Channel, show_progress: bool, input_bytes: int, judge: Judge = lambda by_phase: None
    ) -> OnBeam | OnSlurm:
        if isinstance(self._runner, SlurmSettings):
            return OnSlurm(self._runner, self._files, channel, show_progress, judge)
        return OnBeam(self._runner, channel, show_progress, input_bytes, judge)


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """Where the work of a change runs."""

    runner_config: str | os.PathLike[str] = "local"
    beam_flags: Sequence[str] = ()
    show_progress: bool = False

    def executor(self, root: str, input_bytes: int = 0) -> Executor:
        """For a change of the dataset at `root`, which is to decode that much raw input."""
        if self.runner_config == "local" and not self.beam_flags and input_bytes <= _MOST_BYTES_IN_THREADS:
            return Threads(Progress(self.show_progress))
        executor = _JobForEachRun(self, root, input_bytes)
        executor.needs({"the dataset": [root]})
        return executor


@dataclasses.dataclass
class _JobForEachRun:
    """A change may start several jobs, and each needs a channel of its own."""

    options: RunOptions
    root: str
    input_bytes: int
    files: dict[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    def needs(self, files: Mapping[str, Sequence[str]]) -> None:
        self.files |= files
        if self._cluster().template:
            raise UsageError("A change cannot be a Dataflow template, since it holds the dataset while it runs.")

    def run(self, steps: Sequence[Step], state: Any) -> Any:
        name = uuid.uuid4().hex
        channel = Channel(storage.join(self.root, folder.STAGING, name))
        with folder.clearing_staging(self.root, name):
            return self._cluster().executor(channel, self.options.show_progress, self.input_bytes).run(steps, state)

    def _cluster(self) -> Cluster:
        return Cluster(os.fspath(self.options.runner_config), self.options.beam_flags, self.files)
