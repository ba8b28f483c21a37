"""Streaming from a server on loopback: CPU against a bare `readinto`, and throughput with 30 ms added to requests."""

import argparse
import contextlib
import http.client
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator

import numpy as np

import prebatch
from benchmarks import rows, servers
from benchmarks.measure import cpu_seconds, drain
from benchmarks.reader import BATCH, PHOTO_BYTES
from prebatch.format import manifest as manifests
from prebatch.reader.splits import SplitReader

DELAY = 0.030
# Bytes in a row, and rows in a stored batch. Nothing is decoded: that would only hide the network.
ROWS = {"256 px photos": (PHOTO_BYTES, 32), "2 KB rows": (2_000, 128)}


@contextlib.contextmanager
def served(folder: str, delay: float) -> Iterator[str]:
    """In a process of its own, so that its CPU time and its GIL are not the reader's."""
    with servers.file_server(folder, delay) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.terminate()
            process.join()


def measure(url: str, epochs: int) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and bytes fetched for each row, once an epoch has filled the read-ahead."""
    ds = prebatch.open(url)
    steps = len(ds) // BATCH
    with ds.train(BATCH) as loop:
        batches = iter(loop)
        drain(batches, steps)
        started = time.perf_counter()
        before = loop.stats()["bytes_fetched"]
        cpu = cpu_seconds(lambda: drain(batches, epochs * steps))
        wall = time.perf_counter() - started
        fetched = loop.stats()["bytes_fetched"] - before
    count = epochs * steps * BATCH
    return wall / count, cpu / count, fetched / count


def bare(url: str) -> float:
    """CPU seconds for each row to fetch every stored batch, on one connection, into one buffer. Nothing is checked."""
    index = SplitReader(url, manifests.read(url), "train").index
    buffer = np.ones(index.length.max(), np.uint8).data
    blocks = np.random.default_rng(0).permutation(len(index)).tolist()
    ranges = [(index.url(i).removeprefix(url), int(index.offset[i]), int(index.length[i])) for i in blocks]
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        started = time.process_time()
        for path, offset, length in ranges:
            connection.request("GET", path, headers={"Range": f"bytes={offset}-{offset + length - 1}"})
            if connection.getresponse().readinto(buffer[:length]) != length:
                raise OSError(f"A reply for {path} was cut short.")
        return (time.process_time() - started) / index.examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=3200, help="of photos; a third as many of small rows")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    # Unless nearly every byte is fetched in each epoch, the dataset is too small: the reader kept it in memory.
    print(
        "| Rows | CPU, x a bare `readinto` (least to most) | Target | CPU, µs a row | MB/s | MB/s at 30 ms | Fetched |"
    )
    print("|---|---|---|---|---|---|---|")
    for name, (row_bytes, stored_batch) in ROWS.items():
        with tempfile.TemporaryDirectory() as folder:
            count = options.megabytes * 10**6 // row_bytes // (1 if row_bytes == PHOTO_BYTES else 3)
            rows.store(folder, rows.noise(max(count, BATCH), row_bytes), stored_batch)
            with served(folder, 0) as near, served(folder, DELAY) as far:
                rounds = [(bare(near), *measure(near, options.epochs)) for _ in range(options.rounds)]
                delayed, _, _ = measure(far, options.epochs)
        ratios = sorted(cpu / least for least, _, cpu, _ in rounds)
        _, wall, cpu, fetched = np.median(rounds, axis=0)
        print(
            f"| {name} | {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) | at most 1.3 "
            f"| {cpu * 1e6:.3g} | {row_bytes / 1e6 / wall:,.0f} | {row_bytes / 1e6 / delayed:,.0f} "
            f"| {fetched / row_bytes:.0%} |"
        )


if __name__ == "__main__":
    main()
