"""Which split a row of a user's table is in, by a column or by the name of its file."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from beam_jobs.formats.tables.batch import Batch, fold
from beam_jobs.sources.split_files import named_splits
from prebatch.errors import InputError

DEFAULT = "train"


def of_rows(batch: Batch, column: str, names: Mapping[str, str]) -> pa.Array:
    """A row with no known split is noted, and is counted in the default one."""
    own = {fold(name): split for name, split in names.items()}

    def split_of(word: str) -> str | None:
        usual = named_splits(word) if word.isalpha() else []
        return own.get(word) or next(iter(usual), None if word else DEFAULT)

    words = batch.words(column).dictionary_encode()
    splits = [split_of(fold(word)) for word in words.dictionary.to_pylist()]
    unknown = np.array([split is None for split in splits])[words.indices.to_numpy()]
    batch.note_bad(column, unknown, "is not train, validation or test. Map it to a split in `split_names`")
    return pa.array([split or DEFAULT for split in splits]).take(words.indices)


def of_files(stems: list[str], names: Mapping[str, str]) -> list[str]:
    """By each file's path without its extension. If no path tells, all are in the default split."""
    own = {fold(name): split for name, split in names.items()}
    found = []
    for stem in map(fold, stems):
        parts = [stem, *stem.split("/"), *re.findall(r"[^\W\d_]+", stem)]
        found.append([own[part] for part in parts if part in own][:1] or named_splits(stem))
    for stem, splits in zip(stems, found, strict=True):
        if len(splits) != 1 and any(found):
            raise InputError(
                f"The name of {stem!r} does not tell its split. Leave the file out with a glob, map its name "
                "in `split_names`, or put all files in one split with `split`."
            )
    return [splits[0] if splits else DEFAULT for splits in found]
