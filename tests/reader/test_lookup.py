"""Rows by number and by key, and a split as Arrow."""

import pathlib
import pickle
import random

import numpy as np
import pyarrow as pa
import pytest
import xxhash

import prebatch
from benchmarks import stores
from prebatch.format import order
from prebatch.reader.splits import SplitReader
from tests.datasets import numbered, write_dataset
from tests.format.test_versions import Changes, plain
from tests.release.test_compatibility import FIXTURE, row

ROWS = numbered(50)


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return prebatch.open(write_dataset(tmp_path_factory.mktemp("rows"), {"train": ROWS}))


def every_kind(key):
    return {"key": key} | {name: getattr(value, "values", value) for name, value in row(int(key)).items()}


def test_a_row_has_every_column():
    found = list(prebatch.open(FIXTURE, "trainval"))
    assert sorted(int(one["key"]) for one in found) == list(range(40))
    for one in found:
        np.testing.assert_equal(one, every_kind(one["key"]))


def test_take_keeps_the_order_and_repeats(ds):
    for indices in ([49, 0, 7, 7], np.array([3], np.uint8), range(48, 50), iter([5, 4]), []):
        batch = ds.take(indices)
        assert batch.keys() == {*ROWS, "_index"}
        for name, values in ROWS.items():
            assert plain(batch[name]) == plain(values[at] for at in batch["_index"])
    assert ds.take([9, 2], "label").keys() == {"label", "_index"}
    assert (ds.take([9, 2])["label"].tolist(), ds[-1]["label"], ds[::-20]["label"].tolist()) == (
        [9, 2],
        49,
        [49, 29, 9],
    )
    assert ds.take([])["image"].shape == (0, 2, 5, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ds: ds[50], IndexError, "Row 50 is out of range: 'train' has 50 rows"),
        (lambda ds: ds[-51], IndexError, "Row -51"),
        (lambda ds: ds[10**30], IndexError, "out of range"),
        (lambda ds: ds["label"], TypeError, r"take\(\)"),
        (lambda ds: ds.take([3, -1]), IndexError, "marks padding"),
        (lambda ds: ds.take([1.0]), prebatch.UsageError, "whole numbers"),
        (lambda ds: ds.take(np.ones(50, bool)), prebatch.UsageError, "not by bool"),
        (lambda ds: ds.take([1], ["lable"]), prebatch.UsageError, "Did you mean 'label'"),
        (lambda ds: ds.find(["row-1-é", "x", "y"]), KeyError, "has the key 'x', nor 1 more"),
        (lambda ds: ds.find([b"row"]), prebatch.UsageError, "Keys are strings"),
        (lambda ds: ds.to_arrow(["lable"]), prebatch.UsageError, "Did you mean 'label'"),
    ],
)
def test_bad_requests_are_named(ds, call, error, message):
    with pytest.raises(error, match=message):
        call(ds)


@pytest.mark.slow
@pytest.mark.parametrize("stored_seed", [7, 8, None])
def test_find_is_right_in_any_stored_order_and_quick_in_a_builds(tmp_path, monkeypatch, stored_seed):
    keys = [f"photo-{number}" for number in range(4000)]
    if stored_seed:
        salt = order.derive(stored_seed)
        keys.sort(key=lambda key: xxhash.xxh3_128_digest(key.encode(), salt))
    ds = prebatch.open(write_dataset(tmp_path, {"train": {"key": keys}}, batches_per_shard=500, recipe={"seed": 7}))
    read, scan = [], SplitReader.scan_numpy
    monkeypatch.setattr(
        SplitReader, "scan_numpy", lambda *words, **named: read.extend(words[2]) or scan(*words, **named)
    )
    wanted = [0, 3999, 0, *random.Random(0).sample(range(4000), 20)]
    assert ds.find(keys[at] for at in wanted).tolist() == wanted
    assert (len(read) < 100) == (stored_seed == 7)
    assert (ds.find(keys[77]).tolist(), ds.find([]).tolist()) == ([77], [])
    assert ds.find(keys[::-1]).tolist() == list(range(4000))[::-1]


