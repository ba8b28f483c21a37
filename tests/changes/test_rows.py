"""Adding, annotating and removing rows, also in datasets that 2116655 wrote."""

import itertools
import json
import pathlib
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prebatch
from beam_jobs.changes.annotating import annotate
from beam_jobs.changes.appending import append
from beam_jobs.changes.compacting import compact
from beam_jobs.changes.labelling import label
from beam_jobs.changes.removing import remove
from prebatch.errors import PrebatchError
from prebatch.table import identities
from tests import photos
from tests.builds import build
from tests.changes import changed
from tests.changes.changed import rows
from tests.release.cases import BUILDS
from tests.stores import served, store  # noqa: F401


def everything(root, version=None):
    return {name: rows(root, name, version) for name in prebatch.open(root, version=version).manifest.splits}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(BUILDS.keys() - {"original"}))
def test_released_datasets_change_in_place(tmp_path, name):
    root = changed.released(name, tmp_path)
    before, fingerprint = everything(root), prebatch.open(root).fingerprint
    gone = {next(iter(found)) for split, found in before.items() if len(found) > 3}
    keys = sorted({key for found in before.values() for key in found})
    remove(root, gone, splits=list(before))
    annotate(
        root,
        changed.table(tmp_path / "t.csv", ({"key": key, "rank": n} for n, key in enumerate(keys))),
        splits=list(before),
    )
    expected = {
        split: {key: {**row, "rank": keys.index(key)} for key, row in found.items() if key not in gone}
        for split, found in before.items()
    }
    np.testing.assert_equal(everything(root), expected)
    np.testing.assert_equal(everything(root, 1), before)
    assert prebatch.open(root, version=1).fingerprint == fingerprint
    manifest = compact(root).manifest
    np.testing.assert_equal(everything(root), expected)
    assert changed.files(root).keys() == {"manifest.json", *manifest.files}
    prebatch.open(root).verify()


def test_a_higher_threshold_on_released_pseudo_labels_needs_no_table(tmp_path):
    root = changed.released("pseudo_labels", tmp_path)
    before = everything(root)
    manifest, _, warnings = label(root, {"pseudo_labels.min_confidence": 0.8})
    expected = {
        split: {key: row for key, row in found.items() if row["confidence"] >= np.float32(0.8)}
        for split, found in before.items()
    }
    assert everything(root) == expected != before
    assert "cannot return" in warnings[0]
    assert "train_labelled" in manifest.splits["train_labelled"].shards[0]


@pytest.mark.slow
def test_append_to_released_photos(tmp_path):
    root = changed.released("jpeg", tmp_path)
    before, stored = rows(root), changed.files(root)
    for files, keys, message in (
        ({"c/new.jpg": photos.jpeg(1)}, {}, "'c' is not listed in the classes of the dataset"),
        ({"b/1.jpg": photos.jpeg(1)}, {}, "Duplicate key 'b/1.jpg'"),
        ({"b/new.jpg": photos.jpeg(1)}, {"preprocess": "resize(9)"}, r"'image' is uint8 \[8,8,3\]"),
    ):
        with pytest.raises(PrebatchError, match=message):
            append(root, photos.write(tmp_path / f"raw{len(message)}", files), keys)
        assert {path: data for path, data in changed.files(root).items() if "_staging" not in path} == stored

    remove(root, ["b/3.jpg"])
    raw = photos.write(tmp_path / "raw", {"b/1.jpg": b"never decoded", "b/3.jpg": b"", "b/new.jpg": photos.jpeg(2)})
    append(root, raw, skip_stored=True)
    after = rows(root)
    assert after.pop("b/new.jpg")["label"] == 1
    assert after == {key: row for key, row in before.items() if key != "b/3.jpg"}
    assert not append(root, raw, skip_stored=True).is_changed
    classes = changed.listing(tmp_path / "classes.txt", "abc")
    assert append(
        root, photos.write(tmp_path / "c", {"c/new.jpg": photos.jpeg(3)}), {"classes": classes}
    ).manifest.classes == list("abc")
    assert rows(root)["c/new.jpg"]["label"] == 2


