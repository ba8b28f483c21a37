"""Settles the type of each of a user's columns from the start of a table, and holds every row to it."""

from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from beam_jobs.formats.tables.batch import NO_NUMBER, NUMBER, Batch, flags, is_list
from beam_jobs.recipe.settings import Settings
from prebatch.errors import InputError

Dtype = Literal[
    "string", "bytes", "bool", "float16", "float32", "float64",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip

# Digits that a number would lose: leading zeros, and those past what int64 and float64 hold.
_ID = {"int64": r"^[+-]?(0\d+|\d{19,})$", "float64": r"^[+-]?(0\d+|\d{16,})$"}
_ADVICE = ". Correct it, or give the column a `type` in `columns`"


class ColumnChoice(Settings):
    """One entry of the recipe's `columns`."""

    column: str | None = None  # Its name in the table, if that differs.
    type: Dtype | None = None
    length: Annotated[int, pydantic.Field(ge=1, le=1 << 20)] | None = None  # Stores lists as a tensor.
    fill: bool | int | float | str | None = None  # Stands in for a missing value.


class TypedColumn(Settings):
    """A choice with nothing left open."""

    column: str
    type: Dtype
    length: int | None  # -1 for lists of any length.
    fill: bool | int | float | str | None
    guessed: bool

    def convert(self, batch: Batch) -> pa.Array | np.ndarray:
        if self.type in ("string", "bytes"):
            cells = batch.columns[self.column]
            if self.type == "string" or _own_type(cells.type) != "bytes":
                cells = batch.text(self.column)
            if self.fill is None:
                batch.note_missing(self.column, flags(cells.is_null()))
                return cells.cast(pa.string() if self.type == "string" else pa.binary())
            cells = cells.cast(pa.binary()).fill_null(b"")
            cells = pc.if_else(pc.equal(cells, b""), str(self.fill).encode(), cells)
            return cells.cast(pa.string()) if self.type == "string" else cells
        if self.length is None:
            return self._numbers(batch)
        items, rows = batch.items(self.column, ",")
        values, counts = self._numbers(items), np.bincount(rows, minlength=len(batch))
        batch.adopt(items, rows)
        batch.note_missing(self.column, flags(batch.columns[self.column].is_null()))
        if self.length < 0:
            return pa.ListArray.from_arrays(np.append(0, np.cumsum(counts)).astype(np.int32), values)
        fits = counts == self.length
        batch.note_bad(self.column, ~fits & (counts > 0), f"does not have {self.length} items")
        batch.note_missing(self.column, counts == 0)
        tensor = np.zeros((len(batch), self.length), self.type)
        tensor[fits] = values[fits[rows]].reshape(-1, self.length)
        return tensor

    def _numbers(self, batch: Batch) -> np.ndarray:
        if self.guessed and self.type in _ID and pa.types.is_string(batch.columns[self.column].type):
            is_id = pc.match_substring_regex(batch.words(self.column, required=False), _ID[self.type])
            batch.note_bad(self.column, flags(is_id), f"would lose digits as {self.type}{_ADVICE}")
        fill = None if self.fill is None else float(self.fill)
        return batch.numbers(self.column, self.type, fill, _ADVICE if self.guessed else "")


def settle(name: str, choice: ColumnChoice, sample: Batch, *, has_types: bool) -> TypedColumn:
    """`has_types` says that the file's own types count, as Parquet's do."""
    column, length = choice.column or name, choice.length
    cells = sample.columns[column]
    if is_list(cells.type):
        length = length or getattr(cells.type, "list_size", -1)
    if length is not None:
        cells = sample.items(column, ",")[0].columns[column]
    dtype = choice.type or (_own_type(cells.type) if has_types else _guess(cells))
    if dtype is None or (length is not None and dtype in ("string", "bytes")):
        raise InputError(
            f"{sample.file}: column {column!r} holds {sample.columns[column].type}, but only text, numbers and "
            "lists of numbers can be stored. List the columns to keep in `columns`."
        )
    if isinstance(choice.fill, str) and dtype not in ("string", "bytes"):
        raise InputError(f"{sample.file}: column {column!r} is {dtype}, so `fill` cannot be {choice.fill!r}.")
    return TypedColumn(column=column, type=dtype, length=length, fill=choice.fill, guessed=not choice.type)


def _own_type(kind: pa.DataType) -> Dtype | None:
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype()).name
    if pa.types.is_nested(kind):
        return None
    return "bytes" if "binary" in str(kind) else "float64" if pa.types.is_decimal(kind) else "string"


def _guess(cells: pa.Array) -> Dtype:
    """A column that is mostly numbers is numbers, so that a stray word in it is reported and not kept."""
    words = pc.ascii_lower(pc.utf8_trim_whitespace(cells.drop_null()))
    words = words.filter(pc.invert(pc.is_in(words, pa.array(NO_NUMBER))))

    def count(pattern: str) -> int:
        return int(flags(pc.match_substring_regex(words, pattern)).sum())

    if len(words) and count("^(true|false)$") == len(words):
        return "bool"
    if 2 * count(NUMBER + r"|^-?([\d.]+,\d+|inf|infinity)$") <= len(words):
        return "string"
    dtype: Dtype = "int64" if count(r"^[+-]?\d+$") == count(NUMBER) else "float64"
    return "string" if count(_ID[dtype]) else dtype
