"""Compares builders, as whole commands, at two sizes: the difference is the cost of each further image."""

import re
import shutil
import sys
from typing import Any

import prebatch
from benchmarks import photos
from benchmarks.measure import PREBATCH, run_watched
from benchmarks.peers.client import Library, Unavailable, environment
from benchmarks.run import Run

POOL = "bare pool"
BUILDERS = {
    "tfds": Library("TFDS on Beam", "tfds_builder", False),
    "litdata": Library("LitData optimize", "litdata_builder", True),
}


def compare(run: Run, sizes: list[int], peers: list[Library], rounds: int) -> dict[str, dict[str, Any]]:
    jpegs = photos.load(run.photos)
    tars = {size: run.scratch / f"build-{size}" / "train.tar" for size in sizes}
    for size, tar in tars.items():
        photos.write_train_tar(tar, jpegs, size)
    builders = {POOL: None, "prebatch": None} | {library.name: library for library in peers}
    results: dict[str, dict[str, Any]] = {name: {"rounds": []} for name in builders}
    for number in range(rounds):
        for name, library in builders.items():
            if "error" not in results[name]:
                run.say(f"building: round {number + 1} of {rounds}, {name}")
                try:
                    results[name]["rounds"].append(
                        [_build(run, name, library, str(tars[size]), size) for size in sizes]
                    )
                except Unavailable as error:
                    run.say(f"{name}: {error}")
                    results[name] = {"error": str(error)}
    return results


def _build(run: Run, name: str, library: Library | None, tar: str, size: int) -> dict[str, float]:
    output = run.scratch / "built"
    if library:
        command = [library.python(run.peers_python), "-m", f"benchmarks.peers.{library.module}", tar, output]
    elif name == POOL:
        command = [sys.executable, "-m", "benchmarks.build", "--bare-pool", tar]
    else:
        command = [*PREBATCH, "build", "imagenet", "--input", tar, "--output", output]
    run.settle()
    try:
        usage = run_watched(["env", *map("=".join, environment(run.scratch).items()), *command])
        if name != POOL:
            stored = int(re.findall(r"examples: (\d+)", usage.output)[-1]) if library else len(prebatch.open(output))
            if stored != size:
                raise Unavailable(f"failed (it stored {stored:,} of {size:,} images)")
    except RuntimeError as error:
        with run.log.open("a") as log:
            print(error, file=log)
        cause = str(error).strip().splitlines()[-1][:300]
        raise Unavailable(f"{'not installed' if 'ModuleNotFoundError' in cause else 'failed'} ({cause})") from None
    finally:
        shutil.rmtree(output, ignore_errors=True)
    return {"images": size, "wall_s": usage.wall, "cpu_s": usage.cpu, "memory_mb": usage.peak_bytes / 1e6}
