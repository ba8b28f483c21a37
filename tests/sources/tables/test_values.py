"""No value changes on the way in, and none is lost without a word."""

import bz2
import contextlib
import datetime
import gzip
import json

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_jobs.formats.tables import reader
from beam_jobs.sources.tables import survey
from beam_jobs.sources.tables.column_source import ColumnSource
from beam_jobs.sources.tables.column_types import ColumnChoice
from prebatch.errors import PrebatchError
from tests.sources.tables.reading import lines, read, saved

NESTED = [
    {
        "text": f"é {n}",
        "meta": {"source": "web", "at": {"page": n}},
        "tags": ["a", "b"][:n],
        "turns": [{"role": "user", "score": n + 0.5}],
        "grid": [[n, 1, 2], [3, 4, 5]],
        "uneven": [[1], [2, 3]],
        "ids": [7] * n,
    }
    for n in range(3)
]


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 2)


WRITERS = {
    "arrow.parquet": lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path),
    "arrow.feather": lambda rows, path: pyarrow.feather.write_feather(pa.Table.from_pylist(rows), path, chunksize=2),
    "stream.arrow": lambda rows, path: write_stream(pa.Table.from_pylist(rows), path),
    "pandas.jsonl": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="records", lines=True),
    "pandas.json": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="records", indent=2),
    "pandas.json.xz": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="records"),
    "polars.parquet": lambda rows, path: pl.DataFrame(rows).write_parquet(path),
    "polars.arrow": lambda rows, path: pl.DataFrame(rows).write_ipc(path),
    "polars.ndjson": lambda rows, path: pl.DataFrame(rows).write_ndjson(path),
    "duckdb.parquet": lambda rows, path: duckdb.from_arrow(pa.Table.from_pylist(rows)).write_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_nested_values_from_each_writer(tmp_path, name):
    WRITERS[name](NESTED, str(tmp_path / name))
    result = read(tmp_path)
    rows = [
        row | {name: json.loads(row[name]) for name in ("tags", "turns", "uneven")} for row in result.splits["train"]
    ]
    for n, (row, record) in enumerate(zip(rows, NESTED, strict=True)):
        flat = {"key": f"{name.partition('.')[0]}:{n}", "meta.source": "web", "meta.at.page": n}
        assert row == flat | {name: value for name, value in record.items() if name != "meta"}
    assert result.types["grid"] == "fixed_size_list<item: fixed_size_list<item: int64>[3]>[2]"
    chosen = read(tmp_path, text_column="meta.source", columns={"whole": "meta"})
    assert chosen.column("text") == ["web"] * 3
    assert list(map(json.loads, chosen.column("whole"))) == [record["meta"] for record in NESTED]
    assert not result.plan.warnings


@pytest.mark.parametrize("writer", ["arrow", "duckdb"])
def test_partition_folders_are_columns(tmp_path, writer):
    table = pa.table({"n": [0, 1, 2], "label": ["pos", "neg", "a/b c"], "year": [2021, 2022, None]})
    if writer == "arrow":
        pq.write_to_dataset(table, tmp_path / "t", ["label", "year"])
    else:
        duckdb.from_arrow(table).write_parquet(str(tmp_path / "t"), partition_by=["label", "year"])
    result = read(tmp_path / "t", columns={"n": None, "year": {"fill": -1}})
    found = sorted((row["n"], result.plan.classes[row["label"]], row["year"]) for row in result.splits["train"])
    assert found == [(0, "pos", 2021), (1, "neg", 2022), (2, "a/b c", -1)]


def test_partitions_of_text_and_their_splits(tmp_path):
    result = read(saved(tmp_path, {"split=train/month=01/a.csv": "n\n1\n", "split=dev/month=11/a.jsonl": '{"n": 2}'}))
    assert (result.column("month"), result.column("month", "validation")) == (["01"], ["11"])


@pytest.mark.parametrize(
    "empty",
    [
        {"c.jsonl": ""},
        {"c.csv": "\n"},
        {"c.csv": pd.DataFrame().to_csv()},
        {"c.jsonl.gz": gzip.compress(b"")},
        {"c.parquet": ""},
    ],
)
def test_an_empty_part_is_a_warning(tmp_path, empty):
    data = lines({"n": 1}).encode()
    result = read(saved(tmp_path, {"a.json.gz": gzip.compress(data), "b.json.bz2": bz2.compress(data, 1), **empty}))
    assert result.column("key") == ["a:0", "b:0"]
    (warning,) = result.plan.warnings
    assert f"{next(iter(empty))} is empty" in warning


