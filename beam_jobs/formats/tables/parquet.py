"""Parquet, a few megabytes at a time whatever the size of its row groups."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from beam_jobs.formats.tables.batch import MAX_ROW_BYTES, Batch, Mark
from beam_jobs.formats.tables.reader import Opener, block_bytes
from beam_jobs.formats.tables.typed import MAX_BATCH_ROWS, TypedReader, blaming
from prebatch.errors import InputError

MAGIC = b"PAR1"

_BUFFER_BYTES = 32 << 20  # For all columns together.
_LARGE_GROUP_BYTES = 4 << 20
_FIRST_ROWS = 32
_CHEAP_STEPS = 128  # Decoding a group in this many steps costs less than a look at its dictionaries.
_MICROSECONDS_END = len("2020-01-01 00:00:00.000000")


@dataclasses.dataclass
class Parquet(TypedReader):
    metadata: Any = None

    def count(self) -> int:
        return self.metadata.num_rows

    def read(self, places: Mapping[str, int], start: Mark) -> Iterator[Batch]:
        wanted = {".".join(self.paths[place]) for place in places.values()} - self.counted.keys()
        schema = self.metadata.schema
        leaves = {n: schema.column(n) for n in range(len(schema)) if wanted & set(_prefixes(schema.column(n).path))}
        old_times = {leaf.path for leaf in leaves.values() if leaf.physical_type == "INT96"}
        times = {name: place for name, place in places.items() if ".".join(self.paths[place]) in old_times}
        with self.open() as stream, blaming(self.file, "Parquet"):
            size, done = stream.seek(0, 2), 0
            table = self._file(stream, len(leaves), coerce_int96_timestamp_unit="us")
            exact = self._file(stream, len(times)) if times else None
            for index in range(self.metadata.num_row_groups):
                end = done + self.metadata.row_group(index).num_rows
                if end > max(start.index, done):
                    most = self._most_rows(stream, index, leaves)
                    block = block_bytes(len(leaves))
                    parts = _joined(_growing(table, index, sorted(wanted), most, block), block)
                    first = min(most, _FIRST_ROWS)
                    exact_parts = exact and exact.iter_batches(first, [index], sorted(old_times), use_threads=False)
                    for part in parts:
                        cells = self.pick(part, places, done)
                        if exact and exact_parts:
                            exact.reader.set_batch_size(len(part))
                            exact_cells = self.pick(next(exact_parts), times, done)
                            cells |= {name: _nanoseconds(cells[name], exact_cells[name]) for name in times}
                        if done + len(part) > start.index:
                            for column in cells.values():
                                column.validate(full=True)
                            yield from self.batches(cells, done, len(part), size * (done + len(part)) // self.count())
                        done += len(part)
                    if self.metadata.row_group(index).total_byte_size > _LARGE_GROUP_BYTES:
                        pa.default_memory_pool().release_unused()  # Or the pages of several groups stay resident.
                    if done != end:
                        raise InputError(f"{self.file} is damaged: its rows end at {done:,}, and not at {end:,}.")
                done = end

    def _file(self, stream: BinaryIO, columns: int, **options: Any) -> pq.ParquetFile:
        buffer = min(max(_BUFFER_BYTES // max(columns, 1), 4096), 1 << 20)
        options |= {"buffer_size": buffer, "pre_buffer": False, "page_checksum_verification": True}
        return pq.ParquetFile(stream, metadata=self.metadata, **options)

    def _most_rows(self, stream: BinaryIO, index: int, leaves: Mapping[int, Any]) -> int:
        """How many rows of a group to decode at once. Any of them may repeat a dictionary's longest entry."""
        group = self.metadata.row_group(index)
        chunks = {n: group.column(n) for n in leaves}
        size = sum(chunk.total_uncompressed_size + chunk.num_values for chunk in chunks.values())
        rows = min(max(block_bytes(len(leaves)) * group.num_rows // max(size, 1), 1), MAX_BATCH_ROWS, group.num_rows)
        coded = {n: c for n, c in chunks.items() if c.physical_type == "BYTE_ARRAY" and c.has_dictionary_page}

        def fitting(longest: Mapping[int, int]) -> int:
            return MAX_ROW_BYTES * group.num_rows // max(sum(longest[n] * coded[n].num_values for n in coded), 1)

        safe_rows = fitting({n: chunk.total_uncompressed_size for n, chunk in coded.items()})
        if rows <= max(safe_rows, _FIRST_ROWS):
            return rows
        if safe_rows * _CHEAP_STEPS >= group.num_rows:
            return safe_rows
        table = self._file(stream, len(coded), read_dictionary=[chunk.path_in_schema for chunk in coded.values()])
        firsts = (next(table.reader.iter_batches(1, [index], [n], use_threads=False)).column(0) for n in coded)
        return max(min(rows, fitting(dict(zip(coded, map(_longest_entry, firsts), strict=True)))), 1)


def opened(file: str, opener: Opener, *, keeps_padding: bool = False) -> Parquet:
    with opener() as stream, blaming(file, "Parquet"):
        if not stream.seekable():
            raise InputError(f"{file} is Parquet inside a compressed file. Unpack it first.")
        table = pq.ParquetFile(stream)
        reader = Parquet(file, opener, metadata=table.metadata, keeps_padding=keeps_padding)
        reader.describe(table.schema_arrow)
    return reader


def _growing(table: pq.ParquetFile, group: int, columns: list[str], most: int, block: int) -> Iterator[pa.RecordBatch]:
    """Starts with few rows, since an encoding can make them far larger than the file's sizes say."""
    with contextlib.closing(table.iter_batches(min(most, _FIRST_ROWS), [group], columns, use_threads=False)) as parts:
        for part in parts:
            yield part
            fitting = 2 * block * len(part) // max(part.get_total_buffer_size(), 1)
            table.reader.set_batch_size(max(min(most, fitting), 1))


def _joined(parts: Iterator[pa.RecordBatch], block: int) -> Iterator[pa.RecordBatch]:
    """Joins small neighbours, up to about `block` bytes. The first stays alone: it may be all that is read."""
    yield from itertools.islice(parts, 1)
    waiting: list[pa.RecordBatch] = []
    size = 0
    for part in parts:
        if waiting and size + part.get_total_buffer_size() > block:
            yield _concatenated(waiting)
            waiting, size = [], 0
        waiting.append(part)
        size += part.get_total_buffer_size()
    if waiting:
        yield _concatenated(waiting)


def _concatenated(parts: list[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.concat_batches(parts) if len(parts) > 1 else parts[0]


def _prefixes(path: str) -> Iterator[str]:
    names = path.split(".")
    return (".".join(names[: count + 1]) for count in range(len(names)))


def _longest_entry(cells: pa.Array) -> int:
    if isinstance(cells, pa.ExtensionArray):
        return _longest_entry(cells.storage)
    if pa.types.is_struct(cells.type):
        return max(map(_longest_entry, cells.flatten()))
    if pa.types.is_nested(cells.type):
        return _longest_entry(cells.values)
    entries = cells.dictionary if pa.types.is_dictionary(cells.type) else cells
    return pc.max(pc.binary_length(entries.cast(pa.large_binary()))).as_py() or 0


def _nanoseconds(micro: pa.Array, nano: pa.Array) -> pa.Array:
    """INT96 times as text. Counted in nanoseconds they wrap around after 2262, but keep their last digits."""
    counts = [cells.cast(pa.int64()).fill_null(0).to_numpy() for cells in (micro, nano)]
    digits = pc.utf8_lpad(pa.array((counts[1] - counts[0] * np.int64(1000)) % 1000).cast(pa.string()), 3, "0")
    text = micro.cast(pa.string())
    start, zone = pc.utf8_slice_codeunits(text, 0, _MICROSECONDS_END), pc.utf8_slice_codeunits(text, _MICROSECONDS_END)
    return pc.binary_join_element_wise(start, digits, zone, "")
