"""Runs the command in a child process, so that someone is left to say why if a decoder or a plug-in crashes it."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

ADVICE = "A plug-in or a decoder may have crashed on it, or memory ran out. Finished work is kept for the same command."

ENDING_SIGNALS = signal.SIGTERM, signal.SIGHUP

_to_parent: int | None = None


def supervised(command: Callable[[], int]) -> int:
    """Returns the exit status, in the child and then in the parent. Call it before any thread has started."""
    global _to_parent
    from_child, to_parent = os.pipe()
    lifeline, held = os.pipe()
    if child := os.fork():
        os.close(to_parent)
        return _wait(child, from_child)
    os.close(held)
    _to_parent = to_parent
    threading.Thread(target=_end_with_parent, args=[lifeline], name="lifeline", daemon=True).start()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt_once)
    return command()


def tell(folder: str) -> None:
    """Says where the heartbeats of the running job are."""
    if _to_parent is not None:
        os.write(_to_parent, os.fsencode(folder) + b"\0")


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _interrupt_once(*_: Any) -> None:
    """Ctrl-C arrives twice: from the terminal, and passed on by the parent."""
    first = time.monotonic()
    signal.signal(signal.SIGINT, lambda *_: _interrupt_once() if time.monotonic() - first > 1 else None)
    raise KeyboardInterrupt


def _wait(child: int, from_child: int) -> int:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda number, _: os.kill(child, number))
    received = []

    def pass_on(number: int, _: Any) -> None:
        received.append(number)
        os.kill(child, number)

    for number in ENDING_SIGNALS:  # The child may have a cluster's jobs to cancel.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, pass_on)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if received:
        signal.signal(received[0], signal.SIG_DFL)
        signal.raise_signal(received[0])
    if status >= 0:
        return status
    from beam_jobs.launch import progress
    from beam_jobs.steps.signals import Channel
    from prebatch.report.summary import printable

    os.set_blocking(from_child, False)  # Worker processes may hold the other end.
    with open(from_child, "rb") as pipe:
        folders = (pipe.read() or b"").split(b"\0")[:-1]
    where = ""
    if folders:
        channel = Channel(os.fsdecode(folders[-1]))
        heartbeats = progress.Heartbeats(channel)
        heartbeats.look()
        channel.stop()
        where = progress.busy_with(heartbeats.unfinished())
    print(printable(f"\nerror: The build died of {signal.Signals(-status).name}{where}. {ADVICE}"), file=sys.stderr)
    return 1