def test_json_beside_a_table_is_a_part_only_with_the_same_columns(tmp_path):
    result = read(saved(tmp_path, {"a.jsonl": '{"n": 1}', "b.json": '[{"n": 2}]', "config.json": '{"rate": 3}'}))
    assert result.column("n") == [1, 2]
    assert "such as config.json" in result.plan.warnings[0]
    pd.DataFrame({"n": [1]}).to_feather(tmp_path / "a.feather")
    with pytest.raises(PrebatchError, match=r"such as a\.feather.*unread=skip"):
        read(tmp_path)
    assert read(tmp_path, unread="skip").column("n") == [1, 2]


def test_names_that_need_care(tmp_path):
    assert read(saved(tmp_path, {"t.csv": "_id,n\n1,2\n"})).splits["train"] == [{"key": "t:0", "id": 1, "n": 2}]
    with pytest.raises(PrebatchError, match="both 'x' and 'X'"):
        read(saved(tmp_path, {"t.csv": "x,X\n1,2\n"}))
    assert read(tmp_path, columns={"small": "x", "large": "X"}).column("large") == [2]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["3.10", "3.1", "3"], "string"),
        (["true", "false"], "string"),
        (["NA", "1"], "string"),
        ([2**63 - 1, -(2**63)], "int64"),
        ([2**64 - 1, 0], "uint64"),
        ([1.0, 1e300], "double"),
        ([True, False], "bool"),
    ],
)
def test_json_keeps_its_types(tmp_path, values, kind):
    result = read(saved(tmp_path, {"t.jsonl": lines(*({"v": value} for value in values))}))
    assert (result.column("v"), result.types["v"]) == (values, kind)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (1, 1.5, [1, 1.5]),
        (1, "a", ["1", "a"]),
        (2**55 + 1, 0.5, [str(2**55 + 1), "0.5"]),
        (2**63, -1, [str(2**63), "-1"]),
    ],
)
@pytest.mark.parametrize(
    "names", [("test.jsonl", "train.jsonl"), ("train.csv", "test.jsonl"), ("test.csv", "train.csv")]
)
def test_one_type_holds_all_parts(tmp_path, names, first, second, expected):
    for name, value in zip(names, (first, second), strict=True):
        saved(tmp_path, {name: f"v\n{value}\n" if name.endswith("csv") else lines({"v": value})})
    for result in (read(tmp_path), read(*(tmp_path / name for name in names))):
        assert [result.column("v", name.partition(".")[0])[0] for name in names] == expected


def test_declared_types_widen(tmp_path):
    pq.write_table(pa.table({"v": pa.array([1], pa.int8()), "w": [[1]], "s": [None]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"v": pa.array([300], pa.int32()), "w": [[0.5]], "s": [None]}), tmp_path / "b.parquet")
    result = read(tmp_path)
    assert (result.column("v"), result.column("w"), result.types["v"]) == ([1, 300], [[1], [0.5]], "int32")
    assert "'s' is null in every row" in result.plan.warnings[0]


def test_late_keys_and_types_in_json(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 64)
    saved(tmp_path, {"t.jsonl": lines(*[{"n": 1, "m": {"a": 1}}] * 50, {"n": 1.5, "m": {"a": 1, "late": 7}})})
    with pytest.raises(PrebatchError, match=r"row 51 has 'm\.late'"):
        read(tmp_path)
    result = read(tmp_path, columns={"m.late": {"fill": 0}, "...": None})
    assert (result.column("m.late"), result.column("n")) == ([0] * 50 + [7], [1] * 50 + [1.5])
    monkeypatch.setattr(survey, "SAMPLE_BYTES", 64)
    with pytest.raises(PrebatchError, match=r"row 51 has 'm\.late'"):
        read(tmp_path)
    saved(tmp_path, {"t.jsonl": lines(*[{"n": 1.5}] * 50, {"n": "3.10"}, {"n": [1]})})
    assert [reason[:48] for reason in read(tmp_path).reasons] == [
        "row 51: '3.10' in column 'n' is a string, among ",
        "row 52: '[...]' in column 'n' is nested, where a",
    ]


def test_a_file_that_was_not_looked_at_may_not_add_a_column(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "MAX_SAMPLED_FILES", 2)
    monkeypatch.setattr(survey, "SAMPLE_BYTES", 1)
    with pytest.raises(PrebatchError, match=r"1\.csv, row 1 has 'm'"):
        read(saved(tmp_path, {"0.csv": "n\n1\n", "1.csv": "n,m\n1,2\n", "2.csv": "n\n1\n"}))


