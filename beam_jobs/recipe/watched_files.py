"""Notices a user's code or model that changes while a command runs.

Workers load these at different times, so some rows would come from the old files and some from the new. A worker
therefore checks them before it keeps any work.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable

import xxhash

from beam_jobs.recipe import plugin_code
from beam_jobs.recipe.settings import HUB, is_function
from prebatch import storage
from prebatch.errors import InputError

_IGNORED = re.compile(r"/(\.|__pycache__/)")


@dataclasses.dataclass(frozen=True)
class WatchedFiles:
    """The files as the launcher saw them. One that a worker lacks is not what that worker loads, and passes."""

    code: tuple[tuple[str, str], ...] = ()  # Each path with its checksum: a copy on another machine has another time.
    data: tuple[tuple[str, str | None], ...] = ()  # Each file or folder with its `_state`.

    @classmethod
    def of(cls, plugins: Iterable[str], model: str | None, depends: Iterable[str]) -> "WatchedFiles":
        """`model` is a teacher, or a function for `derive`."""
        functions = list(plugins)
        urls = list(depends)
        if model and is_function(model):
            functions.append(model)
        elif model and not model.startswith(HUB):  # A commit on the Hub never changes.
            urls.append(model)
        code: dict[str, str] = {}
        for function in functions:
            code |= plugin_code.of(function).files
        return cls(tuple(sorted(code.items())), tuple((url, _state(url)) for url in urls))

    def check(self) -> None:
        for path, checksum in self.code:
            with contextlib.suppress(FileNotFoundError):
                if xxhash.xxh3_64_hexdigest(storage.read(path)) != checksum:
                    raise _changed(path)
        for url, state in self.data:
            if _state(url) not in (state, None):
                raise _changed(url)


def _state(url: str) -> str | None:
    """Sums up the names, sizes and times of the files at or below `url`, but for hidden ones and Python's caches."""
    info = storage.stat(url)
    if info and not info.is_folder:
        files = [info]
    else:
        files = [file for file in storage.walk(url) if not _IGNORED.search(file.url.removeprefix(url))]
    return xxhash.xxh3_64_hexdigest(json.dumps(sorted(files)).encode()) if files else None


def _changed(url: str) -> InputError:
    return InputError(
        f"{url} has changed since the command started, so some rows would come from its old content and some from "
        "the new. Nothing was published. Run the command again, and leave it as it is until that ends."
    )
