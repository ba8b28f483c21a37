"""The few bytes that stand for a row while it is shuffled. They travel in arrays, never one by one."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import xxhash

from prebatch.format import order
from prebatch.writer import rows

NO_LABEL = -1
HASH_END = 1 << 64

# Every kind of entry starts with these. `hash` is the shuffle key; with `check` it has 128 bits, so that only equal
# keys are ever equal in both.
HASHES = [("hash", "<u8"), ("check", "<u8")]
# The row is number `row` of the block at `offset` in the staged `file`, and its values have `size` bytes.
POINTER = np.dtype(
    [
        *HASHES,
        *[(name, "<u8") for name in ("file", "offset")],
        *[(name, "<u4") for name in ("length", "row", "size")],
        ("label", "<i4"),
    ]
)
TOKENS = "tokens"  # A further field, in the pointers of documents: how many each has.


def hashed(keys: pa.Array | Sequence[str], seed: int, kind: np.dtype) -> np.ndarray:
    """An array of that kind with the keys' hashes, and zeros elsewhere."""
    if isinstance(keys, pa.Array):
        encoded = keys.cast(pa.binary()).to_numpy(zero_copy_only=False).tolist()
    else:
        encoded = [key.encode(errors="replace") for key in keys]
    return of_digests(map(xxhash.xxh3_128_digest, encoded, itertools.repeat(order.derive(seed))), kind)


def of_digests(digests: Iterable[bytes], kind: np.dtype) -> np.ndarray:
    halves = np.frombuffer(b"".join(digests), ">u8").reshape(-1, 2)
    entries = np.zeros(len(halves), kind)
    entries["hash"], entries["check"] = halves.T
    return entries


def of_rows(batch: pa.RecordBatch, seed: int, kind: np.dtype = POINTER) -> np.ndarray:
    """Pointers that still lack the rows' places. `kind` may add fields to `POINTER`."""
    row_pointers = hashed(batch["key"], seed, kind)
    row_pointers["size"] = rows.sizes(batch)
    row_pointers["label"] = NO_LABEL
    if "label" in batch.schema.names and pa.types.is_integer(batch["label"].type):
        labels = batch["label"].to_numpy()
        row_pointers["label"] = np.where(labels == labels.astype(np.int32), labels, np.int32(NO_LABEL))
    return row_pointers


def narrowed(entries: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The fields of `dtype`, with zeros in those that the entries lack."""
    if entries.dtype == dtype:
        return entries
    result = np.zeros(len(entries), dtype)
    for name in set(dtype.names or ()).intersection(entries.dtype.names or ()):
        result[name] = entries[name]
    return result


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, which would copy field by field."""
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate([np.ascontiguousarray(array).view(np.uint8) for array in arrays]).view(arrays[0].dtype)


def shuffle_order(entries: np.ndarray) -> np.ndarray:
    hashes = np.ascontiguousarray(entries["hash"])
    places = np.argsort(hashes)
    if (np.diff(hashes[places]) == 0).any():
        return np.lexsort((entries["check"], hashes))
    return places


def in_order(entries: np.ndarray) -> np.ndarray:
    """The same array, if it is in order."""
    return entries if (entries["hash"][1:] > entries["hash"][:-1]).all() else entries.take(shuffle_order(entries))


def repeats(ordered: np.ndarray) -> np.ndarray:
    """Which entries have the same key as the one before."""
    same = np.zeros(len(ordered), bool)
    same[1:] = (ordered["hash"][1:] == ordered["hash"][:-1]) & (ordered["check"][1:] == ordered["check"][:-1])
    return same


def find(ordered: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in `ordered` and in `entries` of each pair with the same key."""
    hashes = np.ascontiguousarray(ordered["hash"])
    first, last = (np.searchsorted(hashes, entries["hash"], side) for side in ("left", "right"))
    counts = last - first
    theirs = np.repeat(np.arange(len(entries)), counts)
    ours = np.arange(len(theirs)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
    same = ordered["check"][ours] == entries["check"][theirs]
    return ours[same], theirs[same]


def slices(low: int, high: int, count: int) -> list[tuple[int, int]]:
    """Cuts a range of hashes evenly."""
    return list(itertools.pairwise(low + (high - low) * number // count for number in range(count + 1)))
