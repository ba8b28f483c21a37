"""The columns of a table that hold conversations, or prompts and their completions."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from beam_jobs.formats.tables import Batch
from beam_jobs.sources.tables.column_types import ColumnChoice
from beam_jobs.sources.tables.survey import Survey
from prebatch.errors import InputError

PAIR = "prompt", "completion"
RATINGS = "label", "kto_tag"  # In preference data, false marks an answer that a model should not give.

_FALSE = "false", "0", "0.0"


def beside_messages(survey: Survey, system_column: str | None, is_named: bool) -> dict[str, ColumnChoice]:
    """What a template is given besides the messages. Any row of any file in `survey` may be the first to have some.

    If the recipe has named the `system_column`, it must be there.
    """
    choices = {name: ColumnChoice(type="json", fill="null") for name in ("tools", "chat_template_kwargs")}
    if system_column:
        if is_named:
            survey.having(system_column)
        choices["system"] = ColumnChoice(column=system_column, type="string", fill="")
    return choices


def refuse_false_labels(batch: Batch, column: str) -> None:
    """Stops at a row that is false in `column`, which may as well be a class as a verdict on the answer."""
    for index in np.flatnonzero(batch.is_one_of(column, _FALSE)).tolist():
        if index not in batch.filtered:
            raise InputError(
                f"{batch.file}, row {batch.rows[index]} has false or 0 in column {column!r}, as preference data "
                "marks an answer that should not be learnt. To leave such rows out, --set false_labels=drop. To learn "
                "them too, --set false_labels=keep."
            )


def filter_false_labels(batch: Batch, column: str) -> None:
    for index in np.flatnonzero(batch.is_one_of(column, _FALSE)).tolist():
        batch.filtered.setdefault(index, "false_label")


def are_pairs(planned: Mapping[str, Any]) -> bool:
    """Whether the `planned` columns are a prompt and a completion, and no others stand for the document."""
    return "text" not in planned and "messages" not in planned and all(name in planned for name in PAIR)


def as_messages(columns: Mapping[str, pa.Array], planned: Mapping[str, Any]) -> pa.Array:
    """`{"prompt": ..., "completion": ...}` for each row of `columns`, whose types are those in `planned`."""

    def as_json(name: str) -> list[str]:
        cells = columns[name].to_pylist()
        if planned[name]["type"] == "json":
            return [cell or "null" for cell in cells]
        return [json.dumps(cell, ensure_ascii=False) for cell in cells]

    pairs = zip(*map(as_json, PAIR), strict=True)
    return pa.array([f'{{"prompt":{prompt},"completion":{completion}}}' for prompt, completion in pairs], pa.string())
