"""Sifts rows whose keys were made from their positions. Such a row is known only by its content and its file.

A stored file is *given again* if the input has every row of it that is not removed. `--skip-stored` leaves those
rows out, wherever they stand now. Any other equal row may be an old one or a coincidence, so it is refused.
Such a file keeps the name that it was stored under, so its dropped records are known again by their keys.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_jobs.changes import sifting
from beam_jobs.changes.sifting import Sifted
from prebatch.errors import InputError
from prebatch.table import identities
from prebatch.table.commit import Change
from prebatch.table.files import CHUNK_ROWS, HASH_PAIR, HASHES
from prebatch.table.state import RowSet, SideArray
from prebatch.writer import pointers

_NONE = np.zeros(0, np.uint64)
_RENAMES = "renames"  # In a table's notes: the last number that an append gave to keys.


class _Known(NamedTuple):
    """What the dataset has, as digests."""

    contents: np.ndarray  # Of the rows that are compared.
    stems: np.ndarray  # Of their files.
    removed: np.ndarray  # The contents of removed rows.
    all_stems: np.ndarray  # Each once.


class _File(NamedTuple):
    stem: np.uint64
    stem_as_read: int
    number: int  # The one that an append gave its keys, or 0.
    path: str


def sift(
    change: Change, new: Sequence[RowSet], dropped: Sequence[RowSet], *, skip_stored: bool, dedupes: bool
) -> dict[RowSet, Sifted]:
    """`dropped` has the input's dropped records, which are only renamed."""
    stems = {row_set: identities.stems_of(change, row_set) for row_set in (*new, *dropped)}
    known = _known(change, np.unique(np.concatenate([_NONE, *stems.values()])), skip_stored)
    sifted = {row_set: Sifted.all_new(row_set) for row_set in stems}
    contents = _NONE
    again = _NONE
    if new and (len(known.contents) or len(known.removed)):
        contents = np.concatenate([identities.contents_of(change, one, np.ones(one.rows, bool)) for one in new])
        again = _given_again(contents, known)
    earlier = _earlier_numbers(change, again)
    emptied = _emptied_files(change, known, contents, dropped, skip_stored)
    earlier |= {
        stem: number for stem, number in emptied.items() if stem not in earlier and np.uint64(stem) not in again
    }
    for row_set, own in stems.items():
        for stem, number in earlier.items():
            sifted[row_set].numbers[own == stem] = number
    stored_keys = [*(row_set.arrays[HASHES] for row_set in change.state.primary), *change.state.erased.values()]
    clashes = {row_set: _has_key(change, row_set, sifted[row_set].numbers, stored_keys) for row_set in new}
    if len(contents):
        # Of equal rows, those at the places of stored ones come first, and so are taken for those.
        order = np.argsort(~np.concatenate(list(clashes.values())), kind="stable")
        verdicts = np.zeros((3, len(contents)), bool)
        verdicts[:, order] = _compare(contents[order], known, again, dedupes)
        edges = np.cumsum([row_set.rows for row_set in new])[:-1]
        for row_set, some in zip(new, np.split(verdicts, edges, axis=1), strict=True):
            sifted[row_set].is_stored, sifted[row_set].is_removed, sifted[row_set].is_doubtful = some
            if not skip_stored:
                _refuse_stored(change, row_set, sifted[row_set].is_stored)
    given_again = np.union1d(again, np.array(list(earlier), np.uint64))
    if skip_stored:
        for row_set in new:
            one = sifted[row_set]
            is_there = _has_key(change, row_set, one.numbers, _removed_unseen(change))
            one.is_doubtful = one.is_doubtful | (is_there & one.is_new & np.isin(stems[row_set], given_again))
    taken = np.setdiff1d(known.all_stems, given_again)
    # Rows that were put in above old ones have those ones' keys.
    moved = np.concatenate([_NONE, *(stems[one][clashes[one] & sifted[one].is_new] for one in new)])
    fresh = change.state.notes.get(_RENAMES, 1) + 1
    for row_set, own in stems.items():
        sifted[row_set].numbers[np.isin(own, np.union1d(taken, moved) if row_set in new else taken)] = fresh
        if (sifted[row_set].is_new & (sifted[row_set].numbers == fresh)).any():
            change.state.notes[_RENAMES] = fresh
    return sifted


