"""Finds the files that a table names by their paths, on their own or in a zip beside it."""

import functools
import posixpath
from collections.abc import Mapping, Sequence

from beam_jobs.formats import archives
from beam_jobs.formats.archives import Member
from prebatch import storage
from prebatch.errors import BadRecordError
from prebatch.storage import FileInfo
from transforms import images


def resolve(table: str, path: str) -> str:
    """The address of the `path` that a cell of `table` holds."""
    path = path.replace("\\", "/").replace("\0", "\\0").removeprefix("file://")
    url = storage.join(storage.parent(table), path) if storage.is_local(path) else path
    scheme, mark, rest = url.rpartition("://")
    return scheme + mark + posixpath.normpath(rest)


def in_zips(url: str, zips: Sequence[FileInfo]) -> list[Member]:
    """The members that would be at `url` if one of `zips` were unpacked in its place, or into a folder of its name."""
    members = []
    for file in zips:
        starts = (f"{file.url}/", f"{storage.parent(file.url)}/", file.url[: -len(".zip")] + "/")
        names = (url.removeprefix(start) for start in starts if url.startswith(start))
        members += [_members(file)[name] for name in names if name in _members(file)][:1]
    return members


def unpacked_url(url: str, zips: Sequence[FileInfo]) -> str:
    """`url` itself or, for a zip's member, one that leads through the zip, whose name may tell a split."""
    members = in_zips(url, zips)
    return f"{members[0].url}/{members[0].name}" if members else url


def fetch(url: str, zips: Sequence[FileInfo] = ()) -> bytes:
    """The content of the file at `url`, or a `BadRecordError`."""
    if members := in_zips(url, zips):
        if len(members) > 1:
            raise BadRecordError(
                f"both {members[0].url} and {members[1].url} hold it. Start its path with its zip's name"
            )
        if members[0].size > images.MAX_FILE_BYTES:
            raise BadRecordError(images.TOO_LARGE)
        with storage.open_read(members[0].url) as stream:
            return archives.read_member(stream, members[0])
    try:
        data = storage.read(url, 0, images.MAX_FILE_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise BadRecordError("there is no such image or file. Paths in a table start at its own folder") from None
    if len(data) > images.MAX_FILE_BYTES:
        raise BadRecordError(images.TOO_LARGE)
    return data


class Finder:
    """Looks up files while a build is planned. Listing folders spares a request for each."""

    def __init__(self, table: str, zips: Sequence[FileInfo]) -> None:
        self._folders: dict[str, dict[str, FileInfo]] = {}
        self._table, self._given = table, zips
        self.files: set[FileInfo] = set()  # Those that were found on their own.
        self.zips: set[FileInfo] = set()  # Those that held any of the others.
        self.members: set[Member] = set()  # Those others.

    @functools.cached_property
    def _zips(self) -> dict[str, FileInfo]:
        beside = self._listed(storage.parent(self._table)).values() if storage.is_local(self._table) else ()
        return {file.url: file for file in (*beside, *self._given) if archives.is_zip(file.url)}

    def size_of(self, url: str) -> int | None:
        """None if there is no such file."""
        if file := self._listed(storage.parent(url)).get(url):
            self.files.add(file)
            return file.size
        members = in_zips(url, list(self._zips.values()))
        self.zips.update(self._zips[member.url] for member in members)
        self.members.update(members)
        return members[0].size if members else None

    def _listed(self, folder: str) -> dict[str, FileInfo]:
        if folder not in self._folders:
            self._folders[folder] = {file.url: file for file in storage.walk(folder, depth=1)}
        return self._folders[folder]


@functools.lru_cache(256)
def _members(file: FileInfo) -> Mapping[str, Member]:
    return {member.name: member for member in archives.zip_members(file.url)}
