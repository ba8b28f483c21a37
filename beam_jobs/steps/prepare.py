"""From raw records to finished rows: decode, filter and preprocess."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from beam_jobs.copies.benchmarks import CONTAMINATED, Grams
from beam_jobs.copies.entries import Keyed
from beam_jobs.labels import joining
from beam_jobs.recipe import plugins
from beam_jobs.recipe.keys import HELD_OUT, Recipe
from beam_jobs.source import Example, Filtered, Packer, Record, Rows, Source
from beam_jobs.steps import dedupe, filtering, near_dedupe, value_digests
from beam_jobs.steps.filtering import Candidate, Outcome
from beam_jobs.steps.items import Item
from beam_jobs.steps.ledgers import TOKENS_FILTERED, TOKENS_READ
from beam_jobs.steps.traits import NO_TRAITS, TraitFinder, Traits, signatures_of
from prebatch.errors import BadRecordError, InputError
from prebatch.format.columns import DEFAULT_ROLES
from prebatch.ops.by_split import ops_for_split
from prebatch.writer import boxes, pointers, rows
from prebatch.writer.accounts import Dropped, Tally
from transforms import encoders, filters
from transforms.preprocess import Preprocess

# A group is one task for a decoder thread.
_GROUP_RECORDS = 32
_GROUP_ROWS = 1024
_GROUP_BYTES = 8 << 20


class _Row(Record):
    """A table's row, whose payload is its example."""

    __slots__ = ()


class Finished(NamedTuple):
    """Rows of one split, each with its pointer."""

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
    values: list[tuple[str, pa.Array, np.ndarray]] = dataclasses.field(default_factory=list)  # For `dedupe`.
    candidates: list[Keyed] = dataclasses.field(default_factory=list)  # For `near_dedupe`.
    tally: Tally = dataclasses.field(default_factory=Tally)


