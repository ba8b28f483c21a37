"""Plans a table whose rows name files: its shares, the zips that hold the files, and the splits of their paths."""

import functools
import posixpath
from collections.abc import Sequence
from typing import Any

from beam_jobs.formats import archives
from beam_jobs.formats.archives import Member
from beam_jobs.formats.tables import Table, TableRange
from beam_jobs.sources import split_names, unread
from beam_jobs.sources.listings import is_metadata
from beam_jobs.sources.own_files import OwnFiles
from beam_jobs.sources.tables import table_images, table_splits
from beam_jobs.sources.tables.survey import Survey
from prebatch.errors import InputError
from prebatch.storage import FileInfo

_CELLS_LOOKED_AT = 1000


def plan(
    source: OwnFiles, survey: Survey, columns: list[str], path_column: str, has_split_column: bool
) -> tuple[dict[int, list[tuple[TableRange, int]]], dict[int, dict[str, Any]]]:
    """For tables whose `columns` hold paths: each part's shares, and what it is told of zips and splits.

    The photos in those zips that no row names join the survey's `others`.
    """
    listed = {one.file: one.name for listing in survey.listings for one in (*listing.files, *listing.others)}
    zips = [file for file in listed if archives.is_zip(file.url)]
    cuts, own, files, named = {}, {}, set[FileInfo](), set[Member]()
    planned = survey.each(lambda place, table: (place, table_images.plan(table, columns, path_column, zips)))
    for place, linked in planned:
        if columns and not (linked.files or linked.members):
            _refuse_other_folder(survey, columns[0])
        by_path = {} if has_split_column else _path_patterns(source, survey, place, linked.folders)
        cuts[place], own[place] = linked.cut, {"zips": linked.zips, "by_path": by_path}
        files.update(linked.files, linked.zips)
        named |= linked.members
    for file in filter(files.__contains__, zips):
        unnamed = (one for one in archives.zip_members(file.url) if one not in named and unread.is_media(one.name))
        survey.others += (member._replace(name=f"{listed[file]}/{member.name}") for member in unnamed)
    survey.files += sorted(files.difference(survey.files))
    return cuts, own


def _refuse_other_folder(survey: Survey, column: str) -> None:
    """For a table whose paths lead to no file. Stops if its files lie in a folder that the paths leave out."""
    names = {posixpath.basename(cell) for cell in _first_cells(survey, column) if isinstance(cell, str)}
    for file in survey.others:
        if posixpath.basename(file.name) in names:
            raise InputError(
                f"The paths in column {column!r} lead to no file, though there is {file.name}. Paths start at the "
                "table's own folder: move the table in beside its files, or put their folder into each path."
            )


def not_named(survey: Survey, files: list[Member], columns: Sequence[str]) -> list[Member]:
    """The `files` whose names end no path in the `columns`. Only columns that start with such paths are read."""
    named = set[str]()
    for column in columns if files else ():
        if any(isinstance(cell, str) and unread.is_media(cell) for cell in _first_cells(survey, column)):
            named.update(*survey.each(functools.partial(_file_names, column)))
    return [file for file in files if posixpath.basename(file.name) not in named]


def _first_cells(survey: Survey, column: str) -> list[Any]:
    return survey.first([column]).columns[column][:_CELLS_LOOKED_AT].to_pylist()


def _file_names(column: str, _: int, table: Table) -> set[str]:
    batches = table.batches([column]) if table.has(column) else ()
    paths = (path for batch in batches for path in batch.words(column, required=False).to_pylist())
    return {posixpath.basename(path.replace("\\", "/")) for path in paths}


def _path_patterns(source: OwnFiles, survey: Survey, place: int, folders: set[str]) -> dict[str, str]:
    """By split, the paths of its images. Empty where the table as a whole is in one split."""
    part, renamed = survey.parts[place], source.built_names(survey.listings)
    if part.patterns:
        patterns: dict[str, list[str]] = {}
        for split, some in part.patterns.items():
            patterns.setdefault(renamed[split], []).extend(some)
        return {split: table_splits.declared_paths(some, part.stem) for split, some in patterns.items()}
    own = source.own_names(has_card=any(listing.has_card for listing in survey.listings))
    # One declared split may only be the default that nobody changed.
    is_weak = part.split and len(renamed) == 1 and not source.split
    if is_weak and not source.split_names:
        table_splits.refuse_other_folders(part.files[0].url, folders, renamed[str(part.split)])
    by_name = {}
    if not source.split and (
        (is_weak and source.split_names) or not (part.split or split_names.told_splits(part.stem, own))
    ):
        by_name = table_splits.folder_patterns(folders, own, is_metadata=is_metadata(part.member or part.files[0].url))
    if not part.scope:
        return by_name
    scope = table_splits.declared_paths(part.scope, part.stem)
    by_name = by_name or {source.split or renamed.get(str(part.split), split_names.DEFAULT): ".*"}
    return {split: f"(?={scope}$)(?:{pattern})" for split, pattern in by_name.items()}
