"""Brings the packed rows in line with the documents: each one's tokens are shown, set aside or gone, as it is.

A row that holds a document with another fate is superseded, and its documents are packed anew.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from beam_jobs.changes.repack_phase import MOVE, TAKEN_OUT, Fate, Portion, Repack, RepackTask
from beam_jobs.steps import pack
from prebatch.errors import UsageError
from prebatch.table import compact, fragments, ingest, packs, unpacking
from prebatch.table.commit import Change
from prebatch.table.compact import Chosen, Rewrite
from prebatch.table.files import HASH_PAIR
from prebatch.table.matching import Lookup
from prebatch.table.ranges import StoredSegments
from prebatch.table.sieve import Sieve
from prebatch.table.state import REMOVED, Purpose, RowSet
from prebatch.table.views import SET_ASIDE
from prebatch.writer import pointers
from prebatch.writer.accounts import Tally
from prebatch.writer.write_phase import lost_rows
from transforms.packed_rows import RowFormat

# Each new pack ends in a row that is part empty. So a source's smallest packs, up to this size, go into the next.
FOLDED_BYTES = 384 << 10
TASK_GROUPS = 4

# Marks of documents: the fates that the packs have given them so far. The second wins.
_ASIDE, _ERASED = "packed aside", "unpacked"
_SPOT = np.dtype([*pointers.HASHES, ("pack", "<u4"), ("number", "<u4"), ("row", "<i8")])


class _Taken(NamedTuple):
    """The rows of a pack that are to be superseded, or the documents of an append."""

    row_set: RowSet
    fate: Fate  # Of what has no move.
    places: np.ndarray
    tokens: np.ndarray  # For each place, padding included.
    moves: np.ndarray  # In the order of their rows.


def refresh(change: Change) -> None:
    """Does nothing where no document has come, or changed its fate."""
    if not change.state.packs:
        return
    taken = {}
    for source in dict.fromkeys(row_set.source for row_set in change.state.primary):
        if of_source := _to_take(change, source):
            taken[source] = of_source
    if taken:
        _refuse_other_columns(change)
        _repack(change, taken)
        _drop_carried_tokens(change)
    for row_set in change.state.stored:
        change.files.set_bits(row_set.marks, _ASIDE, _is_hidden(change, row_set))
        change.files.set_bits(row_set.marks, _ERASED, change.files.removed(row_set))


def _is_hidden(change: Change, row_set: RowSet) -> np.ndarray:
    return change.files.any_of(row_set, (path for reason, path in row_set.hidden.items() if reason != REMOVED))


def _fates(is_hidden: np.ndarray, is_removed: np.ndarray) -> np.ndarray:
    fates = np.full(len(is_hidden), Fate.SHOWN, np.uint8)
    fates[is_hidden] = Fate.ASIDE
    fates[is_removed] = Fate.ERASED
    return fates


def _fate_of(one: RowSet) -> Fate:
    """Of a pack's documents."""
    return Fate.ASIDE if SET_ASIDE in one.notes else Fate.SHOWN


def _to_take(change: Change, source: str) -> list[_Taken]:
    files = change.files
    new: list[_Taken] = []
    changed: dict[RowSet, np.ndarray] = {}  # The new fates, and 0 where a document keeps its own.
    left: set[int] = set()  # The fates that documents leave.
    for documents in change.state.primary:
        if documents.source != source:
            continue
        fates = _fates(_is_hidden(change, documents), files.removed(documents))
        if fragments.TOKENS in documents.own_columns:
            new.append(_of_append(change, documents, fates))
            continue
        was_aside = files.bits(documents, documents.marks.get(_ASIDE))
        was_erased = files.bits(documents, documents.marks.get(_ERASED))
        so_far = _fates(was_aside, was_erased)
        if (differs := fates != so_far).any():
            changed[documents] = fates * differs
            left.update(np.flatnonzero(np.bincount(so_far[differs])).tolist())
    if not (new or changed):
        return []
    own = packs.of_source(change.state, source)
    moves = _located(change, [one for one in own if _fate_of(one) in left], changed)
    is_touched = {one: np.zeros(one.rows, bool) for one in own}
    for one, its_moves in moves.items():
        is_touched[one][its_moves["row"]] = True
    for one in _small_packs(change, is_touched):
        is_touched[one] = packs.is_live(files, one)
    (width,) = packs.row_columns(change.state)["tokens"].shape
    old = []
    for one, rows in is_touched.items():
        places = np.flatnonzero(rows)
        if len(places):
            its_moves = moves.get(one, np.zeros(0, MOVE))
            old.append(_Taken(one, _fate_of(one), places, np.full(len(places), width), its_moves))
    return [*old, *new]


