"""Write: gathers a shard's rows from the staged pieces."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from beam_jobs.recipe import splits
from beam_jobs.steps import pieces
from beam_jobs.steps.job import Job
from beam_jobs.steps.rank import Cut, Layout
from beam_jobs.steps.signals import Heartbeat
from prebatch import storage
from prebatch.format.columns import Column, Spec, arrow_schema
from prebatch.format.manifest import StoredFile
from prebatch.writer import shards

if TYPE_CHECKING:
    from beam_jobs.steps.analysis.results import Analysed

_WINDOW_BYTES = 16 << 20

ShardRows = tuple[tuple[str, int], Iterable[tuple[int, np.ndarray]]]


class Receipt(NamedTuple):
    part: str
    number: int
    path: str
    spec: Spec
    file: StoredFile
    entries: np.ndarray


def write_shard(shard: ShardRows, job: Job, layout: Layout, analysed: "Analysed | None") -> Iterator[Receipt]:
    (part, number), _ = shard
    cut = layout.cuts[part]
    name = f"{part}-{number:05d}-of-{cut.shards:05d}.arrow"
    heartbeat = Heartbeat(job, "write", name, sum(cut.starts[-1] for cut in layout.cuts.values()))
    spec, rows = stored_spec(job, cut), gather(shard, job, layout)
    if analysed:
        spec, rows = analysed.applied(spec, rows)

    def reporting(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        done = 0
        for batch in batches:
            yield batch
            done += len(batch)
            heartbeat.beat(done, done)
        heartbeat.beat(done, done, final=True)

    path = job.data_path(name)
    file, entries = shards.write_shard(storage.join(job.output, path), spec, reporting(rows))
    yield Receipt(part, number, path, spec, file, entries)


def stored_spec(job: Job, cut: Cut) -> Spec:
    """The columns of what `gather` gives."""
    return with_labels(job, cut.staged)


def with_labels(job: Job, staged: Spec) -> Spec:
    return staged | _label_columns(job, staged)


def gather(shard: ShardRows, job: Job, layout: Layout) -> Iterator[pa.RecordBatch]:
    """A shard's stored batches, with their final labels."""
    (part, _), runs = shard
    wanted, cut = np.concatenate([run for _, run in sorted(runs, key=lambda run: run[0])]), layout.cuts[part]
    staged, stored = arrow_schema(cut.staged), arrow_schema(stored_spec(job, cut))
    window = _window_rows(job, wanted, cut.stored_batch)
    for start in range(0, len(wanted), window):
        for batch, found in _stored_batches(job, wanted[start : start + window], staged, cut.stored_batch):
            labels = {name: column.to_arrow(found[name]) for name, column in _label_columns(job, cut.staged).items()}
            yield pa.record_batch([labels[name] if name in labels else batch[name] for name in stored.names], stored)


def _label_columns(job: Job, staged: Spec) -> Spec:
    """The columns that come from the pointers. A hidden true label stays behind in staging."""
    if not splits.relabels(job.recipe) or not (label := staged.get("label")) or label.shape:
        return {}
    pseudo = {"is_pseudo": Column("bool"), "confidence": Column("float32")} if job.recipe.pseudo_labels else {}
    return {"label": Column("int32"), **pseudo}


def _window_rows(job: Job, wanted: np.ndarray, stored_batch: int) -> int:
    """How many rows to fetch at once: few, to save memory, where that costs neither requests nor part-used blocks."""
    if not storage.is_local(job.output):
        return len(wanted)
    row_bytes = max(int(wanted["size"].mean()), 1)
    sources = len(np.unique(wanted["unit"].astype(np.uint64) << np.uint64(32) | wanted["piece"]))
    size = max(_WINDOW_BYTES, 4 * sources * pieces.BLOCK_BYTES if wanted["row"].any() else 0)
    return max(size // (row_bytes * stored_batch), 1) * stored_batch


def _stored_batches(
    job: Job, wanted: np.ndarray, schema: pa.Schema, stored_batch: int
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    blocks, owners = pieces.fetch(job, wanted, schema)
    spans = [slice(start, start + stored_batch) for start in range(0, len(wanted), stored_batch)]
    sizes = np.array([len(block) for block in blocks])
    if (sizes == 1).all():  # Large rows: one copy instead of two.
        return ((pa.concat_batches([blocks[owner] for owner in owners[span]]), wanted[span]) for span in spans)
    joined, places = pa.concat_batches(blocks), (np.cumsum(sizes) - sizes)[owners] + wanted["row"]
    return ((joined.take(places[span]), wanted[span]) for span in spans)
