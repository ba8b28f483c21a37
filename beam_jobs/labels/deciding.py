"""Applies the label rules to an array of rows, and counts what they did. `build` and `label` both come here."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from beam_jobs.labels import rules
from beam_jobs.recipe.settings import PseudoLabels
from prebatch.errors import InputError, UsageError
from prebatch.format.columns import Column, Spec
from prebatch.writer.accounts import Tally
from prebatch.writer.pointers import NO_LABEL

LOW_CONFIDENCE = "low_confidence"
OVER_CLASS_CAP = "over_class_cap"
TOP_LABELS, TOP_SCORES = "top_labels", "top_scores"
PSEUDO_COLUMNS = "is_pseudo", "confidence", TOP_LABELS, TOP_SCORES

THRESHOLDS = 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
KeysOf = Callable[[np.ndarray], list[str]]  # From some rows to their keys.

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


def soft_fields(pseudo: PseudoLabels | None) -> list[Any]:
    count = pseudo and pseudo.top_k
    return [(TOP_LABELS, "<i4", (count,)), (TOP_SCORES, "<f4", (count,))] if count else []


def predicted_fields(pseudo: PseudoLabels | None) -> list[Any]:
    """What a teacher says of a row."""
    return [("prediction", "<i4"), ("confidence", "<f4"), *soft_fields(pseudo)]


def fields(pseudo: PseudoLabels | None) -> list[Any]:
    """What a row needs here, besides its hashes and its true `label`."""
    return [*predicted_fields(pseudo), ("is_labelled", "?"), ("is_pseudo", "?")]


def columns(pseudo: PseudoLabels | None) -> Spec:
    """The fields that become columns."""
    marks = {"is_pseudo": Column("bool"), "confidence": Column("float32")} if pseudo else {}
    soft = {name: Column(np.dtype(code).name, shape) for name, code, shape in soft_fields(pseudo)}
    return {"label": Column("int32"), **marks, **soft}


def covered(own: Container[str], pseudo: PseudoLabels | None) -> list[str]:
    """The user's `own` columns that are named like those of the predictions."""
    return [name for name in columns(pseudo) if name != "label" and name in own]


def has_usable_label(rows: np.ndarray) -> np.ndarray:
    """Which rows keep their true label, once `is_labelled` is set."""
    return rows["is_labelled"] & (rows["label"] != NO_LABEL)


def keep_true(rows: np.ndarray) -> None:
    """For rows that are not relabelled, such as an evaluation split's."""
    rows["confidence"] = 1
    _make_certain(rows, np.ones(len(rows), bool))


def decide(tally: Tally, name: str, rows: np.ndarray, pseudo: PseudoLabels | None, keys_of: KeysOf) -> np.ndarray:
    """The rules for training rows, up to the cap: scores the teacher, relabels, and gives which rows are confident.

    The rows are counted under `name`. Once all have been here, `least_ranks` has what `cap` needs.
    """
    _score(tally, name, rows)
    relabel(rows, pseudo, keys_of)
    is_confident = np.ones(len(rows), bool)
    if pseudo and pseudo.min_confidence is not None:
        is_confident = rules.is_confident(rows["confidence"], pseudo.min_confidence)
    _count_dropped(tally, name, LOW_CONFIDENCE, rows[~is_confident], keys_of)
    if pseudo and pseudo.max_per_class:
        _note_ranks(tally, rows[is_confident], pseudo.max_per_class)
    return is_confident


def cap(tally: Tally, name: str, rows: np.ndarray, least: Mapping[int, int], keys_of: KeysOf) -> np.ndarray:
    """The last rule: gives which of the confident rows are within their class's cap, and counts those as kept."""
    classes, inverse = np.unique(rows["label"], return_inverse=True)
    needed = np.array([least.get(label, 0) for label in classes.tolist()], np.uint64)[inverse]
    is_within = ~rows["is_pseudo"] | (rules.rank(rows["confidence"], rows["hash"]) >= needed)
    _count_dropped(tally, name, OVER_CLASS_CAP, rows[~is_within], keys_of)
    scores = rows["prediction"][is_within & rows["is_pseudo"]]
    tally.counts[name, "pseudo"] += len(scores)
    tally.counts[name, "kept_scored"] += int((scores >= 0).sum())
    tally.counts[name, "kept_correct"] += int((scores == 1).sum())
    return is_within


