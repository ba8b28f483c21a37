"""Walks a JSON object that is too large to load, one item of its lists at a time."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from prebatch.errors import InputError
from transforms.json_objects import RepeatedKeyError, without_repeats

MAX_ITEM_CHARACTERS = 64 << 20
_CHUNK = 1 << 20
_LOOKAHEAD = 1 << 12  # So that no number is cut in two, which would still parse.
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)


class ListItem(NamedTuple):
    key: str  # Of its list.
    value: Any
    text: str


def list_items(stream: IO[bytes], label: str) -> Iterator[ListItem]:
    """The items of each list in the file's one object. A file that holds no object has none."""
    try:
        yield from _Walk(io.TextIOWrapper(stream, "utf-8-sig", newline=""), label).items()
    except UnicodeDecodeError:
        raise InputError(f"{label} is not UTF-8. Save it as that.") from None


class _Walk:
    def __init__(self, file: IO[str], label: str) -> None:
        self._file, self._label = file, label
        self._text, self._at, self._passed = "", 0, 0

    def items(self) -> Iterator[ListItem]:
        if not self._takes("{"):
            self._expect("[")
            return
        for _ in self._entries("}"):
            key, _ = self._value()
            self._expect(":")
            if self._takes("["):
                for _ in self._entries("]"):
                    yield ListItem(key, *self._value())
            else:
                self._value()
        if self._next():
            raise self._damaged("more follows its object")

    def _entries(self, closing: str) -> Iterator[None]:
        """Yields at the start of each, for the caller to read it."""
        if self._takes(closing):
            return
        yield
        while self._takes(","):
            yield
        self._expect(closing)

    def _value(self) -> tuple[Any, str]:
        self._next()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                held = len(self._text) - self._at
                if held > MAX_ITEM_CHARACTERS:
                    raise self._damaged(f"{error.msg}, or an item is over {MAX_ITEM_CHARACTERS >> 20} MB") from None
                if not self._read(max(held, _CHUNK)):
                    raise self._damaged(error.msg) from None
            except RepeatedKeyError as error:
                raise self._damaged(str(error)) from None
            except (RecursionError, ValueError):
                raise self._damaged("a value is nested too deeply, or a number is too long") from None
            else:
                text, self._at = self._text[self._at : end], end
                return value, text

    def _next(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if len(self._text) - self._at >= _LOOKAHEAD or not self._read(_CHUNK):
                return self._text[self._at : self._at + 1]

    def _takes(self, character: str) -> bool:
        is_there = self._next() == character
        self._at += is_there
        return is_there

    def _expect(self, character: str) -> None:
        if not self._takes(character):
            raise self._damaged(f"expecting {character!r}")

    def _read(self, count: int) -> bool:
        if more := self._file.read(count):
            self._text, self._at, self._passed = self._text[self._at :] + more, 0, self._passed + self._at
        return bool(more)

    def _damaged(self, problem: str) -> InputError:
        return InputError(
            f"{self._label} is cut short or is not JSON, from character {self._passed + self._at:,} on ({problem}). "
            "Fetch or export it again."
        )
