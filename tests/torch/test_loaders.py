"""The PyTorch adapter in one rank, and inside DataLoaders."""

import gc
import io
import itertools
import pathlib
import re
import threading

import numpy as np
import pytest
import torch

import prebatch
import prebatch.torch as adapter
from tests.torch.conftest import SPLITS

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def first(batches, count):
    return list(itertools.islice(batches, count))


def rows(batches):
    return [batch["_index"].tolist() for batch in batches]


def in_workers(loader, workers, **options):
    return torch.utils.data.DataLoader(loader, batch_size=None, num_workers=workers, **options)


def test_train_gives_the_readers_batches_as_tensors(root):
    ds = prebatch.open(root)
    loader = adapter.train(ds, 8, seed=2, start_step=11, columns=["key", "image", "label"])
    for batch, expected in zip(first(loader, 4), ds.train(8, seed=2, start_step=11), strict=False):
        index = expected["_index"]
        assert batch.pop("key") == [SPLITS["train"]["key"][at] for at in index]
        for name, values in {**expected, "image": SPLITS["train"]["image"][index]}.items():
            np.testing.assert_array_equal(batch.pop(name).numpy(), values, strict=True)
        assert not batch
    assert loader.step == loader.stats()["step"] == 15
    assert rows([next(loader)]) == rows([next(ds.train(8, seed=2, start_step=15))])


