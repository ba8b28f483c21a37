"""The three kinds of row that readers are compared on, as structured arrays in which no two rows are the same."""

import os

import numpy as np
import pyarrow as pa

from prebatch import storage
from prebatch.format import manifest as manifests
from prebatch.format.columns import STRING, Column, arrow_schema
from prebatch.format.splits import Split
from prebatch.writer.shards import write_shard

TITLES = {"images": "256 px images", "tetrominoes": "Tetrominoes-sized rows", "text": "Text byte ids"}

_SHARD_BYTES = 256 << 20


def images(count: int, jpegs: list[bytes]) -> np.ndarray:
    """The photos over and over. The label is the row's number."""
    from transforms.images import decode_rgb  # The peers' environment has no decoders.
    from transforms.preprocess import Preprocess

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


def noise(count: int, row_bytes: int) -> np.ndarray:
    """For a measure in which what the rows hold plays no part. It takes the memory of one row."""
    row = np.zeros(1, [("image", np.uint8, (row_bytes,)), ("label", np.int32)])
    row["image"] = np.random.default_rng(0).integers(0, 256, row_bytes, np.uint8)
    return np.broadcast_to(row, count)


def store(folder: str | os.PathLike[str], rows: np.ndarray, stored_batch: int | None = None) -> str:
    """Writes the rows with a key, in the order given, as the split `train`."""
    root = os.fspath(folder)
    names = rows.dtype.names or ()
    stored_batch = stored_batch or (32 if rows.itemsize >= 4096 else 128)  # As a build, but at most a batch.
    spec = {"key": Column(STRING)} | {
        name: Column(rows.dtype[name].base.name, rows.dtype[name].shape) for name in names
    }

    def batch(start: int) -> pa.RecordBatch:
        own = rows[start : start + stored_batch]
        keys = pa.array([f"{number:08d}" for number in range(start, start + len(own))])
        return pa.record_batch([keys, *(spec[name].to_arrow(own[name]) for name in names)], arrow_schema(spec))

    starts = range(0, len(rows), stored_batch)
    per_shard = max(_SHARD_BYTES // (stored_batch * rows.itemsize), 1)
    paths = {
        f"data/rows/train-{first}.arrow": starts[first : first + per_shard]
        for first in range(0, len(starts), per_shard)
    }
    files = {}
    tables = []
    for number, (path, own) in enumerate(paths.items()):
        files[path], entries = write_shard(f"{root}/{path}", spec, map(batch, own))
        entries["shard"] = number
        tables.append(entries.tobytes())
    index = "data/rows/train.index"
    data = b"".join(tables)
    storage.write(f"{root}/{index}", data)
    files[index] = manifests.StoredFile.of(data)
    split = Split(len(rows), len(rows), {}, 0, spec, stored_batch, list(paths), index)
    manifests.write(root, manifests.Manifest("rows", {}, {"train": split}, files))
    return root
