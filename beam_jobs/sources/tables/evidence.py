"""Settles a column's type from the start of each part: one that holds the values of all, in whatever order."""

import collections
import dataclasses
import functools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_jobs.formats.tables import json_values
from beam_jobs.formats.tables.batch import NO_NUMBER, NUMBER, Batch, flags, has_bytes, is_binary, is_file, is_list
from beam_jobs.sources.tables.column_types import ID, TEXTS, ColumnChoice, TypedColumn, setting, stored_name
from prebatch.errors import InputError
from prebatch.format.columns import ANY_LENGTH

_SHORT_WHOLE = r"^-?(0|[1-9]\d{0,14})$"
_WHOLE = r"^[+-]?\d+$"
_PATTERNS = {
    "whole": _WHOLE,
    "pointed": r"^[+-]?\d+\.0*$",
    "grouped": r"^-?[1-9]\d{0,2}\.\d{3}$",
    "ungrouped": r"^[+-]?\d{4,}$",
    "numbers": NUMBER,
    "int64": ID["int64"],
    "float64": ID["float64"],
}
_AMOUNT = r"^-?[$€£¥] ?-?[\d.,]+$|^-?[\d.,]+ ?[%$€£¥]$"
_SERIAL = r"^[2-5]\d{4}(\.\d+)?$"  # The years 1954 to 2064, as a spreadsheet counts days.
_DATE = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}"
_DATE_NAME = re.compile(
    r"(?i)(^|[^a-z])(date|datetime|timestamp|time|day|when|born|created|updated)($|[^a-z])|_at$|date$"
)
_SINGLE, _NESTED = {"string", "number", "bool"}, {"numbers", "nested"}


