"""How the files of a sample, and the fields of its JSON, become columns."""

import io
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pydantic

from beam_jobs.formats import compression
from beam_jobs.recipe.settings import Settings
from beam_jobs.sources.images.image_sets import is_image
from beam_jobs.sources.records.features import NUMBER_TYPES, cast
from prebatch.errors import BadRecordError, unknown
from prebatch.format.columns import BYTES, STRING
from prebatch.format.roles import named_role
from prebatch.writer.rows import Ragged
from transforms.images import Decoding
from transforms.json_objects import without_repeats

IMAGE, MASK, ARRAY, JSON, CLASS = "image", "mask", "array", "json", "class"

_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)
_FILE_TYPES = (IMAGE, MASK, ARRAY, BYTES)
_TYPES = (*NUMBER_TYPES, STRING, JSON, CLASS, *_FILE_TYPES)
_BY_EXTENSION = {
    **dict.fromkeys(("txt", "text", "caption", "transcript"), STRING),
    **dict.fromkeys(("cls", "cls2", "class", "index", "inx", "id"), "int64"),
    "json": JSON,
    "npy": ARRAY,
}
_USUAL = {"txt": "text", "cls": "label", "json": "json"}


class Mapped(Settings):
    """One column. `member` is an extension, such as `seg.png`; `field` a path into that file's JSON."""

    member: str
    field: str | None = None
    type: str | None = None
    is_list: bool | None = pydantic.Field(default=None, alias="list")
    item_shape: tuple[pydantic.PositiveInt, ...] = ()  # Of a list's items, as (4,) for boxes.
    fill: bool | int | float | str | None = None

    model_config = pydantic.ConfigDict(serialize_by_alias=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        """`json.size.width` is short for the field `size.width` of the member `json`."""
        value = {"member": value} if isinstance(value, str) else value
        if not (isinstance(value, dict) and isinstance(value.get("member"), str)):
            return value
        member = "." + value["member"].lstrip(".")
        before, mark, field = member.partition(".json.")
        if mark and not value.get("field") and f".{field}" not in compression.SUFFIXES:
            return {**value, "member": f"{before}.json"[1:].lower(), "field": field}
        return {**value, "member": member[1:].lower()}

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.type and self.type not in _TYPES:
            raise unknown("type", self.type, _TYPES)
        if self.field and self.type in _FILE_TYPES:
            raise ValueError(f"a JSON field cannot have the type {self.type}")
        return self


def usual_column(extension: str) -> str | None:
    """The column that a file becomes unless the recipe says otherwise."""
    return IMAGE if "." not in extension and is_image(f".{extension}") else _USUAL.get(extension)


def role_of(mapped: Mapped, name: str) -> str | None:
    """How ops move a settled column. A further photo may have another size, so it gets no role unasked."""
    is_depth = mapped.type == ARRAY and is_image(f".{mapped.member}") and named_role(name) == "depth"
    return "mask" if mapped.type == MASK else "depth" if is_depth and not mapped.is_list else None


def typed(mapped: Mapped, name: str, role: str | None, values: Sequence[Any]) -> Mapped:
    """Settles the type, by the column's name and role, the extension, or the field's sampled `values`."""
    kind, is_list, item_shape = mapped.type, mapped.is_list, mapped.item_shape
    is_list = True if item_shape else is_list
    if mapped.field:
        lists = [value for value in values if isinstance(value, list)]
        items = [item for value in lists for item in value]
        shape, numbers = _innermost(items)
        if is_list is not False and kind in (None, *NUMBER_TYPES) and _type_of(numbers) in ("int64", "float64"):
            item_shape, items = item_shape or shape, numbers
        if is_list is None and lists and len(lists) == len(values):
            is_list = kind in NUMBER_TYPES if kind else _type_of(items) in ("int64", "float64")
        kind = kind or (CLASS if name == "label" and not lists else _type_of(items if is_list else values))
    elif not kind:
        last = mapped.member.rpartition(".")[2]
        if is_image(f".{last}"):
            kind = {"mask": MASK, "depth": ARRAY}.get(str(role), IMAGE)
        else:
            kind = CLASS if name == "label" and last != "npy" else _BY_EXTENSION.get(last, BYTES)
    return mapped.model_copy(update={"type": kind, "is_list": is_list, "item_shape": item_shape if is_list else ()})


def _innermost(items: list[Any]) -> tuple[tuple[int, ...], list[Any]]:
    """The shape that all `items` share as lists of lists, and what lies inside those."""
    shape: tuple[int, ...] = ()
    while items and all(isinstance(item, list) and item and len(item) == len(items[0]) for item in items):
        shape, items = (*shape, len(items[0])), [inner for item in items for inner in item]
    return shape, items


def _as_items(values: np.ndarray, item_shape: tuple[int, ...]) -> np.ndarray:
    if item_shape and values.size and values.shape[1:] != item_shape:
        raise BadRecordError(f"it has the shape {list(values.shape)}, where items of {list(item_shape)} are needed")
    return values.reshape(-1, *item_shape)


def _type_of(values: Sequence[Any]) -> str:
    kinds = set(map(type, values))
    if kinds == {int, float}:
        return "float64"
    return (
        {bool: "bool", int: "int64", float: "float64", str: STRING}.get(kinds.pop(), JSON) if len(kinds) == 1 else JSON
    )


def parse_json(data: bytes) -> Any:
    try:
        return _DECODER.decode(_text(data))
    except (ValueError, RecursionError) as error:
        raise BadRecordError(f"it is not valid JSON: {error}") from None


def field_of(document: Any, path: str) -> Any:
    """None if it is absent or null. A name may itself hold dots."""
    if not isinstance(document, dict):
        return None
    if path in document:
        return document[path]
    outer, _, inner = path.partition(".")
    return field_of(document.get(outer), inner) if inner else None


def from_file(mapped: Mapped, data: bytes, classes: Mapping[str, int], decoding: Decoding) -> Any:
    if mapped.type == IMAGE:
        return decoding.rgb(data)
    if mapped.type in (MASK, ARRAY):
        values = _array(data) if data.startswith(b"\x93NUMPY") else decoding.stored(data)
        if mapped.type == MASK and (values.ndim != 2 or values.dtype.kind == "f"):
            raise BadRecordError(f"a mask has one channel of whole numbers, not {values.dtype} {list(values.shape)}")
        values = cast("the mask", values, "int16") if mapped.type == MASK else values
        return Ragged(_as_items(values, mapped.item_shape)) if mapped.is_list else values[()]
    if mapped.type == BYTES:
        return data
    text = _text(data)
    if mapped.type == JSON:
        parse_json(data)
    if mapped.type in (STRING, JSON):
        return text
    if mapped.type == CLASS:
        text = text.strip()
        return from_value(mapped, int(text) if text.removeprefix("-").isdecimal() and len(text) < 20 else text, classes)
    return from_value(mapped, parse_json(data), classes)


def from_value(mapped: Mapped, value: Any, classes: Mapping[str, int]) -> Any:
    """From a JSON value, which must fit the type unchanged."""
    if mapped.type == CLASS:
        return _label(value, classes)
    if mapped.type == BYTES and isinstance(value, str):
        return value.encode()
    if mapped.type in (STRING, JSON):
        if mapped.type == STRING and not isinstance(value, str):
            raise BadRecordError(f"{_shown(value)} is not a string. Give the column the type json")
        text = value if mapped.type == STRING else json.dumps(value, ensure_ascii=False)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRecordError("it holds half of a Unicode surrogate pair") from None
        return text
    kind, items = str(mapped.type), value if mapped.is_list else [value]
    if mapped.item_shape and isinstance(items, list) and items:
        shape, items = _innermost(items)
        if shape != mapped.item_shape:
            raise BadRecordError(f"{_shown(value)} does not have items of {list(mapped.item_shape)}. Set its `type`")
    allowed = (bool,) if kind == "bool" else (int, float)
    try:
        if isinstance(items, list) and all(type(item) in allowed for item in items) and kind in NUMBER_TYPES:
            with np.errstate(over="raise"):
                numbers = np.array(items, kind)
            if kind.startswith("float") or numbers.tolist() == items:
                return Ragged(numbers.reshape(-1, *mapped.item_shape)) if mapped.is_list else numbers[0]
    except (ArithmeticError, ValueError):
        pass
    expected = f"a list of {kind}" if mapped.is_list else kind
    raise BadRecordError(f"{_shown(value)} does not fit {expected}. Set its `type`")


def _label(value: Any, classes: Mapping[str, int]) -> np.int32:
    if isinstance(value, str) and value in classes:
        return np.int32(classes[value])
    if not isinstance(value, int):
        raise BadRecordError(f"{_shown(value)} is neither a class's number nor a name in the file `classes`")
    if not -1 <= value < (len(classes) or 2**31):
        raise BadRecordError(f"the label {value} is not from 0 to {(len(classes) or 2**31) - 1:,}, nor -1 for none")
    return np.int32(value)


def _array(data: bytes) -> np.ndarray:
    try:
        values = np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # NumPy raises many kinds for a damaged header.
        raise BadRecordError(f"it is not a plain .npy array: {error}") from None
    if values.dtype.name not in NUMBER_TYPES:
        raise BadRecordError(f"it is an array of {values.dtype}, not of numbers")
    return values.astype(values.dtype.name, copy=False)


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadRecordError(f"it is not UTF-8 text (byte {error.start:,}). Save it as UTF-8") from None


def _shown(value: Any) -> str:
    return repr(value)[:60]
