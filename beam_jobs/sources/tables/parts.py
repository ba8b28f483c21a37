"""Finds the tables in an input, and tells them from the notes that lie beside them."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from beam_jobs import inputs
from beam_jobs.formats import compression, tables
from beam_jobs.formats.tables import arrays, fold, format_of
from beam_jobs.sources import split_names
from beam_jobs.sources.tables import hugging_face
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.storage import FileInfo

_EXTENSIONS = re.compile(
    r"(\.(csv|tsv|txt|jsonl?|ndjson|parquet|arrows?|feather|ipc|np[yz]|gz|bz2|xz|zstd?))+$", re.IGNORECASE
)
_SHARD_NUMBER = re.compile(r"(?:^|[-_.])(\d+(?:-of-\d+)?)$")
_SHARD_COUNT = re.compile(r"(.*)-\d+-of-(\d+)\b[^/]*")
_UNFINISHED, _DELTA_LOG = "_temporary", "_delta_log"  # Spark's.
_WORK_FOLDERS = frozenset({_UNFINISHED, _DELTA_LOG})
_BUILT = re.compile(r"(.+/)data/[0-9a-f]{32}/")
_UNNAMED_ARRAY = "data"
_MAX_CHECKED = 64


@dataclasses.dataclass(frozen=True)
class Part:
    """One table: a file or, for NumPy, the arrays that are its columns."""

    files: tuple[FileInfo, ...]
    stem: str  # Its path below the input, without the extension. Keys start with it.
    root: str  # The folders below this one may give columns.
    split: str | None = None  # Where the dataset itself names it.
    arrays: Mapping[str, Sequence[str]] | None = None
    classes: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)  # By column, from a README.

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def where(self) -> dict[str, Any]:
        sizes = {file.url: file.size for file in self.files}
        return {"url": self.files[0].url, "sizes": sizes, "stem": self.stem, "root": self.root, "arrays": self.arrays}


@dataclasses.dataclass
class Found:
    parts: list[Part] = dataclasses.field(default_factory=list)
    notes: list[FileInfo] = dataclasses.field(default_factory=list)  # Files that shape the rows, and hold none.
    warnings: list[str] = dataclasses.field(default_factory=list)


def has_tables(input: str) -> bool:
    return any(_may_be_table(file.url) for file in inputs.find_files(input, in_shards=False))


def find(names: Sequence[str], config: str | None, own_splits: Mapping[str, str]) -> Found:
    found, roots = Found(), [inputs.root_of(name) for name in names]
    common = roots[0]
    while not all(f"{root}/".startswith(common.rstrip("/") + "/") for root in roots) and common:
        common = storage.parent(common)
    numpy: dict[str, dict[str, FileInfo]] = {}  # By root, since several inputs may name the columns of one table.
    listed: list[list[FileInfo]] = []
    for input, root in zip(names, roots, strict=True):
        chosen, files = _files(input, root, config, found)
        listed.append(list(files.values()))
        folder = split_names.folder_of_input(root) if len(set(roots)) > 1 else ""
        if not files:
            raise InputError(
                f"No input found in {storage.absolute(input)}: no CSV, TSV, JSON, Parquet, Arrow or NumPy files."
            )
        for below, file in files.items():
            path = below if split_names.named_splits(below) else split_names.within(folder, below)
            if not file.size and not compression.by_suffix(path):
                found.notes.append(file)
                found.warnings.append(inputs.empty_warning(file))
            elif format_of(path) in ("npy", "npz"):
                numpy.setdefault(root, {})[path] = file
            else:
                stem = _EXTENSIONS.sub("", path)
                found.parts.append(Part((file,), stem, common, chosen.splits[below], None, chosen.classes))
    inputs.refuse_overlap(names, listed)
    for files in numpy.values():
        found.parts += _array_parts(files, common, {*split_names.WORDS, *map(fold, own_splits)})
    return found


def _may_be_table(url: str) -> bool:
    name = storage.name(url)
    is_other = format_of(url) in ("json", "npy", "npz") and _EXTENSIONS.search(name) and not name.startswith("_")
    return tables.is_table_name(url) or bool(is_other and name not in hugging_face.NOTES)


def _files(input: str, root: str, config: str | None, found: Found) -> tuple[hugging_face.Chosen, dict[str, FileInfo]]:
    """What a file name or a pattern matches is a table. In a folder, only some files are."""
    named = storage.stat(storage.absolute(input))
    is_folder = bool(named and named.is_folder)
    files = {inputs.relative(file.url, root): file for file in inputs.find_files(input, in_shards=not is_folder)}
    if not named or is_folder:
        files = _without_datasets(files)
    if not is_folder:
        if config:
            raise UsageError("`config` chooses from a dataset's folder. Point --input at that, or leave it out.")
        paths = [path for path in files if named or storage.name(path) not in hugging_face.NOTES]
        return hugging_face.Chosen(hugging_face.splits_of_shards(paths)), {path: files[path] for path in paths}
    candidates = [path for path in files if _may_be_table(path) and not _WORK_FOLDERS & set(path.split("/"))]
    chosen = hugging_face.choose(root, list(files), candidates, config)
    found.warnings += _leftovers(root, files, chosen.splits)
    found.notes += (files[path] for path in chosen.notes)
    kept = {path: files[path] for path in chosen.splits}
    if any(inputs.SHARD.fullmatch(storage.name(path)) for path in kept):  # Only these must have all their shards.
        inputs.find_files(input, lambda file: inputs.relative(file.url, root) in kept)
    for path in (left_out := _side_files({path: kept[path] for path, split in chosen.splits.items() if not split})):
        del kept[path]
    if left_out:
        found.warnings.append(
            f"{files[left_out[0]].url}{f' and {len(left_out) - 1:,} more' * (len(left_out) > 1)}: not read, being in "
            "another format than the tables beside it, or having other columns. To choose the files, give a glob."
        )
    return chosen, kept


def _without_datasets(files: dict[str, FileInfo]) -> dict[str, FileInfo]:
    """A dataset that was built into the input's folder earlier holds Arrow files with the same rows."""
    roots = {built[1] for built in map(_BUILT.match, files) if built and f"{built[1]}manifest.json" in files}
    own = tuple(root + name for root in roots for name in ("manifest.json", "data/", "predictions/", "_staging/"))
    return {path: file for path, file in files.items() if not path.startswith(own)}


