"""Small datasets to change, and what the tests of changes read back."""

import csv
import pathlib
import shutil

import numpy as np

import prebatch

CLASSES = ["ant", "bee", "cat"]
RELEASED = pathlib.Path(__file__).parents[1] / "fixtures" / "2116655"

calls = []  # The keys that the teachers below were asked about.


def example(number, label=None):
    return {"key": f"r{number}", "x": np.float32(number), "label": np.int32(number % 3 if label is None else label)}


def written(folder, count=40, **options):
    splits = {"train": map(example, range(count)), "test": map(example, range(1000, 1007))}
    prebatch.write(splits, folder, classes=CLASSES, stored_batch=8, show_progress=False, **options)
    return folder


def released(name, tmp_path):
    return pathlib.Path(shutil.copytree(RELEASED / name, tmp_path / name))


def table(path, rows):
    rows = list(rows)
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def listing(path, keys):
    path.write_text("".join(f"{key}\n" for key in keys))
    return path


def rows(root, split="train", version=None):
    """{key: {column: value}}, from one pass of the evaluation loop."""
    ds, found = prebatch.open(root, split, version=version), {}
    for batch in ds.eval(16, columns=list(ds.spec)):
        for row in np.flatnonzero(batch["_mask"]):
            assert batch["key"][row] not in found
            found[batch["key"][row]] = {name: np.asarray(batch[name][row]).tolist() for name in ds.spec}
    assert len(found) == len(ds)
    return found


def files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def opinion(x, shift=0):
    """Probabilities that are exact in float32, with the top one at 0.5, 0.625, 0.75 or 0.875."""
    top = 0.5 + (int(x) // 3 % 4) / 8
    shares = [(1 - top) / 4] * 3
    best = (int(x) + shift + (int(x) % 5 == 0)) % 3
    shares[best], shares[(best + 1) % 3] = top, 3 * (1 - top) / 4
    return shares


def _asking(shift):
    def scores(batch):
        assert "label" not in batch
        calls.extend(batch["key"])
        return [opinion(x, shift) for x in batch["x"]]

    return scores


def teacher():
    return _asking(0)


def other_teacher():
    return _asking(1)


def by_brightness():
    def logits(batch):
        calls.extend(batch["key"])
        return batch["image"].mean(axis=(1, 2)) / 16

    return logits
