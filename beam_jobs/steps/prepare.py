"""From a unit's raw records to finished rows: route, decode, filter and preprocess."""

import dataclasses
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from beam_jobs.formats import keylists
from beam_jobs.labels.rules import NO_LABEL
from beam_jobs.recipe import plugins, splits
from beam_jobs.recipe.keys import HELD_OUT, Recipe
from beam_jobs.source import CONFIDENCE, LABELLED, PREDICTION, Example, Filtered, Record, Rows, Source
from beam_jobs.steps import pointers
from beam_jobs.steps.job import Job, Task
from prebatch import threads
from prebatch.errors import BadRecordError, InputError, PrebatchError
from prebatch.format.columns import DEFAULT_ROLES
from prebatch.reader.dataset import ops_for_split
from prebatch.writer import rows
from transforms import encoders, filters
from transforms.preprocess import Preprocess

Item = Record | Rows

NOT_IN_SUBSET = "not_in_subset"

# A group is one task for a decoder thread.
_GROUP_RECORDS = 32
_GROUP_BYTES = 8 << 20
_MAX_DECODERS = 16


class Dropped(NamedTuple):
    split: str
    key: str
    file: str
    reason: str
    is_bad: bool  # Quarantined, as opposed to filtered.


class Finished(NamedTuple):
    """Rows of one split, each with its pointer, in shuffle order."""

    split: str
    rows: pa.RecordBatch
    pointers: np.ndarray


@dataclasses.dataclass
class Prepared:
    """What became of a group of items."""

    items: int
    position: int
    finished: list[Finished] = dataclasses.field(default_factory=list)
    dropped: list[Dropped] = dataclasses.field(default_factory=list)


