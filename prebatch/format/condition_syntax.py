"""Parses a condition's text into a tree. No part of the text is ever run as code."""

import dataclasses
import decimal
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prebatch.errors import UsageError

MAX_CHARACTERS = 1_000_000
MAX_COMPARISONS = 1_000
MAX_DEPTH = 50
MAX_NUMBER_CHARACTERS = 100

_TOKEN = re.compile(
    r"""(?P<space>\s+)
    |(?P<number>[-+]?(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    |(?P<word>[^\W\d][\w./]*)
    |(?P<name>`(?:[^`]|``)++`)
    |(?P<text>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')
    |(?P<sign>[<>=!]=|<(?!>)|[>()\[\]{},])""",
    re.VERBOSE | re.DOTALL,
)
_KEYWORDS = ("and", "or", "not", "in", "true", "false")
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_ESCAPES = {"\\": "\\", '"': '"', "'": "'", "n": "\n", "r": "\r", "t": "\t"}
_ADVICE = {
    "=": "write == to compare",
    "<": "write != for 'is not equal'",
    "&": "write `and`",
    "|": "write `or`",
    **dict.fromkeys("!~", "write `not`"),
    **dict.fromkeys("\"'`", "this quote is never closed"),
    **dict.fromkeys("\u201c\u201d\u2018\u2019", "use straight quotes"),
    **dict.fromkeys("+-*/%", "there is no arithmetic; a column with this sign in its name goes in `backticks`"),
}

# A whole number is an int, and one with a point or an exponent a Decimal, so that each is just what was written.
Value = int | decimal.Decimal | str


@dataclasses.dataclass(frozen=True)
class ColumnName:
    name: str


@dataclasses.dataclass(frozen=True)
class Comparison:
    left: ColumnName | Value
    sign: str  # One of `_COMPARISONS`, or "in".
    right: ColumnName | Value | tuple[Value, ...]


@dataclasses.dataclass(frozen=True)
class Connective:
    word: str  # "and", "or", or "not", which has one part.
    parts: tuple["Node", ...]


Node = ColumnName | Comparison | Connective


class _Token(NamedTuple):
    kind: str  # A group of `_TOKEN`, "end", or the keyword or sign itself.
    text: str
    start: int


def parse(text: str) -> tuple[Node, tuple[str, ...]]:
    """The tree of `text`, and the columns that it names, as in `tree, columns = parse("score >= 3")`."""
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"The condition has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    parser = _ConditionParser(text)
    tree = parser.disjunction()
    parser.expect("end", "`and`, `or` or the end")
    return tree, tuple(parser.columns)


