"""`prebatch.write`, checked with plain PyArrow."""

import datetime
import decimal
import os

import duckdb
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xxhash

import prebatch
from prebatch import Ragged, storage
from prebatch.format import order
from prebatch.writer import cuts, fetching, joins, locks, merge, pieces, pointers, runs
from prebatch.writer.accounts import Staged
from prebatch.writer.staging import Staging
from tests import photos, stores
from tests.builds import read_rows, shard_paths, stored_bytes


def examples(count, start=0):
    for n in range(start, start + count):
        yield {
            "key": f"row-{n}",
            "label": n % 3,
            "odd": n % 2 == 1,
            "image": np.full((2, 3), n % 251, np.uint8),
            "text": "é" * (n % 9),
            "tokens": Ragged(np.arange(n % 4, dtype=np.int16)),
            "weight": n / 4,
        }


def in_stored_order(keys, seed=0):
    return sorted(keys, key=lambda key: xxhash.xxh3_128_digest(key.encode(), order.derive(seed)))


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_every_kind_of_column_comes_back(tmp_path, capsys):
    splits = {"train": examples(300), "test": examples(7, 300)}
    manifest = prebatch.write(splits, tmp_path, seed=4, classes=list("abc"), online="0_to_1")
    rows = read_rows(tmp_path)
    assert list(rows) == in_stored_order([f"row-{n}" for n in range(300)], 4)
    for example in examples(300):
        for name, value in example.items():
            np.testing.assert_array_equal(rows[example["key"]][name], value, name)
    ds = prebatch.open(tmp_path, "test")
    ds.verify()
    assert (len(ds), ds.classes, str(ds.spec["weight"]), str(ds.spec["tokens"])) == (
        7,
        list("abc"),
        "float32",
        "int16 [?]",
    )
    assert manifest.splits["train"].labels["class_counts"] == [100, 100, 100]
    assert files_in(tmp_path) == sorted([*manifest.files, "manifest.json"])
    assert "Wrote 307 rows" in capsys.readouterr().err


@pytest.mark.slow
@hypothesis.settings(max_examples=25)
@hypothesis.given(
    count=st.integers(1, 600),
    piece=st.integers(5, 200),
    bucket=st.integers(20, 200),
    fan_in=st.integers(2, 8),
    shard_bytes=st.integers(500, 9000),
    stored_batch=st.integers(1, 20),
    block_bytes=st.sampled_from([1, 300, 1 << 16]),
)
def test_bytes_do_not_depend_on_pieces_buckets_or_merges(
    tmp_path_factory, count, piece, bucket, fan_in, shard_bytes, stored_batch, block_bytes
):
    """At sizes where a few rows take the paths that terabytes do."""
    plain, cut = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("cut")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuts, "MAX_SHARD_ROWS", shard_bytes // 40)
        patch.setattr(os, "fsync", lambda descriptor: None)
        prebatch.write(examples(count), plain, stored_batch=stored_batch)
        patch.setattr("prebatch.writer.intake._BATCH_EXAMPLES", 11)
        patch.setattr(pieces, "PIECE_ENTRIES", piece)
        patch.setattr(pieces, "BLOCK_BYTES", block_bytes)
        patch.setattr(fetching, "_STEP_BYTES", 700)
        patch.setattr(fetching, "LOCAL_WINDOW_BYTES", 900)
        patch.setattr(runs, "BLOCK_ENTRIES", 8)
        patch.setattr(joins, "BUCKET_ENTRIES", bucket)
        patch.setattr(merge, "FAN_IN", fan_in)
        prebatch.write(examples(count), cut, stored_batch=stored_batch)
    assert list(read_rows(cut)) == in_stored_order([f"row-{n}" for n in range(count)])
    assert stored_bytes(cut) == stored_bytes(plain)
    readers = [pa.ipc.open_file(path) for path in shard_paths(cut, "train")]
    sizes = [len(reader.get_batch(i)) for reader in readers for i in range(reader.num_record_batches)]
    assert set(sizes[:-1]) <= {stored_batch}


