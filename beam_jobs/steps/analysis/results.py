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

from beam_jobs.steps.analysis.function import COUNTS, SUMS, AnalysisFunction, ids_column, vocabulary_file
from beam_jobs.steps.analysis.portable import Graph
from beam_jobs.steps.job import Job
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.format.columns import Column, Spec, arrow_schema
from prebatch.format.manifest import StoredFile
from prebatch.storage import folders
from transforms import statistics, tensors
from transforms.analysers import FIRST_TOKEN_ID

_PLAIN_NAME = re.compile(r"\w[\w.@+=-]*")

loaded = functools.lru_cache(maxsize=2)(Graph.load)


@dataclasses.dataclass(frozen=True)
class Analysed:
    function: AnalysisFunction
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
        model = loaded(self.graph, inputs, tuple(added))
        schema = arrow_schema(spec | added)

        def extended(batch: pa.RecordBatch) -> pa.RecordBatch:
            outputs = run(model, self.function.feed(batch, spec, inputs), len(batch), batch["key"][0].as_py())
            new = {name: tensors.to_arrow(name, column, outputs[name], len(batch)) for name, column in added.items()}
            return pa.record_batch([new[name] if name in new else batch[name] for name in schema.names], schema)

        return spec | added, map(extended, batches)


def run(model: Any, inputs: dict[str, Any], rows: int, key: str) -> dict[str, Any]:
    """`rows` and the `key` of one of them are for a message."""
    try:
        return model.apply_transform_model(inputs)
    except tf.errors.OpError as error:
        # TensorFlow puts the cause after a stack trace, in a paragraph of its own.
        cause = " ".join(error.message.rpartition("\n\n")[2].partition("[[")[0].split())
        raise InputError(
            f"The preprocessing_fn failed among {rows:,} rows, of which one is {key!r}: {cause[:400]}"
        ) from error


def inputs_behind(model: Any, output: str) -> frozenset[str]:
    """In the finished graph, where the inputs that only an analyser read no longer count."""
    sources = model._output_to_inputs_map[output]
    inputs = model._structured_inputs.items()
    return frozenset(name for name, fed in inputs if any(part in sources for part in tensors.parts_of(fed)))


def save(
    graph: Graph, job: Job, function: AnalysisFunction, dtypes: dict[str, str], assets: dict[str, str]
) -> Analysed:
    totals = [SUMS + name for name in function.settings.statistics]
    totals += [COUNTS + name for name in function.settings.class_counts]
    model = graph.load((), totals)
    outputs = model.apply_transform_model({}) if totals else {}
    columns = {name: tensors.column_of(name, model.structured_outputs[name], dtypes[name]) for name in dtypes}
    attributes = {
        "statistics": {
            name: statistics.mean_and_deviation(outputs[SUMS + name][0].numpy())
            for name in function.settings.statistics
        },
        "class_counts": {
            name: _class_figures(job, name, outputs[COUNTS + name][0].numpy(), function.columns[name])
            for name in function.settings.class_counts
        },
        "vocabularies": {name: _vocabulary(job, graph, name) for name in function.settings.vocabularies},
    }
    return Analysed(
        function,
        graph,
        columns,
        {name: inputs_behind(model, name) for name in dtypes},
        {key: value for key, value in attributes.items() if value},
        _write_files(job, graph, assets),
        {"transform": job.write.path("transform")},
    )


def _class_figures(job: Job, name: str, totals: np.ndarray, column: Column) -> dict[str, Any]:
    if statistics.is_multi_hot(column):
        return statistics.class_figures(totals[:-1].tolist(), int(totals[-1]))
    labels, counts = totals.reshape(2, -1)
    return statistics.label_figures(name, labels, counts, len(job.classes or ()) if name == "label" else 0)


def _vocabulary(job: Job, graph: Graph, name: str) -> dict[str, Any]:
    path = f"assets/{vocabulary_file(name)}"
    return {
        "column": ids_column(name),
        "size": FIRST_TOKEN_ID + storage.read(os.path.join(graph, path)).count(b"\n"),
        "file": job.write.path(f"transform/{TFTransformOutput.TRANSFORM_FN_DIR}/{path}"),
    }


def _write_files(job: Job, graph: Graph, assets: dict[str, str]) -> dict[str, StoredFile]:
    """In the layout that `TFTransformOutput` reads."""
    model = TFTransformOutput.TRANSFORM_FN_DIR
    metadata = TFTransformOutput.TRANSFORMED_METADATA_DIR
    files = {}

    def put(name: str, data: bytes) -> None:
        if not _PLAIN_NAME.fullmatch(storage.name(name)):
            raise UsageError(f"The graph's file {storage.name(name)!r} needs a name of letters, digits, _, - and dots.")
        path = job.write.path(f"transform/{name}")
        files[path] = StoredFile.written(storage.join(job.output, path), [data])

    for target, source in ((model, os.fspath(graph)), (metadata, os.path.join(graph, impl_helper.METADATA_DIR_NAME))):
        for name, url in folders.files_in(source).items():
            put(f"{target}/{name}", storage.read(url))
    if assets:
        put(f"{metadata}/{TFTransformOutput.ASSET_MAP}", json.dumps(assets).encode())
    return files
