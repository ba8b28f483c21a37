"""The text columns that a build stores."""

import numpy as np
import pyarrow as pa

from prebatch.ops.text_features import TextFeatures
from prebatch.ops.text_hash import CODE_WORDS


def stored_features(features: TextFeatures, texts: pa.Array) -> dict[str, np.ndarray]:
    """The features of each text's evaluation window."""
    return features.columns(texts) if features.names else {}


def row_bytes(features: TextFeatures | None) -> int:
    """About how much `stored_features` adds to a row."""
    if not features:
        return 0
    ids = features.gbst_max_token_len or features.max_seq_len
    return 4 * (ids * features.bytes + CODE_WORDS * features.max_seq_len * features.projection)


def multi_hot(count: int, rows: np.ndarray, numbers: np.ndarray, classes: int) -> np.ndarray:
    """float32 [count, classes], with a 1 for each (row, class number) whose number is not negative."""
    labels = np.zeros((count, classes), np.float32)
    labels[rows[numbers >= 0], numbers[numbers >= 0]] = 1
    return labels
