import pytest

from beam_jobs import build as building
from beam_jobs.cli import main
from beam_jobs.launch import estimate
from tests import photos, plugins, tokenizing
from tests.builds import build

pytestmark = pytest.mark.slow


def test_a_dry_run_is_close_to_the_build_and_writes_nothing(tmp_path, capsys):
    keys = {"count": 4000, "units": 80, "width": 500, "filters": ["tests.plugins:is_even"]}
    arguments = str(plugins.recipe_file(tmp_path)), "/unused", str(tmp_path / "out")
    found, warnings = building.dry_run(*arguments, keys)
    assert (found.sampled, warnings) == (800, [])
    assert not (tmp_path / "out").exists()

    manifest = build(*arguments, **keys)
    assert (found.read, found.examples) == (4000, manifest.splits["train"].examples)
    assert found.output_bytes == pytest.approx(sum(file.size for file in manifest.files.values()), rel=0.05)


def test_a_dry_run_names_the_rules_that_a_sample_cannot_show(tmp_path):
    (tmp_path / "raw.txt").write_text("same\n" * 10)
    expected, _ = building.dry_run("text_lines", tmp_path / "raw.txt", tmp_path / "out", {"dedupe": "text"})
    assert expected.notes == ["Not counted: that dedupe will drop rows."]


def test_a_large_unit_is_judged_by_its_start(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(estimate, "_SAMPLE_SECONDS", 0)
    photos.write(tmp_path, {"train.tar": photos.train_tar(photos.training_images(300, photos.WNIDS[:1]))})
    assert main(["build", "imagenet", "--input", str(tmp_path), "--output", str(tmp_path / "out"), "--dry-run"]) == 0
    printed = capsys.readouterr()
    lines = {line.split()[0]: line.split()[1:] for line in printed.out.splitlines()}
    assert 32 <= int(lines["Estimated"][1]) < 64
    assert int(lines["examples"][0]) == pytest.approx(300, rel=0.15)
    assert float(lines["output"][0]) == pytest.approx(300 * 0.196608, rel=0.15)
    assert "WARNING: Found 1 classes, not 1,000" in printed.err


@pytest.mark.parametrize(
    "keys",
    [
        {"sequence_length": 64},
        {"sequence_length": 256, "packing": "none"},
        {"sequence_length": 2048, "packing": "concatenate", "codecs": {"segment_ids": "zstd"}},
    ],
    ids=["best_fit", "none", "codec"],
)
def test_documents_are_estimated_as_packed_rows(tmp_path, keys):
    texts = tokenizing.sentences(4000, 60)
    for part in range(40):
        tokenizing.write_jsonl(tmp_path / f"raw/{part}.jsonl", [{"text": text} for text in texts[part::40]])
    keys = {"tokenizer": tokenizing.write_tokenizer(tmp_path / "tokenizer"), **keys}
    estimated, _ = building.dry_run("documents", tmp_path / "raw", tmp_path / "out", keys)

    manifest = build("documents", tmp_path / "raw", tmp_path / "out", **keys)
    shards = [file.size for path, file in manifest.files.items() if path.endswith((".arrow", ".entries"))]
    assert estimated.sampled < 4000 == pytest.approx(estimated.documents, rel=0.05)
    assert estimated.examples == pytest.approx(manifest.splits["train"].examples, rel=0.05)
    assert estimated.output_bytes == pytest.approx(sum(shards), rel=0.1)
    assert f"examples  {estimated.examples:,.0f} packed rows" in str(estimated)
