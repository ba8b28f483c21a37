import pytest

from beam_jobs.formats import writers
from beam_jobs.sources.advice import other_recipe
from tests.photos import tar, write

SAMPLES = tar({"1.jpg": b"", "1.txt": b""})


@pytest.mark.parametrize(
    ("files", "recipe"),
    [
        ({"data/train-00000-of-00002.parquet": b"", "README.md": b"", "banner.png": b""}, "table"),
        ({"a.jsonl.zst": b""}, "table"),
        ({"00000.tar": SAMPLES, "00000.parquet": b"", "00000_stats.json": b""}, "webdataset"),
        ({"1.jpg": b"", "1.txt": b""}, "webdataset"),
        ({"1.jpg": b"", "metadata.csv": b""}, "table"),
        ({"a.tar": tar({"cat/1.jpg": b"", "dog/1.jpg": b""})}, "image_folder"),
        ({"cat/1.jpg": b"", "labels.txt": b""}, "image_folder"),
        ({"train.tar": tar({"n01440764.tar": SAMPLES})}, "imagenet"),
        ({"1.0.0/features.json": b"", "1.0.0/dataset_info.json": b""}, "tfds"),
        ({"book.txt": b""}, "text_lines"),
    ],
)
def test_names_the_recipe_unless_it_is_the_one_that_failed(tmp_path, files, recipe):
    assert f"the `{recipe}` recipe" in other_recipe(str(write(tmp_path, files)), "fixed_length")
    assert other_recipe(str(tmp_path), recipe) is None


@pytest.mark.parametrize(("recipe", "own"), [("table", "a.csv"), ("coco", "a.json"), ("imagenet", "n01440764/3.jpg")])
def test_no_recipe_is_named_that_would_lose_the_labels(tmp_path, recipe, own):
    assert "`image_folder`" in other_recipe(str(write(tmp_path, {"a/1.jpg": b"", "a/2.jpg": b""})), recipe)
    assert other_recipe(str(write(tmp_path, {own: b""})), recipe) is None


def test_records_are_told_from_their_bytes(tmp_path):
    writers.write_tfrecord(str(tmp_path / "part-0"), [b""], "gzip")
    assert "`tfrecord`" in other_recipe(str(tmp_path), "table")


def test_what_nothing_reads(tmp_path):
    assert other_recipe(str(tmp_path / "absent"), "table") is None
    assert other_recipe(str(write(tmp_path / "a", {"a.tar": b"rubbish"})), "table") is None
    assert "No recipe reads HDF5" in other_recipe(str(write(tmp_path / "b", {"a.h5": b"x", "a.txt": b""})), "table")
