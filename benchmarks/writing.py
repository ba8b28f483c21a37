"""`prebatch.write`: its time on small Arrow rows, and its memory on generated images."""

import argparse
import pathlib
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

import prebatch
from benchmarks.measure import run_watched


def against_arrow(scratch: pathlib.Path, count: int, rounds: int) -> list[tuple[float, float]]:
    """Seconds for prebatch, and for PyArrow to permute the rows and write one file, which it does not sync."""
    random = np.random.default_rng(0)
    values = pa.FixedShapeTensorArray.from_numpy_ndarray(random.integers(0, 256, (count, 92), np.uint8))
    table = pa.table({"values": values, "label": random.integers(0, 10, count)})
    timed = []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        with pa.ipc.new_file(str(scratch / "plain.arrow"), table.schema) as writer:
            writer.write_table(table.take(random.permutation(count)))
        between = time.perf_counter()
        prebatch.write(table, scratch / "dataset", show_progress=False)
        timed.append((time.perf_counter() - between, between - started))
        shutil.rmtree(scratch / "dataset")
        (scratch / "plain.arrow").unlink()
    return timed[1:]


def images(count: int) -> Iterator[dict[str, Any]]:
    noise = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    return ({"image": noise + np.uint8(number % 256), "label": number % 10} for number in range(count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--images", type=int, default=20_400)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--write-images-to", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write_images_to:
        prebatch.write(images(arguments.images), arguments.write_images_to)
        return
    with tempfile.TemporaryDirectory() as scratch:
        timed = against_arrow(pathlib.Path(scratch), arguments.rows, arguments.rounds)
        own = ["--images", str(arguments.images), "--write-images-to", scratch]
        usage = run_watched([sys.executable, "-m", "benchmarks.writing", *own])
    ratios = sorted(ours / arrow for ours, arrow in timed)
    seconds = statistics.median(ours for ours, _ in timed)
    print("| Measure | Figure | Target |\n|---|---|---|")
    print(
        f"| {arguments.rows:,} Arrow rows of 100 bytes | {seconds:.2f} s, {statistics.median(ratios):.1f} x PyArrow "
        f"({ratios[0]:.1f} to {ratios[-1]:.1f}) | at most 10 x |"
    )
    size = arguments.images * 256 * 256 * 3 / 1e9
    print(f"| {size:.1f} GB of generated images | {usage.peak_bytes / 1e6:.0f} MB, {usage.wall:.0f} s | under 500 MB |")


if __name__ == "__main__":
    main()
