"""Parquet, a few megabytes at a time whatever the size of its row groups."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_jobs.formats.tables.batch import BLOCK_BYTES, Batch
from prebatch.errors import InputError

MAGIC = b"PAR1"
_MAX_BATCH_ROWS = 16_384


@contextlib.contextmanager
def _opened(file: str, stream: BinaryIO) -> Iterator[pq.ParquetFile]:
    if not stream.seekable():
        raise InputError(f"{file} is Parquet inside a compressed file. Unpack it first.")
    try:
        yield pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # The disk or the network, and not the file.
            raise
        raise InputError(f"{file} is damaged or cut short, or is not Parquet: {error}") from None


def column_names(file: str, stream: BinaryIO) -> list[str]:
    with _opened(file, stream) as table:
        return table.schema_arrow.names


def read(file: str, stream: BinaryIO, columns: Mapping[str, str]) -> Iterator[Batch]:
    with _opened(file, stream) as table:
        groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
        size, done = stream.seek(0, 2), 0
        for index, group in enumerate(groups):
            rows = min(max(BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), _MAX_BATCH_ROWS)
            for part in table.iter_batches(rows, [index], sorted(set(columns.values())), use_threads=False):
                cells = {name: _plain(part.column(column)) for name, column in columns.items()}
                numbers = np.arange(done, done + len(part)) + 1
                done += len(part)
                yield Batch(file, cells, numbers, size * done // table.metadata.num_rows)


def _plain(cells: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(cells.type):
        return cells.dictionary_decode()
    return cells.storage if isinstance(cells, pa.ExtensionArray) else cells
