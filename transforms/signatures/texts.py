"""Texts as hashes of their words, and the MinHash of those. prebatch/native/minhash.c gives the same bits."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prebatch import native
from transforms import signatures
from transforms.signatures import BODY_BYTES, SIGNATURE_BYTES, TEXT, letters, mixed

SHINGLE_WORDS = 5

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FACTORS = mixed(np.arange(1, BODY_BYTES + 1, dtype=np.uint64) * _GOLDEN).astype(np.uint32) | np.uint32(1)
_SHINGLES_AT_ONCE = 4096


class Words(NamedTuple):
    """Text `i` has the words from `edges[i]` to `edges[i + 1]`."""

    hashes: np.ndarray
    edges: np.ndarray

    def grams(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The hash of each `length` words in a row within one text, and the place of their first in `hashes`."""
        grams = _in_a_row(self.hashes, length)
        ends = np.repeat(self.edges[1:], np.diff(self.edges))[: len(grams)]
        places = np.flatnonzero(np.arange(length, length + len(grams)) <= ends)
        return grams[places], places


def words_of(texts: Sequence[bytes]) -> Words:
    """The words of some UTF-8 texts. Case, accents, spaces and punctuation do not count.

    >>> words_of([b"It's one.", "IT S Óne".encode()]).edges.tolist()
    [0, 3, 6]
    """
    if not (kernels := native.kernels()):
        hashes = [_split(text.decode())[0] for text in texts]
        return Words(np.concatenate([np.zeros(0, np.uint64), *hashes]), _edges(hashes))
    joined = b"".join(texts)
    room = np.empty(len(joined), np.uint64)
    edges = np.empty(len(texts) + 1, np.int64)
    kernels.word_hashes(joined, _edges(texts), letters.table(), room, edges)
    return Words(room[: edges[-1]], edges)


def passage(text: str, first: int, count: int) -> str:
    """Some of a text's words, as they are written there.

    >>> passage("One, two; three, four.", 1, 2)
    'two; three'
    """
    _, starts, stops = _split(text)
    return text[starts[first] : stops[first + count - 1]]


def of_texts(texts: Sequence[bytes], words: Words) -> np.ndarray:
    """A signature for each of `texts`, given their `words`: one byte of each of 112 minima over the shingles.

    Two agree in about that share of their bytes which is the Jaccard similarity of the texts' shingles. A text of
    under five words is one shingle, and one of no words is compared by its bytes.
    """
    minima = np.empty((len(texts), BODY_BYTES), np.uint32)
    if kernels := native.kernels():
        kernels.min_hashes(words.hashes, words.edges, _FACTORS, minima)
    else:
        for row, (start, stop) in enumerate(itertools.pairwise(words.edges.tolist())):
            minima[row] = _minima(words.hashes[start:stop])
    made = np.full((len(texts), SIGNATURE_BYTES), TEXT, np.uint8)
    made[:, 1:] = minima * np.uint32(0x9E3779B1) >> 24  # A minimum's own high bits are mostly 0.
    for row in np.flatnonzero(np.diff(words.edges) == 0).tolist():
        made[row] = signatures.of_exact(TEXT, texts[row])
    return made


def _edges(parts: Sequence[bytes] | Sequence[np.ndarray]) -> np.ndarray:
    return np.array([0, *itertools.accumulate(map(len, parts))], np.int64)


def _split(text: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each word's hash, and the characters at which it starts and stops."""
    codes = np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)
    table = letters.table()
    folded = np.where(codes < len(table), table.take(codes, mode="clip"), codes | letters.ALONE)
    places = np.flatnonzero(folded != letters.SKIPPED)
    folded = folded[places]
    is_joining = (folded != letters.BREAK) & (folded < letters.ALONE)
    is_first = np.ones(len(folded), bool)
    is_first[1:] = ~(is_joining[1:] & is_joining[:-1])
    is_letter = folded != letters.BREAK
    folded = folded[is_letter]
    places = places[is_letter]
    starts = np.flatnonzero(is_first[is_letter])
    if not len(starts):
        return np.zeros(0, np.uint64), starts, starts
    lengths = np.diff(starts, append=len(folded))
    lasts = starts + lengths - 1
    powers = _GOLDEN ** (np.repeat(lasts, lengths) - np.arange(len(folded))).astype(np.uint64)
    return mixed(np.add.reduceat(folded * powers, starts)), places[starts], places[lasts] + 1


def _in_a_row(hashes: np.ndarray, length: int) -> np.ndarray:
    sums = np.zeros(max(len(hashes) - length + 1, 0), np.uint64)
    for offset in range(length):
        sums *= _GOLDEN
        sums += hashes[offset : offset + len(sums)]
    return mixed(sums)


def _minima(hashes: np.ndarray) -> np.ndarray:
    """All 64 bits of a shingle count, or a million short texts would have a hundred false pairs."""
    shingles = _in_a_row(hashes, min(len(hashes), SHINGLE_WORDS))
    low = shingles.astype(np.uint32)[:, None]
    high = (shingles >> np.uint64(32)).astype(np.uint32)[:, None]
    parts = (slice(start, start + _SHINGLES_AT_ONCE) for start in range(0, len(shingles), _SHINGLES_AT_ONCE))
    return np.min([(low[part] * _FACTORS + high[part]).min(axis=0) for part in parts], axis=0)
