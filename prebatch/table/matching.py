"""Finds a row set's rows among staged entries, such as a table's or a list's, with the writer's buckets."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from prebatch.errors import UsageError
from prebatch.execute.threaded import Threads
from prebatch.writer import cuts, joins, pieces, pointers, sequence
from prebatch.writer.accounts import Staged
from prebatch.writer.runs import Stream
from prebatch.writer.staging import Staging

STREAM = Stream("side")
LISTED = np.dtype([*pointers.HASHES, ("line", "<u4")])  # A key's place in a list.


class Lookup:
    """Rows and entries are both in the order of their hashes, so one bucket is held at a time."""

    def __init__(self, staging: Staging, staged: Staged, dtype: np.dtype) -> None:
        """`staged` has the entries in `STREAM`."""
        staged = Threads().run(sequence.merges(staging, cuts.SHARD_BYTES), staged)
        self.count = staged.count(STREAM)
        self._staging = staging
        self._none = np.zeros(0, dtype)
        self._buckets = joins.buckets(staged, [STREAM])
        self._lows = np.array([bucket.low for bucket in self._buckets], np.uint64)
        self._held = -1, self._none

    @classmethod
    def of(cls, staging: Staging, arrays: Iterable[np.ndarray], dtype: np.dtype) -> "Lookup":
        return cls(staging, stage_entries(staging, STREAM, arrays), dtype)

    def find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each entry with the hashes of one of `rows`: that row's place, and the entry."""
        buckets = np.searchsorted(self._lows, rows["hash"], "right") - 1
        places = [np.zeros(0, np.int64)]
        matched = [self._none]
        for number in np.unique(buckets[buckets >= 0]).tolist():
            entries = self._bucket(number)
            within = np.flatnonzero(buckets == number)
            theirs, ours = pointers.find(entries, rows[within])
            places.append(within[ours])
            matched.append(entries[theirs])
        return np.concatenate(places), pointers.joined(matched)

    def has(self, rows: np.ndarray) -> np.ndarray:
        """Whether each of `rows` has an entry, however many there are."""
        buckets = np.searchsorted(self._lows, rows["hash"], "right") - 1
        is_known = np.zeros(len(rows), bool)
        for number in np.unique(buckets[buckets >= 0]).tolist():
            entries = self._bucket(number)
            within = np.flatnonzero(buckets == number)
            _, ours = pointers.find(entries[~pointers.repeats(entries)], rows[within])
            is_known[within[ours]] = True
        return is_known

    def in_order(self) -> Iterator[np.ndarray]:
        return map(self._bucket, range(len(self._buckets)))

    def _bucket(self, number: int) -> np.ndarray:
        if self._held[0] != number:
            self._held = number, self._buckets[number].read(self._staging)[STREAM]
        return self._held[1]


class Matches:
    """Which lines of a user's list or table have found a row, and whether one found rows in two splits."""

    def __init__(self, lines: int) -> None:
        self._owners = np.zeros(lines, np.uint16)  # The source of each line's row, numbered from 1.
        self._sources: list[str] = []
        self._shared: tuple[str, str] | None = None

    def add(self, source: str, lines: np.ndarray) -> None:
        if source not in self._sources:
            self._sources.append(source)
        number = self._sources.index(source) + 1
        owners = self._owners[lines]
        others = owners[(owners != 0) & (owners != number)]
        if len(others):
            self._shared = self._sources[others[0] - 1], source
        self._owners[lines] = number

    def unmatched(self) -> np.ndarray:
        return np.flatnonzero(self._owners == 0)

    def refuse_shared(self) -> None:
        """Row numbers, for one, are keys in every split."""
        if self._shared:
            first, second = self._shared
            raise UsageError(
                f"Some of the keys name a row of {first} and also a row of {second}, so nothing was changed. Say "
                f"which you mean with --split {first} or --split {second}, or give both."
            )


def listed(keys: Sequence[str], seed: int) -> Iterator[np.ndarray]:
    """Entries of the type `LISTED`."""
    for start in range(0, len(keys), pieces.PIECE_ENTRIES):
        entries = pointers.hashed(keys[start : start + pieces.PIECE_ENTRIES], seed, LISTED)
        entries["line"] = start + np.arange(len(entries))
        yield entries


def stage_entries(staging: Staging, stream: Stream, arrays: Iterable[np.ndarray]) -> Staged:
    def add(writer: pieces.PieceWriter, entries: np.ndarray) -> None:
        writer.add_entries(stream, entries)

    return Staged().plus(pieces.filled(staging, arrays, add))
