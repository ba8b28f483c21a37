"""The one `preprocessing_fn` of a build: the built-in analysers that the recipe asks for, and the user's own."""

import dataclasses
import math
import tempfile
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
import xxhash
from tensorflow_transform import impl_helper

from beam_jobs.recipe import plugins
from beam_jobs.recipe.keys import Analysis
from prebatch.errors import PrebatchError, UsageError, describe, unknown
from prebatch.format.columns import STRING, Column, Spec
from transforms import analysers, statistics, tensors

# Names in the graph, each followed by a column's.
SUMS = "_channel_sums/"
COUNTS = "_class_counts/"


@dataclasses.dataclass(frozen=True)
class AnalysisFunction:
    """Making one checks the recipe's `analysis` against the columns. Workers import the user's function anew."""

    settings: Analysis
    columns: Spec

    def __post_init__(self) -> None:
        for key, wanted, suits in (
            ("statistics", "uint8 images", lambda column: column.dtype == "uint8" and len(column.shape) > 1),
            ("class_counts", "integer or multi-hot labels", statistics.has_classes),
            ("vocabularies", "text", lambda column: column.dtype == STRING),
        ):
            for name in getattr(self.settings, key):
                if name not in self.columns:
                    raise unknown(f"column in analysis.{key}", name, self.columns)
                if not suits(self.columns[name]):
                    raise UsageError(f"analysis.{key} takes {wanted}, but {name!r} is {self.columns[name]}.")

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        stored, for_serving = self._outputs(inputs)
        return {name: tf.cast(value, tensors.widened(value.dtype)) for name, value in (stored | for_serving).items()}

    @property
    def input_specs(self) -> dict[str, Any]:
        specs = {name: tensors.spec_of(self.columns[name], self._sparse) for name in self._offered}
        for name in self.settings.statistics:
            specs[SUMS + name] = tf.TensorSpec((None, 3, _channels(self.columns[name])), tf.int64)
        return specs

    def feed(self, batch: pa.RecordBatch, spec: Spec, names: Collection[str]) -> dict[str, Any]:
        """Those of the graph's inputs, from rows of any split."""
        fed = {}
        for name in names:
            if name in self.columns:
                fed[name] = tensors.to_tensor(spec[name], batch[name], self._sparse)
            else:  # Whole images would take milliseconds each in the graph.
                source = name.removeprefix(SUMS)
                column = spec[source]
                images = tensors.decoded(column, batch[source])
                fed[name] = np.stack([statistics.channel_sums(image, _channels(column)) for image in images])
        return fed

    def fits(self, name: str, column: Column) -> bool:
        """Whether another split's column can be fed in the place of the analysed split's."""
        return tensors.can_feed(column) and tensors.spec_of(column, self._sparse) == self.input_specs[name]

    def trace(self) -> tuple[list[str], dict[str, str]]:
        """The inputs that analysers read, and the dtype of each output to store."""
        dtypes = {}

        def stored_only(inputs: Mapping[str, Any]) -> dict[str, Any]:
            stored, _ = self._outputs(inputs)
            for name, value in stored.items():
                dtypes[name] = "float32" if value.dtype == tf.float64 else value.dtype.name
                tensors.column_of(name, value, dtypes[name])
            return stored

        try:
            with tempfile.TemporaryDirectory() as scratch:
                impl_helper.trace_preprocessing_function(stored_only, self.input_specs, False, scratch)
            analysed = tft.get_analyze_input_columns(self, self.input_specs)
        except PrebatchError:
            raise
        except Exception as error:  # The user's code may raise anything.
            raise UsageError(
                f"The preprocessing_fn failed: {describe(error)} Its inputs are: {', '.join(self._offered)}."
            ) from error
        return sorted(analysed), dict(sorted(dtypes.items()))

    @property
    def _sparse(self) -> bool:
        return self.settings.lists == "sparse"

    @property
    def _offered(self) -> list[str]:
        return [name for name, column in self.columns.items() if tensors.can_feed(column)]

    def _outputs(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those that are stored, and those that are only in the graph."""
        stored, others = {}, {}
        for name in self.settings.statistics:
            others[SUMS + name] = sums = analysers.total(inputs[SUMS + name])
            if name in inputs:
                others[f"{name}_normalized"] = analysers.normalized(inputs[name], sums)
        for name in self.settings.class_counts:
            is_multi_hot = statistics.is_multi_hot(self.columns[name])
            count = analysers.multi_hot_counts if is_multi_hot else analysers.label_counts
            others[COUNTS + name] = count(inputs[name])
        for name, options in self.settings.vocabularies.items():
            if (ids := ids_column(name)) in self.columns:
                raise UsageError(f"The ids of {name!r} would replace the column {ids!r}. Rename that column.")
            stored[ids] = analysers.token_ids(inputs[name], vocabulary_file(name), **options.model_dump())
        for name, value in self._own_outputs({name: inputs[name] for name in self._offered}).items():
            if name in stored or name in others or (name == "key" and value is not inputs[name]):
                raise UsageError(f"The preprocessing_fn may not give {name!r}, which the build makes. Rename it.")
            # A column that is handed on as it came keeps its type and codec.
            (others if value is inputs.get(name) else stored)[name] = value
        return stored, others

    def _own_outputs(self, inputs: dict[str, Any]) -> Mapping[str, Any]:
        if not self.settings.preprocessing_fn:
            return {}
        outputs = plugins.load(self.settings.preprocessing_fn)(inputs)
        if not isinstance(outputs, Mapping) or not outputs:
            raise UsageError(f"The preprocessing_fn must return a dict of tensors, not {outputs!r:.80}.")
        for name, value in outputs.items():
            if not isinstance(name, str) or name in ("_index", "_epoch", "_mask"):
                raise UsageError(f"The preprocessing_fn's output {name!r} cannot name a column. Rename it.")
            if not isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor):
                raise UsageError(f"The preprocessing_fn's output {name!r} is a {type(value).__name__}, not a tensor.")
        return outputs


def ids_column(text: str) -> str:
    return f"{text}_ids"


def vocabulary_file(text: str) -> str:
    """A column's name may hold characters that a dataset's paths do not."""
    is_plain = text.isascii() and text.isidentifier()
    return f"{text if is_plain else xxhash.xxh3_64_hexdigest(text.encode())}_vocabulary"


def _channels(column: Column) -> int:
    return math.prod(column.shape[2:][-1:])
