"""Finds a stock's rows among staged entries. Both are in the order of their hashes, so one bucket is held at a time."""

from collections.abc import Iterable, Iterator

import numpy as np

from beam_jobs.labels.side_entries import stage_entries
from prebatch.writer import cuts, joins, merge, phases, pointers, runs
from prebatch.writer.census import Staged
from prebatch.writer.runs import Stream
from prebatch.writer.staging import Staging

STREAM = Stream("side")


class Lookup:
    def __init__(self, staging: Staging, staged: Staged, kind: np.dtype) -> None:
        """`staged` has the entries in `STREAM`."""
        for _ in range(merge.LEVELS):
            staged = phases.run(merge.Merge(staging, cuts.SHARD_BYTES), staged)
        self.count = staged.count(STREAM)
        self._staging, self._none = staging, np.zeros(0, kind)
        self._ranges = pointers.slices(0, pointers.HASH_END, max(joins.bucket_count(self.count), 1))
        self._lows = np.array([low for low, _ in self._ranges], np.uint64)
        self._sections = runs.by_range(staged.runs.get(STREAM, []), self._ranges)
        self._held = -1, self._none

    @classmethod
    def of(cls, staging: Staging, arrays: Iterable[np.ndarray], kind: np.dtype) -> "Lookup":
        return cls(staging, stage_entries(staging, STREAM, arrays), kind)

    def find(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each entry with the key of one of `rows`: that row's place, and the entry."""
        buckets = np.searchsorted(self._lows, rows["hash"], "right") - 1
        places, found = [np.zeros(0, np.int64)], [self._none]
        for bucket in np.unique(buckets).tolist():
            entries, within = self._bucket(bucket), np.flatnonzero(buckets == bucket)
            theirs, ours = pointers.find(entries, rows[within])
            places.append(within[ours])
            found.append(entries[theirs])
        return np.concatenate(places), pointers.joined(found)

    def in_order(self) -> Iterator[np.ndarray]:
        return map(self._bucket, range(len(self._ranges)))

    def _bucket(self, number: int) -> np.ndarray:
        if self._held[0] != number:
            sections = self._sections[number]
            entries = runs.read_range(self._staging, sections, *self._ranges[number]) if sections else self._none
            self._held = number, entries
        return self._held[1]
