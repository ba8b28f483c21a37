"""Select: decides, from pointers alone, which rows each part holds and with which label."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from beam_jobs.labels import rules
from beam_jobs.labels.rules import NO_LABEL
from beam_jobs.recipe import splits
from beam_jobs.recipe.splits import Part
from beam_jobs.steps import ledgers, pointers
from beam_jobs.steps.job import Job
from beam_jobs.steps.ledgers import Census
from beam_jobs.steps.scatter import LISTS, PREDICTIONS, ROWS, Parcel
from prebatch.errors import InputError, UsageError

LOW_CONFIDENCE = "low_confidence"
OVER_CLASS_CAP = "over_class_cap"
NAMES_SHOWN = 3


@dataclasses.dataclass
class Bucket:
    """One slice of the hash range."""

    number: int
    parts: dict[Part, np.ndarray]  # Pointers in shuffle order.
    counts: collections.Counter[tuple[str, str]]  # By (part or list, what was counted).
    unmatched: dict[str, list[int]]  # For each list, the lines of a few keys that no row has.


def join(group: tuple[int, Iterable[Parcel]], job: Job, census: Census) -> Iterator[Bucket]:
    """Refuses duplicate keys, and gives each row its label."""
    number, parcels = group
    gathered = collections.defaultdict(list)
    for parcel in parcels:
        if parcel.kind == ROWS:
            gathered[parcel.split].append(parcel.entries)
    empty = np.zeros(0, pointers.POINTER)
    by_split = {split: pointers.in_order(np.concatenate([empty, *gathered[split]])) for split in census.splits}
    arranged = splits.arrange(job.recipe, census.splits)
    for name, parts in arranged.items():
        if not parts[0].labelled_only:
            _refuse_duplicates(job, name, [by_split[part.source] for part in parts])

    bucket = Bucket(number, {}, collections.Counter(), {name: [] for name in LISTS})
    origin = job.recipe.pseudo_labels
    if job.recipe.labelled or not (origin and origin.label_key):
        for rows in by_split.values():
            rows["is_labelled"] = splits.is_labelled_by_default(job.recipe)
    for parcel in parcels:  # A second pass, so that a table far larger than the dataset is never held.
        if parcel.kind == PREDICTIONS:
            for split in splits.trained_on(job.recipe) & by_split.keys():
                _join_predictions(job, by_split[split], parcel.entries)
        elif parcel.kind in LISTS:
            _join_list(job, by_split, parcel, bucket)

    for part in splits.parts_of(arranged):
        rows = by_split[part.source]
        bucket.parts[part] = _label(job, part, rows[rows["length"] > 0], bucket.counts)
    yield bucket


def merits_by_class(bucket: Bucket) -> Iterator[tuple[int, np.ndarray]]:
    rows = np.concatenate([rows[rows["is_pseudo"]] for rows in bucket.parts.values()])
    rows = rows[np.argsort(rows["label"])]
    classes, starts = np.unique(rows["label"], return_index=True)
    return zip(classes.tolist(), np.split(rules.merit(rows["confidence"], rows["hash"]), starts[1:]), strict=False)


def best_merits(arrays: Iterable[np.ndarray], cap: int) -> np.ndarray:
    """The `cap` highest, rising."""
    return np.sort(np.concatenate([np.zeros(0, np.uint64), *arrays]))[-cap:]


def apply_cap(bucket: Bucket, job: Job, least_merit: Mapping[int, int]) -> Iterator[Bucket]:
    counts, parts = bucket.counts.copy(), {}
    for part, rows in bucket.parts.items():
        classes, inverse = np.unique(rows["label"], return_inverse=True)
        least = np.array([least_merit.get(label, 0) for label in classes.tolist()], np.uint64)[inverse]
        parts[part] = rows[~rows["is_pseudo"] | (rules.merit(rows["confidence"], rows["hash"]) >= least)]
        counts[part.name, OVER_CLASS_CAP] += len(rows) - len(parts[part])
    yield dataclasses.replace(bucket, parts=parts, counts=counts)


def _refuse_duplicates(job: Job, split: str, members: list[np.ndarray]) -> None:
    rows = members[0] if len(members) == 1 else pointers.in_order(np.concatenate(members))
    repeats = np.flatnonzero((rows["hash"][1:] == rows["hash"][:-1]) & (rows["check"][1:] == rows["check"][:-1]))
    if len(repeats):
        raise InputError(
            f"Duplicate key {ledgers.key_of(job, rows[repeats[0]])!r} in split {split}. Keys must be unique: "
            "look for a file or record that the input holds twice."
        )


def _join_predictions(job: Job, rows: np.ndarray, table: np.ndarray) -> None:
    ours, theirs = pointers.find(rows, table)
    label, confidence = table["label"][theirs], table["confidence"][theirs]

    def differs() -> np.ndarray:
        known = rows["confidence"][ours]
        return (rows["prediction"][ours] != label) | ((known != confidence) & ~np.isnan(known))

    conflicts = (rows["prediction"][ours] != NO_LABEL) & differs()
    rows["prediction"][ours], rows["confidence"][ours] = label, confidence
    if (conflicts := conflicts | differs()).any():
        key = ledgers.key_of(job, rows[ours[conflicts][0]])
        raise InputError(f"Duplicate key {key!r} in the prediction table, with different values. Keep one row.")


def _join_list(job: Job, by_split: dict[str, np.ndarray], parcel: Parcel, bucket: Bucket) -> None:
    applies_to = (parcel.kind == "subset" and job.recipe.subset_splits) or splits.trained_on(job.recipe)
    matched = np.zeros(len(parcel.entries), bool)
    for split in by_split.keys() & applies_to:
        ours, theirs = pointers.find(by_split[split], parcel.entries)
        matched[theirs] = True
        if parcel.kind == "labelled":
            by_split[split]["is_labelled"][ours] = True
    bucket.counts[parcel.kind, "matched"] += int(matched.sum())
    bucket.counts[parcel.kind, "unmatched"] += int((~matched).sum())
    lines = bucket.unmatched[parcel.kind] + parcel.entries["line"][~matched].tolist()
    bucket.unmatched[parcel.kind] = sorted(lines)[:NAMES_SHOWN]


def _label(job: Job, part: Part, rows: np.ndarray, counts: collections.Counter[tuple[str, str]]) -> np.ndarray:
    """Changes `rows`, which are the part's own copy."""
    truth, origin = rows["label"].copy(), job.recipe.pseudo_labels
    for field in ("label", "prediction") if job.classes else ():
        if len(wrong := rows[(rows[field] < NO_LABEL) | (rows[field] >= len(job.classes or ()))]):
            raise InputError(
                f"{ledgers.key_of(job, wrong[0])} has the {field} {wrong[0][field]}, but there are "
                f"{len(job.classes or ()):,} classes, numbered from 0."
            )
    if not part.relabelled:
        rows["confidence"] = 1
        return rows

    usable = pointers.has_usable_label(rows)
    if origin and len(lacking := rows[~usable & (rows["prediction"] == NO_LABEL)]):
        raise InputError(
            f"{origin.table or 'The input'} has no prediction for {ledgers.key_of(job, lacking[0])!r}"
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
