"""The real `Trainer` of transformers, on one rank and on two."""

import itertools
import json
import pathlib

import numpy as np
import pytest
import torch
import transformers

import prebatch
import prebatch.torch as adapter
from tests.torch import language, ranks
from tests.torch.conftest import SPLITS

Trainer = adapter.transformers.Trainer

# An epoch is 6 batches of 4. The last batch of the evaluation has one row, so the second rank's has none.
PACKED = {"train": language.documents(22, 0, chats=True), "validation": language.documents(9, 1, chats=True)}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return language.write_packed(tmp_path_factory.mktemp("packed"), True, **PACKED)


def arguments(folder, **settings):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    return transformers.TrainingArguments(str(folder), optim="sgd", learning_rate=0.1, **(quiet | settings))


def loader_of(root, size=4, **options):
    return adapter.train(prebatch.open(root), size, format="transformers", **options)


def watched(model, witness):
    """The model gets no `_index`, so its rows are known by their tokens."""
    stored = torch.tensor(language.columns(PACKED["train"])["tokens"].astype(np.int64))

    def look(module, _, inputs):
        if module.training:
            witness((inputs["input_ids"][:, None] == stored).all(-1).nonzero()[:, 1])

    model.register_forward_pre_hook(look, with_kwargs=True)
    return model


def trainer_for(root, folder, run, limit=None, **settings):
    plan = {"max_steps": 9, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 2} | settings
    model = watched(language.tiny("llama"), ranks.Witness(folder, run, limit))
    return Trainer(model, arguments(pathlib.Path(folder, "out"), **plan), train_dataset=loader_of(root))


def classifier():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=6, patch_size=3, num_labels=3, initializer_range=0.5, **sizes)
    return transformers.ViTForImageClassification(config)


def check_language_evaluation(root, folder, **settings):
    expected = language.columns(PACKED["validation"])["tokens"]

    def metrics(prediction):
        np.testing.assert_array_equal(prediction.inputs, expected)
        return {"rows": len(prediction.predictions), "losses": len(prediction.losses)}

    for kind in ("llama", "gpt2"):
        model = language.tiny(kind)
        trainer = Trainer(
            model,
            arguments(folder, include_for_metrics=["inputs", "loss"], **settings),
            eval_dataset={"own": adapter.eval(prebatch.open(root, "validation"), 4, format="transformers")},
            compute_metrics=metrics,
        )
        result = trainer.evaluate()
        assert (result["eval_own_rows"], result["eval_own_losses"]) == (9, 9)
        assert result["eval_own_loss"] == pytest.approx(language.loss_one_by_one(model, PACKED["validation"]).item())


def check_photo_evaluation(root, folder, **settings):
    model, rows = classifier().eval(), SPLITS["validation"]
    pixels = torch.tensor(rows["image"][:, 1:7, 1:7] / 127.5 - 1).float().permute(0, 3, 1, 2)
    expected = model(pixel_values=pixels, labels=torch.tensor(rows["label"]).long())
    for size in (16, 20):  # On two ranks, the second has no row of the last batch, or has some.
        loader = adapter.eval(prebatch.open(root, "validation"), size, ops=True, channels_first=True)
        result = Trainer(model, arguments(folder, **settings)).predict(loader)
        np.testing.assert_allclose(result.predictions, expected.logits.detach(), atol=1e-4)
        np.testing.assert_array_equal(result.label_ids, rows["label"])
        assert result.metrics["test_loss"] == pytest.approx(expected.loss.item(), 1e-5)


def on_two_ranks(packed, photos, folder):
    gloo = {"ddp_backend": "gloo"}
    check_language_evaluation(packed, folder, **gloo)
    check_photo_evaluation(photos, folder, **gloo)
    stock = transformers.Trainer(language.tiny("llama"), arguments(folder, **gloo))
    with pytest.raises(prebatch.UsageError, match=r"Use prebatch\.torch\.transformers\.Trainer"):
        stock.evaluate(adapter.eval(prebatch.open(packed), 4, format="transformers"))
    trainer_for(packed, folder, "second", 7, **gloo).train(resume_from_checkpoint=True)


