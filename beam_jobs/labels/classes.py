"""How classes get their numbers, and how the cells of a label column become those."""

import collections
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from beam_jobs.formats.tables.batch import Batch, fold
from prebatch.errors import UsageError

Spelling = Literal["auto", "names", "numbers"]

MAX_FOUND_CLASSES = 100_000

_KEYS_THAT_LIST_CLASSES = "classes", "labels", "label_columns", "seq_flow_config"
_LARGEST = np.iinfo(np.int32).max
# pandas writes 3 as 3.0. With a leading zero, a value is a name.
_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]{0,17}))(?:\.0*)?")
_EXPONENT = re.compile(r"[0-9](\.[0-9]+)?[eE]\+?0?[0-9]")  # As numpy.savetxt writes.


def whole_number(word: str) -> int | None:
    if match := _WHOLE.fullmatch(word):
        return int(match[1])
    return int(float(word)) if _EXPONENT.fullmatch(word) and float(word).is_integer() else None


def in_order(names: Collection[str]) -> list[str]:
    """The classes that folders with these `names` stand for. Numbers that start at 0 keep their own value as label.

    >>> in_order(["b", "a10", "a9"]), in_order(["10", "9"]), in_order(["3", "0", "1"])
    (['a10', 'a9', 'b'], ['9', '10'], ['0', '1', '2', '3'])
    """
    if not names or not all(name.isascii() and name.isdigit() for name in names):
        return sorted(names)
    by_number = {int(name): name for name in names}
    if 0 in by_number and len(by_number) == len(names) and max(by_number) < MAX_FOUND_CLASSES:
        return [by_number.get(number, str(number)) for number in range(max(by_number) + 1)]
    return sorted(names, key=lambda name: (int(name), name))


def refuse_renumbering(output: str, old: Sequence[str], new: Sequence[str], recipe_keys: Mapping[str, Any]) -> None:
    """Stops a build whose `new` classes move one of the `old` ones in `output`, unless its `recipe_keys` list them.

    refuse_renumbering("built", ["ant", "bee"], ["bee"], {})  # Raises UsageError.
    """
    if any(recipe_keys.get(key) for key in _KEYS_THAT_LIST_CLASSES):
        return
    numbers = {name: number for number, name in enumerate(new)}
    for number, name in enumerate(old):
        if numbers.get(name, number) != number:
            raise UsageError(
                f"The class {name!r} is label {number} in {output}, and this build would make it {numbers[name]}, "
                "which a model trained on it would misread. List the classes in the order that you want, one a line, "
                "in a file, and pass --set classes=FILE. `prebatch inspect --json` shows the present order."
            )


class ClassNumbers:
    """A cell is a class's name or its number from 0. `if_ambiguous` is the advice for one that is both.

    With `none`, -1 stands for no class, unless it is the name of one. `stand_for` are the names that the table
    itself gives to its numbers, where those are not `classes` in order.
    """

    def __init__(
        self,
        classes: Sequence[str] | None,
        spelling: Spelling,
        if_ambiguous: str = "",
        *,
        none: bool = False,
        stand_for: Sequence[str] | None = None,
    ) -> None:
        self._none = none
        self._stand_for = stand_for
        self._classes = classes
        self._spelling = spelling
        self._if_ambiguous = if_ambiguous
        names = list(classes or ()) if spelling != "numbers" else []
        self._exact = {name: number for number, name in enumerate(names)}
        alike = collections.Counter(map(fold, names))
        self._folded = {fold(name): number for number, name in enumerate(names) if alike[fold(name)] == 1}

    def of(self, batch: Batch, column: str, *, required: bool = True) -> np.ndarray:
        """int32, with -1 for the cells that are noted as missing or bad."""
        words = batch.words(column, required=required).dictionary_encode()
        codes = words.indices.to_numpy()
        of_words = [self.of_word(word) if word else -1 for word in words.dictionary.to_pylist()]
        numbers = np.array([-1 if isinstance(number, str) else number for number in of_words], np.int32)[codes]
        for problem in dict.fromkeys(number for number in of_words if isinstance(number, str)):
            batch.note_bad(column, np.array([number == problem for number in of_words])[codes], problem)
        return numbers

    def of_lists(self, batch: Batch, column: str, separator: str) -> tuple[np.ndarray, np.ndarray]:
        """For cells that list any number of classes: the row and the class of each item."""
        items, rows = batch.items(column, separator)
        numbers = self.of(items, column, required=False)
        batch.adopt(items, np.bincount(rows, minlength=len(batch)))
        return rows, numbers

    def of_word(self, word: str) -> int | str:
        """The class, or what is wrong."""
        whole = whole_number(word)
        if self._stand_for and whole is not None and 0 <= whole < len(self._stand_for):
            name = self._stand_for[whole]
            return self._exact.get(name, f"stands for {name!r}, which is not one of the classes")
        named = self._exact.get(word, self._folded.get(fold(word if whole is None else str(whole))))
        number = None if self._spelling == "names" or self._stand_for else whole
        count = _LARGEST if self._classes is None else len(self._classes)
        if number is not None and 0 <= number < count:
            if named in (None, number):
                return number
            return f"is ambiguous: it is a class's number, and the name of another class. {self._if_ambiguous}"
        if named is not None:
            return named
        if self._none and whole == -1:
            return -1
        if number is not None:
            return f"is out of range: classes are numbered from 0 to {count - 1}"
        if not self._exact:
            return "is not a class number" + (", and the dataset names no classes" if not self._classes else "")
        shown = ", ".join(list(self._exact)[:10])
        more = ", ..." if count > 10 else ""
        return f"is not one of the classes: {shown}{more}"