def test_a_build_stores_rows_where_find_looks_first():
    ds = prebatch.open(FIXTURE)
    keys, salt = ds.take(range(len(ds)), ["key"])["key"].tolist(), order.derive(ds.manifest.recipe["seed"])
    assert keys == sorted(keys, key=lambda key: xxhash.xxh3_128_intdigest(key.encode(), salt))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_every_version_is_looked_up_as_it_was(tmp_path, seed):
    changes = Changes(tmp_path / "data", random.Random(seed))
    versions = [changes.expected()]
    for change in (changes.annotate, changes.select, changes.append, changes.select):
        changes.apply(change)
        versions.append(changes.expected())
    with stores.serve("http", tmp_path) as store:
        for root in (changes.root, store.upload(pathlib.Path(changes.root))):
            for version, expected in enumerate(versions, 1):
                ds = pickle.loads(pickle.dumps(prebatch.open(root, version=version)))
                assert ds.version == version
                assert {name: plain(one[name] for one in ds) for name in ds.spec} == expected
                assert [expected["key"][at] for at in ds.find(expected["key"][::3])] == expected["key"][::3]
                table = ds.to_arrow().read_all()
                for name, values in expected.items():
                    assert [np.ravel(v).tolist() for v in table[name].to_pylist()] == [
                        np.ravel(v).tolist() for v in values
                    ]
                for hidden in sorted({*versions[0]["key"]} - {*expected["key"]})[:1]:
                    with pytest.raises(KeyError):
                        ds.find([hidden])
    prebatch.open(changes.root, version=2).verify()
    assert prebatch.open(changes.root).version == 5


def test_damage_is_raised_by_every_way_in(tmp_path):
    rows = {**numbered(8), "image": np.zeros((8, 200, 200), np.uint8)}  # Large, so that keys are read alone.
    shard = pathlib.Path(write_dataset(tmp_path, {"train": rows})) / "data/test/train-00000.arrow"
    shard.write_bytes(shard.read_bytes().replace(b"row-1-", b"row-9-"))
    ds = prebatch.open(tmp_path)
    calls = [lambda: ds[1], lambda: ds.take([1], ["label"]), lambda: ds.to_arrow().read_all()]
    for call in (*calls, lambda: ds.find(["row-9-é"]), lambda: ds.find(["row-1-é"])):
        with pytest.raises(prebatch.CorruptDataError, match="train-00000"):
            call()


def test_a_pickle_is_small_and_stays_with_its_rows(tmp_path):
    ds = prebatch.open(write_dataset(tmp_path, {"train": numbered(400)}, batches_per_shard=1), connections=3)
    next(ds.train(4))
    data = pickle.dumps(ds)
    assert len(data) < 800
    assert (pickle.loads(data)[399]["label"], pickle.loads(data)._reader.options.connections) == (399, 3)
    manifest = prebatch.format.manifest
    manifest.write(ds.root, manifest.Manifest(**{**vars(ds.manifest), "fingerprint": "other"}))
    with pytest.raises(prebatch.UsageError, match="was rebuilt"):
        pickle.loads(data)


def test_to_arrow_decodes_every_kind_of_column():
    table = prebatch.open(FIXTURE, "trainval").to_arrow().read_all()
    table.validate(full=True)
    assert (table.schema.field("flag").type, table.schema.field("bits").type) == (pa.bool_(), pa.list_(pa.bool_(), 3))
    assert table["image"].combine_chunks().to_numpy_ndarray().shape == (40, 2, 2, 3)
    for one in table.to_pylist():
        expected = every_kind(one["key"])
        one["as_original"] = np.reshape(one["as_original"]["data"], one["as_original"]["shape"])
        for name in ("image", "as_zstd", "as_jpeg"):
            one[name] = np.reshape(one[name], expected[name].shape)
        np.testing.assert_equal(one, expected)


@pytest.mark.slow
def test_pandas_polars_and_duckdb_get_plain_types():
    import duckdb
    import pandas as pd
    import polars as pl

    ds = prebatch.open(FIXTURE, "trainval")
    frame = pd.DataFrame.from_arrow(ds.to_arrow())
    assert [str(frame[name].dtype) for name in ("flag", "label")] == ["bool", "int32"]
    assert frame[frame.flag].key.astype(int).sum() == sum(range(0, 40, 2))
    frame = pl.DataFrame(ds.to_arrow())
    assert [frame.schema[name] for name in ("flag", "bits", "text")] == [pl.Boolean, pl.Array(pl.Boolean, 3), pl.String]
    assert frame.filter("flag")["key"].cast(int).sum() == sum(range(0, 40, 2))
    rows = duckdb.from_arrow(ds.to_arrow([name for name in ds.spec if name != "weight"]))
    assert rows.filter("flag and key = '2'").select("bits, tokens, image[12], text").fetchall() == [
        ((True, True, False), [0, 1], 13, "éé")
    ]


@pytest.mark.slow
def test_grains_loader_reads_a_dataset_whole(ds):
    import grain

    sampler = grain.samplers.IndexSampler(len(ds), grain.sharding.NoSharding(), shuffle=True, num_epochs=1, seed=0)
    loader = grain.DataLoader(data_source=ds, sampler=sampler, operations=[grain.transforms.Batch(8)], worker_count=1)
    for batches in (list(loader), list(grain.MapDataset.source(ds).shuffle(1).to_iter_dataset().batch(8))):
        labels = np.concatenate([batch["label"] for batch in batches])
        assert sorted(labels) == list(range(50))
        np.testing.assert_array_equal(np.concatenate([batch["image"] for batch in batches]), ROWS["image"][labels])
