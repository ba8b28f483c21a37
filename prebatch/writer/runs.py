"""A run is an array of entries in a staged file, sorted by hash, so that a range of hashes is a range of bytes."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prebatch.writer import pointers
from prebatch.writer.staging import CHECKSUM_BYTES, BlockWriter, Staging

BLOCK_ENTRIES = 512

ROWS = "rows"
DROPPED = "dropped"  # Records that were filtered or quarantined. Their keys must be unique too.
PART = "part"  # Pointers to the rows that one set of shards will hold.

# A file that a run's entries point into: where their blocks end in it, and the places of the first and last of them.
ROW_FILE = np.dtype([("file", "<u8"), ("end", "<i8"), ("first", "<i8"), ("last", "<i8")])
_NO_ROW_FILES = np.zeros(0, ROW_FILE)


class Stream(NamedTuple):
    """Names the runs that hold entries of one sort."""

    kind: str
    name: str = ""  # Of a split or a part.


class Run(NamedTuple):
    """Describes a run in a few bytes for each block. Only such descriptions pass between workers."""

    file: int
    offset: int
    entries: int
    kind: np.dtype
    fences: np.ndarray  # The first hash of each block.
    row_bytes: int  # Of the rows that its entries point at.
    low: int = 0  # Its hashes are from `low`, and under `high`.
    high: int = pointers.HASH_END
    row_files: np.ndarray = _NO_ROW_FILES  # Empty if all its rows are in its own file.

    @property
    def entry_bytes(self) -> int:
        return self.entries * self.kind.itemsize

    @property
    def end(self) -> int:
        """Where it ends in its file."""
        return self.offset + self.entry_bytes + len(self.fences) * CHECKSUM_BYTES

    @property
    def size(self) -> int:
        return self.row_bytes + self.entry_bytes


class Section(NamedTuple):
    """Entries `start` to `stop` of a run."""

    file: int
    offset: int
    entries: int
    kind: np.dtype
    start: int
    stop: int

    @classmethod
    def of(cls, run: Run, start: int, stop: int) -> "Section":
        return cls(run.file, run.offset, run.entries, run.kind, start, stop)


def write(file: BlockWriter, ordered: np.ndarray, low: int = 0, high: int = pointers.HASH_END) -> Run:
    offset = file.size
    ordered = np.ascontiguousarray(ordered)
    for start in range(0, len(ordered), BLOCK_ENTRIES):
        file.append(ordered[start : start + BLOCK_ENTRIES].view(np.uint8))
    if not low <= int(ordered["hash"][0]) <= int(ordered["hash"][-1]) < high:
        low, high = 0, pointers.HASH_END
    row_bytes = int(ordered["size"].sum(dtype=np.int64)) if "size" in (ordered.dtype.names or ()) else 0
    fences = ordered["hash"][::BLOCK_ENTRIES].copy()
    return Run(
        file.number, offset, len(ordered), ordered.dtype, fences, row_bytes, low, high, _row_files(file, ordered)
    )


def _row_files(own: BlockWriter, entries: np.ndarray) -> np.ndarray:
    if not {"file", "offset", "length"}.issubset(entries.dtype.names or ()):
        return _NO_ROW_FILES
    places = np.flatnonzero((entries["file"] != own.number) & (entries["length"] > 0))
    if not len(places):
        return _NO_ROW_FILES
    encoded = pa.array(entries["file"][places]).dictionary_encode()  # Hashing beats the sort of `np.unique`.
    owners = encoded.indices.to_numpy().astype(np.intp)
    files = np.zeros(len(encoded.dictionary), ROW_FILE)
    files["file"] = encoded.dictionary.to_numpy()
    files["first"] = len(entries)
    np.maximum.at(files["end"], owners, (entries["offset"] + entries["length"])[places].astype(np.int64))
    np.minimum.at(files["first"], owners, places)
    np.maximum.at(files["last"], owners, places)
    return files


def by_range(runs: Sequence[Run], ranges: Sequence[tuple[int, int]]) -> list[list[Section]]:
    """For each of some adjacent ranges of hashes, the blocks that may hold entries in it."""
    sections: list[list[Section]] = [[] for _ in ranges]
    lows = [low for low, _ in ranges]
    for run in runs:
        first = max(bisect.bisect_right(lows, int(run.fences[0])) - 1, 0)
        touched = ranges[first : bisect.bisect_left(lows, run.high)]
        starts = np.searchsorted(run.fences, np.array([low for low, _ in touched], np.uint64), "left") - 1
        stops = np.searchsorted(run.fences, np.array([high - 1 for _, high in touched], np.uint64), "right")
        for number, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True), first):
            if stop:
                span = max(start, 0) * BLOCK_ENTRIES, min(stop * BLOCK_ENTRIES, run.entries)
                sections[number].append(Section.of(run, *span))
    return sections


def in_groups(sections: Sequence[Section], entries: int) -> Iterator[list[Section]]:
    """Each group but the last has that many `entries`. A section may be cut for that."""
    group: list[Section] = []
    room = entries
    for section in sections:
        start = section.start
        while start < section.stop:
            stop = min(start + room, section.stop)
            group.append(section._replace(start=start, stop=stop))
            room -= stop - start
            start = stop
            if not room:
                yield group
                group = []
                room = entries
    if group:
        yield group


def read(staging: Staging, section: Section) -> np.ndarray:
    width = section.kind.itemsize
    first = section.start // BLOCK_ENTRIES * BLOCK_ENTRIES
    blocks = [
        (
            section.offset + start * width + start // BLOCK_ENTRIES * CHECKSUM_BYTES,
            CHECKSUM_BYTES + min(BLOCK_ENTRIES, section.entries - start) * width,
        )
        for start in range(first, section.stop, BLOCK_ENTRIES)
    ]
    entries = np.frombuffer(bytearray().join(staging.read(section.file, blocks)), section.kind)
    return entries[section.start - first : section.stop - first]


def read_range(staging: Staging, sections: Sequence[Section], low: int, high: int) -> np.ndarray:
    """The entries with hashes from `low` and under `high`, in order."""

    def within(section: Section) -> np.ndarray:
        entries = read(staging, section)
        hashes = entries["hash"]
        return entries[np.searchsorted(hashes, np.uint64(low)) : np.searchsorted(hashes, np.uint64(high - 1), "right")]

    return pointers.in_order(pointers.joined(list(staging.each(within, sections))))
