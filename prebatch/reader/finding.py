"""Finds rows by key, in memory that grows with the keys and not with the dataset."""

import contextlib
import numbers
from collections.abc import Iterable

import numpy as np
import xxhash

from prebatch.errors import UsageError
from prebatch.format import order
from prebatch.format.columns import STRING
from prebatch.reader.splits import SplitReader

_ROUNDS = 12  # Interpolation takes about four on a billion rows.
_RECHECKED_BYTES = 256 << 20


def find(reader: SplitReader, keys: Iterable[str], seed: int, where: str) -> np.ndarray:
    """Tries where a build with this seed would have put each key, and then reads every key for the rest."""
    if "key" not in reader.spec or reader.spec["key"].dtype != STRING:
        raise UsageError(f"Rows are found by a `key` column of strings, which {where} lacks.")
    wanted = [_text(key) for key in ([keys] if isinstance(keys, str) else keys)]
    index = reader.index
    search = _Search(reader, wanted)
    ends = np.cumsum([segment.stored for segment in reader.segments])
    filled = np.flatnonzero(index.rows)
    segments = np.split(filled, np.searchsorted(np.cumsum(index.stored_rows)[filled], ends[:-1], side="right"))
    for stored_batches in sorted(segments, key=len, reverse=True):
        if 0 < len(search.missing) < len(stored_batches):
            search.interpolate(stored_batches, order.derive(seed))
    search.read(filled, checked=False)
    if search.missing and index.length.sum() <= _RECHECKED_BYTES:  # Damage may have hidden a key.
        search.read(filled, checked=True)
    if search.missing:
        others = f", nor {len(search.missing) - 1:,} more of these keys" if len(search.missing) > 1 else ""
        first = next(key for key in wanted if key in search.missing)
        raise KeyError(f"No row of {where} has the key {first!r}{others}.")

    rows = np.array([search.row_by_key[key] for key in wanted], np.int64)
    # Keys were read apart from their stored batches, and only those have checksums.
    for _ in reader.scan(["key"], np.unique(index.locate(rows)).tolist()):
        pass
    return rows


class _Search:
    def __init__(self, reader: SplitReader, keys: Iterable[str]) -> None:
        self._reader = reader
        self.missing = set(keys)
        self.row_by_key: dict[str, int] = {}

    def read(self, stored_batches: np.ndarray, checked: bool) -> list[tuple[str, str]]:
        """Looks through these until no key is missing. Returns the first and last key of each, if they are few."""
        if not self.missing:
            return []
        edges = []
        are_few = len(stored_batches) <= len(self.missing)
        with contextlib.closing(self._reader.scan_numpy(["key"], stored_batches.tolist(), checked=checked)) as scan:
            for first, batch in scan:
                keys = batch["key"].tolist()
                if are_few:
                    edges.append((keys[0], keys[-1]))
                if here := self.missing.intersection(keys):
                    self.row_by_key |= {key: row for row, key in enumerate(keys, first) if key in here}
                    self.missing -= here
                    if not self.missing:
                        break
        return edges

    def interpolate(self, stored_batches: np.ndarray, salt: int) -> None:
        """A build stores rows in the order of their keys' hashes, which are spread evenly. Here that is only a hint."""

        def position(key: str) -> float:
            return xxhash.xxh3_128_intdigest(key.encode(errors="replace"), salt) / 2**128

        # For each key, the places among `stored_batches` that it may be in, and the hashes at both ends of them.
        spans = {key: (0, len(stored_batches), 0.0, 1.0) for key in self.missing}
        for _ in range(_ROUNDS):
            guesses = {}
            for key, (start, stop, low, high) in spans.items():
                if key in self.missing and start < stop and low < high:
                    share = (position(key) - low) / (high - low)
                    guesses[key] = min(start + int(share * (stop - start)), stop - 1)
            places = sorted(set(guesses.values()))
            edges = dict(zip(places, self.read(stored_batches[places], checked=False), strict=False))
            if not (guesses and self.missing):
                return
            previous = spans
            spans = {}
            for key, place in guesses.items():
                start, stop, low, high = previous[key]
                first, last = map(position, edges[place])
                if not low <= first <= last <= high:
                    continue
                if position(key) < first:
                    spans[key] = start, place, low, first
                elif position(key) > last:
                    spans[key] = place + 1, stop, last, high


def _text(key: object) -> str:
    """Rows that were written without keys have their numbers."""
    if not isinstance(key, str | numbers.Integral):
        raise UsageError(f"Keys are strings, not {key!r:.60}.")
    return str(key)
