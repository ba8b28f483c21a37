"""The three kinds of row that readers are compared on, as structured arrays in which no two rows are the same."""

import numpy as np

from transforms.images import decode_rgb
from transforms.preprocess import Preprocess

TITLES = {"images": "256 px images", "tetrominoes": "Tetrominoes-sized rows", "text": "Text byte ids"}
COUNTS = {"images": 4096, "tetrominoes": 16_384, "text": 16_384}


def images(count: int, jpegs: list[bytes]) -> np.ndarray:
    """The photos over and over. The label is the row's number."""
    rows = np.zeros(count, [("image", np.uint8, (256, 256, 3)), ("label", np.int32)])
    resize = Preprocess("resize(256, method=area)", dialect="s4l", roles={"image": "image"})
    for number, jpeg in enumerate(jpegs[:count]):
        rows["image"][number :: len(jpegs)] = resize({"image": decode_rgb(jpeg)})["image"]
    rows["label"] = np.arange(count)
    return rows


def tetrominoes(count: int) -> np.ndarray:
    """Noise will do, since no reader compresses."""
    rows = np.zeros(count, [("segmentations", np.int16, (35, 35)), ("image", np.uint8, (35, 35, 3))])
    random = np.random.default_rng(0)
    rows["segmentations"] = random.integers(0, 4, rows["segmentations"].shape, np.int16)
    rows["image"] = random.integers(0, 256, rows["image"].shape, np.uint8)
    return rows


def text(count: int) -> np.ndarray:
    """The numeric columns of Civil Comments."""
    rows = np.zeros(count, [("token_ids", np.int32, (128,)), ("token_len", np.int32), ("label", np.float32, (7,))])
    random = np.random.default_rng(0)
    rows["token_len"] = random.integers(16, 129, count)
    rows["token_ids"] = random.integers(35, 130, (count, 128)) * (np.arange(128) < rows["token_len"][:, None])
    rows["label"] = random.random((count, 7)) < 0.1
    return rows
