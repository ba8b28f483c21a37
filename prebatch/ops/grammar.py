"""Splits an op string into calls. Nothing in it is ever evaluated."""

import ast
import dataclasses
import re
from typing import Any

from prebatch.errors import UsageError, unknown

MAX_CHARACTERS = 10_000
MAX_OPS = 100

_S4L_CALL = re.compile(r"([\w.-]+)\s*(?:\(((?:[^()]|\([^()]*\))*)\))?")
_S4L_ARGUMENT = re.compile(r"(?:^|,)((?:\([^()]*\)|\[[^\[\]]*\]|[^,])*)")
_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_DECIMAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_WORDS = {"true": True, "false": False, "none": None}


@dataclasses.dataclass(frozen=True)
class Call:
    """One step of an op string, and the text that it came from."""

    text: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def parse(spec: str, dialect: str) -> list[Call]:
    if dialect not in _GRAMMARS:
        raise unknown("dialect", dialect, _GRAMMARS)
    if not isinstance(spec, str):
        raise UsageError(f"Ops are one string, joined by '|'; got a {type(spec).__name__}.")
    if len(spec) > MAX_CHARACTERS:
        raise UsageError(f"The op string has {len(spec):,} characters; the limit is {MAX_CHARACTERS:,}.")
    steps = [step.strip() for step in spec.split("|") if step.strip()]
    if len(steps) > MAX_OPS:
        raise UsageError(f"The op string has {len(steps)} ops; the limit is {MAX_OPS}.")
    return [_GRAMMARS[dialect](step) for step in steps]


def _parse_s4l(text: str) -> Call:
    """Arguments are plain text between commas, or lists in brackets; names such as `-1_to_1` are not Python."""
    match = _S4L_CALL.fullmatch(text)
    if not match:
        raise _malformed(text)
    args, keywords = [], []
    arguments = (match[2] or "").strip()
    for argument in _S4L_ARGUMENT.findall(arguments.removesuffix(",")) if arguments else ():
        key, equals, value = (part.strip() for part in argument.partition("="))
        if not key or (equals and not value):
            raise UsageError(f"Op {text!r} has an empty argument.")
        if equals:
            keywords.append((key, _argument(value)))
        else:
            args.append(_argument(key))
    return _call(text, match[1], args, keywords)


def _argument(text: str) -> Any:
    if text[0] + text[-1] in ("()", "[]"):
        return tuple(_plain_value(item.strip()) for item in text[1:-1].strip().removesuffix(",").split(","))
    return _plain_value(text)


def _plain_value(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return _WORDS.get(text.lower(), text)


def _parse_isa(text: str) -> Call:
    """A Python call whose arguments are literals."""
    try:
        node = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise _malformed(text) from None
    if isinstance(node, ast.Name):
        return Call(text, node.id, (), {})
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
        raise _malformed(text)
    try:
        args = [_literal(value) for value in node.args]
        keywords = [(keyword.arg or "**", _literal(keyword.value)) for keyword in node.keywords]
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        raise UsageError(
            f"Op {text!r}: arguments must be literals, such as 128, 0.5, (1, 2), True or 'quoted text'."
        ) from None
    return _call(text, node.func.id, args, keywords)


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(_literal(item) for item in node.elts)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):  # Aspect ratios are written as 3 / 4.
        return ast.literal_eval(node.left) / ast.literal_eval(node.right)
    return ast.literal_eval(node)


def _call(text: str, name: str, args: list[Any], keywords: list[tuple[str, Any]]) -> Call:
    if len(dict(keywords)) < len(keywords):
        raise UsageError(f"Op {text!r} gives an argument twice.")
    return Call(text, name, tuple(args), dict(keywords))


def _malformed(text: str) -> UsageError:
    return UsageError(f"Cannot read the op {text!r}. Write name or name(arguments), with '|' between ops.")


_GRAMMARS = {"s4l": _parse_s4l, "isa": _parse_isa}
