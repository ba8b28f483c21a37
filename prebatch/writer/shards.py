"""Writes a shard: an Arrow IPC file with one record batch per stored batch."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import xxhash

from prebatch import storage
from prebatch.errors import UsageError
from prebatch.format import index, pages
from prebatch.format.columns import Spec, arrow_schema
from prebatch.format.manifest import StoredFile


class _Collector:
    """A sink that hands back what Arrow wrote, since Arrow does not say where it puts a record batch."""

    closed = False

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: bytes) -> None:
        self._pieces.append(data)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


def write_shard(url: str, spec: Spec, batches: Iterable[pa.RecordBatch]) -> tuple[StoredFile, np.ndarray]:
    """Returns the file's description and its index entries, whose `shard` is left at 0.

    Batches must not be slices: Arrow would write their neighbours' bytes as padding, and shards would differ
    from one run to the next.
    """
    schema, sink, digest = arrow_schema(spec), _Collector(), xxhash.xxh3_64()
    entries, size, page_table = [], 0, pages.Table()
    with storage.writing(url, durable=True) as file:

        def flush() -> bytes:
            data = sink.take()
            file.write(data)
            digest.update(data)
            page_table.update(data)
            return data

        with pa.ipc.new_file(sink, schema) as writer:
            for batch in batches:
                length = pa.ipc.get_record_batch_size(batch)
                if length > index.MAX_STORED_BATCH_BYTES:
                    raise UsageError(f"A stored batch of {len(batch)} rows is over 2 GB. Lower stored_batch.")
                writer.write_batch(batch)
                data = flush()
                size += len(data)
                message = pa.py_buffer(data)[len(data) - length :]  # The first comes after the file's header.
                buffers = _buffer_offsets(message, spec, schema)
                entries.append((size - length, xxhash.xxh3_64_intdigest(message), 0, length, len(batch), buffers))
        size += len(flush())
    stored = StoredFile(size, digest.hexdigest(), page_table.write(url, len(entries)))
    return stored, np.array(entries, index.entry_type(spec))


def _buffer_offsets(message: pa.Buffer, spec: Spec, schema: pa.Schema) -> list[int]:
    batch = pa.ipc.read_record_batch(message, schema)
    offsets = []
    for name, column in spec.items():
        buffers = batch[name].buffers()
        for buffer in [buffers[-1]] if column.is_fixed_width else [buffers[1], buffers[-1]]:
            offsets.append(buffer.address - message.address if buffer is not None and buffer.size else 0)
    return offsets
