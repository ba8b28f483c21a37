"""The order of a weighted mix."""

import itertools
import os
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prebatch import native
from prebatch.format.epochs import Epochs
from prebatch.format.mix_order import MixPart, mixed_windows, shares_of
from prebatch.format.order import Lanes
from prebatch.format.schedule import Schedule

APART = 1_000_000  # Between the datasets' row numbers.
WEIGHTS = st.lists(st.integers(1, 1000) | st.floats(1e-4, 1), min_size=1, max_size=24)


def steps_of(batch_rows, weights, lanes, count, seed=0, start=0):
    """Rows and epochs, as [count, this host's rows]."""
    shares = shares_of([Fraction(weight) for weight in weights])
    parts = [MixPart(at, Epochs(np.array(batch_rows[at]), lanes.stored_batch), at * APART) for at in shares]
    endless = mixed_windows(parts, Schedule((0,), (shares,)), False, Schedule((0,), (lanes,)), seed, start)
    windows = [window[:2] for window in itertools.islice(endless, -(-count // lanes.window_steps))]
    return [np.concatenate(arrays).reshape(-1, lanes.host_rows)[:count] for arrays in zip(*windows, strict=True)]


@given(WEIGHTS, st.integers(0, 10**13))
def test_every_slot_has_one_dataset_and_counts_follow_the_weights(weights, first):
    weights = [Fraction(weight) for weight in weights]
    found = []
    for place, share in shares_of(weights).items():
        found += share.slots(np.arange(share.count(first), share.count(first + 300))).tolist()
        for slots in range(first % 10**9, first % 10**9 + 20):
            assert abs(share.count(slots) - slots * weights[place] / sum(weights)) < 2
    assert sorted(found) == list(range(first, first + 300))


@settings(max_examples=12)
@given(st.data(), st.sampled_from([(12, 2), (12, 5), (24, 4), (6, 16)]), st.integers(0, 9))
def test_epochs_are_exact_on_any_host_count_and_from_any_step(data, sizes, seed):
    batch, stored = sizes
    weights = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    random = np.random.default_rng(seed)
    batch_rows = [[1, *random.integers(0, stored + 1, 8000 // stored)] for _ in weights]
    rows, epochs = steps_of(batch_rows, weights, Lanes(batch, stored), 3000, seed)
    for place, counts in enumerate(batch_rows):
        own, total = rows // APART == place, sum(counts)
        assert np.abs(own.sum(1).cumsum() - np.arange(1, 3001) * batch * weights[place] / sum(weights)).max() < 2
        assert epochs[own].tolist() == [at // total for at in range(own.sum())]
        for first in range(0, own.sum(), total):
            epoch = rows[own][first : first + total] % APART
            assert len(set(epoch.tolist())) == len(epoch) and epoch.max() < total
    start, hosts = data.draw(st.integers(0, 2900)), data.draw(st.sampled_from([1, 2, 3]))
    slices = [steps_of(batch_rows, weights, Lanes(batch, stored, at, hosts), 100, seed, start) for at in range(hosts)]
    for resumed, whole in zip(zip(*slices, strict=True), (rows, epochs), strict=True):
        np.testing.assert_array_equal(np.concatenate(resumed, 1), whole[start : start + 100])


def test_a_dataset_of_several_windows_is_shuffled_anew_in_each_epoch():
    rows, epochs = steps_of([[64] * 600, [64] * 9], [3, 1], Lanes(256, 64), 400)
    first, second = (rows[(rows < APART) & (epochs == epoch)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(38_400))
    assert (first == second).mean() < 0.01 > (np.diff(first) == 1).mean()
    assert (steps_of([[64] * 600, [64] * 9], [3, 1], Lanes(256, 64), 400, seed=1)[0] == rows).mean() < 0.01
    np.testing.assert_array_equal(
        steps_of([[64] * 600, [64] * 9], [3, 1], Lanes(256, 64), 9, start=333)[0], rows[333:342]
    )


def test_hosts_share_few_stored_batches_and_hold_few_at_a_time():
    slices = [steps_of([[32] * 2000] * 20, [1] * 20, Lanes(128, 32, host, 4), 8000)[0] // 32 for host in range(4)]
    touched = [len(np.unique(stored)) for stored in slices]
    assert sum(touched) < 1.15 * 8000 * 128 / 32
    assert max(len(np.unique(window)) for window in slices[0].reshape(-1, 16 * 32)) <= 3 * 20


def test_a_far_step_and_a_tiny_weight_cost_nothing_extra():
    rows, epochs = steps_of([[8] * 500, [8] * 500], [1, 1e-30], Lanes(8, 8), 2, start=10**11)
    assert rows.max() < APART and epochs[0, 0] == 8 * 10**11 // 4000 - 1


def test_the_order_never_changes():
    rows, _ = steps_of([[4, 4, 3], [4, 2]], [2, 1], Lanes(4, 4), 4, seed=7)
    assert rows.tolist() == [[8, 1000001, 9, 0], [1000004, 1, 6, 1000003], [10, 4, 1000002, 2], [7, 1000005, 3, 5]]


@pytest.mark.slow
@settings(max_examples=25)
@given(WEIGHTS, st.sampled_from([(12, 2), (12, 5), (24, 4), (6, 16), (96, 1)]), st.integers(0, 10**11), st.data())
def test_the_kernel_and_numpy_deal_alike(weights, sizes, start, data):
    random, hosts = np.random.default_rng(start), data.draw(st.sampled_from([1, 2, 3]))
    batch_rows = [[1, *random.integers(0, 40, random.integers(100, 2000))] for _ in weights]
    arguments = batch_rows, weights, Lanes(*sizes, start % hosts, hosts), 200, -start, start
    with mock.patch.dict(os.environ, PREBATCH_NATIVE="0"):
        expected = steps_of(*arguments)
    np.testing.assert_array_equal(steps_of(*arguments), expected)


@pytest.mark.parametrize(
    ("place", "value"),
    [(0, [0, 2, 1]), (0, [1, 2]), (1, [3]), (3, [3, 1]), (3, [0, 1]), (5, -1), (6, 1), (7, 0), (8, 3), (10, 3)],
)
def test_the_kernel_refuses_what_is_out_of_bounds(place, value, monkeypatch):
    monkeypatch.setenv("PREBATCH_NATIVE", "1")
    kernels = native.kernels()
    assert kernels, "Build the kernels with `python -m prebatch.native`."

    def deal(*arguments):
        return kernels.mix_deal(*(np.array(one) if isinstance(one, list) else one for one in arguments))

    good = [[1, 2, 1], [4], [0], [1, 1], 0, 0, 0, 1, 1, 0, 2, [0] * 4, [0] * 4]
    assert deal(*good) == 4
    with pytest.raises(ValueError, match="out of bounds"):
        deal(*good[:place], value, *good[place + 1 :])