def test_int96_times_keep_their_year_and_their_nanoseconds(tmp_path):
    far = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1, 0, 0, 0, 5)] * 50
    table = pa.table({"far": far, "fine": pa.array(range(100), pa.timestamp("ns")), "in": [{"at": one} for one in far]})
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    result = read(tmp_path)
    assert result.column("far") == result.column("in.at") == [f"{one.isoformat(' ', 'microseconds')}000" for one in far]
    assert result.column("fine") == [f"1970-01-01 00:00:00.{n:09}" for n in range(100)]


def test_quotes_that_may_join_rows_of_a_tsv(tmp_path):
    saved(tmp_path, {"t.tsv": 'n\ttext\n1\t"so it starts\n2\tgoes on\n3\tand ends"\n4\tlast\n'})
    with pytest.raises(PrebatchError, match=r"row 2: quotes join 3 lines.*`quoted: false`"):
        read(tmp_path)
    assert read(tmp_path, quoted=False).column("n") == [1, 2, 3, 4]
    assert read(tmp_path, quoted=True).column("n") == [1, 4]
    assert read(saved(tmp_path, {"t.tsv": 'n\ttext\n1\t"two\nlines"\n'})).column("text") == ["two\nlines"]


@pytest.mark.parametrize(
    ("train", "test", "keys", "expected"),
    [
        ("label\n0\n1\n", "label\n-1\n", {}, [-1]),
        ("label\na\nb\n", "label\n-1.0\n", {}, [-1]),
        ("label\na\nb\n", "label\n-1\n", {"labels": ["a", "b"], "one_hot": True}, [[0, 0]]),
        ("label\n1\n", "label\n-1\n", {"labels": [-1, 1], "label_values": "names"}, [0]),
        ("a,b\n0,1\n", "a,b\n-1,-1\n", {"label_columns": ["a", "b"]}, [[0, 0]]),
    ],
)
def test_minus_one_is_unlabelled(tmp_path, train, test, keys, expected):
    result = read(saved(tmp_path, {"train.csv": train, "test.csv": test}), keep_unlabelled=True, **keys)
    assert (result.column("label", "test"), len(result.plan.classes), result.reasons) == (expected, 2, [])


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("n\n1200.0\n3\n", "written like 1200.0"),
        ("n\n$5\n$1.50\n", "currency"),
        ("order_date\n45292\n45293\n", "spreadsheet's dates"),
        ("x\n2024-01-01\n2024-01-02\n45294\n", "spreadsheet's dates"),
    ],
)
def test_what_a_spreadsheet_may_have_changed_is_pointed_out(tmp_path, text, warning):
    assert warning in read(saved(tmp_path, {"t.csv": text})).plan.warnings[0]
    assert not read(tmp_path, columns={text.split()[0]: {"type": "string"}}).plan.warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a":{"0":1,"1":2},"b":{"0":1,"1":2}}', "one object.*orient='records'"),
        ('{"version": 1, "data": [{"a": 1}]}', "one object"),
        ('[{"a": 1}, {"a": 2}', "row 3.*ends before"),
        ('[{"a": 1}, {"a": "cut', "row 2.*Unterminated"),
        ('[{"a": 1} {"a": 2}]', "row 2.*comma"),
        ("[1, 2]", "row 1.*single value"),
        ('[{"a": 1}]\n[{"a": 2}]', "goes on after"),
        ("version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
)
def test_json_that_is_no_table(tmp_path, text, message):
    with pytest.raises(PrebatchError, match=message):
        read(saved(tmp_path, {"t.json": text}))


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a é"\\\n],{', max_size=5)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner), max_leaves=6
)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.lists(st.lists(values, max_size=3), min_size=1, max_size=5),
    st.sampled_from([1, 7, 1000]),
    st.sampled_from([None, 1]),
)
def test_json_text_is_the_same_value_wherever_an_array_is_cut(tmp_path_factory, cells, block, indent):
    text = json.dumps([{"v": cell} for cell in cells], indent=indent, ensure_ascii=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "BLOCK_BYTES", block)
        result = read(saved(tmp_path_factory.mktemp("json"), {"t.json": text}), columns={"v": {"type": "json"}})
    assert list(map(json.loads, result.column("v"))) == cells


def test_several_inputs_share_their_classes(tmp_path):
    saved(tmp_path, {"a/one.csv": "label\ndog\n", "b/two.csv": "label\ncat\n", "c/one.csv": "label\ncat\n"})
    result = read(tmp_path / "a", tmp_path / "b")
    assert (result.plan.classes, result.column("label"), result.column("key")) == (
        ["cat", "dog"],
        [1, 0],
        ["one:0", "two:0"],
    )
    with pytest.raises(PrebatchError, match="same keys"):
        read(tmp_path / "a", tmp_path / "c")


