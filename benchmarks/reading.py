"""Compares readers on the same rows. Rounds alternate among them, so that noise falls on all alike."""

import contextlib
import pathlib
import shutil
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import photos, rows
from benchmarks.peers import trials
from benchmarks.peers.client import Library, Server, Unavailable
from benchmarks.reader import MemoryCopy, first_batch_seconds
from benchmarks.run import Run
from tests.datasets import write_dataset

COPY = "memory copy"
JPEGS = Library("tf.data, JPEGs", "tfdata_reader", False)
READERS = {
    "prebatch": Library("prebatch", "prebatch_reader", False),
    "ffcv": Library("FFCV", "ffcv_reader", True),
    "grain": Library("Grain", "grain_reader", True),
    "litdata": Library("LitData", "litdata_reader", True),
    "mosaic": Library("MosaicML Streaming", "mosaic_reader", True),
    "webdataset": Library("WebDataset", "webdataset_reader", True),
    "tfdata": JPEGS,
}
RESUME_ROWS = 1_281_167
RESUME_STEP = 1_000_000

Results = dict[str, dict[str, Any]]  # By reader.


def compare(run: Run, counts: dict[str, int], libraries: list[Library], rounds: int) -> Iterator[tuple[str, Results]]:
    """Gives each kind of row's results as soon as it has them."""
    about: Results = {library.name: {} for library in libraries}
    servers = {}
    with contextlib.ExitStack() as stack:
        for library in libraries:
            with _noting_failure(run, library.name, about):
                server = Server(library, run.peers_python, run.scratch, run.log)
                servers[library.name] = stack.enter_context(contextlib.closing(server))
        for name, server in servers.items():
            with _noting_failure(run, name, about):
                about[name] |= server.reply()
        for kind, count in counts.items():
            results = {name: dict(facts) for name, facts in about.items() if kind == "images" or name != JPEGS.name}
            yield kind, _compare_on(run, kind, count, servers, results, rounds)


def _compare_on(run: Run, kind: str, count: int, servers: dict[str, Server], results: Results, rounds: int) -> Results:
    folder = run.scratch / kind
    folder.mkdir()
    values = rows.images(count, photos.load(run.photos)) if kind == "images" else getattr(rows, kind)(count)
    np.save(folder / "rows.npy", values)
    copy, copies = MemoryCopy(values), []

    def working() -> list[tuple[str, pathlib.Path]]:
        return [(name, folder / str(at)) for at, name in enumerate(results) if "error" not in results[name]]

    for name, own in working():
        run.say(f"{kind}: writing for {name}")
        with _noting_failure(run, name, results):
            results[name] |= servers[name].ask("write", own, photos=str(run.photos))
    run.settle()
    for name, own in working():
        run.say(f"{kind}: checking and tuning {name}")
        with _noting_failure(run, name, results):
            tried = [
                {"setting": each, **servers[name].ask("check", own, setting=each)} for each in results[name]["settings"]
            ]
            results[name] |= {"settings": tried, "setting": min(tried, key=lambda each: each["cpu_us"])["setting"]}
    for number in range(rounds):
        copies.append(_copy_round(copy, count))
        for name, own in working():
            run.say(f"{kind}: round {number + 1} of {rounds}, {name}")
            with _noting_failure(run, name, results):
                figures = servers[name].ask("cold_then_steady", own, setting=results[name]["setting"])
                figures |= servers[name].ask("first_batch", own, setting=results[name]["setting"])
                results[name].setdefault("rounds", []).append(figures)
    shutil.rmtree(folder)
    return {COPY: {"rows": count, "stored_bytes_per_example": values.itemsize, "rounds": copies}, **results}


def _copy_round(copy: MemoryCopy, count: int) -> dict[str, float]:
    copy()
    cpu, started, copied = time.process_time(), time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < trials.STEADY_SECONDS:
        copy()
        copied += count
    return {"cpu_us": (time.process_time() - cpu) / copied * 1e6, "per_second": copied / seconds}


@contextlib.contextmanager
def _noting_failure(run: Run, name: str, results: Results) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        run.say(f"{name}: {error}")
        results[name] = {"error": str(error)}


def resume(run: Run, rounds: int = 15) -> dict[str, Any]:
    """Milliseconds from opening a split of ImageNet's length, in stored batches of 32, to its first batch."""
    run.say("resuming")
    folder = run.scratch / "resume"
    columns = {"label": np.arange(RESUME_ROWS, dtype=np.int32)}
    write_dataset(folder, {"train": columns}, stored_batch=32, batches_per_shard=41)
    run.settle()
    first_batch_seconds(folder, 1)  # Whatever only the first loop of a process pays.
    steps = {"start_ms": 0, "resumed_ms": RESUME_STEP}
    timed = [{name: first_batch_seconds(folder, step) * 1e3 for name, step in steps.items()} for _ in range(rounds)]
    shutil.rmtree(folder)
    return {"rows": RESUME_ROWS, "step": RESUME_STEP, "rounds": timed}
