"""Turns `--input` into files: a file, a folder, a glob, or a shard spec such as `train@128` or `{000..127}.tar`."""

import collections
import contextlib
import contextvars
import fnmatch
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo

SHARD = re.compile(r"(?P<stem>.*?)(?P<index>\d+)-of-(?P<count>\d+)(?P<suffix>\D.*|)")

_SHARD_SPEC = re.compile(r"(?P<stem>.+)@(?P<count>\d+|\*)(?P<suffix>\..*|)")
_WILDCARD = re.compile(r"[*?\[]")
_BRACES = re.compile(r"\{(?:(?P<first>\d{1,18})\.\.(?P<last>\d{1,18})|(?P<choices>[^{}]*,[^{}]*))\}")
_MAX_NAMES = 1_000_000
_CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "_success"})
_set_aside = contextvars.ContextVar[tuple[str, ...]]("set_aside", default=())


def find_files(
    input: str, keep: Callable[[FileInfo], bool] | None = None, *, in_shards: bool = True, may_be_absent: bool = False
) -> list[FileInfo]:
    """The files that `input` names, sorted, without hidden ones.

    Args:
        input: A file, a glob, or a folder, which is searched at every depth.
        keep: Files that it refuses are skipped, unless `input` is that very file.
        in_shards: Whether a gap in a set of `-of-N` shards is an error. It is none if a glob leaves those shards out.
        may_be_absent: Whether to return an empty list, and not raise, if `input` does not exist.

    Example:
        files = find_files(input, lambda file: file.url.endswith(".wav"))
    """
    url = storage.absolute(input)
    info = storage.stat(url)
    pattern = "*"
    if info and not info.is_folder:
        return [info]
    if info:
        files = storage.walk(url)
    elif _braces(url):
        files = _expanded(url, may_be_absent)
        in_shards = False
    elif spec := _SHARD_SPEC.fullmatch(storage.name(url)):
        files = _shards(storage.parent(url), spec, may_be_absent)
    elif _WILDCARD.search(url):
        files = storage.glob(url)
        pattern = storage.name(url)
    elif may_be_absent:
        return []
    else:
        raise InputError(f"No input found: {url} does not exist.")
    root = root_of(url)
    files = [file for file in files if not is_hidden(relative(file.url, root)) and (not keep or keep(file))]
    # What is set aside is still found when it is itself what is asked for.
    aside = tuple(folder + "/" for folder in _set_aside.get() if not (root + "/").startswith(folder + "/"))
    files = [file for file in files if not (file.url + "/").startswith(aside)]
    if in_shards:
        _check_shards(files, pattern)
    return files


@contextlib.contextmanager
def setting_aside(urls: Iterable[str]) -> Iterator[None]:
    """Keeps files and folders that may lie inside the input, such as the build's own output, out of listings."""
    token = _set_aside.set((*_set_aside.get(), *urls))
    try:
        yield
    finally:
        _set_aside.reset(token)


def root_of(input: str) -> str:
    """The folder below which all of the input lies. Keys made from `relative` paths survive moving it."""
    url = storage.absolute(input)
    if info := storage.stat(url):
        return url if info.is_folder else storage.parent(url)
    starts = [match.start() + 1 for match in (_WILDCARD.search(url), _braces(url)) if match]
    return storage.parent(url[: min(starts, default=None)])


def subfolders(folder: str) -> list[str]:
    """The folders in one on a disk, even empty ones, less those that are hidden or hold what is set aside."""
    if not (storage.is_local(folder) and os.path.isdir(folder)):
        return []
    with os.scandir(folder) as entries:
        folders = [entry for entry in entries if entry.is_dir() and not is_hidden(entry.name)]
    return [
        entry.name for entry in folders if not any(f"{url}/".startswith(entry.path + "/") for url in _set_aside.get())
    ]


def refuse_overlap(inputs: Sequence[str], files: Sequence[Sequence[FileInfo]]) -> None:
    """Checks that each of several inputs adds files, and that no file would be stored twice under two keys."""
    owners: dict[str, int] = {}
    if len(inputs) > 1:
        for place, own_files in enumerate(files):
            if not own_files:
                raise InputError(f"No input found in {inputs[place]}. Leave that --input out, or correct it.")
            for file in own_files:
                if (owner := owners.setdefault(file.url, place)) != place:
                    raise InputError(
                        f"Duplicate keys or rows: {file.url} is both in {inputs[owner]} and in {inputs[place]}. "
                        "Give each file once."
                    )


def relative(url: str, root: str) -> str:
    return url.removeprefix(root).lstrip("/")


