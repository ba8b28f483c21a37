"""The real Lightning, on one rank and on two."""

import os

import lightning
import numpy as np
import pytest
import torch

import prebatch
import prebatch.torch as adapter
from prebatch.torch import passes
from tests.datasets import numbered, write_dataset
from tests.torch import ranks
from tests.torch.conftest import SPLITS

DataModule = adapter.lightning.DataModule
Checkpoint = lightning.pytorch.callbacks.ModelCheckpoint
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*(not empty|many workers)")

SIZE = 20  # An epoch is 6 batches.


class Model(lightning.LightningModule):
    def __init__(self, witness=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.witness = torch.nn.Linear(108, 3), witness

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch["image"].flatten(1)), batch["label"].long())

    def training_step(self, batch):
        self.witness(batch["_index"])
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx):
        return batch["_index"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, 0.5)


class SaveAfter(lightning.Callback):
    def __init__(self, path, batches):
        self.path, self.left = path, batches

    def on_train_batch_end(self, trainer, *_):
        self.left -= 1
        if not self.left:
            trainer.save_checkpoint(self.path)


def trainer_for(folder, *callbacks, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    if "RANK" in os.environ:
        quiet |= {
            "devices": 2,
            "strategy": "ddp",
            "plugins": lightning.fabric.plugins.environments.TorchElasticEnvironment(),
        }
    saves = any(isinstance(callback, lightning.pytorch.callbacks.Checkpoint) for callback in callbacks)
    return lightning.Trainer(
        default_root_dir=folder, callbacks=list(callbacks), enable_checkpointing=saves, **quiet, **settings
    )


def data_of(root, **options):
    held_out = adapter.eval(prebatch.open(root, "validation"), 16, ops=True)
    return DataModule(adapter.train(prebatch.open(root), SIZE, ops=True, **options), held_out)


def fit(root, folder, run, *callbacks, limit=None, checkpoint=None, **settings):
    model, settings = (
        Model(ranks.Witness(folder, run, limit)),
        {"accumulate_grad_batches": 2, "max_steps": 9} | settings,
    )
    trainer_for(folder, *callbacks, **settings).fit(model, datamodule=data_of(root), ckpt_path=checkpoint)
    return model


def every_two_updates(folder):
    return Checkpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1, enable_version_counter=False)


def check_evaluation(root, folder):
    model, rows = Model(), SPLITS["validation"]
    stored = {
        "image": torch.tensor(rows["image"][:, 1:7, 1:7] / 127.5 - 1).float(),
        "label": torch.tensor(rows["label"]),
    }
    for size in (2, 16, 20, 128):
        loader, trainer = adapter.eval(prebatch.open(root, "validation"), size, ops=True), trainer_for(folder)
        for evaluate in (trainer.validate, trainer.test):
            (result,) = evaluate(model, datamodule=DataModule(val=loader, test=loader), verbose=False)
            np.testing.assert_allclose(result["loss"], model.loss(stored).item(), 1e-5, err_msg=f"batch size {size}")


def on_two_ranks(root, folder):
    check_evaluation(root, folder)
    fit(root, folder, "second", every_two_updates(folder), limit=7, checkpoint=f"{folder}/step=2.ckpt")


@pytest.mark.slow
def test_a_run_moves_from_one_rank_to_two_and_back_as_if_unbroken(root, tmp_path):
    with pytest.raises(ranks.Crash):
        fit(root, tmp_path, "first", every_two_updates(tmp_path), limit=7)
    ranks.until_killed(on_two_ranks, root, tmp_path)
    resumed = fit(root, tmp_path, "third", checkpoint=tmp_path / "step=4.ckpt")
    unbroken = fit(root, tmp_path, "unbroken")
    for run, steps in {"first": (0, 7), "second": (4, 11), "third": (8, 18), "unbroken": (0, 18)}.items():
        assert ranks.seen(tmp_path, run) == ranks.rows_of_steps(prebatch.open(root), range(*steps), SIZE)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("end", [{"max_steps": 6}, {"max_steps": -1, "max_epochs": 3}])
