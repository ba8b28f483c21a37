"""The few bytes that stand for a row in Beam's shuffle. They travel in arrays, never one by one."""

from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from beam_jobs.labels.rules import NO_LABEL
from prebatch.format import order

# `hash` is the shuffle key. With `check` it has 128 bits, so that only equal keys are ever equal in both.
_HASHES = [("hash", "<u8"), ("check", "<u8")]
POINTER = np.dtype(
    [
        *_HASHES,
        *[
            (name, "<u4") for name in ("unit", "piece", "offset", "length", "row", "size")
        ],  # A dropped row has length 0.
        ("label", "<i4"),
        ("prediction", "<i4"),
        ("confidence", "<f4"),
        ("is_labelled", "?"),
        ("is_pseudo", "?"),
    ]
)
PREDICTION = np.dtype([*_HASHES, ("label", "<i4"), ("confidence", "<f4")])
LISTED = np.dtype([*_HASHES, ("line", "<u4")])  # A key's place in the `subset` or `labelled` list.


def hashed(keys: Sequence[str], seed: int, kind: np.dtype) -> np.ndarray:
    """An array of that kind with the keys' hashes, and zeros elsewhere."""
    salt = order.derive(seed)
    digests = b"".join([xxhash.xxh3_128_digest(key.encode(errors="replace"), salt) for key in keys])
    result = np.zeros(len(keys), kind)
    result["hash"], result["check"] = np.frombuffer(digests, ">u8").reshape(-1, 2).T
    return result


def blank(keys: Sequence[str], seed: int) -> np.ndarray:
    result = hashed(keys, seed, POINTER)
    result["label"] = result["prediction"] = NO_LABEL
    result["confidence"] = np.nan
    return result


def in_order(pointers: np.ndarray) -> np.ndarray:
    return pointers[np.lexsort((pointers["check"], pointers["hash"]))]


def by_bucket(entries: np.ndarray, buckets: int) -> Iterator[tuple[int, np.ndarray]]:
    """Cuts the hash range evenly, so that buckets laid end to end are in shuffle order."""
    numbers = (entries["hash"] >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)
    order = np.argsort(numbers, kind="stable")
    present, starts = np.unique(numbers[order], return_index=True)
    return zip(present.tolist(), np.split(entries[order], starts[1:]), strict=False)


def find(ordered: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in `ordered` and in `entries` of each pair with the same key."""
    hashes = np.ascontiguousarray(ordered["hash"])
    first, last = (np.searchsorted(hashes, entries["hash"], side) for side in ("left", "right"))
    counts = last - first
    theirs = np.repeat(np.arange(len(entries)), counts)
    ours = np.arange(len(theirs)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
    same = ordered["check"][ours] == entries["check"][theirs]
    return ours[same], theirs[same]


def has_usable_label(rows: np.ndarray) -> np.ndarray:
    """Which rows keep their true label, once `is_labelled` is set. The teacher skips exactly these."""
    return rows["is_labelled"] & (rows["label"] != NO_LABEL)
