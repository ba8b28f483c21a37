"""The CPU time of streaming, and of `import prebatch`, beside those of another checkout, such as the last release.

git worktree add ../released db502f8 && (cd ../released && python -m prebatch.native)
python -m benchmarks.streaming_against ../released
"""

import argparse
import contextlib
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile

from benchmarks.reader import BATCH
from benchmarks.streaming import ROWS, served

HERE = pathlib.Path(__file__).parents[1]

# Each runs in a checkout, with that checkout's code.
WRITE = """
import sys
from benchmarks import rows
count, row_bytes, stored_batch = map(int, sys.argv[2:])
rows.store(sys.argv[1], rows.noise(count, row_bytes), stored_batch)
"""
IMPORT = "import time; started = time.process_time(); import prebatch; print(time.process_time() - started)"
READ = """
import sys, time, prebatch
ds, batch = prebatch.open(sys.argv[1]), int(sys.argv[2])
with ds.train(batch) as loop:
    batches, now = iter(loop), 0
    for _ in sys.stdin:
        for _ in range(len(ds) // batch):
            next(batches)
        before, now = now, time.process_time()  # With what it read ahead while the other ran.
        print(now - before, flush=True)
"""


def start(checkout: pathlib.Path, program: str, *arguments: object) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", program, *map(str, arguments)]
    environment = {"PYTHONPATH": str(checkout)}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=checkout, env=os.environ | environment, text=True)


def epoch_seconds(reader: subprocess.Popen[str]) -> float:
    assert reader.stdin and reader.stdout
    print(file=reader.stdin, flush=True)
    return float(reader.stdout.readline())


def report(name: str, rounds: list[list[float]], target: float) -> None:
    """The first round fills caches and the read-ahead, and is left out."""
    ratios = sorted(ours / theirs for ours, theirs in rounds[1:])
    print(f"| {name} | {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) | at most {target} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=pathlib.Path)
    parser.add_argument("--megabytes", type=int, default=1200)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    checkouts = (HERE, options.checkout.resolve())
    rounds = range(options.rounds + 1)

    print("| Work | CPU, x the other checkout's (least to most) | Target |\n|---|---|---|")
    report("`import prebatch`", [[float(start(one, IMPORT).communicate()[0]) for one in checkouts] for _ in rounds], 1)
    for name, (row_bytes, stored_batch) in ROWS.items():
        with tempfile.TemporaryDirectory() as folder, served(folder, 0) as url, contextlib.ExitStack() as stack:
            count = options.megabytes * 10**6 // row_bytes
            start(checkouts[1], WRITE, folder, count, row_bytes, stored_batch).communicate()
            readers = [stack.enter_context(start(one, READ, url, BATCH)) for one in checkouts]
            report(f"Streaming {name}", [[epoch_seconds(reader) for reader in readers] for _ in rounds], 1.15)


if __name__ == "__main__":
    main()
