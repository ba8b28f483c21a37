"""From a teacher's classes to the dataset's."""

from collections.abc import Sequence

import numpy as np

from beam_jobs.recipe.settings import PseudoLabels
from prebatch.errors import UsageError, unknown


class ClassMap:
    def __init__(self, settings: PseudoLabels, classes: Sequence[str] | None) -> None:
        self._classes = classes
        self._given = settings.class_map
        numbers = {name: number for number, name in enumerate(classes or ())}
        pairs = enumerate(self._given) if isinstance(self._given, list) else (self._given or {}).items()
        self._targets = {int(theirs): self._number(ours, numbers) for theirs, ours in pairs if ours is not None}
        if self._given is not None and not self._targets:
            raise UsageError("pseudo_labels.class_map maps none of the teacher's classes.")

    def apply(self, shares: np.ndarray) -> np.ndarray:
        """Classes that map to the same one add up. The share of those that map to none is lost, not spread."""
        count = shares.shape[1]
        if self._given is None:
            if self._classes and count != len(self._classes):
                raise UsageError(
                    f"The teacher gives {count:,} classes, but the dataset has {len(self._classes):,}. "
                    "Set pseudo_labels.class_map to say which is which."
                )
            return shares
        listed = len(self._given) if isinstance(self._given, list) else max(max(self._targets) + 1, count)
        if listed != count:
            raise UsageError(f"pseudo_labels.class_map is for {listed:,} classes, but the teacher gives {count:,}.")
        mapped = np.zeros((len(self._classes or ()) or max(self._targets.values()) + 1, len(shares)))
        np.add.at(mapped, list(self._targets.values()), shares.T[list(self._targets)])
        return mapped.T

    def _number(self, ours: str | int, numbers: dict[str, int]) -> int:
        """A name counts before a number."""
        if str(ours) in numbers:
            return numbers[str(ours)]
        if str(ours).isdecimal() and int(ours) < (len(numbers) or 1 << 20):
            return int(ours)
        raise unknown("class in pseudo_labels.class_map", ours, numbers)
