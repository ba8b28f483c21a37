"""CPU to read a photo and its boxes with large-scale jitter and a flip, beside torchvision's detection preset."""

import argparse
import io
import itertools
import pathlib
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import prebatch
from benchmarks import photos
from benchmarks.presets import microseconds
from prebatch.format import codecs
from prebatch.writer import encoders

BATCH = 16
BOXES = 7  # COCO's mean for a photo.


class _FileBytes(encoders.Original):
    """Stores a JPEG's own bytes, as the `coco` recipe does. That needs a build, and PyTorch's environment has none."""

    def column(self, plain: Any) -> Any:
        return super().column(type(plain)("uint8", (1, 1, 3)))

    def encode(self, value: Any) -> bytes:
        return value


def annotated(jpegs: Sequence[bytes]) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    rows = []
    for jpeg in jpegs:
        image = Image.open(io.BytesIO(jpeg))
        if image.format == "JPEG" and image.mode == "RGB":
            boxes = np.sort(rng.uniform(0, image.size, (BOXES, 2, 2)), 1).reshape(BOXES, 4).astype(np.float32)
            rows.append({"image": jpeg, "boxes": boxes, "box_labels": rng.integers(0, 80, BOXES)})
    return rows


def written(rows: Sequence[dict[str, Any]], folder: str) -> prebatch.Dataset:
    encoders.ENCODERS[codecs.ORIGINAL] = _FileBytes
    ragged = (row | {name: prebatch.Ragged(row[name]) for name in ("boxes", "box_labels")} for row in rows)
    path = pathlib.Path(folder, "photos")
    prebatch.write(ragged, path, roles={"boxes": "boxes"}, codecs={"image": codecs.ORIGINAL}, show_progress=False)
    return prebatch.open(path, decode_threads=1)


def peer_batches(rows: Sequence[dict[str, Any]], size: int, backend: str, to_float: bool) -> Iterator[Any]:
    """The steps of the `lsj` preset in torchvision's references, in this thread. As there, a batch is a list."""
    steps = [v2.ToImage()] if backend == "tensors" else []
    steps += [v2.ScaleJitter((size, size), antialias=True), v2.RandomCrop(size, pad_if_needed=True)]
    steps += [v2.RandomHorizontalFlip(), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True)] if to_float else []
    transform = v2.Compose([*steps, v2.SanitizeBoundingBoxes(), v2.ToPureTensor()])
    endless = itertools.cycle(rows)

    def example(row: dict[str, Any]) -> Any:
        image = Image.open(io.BytesIO(row["image"])).convert("RGB")
        boxes = tv_tensors.BoundingBoxes(row["boxes"], format="XYXY", canvas_size=image.size[::-1])
        return transform(image, {"boxes": boxes, "labels": torch.from_numpy(row["box_labels"])})

    while True:
        yield [example(row) for row in itertools.islice(endless, BATCH)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    photos.add_argument(parser)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=8, help=f"batches of {BATCH} in a round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = annotated(photos.load(options.photos, BATCH * options.steps))
    print("| Pixels | CPU, µs a photo | torchvision on Pillow's images | on tensors | Ratio to the cheaper | Target |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        ds = written(rows, folder)
        for pixels, last, target in (("float32", "0_to_1", "at most 0.5"), ("uint8", "to_uint8", "")):
            peers = [peer_batches(rows, options.size, backend, pixels == "float32") for backend in ("pil", "tensors")]
            augment = ds.online(f"flip_lr|scale_jitter({options.size})|{last}", training=True, threads=1)
            with ds.train(BATCH, pad_to={"boxes": 100}) as loop:
                streams = [map(augment, loop), *peers]
                for stream in streams:
                    microseconds(stream, 2, BATCH)
                rounds = [[microseconds(one, options.steps, BATCH) for one in streams] for _ in range(options.rounds)]
            own, pil, tensors = map(statistics.median, zip(*rounds, strict=True))
            ratio = own / min(pil, tensors)
            print(f"| {pixels} | {own:,.0f} | {pil:,.0f} | {tensors:,.0f} | {ratio:.2f} | {target} |", flush=True)


if __name__ == "__main__":
    main()
