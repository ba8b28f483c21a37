"""`prebatch.write`: a dataset from the rows of a Python program, on one machine."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from prebatch import storage
from prebatch.errors import InputError
from prebatch.execute.progress import Progress
from prebatch.execute.threaded import Threads
from prebatch.format.manifest import Manifest
from prebatch.table.target import Target
from prebatch.writer import commits, pieces
from prebatch.writer.accounts import Staged


class ArrowStream(Protocol):
    """An Arrow table, a DataFrame, or whatever else Arrow can read."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


SplitRows = Iterable[Mapping[str, Any]] | ArrowStream

_EVALUATION = "(?i)^(test(ing)?|val(id(ation)?)?|dev|eval(uation)?)$"


def write(
    rows: SplitRows | Mapping[str, SplitRows],
    output: str | os.PathLike[str],
    *,
    seed: int = 0,
    classes: Iterable[Any] | None = None,
    codecs: Mapping[str, Any] | None = None,
    stored_batch: int | None = None,
    online: str | Mapping[str, Any] | None = None,
    roles: Mapping[str, str | None] | None = None,
    overwrite: bool = False,
    show_progress: bool = True,
) -> Manifest:
    """Shuffles `rows` into a dataset at `output`, which appears whole or not at all.

    Args:
        rows: An iterable of dicts, anything with `__arrow_c_stream__`, or a dict from split name to either.
        output: The dataset's folder or URL.
        seed: The seed of the stored order.
        classes: Class names in label order, or a dict between names and numbers.
        codecs: Compression by column, as in `{"image": "jpeg"}`.
        stored_batch: How many rows are stored together.
        online: The ops that `ds.online` applies by default: one string, or a dict by split.
        roles: How ops treat a column, as in `{"sam": "mask"}`, where its name does not say so.
        overwrite: Whether to replace a dataset that is there.
        show_progress: Whether to report on standard error.

    Example:
        write([{"key": "a", "image": pixels, "label": "cat"}], "written", classes=["cat", "dog"])
    """
    by_split = dict(rows) if isinstance(rows, Mapping) else {"train": rows}
    target = Target.of(output, by_split, seed, classes, codecs, stored_batch, online, roles)
    progress = Progress(show_progress)
    intakes = {split: target.intake(split) for split in by_split}

    def batches() -> Iterator[tuple[str, pa.RecordBatch]]:
        for split, source in by_split.items():
            count = 0
            for batch in intakes[split].batches(source):
                if not isinstance(rows, Mapping):
                    _refuse_evaluation_rows(batch, count)
                count += len(batch)
                progress.show(f"Reading {split}", count, None, count)
                yield split, batch

    with storage.patient(), contextlib.closing(progress):
        start = commits.replaceable(target.output, overwrite)
        with commits.holding(target.output, target.generation) as commit:
            staged = Staged().plus(pieces.staged(target.staging, batches(), target.seed))
            written = Threads(progress).run(target.steps(), staged)
            numbered = [split for split, intake in intakes.items() if intake.has_made_keys]
            manifest = commit.replace(target.described(written, numbered), start)
    for warning in commit.warnings:
        warnings.warn(warning, stacklevel=2)
    progress.say(f"Wrote {sum(split.examples for split in manifest.splits.values()):,} rows to {target.output}")
    return manifest


def _refuse_evaluation_rows(batch: pa.RecordBatch, first: int) -> None:
    """Rows that come with no split's name become `train`, which their own columns must not contradict."""
    for name, values in zip(batch.schema.names, batch.columns, strict=True):
        if (place := _first_held_out(name, values)) >= 0:
            raise InputError(
                f"Row {first + place} has {values[place].as_py()!r} in column {name!r}, but would be in train. "
                'Pass the splits apart, as in {"train": a, "test": b}. To train on all the rows, pass {"train": rows}.'
            )


def _first_held_out(name: str, values: pa.Array) -> int:
    """By a column `split`, or one such as `is_test`. -1 if there is no such row."""
    if name == "split" and values.type == pa.string():
        return pc.index(pc.match_substring_regex(values, _EVALUATION), True).as_py()
    if values.type != pa.bool8() or not name.startswith("is_") or not re.match(_EVALUATION, name.removeprefix("is_")):
        return -1
    flags = values.storage.cast(pa.bool_())
    is_check = name == "is_valid" and not flags.false_count  # It then says that the rows are sound.
    return -1 if is_check else pc.index(flags, True).as_py()
