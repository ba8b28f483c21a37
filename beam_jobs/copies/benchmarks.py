"""The texts that training data must not quote, as hashes of each 13 words in a row."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_jobs.recipe.keys import SPLIT_PREFIX
from prebatch import storage
from prebatch.errors import InputError
from prebatch.table.files import HASH_PAIR, Files
from prebatch.table.state import State
from prebatch.writer import pointers
from transforms.signatures import texts

CONTAMINATED = "contaminated"
GRAM_WORDS = 13
MAX_GRAMS = 1 << 26  # Every worker holds them all.
SUFFIX = ".grams"
ARTIFACT, FILE_NAME = "benchmarks", "benchmarks.grams"  # A dataset keeps them, for `append`.

_SIEVE_SLOTS_A_GRAM = 8


class Quote(NamedTuple):
    """What a contaminated text shares with a benchmark. Its dropped record has this in place of a file."""

    name: str  # Of the benchmark's text: a file and row, or what `names_of_rows` gives.
    words: str  # Empty for a row of the dataset, which may be removed from it one day.

    def to_text(self) -> str:
        return f"{self.name}\n{self.words}"

    @classmethod
    def from_text(cls, text: str) -> "Quote":
        name, _, words = text.rpartition("\n")
        return cls(name, words)

    @property
    def split(self) -> str | None:
        return self.name.removeprefix(SPLIT_PREFIX).rpartition(" ")[0] if self.name.startswith(SPLIT_PREFIX) else None

    @property
    def place(self) -> str:
        """Its name, for people."""
        return f"{SPLIT_PREFIX}{self.split}" if self.split else self.name


class QuotedRows:
    """Finds the keys of the evaluation rows that quotes name."""

    def __init__(self, files: Files, state: State) -> None:
        self._files = files
        self._state = state
        self._keys: dict[str, dict[str, str]] = {}

    def key_of(self, quote: Quote) -> str | None:
        """None for a file's text, and for a row that is not stored."""
        if not quote.split:
            return None
        if quote.split not in self._keys:
            keys: list[str] = []
            for row_set in self._state.primary:
                if row_set.source == quote.split:
                    keys += self._files.keys(row_set, np.flatnonzero(~self._files.removed(row_set)))
            self._keys[quote.split] = dict(zip(names_of_rows(quote.split, keys), keys, strict=True))
        return self._keys[quote.split].get(quote.name)


def names_of_rows(split: str, keys: pa.Array | Sequence[str]) -> list[str]:
    """They tell nothing of the keys."""
    return [f"{SPLIT_PREFIX}{split} {one:016x}" for one in pointers.hashed(keys, 0, HASH_PAIR)["hash"].tolist()]


class Grams:
    """Each hash once, in order, with the first of the texts that has it."""

    def __init__(self, hashes: np.ndarray, owners: np.ndarray, names: list[str]) -> None:
        self.hashes = hashes
        self.owners = owners
        self.names = names

    @classmethod
    def of_texts(cls, names: list[str], values: Sequence[bytes]) -> "Grams":
        """Only for `joined`, which puts them in order."""
        words = texts.words_of(values)
        hashes, places = words.grams(GRAM_WORDS)
        return cls(hashes, (np.searchsorted(words.edges, places, "right") - 1).astype(np.uint32), names)

    @classmethod
    def joined(cls, parts: Iterable["Grams"]) -> "Grams":
        hashes = [np.zeros(0, np.uint64)]
        owners = [np.zeros(0, np.uint32)]
        names: list[str] = []
        count = 0
        for part in parts:
            count += len(part.hashes)
            if count > MAX_GRAMS:
                raise InputError(
                    f"The texts that `decontaminate` names have over {MAX_GRAMS:,} words, which is the limit. Name "
                    "only the test sets."
                )
            hashes.append(part.hashes)
            owners.append(part.owners + np.uint32(len(names)))
            names += part.names
        distinct, firsts = np.unique(np.concatenate(hashes), return_index=True)
        return cls(distinct, np.concatenate(owners)[firsts], names)

    def write(self, url: str) -> None:
        owners = pa.DictionaryArray.from_arrays(self.owners, pa.array(self.names, pa.string()))
        batch = pa.record_batch({"hash": self.hashes, "owner": owners})
        with storage.writing(url) as file, pa.ipc.new_stream(file, batch.schema) as stream:
            stream.write_batch(batch)

    @classmethod
    def read(cls, url: str) -> "Grams":
        batch = pa.ipc.open_stream(storage.read(url)).read_next_batch()
        return cls(batch["hash"].to_numpy(), batch["owner"].indices.to_numpy(), batch["owner"].dictionary.to_pylist())

    def quotes(self, values: Sequence[bytes], words: texts.Words) -> dict[int, Quote]:
        """By its place, the first quote in each of the texts `values` that has one."""
        hashes, places = words.grams(GRAM_WORDS)
        suspects = np.flatnonzero(self._sieve[hashes & np.uint64(len(self._sieve) - 1)])
        known = np.searchsorted(self.hashes, hashes[suspects])
        is_known = self.hashes.take(known, mode="clip") == hashes[suspects]
        places = places[suspects[is_known]]
        owners = self.owners[known[is_known]]
        quotes = {}
        rows, firsts = np.unique(np.searchsorted(words.edges, places, "right") - 1, return_index=True)
        for row, first in zip(rows, firsts, strict=True):
            name = self.names[owners[first]]
            shared = texts.passage(values[row].decode(), places[first] - words.edges[row], GRAM_WORDS)
            quotes[int(row)] = Quote(name, "" if name.startswith(SPLIT_PREFIX) else " ".join(shared.split())[:300])
        return quotes

    @functools.cached_property
    def _sieve(self) -> np.ndarray:
        """Rules out most hashes with one look, where a search would take twenty."""
        sieve = np.zeros(1 << (_SIEVE_SLOTS_A_GRAM * len(self.hashes)).bit_length(), bool)
        sieve[self.hashes & np.uint64(len(sieve) - 1)] = True
        return sieve
