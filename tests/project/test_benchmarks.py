"""The benchmark's own checks and arithmetic. Nothing here depends on how fast anything is."""

import json
import xml.etree.ElementTree as ET

import numpy as np
import pytest

from benchmarks import rows, tables
from benchmarks.__main__ import main
from benchmarks.peers import delivery
from tests import photos

ROWS = rows.text(256)
SHUFFLED = np.random.default_rng(0).permutation(256)


def check(delivered, convert=np.ascontiguousarray):
    batches = ({name: convert(part[name]) for name in ROWS.dtype.names} for part in np.array_split(delivered, 2))
    delivery.check(batches, ROWS.dtype, delivery.digests(ROWS, ROWS.dtype.names))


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


def test_a_run_saves_its_figures_and_names_each_missing_peer(tmp_path):
    folder, output = photos.write(tmp_path / "photos", {"a.jpg": photos.jpeg(0)}), tmp_path / "out"
    paths = ["--photos", folder, "--output", output, "--peers-python", tmp_path / "absent"]
    assert main([*map(str, paths), "--only", "text", "--rows", "1024", "--rounds", "1"]) == 0
    readers = json.loads((output / "results.json").read_text())["reading"]["text"]
    assert readers["memory copy"]["stored_bytes_per_example"] == 544 < readers["prebatch"]["stored_bytes_per_example"]
    assert all(readers["prebatch"]["rounds"][0][name] > 0 for name in ("cpu_us", "cold_cpu_us", "first_batch_ms"))
    table, chart = (output / "results.md").read_text(), list(ET.parse(output / "reading.svg").getroot().itertext())
    for peer in ("FFCV", "Grain", "LitData", "MosaicML Streaming", "WebDataset"):
        assert f"| {peer} | not installed (" in table and peer in chart
    assert chart.count("not installed") == 5
    assert not list(output.glob("scratch*"))


def test_a_further_image_is_the_difference_between_two_sizes_within_a_round():
    def builder(*seconds):
        sized = (zip((1000, 3000), pair, strict=True) for pair in seconds)
        return {"rounds": [[{"images": n, "wall_s": s, "cpu_s": s, "memory_mb": 1} for n, s in pair] for pair in sized]}

    building = {"bare pool": builder((1, 3), (1, 5)), "prebatch": builder((10, 13), (10, 20))}
    text = tables.markdown({"machine": {}, "building": building})
    assert "| prebatch | 3.25 (1.50 to 5.00) | 2.00 (1.50 to 2.50) |" in text
