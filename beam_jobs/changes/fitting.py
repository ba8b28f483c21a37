"""Gives a table's values the types that a dataset's columns have, or refuses those that would change on the way."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from prebatch.errors import InputError
from prebatch.format.columns import BYTES, STRING, Column, edges_of, numbers_in


def fitted(name: str, values: pa.Array, given: Column, stored: Column, keys: pa.Array) -> pa.Array:
    """The `values` of the column `name`, which are of the type `given`, as `stored`. `keys` are for a message."""
    if given == stored:
        return values

    def refusal(row: int, problem: str) -> InputError:
        return InputError(
            f"The column {name!r} is {stored}, but the table's value for {keys[row].as_py()!r} {problem}, so nothing "
            f"was changed. Mend the table, or change the column's type with --set 'columns={{{name}: "
            f"{{type: {given.dtype}}}, ...}}'."
        )

    has_same_items = len(given.shape) == len(stored.shape) and given.shape[1:] == stored.shape[1:]
    if {given.dtype, stored.dtype} & {STRING, BYTES} or not has_same_items:
        raise refusal(0, f"is {given}")
    if given.is_fixed_width:
        flat = given.to_numpy(values).ravel()
        lengths = np.full(len(values), int(np.prod(given.shape)))
    else:
        flat = numbers_in(values).to_numpy().view(given.dtype)
        lengths = values.value_lengths().to_numpy() * math.prod(given.shape[1:])
    if stored.is_fixed_width and (is_other := lengths != np.prod(stored.shape)).any():
        raise refusal(int(is_other.argmax()), f"has {lengths[is_other.argmax()]} numbers")
    with np.errstate(all="ignore"):
        cast = flat.astype(stored.dtype)
        is_lost = _is_lost(flat, cast)
    ends = np.cumsum(lengths)
    if is_lost.any():
        place = int(is_lost.argmax())
        raise refusal(
            int(np.searchsorted(ends, place, "right")), f"has {flat[place]}, which would become {cast[place].item()}"
        )
    if stored.is_fixed_width:
        return stored.to_arrow(cast.reshape(len(values), *stored.shape))
    return stored.list_to_arrow(cast, edges_of(lengths // math.prod(stored.shape[1:])))


def one_hot(labels: np.ndarray, stored: Column, classes: Sequence[str]) -> pa.Array:
    """For a dataset that stores a label as a vector. No class is all zeros."""
    return stored.to_arrow(labels[:, None] == np.arange(len(classes)))


def _is_lost(exact: np.ndarray, cast: np.ndarray) -> np.ndarray:
    """A float may be rounded, but not overflow, vanish or lose whole units."""
    if cast.dtype.kind != "f":
        return (cast.astype(exact.dtype) != exact) | ((cast < 0) != (exact < 0))
    if exact.dtype.kind != "f":
        return ~np.isfinite(cast) | (cast.astype(exact.dtype) != exact)
    error = np.abs(cast.astype(np.float64) - exact)
    return np.isfinite(exact) & ~((error < 1) & (error <= np.abs(exact) * np.finfo(cast.dtype).eps))
