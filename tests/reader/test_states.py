"""A loop's state resumes exactly, and only on the rows that it was saved with."""

import dataclasses
import itertools
import json
import pickle

import numpy as np
import pytest
import xxhash

import prebatch
from prebatch.format import manifest, selection, versions
from prebatch.format.fingerprints import split_fingerprint
from tests.datasets import numbered, visible_rows, write_dataset

SPLITS = {"train": numbered(50), "train_labelled": numbered(20), "test": numbered(13, 100)}
LOOPS = {
    "train": lambda ds, **host: ds.train(8, seed=3, **host),
    "eval": lambda ds, **host: ds.eval(8, **host),
    "paired": lambda ds, **host: ds.paired(4, unlabelled_multiplier=2, **host),
    "mix": lambda ds, **host: prebatch.mix([ds, ds.labelled()], [3, 1]).train(8, **host),
}


@pytest.fixture
def root(tmp_path):
    return write_dataset(tmp_path / "ds", SPLITS, stored_batch=2)


def hide_first_row(root, name, **options):
    before = manifest.read(root)
    draft, split = versions.Draft(root, before, f"data/change-{before.version}"), before.splits[name]
    (segment,) = split.all_segments()
    visible = visible_rows(root, before, segment).copy()
    visible[visible.argmax()] = False
    path = draft.write("selection", selection.to_bytes(visible))
    hidden = dataclasses.replace(segment, selection=path, examples=segment.examples - 1)
    splits = {**before.splits, name: split.with_segments([hidden], split.columns)}
    manifest.write(root, draft.finish({"command": "remove"}, splits=splits, **options))


def rows(loop, count=20):
    steps = itertools.islice(loop, count)
    return [(step[1] if isinstance(step, tuple) else step)["_index"].tolist() for step in steps]


def saved_at(loop, step):
    rows(loop, step)
    return json.loads(json.dumps(loop.state_dict()))


@pytest.mark.parametrize("kind", LOOPS)
def test_a_state_of_two_hosts_resumes_on_one_at_every_step(root, kind):
    make, ds = LOOPS[kind], prebatch.open(root)
    whole = rows(make(ds), 12)
    for step in range(8):
        loop = make(ds)
        next(loop)
        loop.load_state_dict(saved_at(make(ds, host_index=1, host_count=2), step))
        assert loop.step == step and rows(loop, 12 - step) == whole[step:]


@pytest.mark.parametrize("kind", ["train", "paired"])
def test_a_for_loop_follows_a_state_and_shares_its_steps_with_next(root, kind):
    whole, loop = rows(LOOPS[kind](prebatch.open(root)), 12), LOOPS[kind](prebatch.open(root))
    taken, other = [], iter(loop)
    for batch in loop:
        taken += rows([batch])
        if loop.step == 1:
            taken += rows([next(loop), next(other), next(loop)])
        elif loop.step == 5:
            loop.load_state_dict(loop.state_dict(step=9))
        elif loop.step == 12:
            break
    assert taken == whole[:5] + whole[9:]


def test_only_the_first_evaluation_after_a_resume_is_partial(root):
    loop = prebatch.open(root).eval(8)
    loop.load_state_dict(loop.state_dict(step=5))
    assert (len(rows(loop)), loop.state_dict()["step"], len(rows(loop))) == (2, 0, 7)


def test_a_state_of_another_run_is_refused(root, tmp_path):
    ds, other = prebatch.open(root), prebatch.open(write_dataset(tmp_path / "other", {"train": numbered(50, 1)}))
    state = saved_at(ds.train(8), 2)
    for message, loop in {
        "seed 0": ds.train(8, seed=1),
        "batch_size 8": ds.train(4),
        "loop 'train'": ds.eval(8),
        "split 'train'": ds.labelled().train(8),
        "No version of .*other has its rows": other.train(8),
        "same datasets, conditions and weights": prebatch.mix([ds, ds], [1, 1]).train(8),
    }.items():
        with pytest.raises(prebatch.UsageError, match=message):
            loop.load_state_dict(state)
        assert loop.step == 0
    for bad in (None, {}, {"model": state}):
        with pytest.raises(prebatch.UsageError, match="has no 'step'"):
            ds.train(8).load_state_dict(bad)


@pytest.mark.parametrize(("kind", "split"), [*((kind, "train") for kind in LOOPS), ("paired", "train_labelled")])
def test_after_a_change_the_error_names_the_version_that_goes_on(root, kind, split):
    make = LOOPS[kind]
    hide_first_row(root, split)
    state, whole = saved_at(make(prebatch.open(root)), 3), rows(make(prebatch.open(root)), 6)
    hide_first_row(root, "test")
    make(prebatch.open(root)).load_state_dict(state)
    hide_first_row(root, split)
    with pytest.raises(prebatch.UsageError, match="ds with version=2,"):
        make(prebatch.open(root)).load_state_dict(state)
    loop = make(prebatch.open(root, version=2))
    loop.load_state_dict(state)
    assert rows(loop, 3) == whole[3:]
    hide_first_row(root, "test", keep_earlier=False)
    with pytest.raises(prebatch.UsageError, match="No version of"):
        make(prebatch.open(root)).load_state_dict(state)


@pytest.mark.parametrize("is_mix", [False, True])
def test_a_state_of_db502f8_loads(root, is_mix):
    def loop():
        ds = prebatch.open(root)
        return (prebatch.mix([ds, ds], [1, 1]) if is_mix else ds).train(8)

    state = {"step": 4, "loop": "train", "fingerprint": "test", "split": "train", "batch_size": 8, "seed": 0}
    if is_mix:
        parts = [[0, "test", "train", [[1, 2, 1]]], [1, "test", "train", [[1, 2, 0]]]]
        state |= {"split": "", "fingerprint": xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())}
    for _ in range(2):
        resumed = loop()
        resumed.load_state_dict(state)
        assert rows(resumed, 2) == rows(loop(), 6)[4:]
        hide_first_row(root, "test")
    hide_first_row(root, "train")
    with pytest.raises(prebatch.UsageError, match="with version=1,"):
        loop().load_state_dict(state)


def test_a_bare_step_on_changed_data_needs_a_version(root):
    hide_first_row(root, "train")
    latest, pinned = prebatch.open(root), prebatch.open(root, version=2)
    for source in (
        latest,
        latest.labelled(),
        pickle.loads(pickle.dumps(latest)),
        prebatch.mix([pinned, latest], [1, 1]),
    ):
        for make in (source.train, source.paired):
            with pytest.raises(prebatch.UsageError, match="version=2"):
                make(8, start_step=1)
    assert rows(pickle.loads(pickle.dumps(pinned)).train(8, start_step=2), 2) == rows(latest.train(8), 4)[2:]


def test_a_fingerprint_follows_a_splits_rows_and_not_its_segments(root):
    before = manifest.read(root)
    split = before.splits["train"]
    (whole,) = split.all_segments()
    head = dataclasses.replace(whole, shards=whole.shards[:1], stored=6, examples=6, notes={"any": 1})
    tail = dataclasses.replace(whole, shards=whole.shards[1:], stored=44, examples=44)

    def fingerprint(*segments, **fields):
        splits = {"train": split.with_segments(list(segments), split.columns)}
        return split_fingerprint(dataclasses.replace(before, splits=splits, **fields), "train")

    assert prebatch.open(root).fingerprint == fingerprint(head, tail) == fingerprint(whole, classes=["new"])
    assert len({fingerprint(head, tail), fingerprint(tail, head), fingerprint(head)}) == 3
    assert np.unique([prebatch.open(root, name).fingerprint for name in SPLITS]).size == 3
