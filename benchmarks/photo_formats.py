"""Builds the same photos from ImageNet's tars, WebDataset tars and Hugging Face Parquet."""

import argparse
import itertools
import os
import pathlib
import shutil
import statistics
import tempfile
from collections.abc import Iterator

from benchmarks import hf_parquet, photos
from benchmarks.measure import PREBATCH, Usage, run_watched

TARGET = 1.2
_SHARD_SAMPLES = 1000
_BASELINE = "ImageNet's tars"


def _labelled(jpegs: list[bytes], count: int) -> Iterator[tuple[str, bytes, int]]:
    for number, data in zip(range(count), itertools.cycle(jpegs)):
        yield f"{number:09}", data, number // photos.IMAGES_PER_CLASS


def _write_imagenet(folder: pathlib.Path, jpegs: list[bytes], count: int) -> None:
    photos.write_train_tar(folder / "train.tar", jpegs, count)


def _write_webdataset(folder: pathlib.Path, jpegs: list[bytes], count: int) -> None:
    import webdataset

    with webdataset.ShardWriter(str(folder / "%05d.tar"), maxcount=_SHARD_SAMPLES, verbose=0) as writer:
        for name, data, label in _labelled(jpegs, count):
            writer.write({"__key__": name, "jpg": data, "cls": label})


def _write_parquet(folder: pathlib.Path, jpegs: list[bytes], count: int) -> None:
    classes = [str(label) for label in range(-(-count // photos.IMAGES_PER_CLASS))]
    hf_parquet.write(folder, _labelled(jpegs, count), classes)


_FORMATS = {
    _BASELINE: ("imagenet", _write_imagenet),
    "WebDataset tars": ("webdataset", _write_webdataset),
    "Hugging Face Parquet": ("table", _write_parquet),
}


def measure(jpegs: list[bytes], count: int, rounds: int) -> dict[str, list[Usage]]:
    results: dict[str, list[Usage]] = {name: [] for name in _FORMATS}
    with tempfile.TemporaryDirectory() as scratch:
        input, output = pathlib.Path(scratch, "input"), pathlib.Path(scratch, "dataset")
        for _, (name, (recipe, write)) in itertools.product(range(rounds), _FORMATS.items()):
            input.mkdir()
            write(input, jpegs, count)
            os.sync()  # So that no run pays for the writes before it.
            ops = "preprocess=resize(256, method=area)"
            results[name].append(
                run_watched([*PREBATCH, "build", recipe, "--input", input, "--output", output, "--set", ops])
            )
            shutil.rmtree(input)
            shutil.rmtree(output)
    return results


def report(results: dict[str, list[Usage]], count: int) -> None:
    print("| Measure | Figure | Target |\n|---|---|---|")
    for field, what, unit, scale in (
        ("wall", "time", "s", 1),
        ("cpu", "CPU", "s", 1),
        ("peak_bytes", "memory", "MB", 1e6),
    ):
        figures = {name: statistics.median(getattr(run, field) for run in runs) for name, runs in results.items()}
        for name, figure in figures.items():
            ratio = f", {figure / figures[_BASELINE]:.2f} x"
            target = f"at most {TARGET} x"
            if name == _BASELINE:
                ratio = target = ""
            print(f"| {count:,} photos from {name}: {what} | {figure / scale:.1f} {unit}{ratio} | {target} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    photos.add_argument(parser)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    report(measure(photos.load(arguments.photos), arguments.count, arguments.rounds), arguments.count)


if __name__ == "__main__":
    main()
