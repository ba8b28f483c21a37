import pytest

from beam_jobs import inputs
from beam_jobs.sources.text.text_lines import TextLines
from prebatch.errors import InputError, UsageError


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("line\n")


def found(folder, input=""):
    files = inputs.find_files(str(folder / input))
    return [inputs.relative(file.url, inputs.root_of(str(folder / input))) for file in files]


def splits(folder, input="", **keys):
    return {unit.where["name"]: unit.where["split"] for unit in TextLines(**keys).plan(str(folder / input)).units}


def test_folders_globs_and_files_skip_clutter(tmp_path):
    folder = tmp_path / ".cache" / "data [1]"
    make(folder, "b", "sub/a.x", "._b", ".git/c", "__MACOSX/sub/a.x", "_SUCCESS", "sub/Thumbs.db")
    assert found(folder) == ["b", "sub/a.x"]
    assert found(folder, "._b") == ["._b"]
    folder = folder.rename(tmp_path / "plain")
    assert found(folder, "**/*.x") == ["sub/a.x"]
    assert found(folder, "sub/*.y") == []
    with pytest.raises(InputError, match="absent does not exist"):
        found(folder, "absent")


@pytest.mark.parametrize("spec", ["part@2", "part@2.gz", "part@*"])
def test_shard_specs(tmp_path, spec):
    make(tmp_path, "part-00000-of-00002.gz", "part-00001-of-00002.gz", "part-two-00000-of-00002.gz")
    assert found(tmp_path, spec) == ["part-00000-of-00002.gz", "part-00001-of-00002.gz"]
    with pytest.raises(InputError, match="part-00000-of-00003"):
        found(tmp_path, "part@3")


@pytest.mark.parametrize("input", ["", "part@4", "part-*", "part-0000[0-2]*"])
def test_a_missing_shard_is_named(tmp_path, input):
    make(tmp_path, *(f"part-0000{index}-of-00004" for index in (0, 1, 3)))
    with pytest.raises(InputError, match=r"3 of 4: part-00002-of-00004|2 of 4: part-00002-of-00004"):
        found(tmp_path, input)


def test_shards_may_be_chosen_on_purpose_or_count_from_one(tmp_path):
    make(tmp_path, *(f"part-0000{index}-of-00004" for index in (0, 1, 3)), "one/a-1-of-2", "one/a-2-of-2")
    assert len(found(tmp_path, "part-0000[01]-*")) == 2
    assert len(found(tmp_path, "part-00003-of-00004")) == 1
    assert len(found(tmp_path, "one")) == 2


def test_a_shard_spec_refuses_two_copies(tmp_path):
    make(tmp_path, "part-00000-of-00001", "part-00000-of-00001.gz")
    with pytest.raises(InputError, match="several endings"):
        found(tmp_path, "part@1")


def test_splits_follow_names_below_the_input(tmp_path):
    folder = tmp_path / "test"
    make(folder, "wiki.Train.txt", "dev_0.txt", "test/train_like.txt", "training/latest.txt", "README.md")
    assert splits(folder) == {
        "wiki.Train.txt": "train",
        "dev_0.txt": "validation",
        "test/train_like.txt": "test",
        "training/latest.txt": "train",
    }


def test_unnamed_files_train_only_where_no_file_is_named_train(tmp_path):
    make(tmp_path, "data_batch_1", "test_batch")
    assert splits(tmp_path) == {"data_batch_1": "train", "test_batch": "test"}
    make(tmp_path, "train")
    with pytest.raises(InputError, match=r"which split .*data_batch_1"):
        splits(tmp_path)


def test_splits_by_pattern(tmp_path):
    make(tmp_path, "a-00000-of-00001", "b1", "b2", "unused")
    assert splits(tmp_path, files={"train": "a@1", "holdout": ["b1", "b[2]"]}) == {
        "a-00000-of-00001": "train",
        "b1": "holdout",
        "b2": "holdout",
    }
    with pytest.raises(UsageError, match="b1 matches both"):
        splits(tmp_path, files={"train": "*", "test": "b1"})
    with pytest.raises(InputError, match=r"files\.test"):
        splits(tmp_path, files={"train": "b*", "test": "c*"})
