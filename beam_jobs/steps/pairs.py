"""A few dropped rows beside what they matched, for the report. No shard has such a row, so the build keeps a glimpse.

The least alike pairs are chosen, since those show whether the threshold is right.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from beam_jobs.copies import benchmarks, entries, likeness
from beam_jobs.copies.benchmarks import CONTAMINATED, Quote
from prebatch.format import codecs
from prebatch.format.columns import STRING, Column, spec_of
from prebatch.report import pictures
from prebatch.table import fragments
from prebatch.table.files import Files
from prebatch.table.state import State
from prebatch.writer import pointers
from prebatch.writer.accounts import Staged, Tally
from prebatch.writer.joins import Bucket, Rules
from prebatch.writer.runs import ROWS, Stream

PAIRS_SHOWN = 12  # For each reason.

_CHARACTERS = _TOKEN_BYTES = 1_000
_CHOSEN, _GLIMPSE = "chosen pairs", "glimpse"  # In a tally.
# Big-endian, so that pairs sort as bytes, by their difference.
_PAIR = np.dtype(
    [("difference", ">u2"), *[(name, ">u8") for name in ("hash", "check", "other_hash", "other_check")], ("kind", "u1")]
)


def choose(tally: Tally, reason: str, candidates: np.ndarray, matches: np.ndarray) -> None:
    if len(matches):
        pairs = pointers.narrowed(matches, _PAIR)
        pairs["kind"] = candidates["signature"][:, 0]
        tally.keep_highest((_CHOSEN, reason), PAIRS_SHOWN, pairs.view(f"S{_PAIR.itemsize}"))


@dataclasses.dataclass(frozen=True)
class WithGlimpses:
    """Other rules of a join by key, before which it looks at the rows of the chosen pairs."""

    rules: Rules
    column: str

    def reads(self, stream: Stream) -> bool:
        return self.rules.reads(stream)

    def overview(self, staged: Staged) -> tuple[np.ndarray, Any]:
        rows = [row for _, pair in _chosen(staged.tally) for row in _rows_of(pair)]
        return np.array(rows, entries.ROW), self.rules.overview(staged)

    def apply(self, bucket: Bucket, overview: tuple[np.ndarray, Any]) -> Mapping[Stream, np.ndarray]:
        for split, rows in bucket.of_kind(ROWS).items():
            for ours, theirs in zip(*pointers.find(rows, entries.rows_of_keys(overview[0], split)), strict=True):
                row = bucket.row_of(split, rows[ours : ours + 1])
                glimpse = {"split": split, "key": row["key"][0].as_py(), **_glimpse(row, self.column)}
                bucket.tally.counts[_GLIMPSE, *overview[0][theirs].item(), json.dumps(glimpse)] = 1
        return self.rules.apply(bucket, overview[1])


def listed(tally: Tally, files: Files, state: State) -> list[dict[str, Any]]:
    """What prebatch/report/pairs.py shows."""
    glimpses = {key[1:3]: json.loads(key[3]) for key in tally.counts if key[0] == _GLIMPSE}
    pairs = []
    for reason, pair in _chosen(tally):
        ours, theirs = (glimpses[row] for row in _rows_of(pair))
        measure = likeness.described(pair["kind"], int(pair["difference"]))
        pairs.append({"reason": reason, "measure": measure, "row": ours, "match": theirs})
    if any(CONTAMINATED in plan.filtered for plan in state.splits.values()):
        pairs += itertools.islice(_contaminated(files, state), PAIRS_SHOWN)
    return pairs


def _chosen(tally: Tally) -> Iterator[tuple[str, np.void]]:
    for key in sorted((key for key in tally.highest if key[0] == _CHOSEN), reverse=True):
        for pair in tally.highest[key][1].view(_PAIR)[::-1]:
            yield key[1], pair


def _rows_of(pair: np.void) -> list[tuple[int, int]]:
    return [(int(pair["hash"]), int(pair["check"])), (int(pair["other_hash"]), int(pair["other_check"]))]


def _glimpse(row: pa.RecordBatch, name: str) -> dict[str, str]:
    """Of a staged row, which `preprocess` may have left without the column."""
    spec = spec_of(row.schema)
    if name not in spec:
        tokens = row[fragments.TOKENS][0].as_py() if fragments.TOKENS in spec else None
        return {"tokens": tokens[:_TOKEN_BYTES].hex()} if isinstance(tokens, bytes) else {}
    value = _decoded(spec[name], row[name])
    if spec[name].dtype == STRING:
        return {"text": (value if isinstance(value, str) else str(value, "utf-8"))[:_CHARACTERS]}
    is_picture = isinstance(value, np.ndarray) and value.ndim > 1 and value.size
    return {"picture": pictures.data_url(pictures.thumbnail(value))} if is_picture else {}


def _decoded(column: Column, values: pa.Array) -> Any:
    if not column.codec:
        return column.to_numpy(values)[0]
    if not column.is_numeric:
        return codecs.value_decoder(column)(values[0].as_py())
    pixels = np.empty(column.shape, column.dtype)
    codecs.row_decoder(column)(values[0].as_py(), pixels)
    return pixels


def _contaminated(files: Files, state: State) -> Iterator[dict[str, Any]]:
    quoted = benchmarks.QuotedRows(files, state)
    for row_set in state.dropped:
        for _, batch in files.reader(row_set.segment).scan_numpy(["key", "reason", "file"]):
            for place in np.flatnonzero(batch["reason"] == CONTAMINATED):
                quote = Quote.from_text(batch["file"][place])
                ours = {"split": row_set.source, "key": batch["key"][place], "text": quote.words}
                theirs = {"split": quote.split or "benchmark", "key": quoted.key_of(quote) or quote.place}
                measure = f"{benchmarks.GRAM_WORDS} words in a row"
                yield {"reason": CONTAMINATED, "measure": measure, "row": ours, "match": theirs | {"text": quote.words}}
