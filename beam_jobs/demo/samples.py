"""Generates small inputs in the real formats. Every picture is drawn here; none is a photo."""

import csv
import io
import json
import pathlib
import tarfile
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from beam_jobs.formats.writers import encode_example, write_tfrecord

CLASSES = {
    "n00000001": (220, 60, 50),
    "n00000002": (40, 160, 80),
    "n00000003": (50, 100, 220),
    "n00000004": (240, 190, 40),
}
TRAINING_PER_CLASS = 40
LABELLED_PER_CLASS = 8
VALIDATION_IMAGES = 30


def write_imagenet(folder: pathlib.Path) -> dict[str, str]:
    """Tars inside a tar, validation labels, a labelled list and made-up predictions. Returns each true class."""
    rng = np.random.default_rng(0)
    class_tars = {}
    truth: dict[str, str] = {}
    for wnid in CLASSES:
        names = [f"{wnid}_{number}.JPEG" for number in range(TRAINING_PER_CLASS)]
        class_tars[f"{wnid}.tar"] = _tar({name: _picture(rng, wnid) for name in names})
        truth |= dict.fromkeys(names, wnid)
    validation = {f"ILSVRC2012_val_{n + 1:08d}.JPEG": str(rng.choice(list(CLASSES))) for n in range(VALIDATION_IMAGES)}

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ILSVRC2012_img_train.tar").write_bytes(_tar(class_tars))
    pictures = {name: _picture(rng, wnid) for name, wnid in reversed(validation.items())}
    (folder / "ILSVRC2012_img_val.tar").write_bytes(_tar(pictures))
    (folder / "validation_labels.txt").write_text("\n".join(validation.values()) + "\n")
    labelled = [f"{wnid}_{number}.JPEG" for wnid in CLASSES for number in range(LABELLED_PER_CLASS)]
    (folder / "labelled.json").write_text(json.dumps({"values": labelled}))
    with (folder / "predictions.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["key", "label", "confidence"])
        for name, wnid in truth.items():  # Like a good teacher's, a prediction is right as often as it is confident.
            confidence = round(rng.uniform(0.3, 1), 3)
            table.writerow([name, wnid if rng.random() < confidence else rng.choice(list(CLASSES)), confidence])
    return truth | validation


def write_waymo(folder: pathlib.Path) -> None:
    """Invariant Slot Attention's ZLIB records. Every fourth frame has an empty mask."""
    rng = np.random.default_rng(1)
    for split, frames in (("training", 24), ("validation", 12)):
        for shard in range(2):
            path = folder / split / "camera_1" / f"waymo_open_128x192.tfrecords-zlib-{shard:05d}-of-00002"
            write_tfrecord(str(path), (_frame(rng, objects=number % 4) for number in range(frames)), "zlib")


def _picture(rng: np.random.Generator, wnid: str) -> bytes:
    width, height = rng.integers(200, 420, 2).tolist()
    image = Image.new("RGB", (width, height), tuple(rng.integers(190, 256, 3).tolist()))
    x, y, radius = (rng.uniform([0.35, 0.35, 0.2], [0.65, 0.65, 0.33]) * [width, height, min(width, height)]).tolist()
    corners = 3 + list(CLASSES).index(wnid)
    ImageDraw.Draw(image).regular_polygon((x, y, radius), corners, int(rng.integers(360)), CLASSES[wnid])
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def _frame(rng: np.random.Generator, objects: int) -> bytes:
    image = np.full((128, 192, 3), 90, np.uint8)
    mask = np.zeros((128, 192, 1), np.uint8)
    image[:56] = 150, 190, 230
    for number in range(1, objects + 1):
        top, left = rng.integers(45, 95), rng.integers(0, 150)
        image[top : top + 26, left : left + 40] = rng.integers(0, 256, 3)
        mask[top : top + 26, left : left + 40] = number
    counts = {"num_objects": len(np.unique(mask)), "has_mask": 1, "camera": 1}
    return encode_example({"image": image, "segmentations": mask, **counts})


def _tar(files: Mapping[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return packed.getvalue()
