"""Generated Hugging Face folders give the splits and the rows that `datasets` loads from them."""

import gzip
import io
import json
import os
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import prebatch
from beam_jobs.source import NOT_DECLARED
from prebatch.errors import PrebatchError
from tests import tokenizing
from tests.builds import build
from tests.photos import tar
from tests.sources.folders import card, counted, png, read, splits, zipped
from tests.sources.tables.reading import lines, saved

os.environ["HF_HUB_OFFLINE"] = "1"
import datasets  # It reads that setting as it is imported.

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"),
]


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


def rows_of(numbers):
    return [{"text": f"row {n}", "n": n} for n in numbers]


# By extension: the recipe, and a file's content from the numbers of its rows.
KINDS = {
    "csv": ("table", lambda numbers: "text,n\n" + "".join(f"row {n},{n}\n" for n in numbers)),
    "jsonl.gz": ("table", lambda numbers: gzip.compress(lines(*rows_of(numbers)).encode())),
    "parquet": ("table", lambda numbers: parquet(rows_of(numbers))),
    "txt": ("text_lines", lambda numbers: "".join(f"row {n}\n" for n in numbers)),
    "tar": ("webdataset", lambda numbers: tar({f"{n}.txt": f"row {n}".encode() for n in numbers})),
}
# The files without their extension, the README's configurations, and the one to load. @ stands for the extension.
LAYOUTS = {
    "names": (["my_train", "my-valid.1", "test0"], [], None),
    "folders": (["data/train/a", "data/train/b", "data/val/a", "testing_2/a"], [], None),
    "shards": (["data/train-00000-of-00002", "data/train-00001-of-00002", "data/my.extra-00000-of-00001"], [], None),
    "no names": (["a", "more/b"], [], None),
    "listed": (
        ["a", "b/1", "b/deep/2", "c", "unlisted", "test"],
        [{"data_files": splits(train__clean__100=["a.@", "b/**"], validation__clean="c.*")}],
        None,
    ),
    "against their names": (["train", "test"], [{"data_files": splits(train="test.@", test="train.@")}], None),
    "unsplit": (["a1", "a2", "b/a3", "c"], [{"data_files": ["a[0-9].@", "?/*"]}], None),
    "one file in two splits": (["a", "b"], [{"data_files": splits(test=["a.@", "b.@"], small="b.@")}], None),
    "a chosen configuration": (
        ["en/train", "en/eval", "no/train", "no/eval"],
        [{"config_name": "en", "data_dir": "en"}, {"config_name": "no", "data_dir": "no"}],
        "no",
    ),
    "the default configuration": (
        ["x/a", "y/a"],
        [{"config_name": "x", "data_files": "x/*"}, {"config_name": "y", "data_files": "y/*", "default": True}],
        None,
    ),
}


def theirs(folder, config=None):
    return datasets.load_dataset(str(folder), config, cache_dir=str(folder.parent / "cache"))


def plain(value):
    return np.asarray(value).tolist() if isinstance(value, Image.Image | np.ndarray | np.generic) else value


def assert_same(result, loaded, columns=None):
    """`columns` maps their names to ours. By default it is all of theirs."""
    assert set(result.reasons) <= {NOT_DECLARED}
    assert set(result.splits) == set(loaded)
    for split, rows in loaded.items():
        names = columns or {name: name for name in rows.column_names}
        expected = [[plain(row[name]) for name in names] for row in rows]
        ours = [[plain(row[name]) for name in names.values()] for row in result.splits[split]]
        assert sorted(ours) == sorted(expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout, kind):
    (names, configs, config), (recipe, content) = LAYOUTS[layout], KINDS[kind]
    draw = random.Random(layout + kind)
    files = {f"{name}.{kind}": content(range(10 * n, 10 * n + draw.randint(1, 4))) for n, name in enumerate(names)}
    readme = card(*json.loads(json.dumps(configs).replace("@", kind)))
    folder = saved(tmp_path / "in", {**files, "README.md": readme})
    result = read(recipe, folder, config=config)
    assert_same(result, theirs(folder, config), {"txt": "text"} if kind == "tar" else None)
    assert not result.plan.warnings


