"""The writer's steps between staging and publishing: merge, join, cut and write."""

import functools
from collections.abc import Mapping

from prebatch.errors import InputError
from prebatch.execute import Phase, Step
from prebatch.writer import merge
from prebatch.writer.accounts import Staged
from prebatch.writer.cuts import Cut
from prebatch.writer.joins import Join, KeepAll, Rules
from prebatch.writer.runs import PART, ROWS, Stream
from prebatch.writer.staging import Staging
from prebatch.writer.write_phase import Layout, Write, lost_rows


def merges(staging: Staging, read_bytes: int) -> list[Phase]:
    """`read_bytes` is how many bytes of rows a later task will gather."""
    return [merge.Merge(staging, read_bytes)] * merge.LEVELS


def joining(staging: Staging, rules: Rules, read_bytes: int, title: str = "Sorting") -> list[Phase]:
    return [*merges(staging, read_bytes), Join(staging, rules, title)]


def keeping_all(
    write: Write, stored_batches: Mapping[str, int | None], shard_bytes: int, *, may_be_empty: bool = False
) -> list[Step]:
    """From `Staged` to `Written`, with a part for each of the names in `stored_batches`."""
    lay_out = functools.partial(_lay_out, dict(stored_batches), shard_bytes, may_be_empty)
    return [*joining(write.staging, KeepAll(write.classes), shard_bytes), lay_out, write]


def _lay_out(stored_batches: dict[str, int | None], shard_bytes: int, may_be_empty: bool, staged: Staged) -> Layout:
    cuts = {}
    for name, stored_batch in stored_batches.items():
        if not staged.records.kept[name]:
            if may_be_empty:
                continue
            raise InputError(f"The split {name} has no rows, so nothing was written.")
        if staged.count(Stream(PART, name)) != staged.records.kept[name]:
            raise lost_rows(name)
        runs = staged.runs[Stream(PART, name)]
        spec, _ = staged.specs[Stream(ROWS, name)]
        cuts[name] = Cut.of(name, runs, spec, stored_batch=stored_batch, shard_bytes=shard_bytes)
    return Layout(staged, cuts)
