"""Chooses rows by their values, as in `score >= 3 and lang == "en"`. docs/training/sampling.md has the language."""

import decimal
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from prebatch.errors import UsageError, unknown
from prebatch.format.columns import BYTES, STRING, Column, Spec
from prebatch.format.condition_syntax import ColumnName, Comparison, Connective, Node, Value, parse

Chunk = Mapping[str, np.ndarray]  # Some rows by column, as in a batch: texts and lists are object arrays.
RowTest = Callable[[Chunk], np.ndarray]
_ValueTest = Callable[[np.ndarray], np.ndarray]

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_EXACT_IN_FLOAT64 = 2.0**53


class Condition:
    """A parsed condition. `text` that is none raises `UsageError`, and `columns` has the names that it reads.

    condition = Condition('score >= 0.7 and label in ["cat", "dog"]')
    test = condition.compile(ds.spec, {"label": ds.classes})
    is_chosen = test(ds.take(range(100), condition.columns))
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._tree, self.columns = parse(text)

    def compile(self, spec: Spec, classes: Mapping[str, Sequence[str] | None] | None = None) -> RowTest:
        """A function from a chunk of `columns` to a bool for each row. Raises `UsageError` if they do not suit.

        `spec` has the columns' types. `classes` has the class names of each column that holds class numbers.
        """
        for name in self.columns:
            if name not in spec:
                raise UsageError(
                    f"{unknown('column', name, spec)} It is in the condition {self.text[:200]!r}, where a text needs "
                    "quotes."
                )
        return _Compiler(spec, classes or {}).test(self._tree)


class _Compiler:
    def __init__(self, spec: Spec, classes: Mapping[str, Sequence[str] | None]) -> None:
        self._spec = spec
        self._classes = classes

    def test(self, node: Node) -> RowTest:
        if isinstance(node, Connective):
            return _connected(node.word, [self.test(part) for part in node.parts])
        if isinstance(node, Comparison):
            return self._comparison(node.left, node.sign, node.right)
        if self._scalar(node.name).dtype != "bool":
            raise UsageError(f"{self._described(node.name)}, not bool. Compare it with something.")
        return lambda chunk: chunk[node.name]

    def _comparison(self, left: ColumnName | Value, sign: str, right: Any) -> RowTest:
        if not isinstance(left, ColumnName):
            if sign == "in":
                return self._containing(right.name, left)
            return self._comparison(right, _MIRRORED[sign], left)
        name = left.name
        self._scalar(name)
        if isinstance(right, ColumnName):
            return self._between_columns(name, sign, right.name)
        test = self._among(name, right) if sign == "in" else self._against(name, sign, right)
        return lambda chunk: test(chunk[name])

    def _between_columns(self, left: str, sign: str, right: str) -> RowTest:
        first = self._scalar(left)
        second = self._scalar(right)
        compare = _OPERATORS[sign]
        if first.dtype == second.dtype:
            return lambda chunk: compare(chunk[left], chunk[right])
        if not (first.is_numeric and second.is_numeric):
            raise UsageError(f"{self._described(left)}, and cannot be compared with {right!r}, which is {second}.")
        return lambda chunk: _compare_exactly(compare, chunk[left], chunk[right])

    def _against(self, name: str, sign: str, value: Value) -> _ValueTest:
        column = self._spec[name]
        if not column.is_numeric:
            boxed = np.array(self._text(name, value), object)  # NumPy's own strings would lose trailing zeros.
            return lambda values: _OPERATORS[sign](values, boxed)
        if sign in ("==", "!="):
            is_equal = self._among(name, (value,))
            return is_equal if sign == "==" else lambda values: ~is_equal(values)
        if isinstance(value, str):
            raise UsageError(f"{self._described(name)}, so {sign} needs a number, not the text {value[:60]!r}.")
        floor, is_exact = _floor(value, np.dtype(column.dtype))
        if floor is None:
            return lambda values: np.full(len(values), sign in (">", ">="))
        if not is_exact:
            sign = ">" if sign in (">", ">=") else "<="
        return lambda values: _OPERATORS[sign](values, floor)

    def _among(self, name: str, listed: Sequence[Value]) -> _ValueTest:
        dtype = self._spec[name].dtype
        if dtype in (STRING, BYTES):
            texts = {self._text(name, value) for value in listed}
            return lambda values: np.fromiter(map(texts.__contains__, values.tolist()), bool, len(values))
        numbers = [value for value in listed if not isinstance(value, str)]
        numbers += self._class_numbers(name, [value for value in listed if isinstance(value, str)])
        floors = [_floor(number, np.dtype(dtype)) for number in numbers]
        held = np.unique(np.array([floor for floor, is_exact in floors if is_exact], dtype))
        if not len(held):
            return lambda values: np.zeros(len(values), bool)
        if len(held) == 1:
            return lambda values: values == held[0]
        return lambda values: held.take(held.searchsorted(values), mode="clip") == values

    def _containing(self, name: str, value: Value) -> RowTest:
        """`value in column`: a part of a text, or an item of a list."""
        column = self._spec[name]
        if column.dtype in (STRING, BYTES):
            part = self._text(name, value)
            return lambda chunk: np.array([part in text for text in chunk[name].tolist()], bool)
        if len(column.shape) != 1:
            raise UsageError(f"{self._described(name)}. Only a text or a flat list can follow `in`.")
        is_equal = self._among(name, (value,))

        def test(chunk: Chunk) -> np.ndarray:
            lists = chunk[name]
            owners = np.repeat(np.arange(len(lists)), [len(items) for items in lists])
            items = np.concatenate([np.empty(0, column.dtype), *lists])
            return np.bincount(owners[is_equal(items)], minlength=len(lists)) > 0

        return test

    def _class_numbers(self, name: str, wanted: Sequence[str]) -> list[int]:
        """Several classes may have one name."""
        classes = self._classes.get(name) or ()
        if wanted and not classes:
            raise UsageError(
                f"{self._described(name)} and has no class names. Compare it with a number, not the text "
                f"{wanted[0][:60]!r}."
            )
        names = set(wanted)
        if absent := names.difference(classes):
            raise unknown("class", min(absent)[:200], classes)
        return [number for number, own in enumerate(classes) if own in names]

    def _text(self, name: str, value: Value) -> str | bytes:
        if not isinstance(value, str):
            raise UsageError(f'{self._described(name)}. Put the value in quotes, as in "{value}".')
        return value.encode() if self._spec[name].dtype == BYTES else value

    def _scalar(self, name: str) -> Column:
        if self._spec[name].shape:
            raise UsageError(f"{self._described(name)}, and a comparison needs one value for each row.")
        return self._spec[name]

    def _described(self, name: str) -> str:
        return f"The condition's column {name!r} is {self._spec[name]}"


def _connected(word: str, parts: Sequence[RowTest]) -> RowTest:
    if word == "not":
        return lambda chunk: ~parts[0](chunk)
    join = operator.and_ if word == "and" else operator.or_

    def test(chunk: Chunk) -> np.ndarray:
        result = parts[0](chunk)
        for part in parts[1:]:
            result = join(result, part(chunk))
        return result

    return test


def _floor(number: int | decimal.Decimal, dtype: np.dtype) -> tuple[Any, bool]:
    """The greatest value of `dtype` that is at most `number`, or None; and whether it counts as equal.

    In a column of floats, 0.7 means the value that 0.7 was stored as. Whole numbers are never rounded.
    """
    if dtype.kind != "f":
        least, most = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        whole = min(math.floor(number), most)
        return (dtype.type(whole), whole == number) if whole >= least else (None, False)
    with np.errstate(over="ignore", under="ignore"):
        nearest = dtype.type(float(number))
        is_rounded = isinstance(number, decimal.Decimal) and np.isfinite(nearest) and nearest != 0
        exact = decimal.Decimal(float(nearest))
        if is_rounded or exact == number:
            return nearest, True
        return (nearest if exact < number else np.nextafter(nearest, dtype.type(-np.inf))), False


def _compare_exactly(compare: Callable[[Any, Any], Any], left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Columns of two types. Where float64 cannot tell two large values apart, Python's own numbers decide."""
    first, second = left.astype(np.float64), right.astype(np.float64)
    result = compare(first, second)
    unsure = np.flatnonzero((first == second) & (np.abs(first) >= _EXACT_IN_FLOAT64))
    result[unsure] = compare(left[unsure].astype(object), right[unsure].astype(object))
    return result
