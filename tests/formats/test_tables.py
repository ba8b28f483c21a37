import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_jobs.formats.tables import Batch, TextLayout, open_table, reader
from beam_jobs.formats.tables.batch import Mark
from prebatch.errors import InputError


def table_of(data, name="t.csv", required=(), **options):
    data = data.encode() if isinstance(data, str) else data
    return open_table(name, required, opener=lambda: io.BytesIO(data), **options)


def rows_of(table, names=None):
    """{row number: cells}"""
    rows = {}
    for batch in table.batches(names or table.columns):
        batch.raise_first_problem()
        cells = zip(*(column.to_pylist() for column in batch.columns.values()), strict=True)
        rows.update(zip(batch.rows.tolist(), map(list, cells), strict=True))
    return rows


cells = st.text(st.sampled_from('ab é日",;\t|\r\n\ufeff\0\\'), max_size=6)


@pytest.mark.slow
@settings(max_examples=200)
@given(
    rows=st.lists(st.lists(cells, min_size=3, max_size=3), max_size=8),
    separator=st.sampled_from(",\t;|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    block=st.sampled_from([1, 3, 17, 1000]),
)
def test_reads_what_the_csv_module_writes_wherever_blocks_are_cut(rows, separator, quoting, block):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([["x", "y", "z"], *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "BLOCK_BYTES", block)
        found = rows_of(table_of(text.getvalue()))
    assert found == {number: row for number, row in enumerate(rows, 2) if "".join(row).strip()}


@pytest.mark.parametrize(
    "text",
    [
        'id,text\n007,"a, b"\n1e3,5" disk\n',
        '\ufeffID ; Text\r\n007;   "a, b"\r\n\r\n;\r\n1e3; 5" disk',
        'sep=;\nid;text;\n007;a, b;\n   \n1e3;5" disk;\n\n\n',
        'Exported by,me\nOn,Monday\n\nid,text\n007,"a, b"\n1e3,5" disk\n',
        'Reviews, all of them\r\rtext\tid\ra, b\t007\r5" disk\t1e3\r',
    ],
)
def test_spellings_of_one_table(text):
    found = rows_of(table_of(text, required=["id", "text"]), ["id", "text"])
    assert list(found.values()) == [["007", "a, b"], ["1e3", '5" disk']]


def test_a_row_of_data_is_not_taken_for_the_header():
    table = table_of("name,kind\na,image\nb,sound\n", likely=["image"])
    assert table.columns == ["name", "kind"]
    assert table_of("My list\n\nname,kind\na,b\n").columns == ["name", "kind"]
    assert rows_of(table_of("text\nwell; yes\nno | yes\n")) == {2: ["well; yes"], 3: ["no | yes"]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('a,b\n1,2\n3,"never closed\n4,5\n', "row 3: a cell opens a quote"),
        ('a,b\n1,"x\ny"\n"Hi" he said,2\n', "row 3: .*plain text"),
        ('a,b\n1,"open\n2,x\n3,"open\n', "row 2: a cell opens a quote"),
        ("a,b\n1,2\n\n1,2,3\n", "row 4: expected 2 cells.* found 3"),
        (b"a,b\n1,caf\xe9\n", "row 2: this is not UTF-8"),
        pytest.param(b"a,b\n" + b"1,2\n" * 300_000 + b"1,\xe9\n", "row 300002: this is not UTF-8", id="late"),
        ("a,b\n".encode("utf-16"), "not UTF-8"),
        ("a,a\n1,2\n", "2 columns named 'a'"),
        ("\n\n", "empty"),
    ],
)
def test_damaged_csv(data, message):
    with pytest.raises(InputError, match=message):
        rows_of(table_of(data))


def test_quotes_as_plain_text_and_no_header():
    table = table_of('"Hi" he said\t1\n"a\t2\n', "t.tsv", layout=TextLayout(["text", "n"], quoted=False))
    assert rows_of(table) == {1: ['"Hi" he said', "1"], 2: ['"a', "2"]}


def test_long_cells_and_large_files_come_in_bounded_batches(tmp_path):
    long = "word\n" * 1_000_000
    text = f'id,text\n0,"{long}"\n' + "1,some words in a row\n" * 500_000
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text.encode(), 1))
    batches = list(open_table(str(tmp_path / "t.csv.gz")).batches(["text"]))
    assert batches[0].columns["text"][0].as_py() == long
    assert sum(map(len, batches)) == 500_001
    assert max(map(len, batches)) < 200_000


