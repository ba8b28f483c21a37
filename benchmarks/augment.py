"""CPU to read and augment a row: photos against a bare OpenCV crop and resize, and text against its plain read."""

import argparse
import dataclasses
import functools
import itertools
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np
import pyarrow.csv

import prebatch
from benchmarks import photos, text
from benchmarks.measure import cpu_seconds, drain
from prebatch import ops
from prebatch.ops.boxes import BoxLimits, random_box
from prebatch.ops.draws import Draws
from prebatch.ops.text_features import ATTRIBUTE, TextFeatures
from transforms.images import decode_rgb

BATCH = 128
ROUNDS = 7
SETTLE_SECONDS = 0.1  # For a reader to finish working ahead, which would be charged to the next stream.
MOVES = "inception_crop|resize(224)|flip_lr"
NORMALIZE = "0_to_1|normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))"

Row = tuple[str, float, float, str]  # The measure, its µs, its baseline's µs and the target.


def medians(streams: list[Iterator[Any]], steps: int, rows: int) -> list[float]:
    """µs a row for each stream of batches. They take turns, after one round that warms them."""

    def advance(stream: Iterator[Any]) -> None:
        drain(stream, steps)
        time.sleep(SETTLE_SECONDS)

    seconds = [[cpu_seconds(functools.partial(advance, one)) for one in streams] for _ in range(ROUNDS + 1)]
    return (np.median(seconds[1:], axis=0) / steps / rows * 1e6).tolist()


def online(ds: prebatch.Dataset, spec: str, **attributes: Any) -> ops.Online:
    """What `ds.online` gives for a dataset that a recipe built: whole photos, or text with these features."""
    shapes = {name: column.shape for name, column in ds.spec.items()}
    return ops.online(
        spec, dialect="s4l", training=True, roles={}, shapes=shapes, whole_image=True, attributes=attributes
    )


def opencv_batches(images: np.ndarray) -> Iterator[None]:
    """Boxes like `inception_crop`'s, drawn beforehand, from an array in memory into one batch that is reused."""
    cv2.setNumThreads(0)
    order = np.random.default_rng(0).permutation(len(images))
    boxes = random_box(np, Draws.start(np, 0, 0, order, 0, 0, ()), 256, 256, BoxLimits())
    crops = itertools.cycle([images[i, y : y + h, x : x + w] for i, y, x, h, w in zip(order, *boxes, strict=True)])
    batch = list(np.empty((BATCH, 224, 224, 3), np.uint8))
    while True:
        for out in batch:
            cv2.resize(next(crops), (224, 224), out, interpolation=cv2.INTER_LINEAR)
        yield None


def photo_rows(files: list[bytes], count: int, folder: pathlib.Path) -> list[Row]:
    whole = [decode_rgb(file) for file in files]
    picks = np.arange(count) % len(whole)
    images = np.stack([cv2.resize(photo, (256, 256), interpolation=cv2.INTER_AREA) for photo in whole])[picks]
    sizes = np.array([photo.shape[:2] for photo in whole], np.int32)[picks]
    rows = ({"image": image, "height": h, "width": w, "label": 0} for image, (h, w) in zip(images, sizes, strict=True))
    prebatch.write(rows, str(folder))
    ds = prebatch.open(folder)
    cases = [
        ("Read and `imagenet`'s training ops, to float32", "-1_to_1", "2"),
        ("The same with `normalize(mean, std)`", NORMALIZE, "2"),
        ("The same to uint8", "to_uint8", "1.2"),
    ]
    streams = [map(online(ds, f"{MOVES}|{last}"), ds.train(BATCH)) for _, last, _ in cases]
    bare, read, *costs = medians([opencv_batches(images), iter(ds.train(BATCH)), *streams], count // BATCH, BATCH)
    rows = [(name, cost, bare, f"at most {most} x OpenCV") for (name, _, most), cost in zip(cases, costs, strict=True)]
    return [*rows, ("The read alone", read, bare, "")]


def text_rows(count: int, folder: pathlib.Path) -> list[Row]:
    """Comments stored as the `civil_comments` recipe does: the text, its byte ids and codes, and seven labels."""
    text.write_comments(folder / "comments.csv", count)
    table = pyarrow.csv.read_csv(
        folder / "comments.csv", parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True)
    )
    features = TextFeatures(projection=True, distortion_probability=0.25)
    texts = table["comment_text"].combine_chunks()
    columns = {"text": texts.to_pylist(), "label": np.zeros((count, 7), np.float32), **features.columns(texts)}
    rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    prebatch.write(rows, str(folder / "comments"))
    ds = prebatch.open(folder / "comments")
    augment: Callable[[Any], Any] = online(ds, "text_features", **{ATTRIBUTE: dataclasses.asdict(features)})
    read = functools.partial(ds.train, text.BATCH)
    streams = [iter(read()), iter(read(columns=list(columns))), map(augment, read(columns=["text", "label"]))]
    plain, with_text, fresh = medians(streams, 4 * count // text.BATCH, text.BATCH)
    return [
        ("Text with a new window and distortion", fresh, plain, "at most 3 x the read of stored features"),
        ("The same, against a read that has the text too", fresh, with_text, ""),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    photos.add_argument(parser)
    parser.add_argument("--images", type=int, default=4096, help=f"photos in the dataset, at least {BATCH}; or 0")
    parser.add_argument("--texts", type=int, default=100_000, help=f"comments, at least {text.BATCH}; or 0")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        if options.images:
            rows += photo_rows(photos.load(options.photos, 200), options.images, pathlib.Path(folder, "photos"))
        if options.texts:
            rows += text_rows(options.texts, pathlib.Path(folder))
    print("| Measure | CPU, µs a row | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    for name, cost, baseline, target in rows:
        print(f"| {name} | {cost:.3g} | {baseline:.3g} | {cost / baseline:.2f} | {target} |")


if __name__ == "__main__":
    main()
