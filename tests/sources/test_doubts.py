"""Where a wrong guess would change the data, the build stops, and each way out that it names works."""

import json

import pandas as pd
import pytest

from beam_jobs.formats.tables import reader
from prebatch.errors import PrebatchError
from tests import tokenizing
from tests.builds import build
from tests.photos import tar
from tests.sources.folders import card, counted, keys_by_split, png, read, zipped
from tests.sources.tables.reading import advised, lines, saved
from transforms import chat_messages


def advice(recipe, folder, **keys):
    with pytest.raises(PrebatchError) as caught:
        read(recipe, folder, **keys)
    return advised(caught.value)


@pytest.mark.parametrize(("form", "bad"), [("jsonl", False), ("csv", False), ("parquet", False), ("jsonl", 0)])
def test_answers_labelled_false(tmp_path, form, bad):
    keys = {"tokenizer": str(tokenizing.write_tokenizer(tmp_path / "tokenizer"))}
    frame = pd.DataFrame({"key": ["good", "bad"], "prompt": "a", "completion": "b", "label": [type(bad)(1), bad]})
    options = {"orient": "records", "lines": True} if form == "jsonl" else {"index": False}
    getattr(frame, f"to_{form.removesuffix('l')}")(file := tmp_path / f"a.{form}", **options)
    dropped = read("documents", file, **keys, **advice("documents", file, **keys))
    assert (dropped.column("key"), dropped.reasons) == (["good"], ["false_label"])
    assert read("documents", file, **keys, false_labels="keep").column("key") == ["good", "bad"]
    assert read("documents", file, **keys, text_column="prompt").column("key") == ["good", "bad"]


@pytest.mark.parametrize(
    ("field", "values", "split"),
    [
        ("is_valid", [False, True], "validation"),
        ("is_test", [0, 1], "test"),
        ("is_test", ["f", "t"], "test"),
        ("is_test", ["", "Y"], "test"),
        ("isTrain", [True, False], "test"),
    ],
)
def test_a_flag_in_a_table(tmp_path, field, values, split):
    saved(tmp_path, {"a.jsonl": lines(*({"key": key, field: one} for key, one in zip("ab", values, strict=True)))})
    assert keys_by_split(read("table", tmp_path, **advice("table", tmp_path))) == {"train": ["a"], split: ["b"]}
    assert keys_by_split(read("table", tmp_path, split_column=None)) == {"train": ["a", "b"]}


@pytest.mark.parametrize("keys", [{}, {"columns": ["x"]}, {"columns": {"is_test": {"type": "bool", "fill": False}}}])
def test_a_flag_that_only_late_rows_have(tmp_path, monkeypatch, keys):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 10)
    rows = [*({"key": key, "x": 1} for key in "abc"), {"key": "d", "x": 1, "is_test": True}, {"key": "e", "x": 1}]
    saved(tmp_path, {"a.jsonl": lines(*rows)})
    while "split_column" not in keys:
        keys = keys | advice("table", tmp_path, **keys)
    assert keys_by_split(read("table", tmp_path, **keys)) == {"train": [*"abce"], "test": ["d"]}


def test_a_flag_that_no_row_has_is_refused(tmp_path):
    saved(tmp_path, {"a.jsonl": lines({"key": "a", "test": False}, {"key": "b", "test": True})})
    with pytest.raises(PrebatchError, match="is_test"):
        read("table", tmp_path, split_column="is_test")


def test_a_row_that_is_not_train_goes_to_no_other_split_than_its_flag_names(tmp_path):
    saved(tmp_path, {"a.csv": "key,is_train,is_valid,is_test\na,1,0,0\nb,0,0,1\nc,0,1,0\n"})
    with pytest.raises(PrebatchError, match="row 4 would be test, but has 1 in column 'is_valid'"):
        read("table", tmp_path, split_column="is_train")


def test_a_second_flag_in_a_samples_json(tmp_path):
    files = {}
    for key, (is_valid, is_test) in zip("abc", [(0, 0), (1, 0), (0, 1)], strict=True):
        files |= {f"{key}.txt": b"x", f"{key}.json": json.dumps({"is_valid": is_valid, "is_test": is_test}).encode()}
    saved(tmp_path, {"0.tar": tar(files)})
    keys = advice("webdataset", tmp_path)
    keys |= advice("webdataset", tmp_path, **keys)
    assert keys_by_split(read("webdataset", tmp_path, **keys)) == {"train": ["a", "c"], "validation": ["b"]}


def test_paths_that_leave_out_their_folder(tmp_path):
    saved(tmp_path, {"train.csv": "image\na.png\n", "train/a.png": png()})
    with pytest.raises(PrebatchError, match=r"there is train/a\.png.*move the table"):
        read("table", tmp_path)
    (tmp_path / "train.csv").rename(tmp_path / "train/train.csv")
    assert len(read("table", tmp_path).column("key")) == 1


