"""Compares `derive` with the bare model, and measures the memory of each change on many small rows."""

import argparse
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import prebatch
from beam_jobs.changes.deriving import derive
from benchmarks.measure import PREBATCH, run_watched

Batch = dict[str, np.ndarray]

_BATCH, _SIDE, _PATCH, _WIDTH, _LAYERS = 64, 224, 16, 384, 6


def patch_model() -> Callable[[Batch], Batch]:
    """Dense layers on 16 x 16 patches: a tenth of a small vision transformer's work, so that overhead shows."""
    rng = np.random.default_rng(0)
    first = rng.normal(0, 1e-3, (3 * _PATCH**2, _WIDTH)).astype(np.float32)
    layers = rng.normal(0, 0.07, (_LAYERS, _WIDTH, _WIDTH)).astype(np.float32)

    def outputs(batch: Batch) -> Batch:
        values = batch["image"].reshape(-1, len(first)).astype(np.float32) @ first
        for layer in layers:
            values = np.maximum(values @ layer, 0)
        return {"embedding": values.reshape(len(batch["image"]), -1, _WIDTH).mean(axis=1).astype(np.float16)}

    return outputs


def score() -> Callable[[Batch], Batch]:
    return lambda batch: {"score": batch["x"] % 100}


def share_of_bare_rate(folder: pathlib.Path, count: int) -> float:
    """By the clock, with loading and publishing. The bare model is given one batch again and again."""
    images = np.random.default_rng(0).integers(0, 256, (_BATCH, _SIDE, _SIDE, 3), np.uint8)
    prebatch.write(({"image": images[n % _BATCH]} for n in range(count)), folder / "photos", show_progress=False)
    model = patch_model()
    bare = []
    derived = []
    for _ in range(2):
        started = time.perf_counter()
        for _ in range(count // _BATCH):
            model({"image": images})
        bare.append(time.perf_counter() - started)
        started = time.perf_counter()
        derive(folder / "photos", "benchmarks.deriving:patch_model", {"reads": ["image"]}, force=True)
        derived.append(time.perf_counter() - started)
    return min(bare) / min(derived)


def memory_of_changes(folder: pathlib.Path, count: int) -> Iterator[tuple[str, float, int]]:
    """Each command's seconds and peak bytes, on rows without keys."""
    root = folder / "rows"
    numbers = np.arange(count)
    labels = (numbers % 10).astype(np.int32)
    keys = pa.array(numbers).cast(pa.string())
    prebatch.write(pa.table({"x": numbers, "label": labels}), root, show_progress=False)
    pq.write_table(pa.table({"key": keys, "label": labels, "confidence": numbers % 97 / 97}), folder / "said.parquet")
    pq.write_table(pa.table({"key": keys, "weight": numbers / count}), folder / "weights.parquet")
    more = np.arange(count, count + count // 100)
    pq.write_table(pa.table({"x": more, "label": more % 10}), folder / "more.parquet")
    (folder / "keys.txt").write_text("\n".join(map(str, range(0, count, 100))))
    commands: list[list[str | pathlib.Path]] = [
        ["remove", "--keys", folder / "keys.txt"],
        ["append", "--input", folder / "more.parquet", "--skip-stored"],
        ["derive", "--function", "benchmarks.deriving:score", "--set", "reads=x", "--set", "batch_size=8192"],
        ["select", "--where", "score >= 10"],
        ["compact", "--drop-hidden"],
        ["select", "--where", f"x < {count}"],
        ["compact", "--drop-hidden"],
        ["annotate", "--table", folder / "weights.parquet"],
        ["label", "--set", f"pseudo_labels={{table: {folder / 'said.parquet'}, max_per_class: {count // 20}}}"],
        ["compact"],
    ]
    for name, *words in commands:
        usage = run_watched([*PREBATCH, name, root, *words])
        yield str(name), usage.wall, usage.peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=4096, help="how many to derive from; 0 for none")
    parser.add_argument("--rows", type=int, default=10_000_000, help="how many to change; 0 for none")
    parser.add_argument("--scratch", help="where to work")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        if arguments.photos:
            print(f"derive: {share_of_bare_rate(pathlib.Path(folder), arguments.photos):.0%} of the bare model's rate")
        if arguments.rows:
            for name, seconds, peak in memory_of_changes(pathlib.Path(folder), arguments.rows):
                print(f"{name} at {arguments.rows:,} rows: {seconds:.1f} s, {peak / 1e6:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
