"""The benchmark's own checks and arithmetic. Nothing here depends on how fast anything is."""

import ast
import json
import xml.etree.ElementTree as ET

import numpy as np
import pytest
import yaml
from PIL import Image

from benchmarks import rows, tables
from benchmarks.__main__ import main
from benchmarks.peers import crops, delivery, prebatch_reader
from benchmarks.peers.client import REPOSITORY

ROWS = rows.text(256)
SHUFFLED = np.random.default_rng(0).permutation(256)


def check(delivered, convert=np.ascontiguousarray):
    batches = ({name: convert(part[name]) for name in ROWS.dtype.names} for part in np.array_split(delivered, 2))
    delivery.check(batches, ROWS.dtype, delivery.digests(ROWS, ROWS.dtype.names))


@pytest.mark.slow
def test_benchmarks_import_only_names_that_exist():
    for path in (REPOSITORY / "benchmarks").glob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("prebatch", "beam_jobs", "transforms")):
                names = [alias.name for alias in node.names]
                module = __import__(node.module, fromlist=names)
                assert [name for name in names if not hasattr(module, name)] == [], path


def test_only_a_whole_shuffled_epoch_of_numpy_batches_passes():
    check(ROWS[SHUFFLED])
    changed, mixed = ROWS[SHUFFLED], ROWS[SHUFFLED]
    changed["token_ids"][7, -1] ^= 1
    mixed["token_len"] = ROWS["token_len"]
    for delivered in (changed, mixed, ROWS[SHUFFLED[1:]], ROWS[[SHUFFLED[1], *SHUFFLED[1:]]]):
        with pytest.raises(ValueError, match="lacks"):
            check(delivered)
    for delivered in (ROWS, ROWS.reshape(8, 32)[::-1].ravel()):
        with pytest.raises(ValueError, match="stored order"):
            check(delivered)
    with pytest.raises(ValueError, match="not a NumPy batch"):
        check(ROWS[SHUFFLED], list)


def flat_photos(count):
    """Each of one colour, which no crop changes."""
    stored = np.zeros(count, [("image", np.uint8, (32, 32, 3)), ("label", np.int32)])
    stored["image"], stored["label"] = np.random.default_rng(0).integers(0, 256, (count, 1, 1, 3)), np.arange(count)
    return stored


def test_crops_pass_only_with_their_own_labels_at_the_right_size_type_and_scale():
    stored = flat_photos(32)
    labels = np.random.default_rng(1).permutation(32).astype(np.int32)
    image = np.broadcast_to(stored["image"][labels, :1, :1], (32, 224, 224, 3))
    delivery.check_crops([{"image": image, "label": labels}], stored, "uint8")
    delivery.check_crops([{"image": image / np.float32(127.5) - 1, "label": labels}], stored, "float32")
    for pixels, wrong, problem in (
        ("uint8", {"image": image[:, :200]}, "not a NumPy batch"),
        ("float32", {}, "not a NumPy batch"),
        ("float32", {"image": image / np.float32(255)}, "colours"),
        ("uint8", {"label": labels[::-1]}, "colours"),
        ("uint8", {"label": labels // 2}, "lacks"),
    ):
        with pytest.raises(ValueError, match=problem):
            delivery.check_crops([{"image": image, "label": labels} | wrong], stored, pixels)


def test_the_peers_opencv_steps_crop_flip_and_scale():
    stored = flat_photos(128)
    stored["image"] = np.arange(0, 256, 8)[:, None]  # Darker on the left.
    records, delivered = [row.tobytes() for row in stored], {}
    for pixels in ("uint8", "float32"):
        crop = crops.Crops(stored.dtype, pixels, reuse=False)
        delivered[pixels], later = (crop(records).view(crop.delivered)[:, 0] for _ in range(2))
        np.testing.assert_array_equal(later["label"], stored["label"])
        assert not np.array_equal(later["image"], delivered[pixels]["image"])
    lines = delivered["uint8"]["image"][:, 0, :, 0].astype(int)
    np.testing.assert_allclose(delivered["float32"]["image"][:, 0, :, 0], lines / 127.5 - 1, atol=1e-6)
    assert 40 < np.sum(lines[:, 0] > lines[:, -1]) < 88
    assert len(set(np.ptp(lines, axis=1))) > 10


def test_the_training_loop_runs_the_imagenet_recipes_ops():
    recipe = yaml.safe_load((REPOSITORY / "beam_jobs/recipe/built_in/imagenet.yaml").read_text())
    assert prebatch_reader.OPS["float32"] == recipe["online"]["train"]


@pytest.mark.slow
def test_runs_add_to_the_saved_figures_and_name_each_missing_peer(tmp_path):
    folder, output = tmp_path / "photos", tmp_path / "out"
    folder.mkdir()
    Image.new("RGB", (40, 30), "teal").save(folder / "a.jpg")
    paths = ["--photos", folder, "--output", output, "--peers-python", tmp_path / "absent"]
    small = [*map(str, paths), "--rows", "1024", "--rounds", "1", "--peers", "ffcv", "lance", "--only"]
    assert main([*small, "text", "training"]) == 0
    assert main([*small, "reader", "--flags=--only 6KB --images 256 --rounds 1"]) == 0
    assert main([*small, "streaming", "--flags=--no-such-flag"]) == 1
    results = json.loads((output / "results.json").read_text())
    readers = results["reading"]["text"]
    assert readers["memory copy"]["stored_bytes_per_example"] == 544 < readers["prebatch"]["stored_bytes_per_example"]
    assert all(readers["prebatch"]["rounds"][0][name] > 0 for name in ("cpu_us", "cold_cpu_us", "first_batch_ms"))
    assert all(results["training"][pixels]["prebatch"]["rounds"][0]["cpu_us"] > 0 for pixels in ("float32", "uint8"))
    table, chart = (output / "results.md").read_text(), list(ET.parse(output / "reading.svg").getroot().itertext())
    for peer in ("FFCV", "Lance"):
        assert f"| {peer} | not installed (" in table and peer in chart
    assert chart.count("not installed") == 4
    assert "\n| 6 KB rows, x a memory copy | " in table
    assert "`python -m benchmarks.streaming --no-such-flag` failed" in table
    assert not list(output.glob("scratch*"))


def test_a_further_image_is_the_difference_between_two_sizes_within_a_round():
    def builder(*seconds):
        sized = (zip((1000, 3000), pair, strict=True) for pair in seconds)
        return {"rounds": [[{"images": n, "wall_s": s, "cpu_s": s, "memory_mb": 1} for n, s in pair] for pair in sized]}

    building = {"bare pool": builder((1, 3), (1, 5)), "prebatch": builder((10, 13), (10, 20))}
    text = tables.markdown({"machine": {}, "building": building})
    assert "| prebatch | 3.25 (1.50 to 5.00) | 2.00 (1.50 to 2.50) |" in text
