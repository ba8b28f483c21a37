"""Parsed JSON values, in which a number is the bytes that spelt it, so that no digit is lost."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from transforms.json_objects import without_repeats

DECODER = json.JSONDecoder(
    parse_int=str.encode, parse_float=str.encode, parse_constant=str.encode, object_pairs_hook=without_repeats
)
MAX_DEPTH = 64
# An object with more fields is a look-up table, such as counts of words, and stays one value.
MAX_FIELDS = 1000

Path = tuple[str, ...]

SURROGATE = re.compile("[\ud800-\udfff]")

_PLAIN = {str, bytes, type(None)}
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def kinds(values: Sequence[Any]) -> set[type]:
    return set(map(type, values))


def cells(values: Sequence[Any]) -> pa.Array:
    """Each value as written. A list or an object gets a stand-in."""
    if not kinds(values) <= _PLAIN:
        values = [value if type(value) in _PLAIN else _stand_in(value) for value in values]
    return pa.array(values, pa.string())


def _stand_in(value: Any) -> str:
    return "[...]" if isinstance(value, list) else "{...}" if isinstance(value, dict) else _encode(value)


def text(value: Any) -> str:
    """The value as JSON again."""
    try:
        return _encode(value)
    except TypeError:  # It holds a number.
        return _with_numbers(value)


def _with_numbers(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, list):
        return f"[{','.join(map(_with_numbers, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{_encode(key)}:{_with_numbers(item)}" for key, item in value.items()) + "}"
    return _encode(value)


def is_torn(value: Any) -> bool:
    """Whether `value` is a string with half of a surrogate pair, which JSON can spell and UTF-8 cannot."""
    return isinstance(value, str) and SURROGATE.search(value) is not None


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        inner = (one.values() if type(one) is dict else one for one in level if type(one) in (dict, list))
        if not (level := list(itertools.chain.from_iterable(inner))):
            return False
    return True


def paths(records: Sequence[dict[str, Any]], above: Path = ()) -> dict[Path, bool]:
    """The path of each field, and whether it is mostly an object, whose own fields are then listed too."""
    keys = dict.fromkeys(itertools.chain.from_iterable(records))
    inner: dict[str, list[Any]] = {}
    if dict in set(map(type, itertools.chain.from_iterable(map(dict.values, records)))):
        for key, value in itertools.chain.from_iterable(map(dict.items, records)):
            if value is not None:
                inner.setdefault(key, []).append(value)
    result = {}
    for key in keys:
        values = inner.get(key, [])
        objects = [value for value in values if type(value) is dict]
        is_object = 2 * len(objects) > len(values) and len(set().union(*objects)) <= MAX_FIELDS
        result[*above, key] = is_object
        if is_object:
            result |= paths(objects, (*above, key))
    return result


def at(records: Sequence[dict[str, Any]], path: Path) -> list[Any]:
    """Each record's value, or None."""
    values = [record.get(path[0]) for record in records]
    for key in path[1:]:
        values = [value.get(key) if type(value) is dict else None for value in values]
    return values
