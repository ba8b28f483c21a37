"""Applies the label rules to an array of rows, and counts what they did. `build` and `label` both come here."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from beam_jobs.labels import rules
from beam_jobs.recipe.settings import PseudoLabels
from prebatch.errors import InputError, UsageError
from prebatch.format.columns import Column, Spec
from prebatch.writer.census import Tally
from prebatch.writer.pointers import NO_LABEL

LOW_CONFIDENCE = "low_confidence"
OVER_CLASS_CAP = "over_class_cap"
TOP_LABELS, TOP_SCORES = "top_labels", "top_scores"
PSEUDO_COLUMNS = "is_pseudo", "confidence", TOP_LABELS, TOP_SCORES

THRESHOLDS = 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
_DROPPED_SHOWN = 8
_FIGURES = "pseudo", "scored", "correct", "kept_scored", "kept_correct"


def has_class_numbers(columns: Spec) -> bool:
    label = columns.get("label")
    return bool(label and not label.shape and not label.codec and "int" in label.dtype)


def require_class_numbers(columns: Spec, split: str) -> None:
    if has_class_numbers(columns):
        return
    label = columns.get("label")
    advice = (
        "If a row has one class, build it with the `table` recipe and --set one_hot=false."
        if label
        else "Give each row the label -1. In the `table` recipe, list the classes in `labels`, and "
        "--set keep_unlabelled=true --set one_hot=false."
    )
    raise UsageError(f"Labelling needs one integer `label` a row, but in {split} it is {label or 'absent'}. {advice}")


def soft_fields(origin: PseudoLabels | None) -> list[Any]:
    count = origin and origin.top_k
    return [(TOP_LABELS, "<i4", (count,)), (TOP_SCORES, "<f4", (count,))] if count else []


def predicted_fields(origin: PseudoLabels | None) -> list[Any]:
    """What a teacher says of a row."""
    return [("prediction", "<i4"), ("confidence", "<f4"), *soft_fields(origin)]


def fields(origin: PseudoLabels | None) -> list[Any]:
    """What a row needs here, besides its hashes and its true `label`."""
    return [*predicted_fields(origin), ("is_labelled", "?"), ("is_pseudo", "?")]


def columns(origin: PseudoLabels | None) -> Spec:
    """The fields that become columns."""
    pseudo = {"is_pseudo": Column("bool"), "confidence": Column("float32")} if origin else {}
    soft = {name: Column(np.dtype(code).name, shape) for name, code, shape in soft_fields(origin)}
    return {"label": Column("int32"), **pseudo, **soft}


def covered(own: Container[str], origin: PseudoLabels | None) -> list[str]:
    """Warnings for the user's own columns that are named like those of the predictions."""
    text = "The rows' own column {!r} is replaced by that of the predictions. To keep it, store it under another name."
    return [text.format(name) for name in columns(origin) if name != "label" and name in own]


def has_usable_label(rows: np.ndarray) -> np.ndarray:
    """Which rows keep their true label, once `is_labelled` is set."""
    return rows["is_labelled"] & (rows["label"] != NO_LABEL)


def keep_true(rows: np.ndarray) -> None:
    """For rows that are not relabelled, such as an evaluation split's."""
    rows["confidence"] = 1
    _make_certain(rows, np.ones(len(rows), bool))


def relabel(rows: np.ndarray, origin: PseudoLabels | None, key_of: Callable[[np.ndarray], str]) -> None:
    """Replaces each true label that is not usable. `key_of` gives the key of the first of some rows."""
    usable = has_usable_label(rows)
    if origin and len(lacking := rows[~usable & (rows["prediction"] == NO_LABEL)]):
        raise InputError(
            f"{origin.table or 'The input'} has no prediction for {key_of(lacking)!r}"
            f"{' and others' if len(lacking) > 1 else ''}. Every training row that is not `labelled` needs one."
        )
    if origin and origin.selects and np.isnan(rows["confidence"][~usable]).any():
        raise UsageError("min_confidence and max_per_class need a confidence, which these predictions lack.")
    truth = rows["label"].copy()
    rows["label"], rows["is_pseudo"], rows["confidence"] = rules.resolve(
        truth, usable, rows["prediction"], rows["confidence"]
    )
    _make_certain(rows, usable)
    # From here on `prediction` only scores the teacher: 1 where it was right, 0 where wrong, -1 where unknown.
    rows["prediction"] = np.where(
        (truth != NO_LABEL) & (rows["prediction"] != NO_LABEL), rows["prediction"] == truth, -1
    )


