"""`prebatch annotate`: adds or replaces columns, with the values of a table that is joined by `key`."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from beam_jobs.changes import column_tables, compose, labelling, origins
from beam_jobs.changes.change import Change, Outcome, changing
from beam_jobs.changes.files import placed
from beam_jobs.changes.lookup import STREAM, Lookup
from beam_jobs.changes.matches import Matches
from beam_jobs.changes.record import FACTS, TRAINING, Stock
from beam_jobs.labels import deciding
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.format.columns import BYTES, STRING, Column, Spec, arrow_schema
from prebatch.writer import groups, pieces, pointers
from prebatch.writer.census import Staged

_POINTER = np.dtype([*pointers.POINTER.descr, ("line", "<u8")])
_STEP_BYTES = 32 << 20


def annotate(
    dataset: Any, table: Any, overrides: Mapping[str, Any] | None = None, *, splits: Sequence[str] = ()
) -> Outcome:
    """`overrides` has keys that say how the table is read, such as `columns`."""
    url = storage.absolute(table)
    with changing(dataset) as change:
        stocks = change.stocks_of(splits)
        spec, matches = join(change, stocks, url, overrides or {})
        change.warnings += matches.shared() if not splits else []
        if count := len(matches.unmatched()):
            change.warnings.append(f"The table has {count:,} key(s) that no row has.")
        if "label" in spec:
            labelling.settle_true_labels(change)
            labelling.predict(change, [n for n, stock in stocks.items() if stock.role == TRAINING], {})
            change.record.rules = compose.with_caps(change.files, change.record)
        _warn(change, stocks, spec)
        return change.publish({"command": "annotate", "table": url, "columns": list(spec)})


def _warn(change: Change, before: Mapping[int, Stock], spec: Spec) -> None:
    rules, now = change.record.rules, change.record.stocks
    touched = [stock for number, stock in before.items() if stock.role == TRAINING and now[number] != stock]
    if "label" in spec and touched and rules.labelled:
        change.warnings.append("Training rows that are not in the `labelled` list still hide their true label.")
    elif "label" in spec and touched and rules.origin and not rules.keeps_true:
        change.warnings.append(
            "Predictions still replace all training labels. To show some true ones, list their keys in `labelled`."
        )
    for stock in (stock for stock in touched if any(map(origins.is_model, stock.predictions))):
        if seen := [name for name in spec if name != "label" and name in stock.columns]:
            change.warnings.append(
                f"The kept predictions were made from the old values of {seen[0]!r}. If the teacher reads that "
                "column, run `prebatch label` with --force."
            )
            return


def join(change: Change, stocks: Mapping[int, Stock], url: str, overrides: Mapping[str, Any]) -> tuple[Spec, Matches]:
    """A split that has none of the table's keys is left as it is."""
    known = {
        name: column for stock in (*change.record.stocks, *stocks.values()) for name, column in stock.columns.items()
    }
    staged = _staged(change, column_tables.read(url, overrides, known, change.classes, change.warnings))
    if STREAM not in staged.specs:
        raise InputError(f"The table {url} has no rows.")
    staged_spec, example = staged.specs[STREAM]
    spec = {name: column for name, column in staged_spec.items() if name != "key"}
    if change.record.rules.origin and (own := [name for name in spec if name in deciding.PSEUDO_COLUMNS]):
        raise UsageError(f"The column {own[0]!r} follows from the predictions. Change it with `prebatch label`.")
    lookup = Lookup(change.staging, staged, _POINTER)
    matches, counts = Matches(lookup.count), dict.fromkeys(stocks, 0)
    for number, stock in stocks.items():
        for places, facts in placed(change.files.entries(stock.facts, FACTS)):
            ours, found = lookup.find(facts)
            if len(twice := ours[1:][ours[1:] == ours[:-1]]):
                raise _duplicate(change.files.keys(stock.segment, twice[:1] + places.start)[0])
            matches.add(stock.source, found["line"])
            counts[number] += len(ours)
    if not (sources := {stocks[number].source for number, count in counts.items() if count}):
        key = change.files.keys(next(iter(stocks.values())).segment, np.arange(1))[0]
        raise InputError(
            f"The table {url} matches no row: it has the key {example!r}. The dataset's look like {key!r}."
        )
    for number, stock in stocks.items():
        is_in_line = all(stock.columns.get(name) == column for name, column in spec.items())
        if stock.source in sources and (counts[number] or not is_in_line):
            change.record.stocks[number] = _annotated(change, stock, lookup, staged_spec, spec)
    for name, shape in change.record.shapes.items():
        if not sources.issuperset(shape.sources) and (new := [column for column in spec if column not in known]):
            change.warnings.append(f"The split {name} has rows with none of the table's keys, so it lacks {new[0]!r}.")
    return spec, matches


