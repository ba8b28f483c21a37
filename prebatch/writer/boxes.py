"""Brings an example's boxes into the one layout that is stored."""

from collections.abc import Mapping

import numpy as np

from prebatch.format import objects
from prebatch.format.columns import DEFAULT_ROLES
from prebatch.format.roles import IMAGE
from prebatch.writer.rows import Example, Ragged


def named_in(roles: Mapping[str, str]) -> list[str]:
    """The columns that hold boxes."""
    return [name for name, role in roles.items() if objects.kind_of(role) == objects.BOXES]


def as_corners(example: Example, roles: Mapping[str, str]) -> Example:
    """The example with its boxes as float32 x0, y0, x1, y1 in the pixels of its image."""
    result = dict(example)
    for name in named_in(roles):
        if name not in example:
            continue
        values = np.asarray(example[name])
        is_list = isinstance(example[name], Ragged)
        if is_list and values.ndim == 1 and len(values) % 4 == 0:  # Records hold boxes as one flat list.
            values = values.reshape(-1, 4)
        corners = objects.to_corners(name, values, roles[name], _image_size(example, roles))
        result[name] = Ragged(corners) if is_list else corners
    return result


def _image_size(example: Example, roles: Mapping[str, str]) -> tuple[int, ...] | None:
    for name, role in {**DEFAULT_ROLES, **roles}.items():
        if role == IMAGE and len(shape := np.shape(example.get(name, ()))) >= 2:
            return shape[-3:-1] if len(shape) > 2 else shape
    return None