TITLED = "Made by me\nOn Monday, at noon\n"


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "who,1\nwhat,2\n", {"column_names": ["q", "a"]}),
        ("a.csv", "x,y\nwho,1\n", {"names": ["q", "a"], "header": 0}),
        ("a.csv", "who,1\nwhat,2\n", {"header": None}),
        ("a.csv", "a,b#c\nx,y#z\n", {"sep": "#"}),
        ("a.csv", "a,b\tc\n1,2x\tx\n", {"delimiter": "\t", "encoding": "utf-8", "chunksize": 5}),
        ("a.csv", "x,y\n\nq,a\nwho,1\n", {"skiprows": 2}),
        ("a.csv", "x,y\n\nz,z\nq,a\nwho,1\n", {"skiprows": 1, "header": 1}),
        ("a.csv", TITLED + "who,1\n", {"skiprows": 2, "column_names": ["q", "a"]}),
        ("a.tsv", 'q\ta\n"who\t1\nme"\t2\n', {"quoting": 3}),
        ("a.csv", "q,a,b\nwho,1,2\n", {"usecols": ["q", "b"]}),
        ("a.json", json.dumps({"version": 2, "data": rows_of([1, 2])}, indent=1), {"field": "data"}),
        ("a.parquet", parquet(rows_of(range(6))), {"columns": ["n"], "filters": [["text", "!=", "row 1"]]}),
        ("a.parquet", parquet(rows_of(range(6))), {"filters": [["n", ">", 1], ["n", "not in", [3]]]}),
        ("a.parquet", parquet(rows_of(range(6))), {"filters": [[["n", "<=", 1]], [["text", "in", ["row 5"]]]]}),
        ("a.txt", "one\n\ntwo\nthree", {}),
        ("a.txt", "one\r\n\ntwo\n", {"keep_linebreaks": True}),
        ("a.txt", "one\ntwo\n\n\n\nthree\n", {"sample_by": "paragraph"}),
        ("a.txt", "one\ntwo\n", {"sample_by": "document"}),
        ("a.txt", b"caf\xe9\n", {"encoding": "latin-1"}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_options(tmp_path, name, content, options):
    folder = saved(tmp_path / "in", {name: content, "README.md": card({"data_files": name, **options})})
    loaded = theirs(folder)
    for input in (folder, folder / name, folder / "a.*"):
        result = read("text_lines" if name == "a.txt" else "table", input)
        assert_same(result, loaded)
        assert set(result.splits["train"][0]) == {"key", *loaded["train"].column_names}


@pytest.mark.parametrize(
    "files",
    [
        {"train.zip": zipped({"a.csv": "n\n1\n", "b/c.csv": "n\n2\n"}), "test.zip": zipped({"a.csv": "n\n3\n"})},
        {"a.zip": zipped({"a.jsonl": lines({"n": 1})}), "README.md": card({"data_files": splits(extra="a.zip")})},
        {
            "a.csv": "zip,n\n10115,1\n",
            "README.md": card(
                dataset_info={"features": [{"name": "zip", "dtype": "string"}, {"name": "n", "dtype": "int64"}]}
            ),
        },
        {
            "a.csv": "label\nno\nyes\n",
            "README.md": card({"features": [{"name": "label", "dtype": {"class_label": {"names": ["yes", "no"]}}}]}),
        },
        {"a.csv": "n\n1\n", "b.csv": "n\n2\n", ".huggingface.yaml": "configs:\n- config_name: a\n  data_files: b.csv"},
    ],
)
def test_tables(tmp_path, files):
    folder = saved(tmp_path / "in", files)
    assert_same(read("table", folder), theirs(folder))


def photos(*names):
    return {name: png(10 * number) for number, name in enumerate(names)}


@pytest.mark.parametrize(
    ("files", "config"),
    [
        (photos("train/cat/1.png", "train/dog/2.png", "dev/cat/3.png", "dev/dog/4.png"), None),
        (
            photos("a/cat/1.png", "a/dog/2.png", "b/dog/3.png", "b/cat/4.png", "c/eel/5.png"),
            {"data_files": splits(train="a/**", test="b/**")},
        ),
        (photos("a/cat/1.png", "a/dog/2.png"), {"data_files": "a/**", "drop_labels": True}),
    ],
)
def test_folders_of_photos(tmp_path, files, config):
    folder = saved(tmp_path / "in", files | ({"README.md": card(config)} if config else {}))
    loaded, result = theirs(folder), read("image_folder", folder)
    assert_same(result, loaded)
    assert result.plan.classes == getattr(loaded["train"].features.get("label"), "names", None)


def metadata(*names):
    return "file_name,n\n" + "".join(f"{name},{number}\n" for number, name in enumerate(names))


@pytest.mark.parametrize(
    "files",
    [
        photos("train/a.png", "test/b.png")
        | {"train/metadata.csv": metadata("a.png"), "test/metadata.csv": metadata("b.png")},
        {"train.zip": zipped(photos("a.png", "in/b.png") | {"metadata.csv": metadata("a.png", "in/b.png")})},
        photos("x/a.png", "x/b.png")
        | {"x/metadata.csv": metadata("a.png", "b.png")}
        | {"README.md": card({"data_files": splits(extra="x/*"), "filters": [["n", "==", 1]]})},
    ],
)
def test_photos_with_metadata(tmp_path, files):
    folder = saved(tmp_path / "in", files)
    assert_same(read("table", folder), theirs(folder))


def test_documents_from_text_files(tmp_path):
    configs = [
        {"config_name": name, "data_files": splits(train=f"{name}/a*", test=f"{name}/b*")} for name in ("en", "fr")
    ]
    files = {f"{name}/{file}.txt": f"{name} {file}\nmore\n" for name in ("en", "fr") for file in "ab"}
    folder = saved(tmp_path / "in", {**files, "index.csv": "text\nA title\n", "README.md": card(*configs)})
    keys = {"tokenizer": str(tokenizing.write_tokenizer(tmp_path / "tokenizer")), "config": "fr"}
    assert_same(read("documents", folder, **keys), theirs(folder, "fr"))
    assert read("documents", folder, **keys, document_per="file").column("text") == ["fr a\nmore\n"]


@pytest.mark.parametrize(("recipe", "kind"), [(recipe, kind) for kind, (recipe, _) in KINDS.items()])
def test_a_listed_file_that_is_absent(tmp_path, recipe, kind):
    listed = splits(train=f"a.{kind}", test=[f"b.{kind}", f"c.{kind}"])
    files = {f"{name}.{kind}": KINDS[kind][1]([n]) for n, name in enumerate("ab")}
    folder = saved(tmp_path / "in", {**files, "README.md": card({"data_files": listed})})
    with pytest.raises(FileNotFoundError):
        theirs(folder)
    with pytest.raises(PrebatchError, match=rf"lists c\.{kind}.*`splits`"):
        read(recipe, folder)
    assert list(read(recipe, folder, splits=["train"]).splits) == ["train"]


def test_counts_and_dotted_names_in_a_build(tmp_path):
    config = {"data_files": splits(train__a="a.parquet", test="b.parquet"), "filters": [["n", ">", 0]]}

    def folder(count):
        readme = card(config, dataset_info=counted(**{"train.a": count, "test": 1}))
        return saved(
            tmp_path / "in",
            {"a.parquet": parquet(rows_of(range(4))), "b.parquet": parquet(rows_of([7])), "README.md": readme},
        )

    with pytest.raises(datasets.exceptions.NonMatchingSplitsSizesError):
        theirs(folder(4))
    with pytest.raises(PrebatchError, match=r"train\.a has 3 records.* says 4.*check_counts=false"):
        build("table", folder(4), tmp_path / "out")
    build("table", tmp_path / "in", tmp_path / "out", check_counts=False)
    build("table", folder(3), tmp_path / "right")
    for name, rows in theirs(tmp_path / "in").items():
        ours = prebatch.open(tmp_path / "right", name)
        assert sorted(int(ours[n]["n"]) for n in range(len(ours))) == list(rows["n"])
