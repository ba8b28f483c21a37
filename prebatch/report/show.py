"""`prebatch show`: the rows of a training step or of given keys, as text or as a page."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.reader.dataset import Dataset
from prebatch.report import page
from prebatch.report.cards import Cards
from prebatch.report.markup import clipped, tag

_CHARACTERS = 2_000
_NUMBERS = 32
_BYTES = 32
_TAKEN_BYTES = 64 << 20  # Of decoded rows in memory at once.
_TAKEN_ROWS = 256

Row = dict[str, Any]


def of_step(dataset: Dataset, step: int, batch_size: int, seed: int) -> tuple[str, Iterator[Row]]:
    """A title, and the rows of that global batch."""
    indices, epochs = dataset.rows_of_step(step, batch_size, seed=seed)
    rows = ({**row, "_epoch": epoch} for row, epoch in zip(_rows(dataset, indices), epochs, strict=True))
    return f"Step {step:,} of {dataset.split}, with batch size {batch_size:,} and seed {seed}", rows


def of_keys(dataset: Dataset, keys: Sequence[str]) -> tuple[str, Iterator[Row]]:
    try:
        indices = dataset.find(keys)
    except KeyError as error:
        others = [name for name in dataset.manifest.splits if name != dataset.split]
        hint = f" Try --split with one of {', '.join(others)}." if others else ""
        raise UsageError(error.args[0] + hint) from None
    return f"{len(keys):,} {'row' if len(keys) == 1 else 'rows'} of {dataset.split}", _rows(dataset, indices)


def as_text(row: Row, classes: Sequence[str]) -> str:
    """A line for each column. Texts are quoted, so that none can pass for another line."""
    width = max(map(len, row))
    return "\n".join(f"{name:<{width}}  {_described(name, value, classes)}" for name, value in row.items())


def as_page(dataset: Dataset, title: str, rows: Iterator[Row]) -> str:
    def values(row: Mapping[str, Any]) -> Any:
        return tag("details", tag("summary", f"_index {row['_index']}"), tag("pre", as_text(dict(row), classes)))

    classes = dataset.classes or []
    grid = Cards(dataset.manifest, dataset.manifest.splits[dataset.split]).grid(rows, values)
    note = f"{dataset.root} · version {dataset.version} · as stored, before online ops"
    return page.document(title, tag("header", tag("div", tag("h1", title), tag("p.note", note))), tag("section", grid))


def _rows(dataset: Dataset, indices: np.ndarray) -> Iterator[Row]:
    row_bytes = sum(column.row_bytes for column in dataset.spec.values() if column.is_numeric)
    size = min(max(_TAKEN_BYTES // max(row_bytes, 1), 1), _TAKEN_ROWS)
    for start in range(0, len(indices), size):
        batch = dataset.take(indices[start : start + size])
        names = sorted(batch, key=lambda name: (name != "key", name != "_index"))
        yield from (dict(zip(names, values, strict=True)) for values in zip(*map(batch.get, names), strict=True))


def _described(name: str, value: Any, classes: Sequence[str]) -> str:
    if isinstance(value, str):
        return repr(value) if len(value) <= _CHARACTERS else clipped(repr(value), _CHARACTERS)
    if isinstance(value, bytes):
        return f"{len(value):,} bytes: {value[:_BYTES]!r}{'…' * (len(value) > _BYTES)}"
    if name == "label" and isinstance(value, np.integer) and -1 <= value < len(classes):
        return f"{value} ({'no label' if value < 0 else clipped(repr(classes[int(value)]))})"
    if not value.ndim:
        return str(value)
    kind = f"{value.dtype} [{','.join(map(str, value.shape))}]"
    if value.size <= _NUMBERS or value.ndim == 1:
        kind += f": {' '.join(map(str, value.flat[:_NUMBERS]))}{' …' * (value.size > _NUMBERS)}"
        if value.size <= _NUMBERS:
            return kind
    finite = value[np.isfinite(value)]
    facts = [f"from {finite.min()!s} to {finite.max()!s}, mean {finite.mean(dtype=float):.4g}"] if finite.size else []
    if lost := math.prod(value.shape) - finite.size:
        facts.append(f"{lost:,} are NaN or infinite")
    return ", ".join([kind, *facts])
