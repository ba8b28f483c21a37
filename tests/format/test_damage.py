"""No change to a dataset's files goes unnoticed."""

import dataclasses
import pathlib
import random
import shutil

import numpy as np
import pytest

import prebatch
from prebatch.format import manifest
from prebatch.reader import mapped
from tests.datasets import numbered, write_dataset

COUNT = 30


@pytest.fixture(params=["two cores", "many cores, and little memory"])
def root(tmp_path, request, monkeypatch):
    """The reader loads stored batches in another way on each kind of machine."""
    monkeypatch.setattr(mapped, "_CORES", 2 if request.param == "two cores" else 8)
    monkeypatch.setattr(mapped, "_CACHEABLE_SHARE", 0.5 if request.param == "two cores" else 0)
    return pathlib.Path(write_dataset(tmp_path / "dataset", {"train": numbered(COUNT)}))


def assert_caught(root, *files):
    """`verify` names a damaged file; the reader does too, or else delivers only right values."""

    def names_a_file(error):
        return any(file.name in str(error) for file in files)

    with pytest.raises(prebatch.CorruptDataError) as caught:
        prebatch.open(root).verify()
    assert names_a_file(caught.value)
    expected, seen = numbered(COUNT), 0
    try:
        for batch in prebatch.open(root).eval(5, columns=list(expected)):
            for name, values in expected.items():
                np.testing.assert_array_equal(batch[name], values[seen : seen + 5])
            seen += 5
    except prebatch.CorruptDataError as error:
        assert names_a_file(error)
    else:
        assert seen == COUNT


def files_of(root):
    return sorted(path for path in root.rglob("*") if path.is_file())


@pytest.mark.slow
def test_flipping_truncating_extending_or_deleting_any_file(root):
    rng = random.Random(0)
    for file in files_of(root):
        good = file.read_bytes()
        places = [0, len(good) - 1, *rng.sample(range(len(good)), 40)]
        flipped = [good[:i] + bytes([good[i] ^ 1 << rng.randrange(8)]) + good[i + 1 :] for i in places]
        for bad in [*flipped, b"", good[:-1], good[: len(good) // 2], good + b"\n"]:
            file.write_bytes(bad)
            assert_caught(root, file)
        file.unlink()
        assert_caught(root, file)
        file.write_bytes(good)
    prebatch.open(root).verify()


def test_swapping_two_shards_of_one_size(root):
    a, b = sorted(root.rglob("*.arrow"))[:2]
    first, second = a.read_bytes(), b.read_bytes()
    a.write_bytes(second)
    b.write_bytes(first)
    assert_caught(root, a, b)


def test_damage_between_two_loops_of_one_dataset(root):
    ds = prebatch.open(root)
    list(ds.eval(5))
    shard = min(root.rglob("*.arrow"))
    replacement = root / "replacement"
    replacement.write_bytes(shard.read_bytes().replace(b"row-1-", b"row-9-"))
    replacement.replace(shard)
    loop = ds.train(COUNT)
    for _ in range(2):
        with pytest.raises(prebatch.CorruptDataError, match=shard.name):
            next(loop)


def test_stray_files_and_a_move_change_nothing(root, tmp_path):
    shutil.copy(min(root.rglob("*.arrow")), root / "data" / "test" / "train-99999.arrow")
    (root / ".DS_Store").write_bytes(b"x")
    ds = prebatch.open(root.rename(tmp_path / "moved here"))
    ds.verify()
    assert np.concatenate([batch["label"] for batch in ds.eval(5)]).tolist() == list(range(COUNT))


def test_a_newer_format_is_refused_by_name(root):
    manifest.write(str(root), dataclasses.replace(manifest.read(str(root)), format_version=99))
    with pytest.raises(prebatch.PrebatchError, match=r"format version 99.*Upgrade"):
        prebatch.open(root)


@pytest.mark.parametrize("path", ["../outside", "/etc/hostname", "data/../../outside", "file:///x"])
def test_manifest_paths_stay_inside_the_dataset(root, path):
    good = manifest.read(str(root))
    manifest.write(str(root), dataclasses.replace(good, files={**good.files, path: manifest.StoredFile(1, "0")}))
    with pytest.raises(prebatch.CorruptDataError, match="not inside"):
        prebatch.open(root)


def test_a_manifest_cannot_make_the_reader_copy_from_outside_a_shard(root):
    good = manifest.read(str(root))
    split = good.splits["train"]
    wider = dataclasses.replace(split, columns={**split.columns, "image": prebatch.Column("uint8", (9999,))})
    manifest.write(str(root), dataclasses.replace(good, splits={"train": wider}))
    with pytest.raises(prebatch.CorruptDataError, match="does not agree"):
        prebatch.open(root)
