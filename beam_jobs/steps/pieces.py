"""Staged rows. A piece holds some of a unit's rows in shuffle order, so that a range of keys is a range of bytes.

It is a run of blocks, each a checksum and one Arrow record batch of about 64 KB, or of one large row.
"""

import collections
import contextlib
import itertools
import mmap
import os
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from beam_jobs.steps import ledgers, pointers
from beam_jobs.steps.job import Job
from beam_jobs.steps.ledgers import Census, Ledger
from beam_jobs.steps.prepare import Dropped, Prepared
from prebatch import storage, threads
from prebatch.format.columns import spec_of

BLOCK_BYTES = 64 << 10
PIECE_BYTES = 256 << 20
PIECE_RECORDS = 1 << 18

_MERGE_BYTES = 8 << 20
_CHECKSUM_BYTES = 8
_REMOTE_REQUESTS = 16
_GAP_BYTES = 256 << 10  # Reading over a gap this small is cheaper than another request.


class _Run(NamedTuple):
    """Sorted rows that wait in the spool."""

    schema: pa.Schema
    offset: int
    length: int
    pointers: np.ndarray


class PieceWriter(contextlib.ExitStack):
    """Spools rows to a nameless file, so that memory does not grow with the piece, and merges them at the end.

    On a local disk, rows that fill a block by themselves go straight into the piece, unsorted. Reading those one by
    one costs nothing more there, and it saves writing every pixel once more.
    """

    def __init__(self, job: Job, unit: int, piece: int) -> None:
        super().__init__()
        self.census = Census()
        self._job, self._unit, self._piece = job, unit, piece
        self._is_local = storage.is_local(job.output)
        self._schemas: dict[str, pa.Schema] = {}
        self._runs: dict[str, list[_Run]] = collections.defaultdict(list)
        self._keys: dict[str, list[pa.Array]] = collections.defaultdict(list)
        self._pointers: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._dropped: list[Dropped] = []
        # Beside the output, since /tmp is often small, or memory.
        self._spool = self.enter_context(tempfile.TemporaryFile(dir=job.output if self._is_local else None))  # noqa: SIM115
        self._file = self.enter_context(storage.writing(ledgers.rows_file(job, unit, piece)))
        self._written = 0

    @property
    def size(self) -> int:
        return self._written + self._spool.tell()

    @property
    def is_full(self) -> bool:
        return self.size >= PIECE_BYTES or self.census.total >= PIECE_RECORDS

    def add(self, prepared: Prepared) -> None:
        for record in prepared.dropped:
            self.census.add_dropped(record)
        self._dropped += prepared.dropped
        for split, rows, found in prepared.finished:
            if split in self._schemas and rows.schema.equals(self._schemas[split], check_metadata=True):
                self.census.kept[split] += len(rows)
            else:
                self.census.add_rows(split, len(rows), spec_of(rows.schema), rows["key"][0].as_py())
            schema = self._schemas.setdefault(split, rows.schema)
            if self._is_local and found["size"].min() >= BLOCK_BYTES:
                self._write(split, rows, found)
            else:
                message = rows.serialize()
                self._runs[split].append(_Run(schema, self._spool.tell(), message.size, found))
                self._spool.write(message)

    def finish(self, items: int, is_last: bool) -> Ledger:
        self._spool.flush()
        for split, runs in self._runs.items():
            for rows, found in _merge(self._spool.fileno(), runs):
                self._write(split, rows, found)
        self.close()
        for split in self.census.splits:
            dropped = [record.key for record in self._dropped if record.split == split]
            self._keys[split].append(pa.array(dropped, pa.string()))
            self._pointers[split].append(pointers.blank(dropped, self._job.recipe.seed))
        ledger = Ledger(
            items,
            is_last,
            self._written,
            self.census,
            [record for record in self._dropped if record.is_bad],
            {split: pa.concat_arrays(arrays) for split, arrays in self._keys.items()},
            {split: np.concatenate(arrays) for split, arrays in self._pointers.items()},
        )
        for found in ledger.pointers.values():
            found["unit"], found["piece"] = self._unit, self._piece
        ledgers.write(ledgers.ledger_file(self._job, self._unit, self._piece), ledger)
        return ledger

    def _write(self, split: str, rows: pa.RecordBatch, found: np.ndarray) -> None:
        """Notes each row's place in its pointer."""
        per_block = max(BLOCK_BYTES * len(rows) // max(int(found["size"].sum()), 1), 1)
        for start in range(0, len(rows), per_block):
            message, block = rows[start : start + per_block].serialize(), found[start : start + per_block]
            length = _CHECKSUM_BYTES + message.size
            self._file.write(xxhash.xxh3_64_digest(message))
            self._file.write(message)
            block["offset"], block["length"], block["row"] = self._written, length, np.arange(len(block))
            self._written += length
        self._keys[split].append(rows["key"])
        self._pointers[split].append(found)


def _merge(spool: int, runs: list[_Run]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Yields the runs' rows in order, one slice of the hash range at a time."""
    mapped = pa.py_buffer(mmap.mmap(spool, os.fstat(spool).st_size, access=mmap.ACCESS_READ))
    batches = [pa.ipc.read_record_batch(mapped.slice(run.offset, run.length), run.schema) for run in runs]
    steps = -(-sum(run.length for run in runs) // _MERGE_BYTES)
    edges = np.array([(step << 64) // steps for step in range(steps)], np.uint64)
    cuts = [[*np.searchsorted(run.pointers["hash"], edges).tolist(), len(run.pointers)] for run in runs]
    for step in range(steps):
        spans = [(i, cut[step], cut[step + 1]) for i, cut in enumerate(cuts) if cut[step] < cut[step + 1]]
        if spans:
            merged = np.concatenate([runs[i].pointers[a:b] for i, a, b in spans])
            order = np.argsort(merged["hash"], kind="stable")
            yield pa.concat_batches([batches[i][a:b] for i, a, b in spans]).take(order), merged[order]


def fetch(job: Job, wanted: np.ndarray, schema: pa.Schema) -> tuple[list[pa.RecordBatch], np.ndarray]:
    """The blocks that hold the pointers' rows, and for each pointer its block's place in that list."""
    places = np.stack([wanted[field] for field in ("unit", "piece", "offset", "length")], axis=1)
    order = np.lexsort(places.T[::-1])
    is_new = np.concatenate([[True], np.diff(places[order], axis=0).any(axis=1)])
    owners = np.empty(len(wanted), np.int64)
    owners[order] = np.cumsum(is_new) - 1
    blocks = places[order][is_new].astype(np.int64)

    apart = np.diff(blocks[:, :2], axis=0).any(axis=1) | (np.diff(blocks[:, 2]) - blocks[:-1, 3] > _GAP_BYTES)
    ranges = [span.tolist() for span in np.split(blocks, np.flatnonzero(apart) + 1)]

    def read(span: list[list[int]]) -> list[pa.RecordBatch]:
        unit, piece, start, _ = span[0]
        try:
            data = memoryview(storage.read(ledgers.rows_file(job, unit, piece), start, sum(span[-1][2:]) - start))
        except FileNotFoundError:
            raise ledgers.discard(job, unit, piece) from None
        batches = []
        for _, _, offset, length in span:
            block = data[offset - start : offset - start + length]
            if xxhash.xxh3_64_digest(block[_CHECKSUM_BYTES:]) != block[:_CHECKSUM_BYTES]:
                raise ledgers.discard(job, unit, piece)
            batches.append(pa.ipc.read_record_batch(pa.py_buffer(block[_CHECKSUM_BYTES:]), schema))
        return batches

    fetched = map(read, ranges) if storage.is_local(job.output) else threads.mapped(read, ranges, _REMOTE_REQUESTS)
    return list(itertools.chain.from_iterable(fetched)), owners
