"""Ops that renumber the ids in masks. A batch without masks passes through them."""

import dataclasses
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops.base import Array, Batch, Context, Op, integer, number
from prebatch.ops.canvas import Canvas

MAX_INSTANCES = 4096


class MaskOp(Op):
    def __call__(self, batch: Batch, context: Context) -> Batch:
        names = [name for name in context.columns(batch, "mask") if name != "padding_mask"]
        return {**batch, **{name: self.renumber(batch[name], context) for name in names}}

    def renumber(self, ids: Array, context: Context) -> Array:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class SparseToDense(MaskOp):
    """Ids above `max_instances` become background."""

    max_instances: Any = 10

    def __post_init__(self) -> None:
        integer("max_instances", self.max_instances, 0, 2**31 - 1)

    def renumber(self, ids: Array, context: Context) -> Array:
        return ids * (ids <= np.int32(self.max_instances))


class SubtractOne(MaskOp):
    runs_once = True

    def renumber(self, ids: Array, context: Context) -> Array:
        if ids.dtype.kind in "ub":  # 0 must become -1, not wrap around.
            ids = ids.astype(np.int16 if ids.dtype.itemsize == 1 else np.int32)
        return ids - 1


@dataclasses.dataclass(frozen=True)
class DeleteSmallMasks(MaskOp):
    """Numbers objects by falling size. Those too small, or too far down the list, become background."""

    threshold: Any = 0.05
    max_instances: Any = 50
    max_instances_after: Any = 11

    def __post_init__(self) -> None:
        number("threshold", self.threshold, 0, 1)
        integer("max_instances", self.max_instances, high=MAX_INSTANCES)
        integer("max_instances_after", self.max_instances_after, high=MAX_INSTANCES)

    def renumber(self, ids: Array, context: Context) -> Array:
        xp = context.xp
        candidates = np.arange(self.max_instances, dtype=np.int32)
        canvas = Canvas.of({"mask": ids}, dataclasses.replace(context, roles={"mask": "mask"}))
        if any(size != 1 for size in canvas.leading[len(context.rows) :]):
            raise UsageError("it works on single frames, and these masks have several.")
        flat = ids.reshape(*context.rows, canvas.size[0] * canvas.size[1]).astype(np.int32)
        flat = xp.where((flat >= 0) & (flat < self.max_instances), flat, 0)
        if xp is np:
            counts = np.apply_along_axis(np.bincount, -1, flat, minlength=self.max_instances)
        else:
            counts = (flat[..., None, :] == candidates[:, None]).sum(-1)
        counts = xp.where(candidates == 0, flat.shape[-1] + 1, counts)  # The background stays first.
        own = counts[..., :, None]
        other = counts[..., None, :]
        rank = ((other > own) | ((other == own) & (candidates < candidates[:, None]))).sum(-1)
        minimum = int(np.float32(flat.shape[-1]) * np.float32(self.threshold))
        table = xp.where((rank < self.max_instances_after) & (counts >= minimum), rank, 0)
        return xp.take_along_axis(table.astype(ids.dtype), flat, -1).reshape(ids.shape)
