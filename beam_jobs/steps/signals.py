"""How workers and the launcher tell each other things while a job runs: through small files in staging.

Beam shows no metrics while its local runner works, and cannot stop one worker when another fails.
"""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

from beam_jobs.steps.job import Job
from prebatch import __version__, storage
from prebatch.errors import PrebatchError, UsageError, describe

HEARTBEAT_SUFFIX = ".heartbeat"
GO = "go"


class Stopped(Exception):
    """The build is being stopped for a reason that is reported elsewhere."""


def interval(job: Job) -> float:
    return 0.25 if storage.is_local(job.output) else 5.0


def start(job: Job) -> None:
    """Workers go on for as long as this file exists."""
    storage.write(_go_file(job), b"")


def stop(job: Job, reason: str | None = None) -> None:
    with contextlib.suppress(OSError, PrebatchError):
        if reason and storage.stat(_go_file(job)):
            storage.write(_failure_file(job), reason.encode(errors="replace"))
    with contextlib.suppress(OSError, PrebatchError):
        storage.remove(_go_file(job))


def failure(job: Job) -> str | None:
    with contextlib.suppress(OSError, PrebatchError):
        return storage.read(_failure_file(job)).decode()
    return None


@contextlib.contextmanager
def reporting(job: Job) -> Iterator[None]:
    """Hands a worker's error to the launcher, which would otherwise get it buried in the runner's own."""
    try:
        if (launcher := job.provenance["libraries"]["prebatch"]) != __version__:
            raise UsageError(
                f"A worker has prebatch {__version__}, but the launcher has {launcher}. Update the workers."
            )
        yield
    except Stopped:
        raise
    except Exception as error:
        if isinstance(error, PrebatchError) or not job.retries:
            stop(job, describe(error))
        raise


class Heartbeat:
    """One task's progress. A retried task replaces its file, so nothing is counted twice."""

    def __init__(self, job: Job, phase: str, name: str, total: int) -> None:
        """`total` is the whole phase's work, in the measure of `done`."""
        self._job = job
        self._url = storage.join(job.run_folder, f"{phase}-{name}{HEARTBEAT_SUFFIX}")
        self._fixed = {"phase": phase, "total": total}
        self._due = 0.0
        self.beat(0, 0)

    def beat(self, done: int, rows: int, *, final: bool = False, **more: Any) -> None:
        if final or time.monotonic() >= self._due:
            if storage.stat(_go_file(self._job)) is None:
                raise Stopped
            storage.write(self._url, json.dumps({**self._fixed, "done": done, "rows": rows, **more}).encode())
            self._due = time.monotonic() + interval(self._job)


def _go_file(job: Job) -> str:
    return storage.join(job.run_folder, GO)


def _failure_file(job: Job) -> str:
    return storage.join(job.run_folder, "failure")
