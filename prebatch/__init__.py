"""The shard format and the training-time reader."""

from prebatch.columns import Column
from prebatch.dataset import Dataset, open
from prebatch.errors import BadRecordError, CorruptDataError, InputError, PrebatchError, UsageError

__version__ = "0.1.0"

__all__ = [
    "BadRecordError",
    "Column",
    "CorruptDataError",
    "Dataset",
    "InputError",
    "PrebatchError",
    "UsageError",
    "open",
]