def _of_append(change: Change, documents: RowSet, fates: np.ndarray) -> _Taken:
    moves = np.zeros(np.count_nonzero(fates != Fate.SHOWN), MOVE)
    moves["row"] = np.flatnonzero(fates != Fate.SHOWN)
    moves["fate"] = fates[moves["row"]]
    lengths = np.concatenate(list(packs.lengths(change.files, documents, np.ones(documents.rows, bool))))
    return _Taken(documents, Fate.SHOWN, np.arange(documents.rows), lengths, moves)


def _located(
    change: Change, searched: Sequence[RowSet], changed: Mapping[RowSet, np.ndarray]
) -> dict[RowSet, np.ndarray]:
    """For each of the packs `searched`, the moves of the `changed` documents' fragments."""
    files = change.files
    sieve = Sieve.of(change.files, {one: fates > 0 for one, fates in changed.items()})

    def spots() -> Iterator[np.ndarray]:
        for number, one in enumerate(searched):
            is_live = packs.is_live(files, one)
            for listed in unpacking.keys_of(files.reader(one.segment)):
                entries = pointers.hashed(listed.keys, change.seed, _SPOT)
                entries["pack"] = number
                entries["row"] = listed.rows
                entries["number"] = listed.numbers
                yield entries.compress(is_live[listed.rows] & sieve.passes(entries))

    lookup = Lookup.of(change.staging, spots(), _SPOT)
    moves = {one: [np.zeros(0, MOVE)] for one in searched}
    for documents, fates in changed.items():
        for rows, hashes in files.hashes(documents):
            wanted = np.flatnonzero(fates[rows])
            places, entries = lookup.find(pointers.narrowed(hashes, HASH_PAIR).take(wanted))
            if np.count_nonzero(np.bincount(places)) < len(wanted):
                raise lost_rows(documents.source)
            some = pointers.narrowed(entries, MOVE)
            some["fate"] = fates[rows][wanted[places]]
            for number in np.flatnonzero(np.bincount(entries["pack"])).tolist():
                moves[searched[number]].append(some.compress(entries["pack"] == number))
    joined = {one: pointers.joined(parts) for one, parts in moves.items()}
    return {one: its_moves.take(np.argsort(its_moves["row"])) for one, its_moves in joined.items()}


def _small_packs(change: Change, is_touched: Mapping[RowSet, np.ndarray]) -> Iterator[RowSet]:
    """Those with the fewest bytes in rows that would stay."""
    sizes = {}
    for one, rows in is_touched.items():
        row_bytes = sum(change.files.files[path].size for path in one.segment.shards) / one.rows
        sizes[one] = row_bytes * np.count_nonzero(packs.is_live(change.files, one) & ~rows)
    total = 0.0
    for one in sorted(sizes, key=sizes.__getitem__):
        total += sizes[one]
        if total <= FOLDED_BYTES:
            yield one


def _refuse_other_columns(change: Change) -> None:
    if (change.recipe.get("analysis") or {}).get("preprocessing_fn"):
        raise UsageError(
            "A preprocessing_fn has worked on the packed rows, so their documents cannot move to other rows, and "
            "nothing was changed. Build the dataset again without it."
        )
    for one in change.state.packs:
        if others := [name for name in one.columns if name not in fragments.ROW_COLUMNS]:
            raise UsageError(
                f"Each packed row of {one.source} has a value in {others[0]!r}, which would be wrong for rows of other "
                "documents, so nothing was changed. Build the dataset again without that column."
            )


