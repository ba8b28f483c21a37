"""A look at the start of an input's tables, which takes about as long for terabytes as for megabytes."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_jobs.formats.tables import Batch, EmptyTableError, Table, fold, partition_of
from beam_jobs.sources.tables.column_types import ColumnChoice, TypedColumn, setting, stored_name
from beam_jobs.sources.tables.evidence import Evidence
from beam_jobs.sources.tables.parts import InputTable, InputTables
from prebatch import storage, threads
from prebatch.errors import InputError

T = TypeVar("T")

SAMPLE_BYTES = 16 << 20  # For all files together; each gives a block at least.
MAX_SAMPLED_FILES = 64
_MAX_SMALL_FILES = 2000  # An input of `SAMPLE_BYTES` or less is looked at whole, in up to so many files.
_REQUESTS = 8


class Survey:
    """The parts of an input, some of them open."""

    def __init__(self, tables: InputTables, open_part: Callable[[InputTable], Table]) -> None:
        self.parts, self.warnings, self._open = tables.parts, list(tables.warnings), open_part
        self.files = list(dict.fromkeys([*(file for part in tables.parts for file in part.files), *tables.notes]))
        self.listings, self.others = tables.listings, tables.others
        self.ignored: list[str] = []  # Columns that are known, and are not stored.
        self.void: list[str] = []  # Those of them that seem to have no values.
        self._opened: dict[int, Table | None] = {}
        self._opened = dict(self._mapped(lambda place: (place, self._table(place)), _sampled(self.parts)))
        self.sampled = {place: table for place, table in self._opened.items() if table}
        self.tables = list(self.sampled.values())
        for place in (place for place, table in sorted(self._opened.items()) if table is None):
            self.warnings.append(f"{self.parts[place].files[0].url} is empty and adds no examples.")
        if not self.tables:
            raise InputError(f"No input found: {self.files[0].url} is empty.")

    def each(self, work: Callable[[int, Table], T], places: Iterable[int] | None = None) -> Iterator[T]:
        """Works on the tables of these parts, or of all, but for empty ones."""

        def run(place: int) -> list[T]:
            table = self._table(place)
            return [work(place, table)] if table else []

        for results in self._mapped(run, range(len(self.parts)) if places is None else places):
            yield from results

    def _mapped(self, work: Callable[[int], T], places: Iterable[int]) -> Iterator[T]:
        return map(work, places) if storage.is_local(self.files[0].url) else threads.mapped(work, places, _REQUESTS)

    def _table(self, place: int) -> Table | None:
        try:
            return self._opened[place] if place in self._opened else self._open(self.parts[place])
        except EmptyTableError:
            return None

    def is_empty(self, place: int) -> bool:
        return self._opened.get(place, True) is None

    def has(self, name: str) -> bool:
        return self._is_chosen(name) and any(table.has(name) for table in self.tables)

    def lacking(self, name: str, places: Sequence[int]) -> set[int]:
        """Those of these parts that lack a column. All are opened only if one of the sampled ones does."""
        if all(self.sampled[place].has(name) for place in places if place in self.sampled):
            return set()
        return {place for place, has in self.each(lambda place, table: (place, table.has(name)), places) if not has}

    def _is_chosen(self, name: str) -> bool:
        """Whether a README's `columns`, if there is one, has this column or the object that it is a field of."""
        chosen = map(fold, self.parts[0].options.get("columns") or ())
        return "columns" not in self.parts[0].options or any(f"{fold(name)}.".startswith(f"{one}.") for one in chosen)

    def having(self, name: str) -> Table:
        """The first table with this column."""
        table = next((table for table in self.tables if table.has(name)), self.tables[0])
        table.place(name)
        return table

    @functools.cached_property
    def columns(self) -> list[str]:
        """Those of all tables. A null where other files have an object is no column."""
        objects = {fold(name) for table in self.tables for name in table.reader.objects}
        names = {fold(name): name for table in reversed(self.tables) for name in table.columns}
        left_out = objects | {folded for folded in names if not self._is_chosen(folded)}
        self.ignored += (name for folded, name in names.items() if folded in left_out)
        ordered = dict.fromkeys(fold(name) for table in self.tables for name in table.columns)
        return [names[folded] for folded in ordered if folded not in left_out]

    def leave_out_stray_folders(self) -> None:
        """A folder such as `lr=0.1`, beside others that are not named so, gives no column."""
        own = {fold(name) for table in self.tables for name in table.reader.columns}
        for name in self.columns:
            if fold(name) not in own and not all(table.has(name) for table in self.tables):
                self.ignored.append(name)
                self.warnings.append(f"Only some files lie in a folder named like {name}=..., so that is not stored.")

    def first(self, names: Sequence[str]) -> Batch:
        """The first batch of the first table that has these columns, and rows."""
        for table in self.tables:
            with contextlib.closing(table.batches(names)) as batches:
                if all(map(table.has, names)):
                    for batch in batches:
                        return batch
        raise InputError(f"No input found: {self.tables[0].file} has a header but no rows.")

    def settle(self, choices: Mapping[str, ColumnChoice], *, are_all: bool) -> dict[str, TypedColumn]:
        """Types for the chosen columns. If they `are_all` that there are, no field may be left over."""
        sources = {name: choice.column or name for name, choice in choices.items()}
        lists = {name for name, choice in choices.items() if choice.length}
        joined = {name: Evidence(column, name in lists) for name, column in sources.items()}
        late: dict[str, str] = {}
        places = [place for place, table in sorted(self._opened.items()) if table]
        looks = self.each(lambda _, table: (table, *self._look(table, sources, lists)), places)
        for table, seen, keys in looks:
            late = {name: f"{table.file}, row {row}" for name, row in keys.items()} | late
            for name, evidence in seen.items():
                joined[name].add(evidence, table.file)
                # A field of an object that is null throughout one file is missing there, like any other value.
                is_needed = are_all and choices[name].fill is None
                if is_needed and evidence.is_void and not table.has(evidence.column.partition(".")[0]):
                    _require(table, evidence.column)
        for name in (name for name, evidence in joined.items() if evidence.is_void):
            if choices[name].fill is None or not choices[name].type:
                self.having(sources[name])
        self._add_folders(joined)
        if are_all:
            self._leave_out(joined, choices, {name: where for name, where in late.items() if not self.has(name)})
        # A README may say that digits are text, where the format does not.
        strings = {fold(column) for part in self.parts for column in part.card_info.strings}
        typed = dict(choices)
        for name, evidence in joined.items():
            if fold(evidence.column) in strings and not typed[name].type and evidence.is_plain_text:
                typed[name] = typed[name].model_copy(update={"type": "string"})
        return {name: evidence.settle(typed[name], self.warnings) for name, evidence in joined.items()}

    def _look(
        self, table: Table, sources: Mapping[str, str], lists: set[str]
    ) -> tuple[dict[str, Evidence], dict[str, int]]:
        """What one table shows of each column, and the JSON keys that turn up after its first rows."""
        table = table.expecting(sources.values())
        seen = {name: Evidence(column, name in lists) for name, column in sources.items()}
        unsettled: list[tuple[Evidence, bool]] = []
        late: dict[str, int] = {}
        in_folders = set(map(fold, table.folder_columns))
        for evidence in (one for one in seen.values() if table.has(one.column) and fold(one.column) not in in_folders):
            kind = table.type(evidence.column)
            if kind is None or not evidence.declare(table.file, kind):
                unsettled.append((evidence, kind is not None))
        names, size = {evidence.column for evidence, _ in unsettled}, 0
        with contextlib.closing(table.batches(names)) as batches:
            if names or table.is_json:
                for batch in batches:
                    for evidence, is_typed in unsettled:
                        evidence.observe(batch, is_typed=is_typed)
                    late = batch.late | late
                    size = batch.end.byte or size + sum(cells.nbytes for cells in batch.columns.values())
                    if size >= self._allowance:
                        break
        return seen, late

    @functools.cached_property
    def _allowance(self) -> float:
        """Of each file, once inflated. What small files leave over goes to the large ones."""
        sizes = sorted(self.parts[place].size for place in self._opened)
        left = SAMPLE_BYTES - np.cumsum([0, *sizes[:-1]])
        shares = left / np.arange(len(sizes), 0, -1)
        return float(next((share for share, size in zip(shares, sizes, strict=True) if size > share), shares[-1]))

    def _add_folders(self, joined: Mapping[str, Evidence]) -> None:
        """The values in the names of folders are all known. They are numbers only if every one is, unlike `3.10`."""
        values: dict[str, set[str | None]] = {}
        for part in self.parts:
            for name, value in partition_of(part.files[0].url, part.root).items():
                values.setdefault(fold(name), set()).add(value)
        named = {fold(name) for table in self.tables for name in table.folder_columns}
        for evidence in (one for one in joined.values() if fold(one.column) in named):
            cells = pa.array(values[fold(evidence.column)], pa.string())
            one = Evidence(evidence.column)
            one.observe(Batch("", {one.column: cells}, np.arange(len(cells))), is_typed=False)
            is_version = pc.match_substring_regex(cells, r"\.\d+0$").true_count
            if is_version or one.counts["words"] not in (one.counts["numbers"], one.counts["bools"]):
                one = Evidence(one.column, types={"string": "the names of folders"})
            evidence.add(one, "the names of folders")

    def _leave_out(
        self, joined: dict[str, Evidence], choices: Mapping[str, ColumnChoice], late: Mapping[str, str]
    ) -> None:
        for name in [name for name, evidence in joined.items() if evidence.is_void and not choices[name].type]:
            self.ignored.append(column := joined.pop(name).column)
            self.void.append(column)
            self.warnings.append(f"Column {column!r} is null in every row that was looked at, and is not stored.")
        for name, where in late.items():
            raise late_field(where, name)


