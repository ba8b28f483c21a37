"""Which rows an append adds, what `dropped` says of the others, and what is left of a removed one."""

import pytest

import prebatch
from beam_jobs.changes.annotating import annotate
from beam_jobs.changes.appending import append
from beam_jobs.changes.compacting import compact
from beam_jobs.changes.listing import dropped
from beam_jobs.changes.removing import remove
from beam_jobs.changes.selecting import select
from prebatch.errors import PrebatchError
from tests.builds import build
from tests.changes import changed
from tests.changes.changed import rows, table

pytestmark = pytest.mark.slow


def numbers(path, *values):
    path.parent.mkdir(exist_ok=True)
    return table(path, ({"x": x} for x in values))


def stored(root, split="train"):
    return {key: row["x"] for key, row in rows(root, split).items()}


@pytest.fixture
def root(tmp_path):
    """Has 0, and the rows of june/data.csv, all without keys."""
    prebatch.write([{"x": 0}], tmp_path / "ds", show_progress=False)
    append(tmp_path / "ds", numbers(tmp_path / "june/data.csv", 1, 2, 2))
    return tmp_path / "ds"


def test_a_file_with_the_name_of_another_gets_other_keys(root, tmp_path):
    append(root, numbers(tmp_path / "july/data.csv", 1, 5))
    assert stored(root) == {"0": 0, "data:0": 1, "data:1": 2, "data:2": 2, "data@2:0": 1, "data@2:1": 5}
    remove(root, ["0"])
    with pytest.raises(PrebatchError, match="--skip-stored"):
        append(root, tmp_path / "july/data.csv")


@pytest.mark.parametrize("grown", [(1, 2, 2, 2, 7), (7, 2, 2, 1, 2)])
def test_skip_stored_adds_what_a_file_has_gained_wherever_it_stands(root, tmp_path, grown):
    annotate(root, table(tmp_path / "t.csv", [{"key": "data:0", "x": 100}]))
    compact(root)
    append(root, numbers(tmp_path / "june/data.csv", *grown), skip_stored=True)
    assert sorted(stored(root).values()) == [0, 2, 2, 2, 7, 100]
    remove(root, ["data:1"])
    compact(root)
    assert not append(root, tmp_path / "june/data.csv", skip_stored=True).is_changed


def test_skip_stored_refuses_rows_that_may_be_equal_by_chance(root, tmp_path):
    before = changed.files(root)
    with pytest.raises(PrebatchError, match="equal by chance"):
        append(root, numbers(tmp_path / "july/data.csv", 2, 9), skip_stored=True)
    assert changed.files(root) == before


def test_a_key_that_two_splits_have_needs_a_split(tmp_path):
    prebatch.write({split: [{"x": 1}, {"x": 2}] for split in ("train", "test")}, tmp_path / "ds", show_progress=False)
    with pytest.raises(PrebatchError, match="--split train or --split test"):
        remove(tmp_path / "ds", [0])
    annotate(tmp_path / "ds", table(tmp_path / "t.csv", [{"key": 0, "Split": "Test", "X": 7}]))
    assert (stored(tmp_path / "ds"), stored(tmp_path / "ds", "test")) == ({"0": 1, "1": 2}, {"0": 7, "1": 2})


def test_dropped_records_are_listed_and_can_be_erased(tmp_path):
    def lines(name, *texts):
        cells = (dict(zip(("key", "x", "split"), text.split(), strict=True)) for text in texts)
        return table(tmp_path / name, cells)

    root, first = (
        tmp_path / "ds",
        ["ann 1 train", "SECRET1 1 train", "cy 2 train", "di 2 test", "SECRET2 SECRET3 train"],
    )
    raw = lines("raw.csv", *first, "SECRET4 4 train", "eve 5 train")
    build("table", raw, root, dedupe="x", max_bad=1, columns={"x": {"type": "int64"}})
    append(root, lines("more.csv", "fay 4 train", "gus 2 train", "hal 5 test", "ida 6 train"))
    assert {(one.key, one.reason, one.kept) for one in dropped(root)} == {
        ("ann", "duplicate", "SECRET1"),
        ("cy", "in_evaluation", "di"),
        ("SECRET2", "quarantined", None),
        ("fay", "duplicate", "SECRET4"),
        ("gus", "in_evaluation", "di"),
        ("eve", "in_evaluation", "hal"),
    }
    remove(root, ["SECRET1", "SECRET2", "SECRET4"])
    split = compact(root).manifest.splits["train"]
    assert (split.read, split.filtered) == (9, {"duplicate": 2, "in_evaluation": 3, "removed": 3})
    assert not append(root, raw, skip_stored=True).is_changed
    assert stored(root) == {"ida": 6}
    assert not [path for path, data in changed.files(root).items() if b"SECRET" in data]


