"""Runs the work of a change that touches pixels: in this process, or on a Beam runner."""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from beam_jobs.launch import runners, watch
from beam_jobs.steps.signals import Channel
from prebatch.errors import UsageError
from prebatch.writer import phases
from prebatch.writer.phases import Phase

# A phase, or a function from one state to the next.
Step = Phase | Callable[[Any], Any]

_SECONDS_BETWEEN_LINES = 5


@dataclasses.dataclass(frozen=True)
class Running:
    runner_config: str | os.PathLike[str] = "local"
    beam_flags: Sequence[str] = ()
    show_progress: bool = False

    def runner(self, files: Mapping[str, Sequence[str]]) -> runners.Runner:
        runner = runners.Runner([*runners.config_flags(os.fspath(self.runner_config)), *self.beam_flags], files)
        if runner.template:
            raise UsageError("A change cannot be a Dataflow template, since it holds the dataset while it runs.")
        return runner

    def run(self, steps: Sequence[Step], state: Any, staging: str, files: Mapping[str, Sequence[str]]) -> None:
        """The steps leave their results in files. Beam, which takes seconds to start, is used only if asked for."""
        if self.runner_config == "local" and not self.beam_flags:
            show = functools.partial(_show, [time.monotonic()]) if self.show_progress else lambda *_: None
            for one in steps:
                state = one(state) if callable(one) else phases.run(one, state, show)
            return
        runner = self.runner(files)
        channel = Channel(staging, retries=not runner.is_local)
        construct = functools.partial(_construct, steps, state, channel)
        watch.run(runner, channel, construct, input_bytes=0, show_progress=self.show_progress)


def _construct(steps: Sequence[Step], state: Any, channel: Channel, pipeline: Any) -> None:
    from beam_jobs.steps import on_beam

    current = pipeline | "Start" >> on_beam.spread([state])
    for number, one in enumerate(steps):
        transform = on_beam.step(channel, one) if callable(one) else on_beam.run_phase(one, channel, str(number))
        current |= f"Step{number}" >> transform


def _show(last: list[float], title: str, done: int, total: int) -> None:
    if time.monotonic() - last[0] >= _SECONDS_BETWEEN_LINES:
        last[0] = time.monotonic()
        print(f"{title}: {done / max(total, 1):.0%}", file=sys.stderr, flush=True)
