"""Labels in a user's table: one column of classes, or a column of scores for each class."""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from beam_jobs.formats.tables import Table
from beam_jobs.formats.tables.batch import Batch, fold, is_list
from beam_jobs.labels.classes import ClassNumbers, Spelling, whole_number
from prebatch.errors import InputError
from transforms.text import multi_hot

MAX_FOUND_CLASSES = 100_000

_ADVICE = "Correct the table or, if that is right, list the classes in `labels`."


def scores(batch: Batch, columns: Sequence[str], threshold: float | None, required: bool = True) -> np.ndarray:
    """float32 [rows, columns]: the scores or, with a threshold, 1 where they reach it.

    Unless scores are `required`, a row may lack all of them, and then has zeros.
    """
    values = np.stack([batch.numbers(column, "float64", np.nan) for column in columns], axis=1)
    absent = np.isnan(values)
    for place, column in enumerate(columns):
        batch.note_missing(column, absent[:, place] & (required | ~absent.all(axis=1)))
        batch.note_bad(column, (values[:, place] < 0) | (values[:, place] > 1), "is outside 0 to 1")
    if threshold is None:
        return np.nan_to_num(values).clip(0, 1).astype(np.float32)
    # A float32 file holds 0.7 as a little less than the recipe's 0.7.
    limits = [np.float32(threshold) if batch.columns[name].type == "float" else threshold for name in columns]
    return (values >= np.array(limits, np.float64)).astype(np.float32)


def classes_of(
    batch: Batch, column: str, numbers: ClassNumbers, separator: str | None, width: int | None, required: bool
) -> np.ndarray:
    """int32 [rows] or, given a `width`, float32 [rows, width]."""
    if width and (separator or is_list(batch.columns[column].type)):
        if required:
            batch.note_missing(column, batch.columns[column].is_null().to_numpy(zero_copy_only=False))
        return multi_hot(len(batch), *numbers.of_lists(batch, column, separator or ","), width)
    found = numbers.of(batch, column, required=required)
    return multi_hot(len(batch), np.arange(len(batch)), found, width) if width else found


def find_classes(tables: Iterable[Table], column: str, separator: str | None) -> tuple[list[str], Spelling]:
    """Reads the whole column. Numbers from 0 up stay as they are; names are numbered in sorted order."""
    seen: dict[str, str] = {}  # Each value, and where it first occurs.
    for table in tables:
        for batch in table.batches([column]):
            if separator or is_list(batch.columns[column].type):
                batch = batch.items(column, separator or ",")[0]
            words = batch.words(column).dictionary_encode()
            firsts = np.unique(words.indices.to_numpy(), return_index=True)[1]
            for word, row in zip(words.dictionary.to_pylist(), batch.rows[firsts].tolist(), strict=True):
                if word:
                    seen.setdefault(unicodedata.normalize("NFC", word), f"{word[:60]!r} ({table.file}, row {row})")
            if len(seen) > MAX_FOUND_CLASSES:
                raise InputError(f"{table.file}: column {column!r} has over {MAX_FOUND_CLASSES:,} values. {_ADVICE}")
    numbers = {word: number for word in seen if (number := whole_number(word)) is not None}
    if not seen:
        raise InputError(f"Column {column!r} has no values, so there are no classes. List them in `labels`.")
    if len(numbers) == len(seen):
        if min(numbers.values()) >= 0 and max(numbers.values()) < MAX_FOUND_CLASSES:
            return [str(number) for number in range(max(numbers.values()) + 1)], "numbers"
        odd = next(word for word, number in numbers.items() if not 0 <= number < MAX_FOUND_CLASSES)
        raise InputError(f"Column {column!r} holds numbers, but {seen[odd]} is no class's number. {_ADVICE}")
    _check_names(column, seen, numbers)
    return sorted(seen), "names"


def _check_names(column: str, seen: dict[str, str], numbers: dict[str, int]) -> None:
    """A slip of the keyboard must not become a class, which would also renumber the others."""
    spellings: dict[str, str] = {}
    for word, where in seen.items():
        if (other := spellings.setdefault(fold(word).rstrip("."), where)) != where:
            raise InputError(f"Column {column!r} has both {other} and {where}. {_ADVICE}")
        if "." in word and word.lstrip("-").replace(".", "", 1).isdigit() and word not in numbers:
            raise InputError(
                f"Column {column!r} has {where}, which looks like a score and not a class. Name it in "
                "`label_columns`, or set `label_column: null` to store it as it is."
            )
    words = [word for word in seen if not word.isdigit() and word not in numbers]
    if words and len(words) < len(numbers):
        raise InputError(f"Column {column!r} holds numbers, but also {seen[words[0]]}. {_ADVICE}")
