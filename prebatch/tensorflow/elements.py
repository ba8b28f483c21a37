"""A reader's loop as the elements of a `tf.data.Dataset`."""

import contextlib
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from prebatch import threads as background
from prebatch.format.columns import BYTES, STRING
from prebatch.format.schedule import Schedule
from prebatch.ops.base import is_numeric
from prebatch.reader import hosts
from prebatch.reader.feeds import Feed
from prebatch.reader.gather import Batch
from prebatch.reader.loops import Loop
from prebatch.reader.source import BatchSource
from prebatch.tensorflow.replicas import PipelineSlice, cut_once
from prebatch.tensorflow.resuming import Place, TrainingDataset

_LENT_BYTES = 64 << 10  # TensorFlow borrows the memory of arrays this large.
_ALIGNMENT = 64  # Its kernels abort on less. Arrow's buffers have it.


class Elements:
    """Tuples of one replica's batch for each of `sides`, whose global batch sizes are `sizes`."""

    def __init__(
        self,
        dataset: BatchSource,
        read: Callable[[], Loop[Any]],
        sides: Sequence[Feed],
        part: PipelineSlice,
        sizes: Sequence[Schedule[int]],
        threads: int,
    ) -> None:
        self._read = read
        self._sides = sides
        self._part = part
        self._threads = hosts.whole_number("threads", threads, 1)
        self._loop = read()  # Making one checks the arguments now.
        self._signature = tuple(
            _signature(dataset, feed, size.at(0) // part.replicas if size.is_constant else None)
            for feed, size in zip(sides, sizes, strict=True)
        )

    def for_evaluation(self, shaped: Callable[..., Any]) -> tf.data.Dataset:
        """`shaped` makes what the user gets from an element's batches."""
        return self._dataset(functools.partial(self._from_step, 0), len(self._loop) * self._part.devices, shaped)

    def for_training(self, shaped: Callable[..., Any]) -> TrainingDataset:
        place = Place(self._loop.run, self._loop.step, self._part.devices)

        def dataset(is_direct: bool) -> tf.data.Dataset:
            generate = functools.partial(place.elements, self._from_step, is_direct)
            data = self._dataset(generate, tf.data.INFINITE_CARDINALITY, shaped)
            if not is_direct:
                return cut_once(data, self._part, place.run.batch_sizes)
            options = tf.data.Options()
            options.experimental_optimization.map_parallelization = False  # A parallel map would read ahead.
            return data.with_options(options)

        return TrainingDataset(place, dataset(True), dataset(False))

    def _dataset(self, generate: Callable[[], Any], cardinality: int, shaped: Callable[..., Any]) -> tf.data.Dataset:
        data = tf.data.Dataset.from_generator(generate, output_signature=self._signature)
        data = data.apply(tf.data.experimental.assert_cardinality(cardinality))
        data = data.map(tf.autograph.experimental.do_not_convert(shaped))  # AutoGraph would rewrap our errors.
        options = tf.data.Options()
        # The reader has already taken this host's rows, and sharding them again would drop most.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        # Our own threads work ahead. One of tf.data's that is inside Python when it exits can hang the process.
        options.experimental_optimization.inject_prefetch = False
        return data.with_options(options)

    def _from_step(self, step: int) -> Generator[Any]:
        loop = self._read()
        loop.load_state_dict(loop.state_dict(step))
        with contextlib.closing(self._by_replica(loop)) as elements:
            yield from background.mapped(self._converted, elements, self._threads)

    def _by_replica(self, loop: Loop[Any]) -> Generator[list[Batch]]:
        for step in loop:
            batches = step if isinstance(step, tuple) else [step] * len(self._sides)
            for replica in range(self._part.devices):
                yield [{name: values[replica] for name, values in batch.items()} for batch in batches]

    def _converted(self, batches: Sequence[Batch]) -> tuple[dict[str, Any], ...]:
        done = [feed.all_ops(batch) for feed, batch in zip(self._sides, batches, strict=True)]
        return tuple(
            {name: _tensor(batch[name], spec) for name, spec in specs.items()}
            for batch, specs in zip(done, self._signature, strict=True)
        )


def _signature(dataset: BatchSource, feed: Feed, rows: int | None) -> dict[str, tf.TypeSpec]:
    """An axis has a static length only if all steps agree on it, as those of a mix by batch need not."""
    first, *others = (_signature_of(feed.blank_like(spec), dataset, feed, rows) for spec in dataset.specs)
    return {name: spec.most_specific_common_supertype([one[name] for one in others]) for name, spec in first.items()}


def _signature_of(blank: Batch, dataset: BatchSource, feed: Feed, rows: int | None) -> dict[str, tf.TypeSpec]:
    feed.online.host_with_objects(blank)  # Raises if images would keep their own sizes.
    specs = {}
    for name, values in feed.all_ops(blank).items():
        if is_numeric(values):
            specs[name] = tf.TensorSpec((rows, *values.shape[1:]), values.dtype)
        elif (dtype := dataset.spec[name].dtype) in (STRING, BYTES):
            specs[name] = tf.TensorSpec((rows,), tf.string)
        else:
            specs[name] = tf.RaggedTensorSpec((rows, None, *values[0].shape[1:]), dtype, ragged_rank=1)
    return specs


def _tensor(values: np.ndarray, spec: tf.TypeSpec) -> Any:
    with tf.device("CPU"):
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_row_lengths(np.concatenate(list(values)), np.array(list(map(len, values))))
        if values.nbytes < _LENT_BYTES or not is_numeric(values):
            return tf.convert_to_tensor(values, spec.dtype)
        # Converting would copy into fresh pages, which costs several times what reading did.
        if values.ctypes.data % _ALIGNMENT or not values.flags.carray:
            aligned = np.ndarray(values.shape, values.dtype, pa.allocate_buffer(values.nbytes))
            aligned[...] = values
            values = aligned
        return tf.experimental.dlpack.from_dlpack(values.__dlpack__())
