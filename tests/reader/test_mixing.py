"""`prebatch.mix`. tests/format/test_mix_order.py has the properties of its order."""

import itertools
import pathlib
import pickle

import numpy as np
import pytest

import prebatch
from benchmarks import stores
from tests.coded import write_coded
from tests.datasets import numbered, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore:This host reads about")

SIZES, FIRST = (41, 7, 90), (0, 1000, 2000)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return [
        prebatch.open(
            write_dataset(tmp_path_factory.mktemp("part"), {"train": numbered(size, first)}, stored_batch=stored)
        )
        for size, first, stored in zip(SIZES, FIRST, (4, 2, 8), strict=True)
    ]


def joined(loop, steps):
    batches = list(itertools.islice(loop, steps))
    return {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}


def opened(folder, columns=None, **fields):
    return prebatch.open(write_dataset(folder, {"train": columns or numbered(9)}, **fields))


def test_each_dataset_has_its_share_and_its_own_epochs(three):
    weights = [0.5, 0.2, 0.3]
    run = joined(prebatch.mix(three, weights).train(12, seed=3, columns=["key", "label", "image"]), 80)
    np.testing.assert_array_equal(run["label"], np.take(FIRST, run["_source"]) + run["_index"])
    everything = numbered(2090)
    np.testing.assert_array_equal(run["image"], everything["image"][run["label"]])
    assert run["key"].ravel().tolist() == [everything["key"][at] for at in run["label"].ravel()]
    for place, (size, weight) in enumerate(zip(SIZES, weights, strict=True)):
        own = run["_source"] == place
        assert np.abs(own.sum(1).cumsum() - weight * 12 * np.arange(1, 81)).max() < 2
        assert run["_epoch"][own].tolist() == [at // size for at in range(own.sum())]
        assert sorted(run["_index"][own][size : 2 * size]) == list(range(size))


@pytest.mark.slow
def test_a_step_is_the_same_on_any_hosts_after_a_resume_and_when_streamed(three, tmp_path):
    whole = joined(prebatch.mix(three, [5, 2, 3]).train(12, seed=3), 50)
    with stores.serve("http", tmp_path) as store:
        streamed = [prebatch.open(store.upload(pathlib.Path(ds.root))) for ds in three[:2]]
        mixed = pickle.loads(pickle.dumps(prebatch.mix([*streamed, three[2]], np.array([0.5, 0.2, 0.3]))))
        loops = [mixed.train(12, seed=3, start_step=37, host_index=at, host_count=3, devices=2) for at in range(3)]
        slices = [joined(loop, 13) for loop in loops]
    assert loops[0].step == mixed.stats()["step"] == 50
    for name, values in whole.items():
        resumed = np.concatenate([part[name] for part in slices], 1)
        np.testing.assert_array_equal(resumed.reshape(values[37:].shape), values[37:], strict=True)


def test_a_weight_of_zero_keeps_the_others_places(three):
    assert set(next(prebatch.mix(three, [1, 0, 1]).train(8))["_source"]) == {0, 2}
    assert (
        len({prebatch.mix(three, weights).fingerprint for weights in ([1, 0, 1], [2, 0, 2], [1, 1, 0], [2, 0, 1])}) == 3
    )


def test_codecs_and_unread_columns_may_differ(tmp_path):
    pixels = np.arange(8 * 12, dtype=np.uint8).reshape(8, 2, 2, 3)
    packed = prebatch.open(write_coded(tmp_path / "a", [{"image": image} for image in pixels], {"image": "zstd"}))
    mixed = prebatch.mix([packed, opened(tmp_path / "b", {"extra": np.arange(8), "image": pixels + 100})], [1, 1])
    assert mixed.spec == {"image": prebatch.Column("uint8", (2, 2, 3))}
    batch = next(mixed.train(8, columns=["image"]))
    np.testing.assert_array_equal(batch["image"], pixels[batch["_index"]] + 100 * batch["_source"][:, None, None, None])
    with pytest.raises(prebatch.UsageError, match=r"'extra': it is absent in datasets\[0\] and int64 in datasets\[1\]"):
        mixed.train(8)


@pytest.mark.parametrize("change", [{"label": np.arange(9)}, {"image": np.zeros((9, 2, 4, 3), np.uint8)}])
def test_columns_that_disagree_are_refused_by_name(three, tmp_path, change):
    with pytest.raises(prebatch.UsageError, match=f"disagree on the column '{next(iter(change))}'"):
        prebatch.mix([three[0], opened(tmp_path, numbered(9) | change)], [1, 1]).train(4)


def test_labels_must_mean_the_same(tmp_path):
    few, more, other = (opened(tmp_path / names, classes=list(names)) for names in ("ab", "abc", "ba"))
    assert prebatch.mix([few, more], [1, 1]).classes == ["a", "b", "c"]
    with pytest.raises(prebatch.UsageError, match=r"class 0 is 'a' in datasets\[0\] and 'b' in datasets\[1\]"):
        prebatch.mix([few, other], [1, 1]).train(4)
    assert "label" in next(prebatch.mix([few, other], [1, 1], same_classes=False).train(4))


def test_labels_of_boxes_must_mean_the_same(tmp_path):
    row = {"boxes": prebatch.Ragged(np.float32([[0, 0, 2, 2]])), "box_labels": prebatch.Ragged(np.int32([0]))}
    for names in ("ab", "ba"):
        prebatch.write([row] * 4, tmp_path / names, classes=list(names), roles={"boxes": "boxes"}, show_progress=False)
    datasets = [prebatch.open(tmp_path / names) for names in ("ab", "ba")]
    with pytest.raises(prebatch.UsageError, match="disagree on the column 'box_labels'"):
        prebatch.mix(datasets, [1, 1]).train(4)
    assert "box_labels" in next(prebatch.mix(datasets, [1, 1], same_classes=False).train(4))


def test_soft_labels_must_mean_the_same(tmp_path):
    for names in ("ab", "ba"):
        prebatch.write(
            [{"top_labels": np.int32([0, 1])}] * 4, tmp_path / names, classes=list(names), show_progress=False
        )
    with pytest.raises(prebatch.UsageError, match="disagree on the column 'top_labels'"):
        prebatch.mix([prebatch.open(tmp_path / names) for names in ("ab", "ba")], [1, 1]).train(4)


def test_mixup_does_not_add_up_labels_of_two_tasks(tmp_path):
    tasks = [opened(tmp_path / names, classes=list(names)) for names in ("ab", "xy")]
    with pytest.raises(prebatch.UsageError, match="labels that mean different things"):
        prebatch.mix(tasks, [1, 1], same_classes=False).online("mixup(1, classes=2)", training=True)
    apart = prebatch.mix(tasks, [1, 1], same_classes=False, per="batch")
    assert apart.online("mixup(1, classes=2)", training=True).has("mixup")


def test_online_ops_need_agree_only_on_what_they_use(tmp_path):
    def with_mean(mean, online):
        statistics = {"statistics": {"image": {"mean": [mean] * 3, "std": [1] * 3}}}
        return opened(tmp_path / f"{mean}{online}", recipe={"online": online}, attributes=statistics)

    mixed = prebatch.mix([with_mean(1, "0_to_1"), with_mean(2, "0_to_1")], [1, 1])
    batch = next(mixed.train(4))
    result = mixed.online(training=True)(batch)
    np.testing.assert_allclose(result["image"], batch["image"] / 255, atol=1e-6)
    assert result["_source"].tolist() == batch["_source"].tolist()
    with pytest.raises(prebatch.UsageError, match="disagree on `statistics`"):
        mixed.online("normalize", training=True)(batch)
    with pytest.raises(prebatch.UsageError, match="disagree on their recipes' `online`"):
        prebatch.mix([with_mean(1, "0_to_1"), with_mean(1, "flip_lr")], [1, 1]).online(training=True)


def test_pairs_mix_the_labelled_rows_too(three, tmp_path):
    partly = prebatch.open(write_dataset(tmp_path, {"train": numbered(20, 500), "train_labelled": numbered(4, 700)}))
    unlabelled, labelled = next(prebatch.mix([three[1], partly], [1, 1]).paired(8))
    assert sorted(unlabelled["label"] // 100) == [5] * 4 + [10] * 4
    assert sorted(labelled["label"] // 100) == [7] * 4 + [10] * 4


def test_bad_arguments_are_refused(three):
    for message, call in {
        "3 datasets and 2 weights": lambda: prebatch.mix(three, [1, 1]),
        r"weights\[1\] must be": lambda: prebatch.mix(three, [1, -1, 1]),
        "not nan": lambda: prebatch.mix(three, [1, float("nan"), 1]),
        "Every weight is 0": lambda: prebatch.mix(three, [0, 0, 0]),
        "takes 1 to": lambda: prebatch.mix([], []),
        "datasets must be a list": lambda: prebatch.mix(three[0], [1]),
        r"datasets\[0\] is 'folder'": lambda: prebatch.mix(["folder"], [1]),
        "is for training": lambda: prebatch.mix(three, [1, 1, 1]).eval(4),
        "Did you mean 'label'": lambda: prebatch.mix(three, [1, 1, 1]).train(4, columns=["lable"]),
    }.items():
        with pytest.raises(prebatch.UsageError, match=message):
            call()