def test_chosen_columns_alone(tmp_path):
    class Turns(ColumnSource):
        def choices(self, survey):
            return {"messages": ColumnChoice(column="turns", type="json")}

    saved(tmp_path, {"test.jsonl": lines(*({**record, "label": 0.5} for record in NESTED))})
    expected = [{"key": f"test:{n}", "messages": f'[{{"role":"user","score":{n}.5}}]'} for n in range(3)]
    assert read(tmp_path, source=Turns()).splits == {"test": expected}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, None])
def test_arrays_are_columns(tmp_path, save, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 200)
    random = np.random.default_rng(0)
    arrays = {
        "image": random.integers(0, 255, (9, 2, 2, 3), np.uint8),
        "fortran": np.asfortranarray(random.random((9, 2, 3), np.float32)),
        "big": np.arange(9, dtype=">i2"),
        "half": np.arange(9, dtype=np.float16),
        "flags": random.random((9, 2)) < 0.5,
        "word": np.array(["é" * n for n in range(9)]),
        "label": np.arange(9) % 2,
    }
    if save:
        save(tmp_path / "t.npz", version=3, **arrays)
    for name, array in () if save else arrays.items():
        np.save(tmp_path / name, array)
    result = read(tmp_path)
    assert {name: result.column(name) for name in arrays} == {name: array.tolist() for name, array in arrays.items()}
    assert (result.types["big"], result.types["half"], result.plan.classes) == ("int16", "halffloat", ["0", "1"])


def test_names_of_arrays_tell_splits_and_shards(tmp_path):
    np.savez(tmp_path / "keras.npz", x_train=[[1], [2]], y_train=[0, 1], x_test=[[3]], y_test=[1])
    result = read(tmp_path / "keras.npz", label_column="y")
    assert result.splits["test"] == [{"key": "keras/test:0", "x": [3], "label": 1}]
    (tmp_path / "parts").mkdir()
    for n in range(2):
        np.save(tmp_path / "parts" / f"rows_{n}", np.array([(n, 0.5)], [("a", "i4"), ("b", "f8")]))
    assert read(tmp_path / "parts").splits == {"train": [{"key": f"{n}:0", "a": n, "b": 0.5} for n in range(2)]}


def test_several_inputs_may_be_the_columns_of_one_table(tmp_path):
    np.save(tmp_path / "x", [1.5])
    np.save(tmp_path / "y", [2])
    assert read(tmp_path / "x.npy", tmp_path / "y.npy").splits["train"] == [{"key": "arrays:0", "x": 1.5, "y": 2}]


def test_a_uuid_is_a_key(tmp_path):
    key = "fc924ec6-2101-4ec0-bf3e-ba1b2e0ccf6f"
    duckdb.sql(f"select '{key}'::uuid as key, '{key}'::uuid as other").write_parquet(str(tmp_path / "t.parquet"))
    assert read(tmp_path).splits["train"] == [{"key": key, "other": bytes.fromhex(key.replace("-", ""))}]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["polars.arrow", "stream.arrow", "arrow.parquet", "pandas.json", "t.npy", "t.npz"])
def test_a_changed_byte_is_no_crash_and_a_cut_is_noticed(tmp_path, name):
    path, random = tmp_path / name, np.random.default_rng(0)
    if name in WRITERS:
        WRITERS[name](NESTED, str(path))
    else:
        (np.save if name == "t.npy" else np.savez)(path, np.ones((3, 2)))
    data = path.read_bytes()
    for at in random.integers(1, len(data), 25).tolist():
        path.write_bytes(data[:at] + bytes([random.integers(256)]) + data[at + 1 :])
        with contextlib.suppress(PrebatchError):
            read(path)
        path.write_bytes(data[:at])
        with pytest.raises(PrebatchError):
            read(path)


def test_arrays_that_are_refused(tmp_path):
    np.savez(tmp_path / "t.npz", a=[1, 2], b=[1], c=np.array([{}, []], object))
    with pytest.raises(PrebatchError, match="Python objects"):
        read(tmp_path)
    with pytest.raises(PrebatchError, match=r"a\.npy has 2 rows, but .*b\.npy has 1"):
        read(tmp_path, columns=["a", "b"])
    assert read(tmp_path, columns=["a"]).column("a") == [1, 2]
