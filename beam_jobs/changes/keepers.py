"""Finds the stored row that stayed in a copy's place, by digests and signatures. No key of it is kept with the copy."""

from collections.abc import Iterator

import numpy as np

from beam_jobs.copies.likeness import MOST_COMPARED, BandIndex, Likeness
from beam_jobs.steps.dedupe import DUPLICATE, IN_EVALUATION, REASONS
from beam_jobs.steps.structure import DIGESTS, SIGNATURES
from prebatch.table.files import HASH_PAIR, Files
from prebatch.table.state import Purpose, RowSet, State
from prebatch.writer import pointers

Keeper = tuple[str | None, str | None]  # Its key and its split.

_UNKNOWN = np.iinfo(np.int64).max
_OTHER_SPLIT = 1 << 16  # More than any difference between signatures.


def of_rows(files: Files, state: State, row_set: RowSet, places: np.ndarray, reasons: np.ndarray) -> list[Keeper]:
    """For each of these rows that was dropped as a copy: an equal row, or else the nearest.

    One in its own split comes first, except for a row that was dropped as `in_evaluation`.
    """
    keepers: list[Keeper] = [(None, None)] * len(places)
    search = _KeeperSearch(files, state, row_set, places, reasons)
    if DIGESTS in row_set.arrays:
        search.look_for_equal()
    if SIGNATURES in row_set.arrays:
        for most in (MOST_COMPARED, None):
            search.look_for_near(most)
    for number, stored in enumerate(state.primary):
        copies = np.flatnonzero((search.owners == number) & (search.ranks < _UNKNOWN))
        if len(copies):
            for copy, key in zip(copies.tolist(), files.keys(stored, search.rows[copies]), strict=True):
                keepers[copy] = key, stored.source
    return keepers


class _KeeperSearch:
    """The best keeper so far of each row: its rank, the number of its row set, and its place there."""

    def __init__(self, files: Files, state: State, row_set: RowSet, places: np.ndarray, reasons: np.ndarray) -> None:
        self._files = files
        self._state = state
        self._row_set = row_set
        self._places = places
        self._reasons = reasons
        self.ranks, self.owners, self.rows = np.full((3, len(places)), _UNKNOWN)

    def look_for_equal(self) -> None:
        copies = np.flatnonzero(np.isin(self._reasons, [DUPLICATE, IN_EVALUATION]))
        if not len(copies):
            return
        digests = self._files.entries_at(self._row_set.arrays[DIGESTS], self._places[copies]).view(HASH_PAIR)
        order = pointers.shuffle_order(digests)
        copies, digests = copies[order], digests[order]
        for number, rows, chunk in self._stored(DIGESTS):
            ours, theirs = pointers.find(digests, chunk)
            self._offer(copies[ours], number, rows[theirs], np.zeros(len(ours), np.int64))

    def look_for_near(self, most: int | None) -> None:
        """For the copies that have no keeper yet. `most` is how many stored rows with one band are compared."""
        copies = np.flatnonzero(np.isin(self._reasons, REASONS) & (self.ranks == _UNKNOWN))
        if not len(copies):
            return
        likeness = Likeness.of(self._files.manifest.recipe)
        signatures = self._files.entries_at(self._row_set.arrays[SIGNATURES], self._places[copies])["signature"]
        for number, rows, chunk in self._stored(SIGNATURES):
            for ours, theirs, differences in BandIndex(likeness, chunk["signature"]).near(signatures, most):
                self._offer(copies[ours], number, rows[theirs], differences.astype(np.int64))

    def _stored(self, array: str) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The entries of rows that can be keepers, with their row set's number and their places in it."""
        for number, stored in enumerate(self._state.primary):
            may_have_keepers = stored.source == self._row_set.source or stored.purpose == Purpose.EVALUATION
            if may_have_keepers and array in stored.arrays:
                is_kept = ~self._files.removed(stored)
                for rows, chunk in self._files.chunks(stored.arrays[array]):
                    yield number, rows.start + np.flatnonzero(is_kept[rows]), chunk.compress(is_kept[rows])

    def _offer(self, copies: np.ndarray, number: int, rows: np.ndarray, differences: np.ndarray) -> None:
        if self._state.primary[number].source == self._row_set.source:
            ranks = np.where(self._reasons[copies] == IN_EVALUATION, _UNKNOWN, differences)
        else:
            ranks = differences + _OTHER_SPLIT
        order = np.argsort(ranks, kind="stable")
        best = order[np.unique(copies[order], return_index=True)[1]]
        best = best[ranks[best] < self.ranks[copies[best]]]
        improved = copies[best]
        self.ranks[improved] = ranks[best]
        self.owners[improved] = number
        self.rows[improved] = rows[best]
