"""`dedupe`: of a split's rows with equal values in one column, the one with the least key stays.

Each staged row gets an entry under the hash of its value. A piece keeps one entry for each value, so a value that is
repeated millions of times fills no bucket. A join finds the other losers, and Select leaves out them all.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import Recipe
from beam_jobs.steps.ledgers import TOKENS_FILTERED
from prebatch.errors import unknown
from prebatch.format.columns import BYTES, STRING, spec_of
from prebatch.writer import pieces, pointers, rows
from prebatch.writer.census import Staged, Tally
from prebatch.writer.joins import Bucket, Rules
from prebatch.writer.pointers import HASHES, POINTER
from prebatch.writer.runs import DROPPED, ROWS, Stream

# Reasons, which are also the kinds of the streams that list such rows by the hash of their key.
DUPLICATE, IN_EVALUATION = REASONS = "duplicate", "in_evaluation"

VALUES = "values"
_VALUE = np.dtype([*POINTER.descr, ("key_hash", "<u8"), ("key_check", "<u8"), ("tokens", "<u4")])
_LOSER = np.dtype(HASHES)
_OVERLAP, _EXAMPLE = "rows in evaluation", "row in evaluation"
_EXAMPLES_SHOWN = 3


def digest(example: Mapping[str, Any], column: str) -> bytes:
    if column not in example:
        raise unknown("column in dedupe", column, example)
    return _digest(example[column])


def digests(batch: pa.RecordBatch, column: str) -> list[bytes]:
    """What `digest` gives for each row."""
    if column not in batch.schema.names:
        raise unknown("column in dedupe", column, batch.schema.names)
    if spec_of(batch.schema)[column].dtype in (STRING, BYTES):
        return list(map(xxhash.xxh3_128_digest, batch[column].cast(pa.binary()).to_pylist()))
    return [_digest(example[column]) for example in rows.to_examples(batch.select([column]))]


def _digest(value: Any) -> bytes:
    if isinstance(value, str | bytes):
        return xxhash.xxh3_128_digest(value.encode(errors="replace") if isinstance(value, str) else value)
    array = np.asarray(value.values if isinstance(value, rows.Ragged) else value)
    if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic | rows.Ragged):
        array = array.astype(np.float32)  # As Python's floats are stored.
    found = xxhash.xxh3_128(f"{array.dtype.str}{array.shape}".encode())
    found.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return found.digest()


def entries(of_values: Iterable[bytes], of_rows: np.ndarray, tokens: np.ndarray | int) -> np.ndarray:
    found = pointers.of_digests(of_values, _VALUE)
    found["key_hash"], found["key_check"], found["tokens"] = of_rows["hash"], of_rows["check"], tokens
    return found


class PieceValues:
    """The entries of the piece that is being written."""

    def __init__(self) -> None:
        self._found = collections.defaultdict[str, list[tuple[pa.Array, np.ndarray]]](list)

    def add(self, split: str, keys: pa.Array, found: np.ndarray) -> None:
        self._found[split].append((keys, found))

    def write(self, writer: pieces.PieceWriter) -> None:
        for split, parts in self._found.items():
            found = pointers.joined([found for _, found in parts])
            order = pointers.shuffle_order(found)
            found, keys = found.take(order), pa.concat_arrays([keys for keys, _ in parts]).take(order)
            contested = _contested(found)
            stays = _stays(found, contested, keys.take(contested))
            writer.add_entries(Stream(DUPLICATE, split), _losers(found[~stays], split, writer.staged.tally))
            found, keys = found[stays], keys.filter(stays)
            found["size"] = pc.binary_length(keys).to_numpy()
            writer.add_rows(Stream(VALUES, split), pa.record_batch([keys], pieces.KEYS), found)


@dataclasses.dataclass(frozen=True)
class FindDuplicates:
    """The rules of the join by value."""

    training_splits: list[str]
    drops_overlap: bool

    def reads(self, stream: Stream) -> bool:
        return stream.kind == VALUES

    def facts(self, staged: Staged) -> None:
        return None

    def apply(self, bucket: Bucket, facts: None) -> dict[Stream, np.ndarray]:
        made, winners = {}, {}
        for split, found in bucket.of_kind(VALUES).items():
            contested = _contested(found)
            stays = _stays(found, contested, pa.array(_keys(bucket, split, found[contested]), pa.string()))
            made[Stream(DUPLICATE, split)], winners[split] = _losers(found[~stays], split, bucket.tally), found[stays]
        for split in winners.keys() & self.training_splits:
            overlaps = np.zeros(len(winners[split]), bool)
            for other in winners.keys() - self.training_splits:
                ours, theirs = pointers.find(winners[split], winners[other])
                overlaps[ours] = True
                bucket.tally.counts[_OVERLAP, split, other] += len(ours)
                shown, equals = winners[split][ours[:_EXAMPLES_SHOWN]], winners[other][theirs[:_EXAMPLES_SHOWN]]
                keys = _keys(bucket, split, shown), _keys(bucket, other, equals)
                for example in zip(shown["hash"].tolist(), *keys, strict=True):
                    bucket.tally.counts[_EXAMPLE, split, other, *example] = 1
            if self.drops_overlap:
                made[Stream(IN_EVALUATION, split)] = _losers(winners[split][overlaps], split, bucket.tally)
        return made


@dataclasses.dataclass(frozen=True)
class WithoutDuplicates:
    """Other rules of a join by key, which see the losers as records that were filtered."""

    rules: Rules
    recipe: Recipe

    def reads(self, stream: Stream) -> bool:
        return stream.kind in REASONS or self.rules.reads(stream)

    def facts(self, staged: Staged) -> tuple[dict[str, list[splits.Part]], Any]:
        return splits.arrange(self.recipe, staged.census.splits), self.rules.facts(staged)

    def apply(self, bucket: Bucket, facts: tuple[dict[str, list[splits.Part]], Any]) -> Mapping[Stream, np.ndarray]:
        for name, parts in facts[0].items():  # Two rows with one key would leave together.
            bucket.refuse_duplicates(name, [part.source for part in parts])
        left = {stream: found for stream, found in bucket.entries.items() if stream.kind not in REASONS}
        for reason in REASONS:
            for split, losers in bucket.of_kind(reason).items():
                found = left[Stream(ROWS, split)]
                places, _ = pointers.find(found, losers)
                dropped = pointers.joined([left.get(Stream(DROPPED, split), found[:0]), found[places]])
                left[Stream(ROWS, split)], left[Stream(DROPPED, split)] = (
                    np.delete(found, places),
                    pointers.in_order(dropped),
                )
                bucket.tally.counts[split, reason] += len(places)
        bucket.entries = left
        return self.rules.apply(bucket, facts[1])


def overlaps(tally: Tally) -> list[dict[str, Any]]:
    """For each training split and evaluation split that share values: how many, and the keys of a few pairs."""
    examples = sorted(key[1:] for key in tally.counts if key[0] == _EXAMPLE)
    return [
        {
            "training": key[1],
            "evaluation": key[2],
            "rows": tally.counts[key],
            "examples": [list(one[3:]) for one in examples if one[:2] == key[1:]][:_EXAMPLES_SHOWN],
        }
        for key in sorted(key for key, count in tally.counts.items() if key[0] == _OVERLAP and count)
    ]


def warnings(recipe: Recipe, tally: Tally) -> Iterator[str]:
    for found in overlaps(tally) if recipe.evaluation_overlap == "report" else ():
        ours, theirs = found["examples"][0]
        yield (
            f"{found['rows']:,} row(s) of {found['training']} have the same {recipe.dedupe} as a row of "
            f"{found['evaluation']}, such as {ours[:100]!r} and {theirs[:100]!r}. To leave them out of training, "
            "set `evaluation_overlap: drop`."
        )


def _keys(bucket: Bucket, split: str, wanted: np.ndarray) -> list[str]:
    return bucket.keys_of(Stream(VALUES, split), wanted) if len(wanted) else []


def _contested(ordered: np.ndarray) -> np.ndarray:
    """The places of the entries whose value another has too."""
    repeats = pointers.repeats(ordered)
    return np.flatnonzero(repeats | np.roll(repeats, -1))


def _stays(ordered: np.ndarray, contested: np.ndarray, their_keys: pa.Array) -> np.ndarray:
    is_first = ~pointers.repeats(ordered)[contested]
    ranked = pc.sort_indices(
        pa.table({"value": np.cumsum(is_first), "key": their_keys}), [("value", "ascending"), ("key", "ascending")]
    )
    stays = np.ones(len(ordered), bool)
    stays[contested[ranked.to_numpy()[~is_first]]] = False
    return stays


def _losers(found: np.ndarray, split: str, tally: Tally) -> np.ndarray:
    tally.counts[split, TOKENS_FILTERED] += int(found["tokens"].sum(dtype=np.int64))
    losers = np.zeros(len(found), _LOSER)
    losers["hash"], losers["check"] = found["key_hash"], found["key_check"]
    return losers