def test_a_renamed_file_that_grows_keeps_its_name_and_lists_each_copy_once(root, tmp_path):
    """`data@2:10` would win over the stored `data@2:2` in a build of the whole file."""
    path, keys = tmp_path / "july/data.csv", {"dedupe": "x"}
    append(root, numbers(path, 1, *range(11, 20)), keys)
    remove(root, ["data:0"])
    append(root, numbers(path, 1, *range(11, 20), 12, 30, 30), keys, skip_stored=True)
    assert stored(root)["data@2:2"] == 12 and stored(root)["data@2:11"] == 30
    copies = {record.key for record in dropped(root) if record.reason == "duplicate"}
    assert copies == {"data@2:0", "data@2:10", "data@2:12"}
    assert not append(root, path, keys, skip_stored=True).is_changed


def test_a_row_that_was_deleted_as_hidden_and_then_removed_stays_out(root, tmp_path):
    select(root, "x != 1")
    compact(root, drop_hidden=True)
    remove(root, ["data:0"])
    select(root, None)
    append(root, numbers(tmp_path / "june/data.csv", 1, 2, 2, 3), skip_stored=True)
    assert sorted(stored(root).values()) == [0, 2, 2, 3]


def test_skip_stored_with_new_rows_in_only_one_of_two_splits(tmp_path):
    root = changed.written(tmp_path / "ds", 4)
    lines = [changed.example(1000) | {"split": "test"}, changed.example(4) | {"split": "train"}]
    append(root, table(tmp_path / "all.csv", lines), skip_stored=True)
    assert (len(rows(root)), len(rows(root, "test"))) == (5, 7)


@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_removed_record_without_a_key_stays_out_though_it_was_never_stored(tmp_path, is_compacted):
    raw, root = numbers(tmp_path / "data.csv", 1, "private", 2, 3), tmp_path / "ds"
    build("table", raw, root, max_bad=1)
    remove(root, ["data:1"])
    if is_compacted:
        compact(root)
    split = append(root, numbers(raw, 1, "private", 2, 3, 4), skip_stored=True).manifest.splits["train"]
    assert (split.examples, split.filtered, split.quarantined) == (4, {"removed": 1}, 0)
    compact(root)
    assert not [path for path, data in changed.files(root).items() if b"private" in data]
    with pytest.raises(PrebatchError, match=r"'data(@2)?:1'.*where a removed record did"):
        append(root, numbers(raw, 1, 9, 2, 3, 4), skip_stored=True)


def test_a_row_is_known_in_another_split_after_its_label_was_replaced(tmp_path):
    root = changed.written(tmp_path / "ds", count=3)
    annotate(root, table(tmp_path / "t.csv", ({"key": key, "label": 2} for key in ("r0", "r1"))))
    remove(root, ["r0"])
    compact(root)
    append(root, table(tmp_path / "test.csv", map(changed.example, [0, 1, 5])), skip_stored=True)
    assert rows(root, "test").keys() & {"r0", "r1", "r5"} == {"r5"}


def test_a_corrected_value_that_an_evaluation_row_has_hides_the_training_row(tmp_path):
    lines = [{"key": f"r{n}", "x": n, "split": "test" if n == 3 else "train"} for n in range(4)]
    build("table", table(tmp_path / "raw.csv", lines), root := tmp_path / "ds", dedupe="x")
    for key, x, expected in ("r0", 3, {"r1", "r2"}), ("r0", 0, {"r0", "r1", "r2"}), ("r3", 1, {"r0", "r2"}):
        annotate(root, table(tmp_path / "t.csv", [{"key": key, "x": x}]))
        assert stored(root).keys() == expected
    with pytest.raises(PrebatchError, match="`dedupe` holds for the whole dataset"):
        append(root, tmp_path / "raw.csv", {"dedupe": "key"})


@pytest.mark.parametrize("has_row", [True, False])
def test_a_file_with_no_row_left_counts_its_dropped_records_once(root, tmp_path, has_row):
    file, keys = tmp_path / "data.jsonl", {"max_bad": 1}
    file.write_text('{"x": 8}\n' * has_row + '{"x": 1.5}\n')
    append(root, file, keys)
    if has_row:
        remove(root, ["data@2:0"])
        compact(root)
    else:
        remove(root, ["0"])
    assert not append(root, file, keys, skip_stored=True).is_changed
    assert prebatch.open(root).manifest.splits["train"].quarantined == 1
