"""From a teacher's scores, which are logits or probabilities, to the probability of each class."""

import threading

import numpy as np

from beam_jobs.recipe.settings import PseudoLabels
from prebatch.errors import UsageError

LOGITS, PROBABILITIES = "logits", "probabilities"

_TOLERANCE = 0.02  # For 16-bit floats.


class ScoreReader:
    """Reads all of one teacher's scores in one way, which `settings.scores` or else the first of them decide.

    >>> ScoreReader(PseudoLabels(teacher="models:load")).shares(np.array([[[0.99, 0.2]]]))
    array([[0.99, 0.2 ]])
    """

    def __init__(self, settings: PseudoLabels) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self.kind: str | None = None if settings.scores == "auto" else settings.scores
        self._sums_to_one = True

    def probe(self, scores: np.ndarray) -> None:
        """Takes note of `scores` that label no row. They can prove that the teacher gives logits, and no more."""
        if self.kind is None and _is_outside(scores):
            self.kind = LOGITS

    def shares(self, scores: np.ndarray) -> np.ndarray:
        """From `scores` of [rows, views, classes] to [rows, classes], without a background class."""
        with self._lock:
            self._settle(scores)
        scores = scores[..., int(self._settings.background_class) :]
        if self.kind == LOGITS:
            return _softmax(scores.mean(axis=1, dtype=np.float64))
        if self._sums_to_one:  # The logarithm is the logit, up to a constant for each row.
            logits = np.log(np.maximum(scores, np.finfo(np.float32).tiny))
            return _softmax(logits.mean(axis=1, dtype=np.float64))
        return scores.mean(axis=1, dtype=np.float64)  # A sigmoid's would change by being scaled to a sum of 1.

    def _settle(self, scores: np.ndarray) -> None:
        is_outside = _is_outside(scores)
        if self.kind is None:
            self.kind = LOGITS if is_outside else PROBABILITIES
        if self.kind == PROBABILITIES and is_outside:
            earlier = ", though its first scores all lay within" if self._settings.scores == "auto" else ""
            raise UsageError(
                f"The teacher {self._settings.teacher} gives scores outside 0 to 1, which are no probabilities"
                f"{earlier}. Set pseudo_labels.scores=logits."
            )
        if not np.allclose(scores.sum(axis=-1), 1, atol=_TOLERANCE):
            self._sums_to_one = False


def _is_outside(scores: np.ndarray) -> bool:
    return bool(((scores < 0) | (scores > 1 + _TOLERANCE)).any())


def _softmax(logits: np.ndarray) -> np.ndarray:
    """NaN for a row whose greatest logit is not finite."""
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)
