"""Rows of packed documents as the arguments of a causal language model of transformers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from prebatch.reader.gather import Batch

IGNORED = -100  # The label that transformers leaves out of the loss.
COLUMNS = ("tokens", "segment_ids")  # Those that it needs. `loss_mask` counts where a dataset has it.
_REPLACED = (*COLUMNS, "loss_mask")
ISOLATION = ("use_cache", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")  # Of the whole batch.
ARGUMENTS = ("input_ids", "labels", "position_ids", *ISOLATION)


def is_formatted(batch: Mapping[str, Any]) -> bool:
    return all(name in batch for name in ARGUMENTS)


def model_inputs(batch: Batch) -> Batch:
    """Replaces the packed columns with `input_ids`, `labels` and `position_ids`. The model shifts `labels` itself."""
    tokens = batch["tokens"].astype(np.int64)
    segments = batch["segment_ids"]
    is_first = np.ones(segments.shape, bool)
    is_first[:, 1:] = segments[:, 1:] != segments[:, :-1]
    places = np.arange(segments.shape[1], dtype=np.int64)
    # Padding counts up as a document does, so that attention sees one more document and not one for each place.
    positions = places - np.maximum.accumulate(places * is_first, axis=1)
    is_target = (segments > 0) & ~is_first
    if "loss_mask" in batch:
        is_target &= batch["loss_mask"]
    others = {name: values for name, values in batch.items() if name not in _REPLACED}
    return {"input_ids": tokens, "labels": np.where(is_target, tokens, IGNORED), "position_ids": positions, **others}


def isolation(position_ids: torch.Tensor) -> dict[str, Any]:
    """The arguments that keep each document's attention to itself.

    transformers finds documents by `position_ids` only if it keeps no cache. Flash attention finds them so only in a
    batch of one row, and is otherwise told where they start in the rows laid end to end.
    """
    starts = (position_ids.flatten() == 0).nonzero().flatten()
    edges = torch.cat([starts, starts.new_tensor([position_ids.numel()])]).to(torch.int32)
    longest = int(edges.diff().max())
    return {
        "use_cache": False,
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
    }
