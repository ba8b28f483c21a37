"""Runs a command's steps on Slurm."""

import contextlib
import dataclasses
import functools
import glob
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from beam_jobs.launch import runners, supervisor
from beam_jobs.launch.slurm import commands
from beam_jobs.launch.slurm.arrays import JobArrays
from beam_jobs.launch.slurm.settings import SlurmSettings
from beam_jobs.launch.slurm.worker import Assignment, PhaseFiles
from beam_jobs.launch.watch import Watcher
from beam_jobs.steps.signals import Channel
from prebatch import storage
from prebatch.execute import Phase, Report, Step


def run(settings: SlurmSettings, watcher: Watcher, steps: Sequence[Step], state: Any) -> Any:
    """Gives the last step's result."""
    channel = watcher.channel
    job_name = _job_name(channel)
    # The caller holds the dataset, so any jobs of this name are those of a launcher that was killed.
    commands.cancel(job_name)
    for left in glob.glob(f"{glob.escape(settings.absolute_folder)}/{job_name}-*"):
        shutil.rmtree(left, ignore_errors=True)
    os.makedirs(settings.absolute_folder, exist_ok=True)
    folder = tempfile.mkdtemp(prefix=f"{job_name}-", dir=settings.absolute_folder)

    def run_phase(phase: Phase, name: str, state: Any, processes: int) -> Any:
        files = PhaseFiles(os.path.join(folder, name))
        tasks = phase.tasks(state)
        if not tasks:
            return phase.finish(state, [])
        runs_model = getattr(phase, "runs_model", False)
        places = files.write(phase, tasks)
        total = sum(task.size for task in tasks)
        del tasks
        assignment = Assignment(files, channel, name, total, 1 if runs_model else processes, sys.path)
        parameters = settings.for_submitit(runs_model) | {"job_name": job_name}
        JobArrays(assignment, parameters, settings.max_running, watcher).run(places)
        state = phase.finish(state, files.results(len(places)))
        shutil.rmtree(files.folder, ignore_errors=True)
        return state

    with _interrupted_when_ended(), _cleaned_up(channel, job_name, folder), watcher:
        for number, step in enumerate(steps):
            if hasattr(step, "on_beam"):
                state = run_phase(_BeamInOneJob(step, channel, settings.cpus), f"Beam.{number}", state, 1)
            elif callable(step):
                state = step(state)
            else:
                state = run_phase(step, f"{step.title}.{number}", state, settings.cpus)
    return state


@contextlib.contextmanager
def _cleaned_up(channel: Channel, job_name: str, folder: str) -> Iterator[None]:
    """The jobs' `folder` stays only if an error names a log in it."""
    is_kept = False
    try:
        yield
    except BaseException as error:
        channel.stop()
        commands.cancel(job_name)
        is_kept = folder in str(error)
        raise
    finally:
        channel.stop()
        if not is_kept:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.rmdir(os.path.dirname(folder))  # Succeeds only if it is empty.


def _job_name(channel: Channel) -> str:
    """The same for every command that writes to one dataset."""
    dataset = storage.parent(storage.parent(channel.folder))
    return f"prebatch-{xxhash.xxh3_64_hexdigest(os.fsencode(dataset))[:12]}"


@contextlib.contextmanager
def _interrupted_when_ended() -> Iterator[None]:
    """Takes `kill` and a closed terminal for Ctrl-C, since they would leave the jobs in the queue."""
    taken = []
    if threading.current_thread() is threading.main_thread():
        taken = [number for number in supervisor.ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    is_ending = False

    def interrupt(*_: Any) -> None:
        nonlocal is_ending
        if not is_ending:  # The signal can come twice: to the process group, and from the supervisor.
            is_ending = True
            raise KeyboardInterrupt

    for number in taken:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


class _WholeState(NamedTuple):
    state: Any
    size: int = 1


@dataclasses.dataclass(frozen=True)
class _BeamInOneJob:
    """A step that needs Beam, as a phase whose only task is a pipeline on the cores of one job."""

    step: Any
    channel: Channel
    cpus: int
    title = "Beam"

    def tasks(self, state: Any) -> list[_WholeState]:
        return [_WholeState(state)]

    def run(self, task: _WholeState, report: Report) -> Any:
        from beam_jobs.steps import on_beam

        with runners.quiet(), tempfile.TemporaryDirectory(prefix="prebatch-") as scratch:
            result = os.path.join(scratch, "result")

            def construct(pipeline: Any) -> None:
                start = pipeline | "Start" >> on_beam.start_with(task.state)
                on_beam.run_steps(start, [self.step, functools.partial(_hand_back, result)], self.channel)

            runners.Runner([f"--direct_num_workers={self.cpus}"], {}).run(construct, 0)
            return pickle.loads(storage.read(result))

    def finish(self, state: Any, results: Iterable[Any]) -> Any:
        return next(iter(results))


def _hand_back(path: str, state: Any) -> None:
    storage.write(path, pickle.dumps(state))
