"""`derive` and `select`: values are those that NumPy gives for the same rows, and never stale."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import prebatch
from beam_jobs import cli
from beam_jobs.changes.annotating import annotate
from beam_jobs.changes.appending import append
from beam_jobs.changes.compacting import compact
from beam_jobs.changes.deriving import derive
from beam_jobs.changes.labelling import label
from beam_jobs.changes.removing import remove
from beam_jobs.changes.selecting import select
from prebatch.errors import PrebatchError, UsageError
from prebatch.table import probes, ranges
from tests.changes import changed
from tests.changes.changed import calls, example, rows, table

weights = {"scale": 2.0, "fails_after": None}


def scaled():
    scale = weights["scale"]

    def outputs(batch):
        if weights["fails_after"] is not None and len(calls) >= weights["fails_after"]:
            raise RuntimeError("The machine was taken away.")
        calls.extend(batch["key"])
        return {"score": batch["x"] * scale, "vector": np.outer(batch["x"], [1, scale]).astype(np.float16)}

    return outputs


def doubled():
    return lambda batch: {"twice": batch["score"] * 2}


def of_every_type():
    return lambda batch: {
        "word": [f"w{x:.0f}" for x in batch["x"]],
        "is_odd": batch["x"] % 2 == 1,
        "steps": [prebatch.Ragged(np.arange(int(x) % 3)) for x in batch["x"]],
        "grid": np.ones((len(batch["x"]), 2, 3), np.uint8),
    }


def is_cat():
    return lambda batch: {"is_cat": batch["label"] == 2}


def sampled():
    generator = np.random.default_rng()
    return lambda batch: {"latent": batch["x"][:, None] + generator.normal(0, 0.1, (len(batch["x"]), 16))}


def mean_pixel():
    return lambda batch: {
        "mean": batch["image"].mean(axis=(1, 2, 3)),
        "side": [batch["image"].shape[1]] * len(batch["key"]),
    }


def named(function):
    return f"{__name__}:{function.__name__}"


def column(root, name, split="train"):
    return {key: row[name] for key, row in rows(root, split).items()}


@pytest.fixture
def root(tmp_path):
    calls.clear()
    weights.update(scale=2.0, fails_after=None)
    return changed.written(tmp_path / "ds")


def test_each_entry_becomes_a_column_of_its_own_type(root):
    derive(root, named(scaled))
    derive(root, named(of_every_type), {"reads": ["x"], "batch_size": 7})
    made = {"score": 14, "vector": [7, 14], "word": "w7", "is_odd": True, "steps": [0], "grid": [[1] * 3] * 2}
    assert rows(root)["r7"] == {"key": "r7", "x": 7, "label": 1, **made}
    assert column(root, "score", "test") == {f"r{n}": 2 * n for n in range(1000, 1007)}
    assert str(prebatch.open(root).spec["vector"]) == "float16 [2]"
    assert not derive(root, named(scaled)).is_changed
    before = rows(root)
    assert compact(root).manifest.format_version == 1
    assert rows(root) == before


@pytest.mark.slow
def test_only_new_and_changed_rows_are_computed_again_and_all_that_follows(root, tmp_path):
    derive(root, named(scaled))
    derive(root, named(doubled))
    select(root, "twice < 100", splits=["train"])
    calls.clear()
    annotate(root, pd.DataFrame({"key": ["r1", "r30"], "x": [50.0, 3.0]}))
    append(root, table(tmp_path / "new.csv", [example(41) | {"x": 4}, example(42)]))
    values = {f"r{n}": n for n in range(40)} | {"r1": 50, "r30": 3, "r41": 4, "r42": 42}
    assert column(root, "twice") == {key: 4 * x for key, x in values.items() if x < 25}
    assert len(calls) == 4 + 2 * probes.ROWS
    calls.clear()
    annotate(root, pa.table({"key": ["r2"], "label": ["ant"]}))
    select(root, None)
    assert not calls
    assert column(root, "twice") == {key: 4 * x for key, x in values.items()}


@pytest.mark.slow
def test_other_weights_are_refused_until_they_have_made_every_row(root, tmp_path):
    derive(root, named(scaled))
    derive(root, named(doubled))
    weights["scale"] = 2.01
    new = table(tmp_path / "new.csv", [example(40)])
    with pytest.raises(UsageError, match=r"prebatch derive DIR --function tests\.changes\.test_derive:scaled"):
        append(root, new)
    with pytest.raises(UsageError, match="two models"):
        derive(root, named(scaled), splits=["train"])
    derive(root, named(scaled))
    append(root, new)
    assert column(root, "twice") == pytest.approx({f"r{n}": 4.02 * n for n in range(41)})


@pytest.mark.slow
def test_a_model_that_draws_at_random_is_still_the_same(root, tmp_path):
    derive(root, named(sampled))
    before = column(root, "latent")
    append(root, table(tmp_path / "new.csv", [example(40)]))
    assert column(root, "latent") == before | {"r40": pytest.approx([40] * 16, abs=1)}


def test_a_column_from_labels_follows_the_teacher(root):
    derive(root, named(is_cat))
    label(root, {"pseudo_labels.teacher": changed.other_teacher})
    assert column(root, "is_cat") == {f"r{n}": np.argmax(changed.opinion(n, 1)) == 2 for n in range(40)}


@pytest.mark.parametrize("scale", [2.0, 3.0])
def test_a_failed_run_goes_on_unless_the_weights_have_changed(root, monkeypatch, scale):
    monkeypatch.setattr(ranges, "LEAST_TASK_ROWS", 8)
    weights["fails_after"] = probes.ROWS + 32
    with pytest.raises(RuntimeError, match="taken away"):
        derive(root, named(scaled))
    calls.clear()
    weights.update(scale=scale, fails_after=None)
    manifest = derive(root, named(scaled)).manifest
    assert column(root, "score") == {f"r{n}": scale * n for n in range(40)}
    assert (len(calls) < 47) == (scale == 2)
    assert changed.files(root).keys() == {"manifest.json", *manifest.files}
    remove(root, ["r3"])
    after = annotate(root, pa.table({"key": ["r5"], "x": [0.5]})).manifest
    assert len([path for path in after.files.keys() - manifest.files.keys() if "derived-" in path]) == 1
    assert column(root, "score") == {f"r{n}": scale * n for n in range(40) if n != 3} | {"r5": scale / 2}


def test_ops_run_before_the_function(tmp_path):
    photos = [{"key": n, "image": np.full((8, 8, 3), 51 * n, np.uint8)} for n in range(5)]
    prebatch.write(photos, tmp_path / "ds", show_progress=False)
    derive(tmp_path / "ds", named(mean_pixel), {"online": "resize(4)|0_to_1", "reads": "image"})
    assert column(tmp_path / "ds", "mean") == pytest.approx({str(n): n / 5 for n in range(5)})
    assert set(column(tmp_path / "ds", "side").values()) == {4}


def giving():
    return weights["gives"]


@pytest.mark.parametrize(
    ("gives", "message"),
    [
        (lambda batch: batch["x"], "must give a dict"),
        (lambda batch: {"y": batch["x"][:1]}, "a value for each row"),
        (lambda batch: {"x": batch["x"]}, "not its own"),
        (lambda batch: {"label": batch["x"]}, "prebatch label"),
        (lambda batch: {"y": np.zeros((len(batch["x"]),) * 2)}, "the same type and shape"),
    ],
)
def test_a_wrong_result_is_refused(root, gives, message):
    weights["gives"] = gives
    with pytest.raises(PrebatchError, match=message):
        derive(root, named(giving))
    assert prebatch.open(root).version == 1


def test_a_table_cannot_replace_a_derived_column(root):
    derive(root, named(scaled))
    with pytest.raises(UsageError, match="is derived from x"):
        annotate(root, pa.table({"key": ["r1"], "score": [1.0]}))


def test_compact_keeps_hidden_rows_unless_told_and_dropped_lists_them(root, capsys):
    def listed():
        capsys.readouterr()
        assert cli.main(["dropped", str(root), "--json"]) == 0
        return {(one["key"], one["reason"], one["is_hidden"]) for one in json.loads(capsys.readouterr().out)}

    assert cli.main(["select", str(root), "--where", 'x >= 3 and label != "cat"', "--split", "train"]) == 0
    left_out = {f"r{n}" for n in range(40) if n < 3 or n % 3 == 2}
    assert compact(root).manifest.format_version == 1
    assert listed() == {(key, "not_selected", True) for key in left_out}
    assert cli.main(["select", str(root), "--all"]) == 0
    assert len(rows(root)) == 40
    select(root, "x >= 3")
    split = compact(root, drop_hidden=True).manifest.splits["train"]
    assert (split.read, split.examples, split.filtered) == (40, 37, {"not_selected": 3})
    assert listed() == {(f"r{n}", "not_selected", False) for n in range(3)}


@pytest.mark.slow
def test_derive_on_a_beam_runner(root):
    assert cli.main(["derive", str(root), "--function", named(scaled), "--", "--direct_num_workers=2"]) == 0
    assert column(root, "score") == {f"r{n}": 2 * n for n in range(40)}


def weighed():
    return lambda batch: {"weighed": batch["x"] * batch.get("weight", 1.0)}


def weighed_if_there():
    return lambda batch: {"weighed": batch["x"] * (batch["weight"] if "weight" in batch else 1.0)}  # noqa: SIM401


def three():
    return lambda batch: {"weight": np.full(len(batch["key"]), 3, np.float32)}


def labelled_if_large():
    return lambda batch: {"y": batch["x"] + (batch.get("label", 0) if 99 in batch["x"] else 0)}


@pytest.mark.parametrize("function", [weighed, weighed_if_there])
def test_a_column_that_was_asked_for_in_vain_is_used_once_it_is_added(tmp_path, function):
    root = changed.written(tmp_path / "ds", 4)
    derive(root, named(function))
    if function is weighed:
        annotate(root, pa.table({"key": [f"r{n}" for n in range(4)], "weight": np.full(4, 3, np.float32)}))
    else:
        derive(root, named(three))
    assert column(root, "weighed") == {f"r{n}": 3 * n for n in range(4)}


def test_a_stored_column_is_not_withheld_from_a_function_that_comes_to_ask_for_it(tmp_path):
    root = changed.written(tmp_path / "ds", 4)
    derive(root, named(labelled_if_large))
    with pytest.raises(UsageError, match=r"--set reads=\[x,label\]"):
        annotate(root, pa.table({"key": ["r1"], "x": [99]}))
