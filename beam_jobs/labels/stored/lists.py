"""Marks the stored rows that the `labelled` list leaves out."""

from collections.abc import Sequence

import numpy as np

from beam_jobs.formats import keylists
from beam_jobs.labels.stored import rows as stored_rows
from beam_jobs.labels.stored.rules import LabelRules
from prebatch import storage
from prebatch.errors import InputError
from prebatch.table import matching
from prebatch.table.commit import Change
from prebatch.table.matching import Lookup
from prebatch.table.state import Purpose, RowSet
from prebatch.writer.pointers import NO_LABEL

_KEYS_SHOWN = 3


def join(change: Change, rules: LabelRules, row_sets: Sequence[RowSet], *, is_whole: bool) -> None:
    """The list must match only if `row_sets` are the whole dataset."""
    url = rules.labelled
    row_sets = [row_set for row_set in row_sets if row_set.purpose != Purpose.EVALUATION]
    if url and storage.stat(url) is None:
        raise InputError(f"The dataset's labelled list, {url}, is gone. Give it with --set labelled=FILE.")
    if "lists" in change.provenance:  # The build's count of matches.
        change.provenance["lists"] = {
            name: one for name, one in change.provenance["lists"].items() if name != "labelled"
        }
    keys = keylists.read_keys(url) if url else []
    lookup = Lookup.of(change.staging, matching.listed(keys, change.seed), matching.LISTED)
    is_matched, has_none = np.zeros((2, len(keys)), bool)
    for row_set in row_sets:
        is_unlisted = np.full(row_set.rows, bool(url))
        for rows in stored_rows.of(change, row_set, rules):
            places, entries = lookup.find(rows)
            is_unlisted[rows["place"][places]] = False
            is_matched[entries["line"]] = True
            has_none[entries["line"]] = rows["label"][places] == NO_LABEL
        change.files.set_bits(row_set.marks, stored_rows.UNLISTED, is_unlisted)
    if has_none.any():
        change.warnings.append(
            f"{has_none.sum():,} row(s) of the labelled list, such as {keys[has_none.argmax()][:100]!r}, have no true "
            "label stored. Give them one with `prebatch annotate`."
        )
    if url and is_whole and not is_matched.all():
        first = [keys[line] for line in np.flatnonzero(~is_matched)[:_KEYS_SHOWN]]
        keylists.refuse_padded(url, first)
        shown = ", ".join(repr(key[:100]) for key in first)
        if not is_matched.any():
            raise InputError(
                f"The labelled list {url} matches no training row: it has {shown}. "
                f"The dataset's keys look like {change.files.first_key(row_sets[0])!r}."
            )
        change.warnings.append(
            f"The labelled list has {(~is_matched).sum():,} unmatched of {len(keys):,} keys, such as {shown}."
        )