def test_flags_that_hold_nothing_out_and_two_that_do(tmp_path):
    saved(tmp_path, {"a.csv": "key,is_valid,is_test\na,True,False\nb,True,False\n"})
    assert keys_by_split(read("table", tmp_path)) == {"train": ["a", "b"]}
    saved(tmp_path, {"a.csv": "key,is_valid,is_test\na,True,False\nb,False,True\n"})
    keys = advice("table", tmp_path)
    keys |= advice("table", tmp_path, **keys)
    assert keys_by_split(read("table", tmp_path, **keys)) == {"validation": ["a"], "train": ["b"]}


@pytest.mark.parametrize(("field", "values"), [("split", ["train", "Test"]), ("is_test", [False, True])])
@pytest.mark.parametrize("keys", [{}, {"columns": {"json": None}}])
def test_a_split_in_a_samples_json(tmp_path, field, values, keys):
    files = {}
    for key, value in zip("ab", values, strict=True):
        files |= {f"{key}.txt": b"x", f"{key}.json": json.dumps({field: value}).encode()}
    saved(tmp_path, {"0.tar": tar(files)})
    keys = keys | advice("webdataset", tmp_path, **keys)
    assert keys_by_split(read("webdataset", tmp_path, **keys)) == {"train": ["a"], "test": ["b"]}
    assert read("webdataset", tmp_path, **keys, splits=["test"]).column("key", "test") == ["b"]
    assert keys_by_split(read("webdataset", tmp_path, split_field=None)) == {"train": ["a", "b"]}


@pytest.mark.parametrize(("count", "is_packed"), [(1, True), (600, True), (1, False)])
def test_a_file_with_no_extension(tmp_path, count, is_packed):
    files = {"LICENSE": b"MIT"} | {f"{number}.txt": b"x" for number in range(count)}
    saved(tmp_path, {"0.tar": tar(files)} if is_packed else files)
    assert not read("webdataset", tmp_path).plan.warnings
    files["photo"] = png()
    saved(tmp_path, {"0.tar": tar(files)} if is_packed else files)
    assert len(read("webdataset", tmp_path, **advice("webdataset", tmp_path)).column("key")) == count


@pytest.mark.parametrize(
    ("recipe", "keys", "files"),
    [
        ("image_folder", {"split_folders": True}, {"train/cat/1.png": png(), "more/cat/2.png": png()}),
        ("table", {}, {"metadata.csv": "file_name\n1.png\n", "1.png": png(), "2.png": png()}),
        ("table", {}, {"metadata.csv": "file_name\n1.png\n", "a.zip": zipped({"1.png": png(), "2.png": png()})}),
        ("table", {}, {"a.zip": zipped({"metadata.csv": "file_name\n1.png\n", "1.png": png(), "2.png": png()})}),
        ("imagenet", {}, {"train/n01440764/1.png": png(), "train/more/2.png": png()}),
        ("imagenet", {}, {"train/n01440764/1.png": png(), "test/n01440764/2.png": png()}),
        ("imagenet", {}, {"train/n01440764/1.png": png(), "train/n01440764/2": png()}),
    ],
)
def test_photos_that_would_be_left_out(tmp_path, recipe, keys, files):
    assert advice(recipe, saved(tmp_path, files), **keys) == {"unread": "skip"}
    assert len(read(recipe, tmp_path, **keys, unread="skip").column("key")) == 1


@pytest.mark.parametrize("text", ["Fine,pos\nAwful,neg\nGood,pos\n", "a.dat,x\nb.dat,y\nc.dat,z\n"])
def test_a_first_row_that_is_data(tmp_path, text):
    saved(tmp_path, {"a.csv": text})
    cells = [line.partition(",")[0] for line in text.splitlines()]
    assert read("table", tmp_path, **advice("table", tmp_path)).column("column1") == cells
    assert read("table", tmp_path, header=True).column(cells[0].lower()) == cells[1:]


@pytest.mark.parametrize("text", ["text,kind\na,kind\nb,x\n", "city,land\nland,a\nb,c\n"])
def test_a_header_that_is_beyond_doubt(tmp_path, text):
    assert len(read("table", saved(tmp_path, {"a.csv": text})).column("key")) == 2


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": "key,is_valid\na,False\nb,True\n", "test.csv": "key,is_valid\nc,False\n"},
        {"train.csv": "key,set\na,train\nb,val\n", "test.csv": "key,set\nc,test\n"},
        {"metadata.csv": "file_name,key,is_valid\ntrain/1.png,a,0\ntrain/2.png,b,1\ntest/3.png,c,0\n"}
        | dict.fromkeys(["train/1.png", "train/2.png", "test/3.png"], png()),
    ],
)
def test_rows_held_out_of_train_beside_a_test_split(tmp_path, files):
    keys = advice("table", saved(tmp_path, files))
    assert keys_by_split(read("table", tmp_path, **keys)) == {"train": ["a"], "validation": ["b"], "test": ["c"]}
    assert keys_by_split(read("table", tmp_path, split_column=None)) == {"train": ["a", "b"], "test": ["c"]}