def _repack(change: Change, taken: Mapping[str, list[_Taken]]) -> None:
    files, state = change.files, change.state
    (width,) = packs.row_columns(state)["tokens"].shape
    row_format = RowFormat(width, change.recipe.get("packing", "best_fit"), packs.token_type(state))
    names = {(source, Fate.SHOWN): files.name(source) for source in taken}
    names |= {(source, Fate.ASIDE): files.name(f"{source}.hidden") for source in taken}
    all_taken = [some for of_source in taken.values() for some in of_source]
    row_sets = [some.row_set for some in all_taken]
    stored = StoredSegments.of(files, [row_set.segment for row_set in row_sets])
    codecs = change.recipe.get("codecs", {})
    version = change.before.version + 1
    phase = Repack(stored, names, row_format, codecs, change.staging, change.seed, version)
    most = TASK_GROUPS * pack.group_bytes(row_format) // row_format.dtype.itemsize
    tasks = [task for source, some in taken.items() for task in _tasks(change, source, some, row_sets, most)]
    segments, tally = ingest.of_steps(change, [phase], tasks, dict.fromkeys(names.values(), packs.stored_batch(change)))

    for some in all_taken:
        if some.row_set not in state.packs:
            continue
        is_superseded = ~packs.is_live(files, some.row_set)
        is_superseded[some.places] = True
        if is_superseded.all():
            state.packs.remove(some.row_set)
        else:
            files.set_bits(some.row_set.hidden, packs.SUPERSEDED, is_superseded)
    for (source, fate), name in names.items():
        if name in segments:
            notes = {SET_ASIDE: True} if fate == Fate.ASIDE else {}
            state.packs.append(RowSet(source, Purpose.PACKED, segments[name], notes=notes))
    for source in taken:
        _account(change, source, names[source, Fate.SHOWN], tally)


def _tasks(change: Change, source: str, taken: list[_Taken], row_sets: list[RowSet], most: int) -> Iterator[RepackTask]:
    """Tasks of equal size, of at most about `most` tokens. Small portions share one, so that their rows fill up."""
    total = sum(int(some.tokens.sum()) for some in taken)
    count = -(-total // most)
    size = -(-total // count)
    before = 0
    portions: dict[int, list[Portion]] = {}
    with change.staging.writing() as file:
        for some in taken:
            numbers = (before + np.cumsum(some.tokens) - some.tokens) // size
            before += int(some.tokens.sum())
            firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
            moves = np.split(some.moves, np.searchsorted(some.moves["row"], some.places[firsts[1:]]))
            for number, *arrays in zip(numbers[firsts].tolist(), np.split(some.places, firsts[1:]), moves, strict=True):
                blocks = [file.append(array.tobytes()) for array in arrays]
                portion = Portion(row_sets.index(some.row_set), some.fate, file.number, blocks)
                portions.setdefault(number, []).append(portion)
    return (RepackTask(source, number, own, size) for number, own in portions.items())


def _account(change: Change, source: str, name: str, tally: Tally) -> None:
    """The rows' count of tokens must come to the documents' own."""
    files = change.files
    counts = change.state.notes[packs.COUNTS].setdefault(source, dict.fromkeys(pack.COUNTED, 0))
    for what in pack.COUNTED:
        counts[what] += tally.counts[name, what] - tally.counts[source, TAKEN_OUT, what]
    documents = [row_set for row_set in change.state.primary if row_set.source == source]
    shown = (packs.total_length(files, one, ~files.any_of(one, one.hidden.values())) for one in documents)
    if counts["tokens"] != sum(shown):
        raise lost_rows(source)


def _drop_carried_tokens(change: Change) -> None:
    """An append's documents are written again without them, so that no token is stored twice."""
    carrying = [row_set for row_set in change.state.stored if fragments.TOKENS in row_set.own_columns]
    for row_set in carrying:
        row_set.retired += fragments.CARRIED
    rewrites = [
        Rewrite(
            pack.documents_part(one.source),
            one.purpose,
            [Chosen(one, np.ones(one.rows, bool))],
            packs.DOCUMENTS_A_BATCH,
        )
        for one in carrying
    ]
    for old, new in zip(carrying, compact.rewrite(change, rewrites), strict=True):
        change.state.row_sets[change.state.row_sets.index(old)] = new
        change.added[change.added.index(old)] = new
