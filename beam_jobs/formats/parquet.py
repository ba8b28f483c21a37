"""Streams chosen columns of a Parquet file."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from prebatch import storage
from prebatch.errors import InputError


def read_batches(url: str, columns: list[str], rows: int) -> Iterator[pa.RecordBatch]:
    with storage.open_read(url) as file:
        try:
            # With a buffer size, a page at a time is read instead of a whole column of a row group.
            parquet = pq.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            if not parquet.metadata.num_rows:
                return
            names = parquet.schema_arrow.names
            if missing := [name for name in columns if name not in names]:
                raise InputError(f"{url} has no column {missing[0]!r}. Its columns are: {', '.join(names)}.")
            yield from parquet.iter_batches(rows, columns=columns, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # The store failed, not the file.
                raise
            raise InputError(f"{url} is damaged or cut short ({error}). Fetch the file again.") from None
