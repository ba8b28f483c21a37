"""Conversations as tokens: renders a chat template in a sandbox, and finds the tokens that the assistant wrote."""

import bisect
import datetime
import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sized
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import numpy as np

from prebatch.errors import BadRecordError, UsageError
from transforms.tokenising import Tokenizer

ASSISTANT, TOOL = "assistant", "tool"
CLOCK = "strftime_now"  # The function from which `transformers` lets a template have the date.
MAX_CHARACTERS = 64 << 20
_MAX_STEPS = 5_000_000  # Of all `range`s for one conversation.
_MAX_BITS = 1 << 12
_TAIL = 8  # Characters by which the end of a tool call is known.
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


def _stopped_clock(date: Any) -> Callable[[str], str]:
    try:
        moment = datetime.datetime.fromisoformat(str(date))
    except ValueError:
        raise UsageError(f"chat_variables.{CLOCK} must be a date such as 2025-07-01, not {date!r:.60}.") from None
    return lambda form: moment.strftime(form)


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
        self._variables = {"documents": None, **variables, "raise_exception": _refuse}
        if CLOCK in variables:
            self._variables[CLOCK] = _stopped_clock(variables[CLOCK])

    def render(self, messages: list[Message], tools: Any, *, as_prompt: bool = False) -> str:
        steps = 0

        def counted_range(*limits: int) -> range:
            nonlocal steps
            if (steps := steps + 1 + len(range(*limits))) > _MAX_STEPS:
                raise jinja2.sandbox.SecurityError(f"it loops over {_MAX_STEPS:,} times")
            return range(*limits)

        parts, size = [], 0
        given = {"messages": messages, "tools": tools, "add_generation_prompt": as_prompt, "range": counted_range}
        try:
            for part in self._template.generate(self._variables | given):
                parts.append(part)
                if (size := size + len(part)) > MAX_CHARACTERS:
                    raise OverflowError(f"it writes over {MAX_CHARACTERS:,} characters")
        except jinja2.sandbox.SecurityError as error:
            raise UsageError(f"The chat template is unsafe, and was stopped: {error}. Set `chat_template`.") from None
        except Exception as error:  # A template can raise whatever Python's operators do.
            if isinstance(error, jinja2.UndefinedError) and CLOCK in str(error):
                raise UsageError(
                    "The chat template writes today's date, which would differ from build to build. Choose the date: "
                    f"--set chat_variables.{CLOCK}=2025-07-01"
                ) from None
            raise BadRecordError(f"the chat template refuses it: {str(error)[:300]}") from None
        return "".join(parts)


class Conversation:
    """`messages` and `tools` are JSON text. Raises `BadRecordError`."""

    def __init__(self, messages: str, tools: str | None, template: Template, tokenizer: Tokenizer) -> None:
        self._messages, self._tools = _checked(_parsed(messages, "messages")), _parsed(tools or "null", "tools") or None
        self._render, self._tokenizer = functools.partial(template.render, tools=self._tools), tokenizer
        self._marked = self._render(self._messages)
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
        special = set(self._tokenizer.special.values())
        for number, message in enumerate(self._messages):
            if message["role"] == ASSISTANT and (turn := self._turn(number)):
                start, end, turn_end = turn
                written = self._tokens_before(end)[1]
                stop = max(written, self._tokens_before(turn_end)[0])
                # OLMo 3 and gpt-oss end earlier turns with another token than the last, and GLM with the next heading.
                if stop == written and stop < len(mask) and self.ids[stop - 1] not in special:
                    stop += self.ids[stop] in special
                mask[self._tokens_before(start)[0] : stop] = True
        return mask

    def _turn(self, number: int) -> tuple[int, int, int] | None:
        """Where a message starts and ends in the text, and where its turn ends: by what changes with the message."""
        messages, text = self._probed(number, {"role": ASSISTANT}), self._text
        try:
            before, found, after = self._render(messages).partition(_PROBE)
        except BadRecordError:  # gpt-oss refuses a tool's result that follows no call.
            before, found, after = self._render(_without_results(messages, number)).partition(_PROBE)
        if not found:
            return None
        start = _shared(text, before)
        end = len(text) - _shared(text[start:][::-1], after[::-1])
        start = self._after_prompt(number, start)
        if call_end := self._call_end(number, start, end):
            return start, call_end, call_end
        ending = self._render(messages[: number + 1]).partition(_PROBE)[2]
        return start, end, end + _shared(text[end:], ending)

    def _after_prompt(self, number: int, start: int) -> int:
        """A model writes all that follows its prompt, such as Qwen3's `<think>`, which is the same in every answer."""
        if not (earlier := self._messages[:number]):
            return start
        prompt = self._render(earlier, as_prompt=True)
        if len(prompt) >= start or not self._text.startswith(prompt):
            return start
        has_heading = not self._render(earlier).startswith(prompt)
        return len(prompt) if has_heading else start

    def _call_end(self, number: int, start: int, end: int) -> int | None:
        """Where a message's tool calls end, if their results change with it too, as in Gemma 4."""
        messages, text, following = self._messages, self._text, number + 1
        if following == len(messages) or messages[following]["role"] != TOOL:
            return None
        before, found, _ = self._render(self._probed(following, messages[following])).partition(_PROBE)
        if not found or _shared(text, before) >= end:
            return None
        latest = _shared(text, self._render(_without_results(messages, number)))
        tail = self._render(messages[:following])[-_TAIL:]
        return place + len(tail) if (place := text.rfind(tail, start, latest)) >= 0 else latest

    def _probed(self, number: int, fields: Message) -> list[Message]:
        """The messages, with a mark for the content of one."""
        messages = self._messages.copy()
        is_listed = isinstance(messages[number].get("content"), list)
        messages[number] = {**fields, "content": [{"type": "text", "text": _PROBE}] if is_listed else _PROBE}
        return messages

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


def _without_results(messages: list[Message], number: int) -> list[Message]:
    """Without the tools' answers to that message."""
    rest = itertools.dropwhile(lambda message: message["role"] == TOOL, messages[number + 1 :])
    return [*messages[: number + 1], *rest]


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
