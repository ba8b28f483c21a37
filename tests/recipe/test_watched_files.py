"""Code and weights that change while a command runs. Each plug-in here makes that change itself, once."""

import os

import pytest

import prebatch
from beam_jobs.changes.deriving import derive
from beam_jobs.changes.labelling import label
from beam_jobs.recipe.watched_files import WatchedFiles
from tests import photos
from tests.builds import build, read_rows
from tests.changes import changed

PLUGINS = """
import pathlib

HERE = pathlib.Path(__file__).parent
STEP = 1

def value(is_time_to_edit):
    if is_time_to_edit and (HERE / "edit").exists():
        name = (HERE / "edit").read_text()
        (HERE / "edit").unlink()
        (HERE / name).write_text((HERE / name).read_text().replace("1", "22", 1))
    return STEP * int((HERE / "weights.txt").read_text())

def tag(example):
    return example | {"value": value(example["text"] == "line 5")}

def load():
    return lambda batch: {"value": [value(len(batch["key"]) > 8)] * len(batch["key"])}

def teacher():
    return lambda batch: [[0.0, value(len(batch["key"]) > 8), -1.0]] * len(batch["key"])
"""
EDITED = pytest.mark.parametrize("name", ["mine.py", "weights.txt"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return photos.write(tmp_path, {"mine.py": PLUGINS, "weights.txt": "1"})


def refused_and_undone(folder, name, command):
    before = (folder / name).read_text()
    (folder / "edit").write_text(name)
    with pytest.raises(prebatch.PrebatchError, match=f"{name} has changed since the command started"):
        command()
    (folder / name).write_text(before)
    command()


@pytest.mark.slow
@EDITED
def test_a_build_keeps_no_row_of_an_edited_file(folder, name):
    (folder / "raw.txt").write_text("".join(f"line {n}\n" for n in range(10)))
    keys = {"ops": {"tag": "mine.py:tag"}, "preprocess": "tag", "depends": ["weights.txt"]}
    refused_and_undone(folder, name, lambda: build("text_lines", "raw.txt", "out", **keys))
    assert [row["value"] for row in read_rows("out").values()] == [1] * 10


@EDITED
def test_derive_keeps_no_value_of_an_edited_file(folder, name):
    root = changed.written(folder / "out")
    refused_and_undone(folder, name, lambda: derive(root, "mine.py:load", {"depends": ["weights.txt"]}))
    assert {row["value"] for split in ("train", "test") for row in changed.rows(root, split).values()} == {1}


@EDITED
def test_label_keeps_no_prediction_of_an_edited_file(folder, name):
    root = changed.written(folder / "out")
    keys = {"pseudo_labels.teacher": "mine.py:teacher", "depends": ["weights.txt"]}
    refused_and_undone(folder, name, lambda: label(root, keys))
    assert max(row["confidence"] for row in changed.rows(root).values()) == pytest.approx(0.6652, abs=1e-3)


def test_a_model_s_files_are_watched_and_a_copy_of_code_passes(folder):
    photos.write(folder, {"model/variables/data": "old"})
    watched = WatchedFiles.of([f"{folder}/mine.py:tag"], str(folder / "model"), ())
    os.utime(folder / "mine.py", (0, 0))
    photos.write(folder, {"model/__pycache__/layers.pyc": "", "model/.lock": ""})
    watched.check()
    photos.write(folder, {"model/variables/more": "new"})
    with pytest.raises(prebatch.PrebatchError, match="model has changed"):
        watched.check()
