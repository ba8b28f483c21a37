"""`dedupe`: of a split's rows with equal values in one column, the one with the least key stays.

Each staged row gets an entry under the hash of its value. A piece keeps one entry for each value and label, so a
value that is repeated millions of times fills no bucket. A join finds the other losers, and Select leaves out them
all.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import Recipe
from beam_jobs.steps.ledgers import TOKENS_FILTERED
from prebatch.writer import pieces, pointers
from prebatch.writer.accounts import Staged, Tally
from prebatch.writer.joins import Bucket, Rules
from prebatch.writer.pointers import HASHES, POINTER
from prebatch.writer.runs import ROWS, Stream

# Reasons, which are also the kinds of the streams that list such rows by the hash of their key.
DUPLICATE, NEAR_DUPLICATE, IN_EVALUATION = REASONS = "duplicate", "near_duplicate", "in_evaluation"

VALUES = "values"
# An entry stands for `copies` rows of a piece that have its value and its label.
_VALUE = np.dtype(
    [
        *POINTER.descr,
        *[(name, "<u8") for name in ("key_hash", "key_check", "label_digest")],
        *[(name, "<u4") for name in ("tokens", "copies")],
    ]
)
_LOSER = np.dtype(HASHES)
_OVERLAP, _EXAMPLE = "rows in evaluation", "row in evaluation"
_CONFLICTS, _CONFLICT = "copies with another label", "copy with another label"
EXAMPLES_SHOWN, CONFLICTS_LISTED = 3, 100


def entries(
    of_values: Iterable[bytes], of_rows: np.ndarray, tokens: np.ndarray | int, labels: np.ndarray | int
) -> np.ndarray:
    """An entry for each row, from its value's digest, its pointer, its length in tokens and its label's digest."""
    made = pointers.of_digests(of_values, _VALUE)
    made["key_hash"] = of_rows["hash"]
    made["key_check"] = of_rows["check"]
    made["tokens"] = tokens
    made["label_digest"] = labels
    made["copies"] = 1
    return made


class PieceValues:
    """The entries of the piece that is being written."""

    def __init__(self) -> None:
        self._found = collections.defaultdict[str, list[tuple[pa.Array, np.ndarray]]](list)

    def add(self, split: str, keys: pa.Array, digests: np.ndarray) -> None:
        self._found[split].append((keys, digests))

    def write(self, writer: pieces.PieceWriter) -> None:
        for split, parts in self._found.items():
            digests = pointers.joined([digests for _, digests in parts])
            order = pointers.shuffle_order(digests)
            digests = digests.take(order)
            keys = pa.concat_arrays([keys for keys, _ in parts]).take(order)
            contested = _contested(digests)
            ranked, is_first = _ranked(digests, contested, keys.take(contested), by_label=True)
            digests["copies"][ranked[is_first]] = np.diff(np.flatnonzero(is_first), append=len(ranked))
            stays = _all_but(len(digests), ranked[~is_first])
            writer.add_entries(Stream(DUPLICATE, split), _losers(digests[~stays], split, writer.staged.tally))
            digests = digests[stays]
            keys = keys.filter(stays)
            digests["size"] = pc.binary_length(keys).to_numpy()
            writer.add_rows(Stream(VALUES, split), pa.record_batch([keys], pieces.KEYS), digests)


@dataclasses.dataclass(frozen=True)
class FindDuplicates:
    """The rules of the join by value."""

    recipe: Recipe

    def reads(self, stream: Stream) -> bool:
        return stream.kind == VALUES

    def overview(self, staged: Staged) -> None:
        return None

    def apply(self, bucket: Bucket, overview: None) -> dict[Stream, np.ndarray]:
        made, winners = {}, {}
        for split, digests in bucket.of_kind(VALUES).items():
            contested = _contested(digests)
            keys = pa.array(_keys(bucket, split, digests[contested]), pa.string())
            ranked, is_first = _ranked(digests, contested, keys, by_label=False)
            _count_conflicts(bucket, split, digests[ranked], is_first)
            stays = _all_but(len(digests), ranked[~is_first])
            made[Stream(DUPLICATE, split)] = _losers(digests[~stays], split, bucket.tally)
            winners[split] = digests[stays]
        training = splits.training_sources(self.recipe)
        if self.recipe.evaluation_overlap == "report" and self.recipe.near_dedupe == self.recipe.dedupe:
            return made  # `near_dedupe` will count the equal rows too.
        for split in winners.keys() & training:
            overlaps = np.zeros(len(winners[split]), bool)
            for other in winners.keys() - training:
                ours, theirs = pointers.find(winners[split], winners[other])
                overlaps[ours] = True
                shown = winners[split][ours[:EXAMPLES_SHOWN]]
                equals = winners[other][theirs[:EXAMPLES_SHOWN]]
                keys = _keys(bucket, split, shown), _keys(bucket, other, equals)
                count_overlaps(bucket.tally, split, other, len(ours), shown["hash"], zip(*keys, strict=True))
            if self.recipe.evaluation_overlap != "report":
                made[Stream(IN_EVALUATION, split)] = _losers(winners[split][overlaps], split, bucket.tally)
        return made


@dataclasses.dataclass(frozen=True)
class WithoutDuplicates:
    """Other rules of a join by key, which see the losers as records that were filtered."""

    rules: Rules
    recipe: Recipe

    def reads(self, stream: Stream) -> bool:
        return stream.kind in REASONS or self.rules.reads(stream)

    def overview(self, staged: Staged) -> tuple[dict[str, list[splits.ShardSet]], Any]:
        return splits.arrange(self.recipe, staged.records.splits), self.rules.overview(staged)

    def apply(
        self, bucket: Bucket, overview: tuple[dict[str, list[splits.ShardSet]], Any]
    ) -> Mapping[Stream, np.ndarray]:
        for name, parts in overview[0].items():  # Two rows with one key would leave together.
            bucket.refuse_duplicates(name, [part.source for part in parts])
        for reason in REASONS:
            for split, losers in bucket.of_kind(reason).items():
                rows = bucket.entries[Stream(ROWS, split)]
                places = np.sort(pointers.find(rows, losers)[0])
                bucket.drop(split, rows[places], reason)
                bucket.entries[Stream(ROWS, split)] = np.delete(rows, places)
                bucket.tally.counts[split, reason] += len(places)
        return self.rules.apply(bucket, overview[1])


def count_overlaps(
    tally: Tally, split: str, other: str, count: int, ranks: np.ndarray, examples: Iterable[tuple[str, str]]
) -> None:
    """`examples` are the keys of a training row and an evaluation row. Those with the least `ranks` are shown."""
    tally.counts[_OVERLAP, split, other] += count
    for rank, example in zip(ranks.tolist(), examples, strict=True):
        tally.counts[_EXAMPLE, split, other, rank, *example] = 1


def count_conflicts(tally: Tally, split: str, count: int, ranks: np.ndarray, pairs: Iterable[tuple[str, str]]) -> None:
    """`pairs` are the keys of a row that stays and a copy with another label."""
    if count:
        tally.counts[_CONFLICTS, split] += count
    for rank, pair in zip(ranks.tolist(), pairs, strict=True):
        tally.counts[_CONFLICT, split, rank, *pair] = 1


def count_tokens(tally: Tally, split: str, losers: np.ndarray) -> None:
    tally.counts[split, TOKENS_FILTERED] += int(losers["tokens"].sum(dtype=np.int64))


def overlap_phrase(recipe: Recipe) -> str:
    """What a training row and an evaluation row share, as in "have the same text"."""
    phrases = [f"the same {recipe.dedupe}"] if recipe.dedupe not in (None, recipe.near_dedupe) else []
    if recipe.near_dedupe:
        phrases.append(f"nearly the same {recipe.near_dedupe}")
    return " or ".join(phrases)


def overlaps(tally: Tally) -> list[dict[str, Any]]:
    """For each training split and evaluation split that share values: how many, and the keys of a few pairs."""
    examples = sorted(key[1:] for key in tally.counts if key[0] == _EXAMPLE)
    counted = sorted(key for key, count in tally.counts.items() if key[0] == _OVERLAP and count)
    described = []
    for key in counted:
        _, training, evaluation = key
        shown = [list(one[3:]) for one in examples if one[:2] == (training, evaluation)][:EXAMPLES_SHOWN]
        described.append({"training": training, "evaluation": evaluation, "rows": tally.counts[key], "examples": shown})
    return described


def label_conflicts(tally: Tally) -> list[dict[str, Any]]:
    """For each split: how many dropped copies had another label than the row that stayed, and pairs of their keys."""
    pairs = sorted(key[1:] for key in tally.counts if key[0] == _CONFLICT)
    counted = sorted(key for key in tally.counts if key[0] == _CONFLICTS)
    described = []
    for key in counted:
        _, split = key
        shown = [list(pair[2:]) for pair in pairs if pair[0] == split][:CONFLICTS_LISTED]
        described.append({"split": split, "rows": tally.counts[key], "examples": shown})
    return described


def warnings(recipe: Recipe, tally: Tally) -> Iterator[str]:
    """What a build with `recipe` says about the copies in its `tally`."""
    for conflicts in label_conflicts(tally):
        kept, dropped = conflicts["examples"][0]
        yield (
            f"{conflicts['rows']:,} duplicate(s) in {conflicts['split']} had a different label from the row that "
            f"stays, such as {dropped[:100]!r} beside {kept[:100]!r}. `prebatch inspect --json` lists them, under "
            "provenance.label_conflicts."
        )
    if recipe.evaluation_overlap == "report":
        for overlap in overlaps(tally):
            ours, theirs = overlap["examples"][0]
            yield (
                f"{overlap['rows']:,} row(s) of {overlap['training']} have {overlap_phrase(recipe)} as a row of "
                f"{overlap['evaluation']}, such as {ours[:100]!r} and {theirs[:100]!r}. To leave them out of training, "
                "set `evaluation_overlap: drop`."
            )


def _keys(bucket: Bucket, split: str, wanted: np.ndarray) -> list[str]:
    return bucket.keys_of(Stream(VALUES, split), wanted) if len(wanted) else []


def _contested(ordered: np.ndarray) -> np.ndarray:
    """The places of the entries whose value another has too."""
    repeats = pointers.repeats(ordered)
    return np.flatnonzero(repeats | np.roll(repeats, -1))


def _ranked(
    ordered: np.ndarray, contested: np.ndarray, their_keys: pa.Array, *, by_label: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The contested places, with the copies of a value together and in the order of their keys; and each group's first.

    With `by_label`, copies with different labels are groups of their own.
    """
    is_first = ~pointers.repeats(ordered)[contested]
    labels = ordered["label_digest"][contested] if by_label else np.zeros(len(contested), np.uint64)
    table = pa.table({"value": np.cumsum(is_first), "label": labels, "key": their_keys})
    order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names]).to_numpy()
    is_first[1:] |= labels[order][1:] != labels[order][:-1]
    return contested[order], is_first


