"""Finds a batch's boxes, points and what belongs to them, and refuses what geometric ops would leave behind."""

import re

import numpy as np

from prebatch.errors import UsageError
from prebatch.format.objects import (
    BOX_MASKS,
    BOXES,
    KINDS,
    PER_BOX,
    POINTS,
    TO_ORIGINAL,
    detail_of,
    kind_of,
    problem_of_corners,
)
from prebatch.ops.base import Array, Batch, Context, is_numeric

LENGTH = "_length"  # As the reader names the lengths of a padded list.

_LIKE_BOXES = re.compile(r"(.*[^a-z])?(b|bounding)?box(e?s)?([^a-z](xy\w*|cx\w*|yx\w*|[xy]_?(min|max|\d)|\d+d?))?")
_LIKE_BODY_POINTS = re.compile(r"(.*[^a-z])?(key_?points?|landmarks?|joints)([^a-z]\dd)?")


def columns(batch: Batch, context: Context, *kinds: str) -> list[str]:
    """Those whose role is of these kinds or, with none, of any that concerns objects."""
    return [name for name, role in context.roles.items() if name in batch and kind_of(role) in (kinds or KINDS)]


def with_lengths(batch: Batch, context: Context) -> list[str]:
    """Every column that geometric ops change on behalf of objects."""
    names = columns(batch, context)
    return [name for name in (*names, *(name + LENGTH for name in names), TO_ORIGINAL) if name in batch]


def axes_of(name: str, batch: Batch, context: Context) -> int:
    """How many axes a column has in one row, before any stack of views."""
    return len(context.shapes[name]) if name in context.shapes else np.ndim(batch[name]) - len(context.rows)


def aligned(values: Array, axes: int, leading: int) -> Array:
    """With axes of 1 before its last `axes`, until it has `leading` before them."""
    return values[(..., *[None] * (leading + axes - values.ndim), *[slice(None)] * axes)]


def owner_of(name: str, context: Context) -> str | None:
    """The column of boxes for each of which this one has an item."""
    role = context.roles[name]
    if kind_of(role) == BOXES or (kind_of(role) == POINTS and len(context.shapes.get(name, ())) != 3):
        return None
    lists = _lists_of_boxes(context)
    if kind_of(role) in (PER_BOX, BOX_MASKS) and (named := detail_of(role)):
        if named not in lists:
            raise UsageError(f"{name!r} has the role {role}, but {named!r} is no list with the role boxes.")
        return named
    if len(lists) > 1 and BOXES not in lists:
        raise UsageError(f"{name!r} may belong to {lists[0]!r} or {lists[1]!r}. Say which, as in per_box:{lists[0]}.")
    return BOXES if BOXES in lists else next(iter(lists), None)


def check_roles(batch: Batch, context: Context, flips: bool) -> None:
    """Raises for a column that seems to describe objects, and does not say how. `flips` is whether the ops may."""
    counts = {context.shapes[name][:1]: name for name in _lists_of_boxes(context) if name in batch}
    for name in batch:
        if name in context.roles or name.startswith("_") or name == TO_ORIGINAL:
            continue
        is_like_boxes = _LIKE_BOXES.fullmatch(name.lower())
        if (is_like_boxes or _LIKE_BODY_POINTS.fullmatch(name.lower())) and axes_of(name, batch, context) > 0:
            role = "boxes, for x0, y0, x1, y1 in pixels" if is_like_boxes else POINTS
            raise UsageError(
                f"it moves the image, and {name!r} would stay where it is, because it has no role. Give it the role "
                f"{role}, or none to leave it so; or leave it out of `columns`."
            )
        if counts and name.startswith("objects.") and not is_numeric(batch[name]) and not context.shapes.get(name):
            raise UsageError(
                f"it may drop some boxes, and the text in {name!r} would keep their items. Leave it out of `columns`, "
                f"or build with --set 'roles={{{name}: none}}'."
            )
        if owner := counts.get(context.shapes.get(name, ())[:1]):
            raise UsageError(
                f"it may drop some of {owner!r}, and {name!r} has no role. If it has an item for each box, give it "
                "the role per_box, and otherwise none; or leave it out of `columns`."
            )
    if flips:
        for name in columns(batch, context, POINTS):
            if context.roles[name] == POINTS and _LIKE_BODY_POINTS.fullmatch(name.lower()):
                raise UsageError(
                    f"a flip makes left points right ones, and the role of {name!r} does not say which these are. Give "
                    "it the role points:coco, its own pairs as in points:1-2,3-4, or points:unpaired."
                )


def check_values(batch: Batch, context: Context) -> None:
    """On the host, raises for padded boxes that are in another layout, or that differ in number from their labels."""
    for name in columns(batch, context, BOXES):
        if isinstance(batch[name], np.ndarray) and (problem := problem_of_corners(name, batch[name])):
            raise UsageError(problem)
    for name in columns(batch, context):
        owner = owner_of(name, context)
        own = batch.get(name + LENGTH)
        boxes = batch.get(f"{owner}{LENGTH}")
        if isinstance(own, np.ndarray) and isinstance(boxes, np.ndarray) and (own != boxes).any():
            raise UsageError(
                f"{name!r} belongs to each of {owner!r}, but a row has {own[own != boxes][0]} of them for "
                f"{boxes[own != boxes][0]} boxes. If it does not belong to them, give it the role none."
            )


def own_size_masks(batch: Batch, context: Context) -> list[str]:
    """The columns of masks whose rows do not stack."""
    return [name for name in columns(batch, context, BOX_MASKS) if not is_numeric(batch[name])]


def _lists_of_boxes(context: Context) -> list[str]:
    roles, shapes = context.roles, context.shapes
    return [name for name, role in roles.items() if kind_of(role) == BOXES and len(shapes.get(name, ())) == 2]
