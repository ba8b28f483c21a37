"""How `tests/fixtures/2116655` was made, with that commit installed. It runs only there."""

import contextlib
import io
import json
import os
import re

import pyarrow as pa
import pyarrow.parquet as pq

from beam_jobs import cli, recipe, recipe_files
from beam_jobs.build import build
from beam_jobs.demo import samples
from tests import photos
from tests.release import cases


def write_inputs(raw):
    samples.write_imagenet(raw / "imagenet")
    samples.write_waymo(raw / "waymo_open")
    photos.write(raw / "photos", {f"{'ab'[n % 2]}/{n}.jpg": photos.jpeg(n, width=16, height=9 + n) for n in range(9)})
    texts = "".join(f"some words {n}\t{n % 28},{n % 5 + 1}\t{n}\n" for n in range(30))
    photos.write(raw / "goemotions", {"train.tsv": texts, "dev.tsv": texts})
    photos.write(raw, {"lines.txt": "".join(f"line é {n}\n" for n in range(99)), "records.bin": bytes(range(240))})
    (raw / "table").mkdir()
    for split, numbers in (("train", range(50)), ("test", range(50, 61))):
        rows = [{"text": "é" * (n % 7 + 1), "label": "xyz"[n % 3], "ids": [n] * (n % 4), "w": n / 4} for n in numbers]
        pq.write_table(pa.Table.from_pylist(rows), raw / "table" / f"{split}.parquet")


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return sorted(set(re.findall(r"--[a-z-]+\b(?!_)", text.getvalue().partition("\n\n")[0])))


def keys(name):
    """Every key that the recipe takes, with its value."""
    return recipe.as_json(*recipe.resolve(recipe_files.read(name) | ({"record_bytes": 4} if "fixed" in name else {})))


if __name__ == "__main__":
    write_inputs(cases.PINNED / "raw")
    os.chdir(cases.PINNED / "raw")
    for name, (kind, input, settings) in cases.BUILDS.items():
        build(kind, input, str(cases.PINNED / name), settings)
    pinned = {
        "signatures": {name: cases.parameters(name) for name in cases.NAMES},
        "flags": {command: flags(command) for command in ("build", "recipes", "demo", "inspect", "verify")},
        "keys": {name: keys(name) for name in recipe_files.built_in()},
        "batches": {name: cases.batches(cases.PINNED / name) for name in cases.BUILDS},
    }
    for name, values in pinned.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
        (cases.PINNED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
