"""The work that every builder is given: prebatch's own kernels, over the class tars inside a training tar."""

import io
import tarfile
from collections.abc import Iterator
from typing import Any

from transforms.images import decode_rgb
from transforms.preprocess import Preprocess

Unit = tuple[str, int, int, int]  # The tar, a class's offset and size in it, and its label.


def units(path: str) -> list[Unit]:
    with tarfile.open(path) as archive:
        return [(path, member.offset_data, member.size, label) for label, member in enumerate(archive)]


def examples(unit: Unit) -> Iterator[dict[str, Any]]:
    path, offset, size, label = unit
    resize = Preprocess("resize(256, method=area)", dialect="s4l", roles={"image": "image"})
    with open(path, "rb") as file:
        file.seek(offset)
        with tarfile.open(fileobj=io.BytesIO(file.read(size))) as archive:
            for member in archive:
                image = resize({"image": decode_rgb(archive.extractfile(member).read())})["image"]
                yield {"key": member.name, "image": image, "label": label}
