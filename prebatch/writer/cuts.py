"""Cuts a part's rows into stored batches and shards by their rank, so that no byte depends on who staged what."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prebatch.errors import UsageError
from prebatch.format.columns import Spec, arrow_schema
from prebatch.format.index import MAX_STORED_BATCH_BYTES
from prebatch.writer import fetching, runs
from prebatch.writer.runs import Run, Section
from prebatch.writer.staging import Staging

SHARD_BYTES = 256 << 20
MAX_STORED_BATCH = 65_536
MAX_SHARD_ROWS = 1 << 19  # Bounds the pointers that one worker holds.
SPAN_BYTES = 32 << 20  # A worker takes several shards at once if they are smaller than this.

_STORED_BATCH_BYTES = 128 << 10  # Smaller ones would cost a request each for too little.
_STORED_BATCH_ROWS = 32, 64, 128, 256
_HUGE_ROW_BYTES, _HUGE_BATCH_BYTES = 8 << 20, 64 << 20


@dataclasses.dataclass(frozen=True)
class Cut:
    """How one part, a set of shards, is cut."""

    name: str
    staged: Spec
    from_pointers: Spec  # Columns whose values are the pointers' fields of that name, whatever the staged rows hold.
    rows: int
    row_bytes: int
    stored_batch: int
    shard_rows: int
    side_fields: tuple[tuple[str, ...], ...] = ()  # Of the pointers. Each group is kept in a file beside the shards.

    @classmethod
    def of(
        cls,
        name: str,
        part: Sequence[Run],
        staged: Spec,
        *,
        stored_batch: int | None = None,
        shard_bytes: int = SHARD_BYTES,
        from_pointers: Spec | None = None,
    ) -> "Cut":
        rows = sum(run.entries for run in part)
        row_bytes = max(sum(run.row_bytes for run in part) // rows, 1)
        stored_batch = stored_batch or _default_stored_batch(row_bytes)
        check_stored_batch(min(stored_batch, rows), min(stored_batch, rows) * row_bytes)
        batches = max(min(shard_bytes // row_bytes, MAX_SHARD_ROWS) // stored_batch, 1)
        return cls(name, staged, from_pointers or {}, rows, row_bytes, stored_batch, batches * stored_batch)

    @property
    def spec(self) -> Spec:
        return self.staged | self.from_pointers

    @property
    def shards(self) -> int:
        return -(-self.rows // self.shard_rows)


class Span(NamedTuple):
    """The rows of some shards in a row, which one worker gathers."""

    cut: Cut
    first: int  # The rank of its first row.
    size: int
    sections: list[Section]

    def pointers(self, staging: Staging) -> np.ndarray:
        entries = np.empty(self.size, self.sections[0].kind)
        filled = 0
        for some in staging.each(lambda section: runs.read(staging, section), self.sections):
            entries[filled : filled + len(some)].view(np.uint8)[:] = some.view(np.uint8)  # Not field by field.
            filled += len(some)
        return entries[:filled]


def in_order(part: Sequence[Run]) -> list[Run]:
    return sorted(part, key=lambda run: int(run.fences[0]))


def spans(cut: Cut, part: Sequence[Run]) -> list[Span]:
    ordered = in_order(part)
    starts = [0, *itertools.accumulate(run.entries for run in ordered)]
    step = max(min(SPAN_BYTES // cut.row_bytes, MAX_SHARD_ROWS) // cut.shard_rows, 1) * cut.shard_rows
    all_spans = []
    for first in range(0, cut.rows, step):
        last = min(first + step, cut.rows)
        sections = [
            Section.of(ordered[number], max(first - starts[number], 0), min(last, starts[number + 1]) - starts[number])
            for number in range(bisect.bisect_right(starts, first) - 1, bisect.bisect_left(starts, last))
        ]
        all_spans.append(Span(cut, first, last - first, sections))
    return all_spans


def writer_count(staged: Sequence[Run], shard_bytes: int) -> int:
    """About how many gathers the rows will take."""
    window = min(max(shard_bytes, SPAN_BYTES), fetching.REMOTE_WINDOW_BYTES)
    return 1 + max(sum(run.row_bytes for run in staged) // window, sum(run.entries for run in staged) // MAX_SHARD_ROWS)


def stored_batches(staging: Staging, cut: Cut, wanted: np.ndarray) -> Iterator[pa.RecordBatch]:
    """The rows of a span's pointers, with their final columns."""
    starts = np.arange(0, len(wanted), cut.stored_batch)
    check_stored_batch(cut.stored_batch, int(np.add.reduceat(wanted["size"].astype(np.int64), starts).max()))
    schema = arrow_schema(cut.spec)
    for rows, row_pointers in fetching.rows_of(staging, wanted, arrow_schema(cut.staged), cut.stored_batch):
        if cut.from_pointers:
            own = {name: column.to_arrow(row_pointers[name]) for name, column in cut.from_pointers.items()}
            rows = pa.record_batch([own[name] if name in own else rows[name] for name in cut.spec], schema)
        if len(rows) <= cut.stored_batch:
            yield rows
        else:  # Arrow would write a slice's neighbours as its padding.
            yield from (
                pa.concat_batches([rows.slice(start, cut.stored_batch)]) for start in starts[starts < len(rows)]
            )


def check_stored_batch(rows: int, size: int) -> None:
    if size > MAX_STORED_BATCH_BYTES:
        raise UsageError(f"A stored batch of {rows:,} rows is over the limit of 2 GiB. Lower stored_batch.")


def _default_stored_batch(row_bytes: int) -> int:
    if row_bytes > _HUGE_ROW_BYTES:
        return 1 << max((_HUGE_BATCH_BYTES // row_bytes).bit_length() - 1, 0)
    fitting = (rows for rows in _STORED_BATCH_ROWS if rows * row_bytes >= _STORED_BATCH_BYTES)
    return next(fitting, _STORED_BATCH_ROWS[-1])
