"""Ops: augmentation and other work on batches, written once for every array library. See docs/training/ops.md."""

import dataclasses
import operator
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.format.order import derive
from prebatch.ops.backends import NUMPY
from prebatch.ops.base import Context
from prebatch.ops.chain import Chain
from prebatch.ops.models import for_model
from prebatch.ops.motion import to_original
from prebatch.ops.named_views import Views, check_names
from prebatch.ops.presets import preset
from prebatch.ops.program import OpList, all_roles, online_steps, refuse_repeats
from prebatch.ops.runner import Online
from prebatch.ops.steps import Step
from prebatch.threads import cores

__all__ = ["Online", "Ops", "check", "for_model", "online", "preset", "to_original"]

# A string, a list of strings and functions, or views: a name for each of several of those.
Ops = OpList | Mapping[str, OpList]

_MOST_THREADS = 16  # By default. More would only wait for memory.


def online(
    spec: Ops,
    *,
    dialect: str,
    training: bool,
    seed: int = 0,
    roles: Mapping[str, str],
    shapes: Mapping[str, tuple[int, ...]],
    whole_image: bool,
    attributes: Mapping[str, Any],
    classes: int | None = None,
    threads: int | None = None,
) -> Online:
    """The ops as a function of a batch. `ds.online` calls this with what the dataset knows.

    Args:
        spec: A string, a list of strings and functions, or a dict of those for views.
        dialect: `s4l` or `isa`, as in a recipe.
        training: Turns the random ops on.
        seed: Seeds them.
        roles: What each column is to the ops, such as an image or a mask.
        shapes: Each stored column's shape in one row.
        whole_image: Whether stored images are whole photos squeezed to one size.
        attributes: The manifest's.
        classes: How many classes there are.
        threads: The most that the compiled kernels use.

    Example:
        flip = online(
            "flip_lr", dialect="s4l", training=True, roles={"image": "image"},
            shapes={"image": (32, 32, 3)}, whole_image=False, attributes={},
        )
    """
    if not isinstance(seed, int | np.integer) or not -(2**63) <= int(seed) < 2**64:
        raise UsageError(f"The seed must be a whole number of at most 64 bits, not {seed!r}.")
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise UsageError(f"threads must be a whole number of at least 1, not {threads!r}.")
    seed = operator.index(seed)
    threads = int(threads or min(cores(), _MOST_THREADS))
    settings = Context(NUMPY, (), all_roles(roles), dict(shapes), attributes, bool(training), seed, classes=classes)
    if not isinstance(spec, Mapping):
        return Online(Chain(online_steps(spec, dialect), settings, whole_image, threads))
    chains = {}
    for view, steps in _steps_of_views(spec, dialect).items():
        own = dataclasses.replace(settings, seed=derive(seed % 2**64, zlib.crc32(view.encode())))
        chains[view] = Chain(steps, own, whole_image, threads)
    return Online(Views(chains))


def check(spec: Ops, dialect: str, preprocess: str = "", own_ops: Collection[str] = ()) -> None:
    """Raises `UsageError` for whatever is wrong with online ops on any dataset that was built with `preprocess`.

    Args:
        spec: A string, a list of strings and functions, or a dict of those for views.
        dialect: `s4l` or `isa`, as in a recipe.
        preprocess: The recipe's offline ops.
        own_ops: The names in `preprocess` that stand for the recipe's own functions.

    Example:
        check("random_crop(224)|flip_lr", "s4l", "resize(256)")
    """
    chains = _steps_of_views(spec, dialect).values() if isinstance(spec, Mapping) else [online_steps(spec, dialect)]
    for steps in chains:
        refuse_repeats(steps, preprocess, own_ops, dialect)


def _steps_of_views(views: Mapping[str, OpList], dialect: str) -> dict[str, list[Step]]:
    check_names(views)
    return {view: online_steps(ops, dialect) for view, ops in views.items()}
