"""When two signatures are near, and how such pairs are found without comparing all.

A *band* is the hash of a few of a signature's bytes. Near signatures most likely share one, and others hardly ever.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from transforms.signatures import BODY_BYTES, TEXT, images, mixed

MOST_COMPARED = 32  # Of the rows with one band. Pages that share only a template can be millions.

_MOST_BAND_BYTES = 16
_CHANCE_AT_THRESHOLD = 0.75  # Of sharing a band. For the default, that gives FineWeb's 14 bands of 8.
_IMAGE_BAND_BYTES, _IMAGE_STRIDES = 4, (1, 5, 11)  # Each stride cuts the hash into bands in another way.
_COLOUR_LEVELS = 16
_ROWS_AT_ONCE = 1 << 14


@dataclasses.dataclass(frozen=True)
class Likeness:
    """Its methods take arrays with a signature in each row."""

    threshold: float  # For texts: the least share of equal minima.
    distance: int  # For images: the most bits that may differ.

    @classmethod
    def of(cls, keys: Mapping[str, Any]) -> "Likeness":
        """From a resolved recipe."""
        return cls(keys["near_threshold"], keys["near_distance"])

    def bands(self, signatures: np.ndarray) -> np.ndarray:
        """uint64 [rows, bands]. The last is of all the others."""
        places = self._text_bands() if _are_texts(signatures) else _image_bands()
        salts = mixed(np.arange(1, len(places) + 1, dtype=np.uint64))
        bands = np.empty((len(signatures), len(places) + 1), np.uint64)
        for start in range(0, len(signatures), _ROWS_AT_ONCE):
            some = signatures[start : start + _ROWS_AT_ONCE]
            own = bands[start : start + _ROWS_AT_ONCE]
            padded = np.zeros((len(some), len(places), _MOST_BAND_BYTES), np.uint8)
            padded[..., : places.shape[1]] = some.take(places, axis=1)
            halves = padded.view(np.uint64)
            own[:, :-1] = mixed(mixed(halves[..., 0] + salts) + halves[..., 1])
            own[:, -1] = own[:, :-1].sum(axis=1)
        return bands

    def compare(self, ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each pair of rows, whether they are near, and in how many minima or bits they differ."""
        if _are_texts(ours):
            differences = (ours[:, 1:] != theirs[:, 1:]).sum(axis=1, dtype=np.uint16)
            return BODY_BYTES - differences >= self.threshold * BODY_BYTES, differences
        differences = np.unpackbits(ours[:, images.HASH] ^ theirs[:, images.HASH], axis=1).sum(axis=1, dtype=np.uint16)
        shifts = np.abs(ours[:, images.COLOURS].astype(np.int16) - theirs[:, images.COLOURS]).max(axis=1)
        return (differences <= self.distance) & (shifts <= _COLOUR_LEVELS), differences

    def _text_bands(self) -> np.ndarray:
        def chance(width: int) -> float:
            return 1 - (1 - self.threshold**width) ** (BODY_BYTES // width)

        width = max(width for width in range(1, _MOST_BAND_BYTES + 1) if chance(width) >= _CHANCE_AT_THRESHOLD)
        return 1 + np.arange(BODY_BYTES // width * width).reshape(-1, width)


def described(kind: int, difference: int) -> str:
    """A difference between two signatures of that kind, in the terms of `near_threshold` or `near_distance`."""
    return f"similarity {1 - difference / BODY_BYTES:.2f}" if kind == TEXT else f"distance {difference}"


def _are_texts(signatures: np.ndarray) -> bool:
    return bool((signatures[:1, 0] == TEXT).all())


def _image_bands() -> np.ndarray:
    count = images.HASH_BITS // 8
    return images.HASH.start + (np.outer(_IMAGE_STRIDES, np.arange(count)) % count).reshape(-1, _IMAGE_BAND_BYTES)


class BandIndex:
    """Some signatures in memory, by their bands."""

    def __init__(self, likeness: Likeness, signatures: np.ndarray) -> None:
        self._likeness = likeness
        self._signatures = signatures
        bands = likeness.bands(signatures)
        order = np.argsort(bands.ravel(), kind="stable")
        self._bands = bands.ravel()[order]
        self.rows = order // bands.shape[1]  # Those with one band lie together, in their own order.

    def spans(self, signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where in `rows` those with each band of each of `signatures` start and stop."""
        bands = self._likeness.bands(signatures)
        order = np.argsort(bands.ravel())  # Searching in order spares the cache.
        edges = np.empty((2, bands.size), np.intp)
        edges[0, order] = np.searchsorted(self._bands, bands.ravel()[order], "left")
        edges[1, order] = np.searchsorted(self._bands, bands.ravel()[order], "right")
        return edges[0].reshape(bands.shape), edges[1].reshape(bands.shape)

    def near(
        self, signatures: np.ndarray, most: int | None = MOST_COMPARED
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Near pairs, some repeatedly: places in `signatures`, places in this index, and their differences.

        It compares the first `most` rows with each band.
        """
        for first in range(0, len(signatures), _ROWS_AT_ONCE):
            starts, stops = self.spans(signatures[first : first + _ROWS_AT_ONCE])
            ours = np.repeat(first + np.arange(len(starts)), starts.shape[1])
            places = starts.ravel()
            stops = (stops if most is None else np.minimum(stops, starts + most)).ravel()
            while (is_left := places < stops).any():
                ours = ours[is_left]
                places = places[is_left]
                stops = stops[is_left]
                theirs = self.rows[places]
                is_near, differences = self._likeness.compare(signatures[ours], self._signatures[theirs])
                yield ours[is_near], theirs[is_near], differences[is_near]
                places = places + 1
