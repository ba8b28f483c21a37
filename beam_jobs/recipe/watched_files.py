"""Notices a user's code or model that changes while a command runs.

Workers load these at different times, so some rows would come from the old files and some from the new. A worker
therefore checks them before it keeps any work.
"""

import contextlib
import dataclasses
from collections.abc import Iterable

import xxhash

from beam_jobs.recipe import plugin_code
from beam_jobs.recipe.settings import HUB, is_function
from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo

MOST_DATA_FILES = 64  # The list travels with every step, and on a store each check of a file is a request.


@dataclasses.dataclass(frozen=True)
class WatchedFiles:
    """The files as the launcher saw them. One that a worker lacks is not what that worker loads, and passes."""

    code: tuple[tuple[str, str], ...] = ()  # Each path with its checksum: a copy on another machine has another time.
    data: tuple[FileInfo, ...] = ()

    @classmethod
    def of(cls, plugins: Iterable[str], model: str | None, depends: Iterable[str]) -> "WatchedFiles":
        """`model` is a teacher or a function for `derive`. Of many data files, those written last are watched."""
        functions = list(plugins)
        data = data_files(depends)
        if model and is_function(model):
            functions.append(model)
        elif model and not model.startswith(HUB):  # A commit on the Hub never changes.
            data += data_files([model])
        code: dict[str, str] = {}
        for function in functions:
            code |= plugin_code.of(function).files
        data.sort(key=lambda file: -file.mtime_ns)
        return cls(tuple(sorted(code.items())), tuple(data[:MOST_DATA_FILES]))

    def check(self) -> None:
        for path, checksum in self.code:
            with contextlib.suppress(FileNotFoundError):
                if xxhash.xxh3_64_hexdigest(storage.read(path)) != checksum:
                    raise _changed(path)
        for then in self.data:
            now = storage.stat(then.url)
            if now and (now.size != then.size or (then.mtime_ns and storage.was_rewritten(then, now))):
                raise _changed(then.url)


def data_files(urls: Iterable[str]) -> list[FileInfo]:
    """The files at or below the URLs."""
    files = []
    for url in urls:
        info = storage.stat(url)
        if info and not info.is_folder:
            files.append(info)
        else:
            files += storage.walk(url)
    return files


def _changed(url: str) -> InputError:
    return InputError(
        f"{url} has changed since the command started, so some rows would come from the old file and some from the "
        "new. Nothing was published. Run the command again, and leave the file as it is until that ends."
    )
