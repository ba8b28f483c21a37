"""The shard format and the training-time reader."""

from prebatch.errors import BadRecordError, CorruptDataError, InputError, PrebatchError, UsageError
from prebatch.format.columns import Column
from prebatch.reader.dataset import Dataset, open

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
