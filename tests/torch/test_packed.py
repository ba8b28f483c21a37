"""format="transformers": packed rows train a model as their documents would one by one."""

import itertools

import pytest
import torch

import prebatch
import prebatch.torch as adapter
from tests.datasets import numbered, write_dataset
from tests.torch import language


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("chats", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_loss_and_gradients_are_those_of_the_documents_alone(tmp_path, kind, chats, attention):
    packed = language.documents(9, 0, chats)
    ds = prebatch.open(language.write_packed(tmp_path, chats, train=packed))
    model = language.tiny(kind, attn_implementation=attention)
    *_, padded = adapter.eval(ds, 4, format="transformers", columns=[])
    for batch in (next(adapter.train(ds, 4, format="transformers")), padded):
        loss = model(**batch).loss
        expected = language.loss_one_by_one(model, [packed[row] for row in batch["_index"] if row >= 0])
        torch.testing.assert_close(loss, expected)
        slopes, expected_slopes = (torch.autograd.grad(one, list(model.parameters())) for one in (loss, expected))
        torch.testing.assert_close(slopes, expected_slopes, atol=1e-4, rtol=1e-3)


def test_flash_attention_is_told_what_the_librarys_own_collator_tells_it(tmp_path):
    packed = language.documents(5, 1)
    batch = next(adapter.eval(prebatch.open(language.write_packed(tmp_path, train=packed)), 5, format="transformers"))
    paddings = ([0] * (language.LENGTH - sum(len(ids) for ids, _ in row)) for row in packed)
    rows = ([*(ids for ids, _ in row), padding] for row, padding in zip(packed, paddings, strict=True))
    collator = language.transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    expected = collator([{"input_ids": ids} for ids in itertools.chain(*rows) if len(ids)])
    for name in ("input_ids", "position_ids"):
        torch.testing.assert_close(batch[name].reshape(1, -1), expected[name])
    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"):
        torch.testing.assert_close(batch[name], expected[name])


def test_other_rows_and_other_formats_are_refused(tmp_path):
    ds = prebatch.open(write_dataset(tmp_path, {"train": numbered(8)}))
    with pytest.raises(prebatch.UsageError, match="for the packed rows of the documents recipe"):
        adapter.train(ds, 4, format="transformers")
    with pytest.raises(prebatch.UsageError, match="Did you mean 'transformers'"):
        adapter.eval(ds, 4, format="transformer")
