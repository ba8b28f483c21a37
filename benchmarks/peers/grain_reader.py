"""Grain over ArrayRecord."""

import pathlib

import grain
import numpy as np
from absl import flags
from array_record.python.array_record_module import ArrayRecordWriter

from benchmarks.peers import BATCH, CORES, Batches, packed

PACKAGES = ["grain", "array-record"]
FORMAT = "ArrayRecord, uncompressed, group_size 1, index in memory; a global shuffle of a MapDataset."
SETTINGS = [{"threads": 0, "processes": 0}, {"threads": CORES, "processes": 0}, {"threads": 0, "processes": CORES}]


def write(rows: np.ndarray, folder: pathlib.Path, photos: pathlib.Path) -> None:
    writer = ArrayRecordWriter(str(folder / "rows.array_record"), "group_size:1,uncompressed")
    for row in rows:
        writer.write(row.tobytes())
    writer.close()


def batches(folder: pathlib.Path, dtype: np.dtype, pixels: str | None, threads: int, processes: int) -> Batches:
    flags.FLAGS.mark_as_parsed()
    options = {"index_storage_option": "in_memory"}
    source = grain.sources.ArrayRecordDataSource(str(folder / "rows.array_record"), reader_options=options)
    batcher = packed.Batcher(dtype, pixels, reuse=not threads and not processes)
    dataset = grain.MapDataset.source(source).shuffle(seed=0).repeat().batch(BATCH, batch_fn=batcher.stack)
    dataset = dataset.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))
    if processes:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=processes, per_worker_buffer_size=2))
    return batcher.epochs(dataset)
