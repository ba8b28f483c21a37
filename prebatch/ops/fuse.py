"""On the host, runs neighbouring ops as one pass of a compiled kernel. There are two kinds of pass:

    resampling:  scalings, moves that are not antialiased, and scalings or a rounding to uint8
    editing:     antialiased moves, edits, scalings, `erase` and `mixup`

Each part may be missing. The ops' own array code defines the result.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from prebatch import native
from prebatch.ops import compiled, compiled_edits, follow
from prebatch.ops.antialias import is_antialiased
from prebatch.ops.base import Batch, Context, Op
from prebatch.ops.canvas import ROLES, Canvas, pictures_of
from prebatch.ops.compiled import Finish, Resampler
from prebatch.ops.compiled_edits import Work
from prebatch.ops.editing import EditOp
from prebatch.ops.erase import Erase
from prebatch.ops.geometry import Move, ScaleJitter
from prebatch.ops.mixup import Mixup
from prebatch.ops.resample import resample
from prebatch.ops.scaling import Scaling, ToUint8, composed
from prebatch.ops.steps import Step
from prebatch.ops.view import View
from prebatch.ops.warp import plan_moves, render, run_group

Groups = Sequence[Sequence[Step]]


def run_pass(groups: Groups, batch: Batch, context: Context, squeezed: bool, threads: int) -> tuple[Batch, int]:
    """Runs the first group, and as many after it as one pass can. Returns the batch, and how many groups that was."""
    kernels = native.kernels() if context.xp is np else None
    kernel = Resampler(kernels, threads) if kernels else None
    images = [batch[name] for name in context.columns(batch, "image")]
    if kernel and images and all(map(compiled.takes, images)):
        if parts := _editing_parts(groups, batch, context):
            return _run_editing(parts, batch, context, squeezed, kernel), parts.group_count
        if count := resampling_length(groups):
            # An edit would round these pixels first, so they need never be floats.
            rounds = count < len(groups) and _is(groups[count], EditOp) and groups[count][0].op.needs_levels
            return _run_resampling(groups[:count], batch, context, squeezed, kernel, rounds), count
    return run_group(groups[0], batch, context, squeezed, kernel or resample), 1


def _is(run: Sequence[Step], kind: type[Op]) -> bool:
    return isinstance(run[0].op, kind)


def _antialiasing(run: Sequence[Step]) -> list[bool]:
    """For each resize among these moves, whether it is antialiased."""
    moves: list[Any] = [step.op for step in run]
    return [is_antialiased((move.method,)) for move in moves if move.resizes]


def resampling_length(groups: Groups) -> int:
    """How many of the first groups one resampling pass can run."""
    has_moves = has_scaling = False
    for count, run in enumerate(groups):
        if _is(run, ToUint8) and has_moves and not has_scaling:
            return count + 1
        if _is(run, Scaling):
            has_scaling = True
        elif _is(run, Move) and not has_moves and not any(_antialiasing(run)):
            has_moves = True
        else:
            return count
    return len(groups)


def _run_resampling(
    groups: Groups, batch: Batch, context: Context, squeezed: bool, kernel: Resampler, rounds: bool
) -> Batch:
    """A scaling before the moves may as well follow them, because the weights of a pixel's taps sum to 1."""
    scalings = [run[0] for run in groups if _is(run, Scaling)]
    last = {}
    for name in context.columns(batch, "image"):
        if scalings:
            with groups[0][0].named():
                channels = Canvas.of({name: batch[name]}, context).with_channels(batch[name]).shape[-1]
            finish = Finish(np.float32, *composed(scalings, name, channels, context))
            last[name] = dataclasses.replace(kernel, finish=finish)
        elif rounds or _is(groups[-1], ToUint8):
            last[name] = dataclasses.replace(kernel, finish=Finish(np.uint8))
    for run in groups:
        if _is(run, Move):
            moved = plan_moves(run, batch, context, squeezed, kernel)
            with run[-1].named():
                return render(moved, context, kernel, last)
    result = dict(batch)
    for name, scale in last.items():
        canvas = Canvas.of({name: batch[name]}, context)
        pixels = scale(context.backend, canvas.with_channels(batch[name]), View.whole(canvas.size, canvas.views), ())
        result[name] = canvas.like(pixels, batch[name])
    return result


