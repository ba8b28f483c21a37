"""Changes a dataset of photos in place, and compares time, bytes written and reading speed with its build's."""

import argparse
import itertools
import os
import pathlib
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

import prebatch
from beam_jobs.changes.annotating import annotate
from beam_jobs.changes.labelling import label
from beam_jobs.changes.removing import remove
from benchmarks import photos
from benchmarks.measure import PREBATCH, cpu_seconds, run_watched

_BATCH = 256
_ROUNDS = 5


def _files(root: pathlib.Path) -> dict[pathlib.Path, tuple[int, int]]:
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in root.rglob("*") if path.is_file()}


def _change(root: pathlib.Path, command: str, *words: str | pathlib.Path) -> tuple[float, int, int]:
    """Seconds with start-up, bytes written, and how many of the old files, the manifest aside, changed."""
    before = _files(root)
    seconds = run_watched([*PREBATCH, command, root, *words]).wall
    after = _files(root)
    written = sum(size for path, (size, time) in after.items() if before.get(path) != (size, time))
    return seconds, written, sum(after.get(path) != before[path] for path in before if path.name != "manifest.json")


def _table(path: pathlib.Path, header: str, *columns: Iterable[object]) -> pathlib.Path:
    lines = (",".join(map(str, values)) for values in zip(*columns, strict=True))
    path.write_text("\n".join([header, *lines]))
    return path


def _cpu_a_row(root: pathlib.Path, versions: list[int]) -> list[float]:
    """The least of several epochs, taken in turn, after one that fills the page cache and checks the files."""
    datasets = [prebatch.open(root, version=version) for version in versions]
    loops = [ds.train(_BATCH, columns=["image", "label"]) for ds in datasets]
    steps = max(len(datasets[0]) // _BATCH, 20)

    def epoch(loop: Iterator[object]) -> float:
        return cpu_seconds(lambda: sum(1 for _ in itertools.islice(loop, steps))) / (steps * _BATCH)

    return np.min([[epoch(loop) for loop in loops] for _ in range(1 + _ROUNDS)][1:], axis=0).tolist()


def measure(folder: pathlib.Path, jpegs: list[bytes], count: int) -> list[tuple[str, str, str]]:
    root = folder / "built"
    rng = np.random.default_rng(0)
    more = max(count // 100, 1)
    photos.write_train_tar(folder / "raw" / "train.tar", jpegs, count)
    building = ["build", "imagenet", "--input", folder / "raw", "--output", root, "--set", "expected={}"]
    build_seconds = run_watched([*PREBATCH, *building]).wall
    os.sync()  # Or the first change would wait for the build's writes.
    ds = prebatch.open(root)
    size = ds.manifest.total_bytes
    classes = ds.classes or []
    new = [f"{classes[0]}_{count + number}.JPEG" for number in range(more)]
    (folder / "more" / "train" / classes[0]).mkdir(parents=True)
    for name, data in zip(new, itertools.cycle(jpegs)):
        (folder / "more" / "train" / classes[0] / name).write_bytes(data)
    keys = [*ds.to_arrow(["key"]).read_all()["key"].to_pylist(), *new]
    guesses = rng.integers(len(classes), size=len(keys))
    confidence = rng.random(len(keys))
    table = _table(folder / "predictions.csv", "key,label,confidence", keys, guesses, confidence)

    lines = [("`build`", f"{build_seconds:.1f} s, {size / 1e6:,.0f} MB", "")]
    for title, setting in (("from a table", f"table={table}"), ("with a new threshold", "min_confidence=0.5")):
        seconds, written, _ = _change(root, "label", "--set", f"pseudo_labels.{setting}")
        lines.append((f"`label` {title}: bytes written", f"{written / size:.3%}", "at most 1%"))
        lines.append((f"`label` {title}: speed", f"{build_seconds / seconds:.0f} x ({seconds:.2f} s)", "at least 20 x"))
    _, written, touched = _change(root, "append", "--input", folder / "more")
    lines.append(("`append` of 1% more: bytes written", f"{written / size:.2%}", "at most 2%"))
    lines.append(("`append`: old files changed", str(touched), "0"))

    for number in range(3):
        remove(root, keys[number::100])
        annotate(root, _table(folder / "weights.csv", f"key,weight{number}", keys, rng.random(len(keys))))
    manifest = label(root, {"pseudo_labels.min_confidence": 0.28}).manifest
    plain, changed = _cpu_a_row(root, [1, manifest.version])
    hidden = 1 - manifest.splits["train"].examples / len(keys)
    title = f"Reading after {manifest.version - 1} changes, with {hidden:.0%} of rows hidden: CPU a row"
    return [*lines, (title, f"{changed / plain:.2f} x ({changed * 1e6:.1f} µs)", "at most 1.2 x")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    photos.add_argument(parser)
    parser.add_argument("--count", type=int, default=20_000, help="how many photos to build")
    parser.add_argument("--scratch", help="where to work; it needs 330 kB a photo, and as much again while building")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        lines = measure(pathlib.Path(folder), photos.load(arguments.photos), arguments.count)
    print(f"| On {arguments.count:,} photos at 256 px | Figure | Target |\n|---|---|---|")
    for line in lines:
        print(f"| {' | '.join(line)} |")


if __name__ == "__main__":
    main()
