"""Build time and memory at two sizes, against a bare process pool that only decodes and resizes."""

import argparse
import collections
import json
import multiprocessing
import os
import pathlib
import shutil
import statistics
import sys
import tempfile

from benchmarks import photos
from benchmarks.measure import PREBATCH, run_watched
from benchmarks.peers import class_tars


def bare_pool(path: str) -> None:
    """Reads the same tar and runs the same kernels on every core, but keeps nothing."""
    with multiprocessing.Pool() as pool:
        pool.map(_decode_class, class_tars.units(path), chunksize=1)


def _decode_class(unit: class_tars.Unit) -> None:
    collections.deque(class_tars.examples(unit), maxlen=0)


def measure(jpegs: list[bytes], sizes: list[int], rounds: int) -> dict[str, dict[int, list[dict[str, float]]]]:
    results = {"prebatch": {size: [] for size in sizes}, "pool": {size: [] for size in sizes}}
    with tempfile.TemporaryDirectory() as scratch:
        output = pathlib.Path(scratch, "dataset")
        for size in sizes:
            tar = pathlib.Path(scratch, "train.tar")
            photos.write_train_tar(tar, jpegs, size)
            commands = {
                "prebatch": [*PREBATCH, "build", "imagenet", "--input", tar, "--output", output],
                "pool": [sys.executable, "-m", "benchmarks.build", "--bare-pool", tar],
            }
            for _ in range(rounds):
                for name, command in commands.items():
                    os.sync()  # So that no run pays for the writes of the one before.
                    usage = run_watched(command)
                    results[name][size].append({"wall": usage.wall, "cpu": usage.cpu, "bytes": usage.peak_bytes})
                    shutil.rmtree(output, ignore_errors=True)
    return results


def report(results: dict[str, dict[int, list[dict[str, float]]]]) -> None:
    further = {}
    for name, by_size in results.items():
        (small, before), (large, after) = by_size.items()
        further[name] = [(b["wall"] - a["wall"]) / (large - small) * 1e3 for a, b in zip(before, after, strict=True)]
        for size, runs in by_size.items():
            wall, cpu = (statistics.median(run[key] for run in runs) for key in ("wall", "cpu"))
            peak = max(run["bytes"] for run in runs) / 1e6
            print(f"{name:9}{size:7,} images  {wall:6.1f} s wall  {cpu:6.1f} s CPU  {peak:5.0f} MB")
    for name, times in further.items():
        ratios = sorted(time / pool for time, pool in zip(times, further["pool"], strict=True))
        print(
            f"{name:9}each further image: {statistics.median(times):.2f} ms, "
            f"{statistics.median(ratios):.2f} x the pool ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    photos.add_argument(parser)
    parser.add_argument("--sizes", type=int, nargs=2, default=[2000, 20_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=pathlib.Path, help="also save the figures here")
    parser.add_argument("--bare-pool", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.bare_pool:
        return bare_pool(arguments.bare_pool)
    results = measure(photos.load(arguments.photos), arguments.sizes, arguments.rounds)
    report(results)
    if arguments.json:
        arguments.json.write_text(json.dumps(results))
    return None


if __name__ == "__main__":
    main()
