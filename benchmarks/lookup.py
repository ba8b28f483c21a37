"""The memory and time of `ds.find`, each time in a fresh process."""

import argparse
import subprocess
import sys
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import prebatch

_PART_ROWS = 100_000
_FIND = """
import pathlib, re, sys, time, prebatch
started, ds, keys = time.perf_counter(), prebatch.open(sys.argv[1]), sys.argv[2:]
try:
    ds.find(keys)
except KeyError:
    assert keys[-1] == "absent"
print(time.perf_counter() - started, re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def write(folder: str, rows: int) -> None:
    def part(first: int) -> pa.RecordBatch:
        numbers = pa.array(np.arange(first, min(first + _PART_ROWS, rows), dtype=np.int32))
        keys = pc.binary_join_element_wise("photos/", numbers.cast(pa.string()), ".jpg", "")
        return pa.record_batch({"key": keys, "number": numbers})

    prebatch.write(pa.RecordBatchReader.from_batches(part(0).schema, map(part, range(0, rows, _PART_ROWS))), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    numbers = np.random.default_rng(0).choice(rows, 100, replace=False).tolist()
    keys = [f"photos/{number}.jpg" for number in numbers]
    print("| Measure | Figure | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = f"{scratch}/rows"
        write(folder, rows)
        ds = prebatch.open(folder)
        if ds.take(ds.find(keys))["number"].tolist() != numbers:
            sys.exit("find gave other rows than those of the keys.")
        for case, asked in (("", keys), (", one absent, so that every key is read", [*keys[:-1], "absent"])):
            seconds, kilobytes = map(
                float, subprocess.check_output([sys.executable, "-c", _FIND, folder, *asked]).split()
            )
            figure = f"{kilobytes * 1024 / 1e6:.0f} MB for the whole process; {seconds:.2g} s"
            print(f"| `find` of 100 keys among {rows:,} rows{case} | {figure} | under 200 MB |")


if __name__ == "__main__":
    main()
