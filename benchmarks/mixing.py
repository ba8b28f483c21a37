"""A mix of 20 datasets against one dataset of the same rows: CPU from a disk, and memory when streamed."""

import argparse
import itertools
import pathlib
import tempfile
import tracemalloc
from collections.abc import Iterable
from typing import Any

import prebatch
from benchmarks import loops, servers

DATASETS = 20
WEIGHTS = [1 + number % 4 for number in range(DATASETS)]
READ_AHEAD_BYTES = 16 << 20


def peak_bytes(loop: Iterable[Any], rows: int) -> int:
    """Of what Python and NumPy allocate, which includes every download and batch."""
    tracemalloc.start()
    for _ in itertools.islice(loop, rows // loops.BATCH):
        pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=400, help="of the one dataset, and of the 20 together")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print("| Measure | Figure | Target |\n|---|---|---|")
    for title, shape in loops.SHAPES.items():
        with tempfile.TemporaryDirectory() as name:
            folder = pathlib.Path(name)
            one = loops.written(folder / "one", shape, arguments.megabytes << 20)
            size = len(one) * one.spec["values"].row_bytes // DATASETS
            parts = [loops.written(folder / str(number), shape, size) for number in range(DATASETS)]
            with one.train(loops.BATCH) as plain, prebatch.mix(parts, WEIGHTS).train(loops.BATCH) as mixed:
                base, ratio = loops.compared(plain, mixed, 2 * len(one), arguments.rounds)
            print(f"| A mix of 20, CPU a row, {title} | {ratio:.2f} x one dataset's {base:.3g} µs | at most 1.3 x |")
            if title == "6 KB rows":
                with servers.running(servers.file_server(folder)) as url:
                    one, *parts = (
                        prebatch.open(f"{url}/{part}", read_ahead_bytes=READ_AHEAD_BYTES)
                        for part in ("one", *range(DATASETS))
                    )
                    alone, together = (
                        peak_bytes(source.train(loops.BATCH), len(one)) / 1e6
                        for source in (one, prebatch.mix(parts, WEIGHTS))
                    )
                figure = f"{together:.0f} MB; one dataset {alone:.0f} MB"
                print(f"| A mix of 20, streamed, peak memory, {title} | {figure} | bounded in all |")


if __name__ == "__main__":
    main()
