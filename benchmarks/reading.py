"""Compares readers on the same rows. Rounds alternate among them, so that noise falls on all alike."""

import contextlib
import copy
import dataclasses
import functools
import pathlib
import shutil
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import photos, rows
from benchmarks.peers import trials
from benchmarks.peers.client import Library, Server, Unavailable
from benchmarks.reader import MemoryCopy, first_batch_seconds
from benchmarks.run import Run

COPY = "memory copy"
JPEGS = Library("tf.data, JPEGs", "tfdata_jpeg_reader", False)
READERS = {
    "prebatch": Library("prebatch", "prebatch_reader", False),
    "ffcv": Library("FFCV", "ffcv_reader", True),
    "grain": Library("Grain", "grain_reader", True),
    "litdata": Library("LitData", "litdata_reader", True),
    "mosaic": Library("MosaicML Streaming", "mosaic_reader", True),
    "webdataset": Library("WebDataset", "webdataset_reader", True),
    "lance": Library("Lance", "lance_reader", True),
    "datasets": Library("Hugging Face datasets", "datasets_reader", False),
    "tfdata": Library("tf.data", "tfdata_reader", False),
    "tfdata-jpegs": JPEGS,
}
TRAINING = "training"
COUNTS = {TRAINING: 2048, "images": 2048, "tetrominoes": 16_384, "text": 16_384}
PIXELS = {"float32": "To float32", "uint8": "To uint8"}
RESUME_ROWS = 1_281_167
RESUME_STEP = 1_000_000

Results = dict[str, dict[str, Any]]  # By reader.
Ask = Callable[..., dict[str, Any]]  # Runs one trial of one reader.


def compare(run: Run, counts: dict[str, int], libraries: list[Library], rounds: int) -> Iterator[tuple[str, Results]]:
    """Gives the results for each kind of row, and for each of the training loop's `PIXELS`, as soon as it has them."""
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
            folder = run.scratch / kind
            folder.mkdir()
            is_photos = kind in (TRAINING, "images")
            values = rows.images(count, photos.load(run.photos)) if is_photos else getattr(rows, kind)(count)
            np.save(folder / "rows.npy", values)
            contest = _Contest(run, folder, servers, results)
            contest.write(training=kind == TRAINING)
            if kind == TRAINING:
                for pixels in PIXELS:
                    yield pixels, dataclasses.replace(contest, results=copy.deepcopy(results)).train(pixels, rounds)
            else:
                yield kind, contest.read(values, rounds)
            shutil.rmtree(folder)


@dataclasses.dataclass(frozen=True)
class _Contest:
    """Every reader on the `rows.npy` in `folder`."""

    run: Run
    folder: pathlib.Path
    servers: dict[str, Server]
    results: Results

    def write(self, training: bool) -> None:
        self._each("writing", lambda ask, _: ask("write", photos=str(self.run.photos), training=training))
        self.run.settle()

    def read(self, values: np.ndarray, rounds: int) -> Results:
        def again(ask: Ask, result: dict[str, Any]) -> dict[str, Any]:
            cold, warm = (ask(trial, setting=result["setting"]) for trial in ("cold_then_steady", "first_batch"))
            return {"rounds": [*result.get("rounds", []), cold | warm]}

        self._each("checking and tuning", functools.partial(_tune, "check"))
        memory_copy = MemoryCopy(values)
        copies = []
        for number in range(rounds):
            copies.append(_copy_round(memory_copy, len(values)))
            self._each(f"round {number + 1} of {rounds}", again)
        yardstick = {"rows": len(values), "stored_bytes_per_example": values.itemsize, "rounds": copies}
        return {COPY: yardstick, **self.results}

    def train(self, pixels: str, rounds: int) -> Results:
        """The first round tries every setting, and keeps the cheapest."""

        def first(ask: Ask, result: dict[str, Any]) -> dict[str, Any]:
            tuned = _tune("train", functools.partial(ask, pixels=pixels), result)
            return tuned | {"rounds": [each for each in tuned["settings"] if each["setting"] == tuned["setting"]]}

        def again(ask: Ask, result: dict[str, Any]) -> dict[str, Any]:
            return {"rounds": [*result["rounds"], ask("train", setting=result["setting"], pixels=pixels)]}

        for number in range(rounds):
            self._each(f"to {pixels}, round {number + 1} of {rounds}", again if number else first)
        return self.results

    def _each(self, doing: str, step: Callable[[Ask, dict[str, Any]], dict[str, Any]]) -> None:
        """Adds what `step` returns to the result of each reader that has not failed."""
        for at, (name, result) in enumerate(self.results.items()):
            if "error" not in result:
                self.run.say(f"{self.folder.name}: {doing}, {name}")
                with _noting_failure(self.run, name, self.results):
                    result |= step(functools.partial(self.servers[name].ask, folder=self.folder / str(at)), result)


def _tune(trial: str, ask: Ask, result: dict[str, Any]) -> dict[str, Any]:
    tried = [{"setting": each, **ask(trial, setting=each)} for each in result["settings"]]
    return {"settings": tried, "setting": min(tried, key=lambda each: each["cpu_us"])["setting"]}


def _copy_round(memory_copy: MemoryCopy, count: int) -> dict[str, float]:
    memory_copy()
    cpu = time.process_time()
    started = time.perf_counter()
    copied = 0
    while (seconds := time.perf_counter() - started) < trials.STEADY_SECONDS:
        memory_copy()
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
    rows.store(folder, np.arange(RESUME_ROWS, dtype=np.int32).view([("label", np.int32)]), 32)
    run.settle()
    first_batch_seconds(folder, 1)  # Whatever only the first loop of a process pays.
    steps = {"start_ms": 0, "resumed_ms": RESUME_STEP}
    timed = [{name: first_batch_seconds(folder, step) * 1e3 for name, step in steps.items()} for _ in range(rounds)]
    shutil.rmtree(folder)
    return {"rows": RESUME_ROWS, "step": RESUME_STEP, "rounds": timed}