class Steps:
    """A recipe's offline work on examples. Making one checks it. `json_columns` are the source's."""

    def __init__(self, recipe: Recipe, json_columns: Sequence[str] = (), grams: Grams | None = None) -> None:
        self._recipe = recipe
        self._traits = TraitFinder(recipe, json_columns, grams)
        self._filters = filtering.loaded(recipe.filters, recipe.filters_after_preprocess)
        self._late_filters = filtering.loaded(recipe.filters_after_preprocess, recipe.filters)
        self._record_bytes = _GROUP_BYTES  # Decoded, as last seen. Small files can decode to huge rows.
        self._kept_bytes = _GROUP_BYTES  # The same, from the last group that kept a row.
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
        records: list[Record] = []
        examples: dict[str, list[Candidate]] = {}
        packer = source.packer()
        codecs = {} if packer else self._encoders  # Those of documents are for the packed rows.
        one_by_one = {item.split for item in group if codecs or self._works_on_examples(item.split)}
        for item in group if one_by_one else _joined(group):
            if isinstance(item, Rows) and item.split not in one_by_one:
                batch = rows.from_table(item.table)
                self._finish(prepared, item.split, batch, self._traits.of_batch(batch, item.split), packer, group)
            else:
                records += _records(item)
        for outcome in self._outcomes(source, records):
            if isinstance(outcome, Dropped):
                prepared.dropped.append(outcome)
            else:
                examples.setdefault(outcome.record.split, []).append(outcome)
        self._record_bytes = max((_bytes_of(kept[-1].example) for kept in examples.values()), default=1)
        self._kept_bytes = self._record_bytes if examples else self._kept_bytes
        for split, kept in examples.items():
            batch = rows.from_examples([one.example for one in kept], codecs)
            self._finish(prepared, split, batch, [one.traits for one in kept], packer, group)
        return prepared

    def singly(self, stream: Iterable[Item]) -> Iterator[Item]:
        """Takes apart tables whose rows are worked on one by one, which may make them far larger."""
        before = 0
        for item in stream:
            if isinstance(item, Rows) and self._works_on_examples(item.split):
                yield from _records(item, before)
            else:
                yield item
            before = max(before, item.position)

    def grouped(self, stream: Iterable[Item]) -> Iterator[list[Item]]:
        group: list[Item] = []
        records = size = 0
        for item in self.singly(stream):
            group.append(item)
            if isinstance(item, _Row):
                size += max(item.size, self._kept_bytes, _GROUP_BYTES // _GROUP_ROWS)
            elif isinstance(item, Record):
                records += 1
                size = size + max(item.size, self._record_bytes)
            else:
                size += _GROUP_BYTES if self._encoders else 8 * item.table.get_total_buffer_size()
            if records == _GROUP_RECORDS or size >= _GROUP_BYTES:
                yield group
                group = []
                records = 0
                size = 0
        if group:
            yield group

    def _works_on_examples(self, split: str) -> bool:
        has_filters = self._filters or self._late_filters or split in self._recipe.drop_empty_masks
        return bool(self.preprocess(split) or has_filters or boxes.named_in(self._recipe.roles))

    def _outcomes(self, source: Source, records: Iterable[Record]) -> Iterable[Outcome]:
        outcomes: Iterable[Outcome] = (Candidate(record, {}, NO_TRAITS) for record in records)
        outcomes = filtering.each(functools.partial(self._decoded, source), outcomes)
        outcomes = filtering.each(self._preprocessed, filtering.applied(self._filters, outcomes))
        return filtering.applied(self._late_filters, outcomes)

    def _decoded(self, source: Source, candidate: Candidate) -> Candidate:
        record = candidate.record
        if record.filtered:
            raise Filtered(record.filtered)
        if record.bad:
            raise BadRecordError(record.bad)
        example = {**(record.payload if isinstance(record, _Row) else source.decode(record)), "key": record.key}
        example = boxes.as_corners(example, self._recipe.roles)
        traits = self._traits.of_example(example, record.split)
        if record.split in self._recipe.drop_empty_masks and filters.has_empty_mask(example):
            raise Filtered("empty_mask")
        return Candidate(record, example, traits)

    def _preprocessed(self, candidate: Candidate) -> Candidate:
        record = candidate.record
        return candidate._replace(example={**self.preprocess(record.split)(candidate.example), "key": record.key})

    def _finish(
        self,
        prepared: Prepared,
        split: str,
        batch: pa.RecordBatch,
        traits: list[Traits],
        packer: Packer | None,
        group: list[Item],
    ) -> None:
        if "key" not in batch.schema.names or batch["key"].type != pa.string():
            raise InputError("A source's rows need a string column called `key`.")
        if any(one.quote for one in traits):
            batch, traits = _uncontaminated(prepared, split, batch, traits)
            if not len(batch):
                return
        tokens: np.ndarray | int = 0
        if packer:
            batch, kept, tokens = _tokenised(prepared, split, batch, packer, group)
            traits = list(itertools.compress(traits, kept))
        batch, row_pointers = joining.with_pointers(batch, self._recipe, bool(packer))
        if packer:
            row_pointers[pointers.TOKENS] = tokens
        prepared.finished.append(Finished(split, batch, row_pointers))
        if not traits or not (self._recipe.dedupe or self._recipe.near_dedupe):
            return
        labels = value_digests.of_labels(batch)
        if self._recipe.dedupe:
            entries = dedupe.entries((one.digest for one in traits), row_pointers, tokens, labels)
            row_pointers[joining.VALUE_FIELDS[0]] = entries["hash"]
            row_pointers[joining.VALUE_FIELDS[1]] = entries["check"]
            prepared.values.append((split, batch["key"], entries))
        if self._recipe.near_dedupe:
            row_pointers[joining.SIGNATURE_FIELD] = signatures_of(traits)
            candidates = near_dedupe.candidates(self._recipe, split, row_pointers, tokens, labels)
            prepared.candidates.append(Keyed(candidates, batch["key"]))


def _uncontaminated(
    prepared: Prepared, split: str, batch: pa.RecordBatch, traits: list[Traits]
) -> tuple[pa.RecordBatch, list[Traits]]:
    for row, one in enumerate(traits):
        if one.quote:
            prepared.dropped.append(Dropped(split, batch["key"][row].as_py(), one.quote.to_text(), CONTAMINATED, False))
    return batch.filter([not one.quote for one in traits]), [one for one in traits if not one.quote]


def _tokenised(
    prepared: Prepared, split: str, batch: pa.RecordBatch, packer: Packer, group: list[Item]
) -> tuple[pa.RecordBatch, np.ndarray, np.ndarray]:
    """The documents that stay, which of the rows they are, and their lengths. Accounts for the others."""
    table, lengths, filtered, bad = packer.tokenised(batch)
    kept = np.ones(len(batch), bool)
    files = {key: item.file for item in group for key in _keys_of(item)} if bad else {}
    for row, reason in sorted((filtered | bad).items()):
        key = batch["key"][row].as_py()
        kept[row] = False
        prepared.dropped.append(Dropped(split, key, files.get(key, ""), reason, row in bad, tokens=int(lengths[row])))
    prepared.tally.counts[split, TOKENS_READ] += int(lengths.sum())
    prepared.tally.counts[split, TOKENS_FILTERED] += int(lengths[~kept].sum())
    documents = rows.from_table(table)
    return documents if kept.all() else documents.filter(kept), kept, lengths[kept]


def _keys_of(item: Item) -> list[str]:
    return [item.key] if isinstance(item, Record) else item.table["key"].to_pylist()


def _joined(group: list[Item]) -> Iterator[Item]:
    """Makes one table of small neighbours, as many small files give."""

    def sort(item: Item) -> object:
        return (item.split, item.table.schema) if isinstance(item, Rows) else None

    for kind, alike in itertools.groupby(group, sort):
        items = list(alike)
        if kind and items[1:]:
            tables = [item.table for item in items if isinstance(item, Rows)]
            items = [Rows(items[0].split, pa.concat_tables(tables), items[0].file)]
        yield from items


def _bytes_of(example: Example) -> int:
    return sum(len(one) if isinstance(one, str | bytes) else getattr(one, "nbytes", 8) for one in example.values())


def _records(item: Item, before: int = 0) -> Iterator[Record]:
    """`before` is the position at which a table starts."""
    if isinstance(item, Record):
        yield item
        return
    count = len(item.table)
    size = item.table.nbytes // max(count, 1)
    for number, example in enumerate(rows.to_examples(rows.from_table(item.table)), 1):
        position = before + (item.position - before) * number // count
        yield _Row(item.split, example["key"], item.file, example, size, position)
