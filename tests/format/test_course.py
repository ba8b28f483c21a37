"""Schedules and weights, on the order alone: exact counts, any number of hosts, and a resume at every step."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from prebatch.format import mix_order
from prebatch.format.epochs import Epochs
from prebatch.format.order import Lanes
from prebatch.format.schedule import Schedule
from prebatch.format.train_order import train_windows
from prebatch.format.turns import RowWeights

STEPS = 70


def steps_of(order, sizes, stored, first, stop, host=0, hosts=1):
    """For each step, an array of [its rows, (source, epoch, row, turn)]."""
    edges = np.cumsum([sizes.at(step) // hosts for step in range(first, stop)])
    parts, count = [], 0
    for rows, epoch, counters in order(sizes.map(lambda size: Lanes(size, stored, host, hosts)), first):
        columns = counters.get("_source", 0), epoch, counters.get("_index", rows), counters.get("_turn", 0)
        parts.append(np.stack(np.broadcast_arrays(*columns), 1))
        if (count := count + len(rows)) >= edges[-1]:
            return np.split(np.concatenate(parts), edges)[:-1]
    raise AssertionError("training ended")


def some_schedule(rng, value):
    """Changes come both far apart and several to a window."""
    starts = np.cumsum(rng.choice([1, 1, 2, 5, 17, 30], rng.integers(7)))
    return Schedule.of((start, value()) for start in [0, *starts.tolist()])


def some_dataset(rng, stored):
    batch_rows = np.append(rng.choice([0, 1, stored, stored, stored], rng.choice([2, 30, 200])), 2)
    if rng.random() < 0.5:
        return Epochs(batch_rows, stored), np.ones(batch_rows.sum())
    weights = np.append(rng.choice([0, 0.3, 1, 1, 2, 2.75, 40], batch_rows.sum() - 1, p=[0.165] * 6 + [0.01]), 1)
    return Epochs(batch_rows, stored, RowWeights.of(weights, weights)), weights


def assert_exact_epochs(given, weights, length):
    """`given` is all that one dataset gave, in order."""
    assert abs(length - weights.sum()) < 0.501
    assert given[:, 1].tolist() == [at // length for at in range(len(given))]
    assert len(np.unique(given, axis=0)) == len(given)
    assert (given[:, 3] < np.ceil(weights[given[:, 2]])).all()
    for epoch in range(len(given) // length):
        own = given[given[:, 1] == epoch]
        counts = np.bincount(own[:, 2], minlength=len(weights))
        assert (np.floor(weights) <= counts).all() and (own[:, 3] < counts[own[:, 2]]).all()


def assert_same_from_anywhere(rng, order, sizes, stored, whole):
    for first in range(STEPS - 2):
        hosts = int(rng.choice([1, 2, 3]))
        stop = STEPS if first % 23 == 0 else first + 2
        slices = [steps_of(order, sizes, stored, first, stop, host, hosts) for host in range(hosts)]
        for step, parts in enumerate(zip(*slices, strict=True), first):
            assert np.array_equal(np.concatenate(parts), whole[step]), (first, step, hosts)


@pytest.mark.parametrize("seed", range(16))
def test_one_dataset(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    stored = int(rng.choice([1, 3, 4]))
    (epochs, weights), sizes = some_dataset(rng, stored), some_schedule(rng, lambda: int(rng.choice([6, 12, 18, 48])))

    def order(layouts, step):
        return train_windows(epochs, layouts, seed, step)

    whole = steps_of(order, sizes, stored, 0, STEPS)
    assert_exact_epochs(np.concatenate(whole), weights, epochs.length)
    for step in sizes.starts[1:]:
        assert all(map(np.array_equal, steps_of(order, sizes.before(step), stored, 0, step), whole))
    monkeypatch.setenv("PREBATCH_NATIVE", str(seed % 2))
    assert_same_from_anywhere(rng, order, sizes, stored, whole)


@pytest.mark.parametrize("seed", range(12))
def test_a_mix(seed, monkeypatch):
    monkeypatch.setattr(mix_order, "_LEAST_WINDOW_ROWS", 20)
    rng, per_batch = np.random.default_rng(seed), seed % 3 == 0
    datasets = [some_dataset(rng, stored) for stored in (2, 4, 3)]
    sizes = some_schedule(rng, lambda: int(rng.choice([6, 12, 18, 48])))
    weights = some_schedule(rng, lambda: rng.permutation([1, *rng.choice([0, 1, 2, 7], 2)]).tolist())

    def order(layouts, step, weights=weights):
        parts = [mix_order.MixPart(place, epochs, 0) for place, (epochs, _) in enumerate(datasets)]
        shares = weights.map(lambda own: mix_order.shares_of([Fraction(weight) for weight in own]))
        return mix_order.mixed_windows(parts, shares, per_batch, layouts, seed, step)

    whole = steps_of(order, sizes, 2, 0, STEPS)
    given = np.concatenate(whole)
    for place, (epochs, row_weights) in enumerate(datasets):
        assert_exact_epochs(given[given[:, 0] == place], row_weights, epochs.length)
    assert not per_batch or all(len(set(step[:, 0])) == 1 for step in whole)
    for start, stop, (size, own) in sizes.beside(weights).spans():
        if steps := whole[start:stop]:
            counts = np.bincount(np.concatenate(steps)[:, 0], minlength=3) / (size if per_batch else 1)
            assert np.abs(counts - counts.sum() * np.array(own) / sum(own)).max() < 2
    for step in weights.starts[1:]:
        earlier = steps_of(lambda *where, step=step: order(*where, weights.before(step)), sizes, 2, 0, step)
        assert all(map(np.array_equal, earlier, whole))
    monkeypatch.setenv("PREBATCH_NATIVE", str(seed % 2))
    assert_same_from_anywhere(rng, order, sizes, 2, whole)


def test_a_weight_that_changes_at_every_step_still_gets_a_small_share():
    """Less than half a row is due in each stretch, so rounding each by itself would give none."""
    small = np.linspace(0.01, 0.03, 600)
    shares = Schedule.of(
        (step, mix_order.shares_of([Fraction(1 - own), Fraction(own)])) for step, own in enumerate(small)
    )
    parts = [mix_order.MixPart(place, Epochs(np.full(9, 8), 8), 0) for place in range(2)]

    def order(layouts, step):
        return mix_order.mixed_windows(parts, shares, False, layouts, 0, step)

    given = np.concatenate(steps_of(order, Schedule((0,), (16,)), 8, 0, 600))
    assert given[:, 0].sum() == pytest.approx(16 * small.sum(), rel=0.15)


def test_hosts_keep_their_stored_batches_across_changes():
    parts = [mix_order.MixPart(place, Epochs(np.full(3000, 32), 32), 0) for place in range(2)]
    shares = Schedule.of((40 * at, mix_order.shares_of([Fraction(1), Fraction(2 + at % 2)])) for at in range(10))

    def order(layouts, step):
        return mix_order.mixed_windows(parts, shares, False, layouts, 0, step)

    for host in range(4):
        given = np.concatenate(steps_of(order, Schedule((0,), (128,)), 32, 0, 400, host, 4))
        assert len(np.unique(given[:, 0] * 3000 + given[:, 2] // 32)) < 1.2 * 400


def test_over_the_epochs_each_row_gets_its_weight():
    weights = np.random.default_rng(0).exponential(size=500)
    rounded = RowWeights.of(weights, weights)
    turns = np.array([rounded.turns(12345, epoch) for epoch in range(64)])
    assert set(turns.sum(1).tolist()) == {round(weights.sum())}
    assert np.abs(turns.mean(0) - weights).max() < 1 / 64 + 0.002
    quarter = RowWeights.of(np.full(40, 0.25), np.zeros(40))
    assert sum(quarter.turns(7, epoch) for epoch in range(4)).tolist() == [1] * 40


def test_turns_stay_with_their_stored_batch_unless_they_would_fill_whole_steps():
    def epoch_of(weights):
        epochs = Epochs(np.full(2000, 8), 8, RowWeights.of(weights, weights))
        windows = train_windows(epochs, Schedule((0,), (Lanes(8, 8),)), 0, 0)
        return [window.rows for window in itertools.takewhile(lambda window: window.epoch == 0, windows)]

    windows = epoch_of(np.full(16_000, 3))
    assert sum(len(np.unique(rows // 8)) for rows in windows) <= 2000 + len(windows)
    shares = [(rows == 77).mean() for rows in epoch_of(np.where(np.arange(16_000) == 77, 4000, 1))]
    assert np.count_nonzero(shares) > len(shares) / 2 and max(shares) < 1
