"""The online ops for text. Their settings are the build's, from the manifest."""

import numpy as np
import pyarrow as pa

from prebatch import native
from prebatch.errors import UsageError
from prebatch.ops import text_compiled
from prebatch.ops.base import Batch, Context, Op, flag
from prebatch.ops.text_features import ATTRIBUTE, CODES, COLUMNS, TextFeatures


def _features(context: Context) -> TextFeatures:
    """A table without text has no features, so that one default `online` string suits every table."""
    if ATTRIBUTE not in context.attributes:
        raise UsageError("this dataset was not built by a text recipe or from a table.")
    return TextFeatures(**context.attributes[ATTRIBUTE] or {"bytes": False})


class MakeTextFeatures(Op):
    """Makes byte ids and projection codes from `text`, unless the stored ones are already right."""

    host_only = True
    random = True

    def __call__(self, batch: Batch, context: Context) -> Batch:
        features = _features(context)
        draws = context.training and features.is_random
        if not features.names or (not draws and all(name in batch for name in features.names)):
            return dict(batch)
        if "text" not in batch:
            columns = ["text", *(name for name in batch if name not in COLUMNS and not name.startswith("_"))]
            why = "training draws a new word window or distortion from" if draws else "it makes features from"
            raise UsageError(
                f"{why} the column 'text', which this batch lacks. Pass columns={columns} to ds.train or ds.eval."
            )
        seeds = None
        if draws:
            seeds = np.ascontiguousarray(context.draws().bits(np.arange(2))).view(np.uint64).reshape(-1)
        texts = np.asarray(batch["text"], object).reshape(-1)
        kernels = native.kernels()
        made = text_compiled.columns(kernels, features, texts, seeds) if kernels else None
        made = made or features.columns(pa.array(texts, pa.string()).fill_null(""), seeds)
        padding = np.flatnonzero(np.asarray(context.index) < 0)
        for values in made.values():
            values[padding] = 0  # Tags would give padding a length.
        return {**batch, **{name: rows.reshape(context.rows + rows.shape[1:]) for name, rows in made.items()}}


class ExpandProjection(Op):
    """Replaces the codes with `projection`. `quantize` rounds it as the original layer's 8-bit range does."""

    inflates = "dense projections"

    def __init__(self, quantize: bool = False) -> None:
        self._quantize = flag("quantize", quantize)

    def __call__(self, batch: Batch, context: Context) -> Batch:
        features = _features(context)
        result = dict(batch)
        if not features.projection:
            return result
        if not context.backend.has_uint32:
            raise UsageError("it does not run on tensors. Give it the batch as NumPy arrays.")
        if CODES not in batch or "seq_length" not in batch:
            raise UsageError(f"it needs {CODES!r} and 'seq_length'. Put the op text_features before it.")
        projection = features.expand(context.xp, result.pop(CODES), batch["seq_length"])
        if self._quantize:
            steps = context.xp.clip(context.xp.floor(projection * 127.5 + 0.5), -127, 128)
            projection = steps * np.float32(2 / 255)
        return {**result, "projection": projection}
