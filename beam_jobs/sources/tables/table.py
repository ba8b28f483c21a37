"""A user's own CSV, TSV, JSON Lines or Parquet files. docs/tables.md describes the keys."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pydantic

from beam_jobs import inputs
from beam_jobs.formats import keylists, tables
from beam_jobs.formats.tables import Batch, Table, fold
from beam_jobs.formats.tables.batch import flags, is_list
from beam_jobs.labels.classes import ClassNumbers, Spelling
from beam_jobs.recipe.settings import SideFile, listed
from beam_jobs.source import Example, Plan, Record, Rows, Unit
from beam_jobs.sources.numbered import numbered_keys
from beam_jobs.sources.tables import labels, table_images, table_rows, table_splits
from beam_jobs.sources.tables.column_types import ColumnChoice, TypedColumn, settle
from beam_jobs.sources.tables.text_source import Name, Names, TextSource, places_of
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.ops import text_features
from transforms import text

_ROLES = ("key", "text", "image", "label", "split")
_AUTO = "auto"  # The column that is named like the role, if there is one.
_EXTENSIONS = re.compile(r"(\.(csv|tsv|txt|jsonl?|ndjson|parquet|gz))+$", re.IGNORECASE)
_IF_MISSING = ". Set `missing: drop` to filter such rows, or see docs/tables.md for ways to keep them"


def _choices(value: Any) -> Any:
    """Takes a list of names, and `new_name: old_name`, as short forms."""
    value = listed(value)
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return {name: {} for name in value}
    if isinstance(value, dict):
        return {name: {"column": how} if isinstance(how, str) else how or {} for name, how in value.items()}
    return value


class TableSource(TextSource):
    # Null means that no column plays the role.
    key_column: str | None = _AUTO
    text_column: str | None = _AUTO
    image_column: str | None = _AUTO
    label_column: str | None = _AUTO
    split_column: str | None = _AUTO
    columns: Annotated[dict[str, ColumnChoice] | None, pydantic.BeforeValidator(_choices)] = None

    classes: SideFile | None = None
    label_values: Spelling = "auto"
    label_separator: Annotated[str, pydantic.Field(min_length=1)] | None = None
    label_columns: Names | None = None
    label_threshold: Annotated[float, pydantic.Field(ge=0, le=1)] | None = None
    one_hot: bool | None = None
    keep_unlabelled: bool = False

    split: str | None = None
    split_names: dict[Name, str] = pydantic.Field(default_factory=dict)
    missing: Literal["error", "drop"] = "error"

    header: Names | None = None
    separator: Annotated[str, pydantic.Field(pattern=r"^[\x01-\x09 !#-~]$")] | None = None
    quoted: bool = True

    def plan(self, input: str) -> Plan:
        is_pattern = storage.stat(storage.absolute(input)) is None
        files = inputs.find_files(input, lambda file: is_pattern or tables.is_table_name(file.url))
        if not files:
            raise InputError(f"No input found in {storage.absolute(input)}: no CSV, TSV, JSON Lines or Parquet.")
        opened = [self._open(file.url) for file in files]
        roles = self._roles(opened)
        features, classes = self.settings()
        classes, label = self._plan_labels(opened, roles, classes)
        kept = self._plan_columns(opened, roles)
        root = inputs.root_of(input)
        stems = [_EXTENSIONS.sub("", inputs.relative(file.url, root)) for file in files]
        by_name = not self.split and "split" not in roles
        file_splits = table_splits.of_files(stems, self.split_names) if by_name else [self.split] * len(files)
        units, images = [], []
        for file, table, stem, split in zip(files, opened, stems, file_splits, strict=True):
            where = {"url": file.url, "stem": stem, "split": split, "roles": roles, "columns": kept, **label}
            for name in self._wanted(table, where):
                table.place(name)
            if "image" in roles:
                ranges, found = table_images.plan(table, roles["image"])
                units += [Unit({**where, "rows": rows}, size) for rows, size in ranges]
                images += found
            else:
                units.append(Unit(where, file.size))
        used = [*files, *sorted(set(images))]
        return self.text_plan(units, used, classes, features if "text" in roles else None)

    def _open(self, url: str) -> Table:
        named = [self._role(role)[0] for role in _ROLES] + (self.label_columns or [])
        named += [choice.column or name for name, choice in (self.columns or {}).items()]
        return tables.open_table(
            url, likely=list(filter(None, named)), header=self.header, separator=self.separator, quoted=self.quoted
        )

    def _role(self, role: str) -> tuple[str | None, bool]:
        """The column for a role, and whether the recipe names it."""
        column = getattr(self, f"{role}_column")
        return (role, False) if column == _AUTO else (column, True)

    def _roles(self, opened: list[Table]) -> dict[str, str]:
        """The column that plays each role."""
        replaced = {"label": self.label_columns, "split": self.split}
        roles = {}
        for role in _ROLES:
            column, is_set = self._role(role)
            if column and is_set and replaced.get(role):
                raise UsageError(f"Set {role}_column or {'split' if self.split else 'label_columns'}, not both.")
            if column and not replaced.get(role) and (is_set or any(table.has(column) for table in opened)):
                roles[role] = column
                next((table for table in opened if table.has(column)), opened[0]).place(column)
        if "text" not in roles and self.features in ("projection", "both"):
            raise UsageError(f"`features: {self.features}` needs text. Name its column in `text_column`.")
        return roles

    def _plan_labels(
        self, opened: list[Table], roles: dict[str, str], classes: list[str] | None
    ) -> tuple[list[str] | None, dict[str, Any]]:
        if self.classes:
            classes = keylists.read_classes(self.classes)
        if self.label_columns:
            places_of(classes or (), self.label_columns)
            return classes or self.label_columns, {"vector": True}
        if "label" not in roles:
            if classes and not self.keep_unlabelled:
                raise UsageError("There are classes but no labels. Set `label_column` or `label_columns`.")
            return classes, {"vector": False}
        column, spelling = roles["label"], self.label_values
        having = [table for table in opened if table.has(column)]
        lists = is_list(_sample(having, [column])[1].columns[column].type)
        if not classes:
            classes, spelling = labels.find_classes(having, column, self.label_separator)
        one_hot = ("text" in roles and "image" not in roles) if self.one_hot is None else self.one_hot
        return classes, {"spelling": spelling, "vector": bool(one_hot or lists or self.label_separator)}

    def _plan_columns(self, opened: list[Table], roles: dict[str, str]) -> dict[str, Any]:
        choices = self.columns
        if choices is None:
            used = {fold(name) for name in [*roles.values(), *(self.label_columns or ())]}
            others = [name for table in opened for name in table.columns if _is_data(name) and fold(name) not in used]
            choices = {name.lower(): ColumnChoice(column=name) for name in others}
            for table, name in itertools.product(opened, choices):
                if not table.has(name):
                    raise InputError(
                        f"{table.file} lacks {name!r}, unlike other files. List what to keep in `columns`."
                    )
        taken = {"key", *roles.keys() - {"split"}, *(text_features.COLUMNS if "text" in roles else ())}
        for name in choices:
            if name in taken or name.startswith("_") or (name == "label" and self.label_columns):
                raise UsageError(f"A column cannot be stored as {name!r}. Rename or omit it with `columns`.")
        first, sample = _sample(opened, [choice.column or name for name, choice in choices.items()])
        return {
            name: settle(name, choice, sample, has_types=first.format == "parquet").model_dump()
            for name, choice in choices.items()
        }

    def _label_columns(self, table: Table, where: dict[str, Any]) -> list[str]:
        """With `keep_unlabelled`, a file may have none of them."""
        names = self.label_columns or ([where["roles"]["label"]] if "label" in where["roles"] else [])
        return [] if self.keep_unlabelled and not any(map(table.has, names)) else names

    def _wanted(self, table: Table, where: dict[str, Any]) -> list[str]:
        names = [column for role, column in where["roles"].items() if role != "label"]
        return names + self._label_columns(table, where) + [kept["column"] for kept in where["columns"].values()]

    def read(self, unit: Unit) -> Iterator[Record | Rows]:
        where, table = unit.where, self._open(unit.where["url"])
        stored = functools.partial(self.stored, where)
        numbers = ClassNumbers(where["classes"], where.get("spelling", "auto"), "Set `label_values`")
        label_bytes = 4 * len(where["classes"] or ()) * where["vector"]
        first, stop = where.get("rows", (0, np.inf))
        done = 0
        for whole in table.batches(self._wanted(table, where)):
            at, done = max(done, first), done + len(whole)
            share = whole.slice(at - done + len(whole), int(min(stop, done)) - done + len(whole))
            for batch in table_rows.slices(share, text.row_bytes(stored("")) + label_bytes):
                columns, row_splits = self._convert(table, batch, where, at, numbers)
                at += len(batch)
                drop = self.missing == "drop"
                yield from table_rows.account(batch, row_splits, columns["key"], drop_missing=drop, advice=_IF_MISSING)
                for rows in table_rows.by_split(batch, row_splits, columns, stored):
                    if "image" in columns:
                        yield from table_images.records(rows, int(unit.size * (at - first) / (stop - first)))
                    else:
                        yield rows
            if done >= stop:
                return

    def _convert(
        self, table: Table, batch: Batch, where: dict[str, Any], at: int, numbers: ClassNumbers
    ) -> tuple[dict[str, Any], pa.Array]:
        """The columns to store and each row's split, for a batch that starts at row `at` of the data."""
        roles, columns = where["roles"], {}
        if "key" in roles:
            columns["key"] = batch.words(roles["key"])
        else:
            columns["key"] = numbered_keys(where["stem"], at, len(batch))
        if "text" in roles:
            columns["text"] = batch.text(roles["text"])
            batch.note_missing(roles["text"], flags(columns["text"].is_null()))
        if "image" in roles:
            columns["image"] = batch.words(roles["image"])
        if where["classes"]:
            columns["label"] = self._labels(table, batch, where, numbers)
        columns |= {name: TypedColumn(**kept).convert(batch) for name, kept in where["columns"].items()}
        if where["split"]:
            return columns, pa.repeat(where["split"], len(batch))
        return columns, table_splits.of_rows(batch, roles["split"], self.split_names)

    def _labels(self, table: Table, batch: Batch, where: dict[str, Any], numbers: ClassNumbers) -> np.ndarray:
        names, width = self._label_columns(table, where), len(where["classes"]) if where["vector"] else None
        if not names:
            return np.zeros((len(batch), width), np.float32) if width else np.full(len(batch), -1, np.int32)
        if self.label_columns:
            return labels.scores(batch, where["classes"], self.label_threshold, not self.keep_unlabelled)
        return labels.classes_of(batch, names[0], numbers, self.label_separator, width, not self.keep_unlabelled)

    def decode(self, record: Record) -> Example:
        return table_images.decode(record)


def _is_data(column: str) -> bool:
    """pandas saves its index with no name in CSV, and with one like `__index_level_0__` in Parquet."""
    return bool(column) and not column.startswith("__index_level_")


def _sample(opened: list[Table], names: list[str]) -> tuple[Table, Batch]:
    """The first table that has rows, and its first batch."""
    for table in opened:
        with contextlib.closing(table.batches(names)) as batches:
            for batch in batches:
                return table, batch
    raise InputError(f"No input found: {opened[0].file} has a header but no rows.")


SOURCE = TableSource
