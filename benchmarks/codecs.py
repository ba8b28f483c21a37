"""Stored bytes, quality and reading CPU for each codec."""

import argparse
import functools
import itertools
import pathlib
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import simplejpeg

import prebatch
from benchmarks import photos as files
from benchmarks.measure import PREBATCH, cpu_seconds, drain
from transforms.images import decode_rgb

BATCH = 128
ROUNDS = 5
SETTLE_SECONDS = 0.4  # For the reader to finish working ahead, which would be charged to the next job.
TARGETS = {"blocks": "48 KB; 37.5 dB; 0.2 x `jpeg`", "jpeg 90": "1.2 x a bare decode"}


def reader(ds: prebatch.Dataset) -> Callable[[], object]:
    """Each call reads an epoch of one training loop, so that its start is paid only in the first round."""
    batches = iter(ds.train(BATCH, columns=["image"]))

    def read_epoch() -> None:
        drain(batches, len(ds) // BATCH)
        time.sleep(SETTLE_SECONDS)

    return read_epoch


def decode_all(frames: list[bytes], buffer: np.ndarray) -> None:
    for frame in frames:
        simplejpeg.decode_jpeg(frame, buffer=buffer)


def report(name: str, values: list[Any], codec: Any, count: int) -> None:
    """Prints a row of the table. A codec that has a baseline takes turns with it."""
    with tempfile.TemporaryDirectory() as folder:
        ds = written(pathlib.Path(folder, "ours"), values, codec, count)
        shards = list(pathlib.Path(folder).rglob("*.arrow"))
        jobs: list[Callable[[], object]] = [reader(ds)]
        kind = ds.spec["image"].codec
        quality = ""
        if kind in ("jpeg", "original"):
            frames = [frame for shard in shards for frame in pa.ipc.open_file(shard).read_all()["image"].to_pylist()]
            frames = [frame for frame in frames if frame[:2] == b"\xff\xd8"]
            largest = max(3 * np.prod(simplejpeg.decode_jpeg_header(frame)[:2]) for frame in frames)
            jobs.append(functools.partial(decode_all, frames, np.empty(largest, np.uint8)))
        elif kind == "blocks":
            jobs.append(reader(written(pathlib.Path(folder, "jpeg"), values, "jpeg", count)))
        if kind in ("jpeg", "blocks"):
            quality = psnr(ds, values)
        ours, *other = np.median([[cpu_seconds(job) for job in jobs] for _ in range(ROUNDS + 1)][1:], axis=0)
        against = f"{ours / other[0]:.2f} x {'`jpeg`' if kind == 'blocks' else 'a bare decode'}" if other else ""
        size = sum(shard.stat().st_size for shard in shards) / count
        target = TARGETS.get(describe(codec), "")
        cells = (name, describe(codec), f"{size:,.0f}", quality, f"{ours / count * 1e6:.1f}", against, target)
        print(f"| {' | '.join(cells)} |")


def written(folder: pathlib.Path, values: list[Any], codec: Any, count: int) -> prebatch.Dataset:
    if codec == "original":  # Only a build knows a photo's file.
        (folder / "files/all").mkdir(parents=True)
        for row in range(count):
            (folder / f"files/all/{row}.jpg").write_bytes(values[row % len(values)])
        paths = ["--input", str(folder / "files"), "--output", str(folder / "built")]
        settings = ["--set", "codecs.image=original", "--set", 'preprocess=""']
        subprocess.run([*PREBATCH, "build", "image_folder", *paths, *settings], check=True, capture_output=True)
        return prebatch.open(folder / "built")
    rows = ({"image": values[row % len(values)], "source": row % len(values)} for row in range(count))
    prebatch.write(rows, str(folder), codecs={"image": codec} if codec else None, stored_batch=32)
    return prebatch.open(folder)


def psnr(ds: prebatch.Dataset, values: list[np.ndarray]) -> str:
    """The mean of the photos' own figures, and then the figure for all their pixels together."""
    errors = {}
    for batch in ds.eval(BATCH):
        for pixels, source in zip(batch["image"][batch["_mask"]], batch["source"], strict=False):
            errors[source] = cv2.norm(pixels, values[source], cv2.NORM_L2SQR) / pixels.size / 255**2
    each = np.array(list(errors.values())).clip(1e-10)
    return f"{-10 * np.log10(each).mean():.1f}; {-10 * np.log10(each.mean()):.1f}"


def describe(codec: Any) -> str:
    return f"jpeg {codec['quality']}" if isinstance(codec, dict) else codec or "none"


def masks(count: int) -> list[np.ndarray]:
    """Ten discs on a background, as in a synthetic scene."""
    rng = np.random.default_rng(0)
    found = [np.zeros((128, 192), np.int16) for _ in range(count)]
    for mask, label in itertools.product(found, range(1, 11)):
        cv2.circle(mask, (int(rng.integers(192)), int(rng.integers(128))), int(rng.integers(5, 25)), label, -1)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    files.add_argument(parser)
    parser.add_argument("--text", type=pathlib.Path, default="LICENSE", help="a file of prose")
    parser.add_argument("--rows", type=int, default=1024, help=f"a multiple of {BATCH}")
    parser.add_argument("--blocks", action="store_true", help="measure only the blocks codec")
    options = parser.parse_args()

    photos = files.load(options.photos, min(options.rows, 256))
    squeezed = [cv2.resize(decode_rgb(photo), (256, 256), interpolation=cv2.INTER_AREA) for photo in photos]
    prose = " ".join(options.text.read_text().split())
    texts = [prose[start : start + 1300] for start in range(0, len(prose), 1300)]  # As long as a film review.

    print("| Column | Codec | Bytes a row | PSNR, dB: mean; pooled | CPU, µs a row | Ratio | Target |")
    print("|---" * 7 + "|")
    report("photo", squeezed, "blocks", options.rows)
    if options.blocks:
        return
    for codec in (None, "lz4", "zstd", *({"name": "jpeg", "quality": quality} for quality in (75, 90, 95))):
        report("photo", squeezed, codec, options.rows)
    report("photo", photos, "original", options.rows)
    for name, values in (("mask", masks(BATCH)), ("text", texts)):
        for codec in (None, "lz4", "zstd"):
            report(name, values, codec, 4 * options.rows)


if __name__ == "__main__":
    main()