class _ConditionParser:
    """Recursive descent, with Python's precedence: comparisons, then `not`, then `and`, then `or`."""

    def __init__(self, text: str) -> None:
        self.columns: dict[str, None] = {}
        self._text = text
        self._tokens = self._tokenised()
        self._next = next(self._tokens)
        self._depth = 0
        self._comparisons = 0

    def disjunction(self) -> Node:
        return self._joined("or", self._conjunction)

    def expect(self, kind: str, wanted: str) -> None:
        if not self._accept(kind):
            raise self._unexpected(wanted)

    def _conjunction(self) -> Node:
        return self._joined("and", self._term)

    def _joined(self, word: str, part: Callable[[], Node]) -> Node:
        parts = [part()]
        while self._accept(word):
            parts.append(part())
        return parts[0] if len(parts) == 1 else Connective(word, tuple(parts))

    def _term(self) -> Node:
        if self._accept("not"):
            return Connective("not", (self._nested(self._term),))
        if self._accept("("):
            inner = self._nested(self.disjunction)
            self.expect(")", "a closing )")
            return inner
        return self._comparison()

    def _nested(self, part: Callable[[], Node]) -> Node:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._error(self._next.start, f"brackets and `not` may nest at most {MAX_DEPTH} deep")
        inner = part()
        self._depth -= 1
        return inner

    def _comparison(self) -> Node:
        start = self._next.start
        left = self._operand()
        if self._accept("not"):
            self.expect("in", "`in`")
            return Connective("not", (self._membership(start, left),))
        if self._accept("in"):
            return self._membership(start, left)
        chain: list[Node] = []
        while self._next.kind in _COMPARISONS:
            sign = self._take().kind
            right = self._operand()
            chain.append(self._checked(start, Comparison(left, sign, right)))
            left = right
        if chain:
            return Connective("and", tuple(chain)) if len(chain) > 1 else chain[0]
        if not isinstance(left, ColumnName) or self._next.kind not in ("and", "or", ")", "end"):
            raise self._unexpected("a comparison such as == or `in`")
        self._count(start)
        return left

    def _membership(self, start: int, left: ColumnName | Value) -> Node:
        if self._next.kind not in _BRACKETS:
            if isinstance(left, ColumnName):
                raise self._unexpected("a list such as [1, 2]")
            return self._checked(start, Comparison(left, "in", self._operand()))
        closing = _BRACKETS[self._take().kind]
        values = []
        while not self._accept(closing):
            values.append(self._value("a number, or a text in quotes"))
            if self._next.kind != closing:
                self.expect(",", f"a comma or {closing}")
        return self._checked(start, Comparison(left, "in", tuple(values)))

    def _checked(self, start: int, comparison: Comparison) -> Comparison:
        if not isinstance(comparison.left, ColumnName) and not isinstance(comparison.right, ColumnName):
            raise self._error(start, "this comparison names no column; a column's name has no quotes, or `backticks`")
        self._count(start)
        return comparison

    def _count(self, start: int) -> None:
        self._comparisons += 1
        if self._comparisons > MAX_COMPARISONS:
            raise self._error(start, f"there may be at most {MAX_COMPARISONS:,} comparisons; `in` a list counts as one")

    def _operand(self) -> ColumnName | Value:
        if self._next.kind not in ("word", "name"):
            return self._value("a column, a number, or a text in quotes")
        token = self._take()
        name = token.text if token.kind == "word" else token.text[1:-1].replace("``", "`")
        self.columns[name] = None
        return ColumnName(name)

    def _value(self, wanted: str) -> Value:
        if self._next.kind not in ("number", "text", "true", "false"):
            raise self._unexpected(wanted)
        token = self._take()
        if token.kind == "number":
            return self._number(token)
        if token.kind == "text":
            return self._unescaped(token)
        return int(token.kind == "true")

    def _number(self, token: _Token) -> int | decimal.Decimal:
        if len(token.text) > MAX_NUMBER_CHARACTERS:
            raise self._error(token.start, f"a number may have at most {MAX_NUMBER_CHARACTERS} characters")
        if re.match(r"[-+]?0[0-9]", token.text):
            raise self._error(token.start, "a number has no leading zeros and no commas; a text goes in quotes")
        digits, _, exponent = token.text.lower().partition("e")
        if not exponent and "." not in digits:
            return int(digits)
        nearest = float(token.text)
        if math.isinf(nearest) or (nearest == 0 and float(digits) != 0):
            raise self._error(token.start, "this number is outside the range of float64")
        return decimal.Decimal(token.text if nearest else 0)

    def _unescaped(self, token: _Token) -> str:
        def meaning(escape: re.Match[str]) -> str:
            if len(escape[1]) > 1:
                return chr(int(escape[1][1:], 16))
            if escape[1] not in _ESCAPES:
                raise self._error(token.start + 1 + escape.start(), "write a backslash in a text as two")
            return _ESCAPES[escape[1]]

        text = re.sub(r"\\(u[0-9a-fA-F]{4}|.)", meaning, token.text[1:-1], flags=re.DOTALL)
        try:  # JSON writes a character above U+FFFF as two escapes.
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self._error(token.start, "this text is not valid Unicode") from None

    def _accept(self, kind: str) -> bool:
        if self._next.kind != kind:
            return False
        self._take()
        return True

    def _take(self) -> _Token:
        token = self._next
        self._next = next(self._tokens, token)
        return token

    def _tokenised(self) -> Iterator[_Token]:
        start = 0
        while start < len(self._text):
            match = _TOKEN.match(self._text, start)
            if not match:
                raise self._error(start, _ADVICE.get(self._text[start], "this sign has no meaning here"))
            if match.lastgroup == "sign" or match[0].lower() in _KEYWORDS:
                yield _Token(match[0].lower(), match[0], start)
            elif match.lastgroup != "space":
                yield _Token(str(match.lastgroup), match[0], start)
            start = match.end()
        yield _Token("end", "", start)

    def _unexpected(self, wanted: str) -> UsageError:
        return self._error(self._next.start, f"expected {wanted}")

    def _error(self, start: int, problem: str) -> UsageError:
        rest = self._text[start : start + 30]
        place = f"at character {start + 1:,}, {rest!r}" if rest else "at its end"
        return UsageError(f"Cannot read the condition {self._text[:200]!r} {place}: {problem}.")