def test_tensors_share_the_readers_memory_also_with_channels_first():
    pixels = np.arange(120, dtype=np.uint8).reshape(2, 4, 5, 3)
    image = adapter.tensors.Finishing(None, ["image"], None, {}).presented(
        adapter.tensors.from_arrays({"image": pixels})
    )["image"]
    assert image.data_ptr() == pixels.ctypes.data
    assert image.is_contiguous(memory_format=torch.channels_last)
    np.testing.assert_array_equal(image, pixels.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(("ops", "same_as"), [(True, None), ("flip_lr", "flip_lr"), ("rotate|0_to_1", "rotate|0_to_1")])
def test_ops_and_channels_first(root, ops, same_as):
    ds = prebatch.open(root)
    loader, online = (
        adapter.train(ds, 8, seed=1, ops=ops, channels_first=True),
        ds.online(same_as, training=True, seed=1),
    )
    for batch, stored in zip(first(loader, 3), ds.train(8, seed=1), strict=False):
        np.testing.assert_array_equal(batch["image"], np.moveaxis(online(stored)["image"], -1, -3))


def test_boxes_are_padded_or_come_as_tensors(tmp_path):
    prebatch.write([{"boxes": prebatch.Ragged(np.ones((count, 4), "f4"))} for count in range(3)], tmp_path)
    ds = prebatch.open(tmp_path)
    whole = next(adapter.eval(ds, 3, columns=["key", "boxes"]))
    assert [boxes.shape for boxes in whole["boxes"]] == [(int(key), 4) for key in whole["key"]]
    padded = next(adapter.eval(ds, 3, pad_to={"boxes": 2}))
    assert padded["boxes"].shape == (3, 2, 4)
    assert padded["boxes"].sum((1, 2)).tolist() == [4 * int(key) for key in whole["key"]]


def test_lists_are_padded_or_come_as_tensors():
    ds = prebatch.open(pathlib.Path(__file__).parents[1] / "fixtures/format-1")
    padded = next(adapter.eval(ds, 8, columns=["key"], pad_to={"tokens": 3}))
    lengths = [int(key) % 3 for key in padded["key"]]
    assert padded["tokens_length"].tolist() == lengths
    assert padded["tokens"].tolist() == [[0, int(length == 2), 0] for length in lengths]
    ragged = next(adapter.eval(ds, 8, columns=["tokens", "as_original"], channels_first=["as_original"]))
    assert [row.tolist() for row in ragged["tokens"]] == [list(range(length)) for length in lengths]
    assert [image.shape for image in ragged["as_original"]] == [(3, 1 + length, 8) for length in lengths]


def test_batches_go_to_the_device(root):
    pair = next(
        adapter.paired(prebatch.open(root), 4, unlabelled_multiplier=2, device="meta", columns=["key", "image"])
    )
    assert [(side["image"].device.type, len(side["image"]), len(side["key"])) for side in pair] == [
        ("meta", 8, 8),
        ("meta", 4, 4),
    ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_batches_reach_a_gpu_whole(root):
    ds = prebatch.open(root)
    for batch, expected in zip(first(adapter.train(ds, 64, device="cuda"), 50), ds.train(64), strict=False):
        assert batch["image"].is_cuda
        np.testing.assert_array_equal(batch["image"].cpu(), expected["image"])


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_a_data_loader_keeps_every_loop_exact(root, workers):
    ds, held_out = prebatch.open(root), prebatch.open(root, "validation")
    host = {"host_index": 1, "host_count": 2}
    loader = in_workers(adapter.train(ds, 8, start_step=5, **host), workers)
    assert rows(first(loader, 30)) == rows(first(ds.train(8, start_step=5, **host), 30))
    pairs = first(in_workers(adapter.paired(ds, 4, unlabelled_multiplier=2), workers), 9)
    assert list(map(rows, pairs)) == list(map(rows, first(ds.paired(4, unlabelled_multiplier=2), 9)))
    mixed = prebatch.mix([ds, held_out], [2, 1])
    for batch, expected in zip(first(in_workers(adapter.train(mixed, 6), workers), 9), mixed.train(6), strict=False):
        assert all(batch[name].tolist() == expected[name].tolist() for name in ("_source", "_index", "image"))
    for size in (8, 32):  # With 32, one worker has no step.
        loader = in_workers(adapter.eval(held_out, size), workers, persistent_workers=bool(workers))
        for _ in range(2):
            assert torch.cat([batch["_index"][batch["_mask"]] for batch in loader]).tolist() == list(range(53))
        assert len(loader) == -(-53 // size)


@pytest.mark.slow
def test_a_spawned_worker_gets_the_loader_and_its_place(root):
    ds = prebatch.open(root)
    loader = adapter.train(ds, 8, ops=True)
    next(loader)
    assert rows(first(in_workers(loader, 1, multiprocessing_context="spawn"), 3)) == rows(first(ds.train(8), 4))[1:]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["train", "eval"])
def test_a_checkpoint_resumes_on_another_world_size(root, kind, workers):
    ds, make = prebatch.open(root), getattr(adapter, kind)
    before = make(ds, 8, host_index=1, host_count=4)
    first(before, 5)
    torch.save(before.state_dict(), file := io.BytesIO())
    after = make(ds, 8)
    next(after)
    after.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    whole = rows(first(getattr(ds, kind)(8), 20))
    assert rows(first(in_workers(after, workers), 15)) == whole[5:]
    if kind == "eval":
        assert rows(in_workers(after, workers)) == rows(after) == whole
        assert after.state_dict()["step"] == 0


def test_a_checkpoint_of_other_rows_is_refused(root):
    ds = prebatch.open(root)
    state = adapter.train(ds, 8).state_dict()
    for message, loader in {
        "seed 0": adapter.train(ds, 8, seed=1),
        "batch_size 8": adapter.train(ds, 4),
        "loop 'train'": adapter.eval(ds, 8),
        "fingerprint of other data": adapter.train(prebatch.mix([ds, ds], [1, 1]), 8),
        "split 'train'": adapter.train(ds.labelled(), 8),
    }.items():
        with pytest.raises(prebatch.UsageError, match=message):
            loader.load_state_dict(state)


def test_after_workers_the_step_must_be_given(root):
    ds = prebatch.open(root)
    loader = adapter.train(ds, 8)
    outer = in_workers(loader, 2, persistent_workers=True)
    first(outer, 5)
    with pytest.raises(prebatch.UsageError, match=r"state_dict\(step="):
        loader.state_dict()
    loader.load_state_dict(loader.state_dict(step=5))
    assert rows(first(outer, 4)) == rows(first(ds.train(8, start_step=5), 4))
    for again in (outer, in_workers(loader, 1), loader):
        with pytest.raises(prebatch.UsageError, match="began at step 5, and a second pass"):
            first(again, 1)


def test_a_pass_follows_a_state_unless_workers_have_read_ahead(root):
    ds = prebatch.open(root)
    whole, loader = rows(first(ds.train(8), 12)), adapter.train(ds, 8)
    batches = iter(loader)
    assert rows([next(batches), next(loader), next(batches)]) == whole[:3]
    loader.load_state_dict(loader.state_dict(step=9))
    assert (rows(first(batches, 3)), loader.step) == (whole[9:], 12)
    batches = iter(in_workers(loader, 1))
    next(batches)
    loader.load_state_dict(loader.state_dict(step=20))
    with pytest.raises(prebatch.UsageError, match="Begin a new pass"):
        first(batches, 4)


class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def test_a_plain_loop_in_several_workers_is_refused(root):
    ds = prebatch.open(root)
    made_before, training = ds.eval(8), ds.train(8, host_index=0, host_count=1)
    with pytest.raises(prebatch.UsageError, match="only a copy of this loop"):
        next(iter(in_workers(Wrapped(lambda: training), 1)))
    for make in (lambda: ds.eval(8), lambda: made_before):
        with pytest.raises(prebatch.UsageError, match="2 workers would give the same rows"):
            next(iter(in_workers(Wrapped(make), 2)))
    assert len(list(in_workers(Wrapped(lambda: ds.eval(8)), 1))) == 13


def test_the_rank_comes_from_torchrun(root, monkeypatch):
    ds = prebatch.open(root)
    made_before, expected = adapter.train(ds, 8), rows(first(ds.train(8, host_index=1, host_count=2), 3))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert rows(first(made_before, 3)) == rows(first(in_workers(adapter.train(ds, 8), 2), 3)) == expected


def test_slurm_tasks_with_no_group_are_refused_when_they_read(root, monkeypatch):
    """A trainer starts its process group after the loader is made."""
    ds = prebatch.open(root)
    expected = rows(first(ds.train(8, host_index=1, host_count=2), 2))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    loader = adapter.train(ds, 8)
    for batches in (loader, in_workers(adapter.eval(ds, 8), 2)):
        with pytest.raises(prebatch.UsageError, match="host_index"):
            first(batches, 1)
    assert rows(first(adapter.train(ds, 8, host_index=1, host_count=2), 2)) == expected
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert rows(first(loader, 2)) == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_is_map_style(root, workers):
    ds = prebatch.open(root)
    assert ds[0]["key"] == SPLITS["train"]["key"][0]  # Workers inherit what this opened.
    batches = list(torch.utils.data.DataLoader(ds, batch_size=16, shuffle=True, num_workers=workers))
    order = [SPLITS["train"]["key"].index(key) for batch in batches for key in batch["key"]]
    assert sorted(order) == list(range(101)) != order
    for name in ("image", "label"):
        np.testing.assert_array_equal(torch.cat([batch[name] for batch in batches]), SPLITS["train"][name][order])


def test_a_dropped_loader_leaves_no_thread(root):
    gc.collect()
    before = set(threading.enumerate())
    loader = adapter.train(prebatch.open(root), 1024, ops=True)
    next(loader)
    started = set(threading.enumerate()) - before
    del loader
    assert started and not any(thread.is_alive() for thread in started)


def test_bad_arguments_are_refused_at_once(root):
    ds = prebatch.open(root)
    for message, options in {
        "not one that PyTorch knows": {"device": "abacus"},
        "Did you mean 'image'": {"channels_first": ["imgae"]},
        "not .height, width, channels.": {"channels_first": ["label"]},
        "finds no image": {"channels_first": True, "columns": ["label"]},
        "divide evenly among 3": {"host_index": 0, "host_count": 3},
        "start_step must be at least 0": {"start_step": -1},
    }.items():
        with pytest.raises(prebatch.UsageError, match=message):
            adapter.train(ds, 8, **options)


@pytest.mark.parametrize("name", ["README.md", "docs/training/pytorch.md"])
def test_the_manuals_code_runs(root, monkeypatch, tmp_path, name):
    """The other pages' tests run where there is no PyTorch."""
    page = (pathlib.Path(__file__).parents[2] / name).read_text().replace("range(1000)", "range(steps)")
    real_open, model = prebatch.open, torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(108, 3))
    monkeypatch.setattr(prebatch, "open", lambda _, *arguments: real_open(root, *arguments))
    monkeypatch.chdir(tmp_path)
    model.pretrained_cfg = {"input_size": (3, 6, 6), "interpolation": "bilinear", "mean": 0.5, "std": 0.25}
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "device": "cpu", "steps": 2}
    for block in re.findall(r"```py\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert names["loader"].step == 2
