"""Op strings: S4L's and Invariant Slot Attention's, written once for NumPy and JAX."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.ops.base import Context
from prebatch.ops.program import all_roles, online_steps
from prebatch.ops.runner import Online
from prebatch.threads import cores

__all__ = ["Online", "check", "online"]

_MOST_THREADS = 16  # By default. More would only wait for memory.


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
    threads: int | None = None,
) -> Online:
    """The ops as a function of a batch.

    `shapes` gives each stored column's shape in one row. `whole_image` says that stored images are whole
    photos squeezed to one size. `attributes` is the manifest's. `threads` is the most that the compiled kernels use.
    """
    if not isinstance(seed, int | np.integer) or not -(2**63) <= int(seed) < 2**64:
        raise UsageError(f"The seed must be a whole number of at most 64 bits, not {seed!r}.")
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise UsageError(f"threads must be a whole number of at least 1, not {threads!r}.")
    settings = Context(None, (), all_roles(roles), dict(shapes), attributes, bool(training), operator.index(seed))
    return Online(online_steps(spec, dialect), settings, whole_image, int(threads or min(cores(), _MOST_THREADS)))


def check(spec: str, dialect: str) -> None:
    """Raises `UsageError` for whatever is wrong with an online string on any dataset."""
    online_steps(spec, dialect)
