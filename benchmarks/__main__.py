"""Measures prebatch beside its peers in one run, and saves results.json, results.md and reading.svg."""

import argparse
import json
import pathlib
import platform
import re
import shlex
import sys
import tempfile
from typing import Any

import psutil

from benchmarks import building, chart, photos, programs, reading, tables
from benchmarks.peers import CORES
from benchmarks.peers.client import PEERS_PYTHON, REPOSITORY
from benchmarks.run import Run

PARTS = [*reading.COUNTS, "resume", "builders", *programs.PROGRAMS]
PEERS = [name for name in reading.READERS | building.BUILDERS if name != "prebatch"]
_ROW_STEP = 1024  # Whole batches in each of eight shards.


def main(argv: list[str] | None = None) -> int:
    arguments = _parse(argv)
    photos.load(arguments.photos, 1)
    output = arguments.output.absolute()
    output.mkdir(parents=True, exist_ok=True)
    (output / "libraries.log").write_text("")
    results = _earlier(output) if arguments.only != PARTS else {"machine": _machine()}
    measured: list[dict[str, Any]] = []
    chosen = {"prebatch", *arguments.peers}
    # Beside the results, since the system's temporary folder may be in memory, where nothing is cold.
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=output) as scratch:
        run = Run(
            arguments.photos.absolute(),
            arguments.peers_python.absolute(),
            pathlib.Path(scratch),
            output / "libraries.log",
        )
        counts = {kind: arguments.rows or count for kind, count in reading.COUNTS.items() if kind in arguments.only}
        if counts:
            wanted = chosen if "images" in counts else chosen - {"tfdata-jpegs"}
            libraries = [library for name, library in reading.READERS.items() if name in wanted]
            for kind, readers in reading.compare(run, counts, libraries, arguments.rounds):
                results.setdefault("training" if kind in reading.PIXELS else "reading", {})[kind] = readers
                measured += readers.values()
                _save(results, output)
        if "resume" in arguments.only:
            results["resume"] = reading.resume(run)
            _save(results, output)
        if "builders" in arguments.only:
            builders = [library for name, library in building.BUILDERS.items() if name in chosen]
            results["building"] = building.compare(run, arguments.build_sizes, builders, arguments.build_rounds)
            measured += results["building"].values()
            _save(results, output)
        for name in programs.PROGRAMS:
            if name in arguments.only:
                measured.append(programs.measure(run, name, arguments.flags))
                results.setdefault("programs", {})[name] = measured[-1]
                _save(results, output)
        run.say(f"saved in {output}")
    print(tables.markdown(results))
    return int(any(each.get("error", "").startswith("failed") for each in measured))


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    photos.add_argument(parser)
    add("--output", type=pathlib.Path, default=REPOSITORY / ".cache" / "bench", help="needs 7 GB while it runs")
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run; the others keep their results")
    add("--flags", type=shlex.split, default=[], help="for a part that is a program: --only build --flags='--rounds 1'")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="the peers to run")
    add("--peers-python", type=pathlib.Path, default=PEERS_PYTHON, help="the interpreter of the peers' environment")
    add("--rows", type=int, help=f"rows of each kind, a multiple of {_ROW_STEP}")
    add("--rounds", type=int, default=3, help="rounds of each comparison of readers")
    add("--build-sizes", type=int, nargs=2, default=[500, 2500], metavar="IMAGES")
    add("--build-rounds", type=int, default=2)
    arguments = parser.parse_args(argv)
    if arguments.rows is not None and (arguments.rows < 1 or arguments.rows % _ROW_STEP):
        parser.error(f"--rows must be a multiple of {_ROW_STEP}")
    if min(arguments.rounds, arguments.build_rounds) < 1:
        parser.error("there must be at least one round")
    if not 0 < arguments.build_sizes[0] < arguments.build_sizes[1]:
        parser.error("--build-sizes takes a smaller and then a larger number of images")
    return arguments


def _machine() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": f"{CORES} cores",
        "memory": f"{psutil.virtual_memory().total / 1e9:.0f} GB",
        "python": f"Python {platform.python_version()}",
    }


def _earlier(output: pathlib.Path) -> dict[str, Any]:
    """What earlier runs saved, if they ran on a machine like this one."""
    path = output / "results.json"
    machine = _machine()
    saved = json.loads(path.read_text()) if path.exists() else {}
    return saved if saved.get("machine") == machine else {"machine": machine}


def _save(results: dict[str, Any], output: pathlib.Path) -> None:
    (output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (output / "results.md").write_text(tables.markdown(results))
    if "training" in results:
        (output / "reading.svg").write_text(chart.svg(results))
    else:
        (output / "reading.svg").unlink(missing_ok=True)


if __name__ == "__main__":
    sys.exit(main())
