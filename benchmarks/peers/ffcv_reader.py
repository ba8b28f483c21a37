"""FFCV."""

import pathlib

import numpy as np
from ffcv.fields import IntField, NDArrayField, RGBImageField
from ffcv.fields.decoders import IntDecoder, NDArrayDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import NormalizeImage, RandomHorizontalFlip
from ffcv.traversal_order import Random
from ffcv.writer import DatasetWriter

from benchmarks.peers import BATCH, CORES, SIDE, Batches, packed

PACKAGES = ["ffcv", "numba", "torch"]
FORMAT = (
    "One NDArrayField; os_cache on and a random order, as advised for data that fits in memory. "
    "Its file is padded to pages of 8 MB. Its first batch waits for Numba, and later batches overwrite earlier ones. "
    "It crops from a raw RGBImageField with its own `RandomResizedCropRGBImageDecoder`, `RandomHorizontalFlip` and "
    "`NormalizeImage`."
)
SETTINGS = [{"num_workers": 1}, {"num_workers": CORES}]
_EPOCHS_AT_ONCE = 64


class _ManyEpochs(Random):
    """FFCV allocates its buffers anew for each pass, which would weigh too much in epochs as short as ours."""

    def sample_order(self, epoch: int) -> np.ndarray:
        one = super().sample_order
        return np.concatenate([one(epoch * _EPOCHS_AT_ONCE + number) for number in range(_EPOCHS_AT_ONCE)])


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    field = NDArrayField(np.dtype("uint8"), (rows.itemsize,))
    examples = [(row,) for row in rows.view(np.uint8).reshape(len(rows), -1)]
    DatasetWriter(str(folder / "rows.beton"), {"row": field}, num_workers=1).from_indexed_dataset(examples)


def write_for_training(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    fields = {"image": RGBImageField(write_mode="raw"), "label": IntField()}
    examples = list(zip(rows["image"], rows["label"], strict=True))
    DatasetWriter(str(folder / "rows.beton"), fields, num_workers=1).from_indexed_dataset(examples)


def batches(folder: pathlib.Path, dtype: np.dtype, pixels: str | None, num_workers: int) -> Batches:
    loader = Loader(
        str(folder / "rows.beton"),
        batch_size=BATCH,
        num_workers=num_workers,
        os_cache=True,
        order=OrderOption.RANDOM,
        seed=0,
        pipelines=_training(pixels) if pixels else {"row": [NDArrayDecoder()]},
    )
    loader.traversal_order = _ManyEpochs(loader)
    while True:
        for batch in loader:
            if pixels:
                yield {"image": batch[0], "label": batch[1][:, 0].astype(np.int32)}
            else:
                yield packed.columns(batch[0], dtype)


def _training(pixels: str) -> dict[str, list[object]]:
    image = [RandomResizedCropRGBImageDecoder((SIDE, SIDE)), RandomHorizontalFlip()]
    if pixels == "float32":
        image.append(NormalizeImage(np.full(3, 127.5), np.full(3, 127.5), np.float32))
    return {"image": image, "label": [IntDecoder()]}