@dataclasses.dataclass(frozen=True)
class _Parts:
    """The steps of an editing pass."""

    moves: Sequence[Step]
    edits: Sequence[Step]
    scalings: Sequence[Step]
    erase: Step | None
    mixup: Step | None

    @property
    def group_count(self) -> int:
        return len(self.edits) + len(self.scalings) + sum(map(bool, (self.moves, self.erase, self.mixup)))


def _editing_parts(groups: Groups, batch: Batch, context: Context) -> _Parts | None:
    """None unless the groups begin with such a pass."""
    images = context.columns(batch, "image")
    are_bytes = all(batch[name].dtype == np.uint8 for name in images)
    rest = list(groups)

    def take(kind: type[Op], allowed: bool, most: int = len(groups)) -> list[Sequence[Step]]:
        taken: list[Sequence[Step]] = []
        while allowed and rest and _is(rest[0], kind) and len(taken) < most:
            taken.append(rest.pop(0))
        return taken

    resizes = _antialiasing(groups[0]) if _is(groups[0], Move) else []
    moves = take(Move, are_bytes and bool(resizes) and all(resizes), 1)
    edits, scalings = take(EditOp, are_bytes), take(Scaling, True)
    ends_in_floats = context.training and (bool(scalings) or all(batch[name].dtype == np.float32 for name in images))
    erase = take(Erase, ends_in_floats, 1)
    has_only_images = len(pictures_of(batch, context, ROLES)) == len(images)
    has_only_images &= not any(isinstance(step.op, ScaleJitter) for run in moves for step in run)  # It adds a mask.
    mixup = take(Mixup, ends_in_floats and has_only_images and np.size(context.index) > 1, 1)
    if not (moves or edits or erase or mixup):
        return None
    with groups[0][0].named():
        canvases = {name: Canvas.of({name: batch[name]}, context) for name in images}
    if not all(compiled_edits.takes(canvas.with_channels(batch[name])) for name, canvas in canvases.items()):
        return None
    return _Parts(
        moves[0] if moves else (),
        [run[0] for run in edits],
        [run[0] for run in scalings],
        erase[0][0] if erase else None,
        mixup[0][0] if mixup else None,
    )


def _run_editing(parts: _Parts, batch: Batch, context: Context, squeezed: bool, kernel: Resampler) -> Batch:
    view, result = None, dict(batch)
    if parts.moves:
        batch, before, view = plan_moves(parts.moves, batch, context, squeezed, kernel)
        with parts.moves[-1].named():
            result = follow.through_view(batch, before, view, context, kernel)
    for name in context.columns(batch, "image"):
        stored = Canvas.of({name: batch[name]}, context)
        canvas = stored.after(view.views, view.size) if view else stored
        pixels = stored.stacked_for(canvas.views, batch[name])
        channels = pixels.shape[-1]
        edits = []
        for step in parts.edits:
            with step.named():
                edits.append(_op(step).checked_edits(name, channels, canvas, step.within(context)))
        work = Work(canvas.leading, view, [edit for own in edits for edit in own])
        if parts.scalings or parts.erase or parts.mixup:
            work = dataclasses.replace(work, scaling=composed(parts.scalings, name, channels, context))
        if parts.erase:
            with parts.erase.named():
                erased = _op(parts.erase).erased(name, canvas, parts.erase.within(context))
            work = dataclasses.replace(work, erased=erased)
        if parts.mixup:
            with parts.mixup.named():
                mixture = _op(parts.mixup).mixture(canvas, parts.mixup.within(context))
                result["label"] = _op(parts.mixup).labels(batch, mixture, context)
            views = canvas.leading[len(context.rows) :]
            numbers = np.concatenate([mixture.box, mixture.weight[..., None]], -1)
            mixed = numbers.reshape(*context.rows, *[1] * len(views), 5), int(np.prod(views))
            work = dataclasses.replace(work, mixed=mixed)
        result[name] = stored.like(compiled_edits.run(kernel.kernels, pixels, work, kernel.threads), batch[name])
    for step, own in zip(parts.edits, edits, strict=True):
        if step.op.geometric:
            with step.named():
                result = follow.through_edits(result, Canvas.of(result, context), own, context)
    if parts.mixup:
        with parts.mixup.named():
            Canvas.of(result, context)  # Raises unless the images have one size, as their boxes must.
    return result


def _op(step: Step) -> Any:
    """The op, whose kind the caller knows."""
    return step.op
