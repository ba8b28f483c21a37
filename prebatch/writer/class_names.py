"""A program's `classes`, in the shapes that libraries keep them in, and its labels checked against them."""

import collections
import numbers
from collections.abc import Iterable, KeysView, Mapping, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa

from prebatch.errors import InputError, UsageError
from prebatch.writer.pointers import NO_LABEL

_IGNORED = -100  # What PyTorch's losses pass over, as in a tag for each token.


class NumberName(str):
    """The name of a class that was given as a number, so that a label may be that number and not a place."""

    __slots__ = ()


def listed(classes: Any) -> list[str] | None:
    """The names in label order, from a sequence of them, a dict from number to name or back, or a `ClassLabel`.

    >>> listed({"dog": 1, "cat": 0})
    ['cat', 'dog']
    """
    if classes is None:
        return None
    classes = classes.names if type(classes).__name__ == "ClassLabel" else classes
    if isinstance(classes, Mapping):
        names = [_name(name, may_be_label=False) for name in _by_number(classes)]
    else:
        names = [_name(name, may_be_label=True) for name in _in_order(classes)]
    for name, count in collections.Counter(names).most_common(1):
        if count > 1:
            raise UsageError(f"classes must be class names in label order, each given once, but has {name!r} twice.")
    return names or None


class Labels:
    """Turns the values of the column `label` into the numbers of `classes`, and refuses those that are none.

    >>> Labels(["cat", "dog"]).of_value("dog")
    np.int32(1)
    """

    def __init__(self, classes: Sequence[str]) -> None:
        self._count = len(classes)
        self._by_name = {name: number for number, name in enumerate(classes)}
        self._by_number = {float(name): place for place, name in enumerate(classes) if isinstance(name, NumberName)}

    def of_value(self, label: Any) -> Any:
        """What to store for one row's `label`. A number keeps its type."""
        if isinstance(label, str | bytes):
            name = label.decode(errors="replace") if isinstance(label, bytes) else label
            if name not in self._by_name:
                raise self._unknown(label)
            return np.int32(self._by_name[name])
        if label is None or np.asarray(label).dtype.kind not in "biuf":
            return label
        if np.ndim(label):
            self.check_list(np.asarray(label))
            return label
        number = self._of_number(np.asarray(label).item())
        return label if number == label else np.asarray(label).dtype.type(number)

    def check_list(self, labels: np.ndarray) -> None:
        """One row's `labels`: a score for each class, or any number of classes. A picture of them is not checked."""
        if labels.ndim != 1:
            return
        if labels.dtype.kind in "bf" and len(labels) != self._count:
            raise InputError(f"Column 'label' has {len(labels):,} scores, for {self._count:,} `classes`.")
        is_flags = len(labels) == self._count and labels.min() >= 0 and labels.max() <= 1
        if labels.dtype.kind in "iu" and not is_flags:
            for label in set(labels.tolist()) - {_IGNORED}:
                if self._of_number(label) != label:
                    raise InputError(
                        f"Column 'label' lists {label}, the name of a class. A list needs their numbers, from 0."
                    )

    def _of_number(self, label: float) -> float:
        is_place = NO_LABEL <= label < self._count and label == int(label)
        named = self._by_number.get(label)
        if named is not None and named != label and is_place and label != NO_LABEL:
            raise InputError(
                f"Column 'label' is {label!r}, which is the number of one of the `classes` and the name of another. "
                "If labels are names, give them as text; if they are numbers from 0, give `classes` as text."
            )
        if named is not None:
            return named
        if is_place or (self._count <= 2 and 0 < label < 1):  # One score can stand for two classes.
            return label
        raise self._unknown(label)

    def _unknown(self, label: Any) -> InputError:
        return InputError(
            f"Column 'label' is {label!r:.100}, which is not one of the {self._count:,} `classes`, numbered from 0. "
            "Give -1 for none."
        )


def _in_order(classes: Any) -> list[Any]:
    if isinstance(classes, pa.Array | pa.ChunkedArray):
        return classes.to_pylist()
    is_unordered = isinstance(classes, Set) and not isinstance(classes, KeysView)
    is_list = (
        isinstance(classes, Iterable) and not isinstance(classes, str | bytes) and getattr(classes, "ndim", 1) == 1
    )
    if is_unordered or not is_list:
        raise UsageError(f"classes must be a list of class names in label order, not {classes!r:.80}.")
    if hasattr(classes, "to_dict") and hasattr(classes, "index"):  # A pandas Series.
        index = list(classes.index)
        places = list(range(len(classes)))
        if index != places and set(index) == set(places):
            raise UsageError(
                "classes is a Series whose index and order number the classes differently. Pass `.to_dict()` for "
                "the first, or `.tolist()` for the second."
            )
    return classes.tolist() if hasattr(classes, "tolist") else list(classes)


def _by_number(classes: Mapping[Any, Any]) -> list[Any]:
    """From `id2label`, whose numbers JSON may have made text, or from `label2id`."""
    places = [str(place) for place in range(len(classes))]
    readings = []
    for pairs in (classes.items(), [(number, name) for name, number in classes.items()]):
        names = {str(number): name for number, name in pairs}
        if names.keys() == set(places):
            has_numbers = all(isinstance(number, numbers.Integral) for number, _ in pairs)
            readings.append((has_numbers, [names[place] for place in places]))
    best = [names for has_numbers, names in readings if has_numbers] or [names for _, names in readings]
    if not best or list(map(str, best[0])) != list(map(str, best[-1])):
        raise UsageError(
            f"classes is a dict, which must pair each name with one of the numbers 0 to {len(classes) - 1} in a way "
            f"that can be told: not {classes!r:.80}. Give a list of the names in label order."
        )
    return best[0]


def _name(name: Any, may_be_label: bool) -> str:
    if isinstance(name, bytes):
        return name.decode(errors="replace")
    if isinstance(name, bool | np.bool_):
        return str(name)
    if isinstance(name, numbers.Real) and name == name:
        return NumberName(name) if may_be_label else str(name)
    if not isinstance(name, str):
        raise UsageError(f"classes has {name!r:.80}, but the name of a class is text or a number.")
    return str(name)
