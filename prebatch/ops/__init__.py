"""Op strings: S4L's and Invariant Slot Attention's, written once for NumPy and JAX."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops.base import Context
from prebatch.ops.program import all_roles, online_steps
from prebatch.ops.runner import Online

__all__ = ["Online", "check", "online"]


def online(
    spec: str,
    *,
    dialect: str,
    training: bool,
    seed: int = 0,
    roles: Mapping[str, str],
    shapes: Mapping[str, tuple[int, ...]],
    whole_image: bool,
    attributes: Mapping[str, Any],
) -> Online:
    """The ops as a function of a batch.

    `shapes` gives each stored column's shape in one row. `whole_image` says that stored images are whole
    photos squeezed to one size. `attributes` is the manifest's.
    """
    if not isinstance(seed, int | np.integer) or not -(2**63) <= int(seed) < 2**64:
        raise UsageError(f"The seed must be a whole number of at most 64 bits, not {seed!r}.")
    settings = Context(None, (), all_roles(roles), dict(shapes), attributes, bool(training), operator.index(seed))
    return Online(online_steps(spec, dialect), settings, whole_image)


def check(spec: str, dialect: str) -> None:
    """Raises `UsageError` for whatever is wrong with an online string on any dataset."""
    online_steps(spec, dialect)
