"""Mixup and CutMix, between the neighbours 2i and 2i + 1 of a batch."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops import edits, objects
from prebatch.ops.adjust import probability, skips
from prebatch.ops.backends import ArrayBackend
from prebatch.ops.base import Array, Batch, Context, Op, as_float, integer, number
from prebatch.ops.canvas import Canvas
from prebatch.ops.draws import fold
from prebatch.ops.editing import in_box
from prebatch.ops.follow import PADDING_MASK

MAX_CLASSES = 1 << 20
_DRAWS_OF_A_BETA = 100


class Mixture(NamedTuple):
    """For each row, and the same for both of a pair."""

    weight: Array  # Of a row's own pixels, outside the box.
    box: Array  # [..., 4]: the top, left, bottom and right of what comes from the partner alone.
    share: Array  # Of a row's own label.


@dataclasses.dataclass(frozen=True)
class Mixup(Op):
    alpha: float
    cutmix: float
    smoothing: float
    p: float
    classes: int | None
    random = True
    inflates = "mixed images and labels"

    def __call__(self, batch: Batch, context: Context) -> Batch:
        if not context.training:
            return {**batch, "label": self.labels(batch, None, context)}
        canvas = Canvas.of(batch, context)
        backend = context.backend
        result = dict(batch)
        mixture = self.mixture(canvas, context)
        views = (None,) * (len(canvas.leading) - len(context.rows))
        weight = mixture.weight[(..., *views, None, None, None)]
        box = mixture.box[(..., *views, slice(None))]
        for name in canvas.names:
            mix = functools.partial(self._mixed, backend, name == PADDING_MASK)
            result[name] = canvas.like(
                _in_pairs(mix, context, canvas.with_channels(batch[name]), weight, box), batch[name]
            )
        return {**result, "label": self.labels(batch, mixture, context)}

    def _mixed(
        self, backend: ArrayBackend, is_padding: bool, own: Array, partner: Array, weight: Array, box: Array
    ) -> Array:
        xp, mixed = backend.xp, own
        if self.alpha and is_padding:  # A blended pixel is real if either was.
            mixed = xp.where(weight < 1, xp.maximum(own, partner), own)
        elif self.alpha:
            mixed = as_float(own) * weight + as_float(partner) * (1 - weight)
        return xp.where(in_box(backend, box, own.shape[-3:-1]), partner, mixed) if self.cutmix else mixed

    def mixture(self, canvas: Canvas, context: Context) -> Mixture:
        """Raises unless the batch can be mixed."""
        self._check(canvas, context)
        xp = context.xp
        draws = context.draws()
        height, width = canvas.size
        shared = _in_pairs(
            lambda one, other: fold(xp, xp.minimum(one, other), xp.maximum(one, other)), context, draws.state
        )
        draws = dataclasses.replace(draws, state=shared)
        least_index = _in_pairs(xp.minimum, context, xp.asarray(context.index))
        is_mixed = (skips(draws, self.p) == 0) & (least_index >= 0)  # Never with padding.
        is_cut = draws.uniform(1) < (0.5 if self.alpha and self.cutmix else bool(self.cutmix))
        weight = xp.ones_like(shared, np.float32)
        if self.alpha:
            weight = xp.where(is_mixed & ~is_cut, draws.beta(_DRAWS_OF_A_BETA, self.alpha), weight)
        scale = xp.zeros_like(weight)
        if self.cutmix:
            scale = xp.where(is_mixed & is_cut, xp.sqrt(1 - draws.beta(2 * _DRAWS_OF_A_BETA, self.cutmix)), scale)
        middle = [draws.below(2, height), draws.below(3, width)]
        sides = [(scale * side).astype(np.int32) for side in canvas.size]
        top, left, bottom, right = map(as_float, edits.cut_out(xp, middle, sides, canvas.size).values)
        share = weight - (bottom - top) * (right - left) / np.float32(height * width)
        return Mixture(weight, xp.stack([top, left, bottom, right], -1), share)

    def labels(self, batch: Batch, mixture: Mixture | None, context: Context) -> Array:
        """float32 [..., classes]. A row with no label, which is -1, adds nothing. Evaluation does not smooth."""
        if mixture and (names := objects.columns(batch, context)):
            raise UsageError(f"it mixes two images, and {names[0]!r} describes one. Leave it out of `columns`.")
        if "label" not in batch:
            raise UsageError(f"there is no 'label' column among {', '.join(sorted(batch))}.")
        label = batch["label"]
        if mixture is None:
            return self._vectors(label, 0, context)
        vectors = self._vectors(label, self.smoothing, context)
        return _in_pairs(
            lambda own, other, share: own * share + other * (1 - share), context, vectors, mixture.share[..., None]
        )

    def _vectors(self, label: Array, smoothing: float, context: Context) -> Array:
        extra = label.ndim - len(context.rows)
        classes = self.classes or context.classes
        if extra == 1 and (label.dtype.kind not in "iu" or label.shape[-1] == classes):
            vectors = as_float(label)
            return vectors * (1 - smoothing) + vectors.sum(-1, keepdims=True) * (smoothing / label.shape[-1])
        if extra or label.dtype.kind not in "iub":
            raise UsageError(f"'label' must be a class number, or have a weight for each class; it is {label.dtype}.")
        if not classes:
            raise UsageError("the dataset does not name its classes. Give their number, as in classes=1000.")
        if isinstance(label, np.ndarray) and label.max(initial=0) >= classes:
            raise UsageError(f"a label is {label.max()}, but there are only {classes} classes.")
        label = context.backend.send(label.astype(np.int32)[..., None])
        is_own = label == np.arange(classes, dtype=np.int32)
        return as_float(is_own) * (1 - smoothing) + as_float(label >= 0) * (smoothing / classes)

    def _check(self, canvas: Canvas, context: Context) -> None:
        count = math.prod(context.rows)
        is_lone_padding = count == 1 and isinstance(context.index, np.ndarray) and context.index.item() < 0
        if count % 2 and not is_lone_padding:
            raise UsageError(f"it mixes rows in pairs, so each host needs an even number of them, not {count:,}.")
        for name in canvas.names:
            if self.alpha and context.roles[name] != "image" and name != PADDING_MASK:
                raise UsageError(
                    f"{name!r} is a {context.roles[name]}, which cannot be blended. Leave it out of `columns`, or "
                    "paste boxes only, with mixup(0, cutmix=1)."
                )


def mixup(alpha: Any, cutmix: Any = 0, smoothing: Any = 0, *, p: Any = 1, classes: Any = None) -> Op:
    alphas = [
        number(name, value, 0.01, 100) if value != 0 else 0 for name, value in (("alpha", alpha), ("cutmix", cutmix))
    ]
    count = None if classes is None else integer("classes", classes, 1, MAX_CLASSES)
    return Mixup(alphas[0], alphas[1], number("smoothing", smoothing, 0, 1), probability(p), count)


def _in_pairs(function: Callable[..., Array], context: Context, values: Array, *shared: Array) -> Array:
    """`function(own, partner, *shared)` for each row, where both rows of a pair have the same `shared`."""
    rows = context.rows
    if math.prod(rows) == 1:
        return function(values, values, *shared)
    outer = rows[:-1] if rows[-1] % 2 == 0 else ()  # Pairs cross devices only if they must.
    pairs = (*outer, math.prod(rows) // math.prod(outer) // 2)

    def half(array: Array, which: int) -> Array:
        return array.reshape((*pairs, 2, *array.shape[len(rows) :]))[(*[slice(None)] * len(pairs), which)]

    def both(values: Array, *shared: Array) -> Array:
        even = half(values, 0)
        odd = half(values, 1)
        numbers = [half(array, 0) for array in shared]
        made = context.xp.stack([function(even, odd, *numbers), function(odd, even, *numbers)], len(pairs))
        return made.reshape(values.shape)

    return context.backend.with_free_sharding(both, values, *shared)