def _leftovers(root: str, paths: Iterable[str], chosen: Iterable[str]) -> list[str]:
    """Warnings about what earlier or failed writes leave in a folder, which repeats rows."""
    warnings, folders = [], {name for path in paths for name in path.split("/")[:-1]}
    if _UNFINISHED in folders:
        warnings.append(f"{root}: {_UNFINISHED} is not read. The job that wrote this folder may not have finished.")
    if _DELTA_LOG in folders:
        warnings.append(f"{root} is a Delta Lake table, whose files also hold deleted and replaced rows. Export it.")
    firsts: dict[str, re.Match[str]] = {}
    for shard in filter(None, map(_SHARD_COUNT.fullmatch, chosen)):
        if (first := firsts.setdefault(shard[1], shard))[2] != shard[2]:
            return [*warnings, f"{root}: {first[0]} and {shard[0]} are of two sets of shards, and both sets are read."]
    return warnings


def _side_files(files: Mapping[str, FileInfo]) -> list[str]:
    """Beside tables, JSON and arrays are often settings, and Arrow files a cache. Parts have much the same columns."""
    unsure = [path for path in files if not tables.is_table_name(path) or format_of(path) == "arrow"]
    others = sorted(files.keys() - unsure)
    columns = next(filter(None, (_columns(files[path].url) for path in others)), None) if unsure else None
    if not columns:
        return []
    stems = {_EXTENSIONS.sub("", path) for path in others}

    has_json = any(format_of(path) == "jsonl" for path in others)
    named = {split for path in others for split in split_names.named_splits(path)}

    def is_part(path: str) -> bool:
        is_alike = format_of(path) == "arrow" or (has_json and format_of(path) == "json")
        if not is_alike and named.issuperset(split_names.named_splits(path)):
            return False  # Like `sample.json` beside `reviews.csv`, it may repeat rows.
        own = _columns(files[path].url) or set()
        return _EXTENSIONS.sub("", path) not in stems and 2 * len(own & columns) > len(own | columns)

    checked = {path: is_part(path) for path in unsure[:_MAX_CHECKED]}
    rest_are_parts = any(checked.values())
    return [path for path in unsure if not checked.get(path, rest_are_parts)]


def _columns(url: str) -> set[str] | None:
    try:
        return set(map(fold, tables.open_table(url).columns))
    except InputError:
        return None


def _array_parts(files: Mapping[str, FileInfo], root: str, words: set[str]) -> list[Part]:
    """`x_train` and `y_train` are the columns `x` and `y` of one table, as are `x-0.npy` and `y-0.npy`."""
    groups: dict[str, tuple[dict[FileInfo, None], dict[str, list[str]]]] = {}
    for path, file in files.items():
        stem = _EXTENSIONS.sub("", path)
        if format_of(path) == "npz":
            found = [(stem, name.removesuffix(".npy"), "", [file.url, name]) for name in arrays.members(file.url)]
        else:
            name, number, *_ = *_SHARD_NUMBER.split(storage.name(stem)), ""
            found = [(storage.parent(stem), name, number, [file.url])]
        for above, name, number, where in found:
            pieces = re.split(r"([-_. ])", name)
            splits = [piece for piece in pieces if fold(piece) in words]
            column = "".join(piece for piece in pieces if piece not in splits).strip("-_. ") or _UNNAMED_ARRAY
            table = "-".join(filter(None, [*splits, number]))
            members, columns = groups.setdefault("/".join(filter(None, [above, table])) or "arrays", ({}, {}))
            members[file] = None
            if columns.setdefault(column, where) != where:
                raise InputError(f"{'/'.join(columns[column])} and {'/'.join(where)} are both {column!r}. Rename one.")
    return [Part(tuple(members), stem, root, None, columns) for stem, (members, columns) in sorted(groups.items())]
