"""What a Slurm job does, and the files through which it gets its tasks and hands back their results.

They are pickles, so they lie in a folder that only the user can open, and never beside a dataset.
"""

import concurrent.futures
import functools
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import submitit

from beam_jobs.steps import heartbeats
from beam_jobs.steps.signals import Channel
from prebatch import storage
from prebatch.errors import describe
from prebatch.execute import Phase


class TaskPlace(NamedTuple):
    """Where a task lies in its phase's file of tasks."""

    number: int
    offset: int
    length: int


class PhaseFiles(NamedTuple):
    folder: str

    def write(self, phase: Phase, tasks: Iterable[Any]) -> list[TaskPlace]:
        storage.write(self._path("phase"), pickle.dumps(phase))
        places = []
        with storage.writing(self._path("tasks")) as file:
            for number, task in enumerate(tasks):
                offset = file.tell()
                length = file.write(pickle.dumps(task))
                places.append(TaskPlace(number, offset, length))
        return places

    def phase(self) -> Phase:
        return pickle.loads(storage.read(self._path("phase")))

    def task(self, place: TaskPlace) -> Any:
        return pickle.loads(storage.read(self._path("tasks"), place.offset, place.length))

    def write_result(self, number: int, result: Any) -> None:
        storage.write(self._path(f"{number}.result"), pickle.dumps(result), durable=True)

    def has_result(self, number: int) -> bool:
        return os.path.exists(self._path(f"{number}.result"))

    def results(self, count: int) -> Iterator[Any]:
        for number in range(count):
            yield pickle.loads(storage.read(self._path(f"{number}.result")))

    def write_error(self, job_id: str, error: Exception) -> None:
        storage.write(self._path(f"{job_id}.error"), describe(error).encode(errors="replace"))

    def error(self, job_id: str) -> str | None:
        path = self._path(f"{job_id}.error")
        return storage.read(path).decode() if os.path.exists(path) else None

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)


class Assignment(NamedTuple):
    """What all the jobs of a phase are told."""

    files: PhaseFiles
    channel: Channel
    name: str  # Of the phase, for its heartbeats.
    total: int  # The size of all its tasks.
    processes: int
    import_path: list[str]  # The launcher's, on which it found the plug-ins.


def work(assignment: Assignment, places: list[TaskPlace]) -> None:
    """Runs the tasks that have no result yet, and stops at the first error."""
    # submitit ignores this signal, to requeue the job. Here the launcher submits what is left.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.path[:] = assignment.import_path
    run = functools.partial(_run_task, assignment, submitit.JobEnvironment().job_id)
    waiting = [place for place in places if not assignment.files.has_result(place.number)]
    if min(assignment.processes, len(waiting)) < 2:
        for place in waiting:
            run(place)
        return
    # The phase has not been loaded yet, so no framework's threads are running.
    with concurrent.futures.ProcessPoolExecutor(assignment.processes, multiprocessing.get_context("fork")) as pool:
        try:
            for future in concurrent.futures.as_completed([pool.submit(run, place) for place in waiting]):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)


_phase_of = functools.cache(PhaseFiles.phase)


def _run_task(assignment: Assignment, job_id: str, place: TaskPlace) -> None:
    files, channel = assignment.files, assignment.channel
    with channel.working():
        try:
            numbered = place.number, assignment.total, files.task(place)
            files.write_result(place.number, heartbeats.run_task(numbered, _phase_of(files), channel, assignment.name))
        except Exception as error:
            files.write_error(job_id, error)
            raise
