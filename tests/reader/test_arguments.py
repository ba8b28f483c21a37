"""Which columns a loop gives, and when it must be told its host."""

import numpy as np
import pytest

import prebatch
from tests.datasets import numbered, write_dataset
from tests.release.test_compatibility import FIXTURE


def test_lists_are_padded_with_their_lengths():
    ds = prebatch.open(FIXTURE)
    for batch in (
        next(ds.train(40, columns=["key"], pad_to={"tokens": 3})),
        *ds.eval(40, columns=["key"], pad_to={"tokens": 3}),
    ):
        lengths = [int(key or 0) % 3 for key in batch["key"]]
        assert batch["tokens_length"].tolist() == lengths
        np.testing.assert_array_equal(batch["tokens"], np.array([[0, int(n == 2), 0] for n in lengths]), strict=True)
    assert {"label", "tokens"} <= next(ds.train(8, pad_to={"tokens": 2})).keys()
    assert [side["tokens"].shape for side in next(ds.paired(8, devices=2, pad_to={"tokens": 5}))] == [(2, 4, 5)] * 2


def test_a_longer_list_is_cut_only_on_request():
    ds = prebatch.open(FIXTURE)
    with pytest.raises(prebatch.UsageError, match=r"'tokens' of row \d+ has 2 values.*truncate=True"):
        list(ds.eval(8, pad_to={"tokens": 1}))
    (batch,) = ds.eval(34, columns=["key"], pad_to={"tokens": 1}, truncate=True)
    assert batch["tokens_length"].tolist() == [min(int(key) % 3, 1) for key in batch["key"]]


@pytest.mark.parametrize(
    ("pad_to", "message"),
    [
        (128, "columns and their lengths"),
        ({"token": 4}, "Did you mean 'tokens'"),
        ({"text": 4}, "'text' is string"),
        ({"as_original": 4}, "for columns of lists"),
        ({"tokens": 0}, "at least 1"),
        ({"tokens": 10**12}, "the limit is"),
    ],
)
def test_bad_padding_is_refused_at_once(pad_to, message):
    with pytest.raises(prebatch.UsageError, match=message):
        prebatch.open(FIXTURE).train(8, pad_to=pad_to)


def test_a_split_with_no_numeric_column_asks_for_columns(tmp_path):
    ds = prebatch.open(write_dataset(tmp_path, {"train": {"key": list("abcd"), "text": list("wxyz")}}))
    for make in (ds.train, ds.eval, ds.paired):
        with pytest.raises(prebatch.UsageError, match=r"Pass columns=.*text \(string\)"):
            make(4)
    assert next(ds.eval(4, columns=["text"]))["text"].tolist() == list("wxyz")
    assert next(ds.eval(4, columns=[])).keys() == {"_index", "_mask"}


def test_several_ranks_must_say_which_rows_are_theirs(tmp_path, monkeypatch):
    ds = prebatch.open(write_dataset(tmp_path, {"train": numbered(8)}))
    made_before = ds.train(4)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for call in (lambda: ds.train(4), lambda: ds.eval(4), lambda: ds.paired(4), lambda: next(made_before)):
        with pytest.raises(prebatch.UsageError, match="PyTorch runs 2 ranks"):
            call()
    assert len(next(ds.train(8, host_index=1, host_count=2))["label"]) == 4
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert len(next(ds.train(8))["label"]) == 8
