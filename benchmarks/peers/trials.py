"""What is measured of a reader. Each function runs in a process of its own, which the reader has to itself."""

import itertools
import os
import pathlib
import resource
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import psutil

from benchmarks.peers import BATCH, delivery

STEADY_SECONDS = 0.5
_FILL_SECONDS = 0.2


def write(reader: ModuleType, folder: pathlib.Path, photos: str, training: bool) -> dict[str, Any]:
    """Stores the `rows.npy` that lies beside `folder`."""
    rows = _rows(folder)
    folder.mkdir()
    store = getattr(reader, "write_for_training", reader.write) if training else reader.write
    changed = store(rows, folder, pathlib.Path(photos))
    rows = rows if changed is None else changed
    np.save(f"{folder}.npy", delivery.digests(rows, rows.dtype.names))
    return {
        "rows": len(rows),
        "stored_bytes_per_example": sum(path.stat().st_size for path in _files(folder)) / len(rows),
    }


def check(reader: ModuleType, folder: pathlib.Path, setting: dict[str, Any]) -> dict[str, float]:
    """Checks one epoch, untimed, and then times the next."""
    dtype = _rows(folder).dtype
    expected = np.load(f"{folder}.npy")
    batches = reader.batches(folder, dtype, None, **setting)
    steps = len(expected) // BATCH
    delivery.check(itertools.islice(batches, steps), dtype, expected)
    return _steady(batches, steps)


def train(reader: ModuleType, folder: pathlib.Path, setting: dict[str, Any], pixels: str) -> dict[str, float]:
    """The same for the training loop."""
    rows = _rows(folder)
    batches = reader.batches(folder, rows.dtype, pixels, **setting)
    steps = len(rows) // BATCH
    delivery.check_crops(itertools.islice(batches, steps), rows, pixels)
    return _steady(batches, steps)


def cold_then_steady(reader: ModuleType, folder: pathlib.Path, setting: dict[str, Any]) -> dict[str, float]:
    dtype = _rows(folder).dtype
    rows = len(np.load(f"{folder}.npy"))
    memory = _family_bytes()
    evict(folder)
    started = time.perf_counter()
    cpu = _family_cpu()
    batches = reader.batches(folder, dtype, None, **setting)
    next(batches)
    first = time.perf_counter()
    _drain(batches, rows // BATCH - 1)
    ended = time.perf_counter()
    figures = {
        "cold_cpu_us": (_family_cpu() - cpu) / rows * 1e6,
        "cold_first_batch_ms": (first - started) * 1e3,
        "cold_per_second": rows / (ended - started),
        **_steady(batches, rows // BATCH),
    }
    # As under a training loop: in the middle of an epoch, with every queue full.
    _drain(batches, rows // BATCH // 4)
    time.sleep(_FILL_SECONDS)
    return figures | {"memory_mb": (_family_bytes() - memory) / 1e6}


def first_batch(reader: ModuleType, folder: pathlib.Path, setting: dict[str, Any]) -> dict[str, float]:
    dtype = _rows(folder).dtype
    started = time.perf_counter()
    batches = reader.batches(folder, dtype, None, **setting)
    next(batches)
    return {"first_batch_ms": (time.perf_counter() - started) * 1e3}


def evict(folder: pathlib.Path) -> None:
    """Drops the files from the page cache, which keeps any that are unwritten or mapped."""
    for path in _files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _steady(batches: Iterator[Any], steps: int) -> dict[str, float]:
    """Whole epochs, since readers spread their work unevenly over one."""
    _drain(batches, steps // 4)  # Whatever was read ahead while nobody was asking must not come for free.
    cpu = _family_cpu()
    started = time.perf_counter()
    rows = 0
    while (seconds := time.perf_counter() - started) < STEADY_SECONDS:
        _drain(batches, steps)
        rows += steps * BATCH
    return {"cpu_us": (_family_cpu() - cpu) / rows * 1e6, "per_second": rows / seconds}


def _drain(batches: Iterator[Any], steps: int) -> None:
    for batch in itertools.islice(batches, steps):
        del batch  # So that none is held while the next is made.


def _rows(folder: pathlib.Path) -> np.ndarray:
    return np.asarray(np.load(folder.parent / "rows.npy", mmap_mode="r"))


def _files(folder: pathlib.Path) -> list[pathlib.Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _family_cpu() -> float:
    """Of this process and all below it, running or ended."""
    running = sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + running + ended.ru_utime + ended.ru_stime


def _family_bytes() -> int:
    """Private and shared memory, mapped files aside. A page that forked processes share counts once."""
    server = psutil.Process().parent()
    total = 0
    for process in [server, *server.children(recursive=True)]:
        if process.status() != psutil.STATUS_ZOMBIE:
            lines = pathlib.Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total
