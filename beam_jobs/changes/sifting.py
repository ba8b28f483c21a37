"""Tells which of an append's rows the dataset has, or had and removed. Those are left out."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from beam_jobs.steps.dedupe import REASONS as COPY_REASONS
from beam_jobs.steps.job import Addition
from prebatch.errors import InputError
from prebatch.table import identities
from prebatch.table.commit import Change
from prebatch.table.files import HASH_PAIR, HASHES
from prebatch.table.keys import KeySet
from prebatch.table.matching import Lookup
from prebatch.table.state import RowSet, SideArray
from prebatch.writer import pointers

_PLACED = np.dtype([*pointers.HASHES, ("place", "<i8")])


@dataclasses.dataclass
class Sifted:
    """Of one new row set: an entry for each row."""

    is_stored: np.ndarray
    is_removed: np.ndarray
    is_doubtful: np.ndarray  # It has no key, and equals a stored row that may be another.
    numbers: np.ndarray  # Not 0 where its file has the name of another: what its key gets, to tell them apart.

    @classmethod
    def all_new(cls, row_set: RowSet) -> "Sifted":
        is_stored, is_removed, is_doubtful = np.zeros((3, row_set.rows), bool)
        return cls(is_stored, is_removed, is_doubtful, np.zeros(row_set.rows, np.int32))

    @property
    def is_renamed(self) -> np.ndarray:
        return self.numbers != 0

    @property
    def is_new(self) -> np.ndarray:
        return ~(self.is_stored | self.is_removed)


def known_keys(change: Change, skip_stored: bool) -> Addition:
    """The users' keys that workers pass over. A copy that `dedupe` dropped counts as stored, so that it stays out."""
    files = change.files
    addition = Addition([], [])

    def add(known: list[KeySet], source: str, array: SideArray, rows: np.ndarray) -> None:
        if not rows.any():
            return
        chosen = array
        if not rows.all() or len(array.paths) != 1:
            chosen = files.write_array("keys", HASH_PAIR, (chunk[rows[at]] for at, chunk in files.chunks(array)))
        known.append(KeySet.of(files, source, chosen))

    for row_set in (*change.state.primary, *change.state.dropped):
        if row_set.is_positional:
            continue
        add(addition.removed, row_set.source, row_set.arrays[HASHES], files.removed(row_set))
        if skip_stored:
            is_stored = copies(change, row_set) if row_set in change.state.dropped else np.ones(row_set.rows, bool)
            add(addition.stored, row_set.source, row_set.arrays[HASHES], is_stored)
    for source, erased in change.state.erased.items():
        add(addition.removed, source, erased, np.concatenate([chunk["stem"] == 0 for _, chunk in files.chunks(erased)]))
    return addition


def copies(change: Change, listed: RowSet) -> np.ndarray:
    """Which of some dropped records `dedupe` dropped."""
    scanned = change.files.reader(listed.segment).scan_numpy(["reason"])
    return np.concatenate([np.isin(batch["reason"], COPY_REASONS) for _, batch in scanned])


def same_keys(change: Change, new: RowSet, arrays: Sequence[SideArray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each array of hashes: places in it, in order, and the places in `new` of the rows with their keys."""

    def entries() -> Iterator[np.ndarray]:
        for rows, hashes in change.files.hashes(new):
            numbered = pointers.narrowed(hashes, _PLACED)
            numbered["place"] = np.arange(rows.start, rows.stop)
            yield numbered

    lookup = Lookup.of(change.staging, entries(), _PLACED)
    for array in arrays:
        theirs, ours = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for rows, hashes in change.files.chunks(array):
            places, matched = lookup.find(hashes)
            theirs.append(places + rows.start)
            ours.append(matched["place"])
        yield np.concatenate(theirs), np.concatenate(ours)


def by_key(change: Change, new: RowSet, *, skip_stored: bool, dedupes: bool) -> Sifted:
    """For rows with the user's keys. In another split, a key names the same row only if its content is the same."""
    sifted = Sifted.all_new(new)
    stored = change.state.primary
    erased = list(change.state.erased.values())
    pairs = same_keys(change, new, [*(row_set.arrays[HASHES] for row_set in stored), *erased])
    for old, (theirs, ours) in zip(stored, pairs, strict=False):
        like_old = new.copy(is_positional=old.is_positional)
        is_same = _contents_at(change, old, theirs) == _contents_at(change, like_old, ours)
        is_removed = change.files.removed(old)[theirs]
        sifted.is_removed[ours[is_same & is_removed]] = True
        is_copy = is_same & ~is_removed
        is_clash = ~is_same & ~is_removed & _share_a_split(change, old, new)
        if is_clash.any() or (is_copy.any() and not skip_stored):
            is_refused = is_clash if is_clash.any() else is_copy
            key = change.files.keys(new, ours[is_refused][:1])[0]
            advice = "To add only the rows that are new, pass --skip-stored."
            if is_clash.any() and (old.is_positional or old.source != new.source):
                advice = "That row has other values, so give the new one another key."
            raise InputError(
                f"Duplicate key {key!r}: the split {old.source} has it already, so nothing was added. {advice}"
            )
        sifted.is_stored[ours[is_copy]] = True
    for array, (theirs, ours) in zip(erased, pairs, strict=True):
        removed = change.files.entries_at(array, theirs)["content"]
        for is_positional in (False, True):
            is_same = removed == _contents_at(change, new.copy(is_positional=is_positional), ours)
            sifted.is_removed[ours[is_same]] = True
    # The next crawl has a removed document under another key.
    if change.state.packs and dedupes and len(removed := identities.removed_contents(change)):
        is_removed = np.isin(identities.contents_of(change, new, np.ones(new.rows, bool)), removed)
        sifted.is_removed |= is_removed & ~sifted.is_stored
    return sifted


def _share_a_split(change: Change, old: RowSet, new: RowSet) -> bool:
    return any(old.source in plan.sources and new.source in plan.sources for plan in change.state.splits.values())


def _contents_at(change: Change, row_set: RowSet, places: np.ndarray) -> np.ndarray:
    """`places` are in order, as those of equal keys are in any row set."""
    rows = np.zeros(row_set.rows, bool)
    rows[places] = True
    return identities.contents_of(change, row_set, rows)[np.searchsorted(np.flatnonzero(rows), places)]
