"""What the JAX and TensorFlow adapters share: which columns to read, and what a batch will look like."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from prebatch.ops import Online
from prebatch.ops.text_features import ATTRIBUTE
from prebatch.reader import gather
from prebatch.reader.batching import Batch
from prebatch.reader.dataset import Dataset, ops_for_split, pair_seeds
from prebatch.reader.hosts import whole_number

THREADS = 4  # For ops on the host. Each keeps two batches in memory.


@dataclasses.dataclass(frozen=True)
class Feed:
    """One stream's ops, and the columns that it reads."""

    online: Online
    columns: tuple[str, ...]
    only_for_ops: tuple[str, ...]  # Those of `columns` that the user did not ask for.
    blank: Batch  # One row of padding, from which the ops' shapes follow without reading any data.

    @classmethod
    def of(cls, dataset: Dataset, columns: Sequence[str] | None, ops: str | None, training: bool, seed: int) -> "Feed":
        online = dataset.online(ops, training=training, seed=seed)
        spec, asked = dataset.spec, dataset._columns(columns)
        if ops is None:
            ops = ops_for_split(dataset.manifest.recipe.get("online", ""), dataset.split)
        needs_text = "text_features" in ops and dataset.manifest.attributes.get(ATTRIBUTE)
        needs_sizes = ops and dataset.manifest.splits[dataset.split].whole_image
        needed = ("text",) * bool(needs_text) + ("height", "width") * bool(needs_sizes)
        added = tuple(name for name in needed if name in spec and name not in asked)
        blank = {name: gather.blank(spec[name], 1) for name in asked + added}
        blank["_index"] = np.full(1, -1, np.int64)
        blank |= {"_epoch": np.zeros(1, np.int32)} if training else {"_mask": np.zeros(1, bool)}
        return cls(online, asked + added, added, blank)

    @classmethod
    def pair(
        cls,
        dataset: Dataset,
        columns: Sequence[str] | None,
        ops: str | None,
        labelled_ops: str | None,
        training: bool,
        seed: int,
    ) -> tuple["Feed", "Feed"]:
        """An unlabelled and a labelled stream. A row that is in both is augmented in two ways."""
        first, second = pair_seeds(whole_number("seed", seed))
        labelled = dataset.labelled() if training else dataset
        return cls.of(dataset, columns, ops, training, first), cls.of(labelled, columns, labelled_ops, training, second)

    def all_ops(self, batch: Batch) -> Batch:
        return {name: values for name, values in self.online(batch).items() if name not in self.only_for_ops}


def columns_of(feeds: Sequence[Feed]) -> list[str]:
    return list(dict.fromkeys(name for feed in feeds for name in feed.columns))
