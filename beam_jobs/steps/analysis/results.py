"""What analysis leaves: figures for the manifest, the saved graph, and the columns that it adds to each shard."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow_transform import TFTransformOutput, impl_helper

from beam_jobs.steps.analysis.function import COUNTS, SUMS, Function, Output, ids_column, is_multi_hot, vocabulary_file
from beam_jobs.steps.analysis.portable import Graph
from beam_jobs.steps.job import Job
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.format.columns import Spec, arrow_schema
from prebatch.format.manifest import StoredFile
from prebatch.storage import folders
from transforms import statistics, tensors
from transforms.analysers import FIRST_TOKEN_ID

_MAX_CLASSES = 1_000_000
_PLAIN_NAME = re.compile(r"\w[\w.@+=-]*")

loaded = functools.lru_cache(maxsize=2)(Graph.load)


@dataclasses.dataclass(frozen=True)
class Analysed:
    function: Function
    graph: Graph
    columns: Spec  # That the graph adds.
    needs: dict[str, frozenset[str]]  # The inputs behind each of them.
    attributes: dict[str, Any]
    files: dict[str, StoredFile]
    artifacts: dict[str, str]

    def applied(self, spec: Spec, batches: Iterator[pa.RecordBatch]) -> tuple[Spec, Iterator[pa.RecordBatch]]:
        """Adds the graph's columns. A split that lacks an input, such as a label, lacks what follows from it."""
        added = {name: column for name, column in self.columns.items() if self.needs[name] <= spec.keys()}
        if not added:
            return spec, batches
        inputs = tuple(sorted(frozenset().union(*(self.needs[name] for name in added))))
        for name in inputs:
            if not self.function.fits(name, spec[name]):
                raise UsageError(
                    f"The preprocessing_fn reads {name!r}, which is {self.function.columns[name]} in the analysed "
                    f"split but {spec[name]} in another. Give all splits the same shape in `preprocess`."
                )
        model, schema = loaded(self.graph, inputs, tuple(added)), arrow_schema(spec | added)

        def extended(batch: pa.RecordBatch) -> pa.RecordBatch:
            outputs = run(model, self.function.feed(batch, spec, inputs), batch)
            new = {name: tensors.to_arrow(name, column, outputs[name], len(batch)) for name, column in added.items()}
            return pa.record_batch([new[name] if name in new else batch[name] for name in schema.names], schema)

        return spec | added, map(extended, batches)


def run(model: Any, inputs: dict[str, Any], batch: pa.RecordBatch) -> dict[str, Any]:
    try:
        return model.apply_transform_model(inputs)
    except tf.errors.OpError as error:
        # TensorFlow puts the cause after a stack trace, in a paragraph of its own.
        cause = " ".join(error.message.rpartition("\n\n")[2].partition("[[")[0].split())
        raise InputError(
            f"The preprocessing_fn failed among {len(batch):,} rows, of which one is {batch['key'][0].as_py()!r}: "
            f"{cause[:400]}"
        ) from error


def save(graph: Graph, job: Job, function: Function, outputs: dict[str, Output], assets: dict[str, str]) -> Analysed:
    totals = [SUMS + name for name in function.settings.statistics]
    totals += [COUNTS + name for name in function.settings.class_counts]
    model = graph.load((), totals)
    found = model.apply_transform_model({}) if totals else {}
    columns = {name: tensors.column_of(name, model.structured_outputs[name], outputs[name].dtype) for name in outputs}
    attributes = {
        "statistics": {
            name: statistics.mean_and_deviation(found[SUMS + name][0].numpy()) for name in function.settings.statistics
        },
        "class_counts": {
            name: _class_figures(job, name, found[COUNTS + name][0].numpy(), is_multi_hot(function.columns[name]))
            for name in function.settings.class_counts
        },
        "vocabularies": {name: _vocabulary(job, graph, name) for name in function.settings.vocabularies},
    }
    return Analysed(
        function,
        graph,
        columns,
        {name: output.needs for name, output in outputs.items()},
        {key: value for key, value in attributes.items() if value},
        _write_files(job, graph, assets),
        {"transform": job.write.path("transform")},
    )


def _class_figures(job: Job, name: str, totals: np.ndarray, multi_hot: bool) -> dict[str, Any]:
    if multi_hot:
        return statistics.class_figures(totals[:-1].tolist(), int(totals[-1]))
    labels, counts = totals.reshape(2, -1)
    if labels.min() < -1 or labels.max() >= _MAX_CLASSES:
        raise InputError(
            f"analysis.class_counts takes classes from 0 to {_MAX_CLASSES - 1:,}, or -1 for none, but {name!r} "
            f"holds {labels.min() if labels.min() < -1 else labels.max()}. Number them with a preprocessing_fn."
        )
    by_class = np.zeros(max(labels.max() + 1, len(job.classes or ()) if name == "label" else 0), np.int64)
    by_class[labels[labels >= 0]] = counts[labels >= 0]
    return statistics.class_figures(by_class.tolist())


def _vocabulary(job: Job, graph: Graph, name: str) -> dict[str, Any]:
    path = f"assets/{vocabulary_file(name)}"
    return {
        "column": ids_column(name),
        "size": FIRST_TOKEN_ID + storage.read(os.path.join(graph, path)).count(b"\n"),
        "file": job.write.path(f"transform/{TFTransformOutput.TRANSFORM_FN_DIR}/{path}"),
    }


def _write_files(job: Job, graph: Graph, assets: dict[str, str]) -> dict[str, StoredFile]:
    """In the layout that `TFTransformOutput` reads."""
    model, metadata = TFTransformOutput.TRANSFORM_FN_DIR, TFTransformOutput.TRANSFORMED_METADATA_DIR
    files = {}

    def put(name: str, data: bytes) -> None:
        if not _PLAIN_NAME.fullmatch(storage.name(name)):
            raise UsageError(f"The graph's file {storage.name(name)!r} needs a name of letters, digits, _, - and dots.")
        storage.write(storage.join(job.output, path := job.write.path(f"transform/{name}")), data, durable=True)
        files[path] = StoredFile.of(data)

    for target, source in ((model, os.fspath(graph)), (metadata, os.path.join(graph, impl_helper.METADATA_DIR_NAME))):
        for name, url in folders.files_in(source).items():
            put(f"{target}/{name}", storage.read(url))
    if assets:
        put(f"{metadata}/{TFTransformOutput.ASSET_MAP}", json.dumps(assets).encode())
    return files
