"""Decides, from pointers alone, which rows each part holds and with which label."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from beam_jobs.labels import rules
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import Recipe
from beam_jobs.recipe.splits import Part
from beam_jobs.source import CONFIDENCE, LABELLED
from beam_jobs.source import PREDICTION as PREDICTED
from prebatch.errors import InputError, UsageError
from prebatch.format.columns import Column, Spec
from prebatch.writer import pointers
from prebatch.writer.census import Staged, Tally
from prebatch.writer.joins import Bucket
from prebatch.writer.pointers import HASHES, NO_LABEL
from prebatch.writer.runs import DROPPED, PART, ROWS, Stream

LOW_CONFIDENCE = "low_confidence"
OVER_CLASS_CAP = "over_class_cap"

# Kinds of streams, and their entries.
PREDICTIONS = "predictions"
LISTS = ("subset", "labelled")
PREDICTION = np.dtype([*HASHES, ("label", "<i4"), ("confidence", "<f4")])
LISTED = np.dtype([*HASHES, ("line", "<u4")])  # A key's place in the list.
LABEL_POINTER = np.dtype(
    [*pointers.POINTER.descr, ("prediction", "<i4"), ("confidence", "<f4"), ("is_labelled", "?"), ("is_pseudo", "?")]
)

_NAMES_SHOWN = 3
_STEERING = {PREDICTED: "prediction", CONFIDENCE: "confidence", LABELLED: "is_labelled"}


def pointer_kind(recipe: Recipe) -> np.dtype:
    return LABEL_POINTER if splits.relabels(recipe) else pointers.POINTER


def with_pointers(batch: pa.RecordBatch, recipe: Recipe) -> tuple[pa.RecordBatch, np.ndarray]:
    """Moves what steers labelling out of the rows and into their pointers."""
    steering = [name for name in _STEERING if name in batch.schema.names]
    rows = batch.drop_columns(steering) if steering else batch
    found = pointers.of_rows(rows, recipe.seed, pointer_kind(recipe))
    if splits.relabels(recipe):
        found["prediction"], found["confidence"] = NO_LABEL, np.nan
        for name in steering:
            found[_STEERING[name]] = batch[name].to_numpy(zero_copy_only=False)
    return rows, found


def label_columns(recipe: Recipe, staged: Spec) -> Spec:
    """The stored columns that come from the pointers. A hidden true label stays behind in staging."""
    if not splits.relabels(recipe) or not (label := staged.get("label")) or label.shape:
        return {}
    pseudo = {"is_pseudo": Column("bool"), "confidence": Column("float32")} if recipe.pseudo_labels else {}
    return {"label": Column("int32"), **pseudo}


def has_usable_label(rows: np.ndarray) -> np.ndarray:
    """Which rows keep their true label, once `is_labelled` is set. The teacher skips exactly these."""
    return rows["is_labelled"] & (rows["label"] != NO_LABEL)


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

    def facts(self, staged: Staged) -> dict[str, list[Part]]:
        return splits.arrange(self.recipe, staged.census.splits)

    def apply(self, bucket: Bucket, arranged: dict[str, list[Part]]) -> dict[Stream, np.ndarray]:
        recipe, origin, by_split = self.recipe, self.recipe.pseudo_labels, bucket.of_kind(ROWS)
        for name, parts in arranged.items():
            if not parts[0].labelled_only:
                bucket.refuse_duplicates(name, [part.source for part in parts])
        if splits.relabels(recipe) and (recipe.labelled or not (origin and origin.label_key)):
            for rows in by_split.values():
                rows["is_labelled"] = splits.is_labelled_by_default(recipe)
        for table in bucket.of_kind(PREDICTIONS).values():
            for split in splits.trained_on(recipe) & by_split.keys():
                _join_predictions(bucket, split, by_split[split], table)
        for name in LISTS:
            for listed in bucket.of_kind(name).values():
                self._join_list(bucket, name, listed)

        parts = [part for part in splits.parts_of(arranged) if part.source in by_split]
        made = {Stream(PART, part.name): self._label(bucket, part, by_split[part.source]) for part in parts}
        if origin and origin.max_per_class:
            _note_merits(bucket.tally, made, origin.max_per_class)
        elif origin:
            _count_kept(bucket.tally, made)
        return made

    def _join_list(self, bucket: Bucket, name: str, listed: np.ndarray) -> None:
        applies_to = (name == "subset" and self.recipe.subset_splits) or splits.trained_on(self.recipe)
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

    def _label(self, bucket: Bucket, part: Part, rows: np.ndarray) -> np.ndarray:
        bucket.refuse_unknown_classes(part.source, rows, self.classes)
        if not splits.relabels(self.recipe):
            return rows
        bucket.refuse_unknown_classes(part.source, rows, self.classes, "prediction")
        truth, rows, origin, counts = rows["label"], rows.copy(), self.recipe.pseudo_labels, bucket.tally.counts
        if not part.relabelled:
            rows["confidence"] = 1
            return rows

        usable = has_usable_label(rows)
        if origin and len(lacking := rows[~usable & (rows["prediction"] == NO_LABEL)]):
            raise InputError(
                f"{origin.table or 'The input'} has no prediction for {bucket.key_of(part.source, lacking)!r}"
                f"{' and others' if len(lacking) > 1 else ''}. Every training row that is not `labelled` needs one."
            )
        if origin and origin.selects and np.isnan(rows["confidence"][~usable]).any():
            raise UsageError("min_confidence and max_per_class need a confidence, which these predictions lack.")
        rows["label"], rows["is_pseudo"], rows["confidence"] = rules.resolve(
            truth, usable, rows["prediction"], rows["confidence"]
        )
        if part.labelled_only:
            return rows[usable]

        # From here on `prediction` only scores the teacher: 1 where it was right, 0 where wrong, -1 where unknown.
        is_scored = (truth != NO_LABEL) & (rows["prediction"] != NO_LABEL)
        rows["prediction"] = np.where(is_scored, rows["prediction"] == truth, -1)
        counts[part.name, "scored"] += int(is_scored.sum())
        counts[part.name, "correct"] += int((rows["prediction"] == 1).sum())
        if origin and origin.min_confidence is not None:
            kept = rules.is_confident(rows["confidence"], origin.min_confidence)
            counts[part.name, LOW_CONFIDENCE] += int((~kept).sum())
            rows = rows[kept]
        return rows


@dataclasses.dataclass(frozen=True)
class ClassCap:
    """The rules of a second join, for `max_per_class`: only then is it known which rows of a class are the best."""

    def reads(self, stream: Stream) -> bool:
        return stream.kind == PART

    def facts(self, staged: Staged) -> dict[int, int]:
        """The least merit that a row of each class needs."""
        return {key[1]: int(best[0]) for key, (_, best) in staged.tally.highest.items() if key[0] == OVER_CLASS_CAP}

    def apply(self, bucket: Bucket, least_merit: Mapping[int, int]) -> dict[Stream, np.ndarray]:
        made = {}
        for stream, rows in bucket.entries.items():
            classes, inverse = np.unique(rows["label"], return_inverse=True)
            least = np.array([least_merit.get(label, 0) for label in classes.tolist()], np.uint64)[inverse]
            made[stream] = rows[~rows["is_pseudo"] | (rules.merit(rows["confidence"], rows["hash"]) >= least)]
            bucket.tally.counts[stream.name, OVER_CLASS_CAP] += len(rows) - len(made[stream])
        _count_kept(bucket.tally, made)
        return made


def _join_predictions(bucket: Bucket, split: str, rows: np.ndarray, table: np.ndarray) -> None:
    ours, theirs = pointers.find(rows, table)
    label, confidence = table["label"][theirs], table["confidence"][theirs]
    rows["prediction"][ours], rows["confidence"][ours] = label, confidence
    known = rows["confidence"][ours]
    if (conflicts := (rows["prediction"][ours] != label) | ((known != confidence) & ~np.isnan(known))).any():
        key = bucket.key_of(split, rows[ours[conflicts]])
        raise InputError(f"Duplicate key {key!r} in the prediction table, with different values. Keep one row.")


def _note_merits(tally: Tally, parts: Mapping[Stream, np.ndarray], cap: int) -> None:
    for rows in parts.values():
        pseudo = rows[rows["is_pseudo"]]
        pseudo = pseudo[np.argsort(pseudo["label"])]
        classes, starts = np.unique(pseudo["label"], return_index=True)
        merits = np.split(rules.merit(pseudo["confidence"], pseudo["hash"]), starts[1:])
        for label, of_class in zip(classes.tolist(), merits, strict=False):
            tally.keep_highest((OVER_CLASS_CAP, label), cap, of_class)


def _count_kept(tally: Tally, parts: Mapping[Stream, np.ndarray]) -> None:
    for stream, rows in parts.items():
        scores = rows["prediction"][rows["is_pseudo"]]
        tally.counts[stream.name, "pseudo"] += len(scores)
        tally.counts[stream.name, "kept_scored"] += int((scores >= 0).sum())
        tally.counts[stream.name, "kept_correct"] += int((scores == 1).sum())
