"""What `dedupe`, `near_dedupe` and `decontaminate` learn from a row's values, before `preprocess` changes them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_jobs.copies import benchmark_files
from beam_jobs.copies.benchmarks import Grams, Quote
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import Recipe
from beam_jobs.steps import value_digests
from prebatch.errors import UsageError, unknown
from prebatch.writer import rows
from transforms.signatures import SIGNATURE_BYTES, images, texts

_TEXT_COLUMNS = "text", "messages"


class Traits(NamedTuple):
    digest: bytes
    signature: bytes
    quote: Quote | None


NO_TRAITS = Traits(b"", b"", None)


class TraitFinder:
    """`json_columns` are the source's. Without `grams`, no text is taken to quote a benchmark."""

    def __init__(self, recipe: Recipe, json_columns: Sequence[str], grams: Grams | None) -> None:
        self._recipe = recipe
        self._json_columns = json_columns
        self._grams = grams
        self._training = splits.training_sources(recipe)

    def of_example(self, example: Mapping[str, Any], split: str) -> Traits:
        column = self._recipe.dedupe
        digest = value_digests.of_example(example, column, column in self._json_columns) if column else b""
        if not (self._recipe.near_dedupe or self._grams):
            return Traits(digest, b"", None)
        columns = _ComparedColumns({name: [value] for name, value in example.items()}, self._json_columns)
        return self._with_words([digest], columns, split)[0]

    def of_batch(self, batch: pa.RecordBatch, split: str) -> list[Traits]:
        """One for each row, or none if the recipe asks for nothing."""
        column = self._recipe.dedupe
        if not (column or self._recipe.near_dedupe or self._grams):
            return []
        digests = value_digests.of_batch(batch, column, column in self._json_columns) if column else [b""] * len(batch)
        return self._with_words(digests, _ComparedColumns(batch, self._json_columns), split)

    def _with_words(self, digests: list[bytes], columns: "_ComparedColumns", split: str) -> list[Traits]:
        signatures = [b""] * len(digests)
        quotes = {}
        if self._recipe.near_dedupe:
            signatures = list(map(np.ndarray.tobytes, columns.signatures(self._recipe.near_dedupe)))
        if self._grams and split in self._training:
            name = text_column(self._recipe, columns.names)
            quotes = self._grams.quotes(columns.utf8(name), columns.words(name))
        return list(map(Traits, digests, signatures, map(quotes.get, range(len(digests)))))


def signatures_of(traits: Sequence[Traits]) -> np.ndarray:
    return np.frombuffer(b"".join(one.signature for one in traits), np.uint8).reshape(-1, SIGNATURE_BYTES)


def signatures_of_values(values: list[Any], column: str) -> np.ndarray:
    return _ComparedColumns({column: values}, ()).signatures(column)


def text_column(recipe: Recipe, names: Sequence[str]) -> str:
    """The one of these columns that `decontaminate` reads."""
    if recipe.decontaminate_column and recipe.decontaminate_column not in names:
        raise unknown("column in decontaminate_column", recipe.decontaminate_column, names)
    if not (name := recipe.decontaminate_column or next((name for name in _TEXT_COLUMNS if name in names), None)):
        raise UsageError(
            f"`decontaminate` reads the column `text` or `messages`, but the rows have {', '.join(names)[:300]}. "
            "Name one in `decontaminate_column`."
        )
    return name


def encoded(values: Sequence[Any], column: str, is_json: bool) -> list[bytes]:
    """Texts as UTF-8. Of JSON, only the strings count, however they are escaped."""
    if not all(isinstance(value, str) for value in values):
        raise UsageError(f"The column {column!r} holds no text, so `decontaminate` cannot read it.")
    return [(_strings_of(value) if is_json else value).encode(errors="replace") for value in values]


def _strings_of(text: str) -> str:
    try:
        return " ".join(benchmark_files.strings_in(json.loads(text))) or text
    except (ValueError, RecursionError):
        return text


class _ComparedColumns:
    """Splits a column into words only once."""

    def __init__(self, columns: pa.RecordBatch | dict[str, list[Any]], json_columns: Sequence[str]) -> None:
        self._columns = columns
        self._json_columns = json_columns
        self.names = list(columns) if isinstance(columns, dict) else columns.schema.names
        self._texts: dict[str, list[bytes]] = {}
        self._words: dict[str, texts.Words] = {}

    def signatures(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise unknown("column in near_dedupe", name, self.names)
        if self._is_text(name):
            return texts.of_texts(self.utf8(name), self.words(name))
        pictures = [rows.plain(name, value) for value in self._values(name)]
        if not all(map(images.is_image, pictures)):
            raise UsageError(
                f"`near_dedupe` compares texts, or images of uint8 or uint16, and the column {name!r} holds neither. "
                "`dedupe` finds equal values of any type."
            )
        return np.array(list(map(images.of_image, pictures)), np.uint8).reshape(-1, SIGNATURE_BYTES)

    def utf8(self, name: str) -> list[bytes]:
        if name not in self._texts:
            is_json = name in self._json_columns
            if isinstance(self._columns, dict) or is_json or not self._is_text(name):
                self._texts[name] = encoded(self._values(name), name, is_json)
            else:
                self._texts[name] = self._columns[name].cast(pa.binary()).to_pylist()
        return self._texts[name]

    def words(self, name: str) -> texts.Words:
        if name not in self._words:
            self._words[name] = texts.words_of(self.utf8(name))
        return self._words[name]

    def _is_text(self, name: str) -> bool:
        if isinstance(self._columns, dict):
            return isinstance(self._columns[name][0], str)
        return bool(self._columns[name].type == pa.string())

    def _values(self, name: str) -> list[Any]:
        if isinstance(self._columns, dict):
            return self._columns[name]
        return [example[name] for example in rows.to_examples(self._columns.select([name]))]
