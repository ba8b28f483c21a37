"""How a worker tells the launcher of its progress.

Each thread has one small file, with sums over the tasks that it has finished. So the launcher's look at them costs the
same however much work has been done.
"""

import contextlib
import json
import os
import threading
import time
import uuid
from typing import Any

import pyarrow as pa

from beam_jobs.steps.signals import Channel
from prebatch import storage
from prebatch.errors import PrebatchError
from prebatch.execute import Phase
from prebatch.writer import locks

SUFFIX = ".heartbeat"
SUMMED = "done", "rows", "bytes"

_of_thread = threading.local()


class _Diary:
    """What one thread has done for one channel."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.process = os.getpid()
        self.stem = storage.join(channel.folder, uuid.uuid4().hex)
        self.phases: dict[str, dict[str, Any]] = {}
        self._writes = 0

    def write(self, running: dict[str, Any] | None) -> None:
        self._writes += 1
        entry = {"writes": self._writes, "phases": self.phases, "running": running}
        # GCS takes one write a second to a name, and a task may end just after a beat.
        mark = "" if running or storage.is_local(self.stem) else ".idle"
        with storage.patient(0), contextlib.suppress(OSError, PrebatchError):  # Progress is not worth failing for.
            storage.write(self.stem + mark + SUFFIX, json.dumps(entry).encode())


class Heartbeat:
    """One task's progress, and what it is working on in case it dies."""

    def __init__(self, channel: Channel, phase: str, number: int, total: int) -> None:
        """`phase` is a title, then maybe a dot and more. `total` is its work, in the measure of `done`."""
        diary = getattr(_of_thread, "diary", None)
        if diary is None or (diary.channel.folder, diary.process) != (channel.folder, os.getpid()):
            diary = _of_thread.diary = _Diary(channel)
        if phase not in diary.phases:
            _give_back_memory()
        self._channel = channel
        self._diary = diary
        fresh = {"total": total, "began": time.time(), "bad": {}, **dict.fromkeys(SUMMED, 0)}
        self._sums = diary.phases.setdefault(phase, fresh)
        what = f"{phase.partition('.')[0].lower()} rows"
        self._state = {"phase": phase, "task": number, "what": what, "worker": [locks.machine(), os.getpid()]}
        self._due = 0.0
        self.beat(0)

    def beat(self, done: int, rows: int = 0, **details: Any) -> None:
        """A task's `Report`. On a disk, a new `what` is written at once."""
        self._state |= {"done": done, "rows": rows, **details}
        if details.get("bad"):  # By task, since one that runs twice must not count twice against `max_bad`.
            self._sums["bad"][self._state["task"]] = details["bad"]
            self._sums["first_bad"] = details["first_bad"]
        if time.monotonic() >= self._due:
            self._channel.check()
        elif not ("what" in details and storage.is_local(self._channel.folder)):
            return
        self._diary.write(self._state)
        self._due = time.monotonic() + self._channel.interval

    def end(self, done: int) -> None:
        self._state["done"] = done
        for name in SUMMED:
            self._sums[name] += self._state.get(name, 0)
        self._diary.write(None)


def _give_back_memory() -> None:
    """What this thread has freed. Arrow's allocator and the C library's cannot use each other's."""
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()


def run_task(numbered: tuple[int, int, Any], phase: Phase, channel: Channel, name: str) -> Any:
    """Runs a task, which comes after its number and the size of all the tasks of the phase called `name`."""
    number, total, task = numbered
    heartbeat = Heartbeat(channel, name, number, total)
    result = phase.run(task, heartbeat.beat)
    heartbeat.end(task.size)
    return result
