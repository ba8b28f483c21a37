"""Some rows of a table, and the conversion of their cells. No cell is ever guessed at."""

import dataclasses
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch.errors import InputError

BLOCK_BYTES = 2 << 20
MAX_ROW_BYTES = 64 << 20

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# What pandas, R and databases write for a missing number. In a column of text these are just words.
NO_NUMBER = ("", "na", "n/a", "nan", "null")


def fold(name: str) -> str:
    """The form in which names are compared: letter case, outer spaces and Unicode spelling do not count."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def flags(mask: pa.Array) -> np.ndarray:
    return mask.fill_null(False).to_numpy(zero_copy_only=False)


def not_utf8(file: str, where: str) -> InputError:
    return InputError(f"{file}, {where}: this is not UTF-8 text. Save the table as CSV or JSON Lines in UTF-8.")


@dataclasses.dataclass
class Batch:
    """Cells of text formats are strings, exactly as written; Parquet's keep their types.

    Conversions give a placeholder for a cell that they cannot use, and note its row in `missing` or `bad`.
    """

    file: str
    columns: dict[str, pa.Array]
    rows: np.ndarray  # Each row's number, as a spreadsheet would show it.
    position: int = 0  # Bytes of the file read so far.
    missing: dict[int, str] = dataclasses.field(default_factory=dict)  # Index in the batch -> column.
    bad: dict[int, str] = dataclasses.field(default_factory=dict)  # Index in the batch -> what is wrong.

    def __len__(self) -> int:
        return len(self.rows)

    def slice(self, start: int, stop: int) -> "Batch":
        columns = {name: cells[start:stop] for name, cells in self.columns.items()}
        return Batch(self.file, columns, self.rows[start:stop], self.position)

    def items(self, name: str, separator: str) -> tuple["Batch", np.ndarray]:
        """One row for each item in a column of lists, and the index of the row that it came from.

        A list in a cell of text is its items with `separator` between them, in square brackets or not.
        """
        cells = self.columns[name]
        if not is_list(cells.type):
            words = pc.replace_substring_regex(self.words(name, required=False), r"(?s)^\[(.*)\]$", r"\1")
            cells = pc.split_pattern(pc.if_else(pc.equal(words, ""), None, words), separator)
        rows = np.repeat(np.arange(len(self)), pc.list_value_length(cells).fill_null(0).to_numpy())
        return Batch(self.file, {name: cells.flatten()}, self.rows[rows]), rows

    def adopt(self, items: "Batch", rows: np.ndarray) -> None:
        """Takes on the problems that were noted for `items`."""
        for notes, theirs in ((self.missing, items.missing), (self.bad, items.bad)):
            for index, note in theirs.items():
                notes.setdefault(int(rows[index]), note)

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

    def text(self, name: str) -> pa.Array:
        """The cells as strings, unchanged. Nulls stay."""
        cells = self.columns[name]
        try:
            return cells.cast(pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise InputError(
                f"{self.file}: column {name!r} holds {cells.type} from row {self.rows[0]} on, "
                "where single values of text or numbers are needed."
            ) from None

    def words(self, name: str, *, required: bool = True) -> pa.Array:
        """Keys, names and paths: strings without outer spaces, empty where there is no value."""
        words = pc.utf8_trim_whitespace(self.text(name)).fill_null("")
        if required:
            self.note_missing(name, flags(pc.equal(words, "")))
        return words

    def numbers(self, name: str, dtype: str = "float32", fill: float | None = None, advice: str = "") -> np.ndarray:
        """The cells as finite numbers that fit `dtype`. True and false are 1 and 0; `fill` replaces gaps."""
        kind, cells = np.dtype(dtype), self.columns[name]
        if pa.types.is_float32(cells.type) or pa.types.is_float64(cells.type):
            words, values = None, cells.to_numpy(zero_copy_only=False).astype(np.float64)
            absent = np.isnan(values)
        else:
            words = self.words(name, required=False)
            values, absent = self._parse(name, words, advice)
        if fill is None:
            self.note_missing(name, absent)
        values = np.where(absent, fill or 0, values)
        if kind.kind == "f":
            fits = (np.abs(values) <= np.finfo(kind).max) | absent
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
