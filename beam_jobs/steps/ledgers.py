"""A piece's ledger: the fate and place of each record in it. Written last, it marks the piece as finished."""

import collections
import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from beam_jobs.steps.job import Job
from beam_jobs.steps.pointers import POINTER
from beam_jobs.steps.prepare import Dropped
from prebatch import storage
from prebatch.errors import PrebatchError
from prebatch.format.columns import Spec, spec_from_json, spec_to_json
from prebatch.writer import rows

_CHECKSUM_BYTES = 8


@dataclasses.dataclass
class Census:
    """Counts by source split, of one piece or of all."""

    kept: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    quarantined: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    filtered: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)  # Then by reason.
    specs: dict[str, tuple[Spec, str]] = dataclasses.field(default_factory=dict)  # With the key of a row that has it.
    first_bad: str | None = None

    def add_rows(self, split: str, count: int, spec: Spec, key: str) -> None:
        known, known_key = self.specs.setdefault(split, (spec, key))
        rows.check_same(known, spec, known_key, key)
        self.kept[split] += count

    def add_dropped(self, record: Dropped) -> None:
        if record.is_bad:
            self.quarantined[record.split] += 1
            self.first_bad = self.first_bad or f"{record.key} in {record.file}: {record.reason}"
        else:
            self.filtered.setdefault(record.split, collections.Counter())[record.reason] += 1

    def read(self, split: str) -> int:
        return self.kept[split] + self.quarantined[split] + sum(self.filtered.get(split, {}).values())

    @property
    def splits(self) -> list[str]:
        return sorted({*self.kept, *self.quarantined, *self.filtered})

    @property
    def total(self) -> int:
        return sum(map(self.read, self.splits))

    @classmethod
    def merged(cls, parts: Iterable["Census"]) -> "Census":
        total = cls()
        for part in parts:
            total.kept += part.kept
            total.quarantined += part.quarantined
            total.first_bad = min(filter(None, (total.first_bad, part.first_bad)), default=None)
            for split, reasons in part.filtered.items():
                total.filtered.setdefault(split, collections.Counter()).update(reasons)
            for split, (spec, key) in part.specs.items():
                total.add_rows(split, 0, spec, key)
        return total


@dataclasses.dataclass(frozen=True)
class Ledger:
    items: int  # How many of the unit's items this piece and those before it have used.
    is_last: bool
    rows_bytes: int
    census: Census
    bad: list[Dropped]
    keys: dict[str, pa.Array]  # By split, matching `pointers`.
    pointers: dict[str, np.ndarray]


def rows_file(job: Job, unit: int, piece: int) -> str:
    return storage.join(job.staging, f"{unit:06d}-{piece:05d}.rows")


def ledger_file(job: Job, unit: int, piece: int) -> str:
    return storage.join(job.staging, f"{unit:06d}-{piece:05d}.ledger")


def write(url: str, ledger: Ledger) -> None:
    census = ledger.census
    specs = {split: (spec_to_json(spec), key) for split, (spec, key) in census.specs.items()}
    head = {
        "piece": [ledger.items, ledger.is_last, ledger.rows_bytes],
        "census": {**vars(census), "specs": specs},
        "bad": ledger.bad,
        "splits": list(ledger.pointers),
    }
    schema = pa.schema({"key": pa.string(), "pointer": pa.binary(POINTER.itemsize)}, {"head": json.dumps(head)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as writer:
        for split, found in ledger.pointers.items():
            packed = pa.Array.from_buffers(schema.types[1], len(found), [None, pa.py_buffer(found.tobytes())])
            writer.write_batch(pa.record_batch([ledger.keys[split], packed], schema))
    body = sink.getvalue().to_pybytes()
    storage.write(url, xxhash.xxh3_64_digest(body) + body)


def read(url: str) -> Ledger | None:
    """None where the piece is unfinished, or a crash of the machine left its ledger damaged."""
    try:
        data = storage.read(url)
    except FileNotFoundError:
        return None
    body = memoryview(data)[_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(body) != data[:_CHECKSUM_BYTES]:
        return None
    reader = pa.ipc.open_stream(pa.py_buffer(body))
    head: dict[str, Any] = json.loads(reader.schema.metadata[b"head"])
    batches = dict(zip(head["splits"], reader, strict=True))
    counts = head["census"]
    census = Census(
        collections.Counter(counts["kept"]),
        collections.Counter(counts["quarantined"]),
        {split: collections.Counter(reasons) for split, reasons in counts["filtered"].items()},
        {split: (spec_from_json(spec), key) for split, (spec, key) in counts["specs"].items()},
        counts["first_bad"],
    )
    items, is_last, rows_bytes = head["piece"]
    return Ledger(
        items,
        is_last,
        rows_bytes,
        census,
        [Dropped(*record) for record in head["bad"]],
        {split: batch["key"] for split, batch in batches.items()},
        {split: np.frombuffer(batch["pointer"].buffers()[1], POINTER, len(batch)) for split, batch in batches.items()},
    )


def require(job: Job, unit: int, piece: int) -> Ledger:
    ledger = read(ledger_file(job, unit, piece))
    if ledger is None:
        raise discard(job, unit, piece)
    return ledger


def discard(job: Job, unit: int, piece: int) -> PrebatchError:
    """Marks a piece as unfinished, so that the next run makes it again. Returns the error to raise."""
    storage.remove(ledger_file(job, unit, piece))
    return PrebatchError(
        f"The staged file {rows_file(job, unit, piece)} was damaged or removed. Run the same command again."
    )


def key_of(job: Job, pointer: np.void) -> str:
    """For error messages: pointers carry only a key's hash."""
    ledger = require(job, int(pointer["unit"]), int(pointer["piece"]))
    places = ((split, np.flatnonzero(found["hash"] == pointer["hash"])) for split, found in ledger.pointers.items())
    return next(ledger.keys[split][int(rows[0])].as_py() for split, rows in places if len(rows))