def late_field(where: str, name: str) -> InputError:
    """For the field `name`, which the rows that gave the columns lack. `where` is like "a.jsonl, row 7"."""
    flag = setting(stored_name(name), name, 'type: json, fill: "null"')
    return InputError(
        f"{where} has {name!r}, unlike the rows that the columns were taken from. To store it, give it a `type`, and a "
        f"`fill` for the other rows, as in {flag}. Or list what to keep in `columns`."
    )


def _require(table: Table, column: str) -> None:
    if not table.has(column):
        raise InputError(
            f"{table.file} lacks {column!r}, unlike other files. Give it a `fill`, as in "
            f"{setting(stored_name(column), column, 'fill: 0')}, list what to keep in `columns`, or "
            "leave the file out with a glob."
        )


def _sampled(parts: Sequence[InputTable]) -> list[int]:
    """Evenly spread, and with the first of each kind of name, so that a small test file is among them."""
    is_small = len(parts) <= _MAX_SMALL_FILES and sum(part.size for part in parts) <= SAMPLE_BYTES
    if is_small or len(parts) <= MAX_SAMPLED_FILES:
        return list(range(len(parts)))
    no_digits = str.maketrans("", "", "0123456789")
    kinds = {part.files[0].url.translate(no_digits): place for place, part in reversed(list(enumerate(parts)))}
    firsts = sorted(kinds.values())
    spread = np.linspace(0, len(parts) - 1, MAX_SAMPLED_FILES).astype(int).tolist()
    return sorted({*spread, *firsts[:: -(-len(firsts) // MAX_SAMPLED_FILES)]})
