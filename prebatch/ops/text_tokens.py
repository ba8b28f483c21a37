"""From texts to word windows, byte ids and tokens, a whole Arrow column at a time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch.ops.text_hash import bytes_of

BYTE_OFFSET = 3  # Ids 0 to 2 are reserved, and 0 pads.


def places(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For items laid end to end, `counts[i]` of them in row i: each one's row, and its place in the row."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]


def words_of(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """All the words between runs of ASCII whitespace, and how many each text has."""
    texts = pc.ascii_trim_whitespace(texts)
    nothing = pa.scalar(None, texts.type)  # An empty string would split into one empty word.
    words = pc.ascii_split_whitespace(pc.if_else(pc.equal(texts, ""), nothing, texts))
    return words.flatten(), pc.list_value_length(words).fill_null(0).to_numpy().astype(np.int64)


def window(texts: pa.Array, size: int, draws: np.ndarray | None = None) -> pa.Array:
    """At most `size` consecutive words of each text, joined by spaces: the first or, given a uniform draw
    from [0, 1) for each text, any."""
    words, counts = words_of(texts)
    skip = 0 if draws is None else (draws * (np.maximum(counts - size, 0) + 1)).astype(np.int64)
    return _joined(*_runs(words, counts, size, skip))


def byte_ids(texts: pa.Array, width: int) -> tuple[np.ndarray, np.ndarray]:
    """int32 [texts, width], and how many of each row's ids are not padding."""
    data, edges = bytes_of(pc.binary_slice(texts.cast(pa.binary()), 0, width))
    lengths = np.diff(edges).astype(np.int32)
    ids = np.zeros((len(texts), width), np.int32)
    ids[np.arange(width) < lengths[:, None]] = data.astype(np.int32) + BYTE_OFFSET
    return ids, lengths


def tokens_of(
    texts: pa.Array, limit: int, *, separators: str, split_on_space: bool, vocabulary: str
) -> tuple[pa.Array, np.ndarray]:
    """The first `limit` tokens of each window, in lower case, and how many each has."""
    for separator in sorted(set(separators) - {" "}):
        texts = pc.replace_substring(texts, separator, " '" if separator == "'" else f" {separator} ")
    texts = pc.utf8_lower(texts)  # One code point at a time, as the original does and `str.lower` does not.
    words, counts = words_of(texts)
    tokens, counts = _runs(*((words, counts) if split_on_space else _characters(_joined(words, counts))), limit)
    if vocabulary:
        others = "[^" + "".join(rf"\x{{{ord(character):x}}}" for character in vocabulary) + "]"
        distinct = tokens.dictionary_encode()
        tokens = pc.replace_substring_regex(distinct.dictionary, others, "").take(distinct.indices)
    return tokens, counts


def _characters(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    data, edges = bytes_of(texts)
    starts = np.flatnonzero(data & 0xC0 != 0x80)
    offsets = np.append(starts, len(data)).astype(np.int32)
    characters = pa.StringArray.from_buffers(len(starts), pa.py_buffer(offsets), pa.py_buffer(data))
    return characters, np.diff(np.searchsorted(starts, edges))


def _runs(items: pa.Array, counts: np.ndarray, size: int, skip: np.ndarray | int = 0) -> tuple[pa.Array, np.ndarray]:
    """Keeps at most `size` items of each row, after the first `skip`."""
    if not (counts > size).any():
        return items, counts
    kept = np.minimum(counts, size)
    rows, place = places(kept)
    return items.take((np.cumsum(counts) - counts + skip)[rows] + place), kept


def _joined(words: pa.Array, counts: np.ndarray) -> pa.Array:
    offsets = np.append(0, np.cumsum(counts)).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, words), " ")