@pytest.mark.slow
def test_append_and_compact_give_the_build_of_all_rows(tmp_path):
    lines = [{"key": f"k{n}", "label": changed.CLASSES[n % 3], "x": n + 0.5} for n in range(60)]
    keys = {"holdout": 0.25, "stored_batch": 8}
    whole = build("table", changed.table(tmp_path / "all.csv", lines), tmp_path / "whole", **keys)
    build("table", changed.table(tmp_path / "first.csv", lines[:50]), tmp_path / "ds", **keys)
    appended = append(tmp_path / "ds", tmp_path / "all.csv", skip_stored=True).manifest
    assert appended.format_version == 1
    assert everything(tmp_path / "ds") == everything(tmp_path / "whole")
    assert {name: (one.read, one.labels) for name, one in appended.splits.items()} == {
        name: (one.read, one.labels) for name, one in whole.splits.items()
    }
    assert compact(tmp_path / "ds").manifest.fingerprint == whole.fingerprint


def test_annotate_with_lists_text_and_one_split(tmp_path):
    root = changed.written(tmp_path / "ds")
    keys = [f"r{n}" for n in range(40)]
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(np.arange(80, dtype="f4")), 2)
    columns = {"key": keys, "vector": vectors, "ids": [list(range(n % 4)) for n in range(40)], "x": keys}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    annotate(root, tmp_path / "t.parquet", {"columns": {"...": None, "x": {"type": "string"}}}, splits=["train"])
    assert rows(root)["r7"] == {"key": "r7", "label": 1, "vector": [14, 15], "ids": [0, 1, 2], "x": "r7"}
    assert rows(root, "test")["r1000"] == {"key": "r1000", "label": 1, "x": 1000}
    assert not annotate(root, tmp_path / "t.parquet").is_changed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("key,new\nr1,1\n", "no value in the column 'new'"),
        ("key,x\nr1,1\nr1,2\n", "Duplicate key 'r1'"),
        ("key,x\nnobody,1\n", "matches no row"),
        ("key,label\nr1,dog\n", "not one of the classes"),
        ("key,x\nr1,far\n", "is float32, but the table's value for 'r1' is string"),
        ("key,x\nr1,\nr2,1\n", "'x'"),
        ("name,x\nr1,1\n", "key"),
        ("key\nr1\n", "at least one more"),
    ],
)
def test_a_table_that_is_refused_changes_nothing(tmp_path, text, message):
    root = changed.written(tmp_path / "ds")
    (tmp_path / "t.csv").write_text(text)
    before = changed.files(root)
    with pytest.raises(PrebatchError, match=message):
        annotate(root, tmp_path / "t.csv")
    assert changed.files(root) == before


def test_a_running_loop_is_undisturbed(tmp_path):
    root = changed.written(tmp_path / "ds")
    loop = prebatch.open(root).train(8, columns=["key"])
    seen = list(next(loop)["key"])
    remove(root, [f"r{n}" for n in range(30)])
    label(root, {"pseudo_labels.teacher": changed.teacher})
    assert sorted([*seen, *(key for batch in itertools.islice(loop, 9) for key in batch["key"])]) == sorted(
        2 * [f"r{n}" for n in range(40)]
    )


@pytest.mark.slow
def test_changes_on_a_store(store, tmp_path):  # noqa: F811
    url = store.upload(changed.written(tmp_path / "ds"))
    if url.startswith("http"):
        with pytest.raises(PrebatchError, match="can only be read"):
            remove(url, ["r1"])
        return
    label(url, {"pseudo_labels.teacher": changed.teacher, "pseudo_labels.min_confidence": 0.6})
    remove(url, ["r3"])
    append(url, changed.table(tmp_path / "more.csv", [{"key": "r45", "x": 45, "label": "ant"}]))
    expected = {f"r{n}" for n in (*range(40), 45) if n != 3 and max(changed.opinion(n)) >= 0.6}
    assert rows(url).keys() == expected
    manifest = compact(url).manifest
    assert rows(url).keys() == expected
    assert len(prebatch.storage.walk(url)) == len(manifest.files) + 1


