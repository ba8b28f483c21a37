"""Hugging Face's `objects`, a list for each field of an image's objects, as the columns of the `coco` recipe."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from beam_jobs.formats.tables import fold
from beam_jobs.sources.tables import labels
from beam_jobs.sources.tables.column_types import OTHERS, ColumnChoice, TypedColumn
from beam_jobs.sources.tables.survey import Survey
from prebatch.errors import InputError
from prebatch.format import objects
from prebatch.format.columns import ANY_LENGTH, numbers_in

BOXES, LABELS, CROWDS = "boxes", "box_labels", "is_crowd"

_PREFIX = "objects."
_FIELDS: dict[str, tuple[tuple[str, ...], Any, tuple[int, ...]]] = {
    BOXES: (("bbox", "bboxes", "boxes"), "float32", (ANY_LENGTH, 4)),
    LABELS: (("category", "categories", "category_id", "label", "labels"), "int32", (ANY_LENGTH,)),
    CROWDS: (("iscrowd", "is_crowd"), "bool", (ANY_LENGTH,)),
}
_BATCHES_LOOKED_AT = 4
_ENOUGH_BOXES = 100  # Among so many of x, y, width and height, some are narrower than they are far from the edge.


def choices(survey: Survey, given: Mapping[str, ColumnChoice]) -> dict[str, ColumnChoice]:
    """The entries to add to `columns`. It leaves what the recipe names itself, and categories that are words."""
    named = {fold(choice.column or name) for name, choice in given.items()}
    added = {}
    if OTHERS in given:
        for name, (fields, dtype, shape) in _FIELDS.items():
            column = next(filter(survey.has, (_PREFIX + field for field in fields)), None)
            if column and fold(column) not in named and name not in given and not survey.has(name):
                added[name] = ColumnChoice(column=column, type=dtype, shape=shape)
    if BOXES not in added:
        return {}
    if LABELS in added and _holds_words(survey, str(added[LABELS].column)):
        del added[LABELS]
    return added


def roles(survey: Survey, columns: Mapping[str, Any], declared: Mapping[str, str]) -> dict[str, str]:
    """For the planned `columns`, if they hold `objects`' boxes."""
    if not has_objects(columns):
        return {}
    fields = {name: how for name, how in columns.items() if name != BOXES and _is_field(how)}
    lists = [name for name, how in fields.items() if how.get("shape", ())[:1] == [ANY_LENGTH]]
    role = declared.get(BOXES) or _role_of_boxes(survey, columns[BOXES]["column"])
    return {BOXES: role, **dict.fromkeys(lists, objects.PER_BOX)}


def has_objects(columns: Mapping[str, Any]) -> bool:
    return BOXES in columns and _is_field(columns[BOXES]) and columns[BOXES].get("shape") == [ANY_LENGTH, 4]


def class_names(survey: Survey, columns: Mapping[str, Any]) -> list[str] | None:
    if not has_objects(columns) or LABELS not in columns:
        return None
    column = columns[LABELS]["column"]
    declared = {tuple(names) for table in survey.tables if (names := labels.declared_names(table, column))}
    if len(declared) > 1:
        raise InputError(f"The files number the classes of {column!r} differently. Number them alike in all.")
    return list(declared.pop()) if declared else None


def no_crowds(boxes: pa.Array) -> pa.Array:
    """`is_crowd` for a table that does not say."""
    return pa.ListArray.from_arrays(boxes.offsets, pa.array(np.zeros(len(boxes.values), bool)))


def _is_field(how: Mapping[str, Any]) -> bool:
    return bool(how["column"].lower().startswith(_PREFIX))


def _holds_words(survey: Survey, column: str) -> bool:
    words = survey.first([column]).lists(column, ",")[0].words(column, required=False).to_pylist()
    return any(word and word[0].isalpha() for word in words)


def _role_of_boxes(survey: Survey, column: str) -> str:
    """Datasets there have boxes of either layout, and do not say which. The first rows must show it."""
    boxes = _first_numbers(survey, column, (ANY_LENGTH, 4)).reshape(-1, 4)
    sides = boxes[:, 2:] - boxes[:, :2]
    if boxes.max(initial=0) > 2:
        if (sides < 0).any():
            return "boxes:xywh"
        areas = _first_numbers(survey, _PREFIX + "area", (ANY_LENGTH,)) if survey.has(_PREFIX + "area") else None
        fitting = [
            role
            for role, own in (("boxes:xywh", boxes[:, 2:]), (objects.BOXES, sides))
            if areas is not None and len(areas) == len(boxes) and np.allclose(own.prod(-1), areas, 0.01, 1)
        ]
        if len(fitting) == 1 or len(boxes) >= _ENOUGH_BOXES:
            return fitting[0] if len(fitting) == 1 else objects.BOXES
    raise InputError(
        f"The first rows of {column!r} do not show the layout of its boxes. For x, y, width and height in pixels, "
        "--set roles.boxes=boxes:xywh; for two corners, --set roles.boxes=boxes. Others are such as "
        "boxes:cxcywh_fractions."
    )


def _first_numbers(survey: Survey, column: str, shape: tuple[int, ...]) -> np.ndarray:
    typed = TypedColumn(column=column, type="float64", shape=shape, guessed=False)
    with contextlib.closing(survey.having(column).batches([column])) as batches:
        parts = [numbers_in(typed.convert(one)).to_numpy() for one in itertools.islice(batches, _BATCHES_LOOKED_AT)]
    return np.concatenate([np.zeros(0), *parts])
