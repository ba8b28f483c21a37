import gc
import itertools
import os
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prebatch
from tests.datasets import numbered, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore:This host reads about")


def first(loop, count):
    return list(itertools.islice(loop, count))


def joined(batches, name):
    return np.concatenate([batch[name] for batch in batches])


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    def make(count, stored_batch=4):
        root = tmp_path_factory.getbasetemp() / f"sized-{count}-{stored_batch}"
        if not root.exists():
            write_dataset(root, {"train": numbered(count)}, stored_batch=stored_batch, batches_per_shard=8)
        return prebatch.open(root)

    return make


shapes = {
    "count": st.sampled_from([1, 2, 3, 7, 16, 33, 150, 411]),
    "stored": st.sampled_from([1, 4, 5]),
    "hosts": st.integers(1, 8),
    "host_rows": st.integers(1, 9),
}


@settings(max_examples=60)
@given(**shapes, seed=st.integers(-5, 2**70), start=st.integers(0, 40))
def test_training_is_one_permutation_after_another_on_any_hosts(sized, count, stored, hosts, host_rows, seed, start):
    ds, batch = sized(count, stored), hosts * host_rows
    steps = start + 2 * count // batch + 2
    whole = first(ds.train(batch, seed=seed), steps)
    rows = joined(whole, "_index")
    for epoch in range(len(rows) // count):
        assert sorted(rows[epoch * count : (epoch + 1) * count]) == list(range(count))
    np.testing.assert_array_equal(joined(whole, "_epoch"), np.arange(len(rows)) // count)
    for name in ("label", "odd", "image"):
        np.testing.assert_array_equal(joined(whole, name), numbered(count)[name][rows], strict=True)

    for host in range(hosts):
        part = first(ds.train(batch, seed=seed, start_step=start, host_index=host, host_count=hosts), steps - start)
        for name in ("image", "_index", "_epoch"):
            expected = [step[name][host * host_rows : (host + 1) * host_rows] for step in whole[start:]]
            np.testing.assert_array_equal(joined(part, name), np.concatenate(expected))


@settings(max_examples=60)
@given(**shapes)
def test_evaluation_gives_every_example_once_and_pads_with_zeros(sized, count, stored, hosts, host_rows):
    ds, batch = sized(count, stored), hosts * host_rows
    columns = ["key", "image", "label", "odd"]
    per_host = [list(ds.eval(batch, host_index=h, host_count=hosts, columns=columns)) for h in range(hosts)]
    steps = -(-count // batch)
    assert {len(batches) for batches in per_host} == {steps}
    in_order = [part for step in zip(*per_host, strict=True) for part in step]
    assert {part["image"].shape for part in in_order} == {(host_rows, 2, 5, 3)}
    padding = steps * batch - count
    assert joined(in_order, "_index").tolist() == [*range(count), *[-1] * padding]
    assert joined(in_order, "_mask").tolist() == [True] * count + [False] * padding
    assert joined(in_order, "key").tolist() == numbered(count)["key"] + [""] * padding
    for name in columns[1:]:
        np.testing.assert_array_equal(joined(in_order, name)[:count], numbered(count)[name], strict=True)
        assert not joined(in_order, name)[count:].any()


def test_a_host_may_get_only_padding(sized):
    (batch,) = sized(3).eval(16, host_index=3, host_count=4, devices=2)
    assert batch["image"].shape == (2, 2, 2, 5, 3)
    assert not batch["_mask"].any()


def test_resuming_at_every_step_of_three_epochs(sized):
    ds, batch = sized(411), 12
    steps = 3 * 411 // batch + 1
    whole = first(ds.train(batch, seed=5), steps + 2)
    for step in range(steps):
        resumed = first(ds.train(batch, seed=5, start_step=step, host_index=1, host_count=3), 2)
        assert joined(resumed, "label").tolist() == [
            *whole[step]["label"][4:8],
            *whole[step + 1]["label"][4:8],
        ]


def test_stored_batches_may_have_any_row_counts(tmp_path):
    ds = prebatch.open(write_dataset(tmp_path, {"train": numbered(20)}, row_counts=[4, 1, 9, 2, 4]))
    assert sorted(joined(first(ds.train(5), 4), "label")) == list(range(20))
    assert joined(list(ds.eval(5)), "label").tolist() == list(range(20))


def test_default_columns_are_numeric_and_devices_add_an_axis(sized):
    flat, stacked = next(sized(33).train(8)), next(sized(33).train(8, devices=4, columns=["key", "label"]))
    assert set(flat) == {"label", "odd", "image", "_index", "_epoch"}
    assert set(stacked) == {"key", "label", "_index", "_epoch"}
    assert stacked["key"].tolist() == [[f"row-{i}-é" for i in pair] for pair in flat["label"].reshape(4, 2)]


def test_held_batches_stay_valid_and_writing_to_one_harms_nothing(sized):
    held = []
    for batch in itertools.islice(sized(150).train(8), 300):
        held.append((batch, batch["image"].copy()))
        batch["label"][:] = -7
    gc.collect()
    assert all((batch["image"] == copy).all() for batch, copy in held)
    assert joined(list(sized(150).eval(10)), "label").tolist() == list(range(150))


def test_a_second_pass_restarts_evaluation_but_continues_training(sized):
    evaluation, training = sized(33).eval(8), sized(33).train(8)
    assert len(list(evaluation)) == len(list(evaluation)) == len(evaluation) == 5
    pieces = [*first(training, 2), next(training), *first(training, 2)]
    assert joined(pieces, "_index").tolist() == joined(first(sized(33).train(8), 5), "_index").tolist()
    assert training.step == 5


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="reads /proc")
def test_leaving_a_loop_early_leaks_no_thread_or_file(tmp_path):
    ds = prebatch.open(write_dataset(tmp_path, {"train": numbered(400)}))

    def resources():
        """Threads and sockets that earlier tests left may end meanwhile, so only new ones count."""
        with open("/proc/self/maps") as maps:
            is_mapped = str(tmp_path) in maps.read()
        return set(threading.enumerate()) - threads, max(len(os.listdir("/proc/self/fd")) - files, 0), is_mapped

    gc.collect()
    threads, files, before = set(threading.enumerate()), len(os.listdir("/proc/self/fd")), (set(), 0, False)
    gc.disable()
    try:
        for loop in (ds.train(4), ds.eval(4), ds.paired(4)):
            for _ in loop:
                break
            assert resources() == before
        with ds.train(4) as loop:
            next(held := iter(loop))
        assert (resources(), list(held)) == (before, [])
        next(ds.train(4))
        assert resources() == before
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_program_exits_with_a_loop_open_and_imports_nothing_heavy(sized):
    program = (
        "import prebatch, sys\n"
        "loop = prebatch.open(sys.argv[1]).train(4); next(loop)\n"
        "print(sorted({'apache_beam', 'tensorflow', 'cv2', 'jax', 'pandas', 'transforms'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", program, sized(33).root], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[]\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "whole number"),
        ({"batch_size": 10, "host_index": 0, "host_count": 4}, "among 4 hosts"),
        ({"batch_size": 8, "host_index": 2, "host_count": 2}, "out of range"),
        ({"batch_size": 8, "host_count": 2}, "both host_index and host_count"),
        ({"batch_size": 8, "devices": 3}, "among 3 devices"),
        ({"batch_size": 8, "start_step": -1}, "start_step"),
        ({"batch_size": 8, "columns": ["lable"]}, "Did you mean 'label'"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(sized, arguments, message):
    with pytest.raises(ValueError, match=message):
        sized(33).train(**arguments)


def test_only_hosts_that_share_a_lane_are_warned(sized):
    with pytest.warns(UserWarning, match="2 times the bytes"):
        sized(33).train(8, host_index=0, host_count=4)
    with warnings.catch_warnings(action="error"):
        sized(33).train(8, host_index=0, host_count=2)
        sized(33).train(3)


def test_pairs_have_their_own_sizes_and_seeds_and_resume_on_any_hosts(tmp_path, sized):
    ds = prebatch.open(write_dataset(tmp_path, {"train": numbered(90), "train_labelled": numbered(12, start=1000)}))
    pairs = first(ds.paired(4, unlabelled_multiplier=2.5, seed=3), 9)
    assert sorted(joined([pair[0] for pair in pairs], "label")) == list(range(90))
    assert sorted(joined([pair[1] for pair in pairs[:3]], "label")) == list(range(1000, 1012))
    resumed = next(ds.paired(4, unlabelled_multiplier=2.5, seed=3, start_step=7, host_index=1, host_count=2))
    assert [side["label"].tolist() for side in resumed] == [
        pairs[7][0]["label"][5:].tolist(),
        pairs[7][1]["label"][2:].tolist(),
    ]
    unlabelled, labelled = next(sized(411).paired(16))
    assert len(set(unlabelled["label"]) & set(labelled["label"])) < 8
    with pytest.raises(ValueError, match="leaves no rows"):
        ds.paired(4, unlabelled_multiplier=0.03125)
