"""Some rows of a table, and the conversion of their cells. No cell is ever guessed at."""

import contextlib
import dataclasses
import itertools
import json
import unicodedata
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_jobs.formats.tables import json_values
from prebatch.errors import InputError
from prebatch.writer import arrow_values

BLOCK_BYTES = 2 << 20
MAX_ROW_BYTES = 64 << 20

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# What pandas, R and databases write for a missing number. In a column of text these are just words.
NO_NUMBER = ("", "na", "n/a", "nan", "null")
NOT_UTF8 = "this is not UTF-8 text. Save the table as CSV or JSON Lines in UTF-8"

_as_held = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


def fold(name: str) -> str:
    """The form in which names are compared: letter case, outer spaces and Unicode spelling do not count."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind)


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.uuid()) or pa.types.is_fixed_size_binary(kind)


def has_bytes(kind: pa.DataType) -> bool:
    """Whether the type `kind` is binary at any depth, as a list of images is."""
    return is_binary(kind) or any(has_bytes(kind.field(n).type) for n in range(kind.num_fields))


def is_file(kind: pa.DataType) -> bool:
    """Whether this is how Hugging Face holds an image or a sound: its bytes, or else its path."""
    return pa.types.is_struct(kind) and sorted(field.name for field in kind) == ["bytes", "path"]


def flags(mask: pa.Array) -> np.ndarray:
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def not_utf8(file: str, where: str) -> InputError:
    return InputError(f"{file}, {where}: {NOT_UTF8}.")


def _unquoted(words: list[str] | None) -> list[bytes]:
    """Items that were split from one JSON string have no type of their own, and so may be numbers."""
    return [word.encode() for word in words or ()]


class Mark(NamedTuple):
    """A place between two rows, at which reading can start."""

    index: int = 0  # type: ignore[assignment]  # The rows of data before it.
    byte: int = 0  # In text, once it is inflated.
    row: int = 0  # In text, the rows before it with the header and blank ones.


@dataclasses.dataclass
class Batch:
    """Cells of text formats are strings, exactly as written; those of the others keep their types.

    Conversions give a placeholder for a cell that they cannot use, and note its row in `missing` or `bad`.
    """

    file: str
    columns: dict[str, pa.Array]
    rows: np.ndarray  # Each row's number, as a spreadsheet would show it.
    position: int = 0  # Bytes of the file read so far.
    first: int = 0  # The rows of data before this batch.
    end: Mark = dataclasses.field(default_factory=Mark)  # Where the block that it was cut from ends.
    parsed: dict[str, list[Any]] = dataclasses.field(default_factory=dict)  # JSON's values, which tell their types.
    late: dict[str, int] = dataclasses.field(default_factory=dict)  # JSON keys that are no column -> their first row.
    missing: dict[int, str] = dataclasses.field(default_factory=dict)  # Index in the batch -> column.
    bad: dict[int, str] = dataclasses.field(default_factory=dict)  # Index in the batch -> what is wrong.
    damaged: dict[int, str] = dataclasses.field(default_factory=dict)  # Those of `bad` that could not even be read.
    filtered: dict[int, str] = dataclasses.field(default_factory=dict)  # Index in the batch -> why it is left out.
    keeps_padding: bool = False  # Whether `json` gives the nulls with which Arrow pads objects.

    def __len__(self) -> int:
        return len(self.rows)

    def slice(self, start: int, stop: int) -> "Batch":
        if start == 0 and stop >= len(self):
            return dataclasses.replace(self, missing={}, bad=dict(self.damaged), filtered=dict(self.filtered))
        columns = {name: cells[start:stop] for name, cells in self.columns.items()}
        parsed = {name: values[start:stop] for name, values in self.parsed.items()}
        rows = self.rows[start:stop]
        part = Batch(self.file, columns, rows, self.position, self.first + start, self.end, parsed, self.late)
        for index, problem in self.damaged.items():
            if start <= index < stop:
                part.note_damaged(index - start, problem)
        part.filtered = {index - start: why for index, why in self.filtered.items() if start <= index < stop}
        part.keeps_padding = self.keeps_padding
        return part

    def note_damaged(self, index: int, problem: str) -> None:
        """Makes the row at `index` a bad one, whatever is asked of it later. `problem` is like "it is cut short"."""
        self.damaged.setdefault(index, problem)
        self.bad.setdefault(index, problem)

    def add_json(self, name: str, values: list[Any]) -> None:
        """Adds the column `name` from a parsed JSON value for each row, such as `[b"1.5", "a", None]`."""
        self.parsed[name], self.columns[name] = values, self._cells(name, values)

    def _cells(self, name: str, values: list[Any]) -> pa.Array:
        """The cells for a JSON value, or a JSON text, in each row."""
        try:
            return json_values.cells(values)
        except (UnicodeError, pa.ArrowInvalid):
            sound = list(values)
            for index in (index for index, value in enumerate(values) if json_values.is_torn(value)):
                sound[index] = None
                self.note_damaged(index, f"column {name!r} has half of a \\u escape pair, such as a cut emoji")
            return json_values.cells(sound)

    def has_lists(self, name: str) -> bool:
        return is_list(self.columns[name].type) or list in json_values.kinds(self.parsed.get(name, ()))

    def lists(self, name: str, separator: str) -> tuple["Batch", np.ndarray]:
        """One row for each item in a column of lists, and how many items each cell has. The rows have no numbers.

        A list in a cell of text is its items with `separator` between them, in square brackets or not.
        """
        cells = self.columns[name]
        if not is_list(cells.type):
            words = pc.utf8_trim_whitespace(cells if name in self.parsed else self.text(name))
            words = pc.replace_substring_regex(words, r"(?s)^\[(.*)\]$", r"\1")
            cells = pc.split_pattern(pc.if_else(pc.equal(words, ""), None, words), separator)
        if name in self.parsed:
            lists = [
                one if type(one) is list else [one] if type(one) in (dict, bool) else _unquoted(cells[at].as_py())
                for at, one in enumerate(self.parsed[name])
            ]
            values, counts = list(itertools.chain.from_iterable(lists)), np.fromiter(map(len, lists), np.int64)
            items = Batch(self.file, {}, np.repeat(self.rows, counts))
            items.add_json(name, values)
            return items, counts
        counts, flat = pc.list_value_length(cells).fill_null(0).to_numpy().astype(np.int64), cells.flatten()
        flat = flat.dictionary_decode() if pa.types.is_dictionary(flat.type) else flat
        return Batch(self.file, {name: flat}, np.broadcast_to(self.rows[:1].sum(), len(flat))), counts

    def items(self, name: str, separator: str) -> tuple["Batch", np.ndarray]:
        """As `lists`, with the index of the row that each item came from."""
        items, counts = self.lists(name, separator)
        rows = np.repeat(np.arange(len(self)), counts)
        items.rows = self.rows[rows]
        return items, rows

    def adopt(self, items: "Batch", counts: np.ndarray) -> None:
        """Takes on the problems that were noted for `items`, of which each row has `counts`."""
        for notes, theirs in ((self.missing, items.missing), (self.bad, items.bad)):
            for row, note in zip(np.cumsum(counts).searchsorted(list(theirs), "right"), theirs.values(), strict=True):
                notes.setdefault(int(row), note)

    def note_missing(self, name: str, mask: np.ndarray) -> None:
        for index in np.flatnonzero(mask).tolist():
            self.missing.setdefault(index, name)

    def note_bad(self, name: str, mask: np.ndarray, problem: str) -> None:
        for index in np.flatnonzero(mask).tolist():
            value = repr(self.columns[name][index].as_py())
            shown = value if len(value) <= 60 else value[:57] + "..."
            self.bad.setdefault(index, f"{shown} in column {name!r} {problem}")

    def raise_first_problem(self) -> None:
        if self.missing or self.bad:
            index = min(self.missing | self.bad)
            problem = self.bad.get(index) or f"column {self.missing[index]!r} has no value"
            raise InputError(f"{self.file}, row {self.rows[index]}: {problem}.")

    def note_nested(self, name: str, advice: str = "") -> None:
        """Makes bad the rows that have a JSON list or object in the column `name`."""
        if json_values.kinds(values := self.parsed.get(name, ())) & {list, dict}:
            is_nested = np.array([type(value) in (list, dict) for value in values])
            self.note_bad(name, is_nested, f"is nested, where a single value is needed{advice}")

    def text(self, name: str) -> pa.Array:
        """The cells as strings, unchanged. Nulls stay."""
        cells = self.columns[name]
        self.note_nested(name)
        if cells.type == pa.uuid():
            return pa.array([one and str(one) for one in cells.to_pylist()], pa.string())
        try:
            return arrow_values.as_text(cells)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise InputError(
                f"{self.file}: column {name!r} holds {cells.type} from row {self.rows[0]} on, "
                "where single values of text or numbers are needed."
            ) from None

    def json(self, name: str) -> pa.Array:
        """The cells as JSON text. Nulls stay, and text in a format with no nesting is taken to be JSON already."""
        cells = self.columns[name]
        if name in self.parsed:
            values = self.parsed[name]
        elif pa.types.is_nested(cells.type) and self.keeps_padding:
            return pa.array([None if one is None else _as_held(one) for one in cells.to_pylist()], pa.string())
        elif pa.types.is_nested(cells.type):
            values = self.nested_values(name, cells)
        else:
            return self.text(name)
        return self._cells(name, [None if one is None else json_values.text(one) for one in values])

    def nested_values(self, name: str, cells: pa.Array) -> list[Any]:
        """Arrow's `cells` as parsed JSON. A row whose own JSON text, at any depth, does not parse is noted."""
        convert, values = arrow_values.converter(cells.type, json_values.DECODER.decode), list[Any]()
        for index, cell in enumerate(cells.to_pylist()):
            try:
                values.append(convert(cell))
            except (ValueError, RecursionError) as error:
                values.append(None)
                self.note_damaged(index, f"column {name!r} has Arrow's JSON type, but is not JSON ({error})")
        return values

    def keys(self, name: str) -> pa.Array:
        """The column `name` as keys: strings exactly as they stand. A blank one is noted as missing."""
        return pc.if_else(pc.equal(self.words(name), ""), "", self.text(name))

    def words(self, name: str, *, required: bool = True) -> pa.Array:
        """Names and paths: strings without outer spaces, empty where there is no value."""
        words = pc.utf8_trim_whitespace(self.text(name)).fill_null("")
        if required:
            self.note_missing(name, flags(pc.equal(words, "")))
        return words

    def is_one_of(self, name: str, words: Collection[str]) -> np.ndarray:
        """Which cells spell one of the lower-case `words`, in any letter case. No row becomes bad for what it holds."""
        cells = self.columns[name]
        if pa.types.is_nested(cells.type) or is_binary(cells.type) or isinstance(cells.type, pa.BaseExtensionType):
            return np.zeros(len(self), bool)
        return flags(pc.is_in(pc.ascii_lower(pc.utf8_trim_whitespace(cells.cast(pa.string()))), pa.array(words)))

    def numbers(self, name: str, dtype: str = "float32", fill: float | None = None, advice: str = "") -> np.ndarray:
        """The cells as finite numbers that fit `dtype`. True and false are 1 and 0; `fill` replaces gaps."""
        kind, cells = np.dtype(dtype), self.columns[name]
        if kind.kind in "iu" and cells.type == pa.from_numpy_dtype(kind) and not cells.null_count:
            return cells.to_numpy()
        if pa.types.is_floating(cells.type):
            words, values = None, cells.to_numpy(zero_copy_only=False).astype(np.float64)
            absent = np.isnan(values)
        else:
            words = self.words(name, required=False)
            if kind.kind in "iu" and pc.ascii_is_decimal(words).true_count == len(words):
                with contextlib.suppress(pa.ArrowInvalid):
                    return words.cast(pa.from_numpy_dtype(kind)).to_numpy()
            values, absent = self._parse(name, words, advice)
        if fill is None:
            self.note_missing(name, absent)
        values = np.where(absent, fill or 0, values)
        if kind.kind == "f":
            fits = (np.abs(values) <= np.finfo(kind).max) | absent | (cells.type == pa.from_numpy_dtype(kind))
        else:
            low, high = (0, 1) if kind.kind == "b" else (np.iinfo(kind).min, np.iinfo(kind).max)
            fits = (values == np.floor(values)) & (values >= low) & (values <= high)
        result = np.zeros(len(self), kind)
        # Past 2**53 a float64 skips whole numbers, so these are read again from their digits.
        large = fits & (np.abs(values) >= 2**53) & (kind.kind != "f")
        result[fits & ~large] = values[fits & ~large]
        for index in np.flatnonzero(large).tolist():
            try:
                result[index] = int(words[index].as_py() if words is not None else "")
            except (ValueError, OverflowError):
                fits[index] = False
        self.note_bad(name, ~fits, f"does not fit the column's type, {dtype}{advice}")
        return result

    def _parse(self, name: str, words: pa.Array, advice: str) -> tuple[np.ndarray, np.ndarray]:
        try:
            values = words.cast(pa.float64()).to_numpy()
            return values, np.isnan(values)
        except pa.ArrowInvalid:
            words = pc.ascii_lower(words)
        is_number = pc.match_substring_regex(words, NUMBER)
        values = pc.if_else(is_number, words, "0").cast(pa.float64()).to_numpy()
        absent = flags(pc.is_in(words, pa.array(NO_NUMBER)))
        true, false = flags(pc.equal(words, "true")), flags(pc.equal(words, "false"))
        wrong = ~(flags(is_number) | absent | true | false)
        self.note_bad(name, wrong, f"is not a number like 1234.5{advice}")
        return values + true, absent
