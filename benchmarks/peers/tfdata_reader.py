"""tf.data over TFRecords of raw rows."""

import pathlib

import numpy as np
import tensorflow as tf

from benchmarks.peers import BATCH, SIDE, Batches, packed

PACKAGES = ["tensorflow"]
FORMAT = (
    "Raw records in TFRecords, with no Example to parse; shuffled shards and a buffer of 1,000. "
    "It crops with its own ops: `sample_distorted_bounding_box`, a bilinear `resize` and `random_flip_left_right`."
)
SETTINGS = [{"parallel": False}, {"parallel": True}]
_SHARDS = 8


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    for shard, own in enumerate(np.split(rows, _SHARDS)):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord")) as writer:
            for row in own:
                writer.write(row.tobytes())


def batches(folder: pathlib.Path, dtype: np.dtype, pixels: str | None, parallel: bool) -> Batches:
    def crop(record: tf.Tensor) -> dict[str, tf.Tensor]:
        row = tf.io.decode_raw(record, tf.uint8)
        shape = dtype["image"].shape
        start, size, _ = tf.image.sample_distorted_bounding_box(
            shape, tf.zeros([0, 0, 4]), area_range=(0.05, 1), use_image_if_no_bounding_boxes=True
        )
        # Flipping the crop's bytes costs less than flipping the floats that `resize` gives.
        image = tf.image.random_flip_left_right(tf.slice(tf.reshape(row[:-4], shape), start, size))
        image = tf.image.resize(image, (SIDE, SIDE))
        image = tf.cast(image, tf.uint8) if pixels == "uint8" else image * (1 / 127.5) - 1
        return {"image": image, "label": tf.bitcast(row[-4:], tf.int32)}

    calls = {"num_parallel_calls": tf.data.AUTOTUNE if parallel else None}
    files = tf.data.Dataset.list_files(str(folder / "*.tfrecord"), seed=0)
    records = files.interleave(tf.data.TFRecordDataset, _SHARDS, **calls).shuffle(1000, seed=0).repeat()
    if pixels:
        dataset = records.map(crop, **calls).batch(BATCH, drop_remainder=True)
    else:
        dataset = records.batch(BATCH, drop_remainder=True).map(lambda raw: tf.io.decode_raw(raw, tf.uint8), **calls)
    arrays = (dataset.prefetch(2) if parallel else dataset).as_numpy_iterator()
    return arrays if pixels else (packed.columns(batch, dtype) for batch in arrays)