def test_a_long_row_of_multi_line_cells_is_refused_without_rescanning():
    with pytest.raises(InputError, match="row 2"):
        rows_of(table_of("a,b\n" + '"\n",' * 200_000 + '"open'))


def test_json_lines_keep_values_as_written():
    records = [
        {"id": 2**63 + 1, "t": "2020-01-01", "l": [1, "a"]},
        {"ID": "007", "t": True, "l": 2},
        {"t": 1.5},
    ]
    table = table_of("\ufeff" + "\r\n\r\n".join(map(json.dumps, records)), "t.jsonl")
    assert rows_of(table) == {
        1: [str(2**63 + 1), "2020-01-01", "[...]"],
        3: ["007", "true", "2"],
        5: [None, "1.5", None],
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "not one JSON object"),
        ('{"a": 1} {"a": 2}', "not one JSON object"),
        ("[1]", "an array"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param('{"a": ' * 70 + "1" + "}" * 70, "over 64 levels", id="70 levels"),
        ('{"a": "\\ud83d"}', "escape pair"),
    ],
)
def test_damaged_json_lines(line, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        rows_of(table_of('{"a": 0}\n' + line, "t.jsonl"))


def test_a_key_that_matters_may_not_turn_up_late(monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 10)
    with pytest.raises(InputError, match="'split' first occurs in row 4"):
        rows_of(table_of('{"a": 0}\n' * 3 + '{"a": 0, "split": "test"}', "t.jsonl", likely=["split"]))


def test_parquet_and_its_truncation(tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"N": [1, None, 3], "c": pa.array(["a", "b", "a"]).dictionary_encode()}), path, 2)
    assert rows_of(open_table(str(path)), ["n", "c"]) == {1: [1, "a"], 2: [None, "b"], 3: [3, "a"]}
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut short"):
        open_table(str(path))


@pytest.mark.parametrize("repeats_one_text", [False, True])
def test_parquet_groups_of_a_few_megabytes_are_read_whole_in_few_batches(tmp_path, repeats_one_text):
    texts = ["long " * 4000 if repeats_one_text and n % 2 else f"{n} " * 300 for n in range(3000)]
    times = pa.array(np.arange(3000) * 1_000_000_007, pa.timestamp("ns"))
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"text": texts, "time": times}), path, use_deprecated_int96_timestamps=True)
    expected = zip(texts, times.cast(pa.string()).to_pylist(), strict=True)
    assert list(rows_of(open_table(str(path)), ["text", "time"]).values()) == list(map(list, expected))
    batches = list(open_table(str(path)).reader.read({"text": 0}, Mark()))
    assert len(batches) < 40
    assert max(batch.columns["text"].nbytes for batch in batches) < 5 << 20


def convert(values, dtype):
    batch = Batch("t", {"n": pa.array(values)}, np.arange(len(values)))
    return batch.numbers("n", dtype).tolist(), sorted(batch.missing), sorted(batch.bad)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_whole_numbers_are_exact(values):
    assert convert(values, "int64") == convert(list(map(str, values)), "int64") == (values, [], [])


def test_numbers_are_never_guessed():
    assert convert([" 1.0", "1e2", "TRUE", "", "N/A", None], "int32") == ([1, 100, 1, 0, 0, 0], [3, 4, 5], [])
    assert convert(["1.5", "1,5", "0x10", "256", "-1", "inf", "#DIV/0!"], "uint8")[2] == list(range(7))
    assert convert([1e39, np.inf, np.nan, 0.5], "float32") == ([0, 0, 0, 0.5], [2], [0, 1])
    assert convert([str(2**63)], "int64")[2] == [0]
