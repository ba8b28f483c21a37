"""`TextFeatures.columns` on the compiled kernel, which gives the same bits."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch.format import codecs
from prebatch.ops.text_features import COLUMNS, TextFeatures
from prebatch.ops.text_hash import CODE_WORDS, bytes_of

_CASED_BELOW = 0x20000  # Unicode has no letters with a case past its first two planes.
_SURROGATES = slice(0xD800, 0xE000)
_KEPT = 1 << 21


def columns(
    kernels: Any, features: TextFeatures, texts: np.ndarray, seeds: np.ndarray | None
) -> dict[str, np.ndarray] | None:
    """None if some text is not a `str`."""
    width = features.gbst_max_token_len or features.max_seq_len
    words = features.max_seq_len
    kinds = zip(COLUMNS, ((width,), (), (words, CODE_WORDS), ()), ("int32", "int32", "uint32", "float32"), strict=True)
    made = {name: codecs.empty((len(texts), *shape), dtype) for name, shape, dtype in kinds if name in features.names}
    training = seeds is not None
    settings = (
        *(words, width, training and features.random_window, features.add_bos_tag, features.add_eos_tag),
        *(features.split_on_space, bool(features.vocabulary), training * features.distortion_probability),
    )
    is_done = kernels.text_features(
        tuple(texts.tolist()),
        seeds if training else np.zeros(len(texts), np.uint64),
        settings,
        features.token_separators.encode(),
        _characters(features.vocabulary) if features.projection else b"",
        [made.get(name, bytearray()) for name in COLUMNS],
    )
    return made if is_done else None


@functools.lru_cache(maxsize=8)
def _characters(vocabulary: str) -> np.ndarray:
    """For each code point, its lower case by Arrow's own table, and whether the vocabulary has it."""
    kept = [ord(character) for character in vocabulary]
    table = np.arange(max([_CASED_BELOW, *kept]) + 1, dtype=np.uint32)
    table[_SURROGATES] = 0
    lower, _ = bytes_of(pc.utf8_lower(_as_arrow(table.tobytes().decode("utf-32-le").encode())))
    table[:] = np.frombuffer(lower.tobytes().decode().encode("utf-32-le"), np.uint32)
    table[kept] |= _KEPT
    return table


def _as_arrow(text: bytes) -> pa.Array:
    """Unlike `pa.array`, this does not import pandas."""
    return pa.StringArray.from_buffers(1, pa.py_buffer(np.array([0, len(text)], np.int32)), pa.py_buffer(text))
