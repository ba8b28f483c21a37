"""Decides, from pointers alone, which rows each part holds and with which label."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from beam_jobs.labels import deciding
from beam_jobs.labels.deciding import LOW_CONFIDENCE, OVER_CLASS_CAP, KeysOf
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import Recipe
from beam_jobs.recipe.splits import ShardSet
from beam_jobs.source import CONFIDENCE, LABELLED
from beam_jobs.source import PREDICTION as PREDICTED
from prebatch.errors import InputError
from prebatch.format.columns import Spec
from prebatch.writer import pointers
from prebatch.writer.accounts import Staged, Tally
from prebatch.writer.joins import Bucket
from prebatch.writer.pointers import NO_LABEL
from prebatch.writer.runs import DROPPED, PART, ROWS, Stream
from transforms.signatures import SIGNATURE_BYTES

# Kinds of streams, and their entries.
PREDICTIONS = "predictions"
LISTS = ("subset", "labelled")
VALUE_FIELDS = "value_hash", "value_check"  # In the pointers of a build with `dedupe`: the digest of what it compares.
SIGNATURE_FIELD = "signature"  # The same, for `near_dedupe`.

_NAMES_SHOWN = 3
_STEERING = {PREDICTED: "prediction", CONFIDENCE: "confidence", LABELLED: "is_labelled"}


def pointer_kind(recipe: Recipe, of_documents: bool) -> np.dtype:
    fields = list(pointers.POINTER.descr)
    if splits.relabels(recipe):
        fields += deciding.fields(recipe.pseudo_labels)
    if recipe.dedupe:
        fields += [(name, "<u8") for name in VALUE_FIELDS]
    if recipe.near_dedupe:
        fields.append((SIGNATURE_FIELD, "u1", (SIGNATURE_BYTES,)))
    if of_documents:
        fields.append((pointers.TOKENS, "<u4"))
    return np.dtype(fields)


def with_pointers(batch: pa.RecordBatch, recipe: Recipe, of_documents: bool) -> tuple[pa.RecordBatch, np.ndarray]:
    """Moves what steers labelling out of the rows and into their pointers."""
    steering = [name for name in _STEERING if name in batch.schema.names]
    rows = batch.drop_columns(steering) if steering else batch
    row_pointers = pointers.of_rows(rows, recipe.seed, pointer_kind(recipe, of_documents))
    if splits.relabels(recipe):
        row_pointers["prediction"] = NO_LABEL
        row_pointers["confidence"] = np.nan
        for name in steering:
            row_pointers[_STEERING[name]] = batch[name].to_numpy(zero_copy_only=False)
    return rows, row_pointers


def label_columns(recipe: Recipe, staged: Spec) -> Spec:
    """The stored columns that come from the pointers. A hidden true label stays behind in staging."""
    if not splits.relabels(recipe) or not (label := staged.get("label")) or label.shape:
        return {}
    return deciding.columns(recipe.pseudo_labels)


def unmatched_lines(tally: Tally, name: str) -> list[int]:
    """The first few places in a list whose keys no row has."""
    return (-tally.highest[name, "unmatched"][1][::-1]).tolist()


@dataclasses.dataclass(frozen=True)
class Labelling:
    """The rules of the join that refuses duplicate keys, gives each row its label and makes the parts."""

    recipe: Recipe
    classes: int

    def reads(self, stream: Stream) -> bool:
        return stream.kind in (ROWS, DROPPED, PREDICTIONS, *LISTS)

    def overview(self, staged: Staged) -> dict[str, list[ShardSet]]:
        return splits.arrange(self.recipe, staged.records.splits)

    def apply(self, bucket: Bucket, arranged: dict[str, list[ShardSet]]) -> dict[Stream, np.ndarray]:
        recipe = self.recipe
        pseudo = self.recipe.pseudo_labels
        by_split = bucket.of_kind(ROWS)
        for name, parts in arranged.items():
            if not parts[0].labelled_only:
                bucket.refuse_duplicates(name, [part.source for part in parts])
        if splits.relabels(recipe) and (recipe.labelled or not (pseudo and pseudo.label_key)):
            for rows in by_split.values():
                rows["is_labelled"] = splits.is_labelled_by_default(recipe)
        for table in bucket.of_kind(PREDICTIONS).values():
            for split in splits.trained_on(recipe) & by_split.keys():
                take_predictions(by_split[split], *_matches(by_split[split], table), _keys_of(bucket, split))
        for name in LISTS:
            for listed in bucket.of_kind(name).values():
                self._join_list(bucket, name, listed)

        parts = [part for part in splits.parts_of(arranged) if part.source in by_split]
        return {Stream(PART, part.name): self._label(bucket, part, by_split[part.source]) for part in parts}

    def _join_list(self, bucket: Bucket, name: str, listed: np.ndarray) -> None:
        applies_to = splits.trained_on(self.recipe)
        if name == "subset" and self.recipe.subset_splits:
            applies_to = set(self.recipe.subset_splits)
        matched = np.zeros(len(listed), bool)
        for stream, rows in bucket.entries.items():
            if stream.kind in (ROWS, DROPPED) and stream.name in applies_to:
                ours, theirs = pointers.find(rows, listed)
                matched[theirs] = True
                if name == "labelled":
                    rows["is_labelled"][ours] = True
        bucket.tally.counts[name, "matched"] += int(matched.sum())
        bucket.tally.counts[name, "unmatched"] += int((~matched).sum())
        bucket.tally.keep_highest((name, "unmatched"), _NAMES_SHOWN, -listed["line"][~matched].astype(np.int64))

    def _label(self, bucket: Bucket, part: ShardSet, rows: np.ndarray) -> np.ndarray:
        bucket.refuse_unknown_classes(part.source, rows, self.classes)
        if not splits.relabels(self.recipe):
            return rows
        bucket.refuse_unknown_classes(part.source, rows, self.classes, "prediction")
        rows = rows.copy()
        pseudo = self.recipe.pseudo_labels
        if not part.relabelled:
            deciding.keep_true(rows)
            return rows
        keys_of = _keys_of(bucket, part.source)
        if part.labelled_only:
            rows = rows[deciding.has_usable_label(rows)]
            deciding.relabel(rows, pseudo, keys_of)
            return rows
        is_confident = deciding.decide(bucket.tally, part.name, rows, pseudo, keys_of)
        bucket.drop(part.source, rows[~is_confident], LOW_CONFIDENCE, is_for_training=True)
        if not (pseudo and pseudo.max_per_class):
            deciding.cap(bucket.tally, part.name, rows[is_confident], {}, keys_of)
        return rows[is_confident]


@dataclasses.dataclass(frozen=True)
class ClassCap:
    """The rules of a second join, for `max_per_class`: only then is it known which rows of a class are the best."""

    def reads(self, stream: Stream) -> bool:
        return stream.kind in (PART, DROPPED)

    def overview(self, staged: Staged) -> dict[int, int]:
        return deciding.least_ranks(staged.tally)

    def apply(self, bucket: Bucket, least_ranks: Mapping[int, int]) -> dict[Stream, np.ndarray]:
        made = {}
        for name, rows in bucket.of_kind(PART).items():
            source = name.partition(".")[0]
            is_within = deciding.cap(bucket.tally, name, rows, least_ranks, _keys_of(bucket, source))
            bucket.drop(source, rows[~is_within], OVER_CLASS_CAP, is_for_training=True)
            made[Stream(PART, name)] = rows[is_within]
        return made


def _keys_of(bucket: Bucket, split: str) -> KeysOf:
    return functools.partial(bucket.keys_of, Stream(ROWS, split))


def _matches(rows: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ours, theirs = pointers.find(rows, table)
    return ours, table[theirs]


def take_predictions(rows: np.ndarray, ours: np.ndarray, predictions: np.ndarray, keys_of: KeysOf) -> None:
    """Gives the rows at `ours` the table's entries `predictions`."""
    for name in {"prediction", *deciding.PSEUDO_COLUMNS}.intersection(predictions.dtype.names or ()):
        rows[name][ours] = predictions[name]
    known = rows["confidence"][ours]
    has_other_confidence = (known != predictions["confidence"]) & ~np.isnan(known)
    conflicts = (rows["prediction"][ours] != predictions["prediction"]) | has_other_confidence
    if conflicts.any():
        key = keys_of(rows[ours[conflicts][:1]])[0]
        raise InputError(f"Duplicate key {key!r} in the prediction table, with different values. Keep one row.")