def relabel(rows: np.ndarray, pseudo: PseudoLabels | None, keys_of: KeysOf) -> None:
    """Replaces each true label that is not usable."""
    usable = has_usable_label(rows)
    if pseudo and len(lacking := rows[~usable & (rows["prediction"] == NO_LABEL)]):
        raise InputError(
            f"{pseudo.table or 'The input'} has no prediction for {keys_of(lacking[:1])[0]!r}"
            f"{' and others' if len(lacking) > 1 else ''}. Every training row that is not `labelled` needs one."
        )
    if pseudo and pseudo.selects and np.isnan(rows["confidence"][~usable]).any():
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


def _score(tally: Tally, name: str, rows: np.ndarray) -> None:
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


def _note_ranks(tally: Tally, rows: np.ndarray, most: int) -> None:
    predicted = rows[rows["is_pseudo"]]
    predicted = predicted[np.argsort(predicted["label"])]
    classes, starts = np.unique(predicted["label"], return_index=True)
    ranks = np.split(rules.rank(predicted["confidence"], predicted["hash"]), starts[1:])
    for label, of_class in zip(classes.tolist(), ranks, strict=False):
        tally.keep_highest((OVER_CLASS_CAP, label), most, of_class)


def least_ranks(tally: Tally) -> dict[int, int]:
    """What a row of each class needs to be within the cap."""
    return {key[1]: int(best[0]) for key, (_, best) in tally.highest.items() if key[0] == OVER_CLASS_CAP}


def _count_dropped(tally: Tally, name: str, why: str, rows: np.ndarray, keys_of: KeysOf) -> None:
    """Also notes the few that came closest to being kept."""
    tally.counts[name, why] += len(rows)
    if len(rows):
        best = rows[np.argsort(rules.rank(rows["confidence"], rows["hash"]))[-_DROPPED_SHOWN:]]
        places = best["place"].tolist() if "place" in (best.dtype.names or ()) else [None] * len(best)
        for dropped_row in zip(best["confidence"].tolist(), keys_of(best), best["label"].tolist(), places, strict=True):
            tally.counts[name, "dropped", why, *dropped_row] = 1


def figures(tally: Tally, names: Sequence[str]) -> dict[str, Any]:
    """For the manifest, about a split that is made of the rows which were counted under these names."""
    by_name: dict[str, Any] = {what: tally.sum(names, what) for what in _FIGURES}
    curve = [
        {"threshold": threshold, **{what: tally.sum(names, what, threshold) for what in ("kept", "scored", "correct")}}
        for threshold in THRESHOLDS
    ]
    if curve[0]["kept"]:
        by_name["thresholds"] = curve
    if dropped := _dropped(tally.counts, names):
        by_name["dropped"] = dropped
    return by_name


def _dropped(counted: Iterable[tuple[Any, ...]], names: Sequence[str]) -> list[dict[str, Any]]:
    noted = [key for key in counted if key[0] in names and key[1:2] == ("dropped",)]
    noted.sort(key=lambda one: one[3:5], reverse=True)  # By confidence, and then by key.
    shown = []
    for name, _, why, confidence, key, label, place in noted[:_DROPPED_SHOWN]:
        row = {"key": key, "label": label, "confidence": confidence, "reason": why}
        if place is not None:
            row |= {"segment": names.index(name), "row": place}
        shown.append(row)
    return shown


def _make_certain(rows: np.ndarray, which: np.ndarray) -> None:
    """A true label is a soft label with all its weight on one class."""
    if TOP_LABELS in (rows.dtype.names or ()):
        rows[TOP_LABELS][which] = NO_LABEL
        rows[TOP_SCORES][which] = 0
        labels = rows["label"][which]
        rows[TOP_LABELS][which, 0] = labels
        rows[TOP_SCORES][which, 0] = labels != NO_LABEL
