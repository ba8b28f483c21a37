"""`prebatch show`: the rows of a training step or of given keys, as text or as a page."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from prebatch.errors import UsageError
from prebatch.format.columns import as_rows
from prebatch.reader.dataset import Dataset
from prebatch.reader.gather import Batch
from prebatch.reader.mixing import Mix
from prebatch.reader.schedules import BatchSize
from prebatch.reader.source import BatchSource
from prebatch.report import document_keys, documents, page
from prebatch.report.cards import Cards
from prebatch.report.markup import Html, clipped, joined, tag
from prebatch.table.document_contents import Decode

_CHARACTERS = 2_000
_NUMBERS = 32
_BYTES = 32
_TAKEN_BYTES = 64 << 20  # Of decoded rows in memory at once.
_TAKEN_ROWS = 256

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class RowsToShow:
    """The rows to show, of which nothing is read yet."""

    title: str
    datasets: Sequence[Dataset]
    counters: Batch  # Each row's `_index` and, where it has them, its `_source`, `_epoch` and `_turn`.

    def rows(self, source: int | None = None) -> Iterator[Row]:
        """In order, with every column: all, or those of one dataset."""
        sources = self.counters.get("_source", np.zeros(len(self.counters["_index"]), np.int32))
        places = np.arange(len(sources)) if source is None else np.flatnonzero(sources == source)
        row_bytes = max(_row_bytes(dataset) for dataset in self.datasets)
        size = min(max(_TAKEN_BYTES // max(row_bytes, 1), 1), _TAKEN_ROWS)
        for start in range(0, len(places), size):
            part = places[start : start + size]
            taken = {
                number: _rows(self.datasets[number], self.counters["_index"][part[sources[part] == number]])
                for number in set(sources[part].tolist())
            }
            for place in part:
                yield next(taken[sources[place]]) | {name: values[place] for name, values in self.counters.items()}


@dataclasses.dataclass(frozen=True)
class ChosenDocuments:
    title: str
    dataset: Dataset
    documents: list[document_keys.Document]


def of_step(source: BatchSource, step: int, batch_size: BatchSize, seed: int) -> RowsToShow:
    """The rows of that global batch."""
    counters = source.counters_of_step(step, batch_size, seed=seed)
    parts = source.datasets if isinstance(source, Mix) else [source]
    datasets = [cast(Dataset, part.stored_datasets[0]) for part in parts]
    name = f"a mix of {len(parts):,} datasets" if isinstance(source, Mix) else datasets[0].split
    title = f"Step {step:,} of {name}, with batch size {len(counters['_index']):,} and seed {seed}"
    return RowsToShow(title, datasets, counters)


def of_keys(dataset: Dataset, keys: Sequence[str]) -> RowsToShow | ChosenDocuments:
    if _is_packed(dataset) and (whole := document_keys.find(dataset, keys)):
        noun = "documents" if len(keys) > 1 else "document"
        return ChosenDocuments(f"{len(keys):,} {noun} of {dataset.split}", dataset, whole)
    try:
        indices = dataset.find(keys)
    except KeyError as error:
        others = [name for name in dataset.manifest.splits if name != dataset.split]
        hint = f" Try --split with one of {', '.join(others)}." if others else ""
        problem = error.args[0].replace("No row", "No document or row", 1) if _is_packed(dataset) else error.args[0]
        raise UsageError(problem + hint) from None
    title = f"{len(keys):,} {'row' if len(keys) == 1 else 'rows'} of {dataset.split}"
    return RowsToShow(title, [dataset], {"_index": indices})


def as_texts(chosen: RowsToShow | ChosenDocuments) -> Iterator[str]:
    """The title, and then a paragraph for each row or document."""
    yield chosen.title
    if isinstance(chosen, RowsToShow):
        yield from _texts_of_rows(chosen)
        return
    decode = documents.decoder(chosen.dataset.root, chosen.dataset.manifest)
    for columns, tokens in chosen.documents:
        yield "\n" + _aligned(_lines(columns, []) | documents.whole_line(tokens, decode))


def _texts_of_rows(chosen: RowsToShow) -> Iterator[str]:
    @functools.cache
    def decoder(source: int) -> Decode | None:
        dataset = chosen.datasets[source]
        return documents.decoder(dataset.root, dataset.manifest)

    for row in chosen.rows():
        source = int(row.get("_source", 0))
        dataset = chosen.datasets[source]
        lines = _lines(row, dataset.classes or [])
        if _is_packed(dataset):
            lines |= documents.lines(row, decoder(source))
        yield "\n" + _aligned(lines)


def as_page(chosen: RowsToShow | ChosenDocuments) -> str:
    """A section for each dataset that has rows among these."""
    if isinstance(chosen, RowsToShow):
        sources = np.unique(chosen.counters.get("_source", 0)).tolist()
        sections = [_section(chosen.datasets[source], chosen.rows(source)) for source in sources]
    else:
        sections = _document_sections(chosen)
    return page.document(chosen.title, tag("header", tag("div", tag("h1", chosen.title))), *sections)


def _section(dataset: Dataset, rows: Iterator[Row]) -> Html:
    def values(row: Mapping[str, Any]) -> Html:
        text = _aligned(_lines(row, dataset.classes or []))
        return tag("details", tag("summary", f"_index {row['_index']}"), tag("pre", text))

    if _is_packed(dataset):
        decode = documents.decoder(dataset.root, dataset.manifest)
        body = joined(joined([documents.row_table(row, decode, whole=True), values(row)]) for row in rows)
    else:
        body = Cards(dataset.manifest, dataset.manifest.splits[dataset.split]).grid(rows, values)
    note = f"{dataset.root} · {dataset.split} · version {dataset.version} · as stored, before online ops"
    return tag("section", tag("p.note", note), body)


def _document_sections(chosen: ChosenDocuments) -> list[Html]:
    decode = documents.decoder(chosen.dataset.root, chosen.dataset.manifest)
    sections = []
    for columns, tokens in chosen.documents:
        text = documents.marked(tokens, np.arange(len(tokens["tokens"])), decode)
        sections.append(tag("section", tag("pre", _aligned(_lines(columns, []))), text))
    return sections


def _is_packed(dataset: Dataset) -> bool:
    return bool(dataset.manifest.splits[dataset.split].packing)


def _row_bytes(dataset: Dataset) -> int:
    return sum(column.row_bytes for column in dataset.spec.values() if column.is_numeric)


def _rows(dataset: Dataset, indices: np.ndarray) -> Iterator[Row]:
    batch = dataset.take(indices)
    names = sorted(batch, key=lambda name: (name != "key", name != "_index"))
    return as_rows({name: batch[name] for name in names})


def _lines(row: Mapping[str, Any], classes: Sequence[str]) -> dict[str, str]:
    """One for each column. Texts are quoted, so that none can pass for another line."""
    return {name: _described(name, value, classes) for name, value in row.items()}


def _aligned(lines: Mapping[str, str]) -> str:
    width = max(map(len, lines))
    return "\n".join(f"{name:<{width}}  {text}" for name, text in lines.items())


def _described(name: str, value: Any, classes: Sequence[str]) -> str:
    if isinstance(value, str):
        return repr(value) if len(value) <= _CHARACTERS else clipped(repr(value), _CHARACTERS)
    if isinstance(value, bytes):
        return f"{len(value):,} bytes: {value[:_BYTES]!r}{'…' if len(value) > _BYTES else ''}"
    if name == "label" and isinstance(value, np.integer) and -1 <= value < len(classes):
        return f"{value} ({'no label' if value < 0 else clipped(repr(classes[int(value)]))})"
    if not value.ndim:
        return str(value)
    kind = f"{value.dtype} [{','.join(map(str, value.shape))}]"
    if value.size <= _NUMBERS or value.ndim == 1:
        kind += f": {' '.join(map(str, value.flat[:_NUMBERS]))}{' …' if value.size > _NUMBERS else ''}"
        if value.size <= _NUMBERS:
            return kind
    finite = value[np.isfinite(value)]
    phrases = [f"from {finite.min()!s} to {finite.max()!s}, mean {finite.mean(dtype=float):.4g}"] if finite.size else []
    if lost := math.prod(value.shape) - finite.size:
        phrases.append(f"{lost:,} are NaN or infinite")
    return ", ".join([kind, *phrases])
