"""The work on *groups*: the candidates that have been sent to one band.

Each is read twice. The first time gives its *heads*, the rows of each split that are ranked first.
"""

from collections.abc import Iterator

import numpy as np

from beam_jobs.copies import entries
from beam_jobs.copies.entries import CANDIDATE, MATCH, MATCHES, Keyed
from beam_jobs.copies.likeness import MOST_COMPARED, Likeness
from beam_jobs.copies.passes import Range, Sent
from prebatch.writer import pointers
from prebatch.writer.runs import Stream

# By band.
MEMBERS = Stream("group members")
BANDS = Stream("bands")
# By row.
OPEN = Stream("open")  # Rows that may yet have to give way.
CLAIMS = Stream("claims")  # Matches that are sent to their keepers, and hold only if those stay.

_BAND = np.dtype([*pointers.HASHES, ("row_check", "<u8")])  # Its `check` is the row's hash.
_ROWS_AT_ONCE = 1 << 10


def members(candidates: Keyed, bands: np.ndarray) -> Iterator[Sent]:
    """Sends each candidate to each band in its row of `bands`."""
    for start in range(0, len(bands), _ROWS_AT_ONCE):
        some = bands[start : start + _ROWS_AT_ONCE]
        sent = candidates.take(np.repeat(start + np.arange(len(some)), some.shape[1]))
        sent.entries["hash"] = some.ravel()
        sent.entries["check"] = sent.entries["row_hash"]
        yield MEMBERS, sent


def drop_equals(likeness: Likeness, groups: Range) -> Iterator[Sent]:
    """Of a split's rows with one signature, only the first goes on: whatever it gives way to, the others would too."""
    heads = _heads(groups, 1)
    for chunk in groups.chunks(MEMBERS):
        is_copy = np.zeros(len(chunk), bool)
        for places, theirs in _with_heads(chunk, heads):
            ours, keepers = chunk.take(places), heads.take(theirs)
            fits = (ours["split"] == keepers["split"]) & ours["is_new"] & ~_are_same(ours, keepers)
            fits &= (ours["signature"] == keepers["signature"]).all(axis=1)
            is_copy[places[fits]] = True
            yield MATCHES, entries.matches_of(ours.compress(fits), keepers.compress(fits), 0)
        others = chunk.compress(~is_copy)
        for start in range(0, len(others), _ROWS_AT_ONCE):
            yield BANDS, _bands(likeness, others[start : start + _ROWS_AT_ONCE])


def find_shared(groups: Range) -> Iterator[Sent]:
    """Opens the rows that share a band. Most share none, and only the others' signatures are sent to their bands."""
    seen = shared = np.zeros(0, np.uint64)
    for chunk in groups.chunks(BANDS):
        seen, counts = np.unique(np.concatenate([seen, chunk["hash"]]), return_counts=True)
        shared = np.union1d(shared, seen[counts > 1])
    if len(shared):
        for chunk in groups.chunks(BANDS):
            opened = chunk.compress(shared.take(np.searchsorted(shared, chunk["hash"]), mode="clip") == chunk["hash"])
            rows = np.zeros(len(opened), entries.ROW)
            rows["hash"] = opened["check"]
            rows["check"] = opened["row_check"]
            yield OPEN, rows


def compare(likeness: Likeness, groups: Range) -> Iterator[Sent]:
    """Opens each row that would give way to a head, with a claim on each such head that gives way to none here."""
    heads = _heads(groups, MOST_COMPARED)
    may_stay = ~_compared(likeness, heads, heads, np.zeros(len(heads), bool))[0]
    for chunk in groups.chunks(MEMBERS):
        is_open, matches = _compared(likeness, chunk, heads, may_stay)
        yield OPEN, entries.rows_of(chunk)[is_open]
        yield CLAIMS, entries.turned(matches)


def _bands(likeness: Likeness, candidates: np.ndarray) -> np.ndarray:
    bands = likeness.bands(candidates["signature"])
    made = np.zeros(bands.shape, _BAND)
    made["hash"] = bands
    made["check"] = candidates["row_hash"][:, None]
    made["row_check"] = candidates["row_check"][:, None]
    return made.ravel()


def _heads(groups: Range, most: int) -> np.ndarray:
    """By band, then by split, then by rank."""
    heads = Keyed.fetched(groups.staging, np.zeros(0, CANDIDATE))
    for chunk in groups.chunks(MEMBERS):
        heads = heads.plus(Keyed.fetched(groups.staging, chunk))
        order = heads.ranking(["hash", "split"])
        bands = heads.entries["hash"][order]
        splits = heads.entries["split"][order]
        places = np.arange(len(order))
        is_first = np.append(True, (bands[1:] != bands[:-1]) | (splits[1:] != splits[:-1]))
        ranks = places - np.maximum.accumulate(places * is_first)  # Within each band and split.
        heads = heads.take(order[ranks < most])
    return heads.entries


def _with_heads(chunk: np.ndarray, heads: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Places in `chunk` and in `heads`: each member with the first head of its band, then the second, and so on."""
    bands = np.ascontiguousarray(heads["hash"])
    theirs = np.searchsorted(bands, chunk["hash"], "left")
    stops = np.searchsorted(bands, chunk["hash"], "right")
    ours = np.arange(len(chunk))
    while (is_left := theirs < stops).any():
        ours = ours[is_left]
        theirs = theirs[is_left]
        stops = stops[is_left]
        yield ours, theirs
        theirs = theirs + 1


def _are_same(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return (ours["row_hash"] == theirs["row_hash"]) & (ours["row_check"] == theirs["row_check"])


def _compared(
    likeness: Likeness, chunk: np.ndarray, heads: np.ndarray, may_stay: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which members would give way to a head, and their matches with the heads that `may_stay`."""
    is_open = np.zeros(len(chunk), bool)
    is_behind = np.ones(len(chunk), bool)
    matches = [np.zeros(0, MATCH)]
    for places, theirs in _with_heads(chunk, heads):
        is_needed = may_stay[theirs] | ~is_open[places] | (chunk["row_hash"][places] == heads["row_hash"][theirs])
        places, theirs = places[is_needed], theirs[is_needed]
        ours, keepers = chunk.take(places), heads.take(theirs)
        is_behind[places[_are_same(ours, keepers)]] = False
        is_near, differences = likeness.compare(ours["signature"], keepers["signature"])
        is_near &= entries.gives_way(ours, keepers, is_behind[places])
        is_open[places[is_near]] = True
        is_claim = is_near & may_stay[theirs]
        matches.append(entries.matches_of(ours.compress(is_claim), keepers.compress(is_claim), differences[is_claim]))
    return is_open, pointers.joined(matches)
