"""The graph that a build saved, for the commands that change its dataset."""

import pathlib
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow_transform import TFTransformOutput
from tensorflow_transform.saved.saved_transform_io_v2 import SavedModelLoader

from beam_jobs.steps.analysis import results
from beam_jobs.steps.analysis.function import COUNTS, SUMS
from beam_jobs.steps.lineage import GraphColumns
from prebatch.errors import InputError
from prebatch.format.columns import Spec
from prebatch.reader.gather import Batch
from transforms import tensors


class SavedGraph:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        """`files` are those of a dataset's `transform` folder, by their paths within it."""
        self._copy = tempfile.TemporaryDirectory(prefix="prebatch-")  # TensorFlow reads vocabularies when it likes.
        for name, data in files.items():
            path = pathlib.Path(self._copy.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        self._loader = SavedModelLoader(f"{self._copy.name}/{TFTransformOutput.TRANSFORM_FN_DIR}")
        self._inputs: Mapping[str, Any] = self._loader._structured_inputs
        self._fed: list[str] = []

    def columns(self) -> GraphColumns:
        """What the build knew when it traced the function."""
        unstored = {f"{name.removeprefix(SUMS)}_normalized" for name in self._inputs if name.startswith(SUMS)}
        needs = {}
        for name, output in self._loader.structured_outputs.items():
            if not (name in unstored or name.startswith((SUMS, COUNTS)) or self._is_handed_on(name, output)):
                needs[name] = results.inputs_behind(self._loader, name)
        return GraphColumns(list(self._inputs), needs)

    def prepare(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Comes once, before `apply`. Threads can then share the graph."""
        self._fed = [name for name in inputs if name in self._inputs]
        self._loader.finalize(self._fed, outputs)

    def apply(self, batch: Batch, columns: Spec) -> dict[str, pa.Array]:
        """The outputs that `columns` names, as they are stored."""
        keys = batch["key"]
        fed = {}
        for name in self._fed:
            spec = tf.type_spec_from_value(self._inputs[name])
            if not tensors.can_take(spec, batch[name]):
                raise InputError(
                    f"The graph of `analysis` takes {name!r} as {spec.dtype.name} {spec.shape}, but the row "
                    f"{keys[0]!r} has {batch[name][0]!r:.80}, so nothing was changed. Give the column the type that "
                    "it had in the build, with `columns`."
                )
            fed[name] = tensors.of_rows(spec, batch[name])
        outputs = results.run(self._loader, fed, len(keys), keys[0])
        return {name: tensors.to_arrow(name, column, outputs[name], len(keys)) for name, column in columns.items()}

    def takes_text(self, name: str) -> bool:
        return bool(self._inputs[name].dtype == tf.string)

    def first_numbers(self, name: str, values: np.ndarray, output: str) -> np.ndarray | None:
        """The first number of `output` for each of `values`, fed as a row of the input `name`. None if one has none."""
        spec = tf.type_spec_from_value(self._inputs[name])
        if spec.shape.rank == 2:
            values = values[:, None]
        if not tensors.can_take(spec, values):
            return None
        try:
            given = self._loader.apply_transform_model({name: tensors.of_rows(spec, values)})[output]
        except tf.errors.OpError:
            return None
        if isinstance(given, tf.SparseTensor):
            given = tf.RaggedTensor.from_sparse(given)
        if isinstance(given, tf.RaggedTensor):
            given = given.to_tensor(-1)
        numbers = given.numpy().reshape(len(values), -1)
        return numbers[:, 0] if numbers.size else None

    def _is_handed_on(self, name: str, output: Any) -> bool:
        """Whether the output is the input of its name. Only pixels are cast on the way."""
        if type(output) is not type(self._inputs.get(name)):
            return False
        for given, fed in zip(tensors.parts_of(output), tensors.parts_of(self._inputs[name]), strict=True):
            while given.op.type == "Identity" or (given.op.type == "Cast" and given.op.inputs[0].dtype == tf.uint8):
                if given.op.type == "Cast" and given.dtype != tf.int64:
                    return False
                given = given.op.inputs[0]
            if given is not fed:
                return False
        return True


def records_of(data: bytes) -> list[bytes]:
    """The entries of a vocabulary in the format `tfrecord_gzip`."""
    with tempfile.NamedTemporaryFile(prefix="prebatch-") as file:
        pathlib.Path(file.name).write_bytes(data)
        return list(tf.data.TFRecordDataset(file.name, "GZIP").as_numpy_iterator())


def as_records(entries: Sequence[bytes]) -> bytes:
    """The inverse of `records_of`."""
    with tempfile.NamedTemporaryFile(prefix="prebatch-") as file:
        with tf.io.TFRecordWriter(file.name, "GZIP") as writer:
            for entry in entries:
                writer.write(entry)
        return pathlib.Path(file.name).read_bytes()
