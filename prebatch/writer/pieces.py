"""Staged rows. A piece is a staged file with some rows in shuffle order, and after them a run of pointers to them."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
import pyarrow as pa

from prebatch import threads
from prebatch.errors import InputError
from prebatch.format.columns import STRING, Column, arrow_schema, spec_of
from prebatch.writer import fetching, pointers, runs
from prebatch.writer.accounts import PASSED_OVER, Dropped, Staged, dropped_rows
from prebatch.writer.runs import DROPPED, ROWS, Stream
from prebatch.writer.staging import BlockWriter, Staging

T = TypeVar("T")

BLOCK_BYTES = 64 << 10
HELD_BYTES = 64 << 20  # Of rows that wait in memory to be sorted.
PIECE_BYTES = 256 << 20
PIECE_ENTRIES = 1 << 18

KEYS = arrow_schema({"key": Column(STRING)})

_BYTES_A_COLUMN = 1 << 10  # In a block, so that Arrow's description of each column stays a small share.


class PieceWriter(contextlib.ExitStack):
    """Takes rows and entries in any order. Nothing is kept unless `finish` is called.

    On a local disk, rows that fill a block by themselves go straight into the file, unsorted. Reading those one by
    one costs nothing more there, and they never wait in memory. With several `ranges` they go into a file for
    each range of hashes, which can then be deleted as soon as the shards of that range are written.
    """

    def __init__(self, staging: Staging, ranges: int = 1) -> None:
        super().__init__()
        self.staged = Staged()
        self._staging = staging
        self._ranges = ranges
        self.file = self.enter_context(staging.writing())
        self._range_files: dict[tuple[Stream, int], BlockWriter] = {}
        self._schemas: dict[Stream, pa.Schema] = {}
        self._waiting: dict[Stream, list[tuple[pa.RecordBatch, np.ndarray]]] = collections.defaultdict(list)
        self._placed: dict[Stream, list[np.ndarray]] = collections.defaultdict(list)
        self._held_bytes = self._entries = 0

    @property
    def size(self) -> int:
        return self.file.size + sum(file.size for file in self._range_files.values()) + self._held_bytes

    @property
    def is_full(self) -> bool:
        return self._held_bytes >= HELD_BYTES or self.size >= PIECE_BYTES or self._entries >= PIECE_ENTRIES

    def fill(self, items: Iterator[T], add: Callable[["PieceWriter", T], None]) -> None:
        """Adds items until the piece is full or they end. The others stay in `items`, for the next piece."""
        for item in items:
            add(self, item)
            if self.is_full:
                return

    def add_rows(self, stream: Stream, rows: pa.RecordBatch, row_pointers: np.ndarray) -> None:
        """`row_pointers` is from `pointers.of_rows`, and is this writer's from now on."""
        if not len(rows):
            return
        if stream not in self._schemas or not rows.schema.equals(self._schemas[stream], check_metadata=True):
            self.staged.add_spec(stream, spec_of(rows.schema), rows["key"][0].as_py())
            self._schemas.setdefault(stream, rows.schema)
        if stream.kind == ROWS:
            self.staged.records.kept[stream.name] += len(rows)
        self._entries += len(rows)
        if self._staging.is_local and row_pointers["size"].min() >= _block_bytes(rows):
            self._placed[stream].append(self._place_large(stream, rows, row_pointers))
        else:
            order = pointers.shuffle_order(row_pointers)
            self._waiting[stream].append((rows.take(order), row_pointers.take(order)))
            self._held_bytes += int(row_pointers["size"].sum()) + _BYTES_A_COLUMN * rows.num_columns

    def add_examples(self, split: str, rows: pa.RecordBatch, seed: int) -> None:
        """Rows whose pointers carry nothing but their place."""
        self.add_rows(Stream(ROWS, split), rows, pointers.of_rows(rows, seed))

    def _place_large(self, stream: Stream, rows: pa.RecordBatch, entries: np.ndarray) -> np.ndarray:
        if self._ranges == 1:
            return write_blocks(self.file, rows, entries)
        places = []
        for row, row_hash in enumerate(entries["hash"].tolist()):
            which = stream, row_hash * self._ranges // pointers.HASH_END
            if which not in self._range_files:
                self._range_files[which] = self.enter_context(self._staging.writing())
            file = self._range_files[which]
            places.append((file.number, *file.append(rows.slice(row, 1).serialize())))
        entries["file"], entries["offset"], entries["length"] = np.array(places, np.uint64).T
        entries["row"] = 0
        return entries

    def add_entries(self, stream: Stream, entries: np.ndarray) -> None:
        """Entries that bring no rows."""
        if len(entries):
            self._placed[stream].append(entries)
            self._entries += len(entries)

    def add_dropped(self, records: Sequence[Dropped], seed: int, kind: np.dtype = pointers.POINTER) -> None:
        by_split = collections.defaultdict(list)
        for record in records:
            self.staged.records.add_dropped(record)
            if record.reason != PASSED_OVER:
                by_split[record.split].append(record)
        for split, listed in by_split.items():
            rows = dropped_rows(listed)
            entries = pointers.of_rows(rows, seed, kind)
            if pointers.TOKENS in (kind.names or ()):
                entries[pointers.TOKENS] = [record.tokens for record in listed]
            self.add_rows(Stream(DROPPED, split), rows, entries)

    def finish(self, low: int = 0, high: int = pointers.HASH_END) -> Staged:
        """`low` and `high` bound the hashes, where the caller knows of bounds."""
        while self._waiting:
            stream, waiting = self._waiting.popitem()
            self._placed[stream] += (write_blocks(self.file, *step) for step in _merged(waiting))
        self._held_bytes = 0
        repeated = {}
        for stream, arrays in self._placed.items():
            ordered = pointers.in_order(pointers.joined(arrays))
            self.staged.runs[stream] = [runs.write(self.file, ordered, low, high)]
            if stream.kind == ROWS and (repeats := pointers.repeats(ordered)).any():
                repeated[stream] = ordered[repeats][:1]
        self._placed.clear()
        self.close()
        if repeated:  # Found again later, but a flood of one key must not get that far.
            stream, pointer = next(iter(repeated.items()))
            raise duplicate_key(fetching.keys_of(self._staging, pointer, self._schemas[stream])[0], stream.name)
        return self.staged


