"""Compact: chosen rows of some row sets become one, with their side arrays and bits."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prebatch.format.columns import Spec
from prebatch.format.splits import Segment
from prebatch.table import ingest
from prebatch.table.commit import Change
from prebatch.table.files import HASHES, placed
from prebatch.table.matching import Lookup
from prebatch.table.state import Purpose, RowSet, SideArray
from prebatch.writer import pointers

_BIT_FILES = "hidden", "lacking", "marks"


class Chosen(NamedTuple):
    row_set: RowSet
    rows: np.ndarray  # A bool for each.


class Rewrite(NamedTuple):
    """The rows that make one new row set. It is of the first one's source."""

    name: str  # For its files.
    purpose: Purpose
    chosen: list[Chosen]
    stored_batch: int | None
    bakes: bool = False  # Whether the overlays' columns go into the shards.

    @property
    def columns(self) -> Spec:
        first = self.chosen[0].row_set
        return first.columns if self.bakes else first.own_columns


def rewrite(change: Change, rewrites: Sequence[Rewrite]) -> list[RowSet]:
    """A new row set for each, which must have rows. Those with equal rows share their shards."""
    wanted: dict[str, ingest.Copying] = {}
    names_by_content: dict[str, str] = {}
    outcomes: list[str | Segment] = []
    for one in rewrites:
        segments = [
            change.files.showing(row_set.overlaid if one.bakes else row_set.segment, rows)
            for row_set, rows in one.chosen
            if rows.any()
        ]
        first = segments[0]
        if len(segments) == 1 and not (first.groups or first.selection) and list(first.columns) == list(one.columns):
            outcomes.append(first)
            continue
        content = json.dumps([list(one.columns), *(segment.to_json() for segment in segments)])
        if content not in names_by_content:
            name = change.files.name(one.name)
            names_by_content[content] = name
            wanted[name] = ingest.Copying(segments, list(one.columns), one.stored_batch)
        outcomes.append(names_by_content[content])
    written = ingest.of_segments(change, wanted)
    return [
        _carried(change, one, written[outcome] if isinstance(outcome, str) else outcome)
        for one, outcome in zip(rewrites, outcomes, strict=True)
    ]


def _carried(change: Change, one: Rewrite, segment: Segment) -> RowSet:
    """A side array is kept only if all the rows have it."""
    files = change.files
    chosen = [some for some in one.chosen if some.rows.any()]
    first = chosen[0].row_set
    result = RowSet(first.source, one.purpose, segment, first.is_positional, notes=dict(first.notes))
    baked = [*first.baked, *(first.overlay.columns if one.bakes and first.overlay else ())]
    result.baked = [name for name in dict.fromkeys(baked) if name in segment.columns]
    arrays = {name: array.dtype for name, array in first.arrays.items()}
    arrays = {name: dtype for name, dtype in arrays.items() if all(_has(some, name, dtype) for some in chosen)}
    bit_files = _bit_files(chosen)
    widths = np.cumsum([0, *(dtype.itemsize for dtype in arrays.values())]).tolist()
    carrier = np.dtype([*pointers.HASHES, ("arrays", "u1", (widths[-1],)), ("bits", "?", (len(bit_files) + 1,))])

    def entries(row_set: RowSet, wanted: np.ndarray) -> Iterator[np.ndarray]:
        bits = [files.bits(row_set, getattr(row_set, kind).get(name)) for kind, name in bit_files]
        for chunks in zip(*(files.chunks(row_set.arrays[name]) for name in arrays), strict=True):
            rows, hashes = chunks[list(arrays).index(HASHES)]
            packed = pointers.narrowed(hashes, carrier)
            packed["arrays"] = np.hstack([chunk.view("u1").reshape(len(chunk), -1) for _, chunk in chunks])
            for number, some_bits in enumerate(bits):
                packed["bits"][:, number] = some_bits[rows]
            yield packed[wanted[rows]]

    lookup = Lookup.of(change.staging, (part for some in chosen for part in entries(*some)), carrier)
    for number, (name, dtype) in enumerate(arrays.items()):
        result.arrays[name] = _unpacked(change, lookup, slice(widths[number], widths[number + 1]), dtype)
    bits = np.zeros((len(bit_files) + 1, result.rows), bool)
    if bit_files:
        for rows, packed in placed(lookup.in_order()):
            bits[:, rows] = packed["bits"].T
    for (kind, name), some_bits in zip(bit_files, bits, strict=False):
        files.set_bits(getattr(result, kind), name, some_bits)
    return result


def _bit_files(chosen: Sequence[Chosen]) -> list[tuple[str, str]]:
    """The kind and the name of each that any of these row sets has."""
    files: set[tuple[str, str]] = set()
    for some in chosen:
        for kind in _BIT_FILES:
            files.update((kind, name) for name in getattr(some.row_set, kind))
    return sorted(files)


def _has(chosen: Chosen, name: str, dtype: np.dtype) -> bool:
    return name in chosen.row_set.arrays and chosen.row_set.arrays[name].dtype == dtype


def _unpacked(change: Change, lookup: Lookup, span: slice, dtype: np.dtype) -> SideArray:
    chunks = (np.ascontiguousarray(packed["arrays"][:, span]).view(dtype).ravel() for packed in lookup.in_order())
    return change.files.write_array("carried", dtype, chunks)
