import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_jobs.labels import prediction_tables
from prebatch.errors import InputError

CLASSES = ["cat", "dog", "eel"]
EXPECTED = {"key": ["007", "b"], "label": [2, 0], "confidence": [0.5, 1.0]}


def read(path, classes=CLASSES):
    return pa.Table.from_batches(prediction_tables.read(str(path), classes)).to_pydict()


def saved(tmp_path, text, name="p.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        "key,label,confidence\n007,2,0.5\nb,0,1\n",
        "key,label,confidence\n007,eel,5e-1\nb, Cat ,1",
        "\ufeffKey ;LABEL ;Confidence \r\n007;2.0;.5\r\n\r\n;;\r\nb;0;1\r\n",
        "Teacher run\n\nconfidence\tlabel\tkey\tnote\n0.5\t2\t007\t\n  \n1\t0\tb\tx\n",
        'key, label, confidence\r"007", "eel", 0.5\rb, 0, 1\r',
        ",key,label,confidence\n0,007,2.000000000000000000e+00,0.5\n1,b,0,1\n",
    ],
)
def test_spellings_of_one_table(tmp_path, text):
    assert prediction_tables.check(str(saved(tmp_path, text)))
    assert read(tmp_path / "p.csv") == EXPECTED


def test_folder_of_parts_in_any_format(tmp_path):
    saved(tmp_path, json.dumps({"key": "007", "label": "eel", "confidence": 0.5}), "part-0.jsonl")
    pq.write_table(pa.table({"key": ["b"], "label": [0], "confidence": [1.0]}), tmp_path / "part-1")
    saved(tmp_path, "", "_SUCCESS")
    saved(tmp_path, "notes", "README.md")
    assert prediction_tables.check(str(tmp_path))
    assert read(tmp_path) == EXPECTED
    saved(tmp_path, "key,label\nc,1\n", "part-2.csv")
    with pytest.raises(InputError, match=r"part-2\.csv has no confidence"):
        prediction_tables.check(str(tmp_path))


def test_confidence_is_optional(tmp_path):
    path = saved(tmp_path, "key,label\na,7\n")
    assert not prediction_tables.check(str(path))
    assert read(path, None)["label"] == [7]
    assert np.isnan(read(path, None)["confidence"]).all()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,3,1", "'3' in column 'label' is out of range"),
        ("b,-1,1", "'-1' .* out of range"),
        ("b,1.5,1", "'1.5' .* not one of the classes"),
        ("b,cow,1", "'cow' .* not one of the classes"),
        ("b,,1", "'label' has no value"),
        (",1,1", "'key' has no value"),
        ("b,1,NaN", "'confidence' has no value"),
        ("b,1,87", "'87' .* outside 0 to 1"),
        ("b,1,inf", "'inf'"),
        ('b,1,"0,5"', "'0,5' .* not a number"),
        ("b,1", "expected 3 cells"),
    ],
)
def test_errors_name_file_row_and_value(tmp_path, row, message):
    with pytest.raises(InputError, match=rf"p\.csv, row 4: .*{message}"):
        read(saved(tmp_path, f"key,label,confidence\na,0,1\n\n{row}\n"))


def test_class_names_that_are_numbers(tmp_path):
    classes = ["1", "10", "2"]
    with pytest.raises(InputError, match=r"'1' .* ambiguous.*label_name"):
        read(saved(tmp_path, "key,label\na,1\n"), classes)
    assert read(saved(tmp_path, "key,label_name\na,1\nb,10\n"), classes)["label"] == [0, 1]
    assert read(saved(tmp_path, "key,label_number\na,1\n"), classes)["label"] == [1]
    assert read(saved(tmp_path, "key,label\na,1\n"), ["0", "1"])["label"] == [1]


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "empty"), ("key,lable\na,1\n", "Did you mean 'lable'"), ("a,1\nb,2\n", "column 'key'")],
)
def test_check_refuses_a_wrong_header(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        prediction_tables.check(str(saved(tmp_path, text)))


def test_labels_in_the_names_of_folders_and_an_empty_part(tmp_path):
    pq.write_to_dataset(pa.table(EXPECTED), tmp_path, ["label"])
    (tmp_path / "part-9.csv.gz").write_bytes(gzip.compress(b""))
    assert read(tmp_path) == {name: values[::-1] for name, values in EXPECTED.items()}