def test_a_checkpoint_after_any_batch_resumes_at_the_last_update(root, tmp_path, end):
    """Gradients that were only accumulated are in no checkpoint, so their rows must come again."""
    settings = {"accumulate_grad_batches": 3, "val_check_interval": 2, **end}
    saves = [SaveAfter(tmp_path / f"{batches}.ckpt", batches) for batches in range(1, 13)]
    unbroken = fit(root, tmp_path, "unbroken", *saves, **settings)
    for batches in range(1, 13):
        resumed = fit(root, tmp_path, f"from{batches}", checkpoint=tmp_path / f"{batches}.ckpt", **settings)
        steps = range(batches - batches % 3, 18)
        assert ranks.seen(tmp_path, f"from{batches}") == ranks.rows_of_steps(prebatch.open(root), steps, SIZE)
        torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize(
    ("settings", "batches"),
    [({}, 6), ({"limit_train_batches": 3}, 3), ({"reload_dataloaders_every_n_epochs": 1}, 6)],
)
def test_epochs_go_on_and_their_checkpoints_resume(root, tmp_path, settings, batches):
    saved = Checkpoint(tmp_path, monitor="loss", save_last=True)
    fit(root, tmp_path, "first", saved, max_steps=-1, max_epochs=2, **settings)
    fit(root, tmp_path, "second", checkpoint=saved.last_model_path, max_steps=-1, max_epochs=4, **settings)
    both = ranks.seen(tmp_path, "first") + ranks.seen(tmp_path, "second")
    assert both == ranks.rows_of_steps(prebatch.open(root), range(4 * batches), SIZE)


def test_a_checkpoint_made_on_an_error_gives_the_failed_batch_again(root, tmp_path):
    with pytest.raises(ranks.Crash):
        fit(root, tmp_path, "first", lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path, "error"), limit=3)
    resumed, unbroken = fit(root, tmp_path, "second", checkpoint=tmp_path / "error.ckpt"), fit(root, tmp_path, "whole")
    assert ranks.seen(tmp_path, "second") == ranks.rows_of_steps(prebatch.open(root), range(2, 18), SIZE)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())


def test_evaluation_counts_no_padding(root, tmp_path):
    check_evaluation(root, tmp_path)
    data = DataModule(predict=[adapter.eval(prebatch.open(root, split), 16) for split in ("train", "validation")])
    predictions = trainer_for(tmp_path).predict(Model(), datamodule=data)
    assert [torch.cat(batches).tolist() for batches in predictions] == [list(range(101)), list(range(53))]


@pytest.mark.parametrize("rank_count", [1, 2, 3])
def test_ranks_get_every_row_once_in_as_many_batches_and_none_is_empty(tmp_path, rank_count):
    sizes = range(rank_count, 20)
    root = write_dataset(tmp_path, {f"of{size}": numbered(size) for size in sizes}, stored_batch=1)
    for size, rank_rows in np.ndindex(len(sizes), 3):
        ds, batch_size = prebatch.open(root, f"of{sizes[size]}"), rank_count * (rank_rows + 1)
        hosts = ({"host_index": rank, "host_count": rank_count} for rank in range(rank_count))
        ready = [passes.Unpadded(adapter.eval(ds, batch_size, columns=["key"], **host)) for host in hosts]
        by_rank = [[batch["key"] for batch in batches] for batches in ready]
        assert {len(batches) for batches in by_rank + ready} == {len(ready[0])} and all(map(all, by_rank))
        assert sorted(key for batches in by_rank for keys in batches for key in keys) == sorted(
            numbered(len(ds))["key"]
        )


def test_a_checkpoint_of_other_rows_is_refused_only_for_training(root, tmp_path):
    path, model = tmp_path / "saved.ckpt", Model(ranks.Witness(tmp_path, "other"))
    fit(root, tmp_path, "first", SaveAfter(path, 2), max_steps=1)
    trainer_for(tmp_path).validate(model, datamodule=data_of(root, seed=1), ckpt_path=path, verbose=False)
    with pytest.raises(prebatch.UsageError, match=r"has seed 0.*load_state=False"):
        trainer_for(tmp_path, max_steps=2).fit(model, datamodule=data_of(root, seed=1), ckpt_path=path)
    torch.save({name: value for name, value in torch.load(path).items() if name != "DataModule"}, path)
    with pytest.raises(prebatch.UsageError, match="no state of a prebatch loader"):
        trainer_for(tmp_path, max_steps=2).fit(model, datamodule=data_of(root), ckpt_path=path)
    ds = prebatch.open(root)
    data = DataModule(adapter.train(ds, SIZE, ops=True, start_step=40), load_state=False)
    trainer_for(tmp_path, max_steps=2).fit(model, datamodule=data, ckpt_path=path)
    assert ranks.seen(tmp_path, "other") == ranks.rows_of_steps(ds, [40], SIZE)