@pytest.mark.slow
def test_a_run_moves_from_one_rank_to_two_and_back_as_if_unbroken(packed, root, tmp_path):
    with pytest.raises(ranks.Crash):
        trainer_for(packed, tmp_path, "first", 7).train()
    ranks.until_killed(on_two_ranks, packed, root, tmp_path)
    resumed = trainer_for(packed, tmp_path, "third")
    resumed.train(resume_from_checkpoint=True)
    unbroken = trainer_for(packed, tmp_path, "unbroken", save_strategy="no")
    unbroken.train()

    ds = prebatch.open(packed)
    for run, steps in {"first": (0, 7), "second": (4, 11), "third": (8, 18), "unbroken": (0, 18)}.items():
        assert ranks.seen(tmp_path, run) == ranks.rows_of_steps(ds, range(*steps), 4)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_update_has_the_loss_of_its_documents_one_by_one(packed, tmp_path, kind):
    rows = np.concatenate(ranks.rows_of_steps(prebatch.open(packed), range(3), 4))
    expected = language.loss_one_by_one(language.tiny(kind), [PACKED["train"][row] for row in rows])
    settings = arguments(tmp_path, max_steps=1, gradient_accumulation_steps=3, use_cache=True)
    result = Trainer(language.tiny(kind), settings, train_dataset=loader_of(packed)).train()
    assert result.training_loss == pytest.approx(expected.item(), 1e-5)


def test_evaluation_counts_no_padding(packed, root, tmp_path):
    check_language_evaluation(packed, tmp_path)
    check_photo_evaluation(root, tmp_path)


def test_metrics_by_batch_get_real_rows_and_the_last_call(root, tmp_path):
    calls = []

    def metrics(prediction, compute_result):
        calls.append((len(prediction.label_ids), compute_result))
        return {}

    loader = adapter.eval(prebatch.open(root, "validation"), 20, ops=True, channels_first=True)
    Trainer(classifier(), arguments(tmp_path, batch_eval_metrics=True), compute_metrics=metrics).evaluate(loader)
    assert calls == [(20, False), (20, False), (13, True)]


def test_epochs_go_on_and_accumulation_may_change(packed, tmp_path):
    first = trainer_for(packed, tmp_path, "first", max_steps=-1, num_train_epochs=2, save_strategy="epoch")
    next(iter(first.get_train_dataloader()))
    first.train()
    trainer_for(packed, tmp_path, "second", gradient_accumulation_steps=4, ignore_data_skip=True).train(True)
    both = ranks.seen(tmp_path, "first") + ranks.seen(tmp_path, "second")
    assert both == ranks.rows_of_steps(prebatch.open(packed), range(2 * 6 + 3 * 4), 4)


def test_a_checkpoint_of_other_rows_is_refused(packed, tmp_path):
    trainer_for(packed, tmp_path, "first", max_steps=2).train()
    other = trainer_for(packed, tmp_path, "other", max_steps=3)
    other.train_dataset = loader_of(packed, seed=1, start_step=5)
    with pytest.raises(prebatch.UsageError, match=r"has seed 0.*ignore_data_skip=True"):
        other.train(True)
    path = tmp_path / "out/checkpoint-2/trainer_state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"stateful_callbacks": {"TrainerControl": {}}}))
    with pytest.raises(prebatch.UsageError, match="no state of a prebatch loader"):
        other.train(True)
    other.args.ignore_data_skip = True
    other.train(True)
    ds = prebatch.open(packed)
    assert ranks.seen(tmp_path, "other") == [ds.rows_of_step(step, 4, seed=1)[0].tolist() for step in (5, 6)]


def test_skipped_steps_and_a_new_start_hold_when_the_same_program_resumes(packed, tmp_path):
    trainer_for(packed, tmp_path, "first", max_steps=2).train()
    plan = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1, "ignore_data_skip": True}
    for run, updates, steps in (("second", 3, [40, 43]), ("third", 4, [45, 46])):
        model = watched(language.tiny("llama"), ranks.Witness(tmp_path, run))
        settings, loader = arguments(tmp_path / "out", max_steps=updates, **plan), loader_of(packed, start_step=40)
        Trainer(model, settings, train_dataset=loader, skip_steps=[41, 42, 44]).train(True)
        assert ranks.seen(tmp_path, run) == ranks.rows_of_steps(prebatch.open(packed), steps, 4)


def test_a_collator_gets_rows_and_other_datasets_are_read_as_usual(root, tmp_path):
    given = []

    def collate(rows):
        given.extend(int(row["_index"]) for row in rows)
        images = torch.stack([row["image"] for row in rows])
        return {"pixel_values": images, "labels": torch.tensor([int(row["label"]) for row in rows])}

    ds = prebatch.open(root)
    held_out = [{"image": torch.zeros(3, 6, 6), "label": 1, "_index": -5}] * 3
    loader = adapter.train(ds, 8, ops=True, channels_first=True)
    settings = arguments(tmp_path, max_steps=2, remove_unused_columns=False, eval_strategy="steps", eval_steps=2)
    Trainer(classifier(), settings, collate, loader, held_out).train()
    assert given == [*np.concatenate(ranks.rows_of_steps(ds, range(2), 8)), -5, -5, -5]