def is_hidden(path: str) -> bool:
    """Whether a relative path, on disk or in an archive, is an operating system's clutter."""
    names = path.lower().split("/")
    has_dotted = "/." in f"/{path}" and any(name.startswith(".") and name not in (".", "..") for name in names)
    return has_dotted or not _CLUTTER.isdisjoint(names)


def empty_warning(file: FileInfo) -> str:
    return f"{file.url} is empty (0 bytes) and adds no examples. Fetch it again if it should have some."


def _braces(url: str) -> re.Match[str] | None:
    """The first braces of a pattern. Those in the name of a folder that exists are part of that name."""
    for match in _BRACES.finditer(url):
        if (slash := url.find("/", match.end())) < 0 or not storage.stat(url[:slash]):
            return match
    return None


def _names(url: str) -> list[str]:
    """What a shell makes of `{08..10}` and `{a,b}`."""
    parts: list[Sequence[object]] = []
    formats = []
    end = 0
    braces = _braces(url)
    start = braces.start() if braces else len(url)
    for match in _BRACES.finditer(url, start):
        if match["choices"]:
            options: Sequence[object] = match["choices"].split(",")
            width = 0
        else:
            ends = match.group("first", "last")
            options = range(min(map(int, ends)), max(map(int, ends)) + 1)
            width = max(map(len, ends)) if any(len(text) > 1 and text[0] == "0" for text in ends) else 0
        parts += [[url[end : match.start()]], options]
        formats += [0, width]
        end = match.end()
    if math.prod(map(len, parts)) > _MAX_NAMES:
        raise InputError(f"{url} stands for over {_MAX_NAMES:,} names. Give their folder, or a glob.")
    return ["".join(map(str.zfill, map(str, chosen), formats)) + url[end:] for chosen in itertools.product(*parts)]


def _expanded(url: str, may_be_absent: bool) -> list[FileInfo]:
    """Every name must exist. Where a store can list, one listing spares a request for each."""
    names = _names(url)
    files = set()
    folders = {storage.parent(name) for name in names}
    can_list = len(folders) == 1 and not url.startswith(("http://", "https://")) and not _WILDCARD.search(url)
    listed = {file.url: file for file in storage.walk(folders.pop(), depth=1)} if can_list else {}
    for name in names:
        matching = [listed[name]] if name in listed else find_files(name, in_shards=False, may_be_absent=True)
        if not (matching or may_be_absent):
            raise InputError(f"{name} is missing from {url}. Fetch it, or narrow the pattern.")
        files.update(matching)
    return sorted(files)


def _shards(folder: str, spec: re.Match[str], may_be_absent: bool) -> list[FileInfo]:
    def belongs(file: FileInfo) -> bool:
        shard = SHARD.fullmatch(storage.name(file.url))
        return (
            shard is not None
            and shard["stem"] == spec["stem"] + "-"
            and (spec["count"] == "*" or int(shard["count"]) == int(spec["count"]))
            and spec["suffix"] in ("", shard["suffix"])
        )

    files = list(filter(belongs, storage.walk(folder, depth=1)))
    if not (files or may_be_absent):
        first = f"{spec['stem']}-00000-of-{spec['count'].replace('*', 'NNNNN').zfill(5)}{spec['suffix']}"
        raise InputError(f"No input found: {spec[0]} stands for files like {first}, and {folder} has none.")
    if len({re.sub(r"\d+-of-\d+", "", file.url) for file in files}) > 1:
        raise InputError(f"{spec[0]} matches shards with several endings in {folder}. Add the one you mean.")
    return files


def _check_shards(files: Iterable[FileInfo], pattern: str) -> None:
    sets: dict[tuple[str, ...], list[re.Match[str]]] = collections.defaultdict(list)
    for file in files:
        if shard := SHARD.fullmatch(storage.name(file.url)):
            sets[storage.parent(file.url), shard["stem"], shard["count"], shard["suffix"]].append(shard)
    for (folder, stem, count, suffix), shards in sets.items():
        present = {int(shard["index"]) for shard in shards}
        first = int(int(count) in present and 0 not in present)  # Some writers count from 1.
        width = min(len(shard["index"]) for shard in shards)
        # A pattern that the file names do not match has matched their folder, and so leaves none out.
        wanted = pattern if fnmatch.fnmatchcase(shards[0][0], pattern) else "*"
        absent = (
            f"{stem}{index:0{width}}-of-{count}{suffix}"
            for index in range(first, first + min(int(count), 1_000_000))
            if index not in present
        )
        missing = list(itertools.islice((name for name in absent if fnmatch.fnmatchcase(name, wanted)), 4))
        if missing:
            raise InputError(
                f"Shards are missing from {folder}, which has {len(present)} of {int(count)}: "
                f"{', '.join(missing[:3])}{', ...' if missing[3:] else ''}. "
                "Fetch them, or give a glob that matches only the shards you want."
            )