def test_skipped_steps_and_a_new_start_hold_when_the_same_program_resumes(root, tmp_path):
    ds, steps = prebatch.open(root), []
    fit(root, tmp_path, "first", SaveAfter(tmp_path / "first.ckpt", 2), max_steps=1)
    for run, before, batches in (("second", "first", 3), ("third", "second", 1)):
        loader, witness = adapter.train(ds, SIZE, ops=True, start_step=40), ranks.Witness(tmp_path, run)
        model = Model(lambda rows, loader=loader, witness=witness: (witness(rows), steps.append(loader.step - 1)))
        data = DataModule(loader, load_state=False, skip_steps=[41, 43, 44, 46])
        saving = SaveAfter(tmp_path / f"{run}.ckpt", batches)
        trainer = trainer_for(tmp_path, saving, max_steps=3, accumulate_grad_batches=2)
        trainer.fit(model, datamodule=data, ckpt_path=tmp_path / f"{before}.ckpt")
    assert steps == [40, 42, 45, 47, 45, 47]
    assert ranks.seen(tmp_path, "second") + ranks.seen(tmp_path, "third") == ranks.rows_of_steps(ds, steps, SIZE)
    for bad in (5, "57", [-1], [0.5], range(10**12)):
        with pytest.raises(prebatch.UsageError, match="skip_steps"):
            DataModule(loader, skip_steps=bad)


def test_a_bare_training_loop_names_the_right_form(root, tmp_path):
    ds, wrap = prebatch.open(root), torch.utils.data.DataLoader
    for given in (
        adapter.train(ds, 8),
        ds.train(8),
        wrap(adapter.train(ds, 8), batch_size=None),
        wrap(adapter.train(ds, 8), batch_size=None, num_workers=1),
        wrap(adapter.train(ds, 8), batch_size=None, num_workers=1, multiprocessing_context="spawn"),
    ):
        with pytest.raises(prebatch.UsageError, match=r"prebatch\.torch\.lightning\.DataModule"):
            trainer_for(tmp_path, max_steps=1).fit(Model(), given)


def test_a_loader_that_the_model_reads_itself_is_left_alone(root, tmp_path):
    own, witness = adapter.train(prebatch.open(root), 4), ranks.Witness(tmp_path, "own")
    trainer_for(tmp_path, max_steps=3).fit(Model(lambda _: witness(next(own)["_index"])), datamodule=data_of(root))
    assert ranks.seen(tmp_path, "own") == ranks.rows_of_steps(prebatch.open(root), range(3), 4)


def test_schedules_mixes_weights_and_views_resume(root, tmp_path):
    ds, sizes, given = prebatch.open(root), {0: 4, 3: 8}, []
    mixed = prebatch.mix([ds.where("label > 0"), ds.weighted("balanced")], {0: [1, 3], 5: [3, 1]})
    views = {"image": "crop(6)|0_to_1", "strong": "crop(4)|flip_lr|0_to_1"}

    class Recording(Model):
        def training_step(self, batch):
            given.append(batch)
            return self.loss(batch)

    def run(*callbacks, checkpoint=None, **settings):
        data = DataModule(adapter.train(mixed, sizes, ops=views))
        trainer_for(tmp_path, *callbacks, **settings).fit(Recording(), datamodule=data, ckpt_path=checkpoint)

    with pytest.raises(prebatch.UsageError, match="Give the trainer max_steps"):
        run(max_epochs=1)
    run(SaveAfter(tmp_path / "saved.ckpt", 4), max_steps=4)
    run(checkpoint=tmp_path / "saved.ckpt", max_steps=8)
    assert len(given) == 8
    for batch, stored in zip(given, mixed.train(sizes), strict=False):
        for name, values in mixed.online(views, training=True)(stored).items():
            np.testing.assert_array_equal(batch[name], values)


def test_the_manuals_code_runs(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replacements = {'"built"': repr(root), "256": str(SIZE), "max_epochs=90": "max_epochs=1, accelerator='cpu'"}
    ranks.run_manual("lightning.md", {"model": Model(ranks.Witness(tmp_path, "manual"))}, replacements)
    assert ranks.seen(tmp_path, "manual") == ranks.rows_of_steps(prebatch.open(root), range(6), SIZE)
