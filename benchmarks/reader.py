"""The reader's CPU for each row against a memory copy: photos, small rows, and a dataset after ten changes."""

import argparse
import collections
import dataclasses
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import pyarrow as pa

import prebatch
from benchmarks import rows as kinds
from benchmarks.measure import cpu_seconds, drain
from prebatch.format import manifest as manifests
from prebatch.format.columns import Column, arrow_schema
from prebatch.table.files import Files
from prebatch.writer.groups import write_group

BATCH = 128
PHOTO_BYTES = 256 * 256 * 3
_SECONDS = 0.25  # Of each measure in a round.


class MemoryCopy:
    """The yardstick: a split's rows, 128 at a time, from memory into one reused buffer."""

    def __init__(self, rows: np.ndarray) -> None:
        self._rows = rows.reshape(len(rows), -1).view(np.uint8)
        # Some processors copy three times slower when the target lies just after the source within a page.
        space = np.ones(self._rows[:BATCH].nbytes + 8192, np.uint8)
        start = (self._rows.ctypes.data - space.ctypes.data) % 4096
        self._buffer = space[start : start + self._rows[:BATCH].nbytes].reshape(-1, self._rows.shape[1])

    def __call__(self) -> None:
        for start in range(0, len(self._rows), BATCH):
            rows = self._rows[start : start + BATCH]
            self._buffer[: len(rows)] = rows


def first_batch_seconds(dataset: pathlib.Path, step: int, batch: int = BATCH) -> float:
    started = time.perf_counter()
    with prebatch.open(dataset).train(batch, start_step=step) as loop:
        next(loop)
        return time.perf_counter() - started


def per_row(epoch: Callable[[], object], rows: int) -> float:
    """CPU seconds, over whole epochs."""
    seconds, count = 0.0, 0
    while seconds < _SECONDS:
        seconds = seconds + cpu_seconds(epoch)
        count = count + rows
    return seconds / count


def read(root: str, seed: int) -> tuple[float, float]:
    """CPU seconds for each row of the first epoch, start-up included, and of later ones."""
    ds = prebatch.open(root)
    steps = len(ds) // BATCH
    with ds.train(BATCH, seed=seed) as loop:
        batches = iter(loop)
        first = cpu_seconds(lambda: drain(batches, steps)) / (steps * BATCH)
        return first, per_row(lambda: drain(batches, steps), steps * BATCH)


def change(root: str) -> None:
    """Ten changes: new labels, a new column, and selections that in the end hide 30% of the rows."""
    random = np.random.default_rng(0)
    for number in range(10):
        manifest = manifests.read(root)
        split = manifest.splits["train"]
        draft = Files(root, manifest, f"data/change-{number}")
        (segment,) = split.all_segments()
        spec = {"label": split.columns["label"], "guess": Column("float32")}
        values = [each.to_arrow(np.full((segment.stored, *each.shape), number)) for each in spec.values()]
        group = write_group(draft, "labels", segment, spec, [pa.record_batch(values, arrow_schema(spec))])
        segment = dataclasses.replace(segment, groups=[*segment.groups, group])
        segment = draft.showing(segment, random.random(segment.stored) >= 0.03 * (number + 1))
        manifests.write(root, draft.finish({}, splits={"train": split.with_segments([segment], split.columns)}))


def measure(rows: np.ndarray, rounds: int, with_changes: bool) -> dict[str, list[float]]:
    """Seconds for each row in each round. Rounds alternate, so that noise falls on all alike."""
    results = collections.defaultdict(list)
    copy = MemoryCopy(np.ascontiguousarray(rows))
    with tempfile.TemporaryDirectory() as scratch:
        plain = kinds.store(f"{scratch}/plain", rows)
        if with_changes:
            change(kinds.store(f"{scratch}/changed", rows))
        for seed in range(rounds):
            results["copy"].append(per_row(copy, len(rows)))
            for name, seconds in zip(("first", "later"), read(plain, seed), strict=True):
                results[name].append(seconds)
            if with_changes:
                results["changed"].append(read(f"{scratch}/changed", seed)[1])
    return results


def line(title: str, ours: list[float], against: list[float], target: str) -> str:
    ratios = sorted(own / other for own, other in zip(ours, against, strict=True))
    figure = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    return f"| {title} | {figure} | {statistics.median(ours) * 1e6:.3g} | {target} |"


def main() -> None:
    cases = {
        "photos": ("256 px photos", lambda images: kinds.noise(images, PHOTO_BYTES), "1.05"),
        "6KB": ("6 KB rows", lambda images: kinds.tetrominoes(4 * images), "2.5"),
        "544B": ("544-byte rows", lambda images: kinds.text(4 * images), "6"),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_240, help="there are four times as many small rows")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=cases, nargs="+", default=list(cases))
    arguments = parser.parse_args()
    print("| Measure | Ratio (least to most) | CPU, µs a row | Target |\n|---|---|---|---|")
    for name in arguments.only:
        title, make, target = cases[name]
        found = measure(make(max(arguments.images, 2 * BATCH)), arguments.rounds, with_changes=name != "6KB")
        print(line(f"{title}, x a memory copy", found["later"], found["copy"], f"at most {target}"))
        if name == "photos":
            print(line("The same in the first epoch", found["first"], found["copy"], "at most 1.5"))
        if "changed" in found:
            title = f"{title} after 10 changes with 30% hidden, x a plain build"
            print(line(title, found["changed"], found["later"], "at most 1.2"), flush=True)


if __name__ == "__main__":
    main()
