"""Chosen columns of a user's tables, with their keys and splits. The `table` source adds labels, images and text."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from beam_jobs.formats import compression, tables
from beam_jobs.formats.archives import Member
from beam_jobs.formats.tables import Batch, Table, TableRange, TextLayout, fold
from beam_jobs.formats.tables.batch import flags
from beam_jobs.formats.tables.dialects import UNNAMED
from beam_jobs.recipe.settings import listed
from beam_jobs.recipe.splits import expanded
from beam_jobs.source import Cutter, Plan, Record, Rows, Unit
from beam_jobs.sources import cutters, split_flags, unread
from beam_jobs.sources.numbered import numbered_keys
from beam_jobs.sources.own_files import OwnFiles
from beam_jobs.sources.split_names import DEFAULT
from beam_jobs.sources.tables import card_options, parts, table_cutter, table_rows, table_splits
from beam_jobs.sources.tables.column_types import OTHERS, ColumnChoice, TypedColumn, setting
from beam_jobs.sources.tables.survey import Survey, late_field
from beam_jobs.sources.tables.text_source import Names
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.format.columns import ANY_LENGTH

AUTO = "auto"  # The column that is named like the role, if there is one.

_FLAG = "flag"  # The role of a `split_column` such as `is_valid`, which divides only the rows that would be `train`.
_IF_PLAIN = "If quotes are plain text here, set `quoted: false`, and if they are not, `quoted: true`"

Where = dict[str, Any]


def _choices(value: Any) -> Any:
    """Takes a list of names, and `new_name: old_name`, as short forms."""
    value = listed(value)
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return {name: {} for name in value}
    if isinstance(value, dict):
        return {name: {"column": how} if isinstance(how, str) else how or {} for name, how in value.items()}
    return value


class ColumnSource(OwnFiles):
    """Yields `Rows` of `key` and the columns that `choices` names. docs/input/tables.md describes the keys."""

    ROLES: ClassVar[tuple[str, ...]] = ("key", "split")  # Each has a recipe key, such as `key_column`.

    # Null means that no column plays the role.
    key_column: str | None = AUTO
    split_column: str | None = AUTO
    columns: Annotated[dict[str, ColumnChoice] | None, pydantic.BeforeValidator(_choices)] = None

    missing: Literal["error", "drop"] = "error"
    arrow_padding: Literal["drop", "keep"] = "drop"

    header: Literal[True] | Names | None = None  # True: the file has one, whatever it looks like.
    separator: Annotated[str, pydantic.Field(pattern=r"^[\x01-\x09 !#-~]$")] | None = None
    quoted: bool | None = None

    def choices(self, survey: Survey) -> dict[str, ColumnChoice]:
        """What to store besides the key, by stored name. `OTHERS` is every further column that plays no role."""
        return {OTHERS: ColumnChoice()} if self.columns is None else self.columns

    def plan(self, input: str) -> Plan:
        return self.plan_several([input])

    def plan_several(self, inputs: Sequence[str]) -> Plan:
        survey = self.survey(inputs)
        roles = self.find_roles(survey)
        where = {"roles": roles, **self.plan_columns(survey, roles.values(), {"key"})}
        units, counts = self.units(survey, where, {})
        self.account_for_others(survey, survey.others)
        return Plan(units, survey.files, warnings=survey.warnings, counts=counts)

    def cutter(self, unit: Unit) -> Cutter | None:
        where = unit.where
        if "share" not in where or TableRange(*where["share"]).stop is not None:
            return None
        if where["member"] or "field" in where["options"] or not cutters.may_be_plain(where["url"]):
            return None
        return table_cutter.TableCutter(lambda: self._open(where), unit.size)

    def read(self, unit: Unit) -> Iterator[Record | Rows]:
        typed = {name: TypedColumn(**kept) for name, kept in unit.where["columns"].items()}
        with self.opened(unit) as table:
            if table:
                for batch in self.batches(unit, table, self.wanted(table, unit.where)):
                    columns, splits = self.convert(batch, unit.where, typed)
                    yield from self.account(batch, splits, columns["key"], typed)
                    yield from table_rows.by_split(batch, splits, columns, lambda _: None)

    # The steps of a plan.

    def survey(self, inputs: Sequence[str]) -> Survey:
        survey = Survey(parts.find(inputs, self), lambda part: self._open(part.where()))
        survey.first([])
        return survey

    def find_roles(self, survey: Survey) -> dict[str, str]:
        """The column that plays each role."""
        roles: dict[str, str] = {}
        for role in self.ROLES:
            column, is_set = self.role(role)
            if column and (other := self.replaced(role)):
                if is_set:
                    raise UsageError(f"Set {role}_column or {other}, not both.")
            elif column and (is_set or survey.has(column)):
                roles[role] = column
                if not (role == "split" and table_splits.is_late_flag(survey, column)):
                    survey.having(column)
        if "split" in roles and not self.role("split")[1] and all(part.split or part.patterns for part in survey.parts):
            del roles["split"]  # Declared splits win, and the column is one like any other.
        flag_values = split_flags.meanings(roles.get("split", ""))
        if flag_values and flag_values.keys().isdisjoint(self.own_names()):
            roles[_FLAG] = roles.pop("split")
        return roles

    def account_for_others(self, survey: Survey, others: Sequence[Member]) -> None:
        """Warns of the `others`, which lie beside the tables and are not read, or stops."""
        left = unread.without_unpacked(others, [file.url for file in survey.files])
        survey.warnings += self.leave_out(left, "beside the tables", "To choose the files, give a glob.")

    def plan_columns(self, survey: Survey, used: Iterable[str], taken: Iterable[str]) -> Where:
        """`used` names the columns that play a role, and `taken` what is stored for them."""
        choices, taken = dict(self.choices(survey)), set(taken)
        are_all = choices.pop(OTHERS, None) is not None
        if not any(table.is_json for table in survey.tables):
            for name in choices.keys() & (self.columns or {}).keys():
                survey.having(choices[name].column or name)
        if are_all:
            survey.ignored += [name for name in survey.columns if _is_index(name) and _holds_row_numbers(survey, name)]
            survey.leave_out_stray_folders()
            named = [choice.column or name for name, choice in choices.items()]
            left_out = {fold(name) for name in (*used, *named, *survey.ignored)}
            others = [name for name in survey.columns if not left_out.intersection(_with_objects(fold(name)))]
            choices |= _all_of(survey, others, taken | choices.keys(), choices)
        for name in choices:
            if name in taken or name.startswith("_"):
                raise UsageError(
                    f"A column cannot be stored as {name!r}. Rename it, as in {setting('other', name)}, or list "
                    "what to keep in `columns`."
                )
        settled = survey.settle(choices, are_all=are_all)
        columns = {name: typed.model_dump(mode="json", exclude_defaults=True) for name, typed in settled.items()}
        for name, typed in settled.items():
            if typed.fill is not None:
                columns[name]["fill"] = typed.fill  # NaN too.
        return {"columns": columns, "ignored": survey.ignored if are_all else None, "void": survey.void}

    def units(
        self,
        survey: Survey,
        where: Where,
        cuts: Mapping[int, list[tuple[TableRange, int]]],
        own: Mapping[int, Where] | None = None,
    ) -> tuple[list[Unit], dict[str, int]]:
        """The units, and the rows that the input declares for each split.

        Args:
            survey: The input.
            where: What all units are told.
            cuts: By place, the shares and their sizes for parts whose rows name files.
            own: What single parts are told besides, by their place.
        """
        own, units = own or {}, list[Unit]()
        flag = where["roles"].get(_FLAG)
        if flag and split_flags.names_evaluation(flag) and table_splits.starts_true(survey, flag):
            where = where | {"is_flag_sparse": True}
        stems: dict[tuple[str, str | None], parts.InputTable] = {}
        splits = self._splits(survey, where, [place for place in own if own[place].get("by_path")])
        for place, table in survey.sampled.items():
            expecting = _expecting(table, where)
            for name in self.wanted(table, where | splits[place]):
                expecting.place(name)
        for place, told in splits.items():
            part = survey.parts[place]
            if (other := stems.setdefault((part.stem, told["split"]), part)) is not part and "key" not in where[
                "roles"
            ]:
                raise InputError(
                    f"The rows of {other.files[0].url} and {part.files[0].url} would have the same keys, such as the "
                    f"duplicate key '{part.stem}:0'. Name a `key_column`, rename one, or give a glob that finds both."
                )
            common = {**part.where(), **told, **where, **own.get(place, {})}
            for share, size in cuts.get(place, [(TableRange(), part.size)]):
                units.append(Unit({**common, "share": list(dataclasses.astuple(share))}, size))
        if where["roles"].keys() & {"split", _FLAG}:
            return units, self.total_of(survey.listings)
        built = {split for unit in units for split in unit.where.get("by_path") or [unit.where["split"]]}
        counts = self.counts_of(survey.listings, built)
        return self.wanted_units(units) if all(unit.where["split"] for unit in units) else units, counts

    def _splits(self, survey: Survey, where: Where, by_path: Collection[int]) -> dict[int, Where]:
        """By place, for each part with rows: its `split`, if it has one, and what a column may not contradict."""
        filled_parts = {place: part for place, part in enumerate(survey.parts) if not survey.is_empty(place)}
        label, (column, is_set) = (where.get("label") or {}).get("column", ""), self.role("split")
        used, is_flag = [label, *where["roles"].values()], _FLAG in where["roles"]
        is_open = self.split_column == AUTO and not self.split and len(self.built_names(survey.listings)) < 2
        flag_columns = []
        if is_open or (is_flag and not self.split_names):
            stored = (kept["column"] for kept in where["columns"].values())
            flag_columns = table_splits.flag_columns(survey, stored, used)
        if "split" in where["roles"]:
            evident = table_splits.evident([part.stem for part in filled_parts.values()], self.own_names(), label)
            by_name = dict(zip(filled_parts, evident, strict=True))
            lacking = survey.lacking(str(column), [place for place in by_name if by_name[place] not in (None, DEFAULT)])
            return {
                place: {
                    "split": split if place in lacking else None,
                    "agrees": [column, split] if split and not is_set else None,
                    "flags": flag_columns,
                }
                for place, split in by_name.items()
            }
        whole = {place: part for place, part in filled_parts.items() if place not in by_path}
        for part in (part for part in whole.values() if part.patterns and not self.split):
            raise InputError(
                f"The README gives {part.files[0].url} to several splits, and it has no column `file_name` that tells "
                "which rows are whose. Name its column of paths in `image_column`, or one of splits in `split_column`."
            )
        rule = functools.partial(table_splits.of_names, label=label)
        named = self.splits_of(survey.listings, [(part.split, part.stem) for part in whole.values()], rule)
        splits = dict(zip(whole, named, strict=True))
        checked: Collection[int] = ()
        # A dataset that declares one split for all its rows may only have kept the default.
        if not (self.split or is_flag) and column and survey.has(column):
            checked = splits if len(self.built_names(survey.listings)) == 1 else ()
        elif is_open and DEFAULT in named and (column := table_splits.unnamed_column(survey, used)):
            checked = {place for place, split in splits.items() if split == DEFAULT}
        return {
            place: {
                "split": splits.get(place),
                "agrees": [column, splits[place]] if place in checked else None,
                "flags": flag_columns,
            }
            for place in filled_parts
        }

    def role(self, role: str) -> tuple[str | None, bool]:
        """The column for a role, and whether the recipe names it."""
        column = getattr(self, f"{role}_column")
        return (role, False) if column == AUTO else (column, True)

    def replaced(self, role: str) -> str | None:
        """The recipe key that is set in place of a role's column."""
        return "split" if role == "split" and self.split else None

    def likely(self) -> list[str]:
        """The names that the header may have."""
        named = [self.role(role)[0] for role in self.ROLES]
        named = [name for name in named if not split_flags.meanings(name or "")]  # In JSON, a flag may come late.
        return [*filter(None, named), *(choice.column or name for name, choice in (self.columns or {}).items())]

    def has_positional_keys(self, unit: Unit) -> bool:
        return "key" not in unit.where.get("roles", {"key"})

    def json_columns(self, unit: Unit) -> list[str]:
        return [name for name, kept in unit.where.get("columns", {}).items() if kept["type"] == "json"]

    def wanted(self, table: Table, where: Where) -> list[str]:
        roles = dict(where["roles"])
        if where["split"] not in (None, DEFAULT):  # An evaluation file needs no column of splits.
            roles = {role: name for role, name in roles.items() if role not in ("split", _FLAG) or table.has(name)}
        return [*roles.values(), *(kept["column"] for kept in where["columns"].values())]

    # The steps of reading.

    @contextlib.contextmanager
    def opened(self, unit: Unit) -> Iterator[Table | None]:
        """The unit's table, or None if it is empty. Afterwards, checks that it was all there."""
        try:
            table = None
            with contextlib.suppress(tables.EmptyTableError):
                table = _expecting(self._open(unit.where), unit.where)
            yield table
        except InputError:
            _check_sizes(unit)
            raise
        _check_sizes(unit)

    def batches(self, unit: Unit, table: Table, names: list[str]) -> Iterator[Batch]:
        """The unit's rows. Where every column is to be stored, one that the plan did not see is an error."""
        share = table_cutter.share_of(table, unit.part) if unit.part else TableRange(*unit.where["share"])
        if share.first == share.stop:
            return
        ignored = unit.where["ignored"]
        known, options = set(map(fold, [*names, *(ignored or ())])), unit.where["options"]
        void = [name for name in unit.where["void"] if table.has(name)]
        agrees = unit.where["agrees"] if unit.where["agrees"] and table.has(unit.where["agrees"][0]) else []
        flag_columns = list(filter(table.has, unit.where["flags"]))
        checked = [*void, *agrees[:1], *flag_columns, *card_options.filtered_by(options)]
        for batch in table.batches([*names, *checked], share):
            for name in (name for name in void if batch.columns[name].null_count < len(batch)):
                raise late_field(f"{table.file}, row {batch.rows[flags(batch.columns[name].is_valid())][0]}", name)
            if agrees:
                table_splits.refuse_other_splits(batch, agrees[0], agrees[1], self.split_names)
            if self.split_column == AUTO and not self.split and unit.where["split"] in (None, DEFAULT):
                table_splits.refuse_late_flags(batch)
            card_options.apply_filters(batch, options)
            extra = dict.fromkeys(table.columns, 1) if batch.first == share.first else {}
            if ignored is not None:
                for name, row in (extra | batch.late).items():
                    if known.isdisjoint(_with_objects(fold(name))) and not _is_index(name):
                        raise late_field(f"{table.file}, row {row}", name)
            if share.stop:
                batch.position = unit.size * (batch.first + len(batch) - share.first) // (share.stop - share.first)
            else:
                batch.position = max(batch.position - unit.span[0], 0)
            yield batch

    def convert(self, batch: Batch, where: Where, typed: Mapping[str, TypedColumn]) -> tuple[Where, pa.Array]:
        """The columns to store, and each row's split."""
        roles, columns = where["roles"], dict[str, pa.Array | np.ndarray]()
        if "key" in roles:
            columns["key"] = batch.keys(roles["key"])
        else:
            columns["key"] = numbered_keys(where["stem"], batch.first, len(batch))
        columns |= {name: column.convert(batch) for name, column in typed.items()}
        splits = pa.repeat(where["split"], len(batch)) if where["split"] else self.row_splits(batch, where)
        if where["split"] in (None, DEFAULT):
            if _FLAG in roles:
                is_sparse = where.get("is_flag_sparse", False)
                splits = table_splits.divided(batch, splits, roles[_FLAG], self._fallback(), is_sparse=is_sparse)
            for column in filter(batch.columns.__contains__, where["flags"]):
                table_splits.refuse_flagged(batch, splits, column, roles.get("split") or roles.get(_FLAG))
        return columns, splits

    def row_splits(self, batch: Batch, where: Where) -> pa.Array:
        """The split of each row of a table that holds several."""
        return table_splits.of_rows(batch, where["roles"]["split"], self.split_names, self._fallback())

    def _fallback(self) -> str:
        """A row whose split cannot be told must count in one that is built, or it would be lost unseen."""
        return DEFAULT if not self.splits or self.wants(DEFAULT) else expanded(self.unions, self.splits[0])[0]

    def account(
        self, batch: Batch, splits: pa.Array, keys: pa.Array, typed: Mapping[str, TypedColumn]
    ) -> Iterator[Record]:
        """A record for each row of `batch` with a bad or missing cell. `typed` are the columns that take a `fill`."""
        advice = {column: self.if_missing(column, typed) for column in set(batch.missing.values())}
        return table_rows.account(batch, splits, keys, drop_missing=self.missing == "drop", advice=advice)

    def if_missing(self, column: str, typed: Mapping[str, TypedColumn]) -> list[str]:
        """What the user can do about a row with no value in `column`. A source adds the keys that its command takes."""
        for name, kept in typed.items():
            if kept.column == column and kept.shape[:1] != (ANY_LENGTH,):
                fill = '""' if kept.type in ("string", "bytes") else '"null"' if kept.type == "json" else "0"
                return [f"give the column a `fill`, as in {setting(name, column, f'fill: {fill}')}"]
        return []

    def _open(self, where: Where) -> Table:
        url, member = where["url"], where["member"]
        file = f"{url}/{member}" if member else url
        names = None if self.header is True else self.header
        own = TextLayout(names, self.separator, self.quoted, if_plain=_IF_PLAIN, doubts_header=self.header is None)
        return tables.open_table(
            file,
            likely=self.likely(),
            layout=card_options.layout_of(file, where["options"], own),
            opener=card_options.zipped(url, member) if member else None,
            root=where["root"],
            columns=where["arrays"],
            keeps_padding=self.arrow_padding == "keep",
        )


