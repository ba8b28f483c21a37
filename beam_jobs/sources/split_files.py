"""Sorts a user's own files into splits, by patterns in the recipe or by their names."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from beam_jobs.formats.compression import Compression, Kind, by_suffix
from beam_jobs.inputs import empty_warning, find_files, refuse_overlap, relative, root_of
from beam_jobs.source import Plan, Unit
from beam_jobs.sources import sharing, split_names
from beam_jobs.sources.wanted import KnowsSplits
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.storage import FileInfo

_ADVICE = """Name each split's files, for example: --set 'files={train: "train*", validation: "holdout*"}'."""
_NOTICE = re.compile(r"(readme|licen[cs]e|notice|md5sums?|sha\d+sums?)(\.\w+)?|.*\.(md5|sha\d+)", re.IGNORECASE)


class Listed(NamedTuple):
    file: FileInfo
    name: str  # Its path below the input.
    split: str | None = None  # As `files` gives it.
    folder: str = ""  # With several inputs, the name of this one's folder if it is a split's.


def is_notice(path: str) -> bool:
    """Whether a file is a README, a licence or a list of checksums."""
    return _NOTICE.fullmatch(path.rpartition("/")[2]) is not None


class SplitFiles(KnowsSplits):
    """A source whose units are files, or shares of them. A row's key is `<path below the input>:<record number>`."""

    files: dict[str, str | list[str]] | None = None
    compression: Compression = "auto"

    def is_data(self, path: str) -> bool:
        """Whether a file that was found in a folder, or by a glob, holds records."""
        return not is_notice(path)

    def cuts(self, unit: Unit, step: int) -> Iterable[tuple[int, int]]:
        """See `sharing.Cuts`."""
        return ()

    def plan(self, input: str) -> Plan:
        return self.plan_several([input])

    def plan_several(self, inputs: Sequence[str]) -> Plan:
        plan = self.whole_files(self.listing(inputs))
        return dataclasses.replace(plan, units=sharing.shared(plan.units, self.cuts))

    def listing(self, inputs: Sequence[str]) -> list[Listed]:
        matched: set[tuple[str, str]] = set()
        found = [self._list(input, matched, len(inputs) > 1) for input in inputs]
        for split, pattern in self._patterns():
            if (split, pattern) not in matched:
                roots = " or ".join(map(root_of, inputs))
                raise InputError(f"No input found for files.{split}: nothing in {roots} matches {pattern!r}.")
        refuse_overlap(inputs, [[listed.file for listed in one] for one in found])
        return [listed for one in found for listed in one]

    def splits_of(self, listing: Sequence[Listed], paths: Iterable[str]) -> list[str]:
        """By `files`, or else by what `paths` say, one for each file."""
        if self.files:
            return [str(listed.split) for listed in listing]
        told = [split_names.within(listed.folder, path) for listed, path in zip(listing, paths, strict=True)]
        return split_names.of_files(told, _ADVICE, rest_is_train=True)

    def whole_files(self, listing: Sequence[Listed]) -> Plan:
        """One unit for each file of a wanted split."""
        units, warnings = [], []
        splits = self.splits_of(listing, (listed.name for listed in listing))
        for (file, name, _, _), split in zip(listing, splits, strict=True):
            if not file.size:
                if self.compression not in ("auto", "none") or by_suffix(file.url):
                    raise InputError(f"{file.url} is empty (0 bytes), so it was cut short. Fetch it again.")
                warnings.append(empty_warning(file))
            units.append(Unit({"url": file.url, "name": name, "split": split}, file.size))
        return Plan(self.wanted_units(units), [listed.file for listed in listing], warnings=warnings)

    def compression_of(self, unit: Unit) -> Kind:
        return "none" if sharing.is_part(unit) else self.compression

    def _patterns(self) -> list[tuple[str, str]]:
        named = (self.files or {}).items()
        return [(split, one) for split, given in named for one in ([given] if isinstance(given, str) else given)]

    def _list(self, input: str, matched: set[tuple[str, str]], is_one_of_several: bool) -> list[Listed]:
        root = root_of(input)

        def keep(file: FileInfo) -> bool:
            return self.is_data(relative(file.url, root))

        if not self.files:
            folder = split_names.folder_of_input(root) if is_one_of_several else ""
            return [Listed(file, relative(file.url, root), None, folder) for file in find_files(input, keep)]
        # Patterns start at the input's folder, which several inputs may share.
        own = set(find_files(input, keep, in_shards=False)) if is_one_of_several else None
        splits: dict[FileInfo, str] = {}
        for split, pattern in self._patterns():
            for file in find_files(storage.join(root, pattern), keep, may_be_absent=is_one_of_several):
                if own is not None and file not in own:
                    continue
                matched.add((split, pattern))
                if splits.setdefault(file, split) != split:
                    raise UsageError(
                        f"{file.url} matches both files.{splits[file]} and files.{split}. "
                        "Narrow the patterns, so that no example is in two splits."
                    )
        return [Listed(file, relative(file.url, root), split) for file, split in splits.items()]
