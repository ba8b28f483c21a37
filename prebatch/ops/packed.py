"""The online op for rows of packed documents."""

import functools

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops.backends import ArrayBackend
from prebatch.ops.base import Array, Batch, Context, Op


class NextTokenTargets(Op):
    """Adds `positions`, `targets` and `target_mask`, and widens `tokens` and `segment_ids` to int32."""

    inflates = "targets and positions"

    def __call__(self, batch: Batch, context: Context) -> Batch:
        needed = [name for name in ("tokens", "segment_ids") if name not in batch]
        if "loss_mask" in context.shapes and "loss_mask" not in batch:
            needed.append("loss_mask")
        if needed:
            raise UsageError(f"it needs the columns of the documents recipe, and this batch lacks {', '.join(needed)}.")
        tokens = batch["tokens"].astype(np.int32)
        segments = batch["segment_ids"].astype(np.int32)
        arrays = [tokens, segments, *([batch["loss_mask"]] if "loss_mask" in batch else [])]
        made = context.backend.with_free_sharding(functools.partial(_targets, context.backend), *arrays)
        return {**batch, "tokens": tokens, "segment_ids": segments, **made}


def _targets(backend: ArrayBackend, tokens: Array, segments: Array, loss_mask: Array = None) -> Batch:
    xp = backend.xp

    def following(values: Array) -> Array:
        return xp.concatenate([values[..., 1:], xp.zeros_like(values[..., :1])], axis=-1)

    is_token = segments > 0
    places = np.arange(segments.shape[-1], dtype=np.int32)
    goes_on = is_token & (following(segments) == segments)
    # A segment starts after each place where none goes on.
    starts = backend.running_maximum(xp.where(goes_on, 0, places + 1))
    starts = xp.concatenate([xp.zeros_like(starts[..., :1]), starts[..., :-1]], axis=-1)
    return {
        "positions": (places - starts) * is_token,
        "targets": following(tokens) * goes_on,
        "target_mask": goes_on if loss_mask is None else goes_on & following(loss_mask),
    }
