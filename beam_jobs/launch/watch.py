"""Runs a pipeline and watches it, so that a failure ends the job at once, whatever the other workers are doing."""

import contextlib
import contextvars
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Self

from beam_jobs.launch import progress, supervisor
from beam_jobs.launch.progress import Display, Heartbeats, Judge
from beam_jobs.launch.runners import Runner, quiet
from beam_jobs.steps import signals
from beam_jobs.steps.signals import Channel
from prebatch import storage
from prebatch.errors import PrebatchError, describe
from prebatch.writer import locks

_GRACE_SECONDS = 3  # For workers to notice that the job has been stopped.
_ATTEMPTS = 4  # A Flink job ends when it loses a worker, unless its cluster is set up to restart it.


class Watcher:
    """Lets workers start, and follows them. The caller holds the output folder, and clears the channel's afterwards."""

    def __init__(self, channel: Channel, show_progress: bool, judge: Judge) -> None:
        self.channel = channel
        self.heartbeats = Heartbeats(channel)
        self.pause = channel.interval  # Seconds until the next look is worth its cost.
        self._display = Display(show_progress)
        self._judge = judge

    def __enter__(self) -> Self:
        folder = self.channel.folder
        output = storage.parent(storage.parent(folder))
        name = storage.name(folder)
        storage.remove_all(file.url for file in locks.of_other_runs(output, name, signals.GO))  # Of dead launchers.
        self.channel.start()
        supervisor.tell(folder)
        return self

    def __exit__(self, *_: object) -> None:
        self._display.progress.close()

    def look(self) -> None:
        """Shows the progress, and stops the channel if the judge gives a reason."""
        started = time.monotonic()
        self.heartbeats.look()
        by_phase = self.heartbeats.by_phase()
        self._display.show(by_phase)
        if problem := self._judge(by_phase):
            self.channel.stop(problem)
        self.pause = max(self.channel.interval, 10 * (time.monotonic() - started))

    def say(self, text: str) -> None:
        self._display.progress.say(text)


def run(runner: Runner, watcher: Watcher, construct: Callable[[Any], None], input_bytes: int) -> None:
    """`construct` fills a Beam pipeline."""
    channel = watcher.channel
    heartbeats = watcher.heartbeats
    errors: list[BaseException] = []

    def work() -> None:
        for attempts_left in reversed(range(_ATTEMPTS if runner.is_portable else 1)):
            try:
                runner.run(construct, input_bytes)
                return
            except BaseException as error:
                if not attempts_left or isinstance(error, PrebatchError) or channel.failure() or not channel.is_on():
                    errors.append(error)
                    return
                watcher.say("The job lost a worker. Starting it again, with the work that is done.")

    # In a thread that can be left behind: the local runner waits for every worker, even one that hangs.
    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], name="beam", daemon=True)
    with watcher, quiet(), _lost_workers() as lost:
        try:
            thread.start()
            while not heartbeats.is_stopped and not _ends(thread, watcher.pause):
                watcher.look()
                if runner.is_local and (lost or heartbeats.orphaned()):
                    channel.stop(_died(heartbeats.orphaned()))
            watcher.look()
        finally:
            is_stopped = thread.is_alive() or bool(errors)
            if is_stopped or not runner.template:
                channel.stop()
            if thread.is_alive():
                runner.cancel()
                if not _ends(thread, _GRACE_SECONDS) and runner.is_local:
                    _kill_workers(heartbeats)
    if is_stopped and (errors or thread.is_alive()):
        _raise(channel, heartbeats, errors[0] if errors else None, bool(lost))


@contextlib.contextmanager
def _lost_workers() -> Iterator[list[BaseException]]:
    """The local runner tells of a worker process that dies only by letting its own threads die, with tracebacks."""
    lost: list[BaseException] = []
    before = threading.excepthook

    def hook(failure: Any) -> None:
        files = [frame.filename for frame in traceback.extract_tb(failure.exc_traceback)]
        if "Worker subprocess exited" in str(failure.exc_value):
            lost.append(failure.exc_value)
        if os.environ.get("PREBATCH_DEBUG") or not any("apache_beam" in file for file in files):
            before(failure)

    threading.excepthook = hook
    try:
        yield lost
    finally:
        threading.excepthook = before


def _ends(thread: threading.Thread, seconds: float) -> bool:
    thread.join(seconds)
    return not thread.is_alive()


def _raise(channel: Channel, heartbeats: Heartbeats, error: BaseException | None, has_lost_workers: bool) -> None:
    if error and os.environ.get("PREBATCH_DEBUG"):
        raise error
    if reason := channel.failure():
        raise PrebatchError(reason) from error
    orphaned = heartbeats.orphaned()
    if orphaned or has_lost_workers:
        raise PrebatchError(_died(orphaned)) from error
    if error is None:
        raise PrebatchError("The job was stopped by another build into the same folder.")
    if unfinished := heartbeats.unfinished():
        raise PrebatchError(f"The job failed{progress.busy_with(unfinished)}. {describe(error)}") from error
    raise error


def _died(beats: list[progress.Beat]) -> str:
    return f"A worker process died{progress.busy_with(beats)}. {supervisor.ADVICE}"


def _kill_workers(heartbeats: Heartbeats) -> None:
    """The local runner's own worker processes, where one of them hangs."""
    for host, process in {tuple(beat["worker"]) for beat in heartbeats.unfinished()}:
        if host == locks.machine() and process != os.getpid():
            with contextlib.suppress(OSError):
                os.kill(process, signal.SIGKILL)
