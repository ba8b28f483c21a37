"""`near_dedupe` for a dataset that exists: new rows and the stored signatures go through a build's clustering."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from beam_jobs.changes import duplicates, sifting
from beam_jobs.copies import entries, passes
from beam_jobs.copies.clustering import Clustering
from beam_jobs.copies.entries import CANDIDATES, MATCHES, ROW, Keyed
from beam_jobs.copies.likeness import Likeness
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import Recipe
from beam_jobs.steps import traits
from beam_jobs.steps.dedupe import IN_EVALUATION, NEAR_DUPLICATE
from beam_jobs.steps.structure import SIGNATURE_ENTRY, SIGNATURES
from prebatch.errors import UsageError
from prebatch.table.commit import Change
from prebatch.table.files import HASHES
from prebatch.table.state import RowSet
from prebatch.writer import cuts, receipts, runs
from prebatch.writer.accounts import Staged
from transforms.signatures import mixed

_PLACE_BITS = 40  # A row's name is its place, below the number of its row set.
_ROWS_AT_ONCE = 256  # Of photos.


Copies = dict[RowSet, dict[str, np.ndarray]]  # By reason, a bool for each row.


def among_new(change: Change, recipe: Recipe, new: Mapping[RowSet, np.ndarray], equal: Copies) -> Copies:
    """Adds to the `equal` copies the near ones. Hides the stored training rows that are near to new evaluation rows."""
    if not (recipe.near_dedupe and any(rows.any() for rows in new.values())):
        return equal
    files = change.files
    copies = {row_set: dict(equal.get(row_set, {})) for row_set in new}
    rows = {one: ~(files.removed(one) | files.bits(one, one.hidden.get(IN_EVALUATION))) for one in change.state.primary}
    rows |= {one: is_new & ~np.any(list(copies[one].values()), axis=0) for one, is_new in new.items()}
    for row_set, by_reason in _matched(change, recipe, rows, list(new)).items():
        if not duplicates.drops_leaks(change, recipe, row_set, by_reason[IN_EVALUATION]):
            del by_reason[IN_EVALUATION]
        elif row_set not in new:
            _hide(change, row_set, by_reason[IN_EVALUATION])
        if row_set in new:
            copies[row_set] |= {why: bits | copies[row_set].get(why, False) for why, bits in by_reason.items()}
    return copies


def _hide(change: Change, primary: RowSet, leaks: np.ndarray) -> None:
    """In each row set that has these rows."""
    row_sets = change.stored_of([primary.source])
    pairs = sifting.same_keys(change, primary, [row_set.arrays[HASHES] for row_set in row_sets])
    for row_set, (theirs, ours) in zip(row_sets, pairs, strict=True):
        is_hidden = change.files.bits(row_set, row_set.hidden.get(IN_EVALUATION)).copy()
        is_hidden[theirs[leaks[ours]]] = True
        change.files.set_bits(row_set.hidden, IN_EVALUATION, is_hidden)


def _matched(change: Change, recipe: Recipe, rows: Mapping[RowSet, np.ndarray], new: Sequence[RowSet]) -> Copies:
    """By reason, which of the chosen `rows` give way to others. The row sets that are not `new` are stored."""
    likeness = Likeness.of(change.recipe)
    drops_leaks = recipe.evaluation_overlap != "report"
    staged = passes.written(change.staging, _candidates(change, recipe, rows, new))
    steps = Clustering(change.staging, likeness, drops_leaks).steps(cuts.SHARD_BYTES)
    result = receipts.runs_from_json(change.executor.run([*steps, _matches_as_json], staged))
    bits = {one: {reason: np.zeros(one.rows, bool) for reason in (NEAR_DUPLICATE, IN_EVALUATION)} for one in rows}
    for run in result:
        matches = runs.read(change.staging, runs.Section.of(run, 0, run.entries))
        numbers, places = np.divmod(matches["check"], 1 << _PLACE_BITS)
        for number, by_reason in enumerate(bits.values()):
            by_reason[NEAR_DUPLICATE][places[(numbers == number) & ~matches["is_leak"]]] = True
            by_reason[IN_EVALUATION][places[(numbers == number) & matches["is_leak"]]] = True
    first, second = (IN_EVALUATION, NEAR_DUPLICATE) if drops_leaks else (NEAR_DUPLICATE, IN_EVALUATION)
    for by_reason in bits.values():
        by_reason[second] &= ~by_reason[first]
    return bits


def refresh_signatures(change: Change, row_set: RowSet) -> None:
    """For the rows that have been given another value in the column that is compared."""
    column = change.recipe.get("near_dedupe") or ""
    if SIGNATURES not in row_set.arrays or not (is_changed := change.changed_rows(row_set, [column])).any():
        return
    reader = change.files.reader(row_set.segment)

    def chunks() -> Iterator[np.ndarray]:
        for rows, chunk in change.files.chunks(row_set.arrays[SIGNATURES]):
            places = np.flatnonzero(is_changed[rows])
            if len(places):
                for some in np.array_split(places, -(-len(places) // _ROWS_AT_ONCE)):
                    values = reader.take(some + rows.start, [column])[column]
                    chunk["signature"][some] = traits.signatures_of_values(list(values), column)
            yield chunk

    row_set.arrays[SIGNATURES] = change.files.write_array(SIGNATURES, SIGNATURE_ENTRY, chunks())


def _candidates(
    change: Change, recipe: Recipe, rows: Mapping[RowSet, np.ndarray], new: Sequence[RowSet]
) -> Iterator[passes.Sent]:
    training = splits.training_sources(recipe)
    for number, (row_set, is_chosen) in enumerate(rows.items()):
        if SIGNATURES not in row_set.arrays:
            raise UsageError(
                f"Some rows of {row_set.source} were written without the signatures that `near_dedupe` compares, so "
                "nothing was added. Build the dataset again with all its input."
            )
        for span, chunk in change.files.chunks(row_set.arrays[SIGNATURES]):
            places = span.start + np.flatnonzero(is_chosen[span])
            if not len(places):
                continue
            names = np.zeros(len(places), ROW)
            names["check"] = places + (number << _PLACE_BITS)
            names["hash"] = mixed(names["check"])
            signatures = chunk["signature"][is_chosen[span]]
            candidates = entries.candidates_of(names, signatures, row_set.source, row_set.source in training)
            candidates["is_new"] = row_set in new
            keys = change.files.keys(row_set, places) if row_set in new else [""] * len(places)
            yield CANDIDATES, Keyed(candidates, pa.array(keys, pa.string()))


def _matches_as_json(staged: Staged) -> object:
    return receipts.runs_to_json(staged.runs.get(MATCHES, []))
