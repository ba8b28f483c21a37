"""Labelling throughput against the bare model's: python -m benchmarks.teacher [--photos N] [--teacher MODEL]

Labelling is timed inside a real build, from the first task's start to the last part of the table, so it
includes reading, decoding, resizing and writing, and leaves out loading the model.
"""

import argparse
import pathlib
import tempfile
import time
from typing import Any

import numpy as np
from PIL import Image

from beam_jobs.build import build
from beam_jobs.labels.teacher import files
from beam_jobs.labels.teacher.predicting import Predict
from beam_jobs.recipe.settings import PseudoLabels
from prebatch.execute import Report
from transforms import quiet_import

BATCH = PseudoLabels.model_fields["batch_size"].default


def write_photos(folder: pathlib.Path, count: int) -> None:
    """JPEGs of ImageNet's usual size and weight."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (94, 125, 3), np.uint8))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=85)


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def bare_rates(teacher: str, count: int) -> np.ndarray:
    """Images a second and a CPU second through the compiled model, on one batch of floats that is already in memory."""
    tf = quiet_import.with_tensorflow("tensorflow")
    from beam_jobs.labels.teacher import models

    model = models.load(files.identify(teacher).location, PseudoLabels(teacher=teacher))
    images = tf.random.normal((BATCH, *(side or 224 for side in model.shape[1:3]), 3))
    run = tf.function(model.call, autograph=False)
    run(images).numpy()
    batches = max(count // BATCH, 1)
    started = clocks()
    for _ in range(batches):
        run(images).numpy()
    return batches * BATCH / (clocks() - started)


def labelling_rates(teacher: str, folder: pathlib.Path, count: int) -> np.ndarray:
    moments = []
    run_task = Predict.run

    def timed(phase: Predict, task: Any, report: Report) -> None:
        phase.model.loaded()
        moments.append(clocks())
        run_task(phase, task, report)
        moments.append(clocks())

    Predict.run = timed  # The local runner's workers are threads of this process.
    try:
        keys = {"pseudo_labels": {"teacher": teacher}}
        flags = ["--direct_running_mode=multi_threading"]
        build("image_folder", str(folder / "photos"), str(folder / "dataset"), keys, beam_flags=flags)
    finally:
        Predict.run = run_task
    return count / np.ptp(moments, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=640)
    parser.add_argument("--teacher", default="hf://timm/resnet18.a1_in1k")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_photos(pathlib.Path(scratch, "photos"), arguments.photos)
        bare = bare_rates(arguments.teacher, arguments.photos)
        labelling = labelling_rates(arguments.teacher, pathlib.Path(scratch), arguments.photos)
    print(f"{'images':<14}{'a second':>10}{'a CPU second':>14}")
    for name, rates, form in (
        ("bare model", bare, ".1f"),
        ("labelling", labelling, ".1f"),
        ("ratio", labelling / bare, ".0%"),
    ):
        print(f"{name:<14}{rates[0]:>10{form}}{rates[1]:>14{form}}")
    print("The target is 80%.")


if __name__ == "__main__":
    main()