def smoothed(example, rng):
    return example | {"label": np.eye(3, dtype=np.float32)[example["label"]] * 0.7 + 0.1}


def test_labels_that_ops_blend_are_scored_by_cross_entropy(root, tmp_path):
    """The library would take them for several labels a row, and then fail on an evaluation's."""
    ds, options = prebatch.open(root), {"ops": ["crop(6)|0_to_1", smoothed], "channels_first": True}
    batches = list(itertools.islice(adapter.train(ds, 8, **options), 2))
    images, labels = (torch.cat([batch[name] for batch in batches]) for name in ("image", "label"))
    logits, classes = classifier()(images).logits, labels.argmax(-1)
    expected = torch.nn.functional.cross_entropy(logits, classes, label_smoothing=0.3)
    settings = arguments(tmp_path, max_steps=1, gradient_accumulation_steps=2)
    loader = adapter.train(ds, 8, **options)
    trainer = Trainer(classifier(), settings, train_dataset=loader)
    assert trainer.train().training_loss == pytest.approx(expected.item(), 1e-5)
    assert trainer.evaluate(adapter.eval(ds, 64, ops="crop(6)|0_to_1", channels_first=True))["eval_loss"] > 0


def test_wrong_forms_name_the_right_one(packed, tmp_path):
    ds, model = prebatch.open(packed), language.tiny("llama")
    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=40, hidden_size=8, n_layer=1, n_head=1))
    for message, (kind, options) in {
        r"Use prebatch\.torch\.transformers\.Trainer": (transformers.Trainer, {}),
        r"Pass what prebatch\.torch\.train": (Trainer, {"train_dataset": ds}),
        "no DataLoader around it": (Trainer, {"train_dataset": torch.utils.data.DataLoader(loader_of(packed))}),
        r"comes from prebatch\.torch\.eval": (Trainer, {"train_dataset": adapter.eval(ds, 4)}),
        'with format="transformers"': (Trainer, {"train_dataset": adapter.train(ds, 4)}),
        "Leave data_collator out": (Trainer, {"data_collator": transformers.DataCollatorWithFlattening()}),
        "BloomForCausalLM cannot keep the documents": (Trainer, {"model": bloom}),
    }.items():
        given = {"model": model, "args": arguments(tmp_path, max_steps=1), "train_dataset": loader_of(packed)} | options
        with pytest.raises(prebatch.UsageError, match=message):
            kind(**given).train()


def test_a_resume_may_extend_the_batch_size_to_a_schedule(packed, tmp_path):
    trainer_for(packed, tmp_path, "first", max_steps=2).train()
    sizes, second = {0: 4, 4: 2}, trainer_for(packed, tmp_path, "second", max_steps=5, gradient_accumulation_steps=4)
    second.train_dataset = loader_of(packed, sizes)
    second.train(True)
    both = ranks.seen(tmp_path, "first") + ranks.seen(tmp_path, "second")
    assert both == ranks.rows_of_steps(prebatch.open(packed), range(16), sizes)


@pytest.mark.parametrize("columns", [None, []])
def test_a_mix_of_chats_and_text_keeps_the_loss_on_the_assistant(packed, tmp_path, columns):
    texts = language.documents(10, 2)
    parts = [prebatch.open(packed).weighted(2), prebatch.open(language.write_packed(tmp_path / "texts", train=texts))]
    mixed = prebatch.mix(parts, [1, 1])
    chosen = mixed.counters_of_step(0, 8)
    rows = [
        (PACKED["train"], texts)[source][row] for source, row in zip(chosen["_source"], chosen["_index"], strict=True)
    ]
    loader = adapter.train(mixed, 8, format="transformers", columns=columns)
    result = Trainer(language.tiny("llama"), arguments(tmp_path, max_steps=1), train_dataset=loader).train()
    assert result.training_loss == pytest.approx(language.loss_one_by_one(language.tiny("llama"), rows).item(), 1e-5)


def test_the_manuals_code_runs(packed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replacements = {'"tokens"': repr(packed), "max_steps=1000": "max_steps=2, use_cpu=True, report_to=[]"}
    trainer = ranks.run_manual("transformers.md", {"model": language.tiny("gpt2")}, replacements)["trainer"]
    assert trainer.train_dataset.step == 8 and "eval_loss" in trainer.state.log_history[-1]
