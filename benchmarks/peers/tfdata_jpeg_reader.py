"""tf.data over TFRecords of the original JPEGs, with the steps of S4L's input function."""

import pathlib

import numpy as np
import tensorflow as tf

from benchmarks import photos as photo_folders
from benchmarks.peers import BATCH, Batches

PACKAGES = ["tensorflow"]
FORMAT = (
    "The original JPEGs in TFRecords: interleave, parse, a shuffle buffer of 10,000, decode, bilinear resize, "
    "batch, prefetch. To keep the run short it stores only the first 1,024 rows."
)
SETTINGS = [{}]
_ROWS = 1024
_SHARDS = 8
_FEATURES = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> np.ndarray:
    """Returns the rows with the pixels that TensorFlow's kernels give for each photo alone."""
    jpegs = photo_folders.load(photos, _ROWS)
    rows = np.array(rows[:_ROWS])
    for number, jpeg in enumerate(jpegs):
        rows["image"][number :: len(jpegs)] = _pixels(jpeg)
    for shard, numbers in enumerate(np.split(np.arange(len(rows)), _SHARDS)):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord")) as writer:
            for number in numbers:
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(jpegs[number % len(jpegs)])
                example.features.feature["label"].int64_list.value.append(rows["label"][number])
                writer.write(example.SerializeToString())
    return rows


def batches(folder: pathlib.Path, dtype: np.dtype, pixels: None) -> Batches:
    def decode(example: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return {"image": _pixels(example["image"]), "label": tf.cast(example["label"], tf.int32)}

    parallel = {"num_parallel_calls": tf.data.AUTOTUNE}
    files = tf.data.Dataset.list_files(str(folder / "*.tfrecord"), seed=0)
    records = files.interleave(lambda path: tf.data.TFRecordDataset(path, buffer_size=8 << 20), 64, **parallel)
    examples = records.map(lambda record: tf.io.parse_single_example(record, _FEATURES), **parallel)
    # S4L repeats before it shuffles. This way costs the same, and keeps epochs apart so that one can be checked.
    examples = examples.shuffle(10_000, seed=0).repeat().map(decode, **parallel)
    return examples.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def _pixels(jpeg: bytes | tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.image.resize(tf.io.decode_jpeg(jpeg, channels=3), (256, 256)), tf.uint8)