class Steps:
    """A recipe's offline work on examples. Making one checks it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._filters = {path.replace(":", ".").rpartition(".")[2]: plugins.load(path) for path in recipe.filters}
        self._encoders = {name: encoders.encoder(setting) for name, setting in recipe.codecs.items()}
        own_ops = {name: plugins.load(path) for name, path in recipe.ops.items()}
        specs = recipe.preprocess.values() if isinstance(recipe.preprocess, dict) else [recipe.preprocess]
        self._programs = {
            spec: Preprocess(spec, dialect=recipe.dialect, roles=DEFAULT_ROLES | recipe.roles, plugins=own_ops)
            for spec in ("", *specs)
        }

    def preprocess(self, split: str) -> Preprocess:
        recipe = self._recipe
        has_own_ops = isinstance(recipe.preprocess, dict) and split in recipe.preprocess
        if recipe.holdout and split == HELD_OUT and not has_own_ops:
            split = recipe.training_splits[0]
        return self._programs[ops_for_split(recipe.preprocess, split)]

    def prepare(self, source: Source, group: list[Item]) -> Prepared:
        prepared = Prepared(len(group), group[-1].position)
        examples: dict[str, list[Example]] = {}
        for item in group:
            if isinstance(item, Rows) and not self._works_on_examples(item.split):
                prepared.finished.append(self._finish(item.split, rows.from_table(item.table)))
                continue
            for record in _records(item):
                outcome = self._example(record, source if record is item else None)
                if isinstance(outcome, Dropped):
                    prepared.dropped.append(outcome)
                else:
                    examples.setdefault(record.split, []).append(outcome)
        for split, kept in examples.items():
            prepared.finished.append(self._finish(split, rows.from_examples(kept, self._encoders)))
        return prepared

    def _works_on_examples(self, split: str) -> bool:
        return bool(self.preprocess(split) or self._filters or self._encoders or split in self._recipe.drop_empty_masks)

    def _example(self, record: Record, source: Source | None) -> Example | Dropped:
        try:
            if record.filtered:
                raise Filtered(record.filtered)
            if record.bad:
                raise BadRecordError(record.bad)
            example = {**(source.decode(record) if source else record.payload), "key": record.key}
            if record.split in self._recipe.drop_empty_masks and filters.has_empty_mask(example):
                raise Filtered("empty_mask")
            for name, keeps in self._filters.items():
                if not keeps(example):
                    raise Filtered(name)
            return {**self.preprocess(record.split)(example), "key": record.key}
        except (Filtered, BadRecordError) as error:
            return Dropped(record.split, record.key, record.file, str(error), isinstance(error, BadRecordError))
        except Exception as error:
            if not isinstance(error, PrebatchError) or record.key not in str(error):
                error.add_note(f"At record {record.key} of {record.file}.")
            raise

    def _finish(self, split: str, batch: pa.RecordBatch) -> Finished:
        """Moves what steers labelling into the pointers, and sorts."""
        if "key" not in batch.schema.names or batch["key"].type != pa.string():
            raise InputError("A source's rows need a string column called `key`.")
        found = pointers.blank(batch["key"].to_pylist(), self._recipe.seed)
        if "label" in batch.schema.names and pa.types.is_integer(batch["label"].type):
            labels = batch["label"].to_numpy()
            found["label"] = np.where(labels == labels.astype(np.int32), labels, np.int32(NO_LABEL))
        for name, field in ((PREDICTION, "prediction"), (CONFIDENCE, "confidence"), (LABELLED, "is_labelled")):
            if name in batch.schema.names:
                found[field] = batch[name].to_numpy(zero_copy_only=False)
                batch = batch.drop_columns(name)
        found["size"] = rows.sizes(batch)
        order = np.argsort(found["hash"])
        return Finished(split, batch.take(order), found[order])


def items(job: Job, task: Task) -> Iterator[Item]:
    return routed(job.recipe, job.source(task).read(job.unit(task)), task.is_unlabelled)


def routed(recipe: Recipe, stream: Iterable[Item], is_unlabelled: bool) -> Generator[Item]:
    """A unit's items after the rules that need only a key: `holdout`, `splits` and `subset`."""
    holdout = None if is_unlabelled else recipe.holdout
    subset = keylists.key_set(recipe.subset) if recipe.subset and not is_unlabelled else None
    limited = set(recipe.subset_splits or splits.trained_on(recipe)) if subset else set()

    def split_of(split: str, key: str) -> str:
        # No seed enters the hash, so the same images are held out in every build.
        if holdout and split == recipe.training_splits[0] and xxhash.xxh3_64_intdigest(key.encode()) < holdout * 2**64:
            return HELD_OUT
        return split

    def is_left_out(split: str, key: str) -> bool:
        return subset is not None and split in limited and key not in subset

    for item in stream:
        if isinstance(item, Record):
            split = split_of(item.split, _checked_key(item))
            if is_left_out(split, item.key):
                item = Record(split, item.key, item.file, position=item.position, filtered=NOT_IN_SUBSET)
            if splits.is_wanted(recipe, split):
                yield item if split == item.split else dataclasses.replace(item, split=split)
        elif holdout or subset:
            keys = item.table["key"].to_pylist()
            routes = np.array([split_of(item.split, key) for key in keys])
            for split in filter(lambda name: splits.is_wanted(recipe, name), np.unique(routes).tolist()):
                left_out = np.array([is_left_out(split, key) for key in keys])
                for row in np.flatnonzero((routes == split) & left_out):
                    yield Record(split, keys[row], item.file, position=item.position, filtered=NOT_IN_SUBSET)
                if (kept := (routes == split) & ~left_out).any():
                    yield dataclasses.replace(item, split=split, table=item.table.filter(kept))
        elif len(item.table) and splits.is_wanted(recipe, item.split):
            yield item


def decoder_threads(job: Job, task: Task) -> int:
    """As many as the unit's share of the input is worth: a lone gzip stream gets every core."""
    cores = threads.cores()
    return max(min(round(2 * cores * task.size / max(job.input_bytes, 1)), cores, _MAX_DECODERS), 1)


def grouped(stream: Iterable[Item]) -> Iterator[list[Item]]:
    group: list[Item] = []
    size = 0
    for item in stream:
        group.append(item)
        size += item.size if isinstance(item, Record) else _GROUP_BYTES
        if len(group) == _GROUP_RECORDS or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _records(item: Item) -> Iterable[Record]:
    if isinstance(item, Record):
        return [item]
    examples = rows.to_examples(rows.from_table(item.table))
    return (Record(item.split, example["key"], item.file, example) for example in examples)


def _checked_key(record: Record) -> str:
    try:
        record.key.encode()
    except (UnicodeEncodeError, AttributeError):
        raise InputError(f"The key {record.key!r} in {record.file!r} is not UTF-8 text. Rename it.") from None
    return record.key
