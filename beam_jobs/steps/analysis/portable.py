"""Lets tf.Transform analyse on workers that share no disk, beside an output that TensorFlow cannot open.

tf.Transform hands graphs and vocabularies from worker to worker as paths in a temporary folder. Here the
three steps that touch them are swapped for ones that go through `prebatch.storage`; the analysers stay its
own. This leans on private names, which is why setup.py pins its minor version.
"""

import contextlib
import dataclasses
import hashlib
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform.beam as tft_beam
from apache_beam.pvalue import AsIter, AsSingleton, PBegin, PCollection
from tensorflow_transform import analyzer_nodes
from tensorflow_transform.beam import analyzer_impls, beam_nodes, common, impl
from tensorflow_transform.saved.saved_transform_io_v2 import SavedModelLoader
from tfx_bsl.tfxio.tensor_adapter import TensorAdapterConfig

from beam_jobs.steps.job import Job
from prebatch import storage
from prebatch.storage import folders

_LOCK = threading.RLock()
_UNPACKED: dict[str, tempfile.TemporaryDirectory[str]] = {}  # They go when the process does.


@dataclasses.dataclass(frozen=True)
class Graph(os.PathLike[str]):
    """A SavedModel in staging, as one tar. Used as a path, it is a copy on this machine."""

    url: str

    def __fspath__(self) -> str:
        with _LOCK:
            if self.url not in _UNPACKED:
                copy = tempfile.TemporaryDirectory(prefix="prebatch-")
                with folders.local(self.url) as archive:
                    shutil.unpack_archive(archive, copy.name, "tar", filter="data")
                _UNPACKED[self.url] = copy
            return _UNPACKED[self.url].name

    def load(self, inputs: Iterable[str], outputs: Iterable[str] | None = None) -> SavedModelLoader:
        """Ready to compute those outputs, by default all, from those inputs. Threads can share it."""
        with _LOCK:
            loader = SavedModelLoader(os.fspath(self))
            loader.finalize(inputs, loader.structured_outputs if outputs is None else outputs)
            return loader


def analyse(
    pipeline: beam.Pipeline, job: Job, function: Any, run_pass: Callable[[AsSingleton], PCollection]
) -> tuple[PCollection, dict[str, str]]:
    """Gives the finished `Graph`, and the names of its vocabulary files.

    `run_pass` applies a `Graph` to all rows. Rows are not given as a PCollection, which the runner would have
    to store for an analyser that waits for another; each pass fetches them from staging.
    """
    steps = {
        beam_nodes.ApplySavedModel: lambda operation, _: _run_pass(run_pass),
        beam_nodes.CreateSavedModel: lambda operation, extra: _create_graph(job, operation, extra),
        analyzer_nodes.VocabularyOrderAndWrite: lambda operation, _: _create_vocabulary(job, operation),
    }
    no_rows = pipeline | "NoRows" >> beam.Create([]).with_output_types(pa.RecordBatch)
    inputs = TensorAdapterConfig(pa.schema([]), {}, function.input_specs)
    with tempfile.TemporaryDirectory() as scratch, tft_beam.Context(scratch), _swapped(steps):
        graph, metadata = (no_rows, inputs) | tft_beam.AnalyzeDataset(function)
    return graph, metadata.asset_map


@contextlib.contextmanager
def _swapped(steps: dict[type, Any]) -> Iterator[None]:
    table = common._PTRANSFORM_BY_OPERATION_DEF_SUBCLASS
    own = {operation: table[operation] for operation in steps}
    for operation, step in steps.items():
        table[operation] = common._PtransformWrapper()
        table[operation].add_ptransform(step, None)
    try:
        yield
    finally:
        table.update(own)


@beam.ptransform_fn
def _run_pass(inputs: tuple[PCollection, PCollection], run_pass: Callable[[AsSingleton], PCollection]) -> PCollection:
    return run_pass(AsSingleton(inputs[0]))


@beam.ptransform_fn
def _create_graph(inputs: tuple[PCollection, ...] | PBegin, job: Job, operation: Any, extra: Any) -> PCollection:
    """`inputs` are the results of the analysers that have run so far."""
    results = () if isinstance(inputs, PBegin) else inputs
    outputs = operation.output_signature
    is_dense = all(isinstance(output, tf.Tensor) for output in outputs.values())
    names = {key: output.name for key, output in outputs.items()} if is_dense else {}
    how = extra.preprocessing_fn, extra.input_specs, extra.analyzers_fingerprint, names, extra.save_options
    return extra.pipeline | beam.Create([None]) | beam.Map(_write_graph, job, how, *map(AsSingleton, results))


def _write_graph(_: None, job: Job, how: tuple[Any, ...], *results: Any) -> Any:
    with job.channel.working(), tempfile.TemporaryDirectory(prefix="prebatch-") as scratch:

        def made_local(result: Any) -> Any:
            if not result.is_asset_filepath:
                return result
            url = tf.compat.as_str(np.asarray(result.value).item())
            folders.copy(url, scratch)
            return dataclasses.replace(result, value=np.array(os.path.join(scratch, storage.name(url))))

        folder = impl._create_v2_saved_model(
            impl._get_tensor_replacement_map(None, *map(made_local, results)), scratch, *how
        )
        return Graph(_stage(job, shutil.make_archive(folder, "tar", folder)))


@beam.ptransform_fn
def _create_vocabulary(inputs: tuple[PCollection, ...], job: Job, operation: Any) -> PCollection:
    counts, *reserved = inputs
    # The operation itself refers to the traced graph, which cannot be pickled.
    how = operation.store_frequency, operation.fingerprint_shuffle, operation.input_dtype, operation.file_format
    write = beam.Map(_write_vocabulary, job, how, AsIter(counts), *map(AsSingleton, reserved))
    return counts.pipeline | beam.Create([operation.vocab_filename]) | write


def _write_vocabulary(name: str, job: Job, how: tuple[Any, ...], counts: Iterable[Any], reserved: Any = None) -> Any:
    """One worker sorts and writes, so the order is the same on every runner."""
    store_frequency, is_shuffled, dtype, file_format = how
    order = {"key": lambda pair: hashlib.sha1(pair[1]).digest()} if is_shuffled else {"reverse": True}
    with job.channel.working(), tempfile.TemporaryDirectory(prefix="prebatch-") as scratch:
        entries = analyzer_impls._OrderElementsFn(store_frequency, order, dtype).process(None, [counts], reserved)
        lines = (entry if isinstance(entry, bytes) else str(entry).encode() for entry in entries)
        if file_format == "text":
            path = os.path.join(scratch, name)
            with open(path, "wb") as file:
                file.writelines(line + b"\n" for line in lines)
        else:
            path = os.path.join(scratch, f"{name}.tfrecord.gz")
            with tf.io.TFRecordWriter(path, "GZIP") as records:
                for line in lines:
                    records.write(line)
        return np.array(_stage(job, path))


def _stage(job: Job, file: str) -> str:
    """Each attempt has a folder of its own, so that a retry cannot change what a later step is reading."""
    folder = storage.join(job.staging.folder, "transform", uuid.uuid4().hex)
    folders.copy(file, folder)
    return storage.join(folder, os.path.basename(file))
