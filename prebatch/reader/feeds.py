"""What the adapters share: which columns to read, and what a batch will look like."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from prebatch.format import codecs
from prebatch.format.columns import Spec
from prebatch.ops import Online, Ops
from prebatch.ops.text_features import ATTRIBUTE
from prebatch.reader import gather
from prebatch.reader.gather import Batch
from prebatch.reader.hosts import whole_number
from prebatch.reader.source import BatchSource, pair_seeds

THREADS = 4  # For ops on the host. Each keeps two batches in memory.


@dataclasses.dataclass(frozen=True)
class Reading:
    """The arguments of `train` and `eval` that decide a batch's columns."""

    columns: Sequence[str] | None
    pad_to: Mapping[str, int] | None = None
    truncate: bool = False


@dataclasses.dataclass(frozen=True)
class Feed:
    """One stream's ops, and the columns that it reads."""

    spec: Spec
    ops: Ops
    online: Online
    reading: Reading  # With the columns that the ops need.
    only_for_ops: tuple[str, ...]  # Those that the user did not ask for.
    images: tuple[str, ...]  # The names that ops treat as images.
    blank: Batch  # One row of padding, from which the ops' shapes follow without reading any data.

    @classmethod
    def of(cls, source: BatchSource, reading: Reading, ops: Ops | None, training: bool, seed: int) -> "Feed":
        settings = source.op_settings(ops)
        spec = source.spec
        online = source.online(ops, training=training, seed=seed, threads=1)  # The adapters have threads of their own.
        needs_text = online.has("text_features") and settings.attributes.get(ATTRIBUTE)
        needed = ["text"] if needs_text else []
        if settings.ops and settings.whole_image:
            needed += ["height", "width"]
        asked, lengths = source.chosen_columns(reading.columns, reading.pad_to, may_be_empty=bool(needs_text))
        added = tuple(name for name in needed if name in spec and name not in asked)

        blank = Batch()
        for name in asked + added:
            blank |= gather.blanks(name, spec[name], 1, gather.Form(pad=lengths))
        blank |= source.blank_counters(training)
        images = online.image_names
        return cls(spec, settings.ops, online, Reading(asked + added, lengths, reading.truncate), added, images, blank)

    @classmethod
    def pair(
        cls, source: BatchSource, reading: Reading, ops: Ops | None, labelled_ops: Ops | None, training: bool, seed: int
    ) -> tuple["Feed", "Feed"]:
        """An unlabelled and a labelled stream. A row that is in both is augmented in two ways."""
        first, second = pair_seeds(whole_number("seed", seed))
        labelled = source.labelled() if training else source
        return cls.of(source, reading, ops, training, first), cls.of(labelled, reading, labelled_ops, training, second)

    def blank_like(self, spec: Spec) -> Batch:
        """`blank`, with the shapes of another of the source's `specs`."""
        other = [name for name in self.reading.columns or () if spec[name].shape != self.spec[name].shape]
        return self.blank | {name: gather.blank(spec[name], 1) for name in other}

    def all_ops(self, batch: Batch) -> Batch:
        if not self.ops:
            return batch
        return {name: values for name, values in self.online(batch).items() if name not in self.only_for_ops}


def arguments(feeds: Sequence[Feed]) -> dict[str, Any]:
    """For the loop that serves these streams."""
    columns = dict.fromkeys(name for feed in feeds for name in feed.reading.columns or ())
    return {**vars(feeds[0].reading), "columns": list(columns)}


def packed_columns(sides: Sequence[Feed]) -> dict[str, tuple[int, ...]]:
    """The `blocks` columns that go to the device undecoded, and their shapes: all, unless an op runs on the host."""
    if any(feed.online.has_host_work for feed in sides):
        return {}
    return {
        name: column.shape
        for name, column in sides[0].spec.items()
        if column.codec == codecs.BLOCKS and sides[-1].spec.get(name) == column
    }
