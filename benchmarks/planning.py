"""Plans 10 TB of TFRecord files on a simulated store, and reports what the launcher needs for that."""

import argparse
import io
import pathlib
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import BinaryIO
from unittest import mock

from beam_jobs.formats import writers
from beam_jobs.launch import planning
from beam_jobs.recipe import yaml_files
from beam_jobs.sources import registry
from prebatch import storage
from prebatch.storage import FileInfo
from prebatch.storage.ranges import FetchedRange, RangeReader

TOTAL_BYTES = 10**13
ROOT = "gs://simulated/raw"


class SimulatedStore:
    """One folder of files that all repeat one record. It counts the bytes that a real store would send."""

    def __init__(self, record: bytes, files: int) -> None:
        self._record = record
        self._files = files
        self._size = TOTAL_BYTES // files // len(record) * len(record)
        self.bytes_read = 0

    def stat(self, url: str) -> FileInfo | None:
        if url == ROOT:
            return FileInfo(url, 0, 0, True)
        return FileInfo(url, self._size, 1) if url.endswith(".tfrecord") else None

    def walk(self, url: str, depth: int | None) -> Iterator[FileInfo]:
        for number in range(self._files if url == ROOT else 0):
            yield FileInfo(f"{ROOT}/train-{number:07}.tfrecord", self._size, 1)

    def read(self, url: str, offset: int, length: int | None) -> bytes:
        if not self.stat(url):
            raise FileNotFoundError(url)
        length = max(min(self._size if length is None else length, self._size - offset), 0)
        self.bytes_read += length
        start = offset % len(self._record)
        return (self._record * (length // len(self._record) + 2))[start : start + length]

    def open_read(self, url: str) -> BinaryIO:
        return io.BufferedReader(RangeReader(url, lambda *span: FetchedRange(self.read(url, *span), self._size, 1)))


def plan(files: int) -> None:
    """Prints a row of the table."""
    with tempfile.TemporaryDirectory() as scratch:
        sample = pathlib.Path(scratch, "sample")
        writers.write_tfrecord(str(sample), [writers.encode_example({"text": "x" * 100_000, "label": [1]})], "none")
        store = SimulatedStore(sample.read_bytes(), files)
        started = time.process_time()
        with mock.patch.object(storage, "_store", lambda scheme: store):
            planned = planning.plan(*registry.resolve(yaml_files.read("tfrecord")), [ROOT], f"{scratch}/built")
            tasks = planning.write_plan(planned)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    megabytes = " | ".join(f"{size / 1e6:,.0f} MB" for size in (max(t.size for t in tasks), memory, store.bytes_read))
    print(f"| {files:,} | {len(tasks):,} | {megabytes} | {time.process_time() - started:.0f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[8, 1_000_000])
    parser.add_argument("--alone", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.alone:
        return plan(arguments.alone)
    print("| Files | Tasks | The largest | Memory | Read | CPU |\n|---|---|---|---|---|---|", flush=True)
    for files in arguments.files:  # Each in a process of its own, for its peak memory.
        subprocess.run([sys.executable, "-m", "benchmarks.planning", "--alone", str(files)], check=True)
    return None


if __name__ == "__main__":
    main()