def _duplicate(key: str) -> InputError:
    return InputError(f"Duplicate key {key!r} in the table. Keep one row for each key.")


def _staged(change: Change, batches: Iterator[pa.RecordBatch]) -> Staged:
    total, lines = Staged(), 0
    for first in batches:
        with pieces.PieceWriter(change.staging) as writer:
            for rows in itertools.chain([first], batches):
                found = pointers.of_rows(rows, change.record.seed, _POINTER)
                found["line"], lines = lines + np.arange(len(rows)), lines + len(rows)
                writer.add_rows(STREAM, rows, found)
                if writer.is_full:
                    break
            total = total.plus([writer.finish()])
    return total


def _annotated(change: Change, stock: Stock, lookup: Lookup, staged: Spec, spec: Spec) -> Stock:
    """Rows that the table leaves out keep their values, in the columns that they have."""
    files, schema, count = change.files, arrow_schema(staged), stock.segment.stored
    reader, is_given = files.reader(stock.segment), np.zeros(count, bool)
    stays = [name for name, column in spec.items() if stock.columns.get(name) == column]

    def batches() -> Iterator[pa.RecordBatch]:
        for places, facts in placed(files.entries(stock.facts, FACTS)):
            ours, found = lookup.find(facts)
            is_given[ours + places.start] = True
            step = max(
                _STEP_BYTES
                // max(
                    int(found["size"].max(initial=0)), *(c.row_bytes if c.is_numeric else 64 for c in spec.values())
                ),
                1,
            )
            for start in range(0, len(facts), step):
                here = np.arange(start, min(start + step, len(facts))) + places.start
                wanted = found[(ours >= start) & (ours < start + step)]
                new = [rows for rows, _ in pieces.fetch(change.staging, wanted, schema)] if len(wanted) else []
                others = here[~is_given[here]]
                old = reader.take_arrow(others, stays) if len(others) and stays else None
                arrays = []
                for name, column in spec.items():
                    rest = old[name] if old is not None and name in stays else _blank(column, len(others))
                    arrays.append(pa.concat_arrays([*(rows[name] for rows in new), rest]))
                order = np.argsort(np.concatenate([here[is_given[here]], others]))
                yield pa.record_batch(arrays, arrow_schema(spec)).take(order)

    def facts() -> Iterator[np.ndarray]:
        for chunk in files.entries(stock.facts, FACTS):
            ours, found = lookup.find(chunk)
            chunk["label"][ours] = found["label"]
            yield chunk

    group = groups.write_group(files, files.name("columns"), stock.segment, spec, batches())
    lacking = dict(stock.lacking)
    for name in spec:
        before = files.bits(lacking.pop(name, None), count) if name in stays else np.ones(count, bool)
        lacking.pop(name, None)
        if path := files.write_bits("lacking", before & ~is_given):
            lacking[name] = path
    earlier = stock.segment.groups
    if earlier and [files.files[path] for path in earlier[-1].shards] == [files.files[path] for path in group.shards]:
        group = earlier[-1]  # The same table again.
    kept = [other for other in earlier if other.columns.keys() - spec.keys()]
    stock = dataclasses.replace(
        stock, segment=dataclasses.replace(stock.segment, groups=[*kept, group]), lacking=lacking
    )
    if not deciding.has_class_numbers(spec):
        return stock
    # The new group covers any labels that rules put in the shards, so those need a group of their own above it.
    sources = stock.labels_from if stock.labels else []
    return dataclasses.replace(stock, facts=files.write_entries("facts", facts()), labels_from=sources)


def _blank(column: Column, count: int) -> pa.Array:
    """Fills the places of rows that have no value, none of which is ever shown."""
    if column.is_fixed_width:
        return column.to_arrow(np.zeros((count, *column.shape), column.dtype))
    return pa.array(
        [b"" if column.dtype == BYTES else "" if column.dtype == STRING else []] * count, column.arrow_type()
    )
