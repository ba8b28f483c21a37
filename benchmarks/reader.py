"""The reader's CPU per 256 px image against a memory copy, and the time to resume."""

import argparse
import itertools
import json
import pathlib
import statistics
import subprocess
import tempfile
import time

import numpy as np
import pyarrow as pa

import prebatch
from benchmarks import photos
from benchmarks.measure import PREBATCH, cpu_seconds

BATCH = 128


class MemoryCopy:
    """The yardstick: a split's rows, 128 at a time, from memory into one reused buffer."""

    def __init__(self, rows: np.ndarray) -> None:
        self._rows = rows.reshape(len(rows), -1).view(np.uint8)
        # Some processors copy three times slower when the target lies just after the source within a page.
        space = np.ones(self._rows[:BATCH].nbytes + 8192, np.uint8)
        start = (self._rows.ctypes.data - space.ctypes.data) % 4096
        self._buffer = space[start : start + self._rows[:BATCH].nbytes].reshape(-1, self._rows.shape[1])

    def __call__(self) -> None:
        for start in range(0, len(self._rows), BATCH):
            rows = self._rows[start : start + BATCH]
            self._buffer[: len(rows)] = rows


def drain(batches, steps: int) -> None:
    for _ in itertools.islice(batches, steps):
        pass


def measure(dataset: pathlib.Path, rounds: int) -> dict[str, list[float]]:
    """CPU microseconds per image in each round. Rounds alternate, so that noise falls on all alike."""
    ds = prebatch.open(dataset)
    shards = (pa.ipc.open_file(dataset / path).read_all() for path in ds.manifest.splits["train"].shards)
    copy = MemoryCopy(np.concatenate([chunk.to_numpy_ndarray() for shard in shards for chunk in shard["image"].chunks]))
    steps, results = len(ds) // BATCH, {"copy": [], "steady": [], "first_epoch": []}
    for seed in range(rounds):
        results["copy"].append(cpu_seconds(copy) / len(ds) * 1e6)
        with prebatch.open(dataset).train(BATCH, seed=seed) as loop:
            batches = iter(loop)
            for name in ("first_epoch", "steady"):
                results[name].append(cpu_seconds(lambda batches=batches: drain(batches, steps)) / (steps * BATCH) * 1e6)
            batches.close()
    return results


def first_batch_seconds(dataset: pathlib.Path, step: int, batch: int = BATCH) -> float:
    started = time.perf_counter()
    with prebatch.open(dataset).train(batch, start_step=step) as loop:
        next(loop)
        return time.perf_counter() - started


def report(results: dict[str, list[float]]) -> None:
    print(f"{'':24}CPU us/image   x a memory copy (least to most)")
    for name, values in results.items():
        ratios = sorted(value / copy for value, copy in zip(values, results["copy"], strict=True))
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name:24}{statistics.median(values):12.1f}   {spread}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    photos.add_argument(parser)
    parser.add_argument("--images", type=int, default=10_240)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dataset", type=pathlib.Path, help="measure this dataset instead of building one")
    parser.add_argument("--json", type=pathlib.Path, help="also save the figures here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        dataset = arguments.dataset or pathlib.Path(scratch, "dataset")
        if not arguments.dataset:
            tar = pathlib.Path(scratch, "train.tar")
            photos.write_train_tar(tar, photos.load(arguments.photos), arguments.images)
            subprocess.run(
                [*PREBATCH, "build", "imagenet", "--input", tar, "--output", dataset], check=True, capture_output=True
            )
        results = measure(dataset, arguments.rounds)
    report(results)
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
