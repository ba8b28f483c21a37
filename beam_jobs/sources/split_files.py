"""Sorts a user's own files into splits, by patterns in the recipe or by their names."""

import re
from collections.abc import Callable

from beam_jobs import inputs
from beam_jobs.formats.compression import Compression, by_suffix
from beam_jobs.source import Plan, Unit
from beam_jobs.sources.split_names import named_splits, of_files
from beam_jobs.sources.wanted import KnowsSplits
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.storage import FileInfo

__all__ = ["SplitFiles", "named_splits"]

_ADVICE = 'Say which files make each split, for example: --set \'files={train: "train*", validation: "holdout*"}\'.'
_NOTES = re.compile(r"(readme|licen[cs]e|notice|md5sums?|sha\d+sums?)(\.\w+)?|.*\.(md5|sha\d+)", re.IGNORECASE)


class SplitFiles(KnowsSplits):
    """A source that reads each file as one unit. A row's key is `<path below the input>:<record number>`."""

    files: dict[str, str | list[str]] | None = None
    compression: Compression = "auto"

    def is_data(self, path: str) -> bool:
        """Whether a file that was found in a folder, or by a glob, holds records."""
        return not _NOTES.fullmatch(storage.name(path))

    def plan(self, input: str) -> Plan:
        root = inputs.root_of(input)

        def keep(file: FileInfo) -> bool:
            return self.is_data(inputs.relative(file.url, root))

        splits = self._by_pattern(root, keep) if self.files else _by_name(inputs.find_files(input, keep), root)
        units, warnings = [], []
        for file, split in splits.items():
            if not file.size:
                if self.compression not in ("auto", "none") or by_suffix(file.url):
                    raise InputError(f"{file.url} is empty (0 bytes), so it was cut short. Fetch it again.")
                warnings.append(inputs.empty_warning(file))
            where = {"url": file.url, "name": inputs.relative(file.url, root), "split": split}
            units.append(Unit(where, file.size))
        return Plan(self.wanted_units(units), list(splits), warnings=warnings)

    def _by_pattern(self, root: str, keep: Callable[[FileInfo], bool]) -> dict[FileInfo, str]:
        splits: dict[FileInfo, str] = {}
        for split, patterns in (self.files or {}).items():
            for pattern in [patterns] if isinstance(patterns, str) else patterns:
                found = inputs.find_files(storage.join(root, pattern), keep)
                if not found:
                    raise InputError(f"No input found for files.{split}: nothing in {root} matches {pattern!r}.")
                for file in found:
                    if splits.setdefault(file, split) != split:
                        raise UsageError(
                            f"{file.url} matches both files.{splits[file]} and files.{split}. "
                            "Narrow the patterns, so that no example is in two splits."
                        )
        return splits


def _by_name(files: list[FileInfo], root: str) -> dict[FileInfo, str]:
    paths = [inputs.relative(file.url, root) for file in files]
    return dict(zip(files, of_files(paths, _ADVICE, rest_is_train=True), strict=True))
