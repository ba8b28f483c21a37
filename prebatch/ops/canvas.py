"""Finds the height and width axes of the columns that share one geometry."""

import dataclasses
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.format.roles import named_role
from prebatch.ops.base import Array, Batch, Context, DoesNotFitError
from prebatch.ops.draws import Draws

ROLES = ("image", "mask", "depth")


@dataclasses.dataclass(frozen=True)
class Canvas:
    """Each of `names` is [*leading, height, width], with or without a channel axis after that.

    `leading` is the batch's rows and then any stacked views or frames. `views` is the part after the rows as
    randomness sees it: stacked views draw apart, while the frames of a video share their draws.
    """

    names: tuple[str, ...]
    leading: tuple[int, ...]
    views: tuple[int, ...]
    size: tuple[int, int]

    @classmethod
    def of(cls, batch: Batch, context: Context, roles: tuple[str, ...] = ROLES) -> "Canvas":
        names = pictures_of(batch, context, roles)
        if not names:
            raise UsageError(
                f"there is no {roles[0]} column among {', '.join(sorted(batch))}. "
                "Read one, or name it under the recipe's `roles`."
            )
        first = names[0]
        shape = tuple(batch[first].shape)
        if _has_channels(first, shape, context):
            shape = shape[:-1]
        if len(shape) < len(context.rows) + 2 or 0 in shape[-2:]:
            row_shape = list(batch[first].shape[len(context.rows) :])
            raise DoesNotFitError(f"{first!r} has the shape {row_shape}, which is not an image's.")
        for name in names:
            if shape not in (batch[name].shape, batch[name].shape[:-1]):
                one, other = (list(batch[column].shape[len(context.rows) :]) for column in (first, name))
                raise DoesNotFitError(f"{first!r} is {one} but {name!r} is {other}; they must be one size.")
        views = shape[len(context.rows) : -2]
        is_video = first == "video" or len(context.shapes.get(first, ())) > 3
        return cls(tuple(names), shape[:-2], (1,) * len(views) if is_video else views, (shape[-2], shape[-1]))

    def has_channels(self, value: Array) -> bool:
        return value.ndim == len(self.leading) + 3

    def with_channels(self, value: Array) -> Array:
        return value if self.has_channels(value) else value[..., None]

    def like(self, result: Array, value: Array) -> Array:
        """Undoes `with_channels(value)` on what was made from it."""
        return result if self.has_channels(value) else result[..., 0]

    def stacked_for(self, views: tuple[int, ...], value: Array) -> Array:
        """A column with channels, and an axis of 1 for each stack that `views` has beyond these."""
        return self.with_channels(value)[(..., *[None] * (len(views) - len(self.views)), *[slice(None)] * 3)]

    def spread_over(self, views: tuple[int, ...], pixels: Array, xp: Any) -> Array:
        """Gives each row and each of `views` its own pixels, where several share theirs."""
        shape = self.leading + views[len(self.views) :] + tuple(pixels.shape[-3:])
        return pixels if tuple(pixels.shape) == shape else xp.broadcast_to(pixels, shape).copy()

    def after(self, views: tuple[int, ...], size: tuple[int, int]) -> "Canvas":
        return Canvas(self.names, self.leading + views[len(self.views) :], views, size)

    def draws(self, context: Context) -> Draws:
        return context.draws(self.views)


def pictures_of(batch: Batch, context: Context, roles: tuple[str, ...]) -> list[str]:
    """The columns of these roles. One number for each row is no map, even if it is called `depth`."""
    return [
        name
        for name in context.columns(batch, *roles)
        if context.roles[name] == "image" or np.ndim(batch[name]) > len(context.rows) or is_own_size(batch[name])
    ]


def added_roles(batch: Batch, context: Context) -> dict[str, str]:
    """Of masks and depth that the dataset does not store, such as a function's. Name and size tell, as in a build."""
    roles = {}
    for name in batch.keys() - context.roles.keys() - context.shapes.keys():
        role = named_role(name)
        if role and any(_has_size_of(batch[name], image, batch, context) for image in context.columns(batch, "image")):
            roles[name] = role
    return roles


def _has_size_of(values: Array, image: str, batch: Batch, context: Context) -> bool:
    if is_own_size(batch[image]):
        return is_own_size(values) and np.shape(values.flat[0])[:2] == np.shape(batch[image].flat[0])[:2]
    own = tuple(np.shape(values))
    size = tuple(np.shape(batch[image]))
    if _has_channels(image, size, context):
        size = size[:-1]
    return len(size) >= len(context.rows) + 2 and size in (own, own[:-1])


def is_own_size(values: Array) -> bool:
    """Whether a column is pictures of many sizes. One named `image` may also hold paths or undecoded bytes."""
    is_objects = isinstance(values, np.ndarray) and values.dtype == object
    return is_objects and any(np.ndim(value) >= 2 for value in values.flat)


def _has_channels(name: str, shape: tuple[int, ...], context: Context) -> bool:
    if context.roles[name] != "image":
        return shape[-1:] == (1,) and len(shape) > len(context.rows) + 2
    if name in context.shapes:
        return len(context.shapes[name]) != 2
    return len(shape) != len(context.rows) + 2
