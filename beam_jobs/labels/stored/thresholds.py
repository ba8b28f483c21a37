"""Hides the model-labelled rows that a threshold or a class cap leaves out, and counts the labels of the others."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_jobs.labels import deciding
from beam_jobs.labels.deciding import LOW_CONFIDENCE, OVER_CLASS_CAP
from beam_jobs.labels.stored import overlays
from beam_jobs.labels.stored import rows as stored_rows
from beam_jobs.labels.stored.rules import LabelRules
from prebatch.table.commit import Change
from prebatch.table.state import Purpose, RowSet
from prebatch.writer.accounts import Tally
from prebatch.writer.pointers import NO_LABEL

REASONS = LOW_CONFIDENCE, OVER_CLASS_CAP

_CLASS, _TRUE_CLASS = "class", "true class"


class LabelFigures:
    """Making it applies the rules. It then has the figures of the rows that stay."""

    def __init__(self, change: Change, rules: LabelRules) -> None:
        self._change = change
        self._rules = rules
        self._tally = Tally()
        self._names = {row_set: str(number) for number, row_set in enumerate(change.state.stored)}
        self.has_true_label: dict[RowSet, np.ndarray] = {}  # Of the visible rows, those that show their true label.
        least_ranks = self._least_ranks()
        for row_set in self._names:
            self._apply(row_set, least_ranks)

    def of_split(self, row_sets: Sequence[RowSet], segments: int, is_training: bool) -> dict[str, Any]:
        """The split's `labels`. Its first row sets are its `segments`."""
        names = [self._names[row_set] for row_set in row_sets]
        labels = self._class_counts(names, _CLASS)
        if self._rules.pseudo and is_training:
            labels |= deciding.figures(self._tally, names)
            for row in labels.get("dropped", ()):
                if row["segment"] >= segments:
                    del row["segment"], row["row"]
        return labels

    def of_twin(self, row_sets: Sequence[RowSet]) -> dict[str, Any]:
        """The same for a split of only the rows with a true label."""
        return self._class_counts([self._names[row_set] for row_set in row_sets], _TRUE_CLASS)

    def _class_counts(self, names: list[str], kind: str) -> dict[str, Any]:
        counts = [self._tally.sum(names, kind, label) for label in range(len(self._change.classes or ()))]
        return {"class_counts": counts, "unlabelled": self._tally.sum(names, kind, NO_LABEL)} if any(counts) else {}

    def _candidates(self, row_set: RowSet) -> Iterator[np.ndarray]:
        """The rows that nothing else hides."""
        paths = [path for reason, path in row_set.hidden.items() if reason not in REASONS]
        is_hidden = self._change.files.any_of(row_set, paths)
        return (rows[~is_hidden[rows["place"]]] for rows in stored_rows.of(self._change, row_set, self._rules))

    def _least_ranks(self) -> dict[int, int]:
        pseudo = self._rules.pseudo
        tally = Tally()
        if pseudo and pseudo.max_per_class:
            for row_set in stored_rows.training(self._change):
                for rows in self._candidates(row_set):
                    deciding.decide(tally, "", rows, pseudo, functools.partial(overlays.keys_of, self._change, row_set))
        return deciding.least_ranks(tally)

    def _apply(self, row_set: RowSet, least_ranks: Mapping[int, int]) -> None:
        name = self._names[row_set]
        pseudo = self._rules.pseudo
        keys_of = functools.partial(overlays.keys_of, self._change, row_set)
        is_unsure, is_over_cap, is_true = np.zeros((3, row_set.rows), bool)
        for rows in self._candidates(row_set):
            true_rows = rows[deciding.has_usable_label(rows)]
            is_true[true_rows["place"]] = True
            self._count(name, _TRUE_CLASS, true_rows)
            if row_set.purpose == Purpose.TRAINING and self._rules.apply:
                is_confident = deciding.decide(self._tally, name, rows, pseudo, keys_of)
                is_unsure[rows["place"][~is_confident]] = True
                rows = rows[is_confident]
                is_within = deciding.cap(self._tally, name, rows, least_ranks, keys_of)
                is_over_cap[rows["place"][~is_within]] = True
                rows = rows[is_within]
            self._count(name, _CLASS, rows)
        self.has_true_label[row_set] = is_true
        self._change.files.set_bits(row_set.hidden, LOW_CONFIDENCE, is_unsure)
        self._change.files.set_bits(row_set.hidden, OVER_CLASS_CAP, is_over_cap)

    def _count(self, name: str, kind: str, rows: np.ndarray) -> None:
        if self._change.classes:
            for label, count in zip(*np.unique(rows["label"], return_counts=True), strict=True):
                self._tally.counts[name, kind, int(label)] += int(count)


def with_earlier_scores(labels: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """A build scores its teacher on true labels that it does not store, so its figures are all that there will be."""
    if labels.get("scored") != 0 or not earlier.get("scored"):
        return dict(labels)
    old = {row["threshold"]: row for row in earlier.get("thresholds", [])}
    curve = [{**old.get(row["threshold"], row), "kept": row["kept"]} for row in labels.get("thresholds", [])]
    return {**labels, "scored": earlier["scored"], "correct": earlier["correct"], "thresholds": curve}
