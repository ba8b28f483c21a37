"""Streaming throughput from a concurrent server on loopback, with and without 30 ms added to each request."""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator

import numpy as np

import prebatch
from tests import stores
from tests.datasets import write_dataset

BATCH = 128
DELAYS = (0.0, 0.030)
# Bytes in a row, and rows in a stored batch. Nothing is decoded: that would only hide the network.
ROWS = {"raw 256 px photos": (256 * 256 * 3, 32), "rows of a JPEG's size": (23_000, 32), "small rows": (2_000, 128)}


@contextlib.contextmanager
def served(folder: str, delay: float) -> Iterator[str]:
    """In a process of its own, so that its CPU time and its GIL are not the reader's."""
    with stores.file_server(folder, delay) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.terminate()
            process.join()


def measure(url: str, epochs: int) -> tuple[float, float]:
    """Wall and CPU seconds for each row, from a cold start."""
    ds = prebatch.open(url)
    steps = epochs * len(ds) // BATCH
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in itertools.islice(ds.train(BATCH), steps):
        pass
    return (time.perf_counter() - wall) / (steps * BATCH), (time.process_time() - cpu) / (steps * BATCH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="keep it well above the 256 MB of read-ahead")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    print(f"{'':24}{'MB/s':>8}{'at 30 ms':>10}{'ratio':>7}{'rows/s at 30 ms':>17}{'CPU µs/row':>12}")
    for name, (row_bytes, stored_batch) in ROWS.items():
        rows = np.broadcast_to(
            np.arange(row_bytes).astype(np.uint8), (options.megabytes * 10**6 // row_bytes, row_bytes)
        )
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            per_shard = (256 << 20) // (row_bytes * stored_batch)
            write_dataset(folder, {"train": {"x": rows}}, stored_batch=stored_batch, batches_per_shard=per_shard)
            urls = [stack.enter_context(served(folder, delay)) for delay in DELAYS]
            rounds = [[measure(url, options.epochs) for url in urls] for _ in range(options.rounds)]
        (near, _), (far, cpu) = np.median(rounds, axis=0)
        ratio = statistics.median(without[0] / delayed[0] for without, delayed in rounds)
        megabytes = row_bytes / 1e6
        print(f"{name:24}{megabytes / near:8.0f}{megabytes / far:10.0f}{ratio:7.2f}{1 / far:17,.0f}{cpu * 1e6:12.1f}")


if __name__ == "__main__":
    main()
