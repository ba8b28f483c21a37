"""Keeps job arrays in the queue until every task of a phase has a result."""

import collections
import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import submitit
from submitit.core.utils import FailedJobError

from beam_jobs.launch import progress
from beam_jobs.launch.slurm import commands, worker
from beam_jobs.launch.slurm.commands import JobState, NoAnswer
from beam_jobs.launch.slurm.worker import Assignment, TaskPlace
from beam_jobs.launch.watch import Watcher
from prebatch.errors import PrebatchError, UsageError

# How often jobs may end at one task, with nothing done, before the command gives up.
_MOST_FAILURES, _MOST_LOSSES = 3, 20
_LOSSES = {"CANCELLED", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"}  # The task is not to blame for these.
_ADVICE = {
    "TIMEOUT": "Raise `time` in the runner config.",
    "OUT_OF_MEMORY": "Raise `memory` in the runner config.",
    "FAILED": "A plug-in or a decoder may have crashed, or memory ran out.",
}
_SEE_LIMITS = "`sinfo -o '%P %l %c %m'` gives each partition's time limit, CPUs and megabytes."
# Between two questions to Slurm: a tenth of the phase's time so far, within these.
_LEAST_SECONDS, _MOST_SECONDS = 0.5, 30.0
_OUTAGE_SECONDS = 600
_SECONDS_BEFORE_EXPLAINING = 15


class _Submitted(NamedTuple):
    id: str
    log: str
    places: list[TaskPlace]


class Setbacks:
    """Counts the jobs that ended without finishing a task, against the task that they began with."""

    def __init__(self) -> None:
        self._counts = collections.Counter[tuple[int, bool]]()  # By task, and by whether the job was lost.
        self._furthest = collections.Counter[int]()  # How much of a task its best attempt did.

    def add(self, task: int, state: str, done: int) -> bool:
        """Notes a job that ended in `state`, with `done` of its task. Gives whether to give up."""
        is_lost = state in _LOSSES
        has_advanced = done > self._furthest[task]
        self._furthest[task] = max(done, self._furthest[task])
        if has_advanced and (is_lost or state == "TIMEOUT"):  # A long task goes on from its last piece.
            return False
        self._counts[task, is_lost] += 1
        return self._counts[task, is_lost] >= (_MOST_LOSSES if is_lost else _MOST_FAILURES)


class JobArrays:
    """Each job takes many tasks, so that their number is limited neither by the array size nor by the user's quota."""

    def __init__(self, assignment: Assignment, parameters: dict[str, Any], most_jobs: int, watcher: Watcher) -> None:
        """`parameters` are submitit's, with a `job_name` that no other dataset's jobs have."""
        self._assignment = assignment
        self._most_jobs = most_jobs
        self._watcher = watcher
        self._job_name = parameters["job_name"]
        self._array_size = commands.largest_array()
        self._submitter = submitit.SlurmExecutor(os.path.join(assignment.files.folder, "jobs"))
        self._submitter.update_parameters(
            **parameters, array_parallelism=most_jobs, stderr_to_stdout=True, use_srun=False, wckey=None
        )
        self._waiting: list[TaskPlace] = []
        self._jobs: list[_Submitted] = []
        self._setbacks = Setbacks()
        self._started = self._answered = time.monotonic()
        self._has_explained = False

    def run(self, places: list[TaskPlace]) -> None:
        """The caller cancels the jobs if this fails."""
        self._waiting = list(places)
        while self._waiting or self._jobs:
            self._submit()
            now = time.monotonic()
            due = now + min(max((now - self._started) / 10, _LEAST_SECONDS), _MOST_SECONDS)
            while (left := due - time.monotonic()) > 0:
                time.sleep(min(self._watcher.pause, left))
                self._look()
            self._collect()

    def _submit(self) -> None:
        """Deals the waiting tasks, which come largest first, to as many jobs as may be added."""
        count = min(self._most_jobs - len(self._jobs), -(-len(self._waiting) // self._assignment.processes))
        if not count:
            return
        ordered = sorted(self._waiting)
        self._waiting = []
        hands = [ordered[number::count] for number in range(count)]
        for start in range(0, count, self._array_size):
            array = hands[start : start + self._array_size]
            try:
                with _outside_any_array():
                    jobs = self._submitter.map_array(worker.work, [self._assignment] * len(array), array)
            except FailedJobError as error:
                said = " ".join(dict.fromkeys(filter(None, map(str.strip, str(error).splitlines()))))
                raise UsageError(f"Slurm refused the jobs: {said} Check the runner config. {_SEE_LIMITS}") from None
            self._jobs += (
                _Submitted(job.job_id, str(job.paths.stdout), hand) for job, hand in zip(jobs, array, strict=True)
            )

    def _look(self) -> None:
        self._watcher.look()
        if self._watcher.heartbeats.is_stopped:
            reason = self._assignment.channel.failure() or "The job was stopped by another build into the same folder."
            logs = [job.log for job in self._jobs if self._assignment.files.error(job.id) == reason]
            raise PrebatchError(f"{reason} The job's log is {logs[0]}" if logs else reason)

    def _collect(self) -> None:
        """Takes back what the jobs that have ended left undone."""
        try:
            states = commands.states(self._job_name)
        except NoAnswer:
            if time.monotonic() - self._answered > _OUTAGE_SECONDS:
                raise
            return
        self._answered = time.monotonic()
        own = [(job, states.get(job.id, JobState())) for job in self._jobs]
        if any(state.has_ended for _, state in own):
            self._look()  # A job's last word may be an error that no retry would mend.
            os.listdir(self._assignment.files.folder)  # NFS then forgets which results were not there yet.
        for job, state in own:
            if state.can_never_start:
                raise UsageError(
                    f"Slurm will never start job {job.id}: {state.reason}. Ask for less `time`, `cpus` or `memory` "
                    f"in the runner config, or for another `partition`. {_SEE_LIMITS}"
                )
            if state.has_ended:
                self._take_back(job, state.name)
        self._jobs = [job for job, state in own if not state.has_ended]
        is_stuck = all(state.name == "PENDING" for _, state in own)
        if is_stuck and not self._has_explained and self._answered - self._started > _SECONDS_BEFORE_EXPLAINING:
            self._has_explained = True
            self._watcher.say(f"Waiting for Slurm to start {len(own):,} job(s) {self._job_name}: {own[0][1].reason}.")

    def _take_back(self, job: _Submitted, state: str) -> None:
        undone = [place for place in job.places if not self._assignment.files.has_result(place.number)]
        self._waiting += undone
        beats = self._watcher.heartbeats.give_up(self._assignment.name, {place.number for place in undone})
        if len(undone) < len(job.places):
            return
        first = undone[0].number
        done = max((beat["done"] for beat in beats if beat["task"] == first), default=0)
        if self._setbacks.add(first, state, done):
            cause = self._assignment.files.error(job.id) or _ADVICE.get(state, "")
            where = f"The job's log is {job.log}"
            if not os.path.exists(job.log):
                cause = "It left no log."
                where = f"Set `folder` to one that every node can write to, unlike {job.log}"
            raise PrebatchError(
                f"Slurm job {job.id} ended as {state}{progress.busy_with(beats)}, as those before it did. {cause} "
                f"Finished work is kept for the same command. {where}"
            )


@contextlib.contextmanager
def _outside_any_array() -> Iterator[None]:
    """Where the launcher is itself part of an array, its jobs would take that array's id for their own."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("SLURM_ARRAY_")}
    try:
        yield
    finally:
        os.environ.update(hidden)