def keys_of(change: Change, row_set: RowSet, numbers: np.ndarray) -> Iterator[pa.Array]:
    """Those that its rows are to be stored with."""
    done = 0
    for keys in identities.keys_of(change, row_set):
        own = numbers[done : done + len(keys)]
        done = done + len(keys)
        for number in np.unique(own[own != 0]).tolist():
            keys = pc.if_else(own == number, identities.renamed(keys, number), keys)
        yield keys


def refuse_doubtful(change: Change, new: RowSet, is_doubtful: np.ndarray) -> None:
    """For `--skip-stored`, and rows that would be added."""
    if is_doubtful.any():
        raise InputError(
            f"{is_doubtful.sum():,} row(s) of the input, such as {change.files.first_key(new, is_doubtful)!r}, equal "
            "stored rows of a file that the input does not hold whole, or stand where a removed record did. Rows "
            "without keys may be equal by chance, so nothing was added. "
            "Give only the rows that are new, without --skip-stored."
        )


def refuse_unmatched(change: Change, new: RowSet, sifted: Sifted) -> None:
    """For pictures that other library versions have decoded, a stored file's rows may only seem to be new."""
    if sifted.is_renamed.any() and not sifted.is_stored.any():
        raise InputError(
            f"The dataset has the key {change.files.first_key(new, sifted.is_renamed)!r}, with other values. Its "
            "pictures were decoded by other versions of the libraries, so these may be the same rows, and nothing was "
            "added. Give only the rows that are new, without --skip-stored."
        )


def _removed_unseen(change: Change) -> list[SideArray]:
    """The keys of removed records that were never stored, so that nothing but their place is known."""
    files = change.files
    arrays = []
    for row_set in change.state.dropped:
        if identities.CONTENTS not in row_set.arrays and (is_removed := files.removed(row_set)).any():
            arrays.append([files.entries_at(row_set.arrays[HASHES], np.flatnonzero(is_removed))])
    for erased in change.state.erased.values():
        arrays.append([chunk[chunk["content"] == 0] for _, chunk in files.chunks(erased)])
    return [files.write_array(HASHES, HASH_PAIR, chunks) for chunks in arrays if any(map(len, chunks))]


def _has_key(change: Change, new: RowSet, numbers: np.ndarray, arrays: Sequence[SideArray]) -> np.ndarray:
    if not arrays:
        return np.zeros(new.rows, bool)
    if numbers.any():
        hashes = (pointers.hashed(keys, change.seed, HASH_PAIR) for keys in keys_of(change, new, numbers))
        new = new.copy(arrays={HASHES: change.files.write_array(HASHES, HASH_PAIR, hashes)})
    has_key = np.zeros(new.rows, bool)
    for _, ours in sifting.same_keys(change, new, arrays):
        has_key[ours] = True
    return has_key


def _known(change: Change, new_stems: np.ndarray, skip_stored: bool) -> _Known:
    """Without `skip_stored`, only the rows of files with the input's names are read."""
    contents = [_NONE]
    stems = [_NONE]
    all_stems = [_NONE]
    for row_set in change.state.primary:
        own = identities.stems_of(change, row_set)
        is_removed = change.files.removed(row_set)
        is_compared = ~is_removed
        if not skip_stored:
            is_compared &= np.isin(identities.stems_of(change, row_set, as_read=True), new_stems)
        contents.append(identities.contents_of(change, row_set, is_compared))
        stems.append(own[is_compared])
        all_stems.append(np.unique(own))
    for row_set in change.state.dropped:
        all_stems.append(np.unique(identities.stems_of(change, row_set)))
    for array in change.state.erased.values():
        for _, chunk in change.files.chunks(array):
            all_stems.append(np.unique(chunk["stem"]))
    removed = identities.removed_contents(change)
    return _Known(np.concatenate(contents), np.concatenate(stems), removed, np.unique(np.concatenate(all_stems)))


def _compare(contents: np.ndarray, known: _Known, again: np.ndarray, dedupes: bool) -> tuple[np.ndarray, ...]:
    """Which new rows are stored, which were removed, and which equal a row of a file that is not given `again`."""
    is_again = np.isin(known.stems, again)
    is_stored = _first_of(contents, known.contents[is_again])
    is_removed = ~is_stored & np.isin(contents, known.removed)
    if not dedupes:  # Equal rows may be several, then, of which only some were removed.
        is_removed[is_removed] = _first_of(contents[is_removed], known.removed)
    rest = ~(is_stored | is_removed)
    is_doubtful = rest.copy()
    is_doubtful[rest] = _first_of(contents[rest], known.contents[~is_again])
    if (is_doubtful == rest).all():  # Nothing at all is new.
        is_stored = is_stored | rest
        is_doubtful = np.zeros_like(rest)
    return is_stored, is_removed, is_doubtful


