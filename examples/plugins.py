"""A source, a filter and an op of your own. Each .npz file holds `images` [n,H,W,3] and `labels` [n]."""

import zipfile
from collections.abc import Iterator

import numpy as np

from beam_jobs import inputs
from beam_jobs.source import Example, Plan, Record, Source, Unit
from prebatch import InputError, storage


class NpzFiles(Source):
    label_array: str = "labels"  # A recipe key.

    def plan(self, input: str) -> Plan:
        files = inputs.find_files(input, lambda file: file.url.endswith(".npz"))
        return Plan([Unit({"url": file.url}, file.size) for file in files], files)

    def read(self, unit: Unit) -> Iterator[Record]:
        url = unit.where["url"]
        name = storage.name(url).removesuffix(".npz")
        try:
            with storage.open_read(url) as file, np.load(file) as arrays:
                pairs = list(zip(arrays["images"], arrays[self.label_array], strict=True))
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise InputError(f"{url} is not a whole set of images and labels: {error}") from None
        for number, (image, label) in enumerate(pairs):
            split = "validation" if name.startswith("val") else "train"
            yield Record(split, f"{name}:{number}", url, {"image": image, "label": np.int32(label)})


def is_lit(example: Example) -> bool:
    return example["image"].max() > 0


def invert(example: Example, top: int = 255) -> Example:
    return {**example, "image": top - example["image"]}
