"""The real accelerate, on one rank and on two."""

import itertools
import pathlib

import accelerate
import pytest
import torch

import prebatch
import prebatch.torch as adapter
from tests.torch import ranks

DataLoader = torch.utils.data.DataLoader
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def fresh_state():
    """accelerate keeps one state for a whole process."""
    accelerate.state.AcceleratorState._reset_state(True)


def train(root, folder, run, limit=None):
    """The manual's loop."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(108, 3))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.5))
    loader = accelerator.prepare(adapter.train(prebatch.open(root), 8, ops=True, device=accelerator.device))
    accelerator.register_for_checkpointing(loader)
    checkpoint, witness = (
        pathlib.Path(folder, "unbroken" if run == "unbroken" else "saved"),
        ranks.Witness(folder, run, limit),
    )
    if checkpoint.exists():
        accelerator.load_state(checkpoint)
    while loader.step < 18:
        batch = next(loader)
        witness(batch["_index"])
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"].long()))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and loader.step % 4 == 0:
            accelerator.save_state(checkpoint)
    return model


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, ds, **host):
        self.ds, self.host = ds, host

    def __iter__(self):
        for batch in self.ds.eval(8, **self.host):
            yield from batch["_index"][batch["_mask"]]


def on_two_ranks(root, folder):
    accelerator, ds = accelerate.Accelerator(cpu=True), prebatch.open(root, "validation")
    assert accelerator.num_processes == 2
    for dispatch, make, workers, size in itertools.product(
        (None, False), (adapter.train, adapter.eval), (0, 1), (None, 1)
    ):
        accelerator.dataloader_config.dispatch_batches = dispatch
        with pytest.raises(prebatch.UsageError, match=r"split those again.*Use no DataLoader"):
            next(iter(accelerator.prepare(DataLoader(make(ds, 8), batch_size=size, num_workers=workers))))
    with pytest.raises(prebatch.UsageError, match="split those again"):
        list(accelerator.prepare(DataLoader(Rows(ds, host_index=accelerator.process_index, host_count=2), 4)))
    accelerator.dataloader_config.dispatch_batches = None
    unsplit = accelerator.prepare(DataLoader(Rows(ds, host_index=0, host_count=1), 4))
    assert torch.cat([accelerator.gather_for_metrics(rows) for rows in unsplit]).tolist() == list(range(53))

    gathered = [accelerator.gather((batch["_index"], batch["_mask"])) for batch in adapter.eval(ds, 8)]
    assert torch.cat([rows[mask] for rows, mask in gathered]).tolist() == list(range(53))
    train(root, folder, "second", 7)


@pytest.mark.slow
def test_a_run_moves_from_one_rank_to_two_and_back_as_if_unbroken(root, tmp_path):
    with pytest.raises(ranks.Crash):
        train(root, tmp_path, "first", 7)
    ranks.until_killed(on_two_ranks, root, tmp_path)
    resumed, unbroken = train(root, tmp_path, "third"), train(root, tmp_path, "unbroken")
    for run, steps in {"first": (0, 7), "second": (4, 11), "third": (8, 18), "unbroken": (0, 18)}.items():
        assert ranks.seen(tmp_path, run) == ranks.rows_of_steps(prebatch.open(root), range(*steps), 8)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=1e-5, rtol=0)


def test_on_one_rank_a_prepared_data_loader_is_exact_and_cannot_skip_what_it_read_ahead(root):
    ds = prebatch.open(root)
    loader = adapter.train(ds, 8)
    prepared = accelerate.Accelerator(cpu=True).prepare(DataLoader(loader, batch_size=None))
    rows = [batch["_index"].tolist() for batch in itertools.islice(prepared, 3)]
    for call in (loader.state_dict, lambda: next(iter(prepared))):
        with pytest.raises(prebatch.UsageError, match="reads ahead"):
            call()
    loader.load_state_dict(loader.state_dict(step=3))
    rows += [batch["_index"].tolist() for batch in itertools.islice(prepared, 3)]
    assert rows == ranks.rows_of_steps(ds, range(6), 8)


def test_a_state_loaded_during_a_prepared_pass_does_not_end_it_in_silence(root):
    loader = adapter.train(prebatch.open(root), 8)
    batches = iter(accelerate.Accelerator(cpu=True).prepare(DataLoader(loader, batch_size=None)))
    next(batches)
    loader.load_state_dict(loader.state_dict(step=5))
    with pytest.raises(prebatch.UsageError, match="Begin a new pass"):
        next(batches)


def test_the_manuals_code_runs(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(108, 3))
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    ranks.run_manual("accelerate.md", names, {'"built"': repr(root), "1000": "40", "200": "40"})
    assert names["right"] > 40  # Of 53, in three classes.
    assert torch.load("run/custom_checkpoint_0.pkl")["step"] == 40
