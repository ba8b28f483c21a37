"""A dataset of packed documents. Its row sets are the documents, and its packs the rows that hold their tokens.

Every verb works on the documents. A pack that is set aside has the tokens of hidden ones, and no split shows it.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from prebatch.errors import InputError
from prebatch.format.columns import Spec
from prebatch.format.splits import Split
from prebatch.table import dropped, fragments, ingest, views
from prebatch.table.commit import Change
from prebatch.table.files import Files
from prebatch.table.state import Purpose, RowSet, SplitPlan, State
from prebatch.table.views import SET_ASIDE, ShownRows

SUPERSEDED = "superseded"  # Hides a packed row for good: its documents have moved to other rows, or were removed.
LENGTHS = "lengths"  # The side array of documents and of dropped records: how many tokens each has.
LENGTH_ENTRY = np.dtype([("tokens", "<u4")])
DOCUMENTS_A_BATCH = 256
LENGTH_BINS = 32

# In a table's notes.
COUNTS = "packed counts"  # By source: the `segments`, `tokens` and `loss_tokens` of its rows that are shown.
_TOKENS_GONE = "tokens gone"  # By split: tokens that were read, of records which are no longer stored or listed.

_RAW = "text", "messages"


def row_columns(state: State) -> Spec:
    return state.packs[0].own_columns


def token_type(state: State) -> np.dtype:
    return np.dtype(row_columns(state)["tokens"].dtype)


def stored_batch(change: Change) -> int:
    """Of packed rows. The splits' plans have that of the documents."""
    return next(iter(change.before.splits.values())).stored_batch


def contents(state: State) -> list[str]:
    """The columns that can be made from the documents' tokens."""
    if not state.packs:
        return []
    return ["text", *(name for name in fragments.CARRIED.values() if name in row_columns(state))]


def fixed_columns(state: State) -> list[str]:
    """The names that stand for a document's tokens, so that no table or function can give values for them."""
    return [*_RAW, *fragments.CARRIED.values(), fragments.LENGTH, fragments.CHECKSUM] if state.packs else []


def refuse_other_kind(state: State, documents: RowSet) -> None:
    """For an append's documents, which still carry their tokens."""
    if state.packs and (fragments.LOSS_MASK in documents.own_columns) != ("loss_mask" in row_columns(state)):
        raise InputError(
            "Conversations have a `loss_mask` and plain texts have none, so one dataset cannot hold both, and "
            "nothing was added. Build the new input apart, and train on a `prebatch.mix` of the two."
        )


def of_source(state: State, source: str) -> list[RowSet]:
    return [pack for pack in state.packs if pack.source == source]


def is_live(files: Files, pack: RowSet) -> np.ndarray:
    """For each row, whether it is not superseded."""
    return ~files.bits(pack, pack.hidden.get(SUPERSEDED))


def lengths(files: Files, row_set: RowSet, rows: np.ndarray) -> Iterable[np.ndarray]:
    """The lengths of the chosen documents or dropped records, a chunk at a time."""
    chunks = files.chunks(row_set.arrays[LENGTHS]) if LENGTHS in row_set.arrays else ()
    return (chunk["tokens"][rows[places]].astype(np.int64) for places, chunk in chunks)


def total_length(files: Files, row_set: RowSet, rows: np.ndarray) -> int:
    return sum(int(some.sum()) for some in lengths(files, row_set, rows))


def length_bins(lengths: np.ndarray) -> np.ndarray:
    """How many documents have 1 token, 2 or 3, 4 to 7, and so on."""
    return np.bincount(np.frexp(lengths)[1] - 1, minlength=LENGTH_BINS)


def tokens_read(change: Change, name: str) -> int:
    """Of the split `name`: the tokens of its documents, whether they are shown or not, and of its dropped records."""
    files = change.files
    plan = change.state.splits[name]
    total = change.state.notes.get(_TOKENS_GONE, {}).get(name, 0)
    for row_set in change.state.row_sets:
        if plan.shows(row_set) or (row_set.purpose == Purpose.DROPPED and row_set.source in plan.sources):
            total += total_length(files, row_set, ~files.bits(row_set, row_set.hidden.get(dropped.SUPERSEDED)))
    return total


def keep_tokens_read(change: Change) -> None:
    """Goes on counting the tokens that the last version had read, though some of their records are gone."""
    gone = change.state.notes.setdefault(_TOKENS_GONE, {})
    for name in change.state.splits:
        read_before = change.before.splits[name].packing["tokens"]["read"]
        gone[name] = gone.get(name, 0) + read_before - tokens_read(change, name)


def accounts(
    split: Split, documents: int, tokens_read: int, counts: dict[str, int], bins: Sequence[int]
) -> dict[str, Any]:
    """A split's `packing`. `split` has its rows, and the documents that were filtered and quarantined."""
    (width,) = split.columns["tokens"].shape
    filtered = sum(split.filtered.values())
    tokens = counts["tokens"]
    return {
        "documents": {
            "read": documents + filtered + split.quarantined,
            "stored": documents,
            "filtered": filtered,
            "quarantined": split.quarantined,
        },
        "tokens": {"read": tokens_read, "stored": tokens, "filtered": tokens_read - tokens, "quarantined": 0},
        "segments": counts["segments"],
        "sequence_length": width,
        "fill": tokens / (split.examples * width),
        "lengths": np.trim_zeros(list(bins), "b"),
        **({"loss_tokens": counts["loss_tokens"]} if "loss_mask" in split.columns else {}),
    }


def split_of(change: Change, name: str, plan: SplitPlan, documents: Sequence[ShownRows]) -> Split:
    """The packed rows of these documents."""
    files, state = change.files, change.state
    count, filtered = views.counted(change, name, plan, documents)
    shown = [pack for source in plan.sources for pack in of_source(state, source) if SET_ASIDE not in pack.notes]
    plan = dataclasses.replace(plan, filtered=filtered, stored_batch=stored_batch(change))
    split = views.split_of(change, name, plan, [ShownRows(pack, is_live(files, pack), {}) for pack in shown])
    bins = np.zeros(LENGTH_BINS, np.int64)
    for view in documents:
        bins += sum(map(length_bins, lengths(files, view.row_set, view.visible)))
    of_sources = [state.notes[COUNTS][source] for source in plan.sources if source in state.notes[COUNTS]]
    counts = {what: sum(one[what] for one in of_sources) for what in of_sources[0]}
    return dataclasses.replace(split, packing=accounts(split, count, tokens_read(change, name), counts, bins.tolist()))


def compact(change: Change, drop_hidden: bool) -> None:
    """Leaves each source one pack, and one that is set aside, without any superseded row."""
    files = change.files
    alike: dict[tuple[str, bool], list[RowSet]] = {}
    for pack in change.state.packs:
        if not (drop_hidden and SET_ASIDE in pack.notes):
            alike.setdefault((pack.source, SET_ASIDE in pack.notes), []).append(pack)
    compacted: dict[str, RowSet] = {}
    copies: dict[str, ingest.Copying] = {}
    for (source, is_aside), packs in alike.items():
        name = files.name(f"{source}.hidden" if is_aside else source)
        first = packs[0]
        compacted[name] = RowSet(source, Purpose.PACKED, first.segment, notes=first.notes)
        if len(packs) > 1 or first.hidden or first.segment.groups:
            live = [files.showing(pack.segment, is_live(files, pack)) for pack in packs]
            copies[name] = ingest.Copying(live, list(first.own_columns), stored_batch(change))
    for name, segment in ingest.of_segments(change, copies).items():
        compacted[name].segment = segment
    change.state.packs = list(compacted.values())
    keep_tokens_read(change)
