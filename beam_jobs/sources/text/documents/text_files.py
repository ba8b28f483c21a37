"""Text files that are each one document."""

import io
from collections.abc import Iterable, Iterator, Sequence

from beam_jobs.formats import compression
from beam_jobs.source import Plan, Record, Rows, Unit
from beam_jobs.sources import split_names
from beam_jobs.sources.split_files import Listed, is_notice
from beam_jobs.sources.text.text_lines import TextLines
from prebatch.errors import InputError

MAX_CHARACTERS = 64 << 20

_ADVICE = "Put each split in a folder of its name, or all files in one split with `split`."


class TextFiles(TextLines):
    """A document's key is its path below the input. With `by_line` each line is a document, as in `text_lines`."""

    split: str | None = None
    by_line: bool = False

    def is_data(self, path: str) -> bool:
        return "/" in path or not is_notice(path)

    def splits_of(self, listing: Sequence[Listed], paths: Iterable[str]) -> list[str]:
        if self.split:
            return [self.split] * len(listing)
        names = [split_names.within(listed.folder, listed.name) for listed in listing]
        if self.by_line:
            return split_names.of_files(names, _ADVICE, rest_is_train=True)
        # Only whole names count: "a test of wills.txt" is a title.
        told = [
            next(filter(None, map(split_names.of_folder, name.replace(".", "/").split("/"))), None) for name in names
        ]
        if split_names.DEFAULT in told and None in told:
            raise InputError(f"Say which split is meant: {names[told.index(None)]!r} does not tell. {_ADVICE}")
        return [split or split_names.DEFAULT for split in told]

    def plan_several(self, inputs: Sequence[str]) -> Plan:
        if self.by_line:
            return super().plan_several(inputs)
        plan = self.whole_files(self.listing(inputs))
        return Plan(plan.units, plan.files)  # Empty files are counted, and need no warning each.

    def read(self, unit: Unit) -> Iterator[Record | Rows]:
        if self.by_line:
            yield from super().read(unit)
            return
        url, text, problem = unit.where["url"], "", None
        with io.TextIOWrapper(
            compression.open_stream(url, compression.by_suffix(url) or "none"), self.encoding
        ) as file:
            try:
                text = file.read(MAX_CHARACTERS + 1)
            except UnicodeError:
                text = "\0"
        if "\0" in text:
            problem = (
                f"it is not {self.encoding.removesuffix('-sig')} text; set `encoding`, or leave it out with a glob"
            )
        elif len(text) > MAX_CHARACTERS:
            problem = f"it is over the limit of {MAX_CHARACTERS:,} characters; divide it, or set `document_per: line`"
        yield Record(unit.where["split"], unit.where["name"], url, {"text": text}, len(text), unit.size, bad=problem)
