"""How a build's memory, CPU and requests grow with its rows, its files and its bytes."""

import argparse
import io
import pathlib
import shutil
import tempfile
import tracemalloc
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from PIL import Image

import prebatch
from benchmarks import photos, stores
from benchmarks.measure import PREBATCH, Usage, run_watched
from prebatch.table.target import Target

Row = tuple[str, str, str]


def write_records(folder: pathlib.Path, rows: int, files: int, width: int = 8) -> pathlib.Path:
    folder.mkdir()
    for number in range(files):
        (folder / f"{number:05d}.bin").write_bytes(np.random.default_rng(number).bytes(rows // files * width))
    return folder


def build_records(input: object, output: object, width: int = 8, *settings: str) -> Usage:
    words = ["--input", str(input), "--output", str(output), f"--set=record_bytes={width}", "--set=compression=none"]
    return run_watched([*PREBATCH, "build", "fixed_length", *words, *settings])


def _local(scratch: pathlib.Path, rows: int, files: int) -> Usage:
    usage = build_records(write_records(scratch / "raw", rows, files), scratch / "built")
    if len(prebatch.open(scratch / "built")) != rows // files * files:
        raise RuntimeError("Rows are missing.")
    shutil.rmtree(scratch / "raw")
    shutil.rmtree(scratch / "built")
    return usage


def by_rows(scratch: pathlib.Path, unit: int) -> Iterator[Row]:
    peaks = [_local(scratch, unit * times, 10).peak_bytes for times in (1, 4, 10)]
    figure = f"{', '.join(f'{peak / 1e6:.0f}' for peak in peaks)} MB; {peaks[2] / peaks[0]:.2f} x"
    yield f"Memory at {unit:,}, 4 and 10 times as many 8-byte rows", figure, "under 1 GB; at most 1.3 x"


def by_files(scratch: pathlib.Path, unit: int) -> Iterator[Row]:
    usages = [_local(scratch, 4 * unit, files) for files in (100, 1000, 10_000)]
    seconds = ", ".join(f"{usage.cpu:.1f}" for usage in usages)
    peak = max(usage.peak_bytes for usage in usages)
    figure = f"{seconds} s; {usages[2].cpu / usages[0].cpu:.2f} x, at {peak / 1e6:.0f} MB"
    yield f"CPU for {4 * unit:,} such rows in 100, 1,000 and 10,000 files", figure, "at most 1.5 x"


def on_s3(scratch: pathlib.Path, unit: int) -> Iterator[Row]:
    """Files of 250 KB, and shards of 2 MB, so that there are many of both."""
    requests, rereads = [], []
    with stores.serve("s3", scratch) as store:
        for files in (80, 800):
            input = store.upload(write_records(scratch / f"raw-{files}", files * unit // 4000, files, 1000))
            store.proxy.reset()
            build_records(input, store.new_folder(), 1000, "--set=shard_bytes=2000000")
            requests.append(len(store.proxy.requests))
            rereads.append(store.proxy.bytes_sent(".rows") / store.proxy.bytes_received(".rows"))
    figure = f"{requests[0]:,}, then {requests[1]:,}; {requests[1] / requests[0]:.1f} x"
    yield "Requests to an S3 emulator for 80 files, then 800", figure, "at most 12 x"
    yield "Bytes read from staging for each byte written", f"{rereads[0]:.2f}, then {rereads[1]:.2f}", "at most 2"


def publishing(scratch: pathlib.Path, unit: int) -> Iterator[Row]:
    """Stored batches of one row make as many index entries as a far larger dataset has."""
    real = Target.described
    peaks = []

    def described(*arguments: object) -> object:
        tracemalloc.start()
        try:
            return real(*arguments)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    Target.described = described
    counts = unit // 250, unit // 25
    for count in counts:
        rows = pa.table({"values": pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((count, 1 << 16), np.uint8))})
        prebatch.write(rows, scratch / "published", stored_batch=1, overwrite=True, show_progress=False)
    Target.described = real
    figure = f"{peaks[0] / 1e6:.2f}, then {peaks[1] / 1e6:.2f} MB"
    yield f"Memory to publish {counts[0]:,} index entries, then {counts[1]:,}", figure, "flat"


def imagenet_sized(scratch: pathlib.Path, unit: int) -> Iterator[Row]:
    """About as many images as ImageNet has, in its layout. The images are tiny."""
    per_class = max(unit * 1_281 // 1_000_000, 1)
    count = 1000 * per_class
    jpeg = io.BytesIO()
    tar = scratch / "ILSVRC2012_img_train.tar"
    Image.effect_noise((16, 16), 40).convert("RGB").save(jpeg, "JPEG")
    photos.write_train_tar(tar, [jpeg.getvalue()], count, per_class)
    words = ["--input", tar, "--output", scratch / "imagenet", "--set", "preprocess=resize(16, method=area)"]
    usage = run_watched([*PREBATCH, "build", "imagenet", *words])
    figure = f"{usage.peak_bytes / 1e6:.0f} MB; {usage.cpu / count * 1e6:.0f} µs of CPU each"
    yield f"{len(prebatch.open(scratch / 'imagenet')):,} tiny images in ImageNet's tars", figure, ""


PARTS = {"rows": by_rows, "files": by_files, "s3": on_s3, "publishing": publishing, "imagenet": imagenet_sized}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="every size follows from this")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS)[:-1])
    arguments = parser.parse_args()
    print("| Measure | Figure | Target |\n|---|---|---|")
    for part in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            for row in PARTS[part](pathlib.Path(scratch), arguments.rows):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
