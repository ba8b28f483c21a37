"""Writes a shard: an Arrow IPC file with one record batch per stored batch.

Arrow makes every message and the footer. They are put together here, since its own file writer does not say where a
record batch or its buffers lie, and the index needs both.
"""

import dataclasses
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from prebatch.format import index, pages
from prebatch.format.columns import Spec, arrow_schema
from prebatch.format.manifest import StoredFile
from prebatch.writer.cuts import check_stored_batch

_MAGIC = b"ARROW1\0\0"
_END_OF_MESSAGES = b"\xff\xff\xff\xff\0\0\0\0"
_PREFIX_BYTES = 8  # A marker and the length of the metadata come before each message.
_TRAILER_BYTES = 10  # The footer's length and the magic come after it.
_BLOCK = np.dtype([("offset", "<i8"), ("metadata", "<i8"), ("body", "<i8")])
# Places of fields in Arrow's Message.fbs and File.fbs.
_MESSAGE_HEADER, _BATCH_BUFFERS, _FOOTER_BATCHES = 2, 2, 3
_INT32, _UINT16 = struct.Struct("<i"), struct.Struct("<H")
_CHUNK_BYTES = 1 << 20

_Bytes = bytes | memoryview


def write_shard(url: str, spec: Spec, batches: Iterable[pa.RecordBatch]) -> tuple[StoredFile, np.ndarray]:
    """Returns the file's description and its index entries, whose `shard` is left at 0.

    Batches must not be slices: Arrow would write their neighbours' bytes as padding, and shards would differ
    from one run to the next.
    """
    content = _ShardContent(spec)
    page_table = pages.PageChecksums()

    def chunks() -> Iterator[_Bytes]:
        for chunk in _small_ones_joined(content.parts(batches)):
            page_table.update(chunk)
            yield chunk

    file = StoredFile.written(url, chunks())
    return dataclasses.replace(file, pages=page_table.write(url, len(content.entries))), content.entries


class _ShardContent:
    """Makes a shard's bytes. Once `parts` has given them all, `entries` says where the stored batches lie."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.entries = np.zeros(0, index.entry_type(spec))

    def parts(self, batches: Iterable[pa.RecordBatch]) -> Iterator[_Bytes]:
        schema = arrow_schema(self._spec)
        count, wanted = _buffer_places(self._spec)
        start = _MAGIC + schema.serialize().to_pybytes()
        yield start

        offset = len(start)
        heads = []
        buffers = bytearray()  # The start and the length of every buffer, as each message lists them.
        for batch in batches:
            if batch.schema != schema:
                raise ValueError(f"A stored batch has the columns {batch.schema}, not {schema}.")
            message = memoryview(batch.serialize()).cast("B")
            check_stored_batch(len(batch), len(message))
            metadata = _PREFIX_BYTES + _INT32.unpack_from(message, 4)[0]
            header = _field(message, _follow(message, _PREFIX_BYTES), _MESSAGE_HEADER)
            first = _field(message, header, _BATCH_BUFFERS) + _INT32.size
            buffers += message[first : first + 16 * count]
            heads.append((offset, xxhash.xxh3_64_intdigest(message), len(message), len(batch), metadata))
            offset += len(message)
            yield message

        entries = np.zeros(len(heads), index.entry_type(self._spec))
        blocks = np.zeros(len(heads), _BLOCK)
        columns = np.array(heads, np.uint64).reshape(-1, 5).T
        entries["offset"], entries["checksum"], entries["length"], entries["rows"], blocks["metadata"] = columns
        blocks["offset"] = entries["offset"]
        blocks["body"] = entries["length"] - blocks["metadata"]
        starts, lengths = np.frombuffer(buffers, "<i8").reshape(len(heads), count, 2)[:, wanted].transpose(2, 0, 1)
        entries["buffers"] = np.where(lengths > 0, starts + blocks["metadata"][:, None], 0)
        self.entries = entries
        yield _END_OF_MESSAGES + _footer(schema, blocks)


def _small_ones_joined(parts: Iterable[_Bytes]) -> Iterator[_Bytes]:
    """The same bytes in fewer writes. Large parts are not copied."""
    waiting: list[_Bytes] = []
    size = 0
    for part in parts:
        waiting.append(part)
        size += len(part)
        if size >= _CHUNK_BYTES:
            if size > 2 * _CHUNK_BYTES:
                yield from waiting
            else:
                yield b"".join(waiting)
            waiting.clear()
            size = 0
    if waiting:
        yield b"".join(waiting)


def _buffer_places(spec: Spec) -> tuple[int, list[int]]:
    """How many buffers a message lists, and which of them the index points at."""
    count = 0
    wanted = []
    for column in spec.values():
        own = len(pa.nulls(0, column.arrow_type()).buffers())
        wanted += [count + own - 1] if column.is_fixed_width else [count + 1, count + own - 1]
        count += own
    return count, wanted


def _footer(schema: pa.Schema, blocks: np.ndarray) -> bytes:
    """That of a file with as many empty record batches, with our places written over theirs."""
    sink = pa.BufferOutputStream()
    empty = pa.record_batch([pa.nulls(0, kind) for kind in schema.types], schema)
    with pa.ipc.new_file(sink, schema) as writer:
        for _ in blocks:
            writer.write_batch(empty)
    whole = memoryview(sink.getvalue()).cast("B")
    footer = bytearray(whole[-_TRAILER_BYTES - _INT32.unpack_from(whole, len(whole) - _TRAILER_BYTES)[0] :])
    first = _field(footer, _follow(footer, 0), _FOOTER_BATCHES) + _INT32.size
    footer[first : first + blocks.nbytes] = blocks.tobytes()
    return bytes(footer)


def _follow(data: Any, place: int) -> int:
    """Where the FlatBuffers offset at a place leads."""
    return place + _INT32.unpack_from(data, place)[0]


def _field(data: Any, table: int, number: int) -> int:
    """Where a FlatBuffers table's inner table or vector lies."""
    directory = table - _INT32.unpack_from(data, table)[0]
    return _follow(data, table + _UINT16.unpack_from(data, directory + 4 + 2 * number)[0])