def _refuse_stored(change: Change, new: RowSet, is_stored: np.ndarray) -> None:
    if is_stored.any():
        raise InputError(
            f"Duplicate key {change.files.first_key(new, is_stored)!r}: the dataset has this file's rows already, so "
            "nothing was added. To add only the rows that are new, pass --skip-stored. If they are other rows with "
            "the same values, rename the file."
        )


def _earlier_numbers(change: Change, again: np.ndarray) -> dict[int, int]:
    """For the files that are given `again` and were renamed, by the stem of their own name: the number they got."""
    numbers: dict[int, int] = {}
    if len(again) and _RENAMES in change.state.notes:
        for row_set in change.state.primary:
            stems, places = np.unique(identities.stems_of(change, row_set), return_index=True)
            places = np.sort(places[np.isin(stems, again)])
            if row_set.is_positional and len(places):
                as_read = identities.stems_of(change, row_set, as_read=True)[places]
                for stem, key in zip(as_read.tolist(), change.files.keys(row_set, places), strict=True):
                    numbers[stem] = max(numbers.get(stem, 0), identities.number_in(key))
    return numbers


def _emptied_files(
    change: Change, known: _Known, contents: np.ndarray, dropped: Sequence[RowSet], skip_stored: bool
) -> dict[int, int]:
    """As `_earlier_numbers`, for the files of the input's `dropped` records of which no row is stored any more.

    One is given again if the input has all its removed rows or, where there are none, `skip_stored` and its path.
    """
    paths = {file.stem_as_read: file.path for records in dropped for file in _files_of(change, records)}
    listed = (file for records in change.state.dropped for file in _files_of(change, records)) if paths else ()
    emptied = [file for file in listed if file.stem_as_read in paths and file.stem not in known.stems]
    removed_stems = identities.removed_stems(change) if emptied else _NONE
    numbers: dict[int, int] = {}
    for file in emptied:
        removed = known.removed[(removed_stems == file.stem) & (known.removed != 0)]
        is_there = skip_stored and file.path == paths[file.stem_as_read]
        if np.isin(removed, contents).all() if len(removed) else is_there:
            numbers[file.stem_as_read] = max(numbers.get(file.stem_as_read, 0), file.number)
    return numbers


def _files_of(change: Change, records: RowSet) -> Iterator[_File]:
    """Those that some dropped records came from."""
    if records.is_positional:
        stems = identities.stems_of(change, records)
        places = np.sort(np.unique(stems, return_index=True)[1])
        as_read = identities.stems_of(change, records, as_read=True)[places]
        firsts = change.files.reader(records.segment).take(places, ["key", "file"])
        numbers = map(identities.number_in, firsts["key"])
        yield from map(_File, stems[places], as_read.tolist(), numbers, firsts["file"])


def _given_again(contents: np.ndarray, known: _Known) -> np.ndarray:
    offered = np.sort(contents)
    parts = np.array_split(known.contents, len(known.contents) // CHUNK_ROWS + 1)
    is_absent = np.concatenate([_counts(offered, part) == 0 for part in parts])
    may_be_whole = ~np.isin(known.stems, np.unique(known.stems[is_absent]))  # Most files end here, and are not sorted.
    stems, stored = known.stems[may_be_whole], known.contents[may_be_whole]
    order = np.lexsort((stored, stems))
    stems, stored = stems[order], stored[order]
    starts = np.flatnonzero(np.append(True, (stems[1:] != stems[:-1]) | (stored[1:] != stored[:-1]))[: len(stems)])
    is_short = np.diff(starts, append=len(stems)) > _counts(offered, stored[starts])
    return np.setdiff1d(stems[starts], stems[starts[is_short]])


def _first_of(contents: np.ndarray, allowance: np.ndarray) -> np.ndarray:
    """Of the rows with each content, as many as `allowance` has of it."""
    order = np.argsort(contents, kind="stable")
    ordered = contents[order]
    is_taken = np.zeros(len(contents), bool)
    is_taken[order] = np.arange(len(ordered)) - np.searchsorted(ordered, ordered) < _counts(np.sort(allowance), ordered)
    return is_taken


def _counts(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.searchsorted(ordered, wanted, "right") - np.searchsorted(ordered, wanted, "left")
