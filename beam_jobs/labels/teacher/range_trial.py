"""Tries a network that states no pixel range under the usual ones, since a wrong range gives wrong labels.

It never chooses a range. It only stops a command for which the default is not borne out.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from beam_jobs.labels.teacher.memory import CachedTeacher
from beam_jobs.labels.teacher.predicting import ModelPlan, Predict
from beam_jobs.recipe.settings import HUB, is_function
from prebatch.errors import UsageError
from prebatch.execute import Report
from prebatch.writer.pointers import NO_LABEL

PHOTOS = 128

# Each as its keys in `pseudo_labels`. The last two are torchvision's and Caffe's.
_OTHER_RANGES: list[dict[str, Any]] = [
    {"value_range": [0, 1]},
    {"value_range": [0, 255]},
    {"value_range": [0, 1], "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
    {"value_range": [0, 255], "mean": [123.68, 116.779, 103.939], "bgr": True},
]
_DEVIATIONS = 2.5  # By which another range must win a sign test.
_LEAST_LABELS = 8  # Fewer show nothing.
_WORKING_SHARE = 2 / 3  # Of the labels. A range that gets these right needs no such lead, if it never loses.
_LABELS_TO_SHOW_CHANCE = 64
_LEAST_KAPPA = 0.1  # Cohen's: 0 is chance, and 1 is every label right.


class TrialRows(NamedTuple):
    looked: list[Any]  # What `Teacher.look` gave.
    labels: np.ndarray  # The true ones, or `NO_LABEL`.


class Sampler(Protocol):
    def sample(self, planned: list[Any], model: CachedTeacher) -> TrialRows:
        """About `PHOTOS` rows of many classes, with true labels if there are any. `planned` has some of the tasks."""


class _TrialTask(NamedTuple):
    planned: list[Any]
    size: int = 1


def applies_to(model: ModelPlan) -> bool:
    """Whether the teacher may get the default range. Only loading it shows whether it states its own."""
    return not (model.pseudo.value_range or is_function(model.location) or model.location.startswith(HUB))


@dataclasses.dataclass(frozen=True)
class RangeTrial:
    """A phase before `predict`, with the same state. It has no task where nothing is left to predict."""

    predict: Predict
    sampler: Sampler
    has_passed: bool = False  # Whether the teacher has labelled rows of this dataset before.
    title = "Loading"
    runs_model = True

    def tasks(self, planned: list[Any]) -> list[_TrialTask]:
        if not self.predict.tasks(planned):
            return []
        return [_TrialTask(planned[:: math.ceil(len(planned) / PHOTOS)])]

    def run(self, task: _TrialTask, report: Report) -> None:
        model = self.predict.model.loaded()
        if model.teacher.description["normalisation_from"] != "default":
            return
        looked, labels = self.sampler.sample(task.planned, model)
        if looked:
            by_default, *by_others = (model.teacher.labels_under(keys, looked) for keys in ({}, *_OTHER_RANGES))
            judge(labels, by_default, by_others, self.has_passed)

    def finish(self, planned: list[Any], results: Iterable[None]) -> list[Any]:
        for _ in results:  # An executor may run the task only as its result is asked for.
            pass
        return planned


def judge(true: np.ndarray, by_default: np.ndarray, by_others: list[np.ndarray], has_passed: bool) -> None:
    """Each has a label for every photo of the sample; `by_others` under each of the other ranges."""
    start = "The teacher does not say what pixel values it expects"
    is_known = true != NO_LABEL
    default_is_right = (by_default == true)[is_known]
    are_right = [(other == true)[is_known] for other in by_others]
    best = int(np.argmax([is_right.sum() for is_right in are_right]))
    wins = int((are_right[best] & ~default_is_right).sum())
    losses = int((default_is_right & ~are_right[best]).sum())
    has_clear_lead = wins - losses > _DEVIATIONS * math.sqrt(wins + losses)
    is_never_worse = wins and not losses and are_right[best].mean() >= _WORKING_SHARE
    if has_clear_lead or is_never_worse:
        raise UsageError(
            f"{start}. Of {is_known.sum()} photos with a true label, it gets {default_is_right.sum()} right from "
            f"-1 to 1, but {are_right[best].sum()} with {_as_flags(_OTHER_RANGES[best])}. Set "
            "pseudo_labels.value_range to the range that it was trained on, with any mean and std."
        )
    # Predictions may have replaced the true labels by which it passed.
    if has_passed or all((other == by_default).all() for other in by_others):
        return
    if is_known.sum() < _LEAST_LABELS:
        doubt = "there are too few true labels to show which range is right"
    elif _is_at_chance(true[is_known], by_default[is_known]):
        doubt = "from -1 to 1 it gets no more true labels right than chance would"
    else:
        return
    raise UsageError(
        f"{start}, its labels depend on that, and {doubt}. Set pseudo_labels.value_range to the one that it was "
        "trained on, such as [-1, 1], [0, 1] or [0, 255], with any mean and std."
    )


def _is_at_chance(true: np.ndarray, predicted: np.ndarray) -> bool:
    """False where the labels are too few, or all of one class, to tell."""
    if len(true) < _LABELS_TO_SHOW_CHANCE or len(np.unique(true)) < 2:
        return False
    by_chance = np.equal.outer(true, predicted).mean()
    return bool((true == predicted).mean() - by_chance < _LEAST_KAPPA * (1 - by_chance))


def _as_flags(keys: Mapping[str, Any]) -> str:
    values = {key: str(value).lower().replace(" ", "") for key, value in keys.items()}
    return " ".join(f"--set 'pseudo_labels.{key}={value}'" for key, value in values.items())
