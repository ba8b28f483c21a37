"""Stored bytes and reading CPU for each codec, against a bare libjpeg-turbo decode of the same frames."""

import argparse
import functools
import itertools
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import simplejpeg

import prebatch
from benchmarks.measure import cpu_seconds
from tests.coded import write_coded
from transforms.images import decode_rgb

BATCH = 128
ROUNDS = 5


def read_all(ds: prebatch.Dataset) -> None:
    for _ in ds.eval(BATCH, columns=["x"]):
        pass


def decode_all(frames: list[bytes]) -> None:
    buffer = np.empty(max(3 * np.prod(simplejpeg.decode_jpeg_header(frame)[:2]) for frame in frames[:BATCH]), np.uint8)
    for frame in frames:
        simplejpeg.decode_jpeg(frame, buffer=buffer)


def report(name: str, values: list[Any], codec: Any, count: int) -> None:
    examples = [{"x": value} for value in itertools.islice(itertools.cycle(values), count)]
    with tempfile.TemporaryDirectory() as folder:
        ds = prebatch.open(write_coded(folder, examples, {"x": codec} if codec else {}, stored_batch=32))
        shard = next(pathlib.Path(folder).rglob("*.arrow"))
        jobs: list[Callable[[], None]] = [functools.partial(read_all, ds)]
        if ds.spec["x"].codec in ("jpeg", "original"):
            frames = pa.ipc.open_file(shard).read_all()["x"].to_pylist()
            jobs.append(functools.partial(decode_all, [frame for frame in frames if frame[:2] == b"\xff\xd8"]))
        ours, *bare = np.median([[cpu_seconds(job) for job in jobs] for _ in range(ROUNDS)], axis=0)
        against = f"{ours / bare[0]:15.2f}" if bare else ""
        print(f"{name:8}{describe(codec):12}{shard.stat().st_size / count:11,.0f}{ours / count * 1e6:12.1f}{against}")


def describe(codec: Any) -> str:
    return f"jpeg {codec['quality']}" if isinstance(codec, dict) else codec or "none"


def masks(count: int) -> list[np.ndarray]:
    """Ten discs on a background, as in a synthetic scene."""
    rng, found = np.random.default_rng(0), [np.zeros((128, 192), np.int16) for _ in range(count)]
    for mask, label in itertools.product(found, range(1, 11)):
        cv2.circle(mask, (int(rng.integers(192)), int(rng.integers(128))), int(rng.integers(5, 25)), label, -1)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos", type=pathlib.Path, default="../shared/data/imagenet/photos", help="a folder of JPEGs"
    )
    parser.add_argument("--text", type=pathlib.Path, default="LICENSE", help="a file of prose")
    parser.add_argument("--rows", type=int, default=1024)
    options = parser.parse_args()

    photos = [decode_rgb(path.read_bytes()) for path in sorted(options.photos.iterdir())[:BATCH]]
    squeezed = [cv2.resize(photo, (256, 256), interpolation=cv2.INTER_AREA) for photo in photos]
    prose = " ".join(options.text.read_text().split())
    texts = [prose[start : start + 1300] for start in range(0, len(prose), 1300)]  # As long as a film review.

    print(f"{'column':8}{'codec':12}{'bytes/row':>11}{'CPU µs/row':>12}{'/ bare decode':>15}")
    for codec in (None, "lz4", "zstd", *({"name": "jpeg", "quality": quality} for quality in (75, 90, 95))):
        report("photo", squeezed, codec, options.rows)
    report("photo", photos, "original", options.rows)
    for name, values in (("mask", masks(BATCH)), ("text", texts)):
        for codec in (None, "lz4", "zstd"):
            report(name, values, codec, 4 * options.rows)


if __name__ == "__main__":
    main()