@pytest.mark.parametrize(("column", "values"), [("is_valid", ["no", "yes"]), ("split", ["train", "val"])])
def test_a_test_file_needs_no_column_of_splits(tmp_path, column, values):
    saved(tmp_path, {"train.csv": f"key,{column}\na,{values[0]}\nb,{values[1]}\n", "test.csv": "key,x\nc,1\n"})
    result = read("table", tmp_path, split_column=column, columns=[])
    assert keys_by_split(result) == {"train": ["a"], "validation": ["b"], "test": ["c"]}


def test_a_flag_beside_a_column_of_splits(tmp_path):
    saved(tmp_path, {"a.csv": "key,split,is_valid\na,train,0\nb,train,1\nc,test,1\n"})
    assert keys_by_split(read("table", tmp_path, **advice("table", tmp_path))) == {"train": ["a", "b"], "test": ["c"]}


def test_points_that_may_set_off_thousands(tmp_path):
    saved(tmp_path, {"a.csv": "n\n1.200\n35\n"})
    assert read("table", tmp_path, **advice("table", tmp_path)).column("n") == [1.2, 35]
    assert advice("table", tmp_path, columns={"n": {"type": "int64"}}) == advice("table", tmp_path)
    for name, text in {"b.csv": "n\n1.200\n3500\n", "c.jsonl": '{"n": 1.200}\n{"n": 35}\n'}.items():
        assert read("table", saved(tmp_path, {name: text}) / name).column("n")[0] == 1.2


@pytest.mark.parametrize("odd", ['{"a": 1, "a": 2}', '{"a": 1, "b": [{"c": 1, "c": 2}]}'])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_key_with_two_values_makes_one_bad_row(tmp_path, odd, name):
    records = ['{"a": 3}', odd, '{"a": 4, "a": 4}']
    saved(tmp_path, {name: "\n".join(records) if name == "a.jsonl" else f"[{','.join(records)}]"})
    result = read("table", tmp_path)
    assert (result.column("a"), ["two values" in reason for reason in result.reasons]) == ([3, 4], [True])


def test_a_key_with_two_values_in_a_sample_or_a_conversation(tmp_path):
    saved(tmp_path, {"0.tar": tar({"a.json": b'{"x": 1}', "b.json": b'{"x": 1, "x": 2}'})})
    result = read("webdataset", tmp_path, columns={"x": "json.x"})
    assert (result.column("x"), "two values" in result.reasons[0]) == ([1], True)
    with pytest.raises(PrebatchError, match="'content' two values"):
        chat_messages.parse('[{"role": "user", "content": "a", "content": "b"}]')


def test_storing_one_kind_of_member_does_not_leave_out_another(tmp_path):
    saved(tmp_path, {"0.tar": tar({"a.txt": b"a", "a.flac": b"b", "a.wav": b"c"})})
    columns = advice("webdataset", tmp_path)["columns"]
    columns |= advice("webdataset", tmp_path, columns=columns)["columns"]
    assert read("webdataset", tmp_path, columns=columns).column("wav") == [b"c"]


def test_rows_that_name_their_splits_are_counted_together(tmp_path):
    readme = card({"data_files": "a.csv"}, dataset_info=counted(train=3))
    saved(tmp_path, {"README.md": readme, "a.csv": "x,fold\n1,train\n2,test\n"})
    with pytest.raises(PrebatchError, match="has 2 records, but the dataset's README says 3"):
        build("table", tmp_path, tmp_path / "built", split_column="fold")


def test_words_for_each_box_are_not_left_behind_by_a_crop(tmp_path):
    row = {"file_name": "a.png", "objects": {"bbox": [[1, 1, 2, 2]], "name": ["cat"]}}
    folder = saved(tmp_path / "raw", {"a.png": png(), "metadata.jsonl": lines(row)})
    keys = {"preprocess": "central_crop(1)", "roles": {"boxes": "boxes"}}
    with pytest.raises(PrebatchError, match="would keep their items") as caught:
        build("table", folder, tmp_path / "built", **keys)
    keys["roles"] |= advised(caught.value)["roles"]
    assert build("table", folder, tmp_path / "built", **keys).splits["train"].examples == 1


def test_an_own_column_is_not_replaced_by_that_of_predictions(tmp_path):
    saved(tmp_path, {"a.csv": "key,label,confidence\na,0,7\n", "b.csv": "key,label\na,0\n"})
    with pytest.raises(PrebatchError, match="own column 'confidence'"):
        build("table", tmp_path / "a.csv", tmp_path / "built", pseudo_labels={"table": tmp_path / "b.csv"})
