"""`prebatch demo`: raw archives to training batches, on generated data."""

import pathlib
import shlex
from typing import Any

import prebatch
from beam_jobs.build import build
from beam_jobs.changes.labelling import label
from beam_jobs.demo import samples
from prebatch import cli, storage
from prebatch.errors import PrebatchError, UsageError
from prebatch.report import history
from prebatch.writer.folder import current

_MARK = "generated-by-prebatch-demo.txt"


def run(output: str) -> None:
    if not storage.is_local(storage.absolute(output)):
        raise UsageError("The demo works in a local folder.")
    folder = pathlib.Path(storage.absolute(output))
    raw = folder / "raw"
    _claim(folder, raw)
    print(f"Generating archives in {raw}")
    truth = samples.write_imagenet(raw / "imagenet")
    samples.write_waymo(raw / "waymo_open")

    _build(
        folder,
        "imagenet",
        {
            "validation_labels": str(raw / "imagenet" / "validation_labels.txt"),
            "labelled": str(raw / "imagenet" / "labelled.json"),
            "pseudo_labels.table": str(raw / "imagenet" / "predictions.csv"),
            "pseudo_labels.min_confidence": 0.5,
        },
    )
    _build(folder, "waymo_open", {})
    _read_back(folder, truth)
    _relabel(str(folder / "imagenet"))
    dataset = shlex.quote(str(folder / "imagenet"))
    print(
        f"\nDone. Next, try:\n"
        f"  prebatch inspect {dataset} --html report.html    # pictures, labels and dropped rows\n"
        f"  prebatch label {dataset} --set pseudo_labels.min_confidence=0.6    # bring rows back\n"
        f"  prebatch history {dataset}    # what each version changed\n"
        "  prebatch recipes    # the ways to build your own data"
    )


def _relabel(dataset: str) -> None:
    print(f"\n$ prebatch label {shlex.quote(dataset)} --set pseudo_labels.min_confidence=0.8", flush=True)
    manifest = label(dataset, {"pseudo_labels.min_confidence": 0.8}).manifest
    print(history.as_text(manifest))
    print("That decoded nothing, and prebatch.open(..., version=1) still gives the rows as they were.")


def _claim(folder: pathlib.Path, raw: pathlib.Path) -> None:
    """The demo replaces its own earlier files, and must never replace real archives or datasets."""
    has_data = any(raw.glob("*")) or any(current(str(folder / name)) for name in ("imagenet", "waymo_open"))
    if has_data and not (raw / _MARK).exists():
        raise UsageError(f"{folder} holds data that the demo did not write. Choose another --output.")
    storage.write(str(raw / _MARK), b"Everything in this folder is generated, and the next demo replaces it.\n")


def _build(folder: pathlib.Path, recipe: str, keys: dict[str, Any]) -> None:
    keys = {**keys, "expected": {}}  # Generated input has none of the real dataset's counts.
    input = str(folder / "raw" / recipe)
    output = str(folder / recipe)
    settings = [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
    print(
        f"\n$ {shlex.join(['prebatch', 'build', recipe, '--input', input, '--output', output, *settings])}", flush=True
    )
    build(recipe, input, output, keys, overwrite=True, show_progress=True)
    cli.print_summary(output, prebatch.open(output).manifest, columns=False)


def _read_back(folder: pathlib.Path, truth: dict[str, str]) -> None:
    print("\nReading back:")
    train = prebatch.open(folder / "imagenet")
    train.verify()
    batch = next(train.train(32, seed=0))
    fresh = train.online(training=True)(batch)["image"]
    print(f"  imagenet train(32): image {_shape(batch['image'])}, {batch['is_pseudo'].sum()} rows with pseudo-labels")
    print(f"  after the online ops: image {_shape(fresh)}")

    validation = prebatch.open(folder / "imagenet", "validation")
    right = 0
    for batch in validation.eval(16, columns=["key", "label"]):
        real = zip(batch["key"][batch["_mask"]], batch["label"][batch["_mask"]], strict=True)
        right += sum(list(samples.CLASSES)[number] == truth[key] for key, number in real)
    if right != samples.VALIDATION_IMAGES:
        raise PrebatchError(f"Only {right} of {samples.VALIDATION_IMAGES} validation labels came back right.")
    print(f"  imagenet eval(16): all {right} validation labels match the archives")

    frames = prebatch.open(folder / "waymo_open", "validation")
    frames.verify()
    batches = list(frames.eval(8, devices=2))
    count = sum(batch["_mask"].sum() for batch in batches)
    print(f"  waymo_open eval(8, devices=2): {count} frames, segmentations {_shape(batches[0]['segmentations'])}")


def _shape(array: Any) -> str:
    return f"{array.dtype} {list(array.shape)}"