def _all_but(count: int, places: np.ndarray) -> np.ndarray:
    stays = np.ones(count, bool)
    stays[places] = False
    return stays


def _count_conflicts(bucket: Bucket, split: str, ranked: np.ndarray, is_first: np.ndarray) -> None:
    """Lists one copy for each label of a value, the one with the least key, however the copies fell into pieces."""
    winners = np.flatnonzero(is_first)[np.cumsum(is_first) - 1]
    differ = np.flatnonzero(ranked["label_digest"] != ranked["label_digest"][winners])
    if not len(differ):
        return
    groups = np.column_stack([winners[differ].astype(np.uint64), ranked["label_digest"][differ]])
    listed = np.sort(differ[np.unique(groups, axis=0, return_index=True)[1]])[:CONFLICTS_LISTED]
    keys = _keys(bucket, split, ranked[winners[listed]]), _keys(bucket, split, ranked[listed])
    count = int(ranked["copies"][differ].sum(dtype=np.int64))
    count_conflicts(bucket.tally, split, count, ranked["hash"][listed], zip(*keys, strict=True))


def _losers(copies: np.ndarray, split: str, tally: Tally) -> np.ndarray:
    count_tokens(tally, split, copies)
    losers = np.zeros(len(copies), _LOSER)
    losers["hash"] = copies["key_hash"]
    losers["check"] = copies["key_check"]
    return losers
