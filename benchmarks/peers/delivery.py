"""Checks that an epoch of batches holds every byte of every row once, in a shuffled order."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import xxhash

from benchmarks.peers import SIDE

_MOST_IN_ORDER = 0.1  # The share of rows that may come straight after the row stored before them.
_MOST_COLOUR_GAP = 28  # Levels between the mean colours of a crop and of its photo, on average.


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
        _check_types(batch, dtype)
        parts.append(digests(batch, dtype.names))
    _check_order(np.concatenate(parts), expected)


def check_crops(batches: Iterable[Mapping[str, np.ndarray]], rows: np.ndarray, pixels: str) -> None:
    """The same for the training loop, whose images must have about the colour of the stored ones with their labels."""
    labels, colours = [], []
    for batch in batches:
        _check_types(batch, np.dtype([("image", pixels, (SIDE, SIDE, 3)), ("label", np.int32)]))
        labels.append(batch["label"].copy())
        colours.append(_colours(batch["image"]) if pixels == "uint8" else (_colours(batch["image"]) + 1) * 127.5)
    _check_order(np.concatenate(labels), rows["label"])
    gap = np.abs(np.concatenate(colours) - _colours(rows["image"])[np.concatenate(labels)]).mean()
    if not gap <= _MOST_COLOUR_GAP:
        raise ValueError(f"the crops are {gap:.0f} levels from the colours of their photos")


def _colours(images: np.ndarray) -> np.ndarray:
    return images[:, 8::16, 8::16].mean((1, 2))


def _check_types(batch: Mapping[str, np.ndarray], dtype: np.dtype) -> None:
    for name in dtype.names:
        values, wanted = batch[name], dtype[name]
        if not isinstance(values, np.ndarray) or (values.dtype, values.shape[1:]) != (wanted.base, wanted.shape):
            raise ValueError(f"{name} is not a NumPy batch of {wanted}")


def _check_order(found: np.ndarray, expected: np.ndarray) -> None:
    if not np.array_equal(np.sort(found), np.sort(expected)):
        missing = len(np.setdiff1d(expected, found))
        raise ValueError(f"an epoch gave {len(found):,} rows, and lacks {missing:,} of the {len(expected):,} stored")
    by_digest = np.argsort(expected)
    positions = by_digest[np.searchsorted(expected[by_digest], found)]
    if np.mean(np.diff(positions) == 1) > _MOST_IN_ORDER:
        raise ValueError("the rows came in their stored order")
