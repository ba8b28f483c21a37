"""Splits an op string into calls. Nothing in it is ever evaluated."""

import ast
import dataclasses
import re
from typing import Any

from prebatch.errors import UsageError

MAX_CHARACTERS = 10_000
MAX_OPS = 100
MAX_NESTING = 8

_CALL = re.compile(r"([\w.-]+)\s*(?:\((.*)\))?", re.DOTALL)
_KEYWORD = re.compile(r"(\w+)\s*=(.*)", re.DOTALL)
# A quote opens a text only where a value starts, so that an apostrophe inside a bare word is just a letter.
_PIECE = re.compile(r"""(?<![^\s,=:(\[{])(?:'[^']*'|"[^"]*")|.""", re.DOTALL)
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_WORDS = {"true": True, "false": False, "none": None}


@dataclasses.dataclass(frozen=True)
class Call:
    """One step of an op string, and the text that it came from."""

    text: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def parse(spec: str) -> list[Call]:
    if not isinstance(spec, str):
        raise UsageError(f"Ops are one string, joined by '|'; got a {type(spec).__name__}.")
    if len(spec) > MAX_CHARACTERS:
        raise UsageError(f"The op string has {len(spec):,} characters; the limit is {MAX_CHARACTERS:,}.")
    steps = [step.strip() for step in spec.split("|") if step.strip()]
    if len(steps) > MAX_OPS:
        raise UsageError(f"The op string has {len(steps)} ops; the limit is {MAX_OPS}.")
    return [_call(step) for step in steps]


def _call(text: str) -> Call:
    match = _CALL.fullmatch(text)
    if not match:
        raise _malformed(text)
    args = []
    kwargs = {}
    for argument in _items(match[2] or "", text):
        keyword = _KEYWORD.fullmatch(argument)
        if not keyword:
            args.append(_value(argument, text))
        elif keyword[1] in kwargs:
            raise UsageError(f"Op {text!r} gives an argument twice.")
        else:
            kwargs[keyword[1]] = _value(keyword[2].strip(), text)
    return Call(text, match[1], tuple(args), kwargs)


def _items(listed: str, op: str) -> list[str]:
    """What stands between the commas that are in no brackets or quotes."""
    items = [""]
    expected = []
    for piece in _PIECE.findall(listed):
        if piece in _CLOSING:
            expected.append(_CLOSING[piece])
        elif piece in _CLOSING.values() and (not expected or expected.pop() != piece):
            raise _malformed(op)
        if len(expected) > MAX_NESTING:
            raise UsageError(f"Op {op[:80]!r} nests brackets too deeply; the limit is {MAX_NESTING}.")
        if piece == "," and not expected:
            items.append("")
        else:
            items[-1] += piece
    if expected:
        raise _malformed(op)
    items = [item.strip() for item in items]
    return items if items[-1] else items[:-1]


def _value(text: str, op: str) -> Any:
    """A list, a number, a fraction such as 3/4, another Python literal, or else the bare text."""
    if not text:
        raise UsageError(f"Op {op!r} has an empty argument.")
    if text[0] + text[-1] in ("()", "[]"):
        values = tuple(_value(item, op) for item in _items(text[1:-1], op))
        only_groups = text[0] == "(" and len(values) == 1 and not text[:-1].rstrip().endswith(",")
        return values[0] if only_groups else values
    if _INTEGER.fullmatch(text):
        return int(text)
    try:
        node = ast.parse(text, mode="eval").body
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            return float(ast.literal_eval(node.left) / ast.literal_eval(node.right))
        return ast.literal_eval(node)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return _WORDS.get(text.lower(), text)


def _malformed(text: str) -> UsageError:
    return UsageError(f"Cannot read the op {text!r}. Write name or name(arguments), with '|' between ops.")
