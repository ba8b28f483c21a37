"""Builds generated comments at two sizes, then compares reading their byte ids with computing them in tf.data."""

import argparse
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import prebatch
from beam_jobs.sources.text.civil_comments import LABELS
from benchmarks.measure import PREBATCH, cpu_seconds, drain, run_watched

BATCH = 1024
WIDTH = 128
_BLOCK_ROWS = 20_000


def write_comments(path: pathlib.Path, rows: int) -> None:
    """In the layout of Civil Comments, and like it about 300 bytes a comment, some with quotes and line breaks."""
    random = np.random.default_rng(0)
    letters = list("etaoinshrdlucmfwypvbgké")
    words = ["".join(random.choice(letters, size)) for size in random.integers(2, 8, 50_000)]
    words[40] = "well,"
    words[90] = "so.\n\n"
    words[200] = '"yes"'
    vocabulary = pa.array(words)
    with open(path, "wb") as file:
        for start in range(0, rows, _BLOCK_ROWS):
            count = min(_BLOCK_ROWS, rows - start)
            ends = np.cumsum(np.append(0, 1 + random.exponential(51, count).astype(int)), dtype=np.int32)
            picked = vocabulary.take((len(words) ** random.random(ends[-1])).astype(int) - 1)  # Zipf's law.
            block = {
                "id": np.arange(start, start + count),
                "comment_text": pc.binary_join(pa.ListArray.from_arrays(ends, picked), " "),
                "split": pa.repeat("train", count),
                **{label: (random.random(count) ** 8).round(2) for label in LABELS},
            }
            pyarrow.csv.write_csv(pa.table(block), file, pyarrow.csv.WriteOptions(include_header=not start))


def tf_data_batches(ds: Any, folder: pathlib.Path, rows: int) -> Any:
    """The first stored rows as TFRecords, which is how TFDS holds them, and a pipeline that makes their ids."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf
    import tensorflow_text

    path = str(folder / "comments.tfrecord")
    batch = next(iter(ds.eval(rows, columns=["text", "label"])))
    with tf.io.TFRecordWriter(path) as writer:
        for text, label in zip(batch["text"], batch["label"], strict=True):
            example = tf.train.Example()
            example.features.feature["text"].bytes_list.value.append(text.encode())
            example.features.feature["label"].float_list.value.extend(label)
            writer.write(example.SerializeToString())
    spec = {"text": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([len(LABELS)], tf.float32)}

    def features(records: Any) -> dict[str, Any]:
        parsed = tf.io.parse_example(records, spec)
        text = tf.strings.reduce_join(tf.strings.split(parsed["text"])[:, :WIDTH], axis=1, separator=" ")
        ids = tensorflow_text.ByteSplitter().split(text).to_tensor(0, shape=[BATCH, WIDTH])
        length = tf.minimum(tf.strings.length(text), WIDTH)
        ids = tf.cast(ids, tf.int32) + 3 * tf.sequence_mask(length, WIDTH, tf.int32)
        return {"token_ids": ids, "token_len": length, "label": parsed["label"]}

    batches = tf.data.TFRecordDataset(path).repeat().batch(BATCH, drop_remainder=True)
    return batches.map(features, num_parallel_calls=tf.data.AUTOTUNE).as_numpy_iterator()


def microseconds_per_row(batches: Iterable[Any], steps: int) -> float:
    stream = iter(batches)
    next(stream)
    return cpu_seconds(lambda: drain(stream, steps)) / steps / BATCH * 1e6


def compare_reading(output: pathlib.Path, folder: pathlib.Path, steps: int) -> None:
    ds = prebatch.open(output)
    ours = microseconds_per_row(ds.train(BATCH), 10 * steps)
    fresh = map(ds.online(training=True).host, ds.train(BATCH, columns=["text", "label"]))
    drawn = microseconds_per_row(fresh, steps)
    baseline = tf_data_batches(ds, folder, min(len(ds), _BLOCK_ROWS))
    stored = next(iter(ds.eval(BATCH)))
    for name, values in next(baseline).items():
        np.testing.assert_array_equal(stored[name], values, f"tf.data makes other {name}")
    theirs = microseconds_per_row(baseline, steps)
    print(f"\n{'reading batches of 1,024':<52}{'CPU us/row':>11}{'of tf.data':>12}")
    for name, cost in (
        ("tf.data and tensorflow-text: byte ids", theirs),
        ("prebatch: stored byte ids", ours),
        ("prebatch: new window, byte ids, distorted codes", drawn),
    ):
        print(f"{name:<52}{cost:>11.2f}{cost / theirs:>12.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=180_000, help="rows of the first build")
    parser.add_argument("--large", type=int, default=1_800_000, help="rows of the second build")
    parser.add_argument("--steps", type=int, default=100, help="batches to time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        table, output = folder / "civil_comments.csv", folder / "built"
        print(f"{'rows':>10}{'wall s':>9}{'CPU s':>9}{'CPU us/row':>12}{'peak GB':>9}")
        costs = []
        for rows in (arguments.small, arguments.large):
            shutil.rmtree(output, ignore_errors=True)
            write_comments(table, rows)
            command = ["build", "civil_comments", "--input", str(table), "--output", str(output)]
            run = run_watched([*PREBATCH, *command, "--set", "expected={}"])
            costs.append(run.cpu / rows * 1e6)
            print(f"{rows:>10,}{run.wall:>9.1f}{run.cpu:>9.1f}{costs[-1]:>12.1f}{run.peak_bytes / 1e9:>9.2f}")
        print(f"CPU per row, large build over small: {costs[1] / costs[0]:.2f}")
        compare_reading(output, folder, arguments.steps)


if __name__ == "__main__":
    main()