def _expecting(table: Table, where: Where) -> Table:
    columns = where["columns"].values()
    names = [one["column"] for one in columns]
    if where.get("is_flag_sparse"):
        names.append(where["roles"][_FLAG])
    return table.expecting(names, [one["column"] for one in columns if "fill" in one])


def _with_objects(column: str) -> Iterator[str]:
    """`a` and `a.b` for `a.b`."""
    return itertools.accumulate(column.split("."), "{}.{}".format)


def _all_of(survey: Survey, columns: list[str], taken: set[str], named: Collection[str]) -> dict[str, ColumnChoice]:
    """Each under its name in lower case. One that starts with `_`, as only the reader's own may, loses that."""
    for table in survey.tables:
        spellings: dict[str, str] = {}
        for column in table.columns:
            if (other := spellings.setdefault(fold(column), column)) != column:
                raise InputError(
                    f"{table.file} has both {other!r} and {column!r}. List all to keep in `columns`, named apart."
                )
    used = taken | {column.lower() for column in columns}
    choices = {}
    for column in columns:
        name = column.lower().lstrip("_")
        used.add(name := name if name and name not in used else column.lower())
        if name in named:
            raise UsageError(f"`columns` gives the name {name!r} to another column. Rename the table's {column!r} too.")
        choices[name] = ColumnChoice(column=column)
    return choices


def _check_sizes(unit: Unit) -> None:
    for url, size in unit.where["sizes"].items():
        if not (info := storage.stat(url)) or info.size < size:
            raise compression.shrunk(url, size)


def _is_index(column: str) -> bool:
    """pandas saves its index with no name in CSV, and with one like `__index_level_0__` in Parquet."""
    return not column or column.startswith((UNNAMED, "__index_level_"))


def _holds_row_numbers(survey: Survey, column: str) -> bool:
    """Whether a column with no name is empty, or is an index of whole numbers. One of names or dates is data."""
    words = survey.first([column]).words(column, required=False)
    may_count = column == f"{UNNAMED}0" or not column.startswith(UNNAMED)
    return pc.match_substring_regex(words, r"^\d*$" if may_count else "^$").true_count == len(words)