def test_merging_keeps_reads_of_staging_linear(tmp_path, monkeypatch):
    monkeypatch.setattr("prebatch.writer.intake._BATCH_ROWS", 100)
    for module, name in ((pieces, "PIECE_ENTRIES"), (joins, "BUCKET_ENTRIES"), (cuts, "MAX_SHARD_ROWS")):
        monkeypatch.setattr(module, name, 100)
    monkeypatch.setattr(merge, "FAN_IN", 8)
    monkeypatch.setattr(runs, "BLOCK_ENTRIES", 8)
    reads, real = [], storage.read
    monkeypatch.setattr(storage, "read", lambda url, *where: reads.append(url) or real(url, *where))

    def reads_a_piece(count):
        reads.clear()
        prebatch.write(pa.table({"x": np.arange(100 * count)}), tmp_path / str(count), stored_batch=50)
        return len(reads) / count

    # Without merging, each of 2 x 120 readers would ask each piece.
    assert reads_a_piece(120) < 2.5 * reads_a_piece(24) < 120


@pytest.mark.parametrize(
    ("scratch", "count", "is_merged"), [("/disk", 128, False), ("/disk", 1000, True), ("s3://bucket", 128, True)]
)
def test_small_rows_on_a_disk_are_merged_only_where_that_saves_time(scratch, count, is_merged):
    entries = 4_000_000 // count
    fences = np.arange(0, entries, runs.BLOCK_ENTRIES, dtype=np.uint64) * np.uint64(pointers.HASH_END // entries)
    written = [runs.Run(number, 0, entries, pointers.POINTER, fences, 24 * entries) for number in range(count)]
    staged = Staged({runs.Stream(runs.ROWS, "train"): written})
    assert bool(merge.Merge(Staging(scratch), 256 << 20).streams(staged)) == is_merged


@pytest.mark.parametrize("library", ["pyarrow", "pandas", "polars", "duckdb"])
def test_an_arrow_stream_gives_the_bytes_of_the_same_dicts(tmp_path, library):
    rows = [
        {"key": n, "label": "ab"[n % 2], "ok": n % 3 == 0, "score": np.float64(n / 3), "text": "é" * (n % 20)}
        for n in range(500)
    ]
    table = pa.Table.from_pylist(rows)
    stream = {
        "pyarrow": lambda: pa.Table.from_batches(table.to_batches(7)),
        "pandas": lambda: pd.DataFrame(rows, index=np.arange(500) ** 2).astype({"label": "category"}),
        "polars": lambda: pl.DataFrame(rows).cast({"label": pl.Categorical}),
        "duckdb": lambda: duckdb.from_arrow(table),
    }[library]()
    prebatch.write(
        rows, tmp_path / "dicts", classes=["b", "a"], codecs={"text": "zstd"} if library == "polars" else None
    )
    prebatch.write(
        stream, tmp_path / "arrow", classes=["b", "a"], codecs={"text": "zstd"} if library == "polars" else None
    )
    assert stored_bytes(tmp_path / "arrow") == stored_bytes(tmp_path / "dicts")
    assert read_rows(tmp_path / "arrow")["2"]["label"] == 1


def test_a_data_frame_keeps_nan_dates_lists_and_objects(tmp_path):
    frame = pd.DataFrame(
        {
            "x": [0.5, np.nan],
            "day": [datetime.date(9999, 12, 31)] * 2,
            "ids": [[1], [2, 3]],
            "meta": [{"n": 1}, {"n": 2}],
        }
    )
    prebatch.write(frame, tmp_path)
    row = read_rows(tmp_path)["1"]
    assert np.isnan(row.pop("x"))
    assert row == {"key": "1", "day": "9999-12-31", "ids": [2, 3], "meta.n": 2}


def test_a_named_index_of_evenly_spaced_numbers_is_a_column(tmp_path):
    frame = pd.DataFrame({"x": [7, 8, 9]}, pd.RangeIndex(30, 0, -10, name="key"))
    prebatch.write(frame, tmp_path / "all")
    assert {key: row["x"] for key, row in read_rows(tmp_path / "all").items()} == {"30": 7, "20": 8, "10": 9}
    prebatch.write(pa.table(frame).slice(1), tmp_path / "part")
    assert sorted(read_rows(tmp_path / "part")) == ["0", "1"]


@pytest.mark.parametrize("library", [pa.table, pl.DataFrame, pd.DataFrame])
def test_nested_lists_are_stored_as_the_table_recipe_stores_them(tmp_path, library):
    columns = {"words": [["é"], []], "turns": [[{"n": 1}], [{"n": 2}]], "grid": [[[1, 2, 3]], [[4, 5, 6]]]}
    prebatch.write(library(columns), tmp_path)
    row = prebatch.open(tmp_path, "train")[list(read_rows(tmp_path)).index("0")]
    assert (row["words"], row["turns"], row["grid"].tolist()) == ('["é"]', '[{"n":1}]', [[1, 2, 3]])


def test_an_empty_list_takes_the_type_of_its_column(tmp_path):
    prebatch.write([{"ids": Ragged(ids)} for ids in ([1, 2], [])], tmp_path)
    assert (str(prebatch.open(tmp_path, "train").spec["ids"]), read_rows(tmp_path)["1"]["ids"]) == ("int64 [?]", [])


def test_a_dictionary_of_decimals(tmp_path):
    prebatch.write(pa.table({"price": pa.array([decimal.Decimal("1.50")]).dictionary_encode()}), tmp_path)
    assert read_rows(tmp_path)["0"]["price"] == 1.5


def test_a_generator_may_reuse_its_dict_and_its_array(tmp_path):
    def reusing():
        example = {"x": np.zeros(2, np.int32)}
        for number in range(50):
            example["x"][:] = number
            yield example

    prebatch.write(reusing(), tmp_path)
    assert all(row["x"].tolist() == [int(key)] * 2 for key, row in read_rows(tmp_path).items())


def test_photos_of_any_size_and_a_lossy_codec(tmp_path):
    pictures = [photos.picture(n, width=16 + n) for n in range(5)]
    rows = ({"own": one, "small": one.resize((16, 16))} for one in pictures)
    prebatch.write(rows, tmp_path, codecs={"own": "original", "small": {"name": "jpeg", "quality": 100}})
    (batch,) = prebatch.open(tmp_path).eval(5, columns=["key", "own", "small"])
    for key, own, small in zip(batch["key"], batch["own"], batch["small"], strict=True):
        np.testing.assert_array_equal(own, pictures[int(key)])
        assert np.abs(small - np.asarray(pictures[int(key)].resize((16, 16)), float)).mean() < 25


def with_row(number, **values):
    return [{**example, **(values if place == number else {})} for place, example in enumerate(examples(9))]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (with_row(5, image=np.zeros((3, 3), np.uint8)), r"row 5 of train: Column 'image' is uint8 \[2,3\] in row 0"),
        (with_row(6, weight=None), "row 6 of train: Column 'weight' is None"),
        (with_row(2, extra=1), "row 2 of train: Column 'extra' is absent in row 0"),
        (with_row(3, label=3), "row 3 of train: Column 'label' is 3"),
        (with_row(3, label="d"), "row 3 of train: Column 'label' is 'd'"),
        (with_row(4, text="\ud800"), "row 4 of train: Column 'text' cannot be stored"),
        (with_row(1, image=[[1], [2, 3]]), "row 1 of train: Column 'image' holds lists of different lengths"),
        (with_row(7, key=1.5), "row 7 of train: Column 'key' must be text"),
        (with_row(8, key="row-1"), "Duplicate key 'row-1'"),
        (with_row(0, _index=1), "row 0 of train: Column '_index' needs another name"),
        ([{"x": 1}, (1, 2)], "row 1 of train: It must be a dict"),
        ([{"x": 1}, {"x": 1, "key": "a"}], "row 1 of train: Column 'key' must be in every row"),
        (pa.chunked_array([[{"x": 1}], [{"x": 2}, {"x": None}]]), "row 2 of train: Column 'x' has no value"),
        (pa.table({"x": [[1], [], [2, None]]}), "row 2 of train: Column 'x' has no value"),
        (pa.table({"label": [0, 1, 7]}), "row 2 of train: Column 'label' is 7"),
        (pa.table({"x": [[[1], [2]], [[1], [2]], [[1, 2], []]]}), r"row 2 of train: Column 'x' .* shape, \[2, 1\]"),
        ([{"x": [2**63 + 1, 1]}], "row 0 of train: Column 'x' holds whole numbers too large"),
        (pd.DataFrame({"x": [1, "a"]}), "column x .* one type"),
        ([{"x": np.ma.array([1, 2], mask=[0, 1])}], "row 0 of train: Column 'x' has masked values"),
        ({"x": np.arange(3)}, "pyarrow.table"),
        ({"train": examples(3), "test": []}, "test has no rows"),
    ],
)
def test_a_bad_row_is_named_and_the_old_dataset_stays(tmp_path, rows, message):
    prebatch.write(examples(4), tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(prebatch.InputError, match=message):
        prebatch.write(rows, tmp_path, classes=list("abc"), overwrite=True)
    assert (files_in(tmp_path), len(read_rows(tmp_path))) == (before, 4)


def test_a_stop_iteration_in_a_mapped_function_is_not_the_end(tmp_path):
    def make(number):
        return {"x": next(iter(range(number, 5)))}

    with pytest.raises(RuntimeError, match="StopIteration in make"):
        prebatch.write(map(make, range(9)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": {"x": [1, 2]}}, "must be a dict"),
        ({"rows": "file.csv"}, "must be an iterable of dicts"),
        ({"rows": {"a/b": []}}, "cannot name a split"),
        ({"codecs": {"imag": "zstd"}}, "Did you mean 'image'"),
        ({"codecs": {"image": "jpg"}}, "Did you mean 'jpeg'"),
        ({"stored_batch": 0}, "at least 1"),
        ({"classes": ["a", "a"]}, "each given once"),
        ({"online": "flip_rl"}, "Did you mean 'flip_lr'"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(prebatch.PrebatchError, match=message):
        prebatch.write(**{"rows": examples(3), "output": tmp_path, **options})


def test_overwriting_keeps_one_older_dataset_for_its_readers(tmp_path):
    first = prebatch.write(examples(5), tmp_path)
    with pytest.raises(prebatch.UsageError, match="overwrite=True"):
        prebatch.write(examples(6), tmp_path)
    old = prebatch.open(tmp_path)
    second = prebatch.write(examples(6), tmp_path, overwrite=True)
    assert next(old.eval(8))["_mask"].sum() == 5
    third = prebatch.write(examples(5), tmp_path, overwrite=True)
    assert files_in(tmp_path) == sorted([*second.files, *third.files, "manifest.json"])
    assert first.fingerprint == third.fingerprint != second.fingerprint


@pytest.mark.parametrize("kind", ["gs", "s3"])
def test_a_store_gets_the_same_bytes_as_a_disk(tmp_path, kind):
    local = prebatch.write(examples(200), tmp_path / "local")
    with stores.serve(kind, tmp_path) as store:
        remote = prebatch.write(examples(200), url := store.new_folder())
        prebatch.open(url).verify()
        assert len(storage.walk(url)) == len(remote.files) + 1
    assert list(remote.files.values()) == list(local.files.values())


def test_on_a_network_file_system_a_lease_holds_the_folder(tmp_path, monkeypatch):
    """Each machine's own flock succeeds there."""
    monkeypatch.setattr(storage, "local_only_lock", lambda folder: True)
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    with locks.exclusive(str(tmp_path), "1" * 32), pytest.raises(prebatch.PrebatchError, match="Another build"):
        prebatch.write(examples(3), tmp_path)
    prebatch.write(examples(3), tmp_path)


def test_a_stored_batch_over_the_limit_is_refused_before_rows_are_gathered():
    run = runs.Run(0, 0, 100, np.dtype([]), np.zeros(1), 100 * 30_000_000)
    with pytest.raises(prebatch.UsageError, match="2 GiB"):
        cuts.Cut.of("train", [run], {}, stored_batch=80)
    assert cuts.Cut.of("train", [run], {}).stored_batch == 2


@pytest.mark.parametrize("index", [["a", "a"], pd.date_range("2020-01-01", periods=2).date])
def test_an_index_that_gives_no_keys_is_a_column_and_periods_are_text(tmp_path, index):
    frame = pd.DataFrame({"day": pd.period_range("2021-03-01", periods=2)}, index)
    prebatch.write(frame, tmp_path, show_progress=False)
    rows = read_rows(tmp_path)
    assert [(rows[key]["index"], rows[key]["day"]) for key in "01"] == [
        (str(name), str(day)) for name, day in frame["day"].items()
    ]


@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_rows_that_say_they_are_for_testing_are_not_put_in_train(tmp_path, form):
    rows = [{"split": "train"}, {"split": "Test"}]
    with pytest.raises(prebatch.InputError, match="Row 1 has 'Test' in column 'split'"):
        prebatch.write(form(rows), tmp_path, show_progress=False)
    assert prebatch.write({"train": form(rows)}, tmp_path, show_progress=False).splits["train"].examples == 2
