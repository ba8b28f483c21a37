"""`dedupe` and `evaluation_overlap` for a dataset that exists: new rows are compared with the stored ones."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow.compute as pc

from beam_jobs.changes import sifting
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import Recipe
from beam_jobs.steps import value_digests
from beam_jobs.steps.dedupe import DUPLICATE, IN_EVALUATION, overlap_phrase
from beam_jobs.steps.structure import DIGESTS, SIGNATURES
from prebatch.errors import UsageError
from prebatch.table import contents, dropped, fragments, packs
from prebatch.table.commit import Change
from prebatch.table.files import HASH_PAIR, HASHES, placed
from prebatch.table.matching import Lookup
from prebatch.table.state import RowSet
from prebatch.writer import pointers


def among_new(
    change: Change, recipe: Recipe, new: Mapping[RowSet, np.ndarray], *, has_copies: bool
) -> dict[RowSet, dict[str, np.ndarray]]:
    """By reason, which of the `new` rows are copies. Hides the stored training rows that new evaluation rows equal.

    With `has_copies`, their build has not compared them with each other.
    """
    if not recipe.dedupe:
        return {}
    stored = change.state.primary
    values = _Digests(change, recipe.dedupe, [*stored, *new])
    training = splits.training_sources(recipe)
    copies: dict[RowSet, dict[str, np.ndarray]] = {}
    for row_set, rows in new.items():
        own = {one: ~change.files.removed(one) for one in stored if one.source == row_set.source}
        copies[row_set] = {DUPLICATE: rows & values.equal_to(row_set, own)}
        if has_copies:
            copies[row_set][DUPLICATE] |= values.repeated(row_set, rows & ~copies[row_set][DUPLICATE])
    evaluation = {one: ~change.files.removed(one) for one in stored if one.source not in training}
    new_evaluation = {one: rows & ~copies[one][DUPLICATE] for one, rows in new.items() if one.source not in training}
    if has_copies:
        evaluation |= new_evaluation
    for row_set, rows in new.items():
        if row_set.source not in training:
            continue
        leaks = rows & ~copies[row_set][DUPLICATE] & values.equal_to(row_set, evaluation)
        if drops_leaks(change, recipe, row_set, leaks):
            copies[row_set][IN_EVALUATION] = leaks
    if new_evaluation:
        for row_set in change.stored_of(sorted(training)):
            is_hidden = change.files.bits(row_set, row_set.hidden.get(IN_EVALUATION))
            leaks = ~change.files.removed(row_set) & ~is_hidden & values.equal_to(row_set, new_evaluation)
            if drops_leaks(change, recipe, row_set, leaks):
                change.files.set_bits(row_set.hidden, IN_EVALUATION, is_hidden | leaks)
    return copies


def dropped_before(change: Change, new: RowSet) -> np.ndarray:
    """Which of its rows have the key and the value of a copy that is listed. Those stay out, and are listed once."""
    is_known = np.zeros(new.rows, bool)
    array = DIGESTS if DIGESTS in new.arrays else SIGNATURES
    earlier = [one for one in change.state.dropped if one.source == new.source and array in one.arrays]
    if not earlier or array not in new.arrays:
        return is_known
    files = change.files
    digests = files.entries_at(new.arrays[array], np.arange(new.rows))
    pairs = sifting.same_keys(change, new, [one.arrays[HASHES] for one in earlier])
    for listed, (theirs, ours) in zip(earlier, pairs, strict=True):
        is_copy = sifting.copies(change, listed) & ~files.bits(listed, listed.hidden.get(dropped.SUPERSEDED))
        has_same_value = files.entries_at(listed.arrays[array], theirs) == digests[ours]
        is_known[ours[is_copy[theirs] & has_same_value]] = True
    return is_known


def refresh_digests(change: Change, row_set: RowSet) -> None:
    """For the rows that have been given another value in the column that is compared."""
    column = change.recipe.get("dedupe") or ""
    if DIGESTS not in row_set.arrays or not (is_changed := change.changed_rows(row_set, [column])).any():
        return
    reader = change.files.reader(row_set.segment)

    def chunks() -> Iterator[np.ndarray]:
        for rows, digests in change.files.chunks(row_set.arrays[DIGESTS]):
            if len(places := np.flatnonzero(is_changed[rows])):
                values = reader.take_arrow(places + rows.start, [column])
                digests[places] = pointers.of_digests(value_digests.of_batch(values, column, False), HASH_PAIR)
            yield digests

    row_set.arrays[DIGESTS] = change.files.write_array(DIGESTS, HASH_PAIR, chunks())


def among_corrected(change: Change) -> None:
    """Hides the training rows that a new value makes equal to an evaluation row, and shows those that it sets apart."""
    recipe = Recipe.model_construct(**change.recipe)
    files = change.files
    column = recipe.dedupe or ""
    corrected = {row_set: change.changed_rows(row_set, [column]) for row_set in change.state.stored}
    if not any(rows.any() for rows in corrected.values()):
        return
    values = _Digests(change, column, change.state.stored)
    training = splits.training_sources(recipe)
    evaluation = {one: ~files.removed(one) for one in change.state.primary if one.source not in training}
    new_evaluation = {one: rows & corrected[one] for one, rows in evaluation.items() if corrected[one].any()}
    for row_set in change.stored_of(sorted(training)):
        is_hidden = files.bits(row_set, row_set.hidden.get(IN_EVALUATION))
        if not recipe.near_dedupe:  # Or it may still be near one.
            is_hidden &= ~corrected[row_set]
        leaks = values.equal_to(row_set, new_evaluation) | (corrected[row_set] & values.equal_to(row_set, evaluation))
        leaks &= ~files.removed(row_set)
        if drops_leaks(change, recipe, row_set, leaks):
            is_hidden |= leaks
        files.set_bits(row_set.hidden, IN_EVALUATION, is_hidden)


def drops_leaks(change: Change, recipe: Recipe, row_set: RowSet, leaks: np.ndarray) -> bool:
    """Whether there are any, and the recipe drops them. If it only reports them, this warns."""
    if leaks.any() and recipe.evaluation_overlap == "report":
        change.warnings.append(
            f"{leaks.sum():,} row(s) of {row_set.source} have {overlap_phrase(recipe)} as an evaluation row, such as "
            f"{change.files.first_key(row_set, leaks)!r}. To leave new ones out, pass --set evaluation_overlap=drop."
        )
    return bool(leaks.any()) and recipe.evaluation_overlap != "report"


class _Digests:
    """The digests that builds keep or, where one kept none, those of the values as they are stored."""

    def __init__(self, change: Change, column: str, row_sets: Sequence[RowSet]) -> None:
        self._change = change
        self._column = column
        self._are_kept = all(DIGESTS in row_set.arrays for row_set in row_sets)
        if column in packs.fixed_columns(change.state):  # Equal texts have equal tokens.
            self._column = fragments.CHECKSUM
        if not self._are_kept and not all(self._column in row_set.own_columns for row_set in row_sets):
            raise UsageError(
                f"`dedupe` compares {column!r}, which the stored rows do not have. Build the dataset again with all "
                "its input, or pass --set dedupe=null to compare nothing."
            )

    def equal_to(self, row_set: RowSet, others: Mapping[RowSet, np.ndarray]) -> np.ndarray:
        """Which of its rows have the value of one of the chosen rows of `others`."""
        is_equal = np.zeros(row_set.rows, bool)
        staging = self._change.staging
        if not others:
            return is_equal
        theirs = (chunk[rows[places]] for one, rows in others.items() for places, chunk in self._chunks(one))
        known = Lookup.of(staging, theirs, HASH_PAIR)
        dtype = np.dtype([*pointers.HASHES, ("place", "<i8")])

        def ours() -> Iterator[np.ndarray]:
            for places, chunk in self._chunks(row_set):
                entries = pointers.narrowed(chunk, dtype)
                entries["place"] = np.arange(places.start, places.stop)
                yield entries

        for entries in Lookup.of(staging, ours(), dtype).in_order():
            is_equal[entries["place"][known.has(entries)]] = True
        return is_equal

    def repeated(self, row_set: RowSet, rows: np.ndarray) -> np.ndarray:
        """Which of these rows have the value of another of them, whose key comes before theirs."""
        places = np.flatnonzero(rows)
        is_repeat = np.zeros(row_set.rows, bool)
        digests = np.concatenate([chunk[rows[at]] for at, chunk in self._chunks(row_set)])
        _, values, counts = np.unique(digests, return_inverse=True, return_counts=True)
        is_contested = counts[values] > 1
        if is_contested.any():
            places, values = places[is_contested], values[is_contested]
            keys = self._change.files.reader(row_set.segment).take_arrow(places, ["key"])["key"]
            order = pc.sort_indices(keys).to_numpy()
            _, firsts = np.unique(values[order], return_index=True)
            is_repeat[np.delete(places[order], firsts)] = True
        return is_repeat

    def _chunks(self, row_set: RowSet) -> Iterator[tuple[slice, np.ndarray]]:
        if self._are_kept:
            return self._change.files.chunks(row_set.arrays[DIGESTS])
        scanned = self._change.files.reader(row_set.segment).scan([self._column])
        return placed(np.repeat(contents.of_rows(rows), 2).view(HASH_PAIR) for _, rows in scanned)
