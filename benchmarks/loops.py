"""Compares loops by their CPU time for a row. It needs only the reader, so it also runs beside PyTorch."""

import contextlib
import io
import itertools
import math
import pathlib
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import prebatch

BATCH = 128
SHAPES = {"256 px images": (256, 256, 3), "6 KB rows": (35, 35, 5), "544-byte rows": (540,)}


def written(folder: pathlib.Path, shape: tuple[int, ...], size: int) -> prebatch.Dataset:
    """A dataset of about `size` bytes of noise."""
    values = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    count = max(min(size // math.prod(shape), 200_000), 1)
    with contextlib.redirect_stderr(io.StringIO()):
        prebatch.write(({"values": values, "label": np.int32(number)} for number in range(count)), folder)
    return prebatch.open(folder)


def compared(first: Iterable[Any], second: Iterable[Any], rows: int, rounds: int) -> tuple[float, float]:
    """The first loop's microseconds a row, and the second's as a multiple: medians of alternating rounds."""
    loops = [iter(first), iter(second)]
    steps = -(-rows // BATCH)
    timed: list[Sequence[float]] = []
    for _ in range(rounds + 1):  # The first pays for the checksums.
        timed.append([_cpu_seconds(loop, steps) for loop in loops])
    microseconds = statistics.median(one for one, _ in timed[1:]) / steps / BATCH * 1e6
    return microseconds, statistics.median(other / one for one, other in timed[1:])


def _cpu_seconds(loop: Iterable[Any], steps: int) -> float:
    started = time.process_time()
    for _ in itertools.islice(loop, steps):
        pass
    time.sleep(0.02)  # So that what it reads ahead counts for it, and not for the other.
    return time.process_time() - started