@pytest.mark.slow
def test_the_released_reader_opens_format_1_and_refuses_format_2_by_name(tmp_path):
    repository = pathlib.Path(__file__).parents[2]
    if subprocess.run(["git", "cat-file", "-e", "2116655"], cwd=repository, capture_output=True).returncode:
        pytest.skip("the history with 2116655 is absent")
    archive = subprocess.run(["git", "archive", "2116655", "prebatch"], cwd=repository, capture_output=True, check=True)
    subprocess.run(["tar", "x"], cwd=tmp_path, input=archive.stdout, check=True)
    raw = changed.table(tmp_path / "raw.csv", ({"key": f"r{n}", "x": n, "label": n % 3} for n in range(40)))
    build("table", raw, tmp_path / "plain")
    for name in ("changed", "compacted"):
        remove(changed.written(tmp_path / name), ["r1"])
    compact(tmp_path / "compacted")
    script = """
import json, prebatch
for name in ("plain", "changed", "compacted"):
    try:
        ds = prebatch.open(name)
        ds.verify()
        print(json.dumps([key for batch in ds.eval(1, columns=["key"]) for key in batch["key"]]))
    except prebatch.PrebatchError as error:
        print(json.dumps(str(error)))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True, env={})
    plain, refusal, compacted = map(json.loads, done.stdout.splitlines())
    assert (plain, compacted) == (list(rows(tmp_path / "plain")), list(rows(tmp_path / "compacted")))
    assert "format version 2" in refusal
    assert "Upgrade prebatch" in refusal


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(BUILDS))
def test_the_input_of_a_released_dataset_restores_a_row_that_is_gone(tmp_path, monkeypatch, name):
    """Each kind of recipe, as 2116655 stored it, must still make the same rows."""
    root, raw = changed.released(name, tmp_path), changed.RELEASED / "raw"
    _, input, keys = BUILDS[name]
    files = {key: raw / keys[key] for key in ("validation_labels", "labelled", "pseudo_labels.table") if key in keys}
    before = prebatch.open(root).to_arrow().read_all().sort_by("key")
    counts = {split: one.examples for split, one in prebatch.open(root).manifest.splits.items()}
    remove(root, [before["key"][0].as_py()], splits=list(counts))
    monkeypatch.setattr(identities, "erase", lambda *_: None)
    compact(root)
    manifest = append(root, raw / input, files, skip_stored=True).manifest
    after = prebatch.open(root).to_arrow().read_all().sort_by("key")
    assert {split: one.examples for split, one in manifest.splits.items()} == counts
    narrow = [column for column in before.column_names if column != "image"]
    assert after.select(narrow).equals(before.select(narrow))
    if name == "scenes":  # Now all that is not stored is filtered.
        assert not append(root, raw / input, skip_stored=True).is_changed


@pytest.mark.parametrize("has_recipe", [True, False])
def test_an_unknown_class_in_a_table_names_the_key_that_adds_it(tmp_path, has_recipe):
    root, new, classes = tmp_path / "built", tmp_path / "new.csv", tmp_path / "classes.txt"
    if has_recipe:
        (tmp_path / "old.csv").write_text("key,label\na,cat\nb,dog\n")
        build("table", tmp_path / "old.csv", root)
    else:
        prebatch.write([{"key": "a", "label": 0}, {"key": "b", "label": 1}], root, classes=["cat", "dog"])
    new.write_text("key,label\nc,ant\n")
    with pytest.raises(PrebatchError, match="--set classes=FILE") as caught:
        append(root, new)
    assert "--set max_bad" not in str(caught.value)
    classes.write_text("cat\ndog\nant\n")
    append(root, new, overrides={"classes": str(classes)})
    assert prebatch.open(root).manifest.classes == ["cat", "dog", "ant"]
    assert rows(root, "train")["c"]["label"] == 2
