"""CLEVR-format records: CPU against TensorFlow's parser, and a build's memory at ten times the records."""

import argparse
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterable

import numpy as np
from PIL import Image

from beam_jobs.formats.tfrecord import read_records
from beam_jobs.formats.writers import encode_example, write_tfrecord
from beam_jobs.sources.scenes.multi_object import MultiObject
from benchmarks.measure import PREBATCH, cpu_seconds, run_watched

HEIGHT, WIDTH, OBJECTS = 240, 320, 11
SCENES = 20


def scene(rng: np.random.Generator) -> bytes:
    """Discs on a grainy backdrop. They deflate a little less well than real records, which take 105 KB."""
    backdrop = Image.fromarray(rng.integers(60, 160, (4, 4, 3), np.uint8)).resize((WIDTH, HEIGHT))
    image = np.asarray(backdrop) + rng.integers(0, 2, (HEIGHT, WIDTH, 1), np.uint8)
    rows, columns = np.indices((HEIGHT, WIDTH))
    ids = np.zeros((HEIGHT, WIDTH), np.uint8)
    for number in range(1, rng.integers(4, OBJECTS + 1)):
        disc = np.hypot(rows - rng.integers(HEIGHT), columns - rng.integers(WIDTH)) < rng.integers(10, 35)
        ids[disc] = number
        image[disc] += rng.integers(0, 90, 3, np.uint8)
    masks = (ids == np.arange(OBJECTS)[:, None, None]).astype(np.uint8) * 255
    floats = {name: rng.random(OBJECTS) for name in ("x", "y", "z", "rotation", "visibility")}
    codes = {name: rng.integers(0, 4, OBJECTS, np.uint8) for name in ("size", "material", "shape", "color")}
    return encode_example({"image": image, "mask": masks, "pixel_coords": rng.random((OBJECTS, 3)), **floats, **codes})


def compare_cpu(path: pathlib.Path) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    spec = {
        "image": tf.io.FixedLenFeature([HEIGHT, WIDTH, 3], tf.string),
        "mask": tf.io.FixedLenFeature([OBJECTS, HEIGHT, WIDTH, 1], tf.string),
    }

    @tf.function
    def parse(record: tf.Tensor) -> list[tf.Tensor]:
        parsed = tf.io.parse_single_example(record, spec)
        return [tf.io.decode_raw(parsed[name], tf.uint8) for name in spec]

    source = MultiObject(dataset="clevr_with_masks", image_size=(HEIGHT, WIDTH))
    (unit,) = source.plan(str(path)).units
    records = list(source.read(unit))
    tensors = [tf.constant(bytes(data)) for data, _ in read_records(str(path))]
    image, masks = parse(tensors[0])
    np.testing.assert_array_equal(source.decode(records[0])["image"], image[..., 0])
    np.testing.assert_array_equal(source.decode(records[0])["segmentations"], np.argmax(masks, 0)[..., 0, 0])

    def milliseconds(work: Callable[[], Iterable[object]]) -> float:
        return min(cpu_seconds(lambda: sum(1 for _ in work())) for _ in range(3)) / len(records) * 1000

    steps = {
        "decode (ours includes the argmax)": (lambda: map(parse, tensors), lambda: map(source.decode, records)),
        "inflate and verify": (lambda: tf.data.TFRecordDataset(str(path), "GZIP"), lambda: read_records(str(path))),
    }
    times = {name: [milliseconds(work) for work in pair] for name, pair in steps.items()}
    times["both"] = np.sum(list(times.values()), axis=0).tolist()
    print(f"{'CPU ms per record':<36}{'TensorFlow':>12}{'prebatch':>10}{'ratio':>8}")
    for name, (theirs, ours) in times.items():
        print(f"{name:<36}{theirs:>12.2f}{ours:>10.2f}{ours / theirs:>8.3f}")


def compare_memory(path: pathlib.Path, records: int) -> None:
    print(f"\n{'records':>8}{'inflated GB':>13}{'wall s':>9}{'CPU s':>8}{'peak MB':>9}")
    inflated = sum(len(data) for data, _ in read_records(str(path)))
    peaks = []
    for count in (records, 10 * records):
        copies = max(count // SCENES, 1)
        longer = path.with_name(f"{count}.tfrecords")
        longer.write_bytes(path.read_bytes() * copies)  # GZIP streams laid end to end are one file.
        command = [*PREBATCH, "build", "clevr_with_masks"]
        run = run_watched([*command, "--input", str(longer), "--output", str(path.with_name(f"out{count}"))])
        peaks.append(run.peak_bytes)
        print(
            f"{copies * SCENES:>8}{copies * inflated / 1e9:>13.1f}{run.wall:>9.1f}{run.cpu:>8.1f}"
            f"{run.peak_bytes / 1e6:>9.0f}"
        )
    print(f"Peak memory grew {peaks[1] / peaks[0]:.2f} times.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=3000, help="in the smaller build; 0 skips both builds")
    records = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "scenes.tfrecords")
        rng = np.random.default_rng(0)
        write_tfrecord(str(path), (scene(rng) for _ in range(SCENES)), "gzip")
        print(f"A record deflates to {path.stat().st_size / SCENES / 1000:.0f} KB.\n")
        compare_cpu(path)
        if records:
            compare_memory(path, records)


if __name__ == "__main__":
    main()
