"""Chooses some of a split's rows, as a bool for each."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from prebatch.errors import UsageError
from prebatch.format.condition import Condition
from prebatch.format.manifest import Manifest
from prebatch.format.roles import LABEL
from prebatch.format.selection import Selection
from prebatch.format.splits import LABELLED_SUFFIX
from prebatch.reader.gather import Batch
from prebatch.reader.splits import SplitReader

IS_PSEUDO = "is_pseudo"
NO_LABEL = -1


@dataclasses.dataclass(frozen=True)
class Choice:
    """The rows that `where` left of a split."""

    selection: Selection
    conditions: tuple[str, ...] | None  # Those that chose them; None if an array had a part in it.

    @functools.cached_property
    def checksum(self) -> str:
        return self.selection.checksum()


def matches(reader: SplitReader, text: str, classes: Sequence[str] | None) -> np.ndarray:
    """Which visible rows meet a condition. `classes` names the numbers in `label`."""
    if not isinstance(text, str):
        raise UsageError(f"A condition is a text, as in 'score >= 3', not {text!r:.80}.")
    condition = Condition(text)
    test = condition.compile(reader.spec, {LABEL: classes})
    return reader.for_each_row(condition.columns, test, bool)


def checked_mask(given: npt.ArrayLike, rows: int) -> np.ndarray:
    mask = np.asarray(given)
    if not mask.ndim:
        raise UsageError(f"where takes a condition, as in 'score >= 3', or a bool for each row; not {given!r:.80}.")
    if mask.dtype != bool and mask.size:
        advice = (
            " To choose rows by number, pass np.isin(np.arange(len(ds)), numbers)." if mask.dtype.kind in "iu" else ""
        )
        raise UsageError(f"where takes a bool for each row, with none missing, and this array is {mask.dtype}.{advice}")
    if mask.shape != (rows,):
        raise UsageError(f"where needs a bool for each of the {rows:,} rows, and this array is {list(mask.shape)}.")
    return mask.astype(bool, copy=False)


def has_true_label(reader: SplitReader, manifest: Manifest, split: str) -> np.ndarray | None:
    """For each visible row; or None where all have, if that is known without reading them."""
    column = reader.spec.get(LABEL)
    described = manifest.splits[split]
    if column is None:
        return None  # What it is trained towards has another name, and nothing marks a row as lacking that.
    # A build stores no model's label in NAME_labelled.
    has_flags = IS_PSEUDO in reader.spec and not split.endswith(LABELLED_SUFFIX)
    is_counted = sum(described.labels.get("class_counts", ())) == described.examples and not column.shape
    may_lack = column.is_numeric and len(column.shape) < 2 and not is_counted
    if not (has_flags or may_lack):
        return None
    are_classes = bool(manifest.classes)
    zeros_lack = bool(manifest.recipe.get("keep_unlabelled"))

    def test(chunk: Batch) -> np.ndarray:
        is_true = ~chunk[IS_PSEUDO].astype(bool) if has_flags else np.ones(len(chunk[LABEL]), bool)
        if may_lack:
            is_true &= ~_lacks_label(chunk[LABEL], are_classes, zeros_lack)
        return is_true

    names = []
    if may_lack:
        names.append(LABEL)
    if has_flags:
        names.append(IS_PSEUDO)
    return reader.for_each_row(names, test, bool)


def _lacks_label(labels: np.ndarray, are_classes: bool, zeros_lack: bool) -> np.ndarray:
    """Among floats that are no classes, -1 is a value like any other."""
    lacks = np.isnan(labels)
    if labels.dtype.kind == "i" or (labels.dtype.kind == "f" and are_classes):
        lacks |= labels == NO_LABEL
    if labels.ndim == 1:
        return lacks
    if zeros_lack:
        lacks |= labels == 0
    return lacks.all(axis=1)