@dataclasses.dataclass
class Evidence:
    """What one file, or several, show of a column."""

    column: str
    is_listed: bool = False  # Cells of text are lists, as `length` says.
    types: dict[str, str] = dataclasses.field(default_factory=dict)  # Each type of value -> a file that has it.
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # Kinds of words.
    sizes: list[set[int]] = dataclasses.field(default_factory=list)  # The lengths of lists, at each depth.
    depths: set[int] = dataclasses.field(default_factory=set)  # Those at which single values stand.
    is_fixed: bool = True  # Whether all files declare the length of their lists.
    varies: bool = False  # Whether a file declares lists of any length, with items of one.
    # JSON's values are looked at kind by kind, so that odd ones can be left out once all files have been seen.
    kinds: dict[str, "Evidence"] = dataclasses.field(default_factory=dict)
    rows: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # Of each kind.

    def declare(self, file: str, kind: pa.DataType) -> bool:
        """Takes the type that a file declares, and returns whether that says all."""
        levels = []
        while is_list(kind):
            levels.append(getattr(kind, "list_size", None))
            kind = kind.value_type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        self.is_fixed &= None not in levels
        self.varies |= len(levels) > 1 and levels[0] is None and None not in levels[1:]
        if self.is_listed and not levels:
            return False
        for depth, size in enumerate(levels):
            self._level(depth).update([size] if size else [])
        if kind != pa.null():
            self.types.setdefault(own := _own_type(kind, is_nested=bool(levels)), file)
            self.depths.add(len(levels))
            if own in TEXTS or own == "unstorable":
                return True
        return not pa.types.is_decimal(kind) and (len(levels) < 2 or None not in levels)

    def observe(self, batch: Batch, *, is_typed: bool) -> None:
        """Looks at the column's cells in `batch`. `is_typed` says that the file has declared their type."""
        if self.column not in batch.parsed or self.is_listed:
            self._observe(batch, is_typed=is_typed)
            return
        by_kind: dict[str, list[Any]] = {}
        for value in batch.parsed[self.column]:
            if value is not None:
                by_kind.setdefault(_kind_of(value), []).append(value)
        for kind, values in by_kind.items():
            part = Batch(batch.file, {}, np.arange(len(values)))
            part.add_json(self.column, values)
            self.rows[kind] += len(values)
            self.kinds.setdefault(kind, Evidence(self.column))._observe(part, is_typed=False)

    def _observe(self, batch: Batch, *, is_typed: bool) -> None:
        depth = 0
        while batch.has_lists(self.column) or (self.is_listed and not depth):
            is_present = flags(batch.columns[self.column].is_valid())
            if depth and json_values.kinds(batch.parsed.get(self.column, ())) - {list, type(None)}:
                self.depths.add(depth)
            self.is_fixed &= is_typed
            batch, counts = batch.lists(self.column, ",")
            self._level(depth).update(np.unique(counts[is_present]).tolist())
            depth += 1
        cells = batch.columns[self.column]
        if cells.null_count == len(cells):
            return
        self.depths.add(depth)
        if self.column in batch.parsed and not self.is_listed:
            self._observe_json(batch.file, batch.parsed[self.column], cells)
        elif pa.types.is_decimal(cells.type):
            self.counts["float64"] += _count(cells.cast(pa.string()), ID["float64"])
        elif not is_typed or (self.is_listed and pa.types.is_string(cells.type)):
            self.counts["cells"] += 1
            self._observe_words(cells)

    def add(self, other: "Evidence", file: str) -> None:
        """Takes on what one file has shown."""
        if guess := other._guess():
            self.types.setdefault(guess, file)
        for kind, evidence in other.kinds.items():
            self.kinds.setdefault(kind, Evidence(self.column)).add(evidence, file)
        self.rows += other.rows
        self._take(other)

    def _take(self, other: "Evidence") -> None:
        self.types = other.types | self.types
        self.counts += other.counts
        self.depths |= other.depths
        self.is_fixed &= other.is_fixed
        self.varies |= other.varies
        for depth, sizes in enumerate(other.sizes):
            self._level(depth).update(sizes)

    @property
    def is_void(self) -> bool:
        return not (self.types or self.counts or self.sizes or self.kinds)

    @property
    def is_plain_text(self) -> bool:
        """Whether it has only single values, and some from a format that gives them no type."""
        return bool(self.counts["cells"] or self.kinds) and not self.sizes and self.kinds.keys() <= {"blank", *_SINGLE}

    def settle(self, choice: ColumnChoice, warnings: list[str]) -> TypedColumn:
        """The column as the recipe's `choice` and the evidence make it. Doubts are added to `warnings`."""
        for kind in sorted(self._usual_kinds(choice.type) & self.kinds.keys()):
            self._take(self.kinds[kind])
        if {"number", "bool"} <= self._usual_kinds(choice.type) & self.kinds.keys():
            self.types.setdefault("string", self.types["bool"])
        dtype: Any = choice.type or self._joined()
        shape = choice.shape or self._shape(choice.length)
        if choice.shape and not (choice.type or self.types):  # Only empty lists have been seen.
            dtype = "float64"
        if "unstorable" in self.types:
            raise InputError(
                f"{self.types['unstorable']}: column {self.column!r} holds what cannot be stored, such as a list of "
                "images, complex numbers or Python objects. List the columns to keep in `columns`."
            )
        if shape is None or "json" in self.types or (shape and dtype in TEXTS):
            if choice.length or choice.shape or (choice.type and choice.type not in TEXTS):
                raise InputError(f"Column {self.column!r} does not hold numbers, or lists of them in one shape.")
            dtype, shape = "json", ()
        if isinstance(choice.fill, str) and dtype not in TEXTS:
            raise InputError(f"Column {self.column!r} is {dtype}, so `fill` cannot be {choice.fill!r}.")
        could_lose_thousands = "int" in choice.type if choice.type else dtype == "float64"
        if could_lose_thousands and self._may_group_thousands():
            raise InputError(
                f"Column {self.column!r} has numbers like 1.200 beside ones like 950, so its points may set off "
                "thousands. If they do, save it without them. If they are decimal points, "
                f"{setting(stored_name(self.column), self.column, 'type: float64')}."
            )
        if not choice.type and (doubt := self._doubt(dtype)):
            flag = setting(stored_name(self.column), self.column, f"type: {dtype}")
            warnings.append(f"Column {self.column!r} {doubt}, and is stored as {dtype}. To choose its type: {flag}.")
        return TypedColumn(column=self.column, type=dtype, shape=shape, fill=choice.fill, guessed=not choice.type)

    def _usual_kinds(self, chosen: str | None) -> set[str]:
        """The kinds of JSON value that settle the type. A row of another kind is then a bad row."""
        single, nested = (sum(self.rows[kind] for kind in kinds) for kinds in (_SINGLE, _NESTED))
        nested += self.rows["empty"]
        if chosen == "json":
            return set(self.kinds)
        if single > nested or (single and chosen == "string"):
            most = {kind for kind in ("number", "bool") if 2 * self.rows[kind] > single}
            return {"blank", *(most or _SINGLE)}
        if 2 * self.rows["numbers"] > single + nested - self.rows["empty"]:
            return {"numbers", "empty"}
        return set(self.kinds)

    def _level(self, depth: int) -> set[int]:
        self.sizes += [set() for _ in range(depth + 1 - len(self.sizes))]
        return self.sizes[depth]

    def _observe_json(self, file: str, values: list[Any], cells: pa.Array) -> None:
        kinds = json_values.kinds(values)
        for kind, dtype in ((dict, "json"), (bool, "bool")):
            if kind in kinds:
                self.types.setdefault(dtype, file)
        if bool in kinds and bytes in kinds:
            self.types.setdefault("string", file)
        if str in kinds:
            strings = cells.filter([type(value) is str for value in values]) if len(kinds) > 1 else cells
            self.counts["cells"] += 1
            if len(words := _words(strings)):
                self.types.setdefault("string", file)
                self.counts.update(strings=len(words), dates=_count(words, _DATE), quoted=_count(words, NUMBER))
                self.counts["quoted_whole"] += _count(words, _WHOLE)
        if bytes in kinds:
            numbers = cells.filter([type(value) is bytes for value in values]) if len(kinds) > 1 else cells
            self._observe_words(numbers)
            for number in map(int, numbers.filter(pc.match_substring_regex(numbers, r"^-?\d{19,20}$")).to_pylist()):
                self.counts["int64"] -= -(2**63) <= number < 2**64
                self.counts["unsigned"] += number >= 2**63
            self.counts["negative"] += int(flags(pc.starts_with(numbers, "-")).sum())

    def _observe_words(self, cells: pa.Array) -> None:
        count = _count(cells, _SHORT_WHOLE)
        if count == len(cells):
            words = cells
            self.counts.update(words=count, alike=count, numbers=count, whole=count)
            self.counts["ungrouped"] += _count(cells, _PATTERNS["ungrouped"])
        else:
            words = _words(cells)
            alike = _count(words, NUMBER + r"|^-?([\d.]+,\d+|inf|infinity)$")
            self.counts.update(words=len(words), alike=alike)
            if alike:
                self.counts.update({name: _count(words, pattern) for name, pattern in _PATTERNS.items()})
            if alike < len(words):
                self.counts.update(bools=_count(words, "^(true|false)$"), dates=_count(words, _DATE))
                self.counts["amounts"] += _count(words, _AMOUNT)
        if self.counts["dates"] or _DATE_NAME.search(self.column):
            self.counts["serials"] += _count(words, _SERIAL)

    def _guess(self) -> str | None:
        """A column that is mostly numbers is numbers, so that a stray word in it is reported and not kept."""
        counts = self.counts
        if not counts["words"]:
            return None
        if counts["bools"] == counts["words"]:
            return "bool"
        dtype = "int64" if counts["whole"] == counts["numbers"] and counts["whole"] else "float64"
        if 2 * counts["alike"] <= counts["words"] or counts[dtype]:
            return "string"
        return "uint64" if dtype == "int64" and counts["unsigned"] else dtype

    def _joined(self) -> str:
        if not self.types or self.types.keys() & {*TEXTS, "unstorable"}:
            return "bytes" if "bytes" in self.types else "string"
        dtype = functools.reduce(np.promote_types, map(np.dtype, self.types)).name
        if dtype == "float64" and not any(name.startswith("float") for name in self.types):
            dtype = "uint64"  # No type holds both that and negative numbers.
        loses = (dtype == "float64" and self.counts["float64"]) or (dtype == "uint64" and self.counts["negative"])
        return "string" if loses else dtype

    def _shape(self, length: int | None) -> tuple[int, ...] | None:
        """None for lists of lists whose items differ in shape."""
        is_even = all(len(sizes) == 1 and 0 not in sizes for sizes in self.sizes)
        shape = tuple(min(sizes, default=0) for sizes in self.sizes)
        if len(shape) > 1 and not (self.is_fixed and shape[0] != length == np.prod(shape)):
            has_even_items = all(len(sizes) == 1 and 0 not in sizes for sizes in self.sizes[1:])
            if not has_even_items or self.depths != {len(shape)}:
                return None
            return (length or (shape[0] if is_even and not self.varies else ANY_LENGTH), *shape[1:])
        return (length,) if length else shape if not shape or (is_even and self.is_fixed) else (ANY_LENGTH,)

    def _may_group_thousands(self) -> bool:
        """Whether cells of text are whole numbers below 1,000, and others with three digits after a point."""
        counts = self.counts
        is_grouped = 0 < counts["grouped"] == counts["numbers"] - counts["whole"] < counts["numbers"]
        return is_grouped and not counts["ungrouped"] and not self.kinds

    def _doubt(self, dtype: str) -> str | None:
        """What a spreadsheet, or pandas, may have done to the column on the way here. It is stored as it stands."""
        counts, numeric = self.counts, [name for name in self.types if name not in TEXTS]
        if counts["serials"] and (2 * counts["dates"] > counts["words"] or counts["serials"] == counts["words"]):
            return "has numbers that look like a spreadsheet's dates, where 45292 stands for 2024-01-01"
        if dtype == "string" and numeric and "string" in self.types:
            return f"has {numeric[0]} values in {self.types[numeric[0]]} and strings in {self.types['string']}"
        if dtype == "string" and 2 * counts["amounts"] > counts["words"]:
            return "has numbers with a currency or a percent sign"
        if dtype == "string" and counts["strings"] == counts["quoted"] > counts["quoted_whole"]:
            return "has only numbers, but in quotes"
        if dtype == "float64" and counts["pointed"] and counts["pointed"] + counts["whole"] == counts["numbers"]:
            return None if self.sizes else "has only whole numbers, but written like 1200.0"
        return None


def _kind_of(value: Any) -> str:
    """`blank` and `empty` say nothing of what other rows hold."""
    if type(value) is str:
        return "blank" if len(value) < 16 and value.strip().lower() in NO_NUMBER else "string"
    if type(value) is list:
        return "empty" if not value else "numbers" if json_values.kinds(value) <= {bytes, type(None)} else "nested"
    return {bytes: "number", bool: "bool"}.get(type(value), "nested")


def _own_type(kind: pa.DataType, *, is_nested: bool) -> str:
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype()).name
    if (is_binary(kind) or is_file(kind)) and not is_nested:
        return "bytes"
    if has_bytes(kind) or kind == pa.struct([]):
        return "unstorable"
    return "json" if pa.types.is_nested(kind) else "float64" if pa.types.is_decimal(kind) else "string"


def _words(cells: pa.Array) -> pa.Array:
    words = pc.ascii_lower(pc.utf8_trim_whitespace(cells.drop_null()))
    return words.filter(pc.invert(pc.is_in(words, pa.array(NO_NUMBER))))


def _count(words: pa.Array, pattern: str) -> int:
    return pc.match_substring_regex(words, pattern).true_count
