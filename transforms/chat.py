"""Conversations as tokens: renders a chat template in a sandbox, and finds the tokens that the assistant wrote."""

import bisect
import json
from collections.abc import Callable, Mapping, Sized
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import numpy as np

from prebatch.errors import BadRecordError, UsageError
from transforms.tokenising import Tokenizer

ASSISTANT = "assistant"
MAX_CHARACTERS = 64 << 20
_MAX_STEPS = 5_000_000  # Of all `range`s for one conversation.
_MAX_BITS = 1 << 12
# Unicode keeps these for a program's inner use.
_OPEN, _CLOSE, _PROBE = "\ufdd0", "\ufdd1", "\ufdd2"

Message = dict[str, Any]


class _Generation(jinja2.ext.Extension):
    """`{% generation %}`, with which a template itself marks what the assistant wrote."""

    tags = {"generation"}

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("marked"), [], [], body, lineno=line)

    def marked(self, caller: Callable[[], str]) -> str:
        return _OPEN + caller() + _CLOSE


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            is_huge = left.bit_length() * (right if operator == "**" else 1) > _MAX_BITS
        else:
            many, times = (left, right) if isinstance(left, Sized) else (right, left)
            is_huge = isinstance(many, Sized) and isinstance(times, int) and len(many) * times > MAX_CHARACTERS
        if is_huge:
            raise jinja2.sandbox.SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, *, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    kept = {name: options[name] for name in ("separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **kept)


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
        sandbox.filters["tojson"] = _to_json
        del sandbox.globals["lipsum"], sandbox.filters["random"]  # A build gives the same bytes every time.
        try:
            self._template = sandbox.from_string(source)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise UsageError(
                f"The chat template is not valid Jinja, at line {getattr(error, 'lineno', 1)}: {error}"
            ) from None
        self._variables = {"documents": None, **variables, "raise_exception": _refuse, "add_generation_prompt": False}

    def render(self, messages: list[Message], tools: Any) -> str:
        steps = 0

        def counted_range(*limits: int) -> range:
            nonlocal steps
            if (steps := steps + 1 + len(range(*limits))) > _MAX_STEPS:
                raise jinja2.sandbox.SecurityError(f"it loops over {_MAX_STEPS:,} times")
            return range(*limits)

        parts, size = [], 0
        try:
            for part in self._template.generate(self._variables, messages=messages, tools=tools, range=counted_range):
                parts.append(part)
                if (size := size + len(part)) > MAX_CHARACTERS:
                    raise OverflowError(f"it writes over {MAX_CHARACTERS:,} characters")
        except jinja2.sandbox.SecurityError as error:
            raise UsageError(f"The chat template is unsafe, and was stopped: {error}. Set `chat_template`.") from None
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise BadRecordError(f"the chat template refuses it: {str(error)[:300]}") from None
        return "".join(parts)


class Conversation:
    """`messages` and `tools` are JSON text. Raises `BadRecordError`."""

    def __init__(self, messages: str, tools: str | None, template: Template, tokenizer: Tokenizer) -> None:
        self._messages, self._tools = _checked(_parsed(messages, "messages")), _parsed(tools or "null", "tools") or None
        self._template, self._tokenizer = template, tokenizer
        self._marked = template.render(self._messages, self._tools)
        self._text = _unmarked(self._marked)
        (self.ids,) = tokenizer.with_special([self._text])

    def loss_mask(self) -> np.ndarray:
        """True for each token that overlaps what the assistant wrote, and for the tokens that end its turn."""
        mask = np.zeros(len(self.ids), bool)
        if _OPEN in self._marked:
            place = 0
            for part in self._marked.split(_CLOSE)[:-1]:
                start, place = place + part.find(_OPEN), place + len(_unmarked(part))
                mask[self._tokens_before(start)[0] : self._tokens_before(place)[1]] = True
            return mask
        for number, message in enumerate(self._messages):
            if message["role"] == ASSISTANT:
                start, end, turn_end = self._turn(number)
                stop = max(self._tokens_before(end)[1], self._tokens_before(turn_end)[0])
                mask[self._tokens_before(start)[0] : stop] = True
        return mask

    def _turn(self, number: int) -> tuple[int, int, int]:
        """Where a message starts and ends in the text, and where its turn ends: by what changes with the message."""
        messages, text = self._messages.copy(), self._text
        is_listed = isinstance(messages[number].get("content"), list)
        messages[number] = {"role": ASSISTANT, "content": [{"type": "text", "text": _PROBE}] if is_listed else _PROBE}
        before, found, after = self._template.render(messages, self._tools).partition(_PROBE)
        if not found:
            return 0, 0, 0
        start = _shared(text, before)
        end = len(text) - _shared(text[start:][::-1], after[::-1])
        ending = self._template.render(messages[: number + 1], self._tools).partition(_PROBE)[2]
        return start, end, end + _shared(text[end:], ending)

    def _tokens_before(self, place: int) -> tuple[int, int]:
        """How many tokens end by that character, and how many start before it. `tokenizers` 1.0 has no offsets."""
        (ids,) = self._tokenizer.with_special([self._text[:place]])
        same = _shared(self.ids, ids)
        if same == len(ids):
            return same, same
        decode, first = self._tokenizer.decode, max(same - 1, 0)  # Decoders drop the space that a text starts with.
        wanted, count = len(decode(ids[first:])), same
        while count < len(self.ids) and (size := len(decode(self.ids[first : count + 1]))) <= wanted:
            count += 1
            if size == wanted:
                return count, count
        return count, count + 1


def _shared(one: Any, other: Any) -> int:
    """The length of the start that two texts, or two lists, have in common."""
    if one[: len(other)] == other:
        return len(other)
    return bisect.bisect_left(range(len(other)), True, key=lambda last: one[: last + 1] != other[: last + 1])


def _unmarked(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def _parsed(text: str, column: str) -> Any:
    try:
        value = json.loads(text)
        value = json.loads(value) if isinstance(value, str) else value
        written = json.dumps(value, ensure_ascii=False)
        written.encode()
    except (ValueError, RecursionError):
        raise BadRecordError(f"its {column} are not valid JSON in UTF-8") from None
    if any(mark in written for mark in (_OPEN, _CLOSE, _PROBE)):
        raise BadRecordError(f"its {column} hold one of U+FDD0 to U+FDD2, which are not characters")
    return value


def _checked(messages: Any) -> list[Message]:
    """Arrow gives every message the fields of all, so a null stands for an absent field."""
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadRecordError("its messages are not a list of objects with a role and a content")
    messages = [{name: value for name, value in message.items() if value is not None} for message in messages]
    for number, message in enumerate(messages, 1):
        has_content = isinstance(message.get("content"), str | list) or "tool_calls" in message
        if not isinstance(message.get("role"), str) or not has_content:
            raise BadRecordError(
                f"message {number} needs a `role` and a `content` of text; it has {list(message)!s:.200}"
            )
    if not messages:
        raise BadRecordError("it has no messages")
    return messages
