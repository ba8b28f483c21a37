"""Invariant Slot Attention's ops, with its names and order of arguments."""

import dataclasses
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops import motion, objects
from prebatch.ops.base import (
    Array,
    Batch,
    Context,
    DoesNotFitError,
    Op,
    as_float,
    choice,
    flag,
    integer,
    interval,
    number,
    size_of,
)
from prebatch.ops.boxes import BoxLimits
from prebatch.ops.canvas import Canvas
from prebatch.ops.geometry import FixedCrop, RandomBox, RandomCrop, Resize
from prebatch.ops.scaling import VideoRange
from prebatch.ops.taps import METHODS


def top_left_crop(top: Any, left: Any, height: Any, width: Any = None) -> Op:
    return FixedCrop(size_of(height, width), (integer("top", top, 0), integer("left", left, 0)))


def random_crop(height: Any, width: Any = None) -> Op:
    return RandomCrop(size_of(height, width), centre_in_evaluation=False)


def random_resized_crop(
    height: Any,
    width: Any = None,
    min_object_covered: Any = 0.1,
    aspect_ratio_range: Any = (3 / 4, 4 / 3),
    area_range: Any = (0.08, 1.0),
    max_attempts: Any = 100,
    relative_box_area_threshold: Any = 0.0,
    *,
    method: Any = "bilinear",
) -> list[Op]:
    number("relative_box_area_threshold", relative_box_area_threshold, 0, 1)  # Boxes go by their size in pixels.
    limits = BoxLimits(
        interval("aspect_ratio_range", aspect_ratio_range, 0.01, 100),
        interval("area_range", area_range, 0, 1),
        number("min_object_covered", min_object_covered, 0, 1),
        integer("max_attempts", max_attempts, high=1000),
    )
    return [RandomBox(limits, "random"), Resize(size_of(height, width), choice("method", method, METHODS))]


@dataclasses.dataclass(frozen=True)
class CropOrPad(Op):
    """Pads with zeros below and to the right, keeps the top left, and marks real pixels in `padding_mask`."""

    height: Any
    width: Any = None
    allow_crop: Any = True
    geometric = fixes_size = True

    def __post_init__(self) -> None:
        size_of(self.height, self.width)
        flag("allow_crop", self.allow_crop)

    def __call__(self, batch: Batch, context: Context) -> Batch:
        height, width = size_of(self.height, self.width)
        canvas = Canvas.of(batch, context)
        if not self.allow_crop and (canvas.size[0] > height or canvas.size[1] > width):
            raise DoesNotFitError(f"the image is {canvas.size[0]}x{canvas.size[1]}, and allow_crop is False.")
        result = _with_padding_mask(batch, canvas, context)
        margins = [(0, max(height - canvas.size[0], 0)), (0, max(width - canvas.size[1], 0)), (0, 0)]
        for name in {*canvas.names, "padding_mask"}:
            kept = canvas.with_channels(result[name])[..., :height, :width, :]
            result[name] = canvas.like(context.xp.pad(kept, [(0, 0)] * len(canvas.leading) + margins), result[name])

        def of_masks(masks: Array) -> Array:
            return context.xp.pad(masks[..., :height, :width], [(0, 0)] * (masks.ndim - 2) + margins[:2])

        moving = motion.Motion(motion.IDENTITY, canvas.views, (height, width), of_masks)
        return motion.moved(result, canvas, moving, context)


@dataclasses.dataclass(frozen=True)
class ImageToVideo(Op):
    """Renames `image` to `video`, and gives it, masks and depth a time axis of one frame."""

    force_overwrite: Any = False
    presents = True

    def __post_init__(self) -> None:
        flag("force_overwrite", self.force_overwrite)

    def __call__(self, batch: Batch, context: Context) -> Batch:
        if "video" in batch and not (self.force_overwrite and "image" in batch):
            return dict(batch)
        result = {name: value for name, value in batch.items() if name != "video"}
        canvas = Canvas.of(result, context)
        main = "image" if "image" in canvas.names else canvas.names[0]
        for name in canvas.names:
            value = canvas.with_channels(result.pop(name)) if name == main else result[name]
            result["video" if name == main else name] = context.xp.expand_dims(value, len(context.rows))
        return result


def video_from_tfds() -> list[Op]:
    return [VideoFromTfds(), VideoRange(0, 1)]


class VideoFromTfds(Op):
    """ISA's batch, but for the pixels' scale. Of other columns, only those with a role or a leading `_` stay."""

    presents = True

    def __call__(self, batch: Batch, context: Context) -> Batch:
        if "video" not in batch:
            raise UsageError("there is no 'video' column. Put tfds_image_to_tfds_video before it.")
        canvas = Canvas.of(batch, context)
        video = batch["video"]
        result = {name: value for name, value in batch.items() if name.startswith("_")}
        result |= {name: batch[name] for name in objects.with_lengths(batch, context)}
        for name in canvas.names:
            value = batch[name]
            role = context.roles[name]
            if role == "depth":
                value = as_float(canvas.with_channels(value))
            elif role == "mask":
                value = value[..., 0] if canvas.has_channels(value) and value.shape[-1] == 1 else value
                value = value.astype(np.uint8 if name == "padding_mask" else np.int32)
            result[name] = value
        shape = context.per_row(np.array(video.shape[len(context.rows) :], np.int32))
        if "height" in batch and "width" in batch:
            for axis, name in ((1, "height"), (2, "width")):
                shape = context.xp.where(np.arange(4) == axis, batch[name].astype(np.int32)[..., None], shape)
        return {**_with_padding_mask(result, canvas, context), "shape": shape}


def _with_padding_mask(batch: Batch, canvas: Canvas, context: Context) -> Batch:
    if "padding_mask" in batch:
        return dict(batch)
    plane = canvas.with_channels(batch[canvas.names[0]])[..., 0]
    return {**batch, "padding_mask": context.xp.ones_like(plane, np.uint8)}


@dataclasses.dataclass(frozen=True)
class TransformDepth(Op):
    transform: Any
    runs_once = True

    def __post_init__(self) -> None:
        choice("transform", self.transform, _DEPTH_TRANSFORMS)

    def __call__(self, batch: Batch, context: Context) -> Batch:
        names = context.columns(batch, "depth")
        if not names:
            raise UsageError(f"there is no depth column among {', '.join(sorted(batch))}.")
        transform = _DEPTH_TRANSFORMS[self.transform.lower()]
        with np.errstate(divide="ignore", invalid="ignore"):  # Missing depth is 0, whose log is -inf.
            return {**batch, **{name: transform(context.xp, as_float(batch[name])) for name in names}}


_DEPTH_TRANSFORMS = {
    "log": lambda xp, depth: xp.log(depth),
    "log_plus": lambda xp, depth: xp.log1p(depth),
    "invert_plus": lambda xp, depth: 1 / (1 + depth),
}
