"""Turns `--input` into files: a file, a folder, a glob, or a shard spec such as `train@128`."""

import collections
import contextlib
import contextvars
import fnmatch
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo

SHARD = re.compile(r"(?P<stem>.*?)(?P<index>\d+)-of-(?P<count>\d+)(?P<suffix>\D.*|)")

_SHARD_SPEC = re.compile(r"(?P<stem>.+)@(?P<count>\d+|\*)(?P<suffix>\..*|)")
_WILDCARD = re.compile(r"[*?\[]")
_CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "_success"})
_set_aside = contextvars.ContextVar[tuple[str, ...]]("set_aside", default=())


def find_files(input: str, keep: Callable[[FileInfo], bool] | None = None, *, in_shards: bool = True) -> list[FileInfo]:
    """The files that `input` names, sorted; a folder is searched at every depth.

    Hidden files are skipped, and so are those that `keep` refuses, unless `input` is that very file.
    A gap in a set of `-of-N` shards is an error, unless a glob leaves those shards out, or not `in_shards`.
    """
    url = storage.absolute(input)
    found, pattern = storage.stat(url), "*"
    if found and not found.is_folder:
        return [found]
    if found:
        files = storage.walk(url)
    elif spec := _SHARD_SPEC.fullmatch(storage.name(url)):
        files = _shards(storage.parent(url), spec)
    elif _WILDCARD.search(url):
        files, pattern = storage.glob(url), storage.name(url)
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
    token = _set_aside.set(tuple(urls))
    try:
        yield
    finally:
        _set_aside.reset(token)


def root_of(input: str) -> str:
    """The folder below which all of the input lies. Keys made from `relative` paths survive moving it."""
    url = storage.absolute(input)
    if found := storage.stat(url):
        return url if found.is_folder else storage.parent(url)
    wildcard = _WILDCARD.search(url)
    return storage.parent(url[: wildcard.end()] if wildcard else url)


def relative(url: str, root: str) -> str:
    return url.removeprefix(root).lstrip("/")


def is_hidden(path: str) -> bool:
    """Whether a relative path, on disk or in an archive, is an operating system's clutter."""
    return any(
        (name.startswith(".") and name not in (".", "..")) or name.lower() in _CLUTTER for name in path.split("/")
    )


def empty_warning(file: FileInfo) -> str:
    return f"{file.url} is empty (0 bytes) and adds no examples. Fetch it again if it should have some."


def _shards(folder: str, spec: re.Match[str]) -> list[FileInfo]:
    def belongs(file: FileInfo) -> bool:
        shard = SHARD.fullmatch(storage.name(file.url))
        return (
            shard is not None
            and shard["stem"] == spec["stem"] + "-"
            and (spec["count"] == "*" or int(shard["count"]) == int(spec["count"]))
            and spec["suffix"] in ("", shard["suffix"])
        )

    files = list(filter(belongs, storage.walk(folder, depth=1)))
    if not files:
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