def staged(staging: Staging, batches: Iterable[tuple[str, pa.RecordBatch]], seed: int) -> list[Staged]:
    """Writes rows, each batch with the name of its split, as pieces."""

    def add(writer: PieceWriter, batch: tuple[str, pa.RecordBatch]) -> None:
        split, rows = batch
        writer.add_examples(split, rows, seed)

    return filled(staging, batches, add)


def filled(staging: Staging, items: Iterable[T], add: Callable[[PieceWriter, T], None]) -> list[Staged]:
    """Adds the items to one piece after another. One is sorted while the next fills."""

    def finish(writer: PieceWriter) -> Staged:
        with writer:
            return writer.finish()

    remaining = iter(items)
    finished: list[Future[Staged]] = []
    with threads.Workers(1) as sorter:
        for first in remaining:
            with contextlib.ExitStack() as unless_handed_on:
                writer = unless_handed_on.enter_context(PieceWriter(staging))
                writer.fill(itertools.chain([first], remaining), add)
                if finished:
                    finished[-1].result()
                finished.append(sorter.submit(finish, writer))
                unless_handed_on.pop_all()
        return [piece.result() for piece in finished]


def duplicate_key(key: str, split: str) -> InputError:
    return InputError(
        f"Duplicate key {key!r} in split {split}. Keys must be unique: "
        "look for a file or record that the input holds twice."
    )


def write_blocks(file: BlockWriter, rows: pa.RecordBatch, row_pointers: np.ndarray) -> np.ndarray:
    """Notes each row's place in its pointer, and returns the pointers."""
    per_block = max(_block_bytes(rows) * len(rows) // max(int(row_pointers["size"].sum()), 1), 1)
    places = [file.append(rows.slice(start, per_block).serialize()) for start in range(0, len(rows), per_block)]
    block, row_pointers["row"] = np.divmod(np.arange(len(rows)), per_block)
    row_pointers["file"] = file.number
    row_pointers["offset"], row_pointers["length"] = np.array(places)[block].T
    return row_pointers


def _merged(waiting: list[tuple[pa.RecordBatch, np.ndarray]]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """The rows of sorted batches, in order."""
    counts = [len(rows) for rows, _ in waiting]
    row_pointers = pointers.joined([row_pointers for _, row_pointers in waiting])
    order = pointers.shuffle_order(row_pointers)
    row_pointers = row_pointers.take(order)
    owners = np.repeat(np.arange(len(counts)), counts)[order]
    within = order - (np.cumsum(counts) - counts)[owners]
    for step in fetching.steps(row_pointers, 1):
        used, numbers = fetching.distinct(owners[step])
        yield fetching.picked([waiting[batch][0] for batch in used.tolist()], numbers, within[step]), row_pointers[step]


def _block_bytes(rows: pa.RecordBatch) -> int:
    if rows.num_columns <= 64:
        return BLOCK_BYTES
    return max(BLOCK_BYTES, _BYTES_A_COLUMN * rows.num_columns)
