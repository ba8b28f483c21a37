"""Checks that an epoch of batches holds every byte of every row once, in a shuffled order."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import xxhash

_MOST_IN_ORDER = 0.1  # The share of rows that may come straight after the row stored before them.


def digests(batch: Mapping[str, np.ndarray] | np.ndarray, names: Sequence[str]) -> np.ndarray:
    """A checksum for each row, over all of its columns."""
    found = np.zeros(len(batch[names[0]]), np.uint64)
    for at, values in enumerate(zip(*(batch[name] for name in names), strict=True)):
        found[at] = xxhash.xxh3_64_intdigest(b"".join(value.tobytes() for value in values))
    return found


def check(batches: Iterable[Mapping[str, np.ndarray]], dtype: np.dtype, expected: np.ndarray) -> None:
    """`expected` are the digests in stored order, all different."""
    parts = []
    for batch in batches:
        for name in dtype.names:
            values, wanted = batch[name], dtype[name]
            if not isinstance(values, np.ndarray) or (values.dtype, values.shape[1:]) != (wanted.base, wanted.shape):
                raise ValueError(f"{name} is not a NumPy batch of {wanted}")
        parts.append(digests(batch, dtype.names))
    found = np.concatenate(parts)
    if not np.array_equal(np.sort(found), np.sort(expected)):
        missing = len(np.setdiff1d(expected, found))
        raise ValueError(f"an epoch gave {len(found):,} rows, and lacks {missing:,} of the {len(expected):,} stored")
    by_digest = np.argsort(expected)
    positions = by_digest[np.searchsorted(expected[by_digest], found)]
    if np.mean(np.diff(positions) == 1) > _MOST_IN_ORDER:
        raise ValueError("the rows came in their stored order")
