"""Measuring tools that the benchmarks share."""

import dataclasses
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence

import psutil

PREBATCH = [sys.executable, "-m", "beam_jobs.cli"]


@dataclasses.dataclass(frozen=True)
class Usage:
    wall: float
    cpu: float
    peak_bytes: int
    output: str


def drain(batches: Iterable[object], steps: int) -> None:
    """Takes that many batches, and holds none of them."""
    for batch in itertools.islice(batches, steps):
        del batch


def cpu_seconds(work: Callable[[], object]) -> float:
    """User and system time of all of this process's threads."""
    started = time.process_time()
    work()
    return time.process_time() - started


def own_bytes(process: psutil.Process) -> int:
    """Resident memory, mapped files aside."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def run_watched(command: Sequence[str | os.PathLike[str]]) -> Usage:
    """Runs a command, and samples the memory of all its processes together 20 times a second."""
    peak = 0
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        family = [psutil.Process(child.pid)]
        samples = 0
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            try:
                if samples % 10 == 0:  # Finding children scans every process.
                    family = [family[0], *family[0].children(recursive=True)]
                peak = max(peak, sum(map(own_bytes, family)))
            except psutil.NoSuchProcess:
                family = family[:1]
            samples += 1
            time.sleep(0.05)
        wall = time.perf_counter() - started
        child.returncode = os.waitstatus_to_exitcode(ended[1])
        output.seek(0)
        text = output.read()
    if child.returncode:
        raise RuntimeError(f"{command} failed:\n{text[-3000:]}")
    return Usage(wall, ended[2].ru_utime + ended[2].ru_stime, peak, text)