def score(tally: Tally, name: str, rows: np.ndarray) -> None:
    """Before `relabel`: how many predictions each threshold would keep, and how many of those are right."""
    is_scored = (rows["label"] != NO_LABEL) & (rows["prediction"] != NO_LABEL)
    is_correct = is_scored & (rows["label"] == rows["prediction"])
    tally.counts[name, "scored"] += int(is_scored.sum())
    tally.counts[name, "correct"] += int(is_correct.sum())
    confidence = np.ascontiguousarray(rows["confidence"])
    for what, which in (("kept", ~has_usable_label(rows)), ("scored", is_scored), ("correct", is_correct)):
        values = confidence[which]
        for threshold in THRESHOLDS:
            tally.counts[name, what, threshold] += int(rules.is_confident(values, threshold).sum())


def confident(rows: np.ndarray, origin: PseudoLabels | None) -> np.ndarray:
    if origin and origin.min_confidence is not None:
        return rules.is_confident(rows["confidence"], origin.min_confidence)
    return np.ones(len(rows), bool)


def note_merits(tally: Tally, rows: np.ndarray, cap: int) -> None:
    pseudo = rows[rows["is_pseudo"]]
    pseudo = pseudo[np.argsort(pseudo["label"])]
    classes, starts = np.unique(pseudo["label"], return_index=True)
    merits = np.split(rules.merit(pseudo["confidence"], pseudo["hash"]), starts[1:])
    for label, of_class in zip(classes.tolist(), merits, strict=False):
        tally.keep_highest((OVER_CLASS_CAP, label), cap, of_class)


def least_merits(tally: Tally) -> dict[int, int]:
    """What a row of each class needs, once the merits of all rows are noted."""
    return {key[1]: int(best[0]) for key, (_, best) in tally.highest.items() if key[0] == OVER_CLASS_CAP}


def within_cap(rows: np.ndarray, least_merit: Mapping[int, int]) -> np.ndarray:
    classes, inverse = np.unique(rows["label"], return_inverse=True)
    least = np.array([least_merit.get(label, 0) for label in classes.tolist()], np.uint64)[inverse]
    return ~rows["is_pseudo"] | (rules.merit(rows["confidence"], rows["hash"]) >= least)


def count_kept(tally: Tally, name: str, rows: np.ndarray) -> None:
    scores = rows["prediction"][rows["is_pseudo"]]
    tally.counts[name, "pseudo"] += len(scores)
    tally.counts[name, "kept_scored"] += int((scores >= 0).sum())
    tally.counts[name, "kept_correct"] += int((scores == 1).sum())


def count_dropped(
    tally: Tally, name: str, why: str, rows: np.ndarray, keys_of: Callable[[np.ndarray], list[str]]
) -> None:
    """Also notes the few that came closest to being kept."""
    tally.counts[name, why] += len(rows)
    if len(rows):
        best = rows[np.argsort(rules.merit(rows["confidence"], rows["hash"]))[-_DROPPED_SHOWN:]]
        places = best["place"].tolist() if "place" in (best.dtype.names or ()) else [None] * len(best)
        for found in zip(best["confidence"].tolist(), keys_of(best), best["label"].tolist(), places, strict=True):
            tally.counts[name, "dropped", why, *found] = 1


def figures(tally: Tally, names: Sequence[str]) -> dict[str, Any]:
    """For the manifest, about a split that is made of the rows which were counted under these names."""
    found: dict[str, Any] = {what: tally.sum(names, what) for what in _FIGURES}
    curve = [
        {"threshold": threshold, **{what: tally.sum(names, what, threshold) for what in ("kept", "scored", "correct")}}
        for threshold in THRESHOLDS
    ]
    if curve[0]["kept"]:
        found["thresholds"] = curve
    if dropped := _dropped(tally.counts, names):
        found["dropped"] = dropped
    return found


def _dropped(counted: Iterable[tuple[Any, ...]], names: Sequence[str]) -> list[dict[str, Any]]:
    noted = [key for key in counted if key[0] in names and key[1:2] == ("dropped",)]
    return [
        {"key": key, "label": label, "confidence": confidence, "reason": why}
        | ({} if place is None else {"segment": names.index(name), "row": place})
        for name, _, why, confidence, key, label, place in sorted(noted, key=lambda one: one[3:5], reverse=True)
    ][:_DROPPED_SHOWN]


def _make_certain(rows: np.ndarray, which: np.ndarray) -> None:
    """A true label is a soft label with all its weight on one class."""
    if TOP_LABELS in (rows.dtype.names or ()):
        rows[TOP_LABELS][which], rows[TOP_SCORES][which] = NO_LABEL, 0
        rows[TOP_LABELS][which, 0], rows[TOP_SCORES][which, 0] = rows["label"][which], rows["label"][which] != NO_LABEL
