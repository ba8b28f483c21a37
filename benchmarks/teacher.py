"""Labelling throughput against the bare model's: python -m benchmarks.teacher [--photos N] [--teacher MODEL]

Labelling is timed inside a real build, from the first unit's start to the last part of the table, so it
includes reading, decoding, resizing and writing, and leaves out loading the model.
"""

import argparse
import pathlib
import tempfile
import time

import numpy as np
from PIL import Image

from beam_jobs import quiet_import
from beam_jobs.build import build
from beam_jobs.settings import PseudoLabels
from beam_jobs.stages import predict
from beam_jobs.teacher import files

BATCH = PseudoLabels.model_fields["batch_size"].default


def write_photos(folder: pathlib.Path, count: int) -> None:
    """JPEGs of ImageNet's usual size and weight."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (94, 125, 3), np.uint8))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=85)


def bare_rate(teacher: str, count: int) -> float:
    """Images a second through the compiled model, on one batch of floats that is already in memory."""
    tf = quiet_import.with_tensorflow("tensorflow")
    from beam_jobs.teacher import models

    model = models.load(files.identify(teacher).location, PseudoLabels(teacher=teacher))
    images = tf.random.normal((BATCH, *(side or 224 for side in model.shape[1:3]), 3))
    run = tf.function(model.call, autograph=False)
    run(images).numpy()
    batches, started = max(count // BATCH, 1), time.perf_counter()
    for _ in range(batches):
        run(images).numpy()
    return batches * BATCH / (time.perf_counter() - started)


def labelling_rate(teacher: str, folder: pathlib.Path, count: int) -> float:
    moments, predict_unit = [], predict.predict_unit

    def timed(*arguments):
        moments.append(time.perf_counter())
        part = predict_unit(*arguments)
        moments.append(time.perf_counter())
        return part

    predict.predict_unit = timed  # The local runner's workers are threads of this process.
    try:
        keys = {"pseudo_labels": {"teacher": teacher}}
        flags = ["--direct_running_mode=multi_threading"]
        build("image_folder", str(folder / "photos"), str(folder / "dataset"), keys, beam_flags=flags)
    finally:
        predict.predict_unit = predict_unit
    return count / (max(moments) - min(moments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=640)
    parser.add_argument("--teacher", default="hf://timm/resnet18.a1_in1k")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_photos(pathlib.Path(scratch, "photos"), arguments.photos)
        bare = bare_rate(arguments.teacher, arguments.photos)
        labelling = labelling_rate(arguments.teacher, pathlib.Path(scratch), arguments.photos)
    print(f"{'bare model':<12}{bare:8.1f} images/s")
    print(f"{'labelling':<12}{labelling:8.1f} images/s  {labelling / bare:.0%} of the bare model (target: 80%)")


if __name__ == "__main__":
    main()
