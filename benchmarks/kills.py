"""Kills a build at random moments, runs it again each time, and compares its bytes with those of an unbroken one."""

import argparse
import pathlib
import random
import shutil
import subprocess
import sys
import tempfile
import time

import prebatch
from benchmarks.measure import PREBATCH
from benchmarks.scale import write_records


def checksums(output: pathlib.Path) -> dict[str, str]:
    ds = prebatch.open(output)
    ds.verify()
    if len([path for path in output.rglob("*") if path.is_file()]) != len(ds.manifest.files) + 1:
        sys.exit(f"Files were left behind in {output}.")
    return {pathlib.PurePath(path).name: file.checksum for path, file in ds.manifest.files.items()}


def start(command: list[str], output: pathlib.Path) -> tuple[subprocess.Popen[bytes], float]:
    """Returns once the job has begun, since a kill during start-up would test nothing."""
    earlier = set(output.glob("_staging/*/*.heartbeat"))
    process = subprocess.Popen([*command, "--output", output], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None and not set(output.glob("_staging/*/*.heartbeat")) - earlier:
        time.sleep(0.01)
    return process, time.monotonic()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draws = random.Random(arguments.seed)
    kills = 0
    builds = 0
    with tempfile.TemporaryDirectory() as scratch:
        output = pathlib.Path(scratch, "built")
        raw = write_records(pathlib.Path(scratch, "raw"), 40_000, 40, 200)
        keys = ["record_bytes=200", "compression=none", "shard_bytes=500000", "holdout=0.1"]
        command = [*PREBATCH, "build", "fixed_length", "--input", str(raw), *(f"--set={key}" for key in keys)]
        process, began = start(command, output)
        while not (output / "manifest.json").exists() and process.poll() is None:
            time.sleep(0.01)
        seconds = 1.1 * (time.monotonic() - began)
        process.wait()
        expected = checksums(output)
        while kills < arguments.kills:
            shutil.rmtree(output)
            builds += 1
            while True:  # Until one run is lucky enough to end.
                process, _ = start(command, output)
                try:
                    status = process.wait(draws.uniform(0, seconds) if kills < arguments.kills else None)
                    break
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()
                    kills += 1
                    if (output / "manifest.json").exists():
                        prebatch.open(output).verify()
            if status or checksums(output) != expected:
                sys.exit(f"After {kills} kills, a build ended with status {status} or with other bytes.")
    print(f"{kills} kills in {builds} builds: every one ended with the same bytes.")


if __name__ == "__main__":
    main()
