"""Fits messages to a chat template, so that it writes all of them.

Templates differ in how they want a tool call, and in whether content may be more than a string. Given another form
they fail, print Python's spelling of it, or leave it out.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any

from prebatch.errors import BadRecordError
from transforms.chat_messages import TOOL, Arguments
from transforms.chat_templates import PROBE, Message

Render = Callable[..., str]

_NO_CONTENT: tuple[Message, ...] = {}, {"content": ""}, {"content": None}  # What goes with a tool call alone.


class _CallLeftOutError(BadRecordError):
    """The template wrote the conversation without one of its tool calls."""


def fitted(messages: list[Message], render: Render) -> list[Message]:
    """`messages` in the first form in which `render` writes every tool call: as they are, if that will do.

    Raises `BadRecordError` if there is none.
    """
    if not any("tool_calls" in message for message in messages):
        return _with_readable_content(messages, render)
    problems, tried = [], []
    for is_wrapped, has_text_arguments, no_content in itertools.product((False, True), (False, True), _NO_CONTENT):
        form = [_in_form(message, is_wrapped, has_text_arguments, no_content) for message in messages]
        if form not in tried:
            tried.append(form)
            try:
                form = _with_readable_content(form, render)
                _require_calls(form, render)
                return form
            except BadRecordError as problem:
                problems.append(problem)
    raise next((problem for problem in problems if isinstance(problem, _CallLeftOutError)), problems[0])


def with_mark(call: dict[str, Any], mark: str) -> dict[str, Any]:
    """The tool `call`, with `mark` before the tool's name or, if it has none, before its first text."""
    if isinstance(call.get("function"), dict):
        return call | {"function": with_mark(call["function"], mark)}
    texts = [field for field in ("name", *call) if isinstance(call.get(field), str)]
    if not texts:
        raise BadRecordError("a tool call has no `name`")
    return call | {texts[0]: mark + call[texts[0]]}


def _in_form(message: Message, is_wrapped: bool, has_text_arguments: bool, no_content: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [_with_text_arguments(call) if has_text_arguments else call for call in message["tool_calls"]]
    formed = message | {"tool_calls": list(map(_wrapped, calls)) if is_wrapped else calls}
    return formed if message.get("content") else formed | no_content


def _wrapped(call: dict[str, Any]) -> dict[str, Any]:
    """As OpenAI's API has it."""
    if "function" in call:
        return {"type": "function", **call}
    outer = {field: call[field] for field in call if field in ("id", "type")}
    return {"type": "function", **outer, "function": {field: call[field] for field in call if field not in outer}}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_text_arguments(call["function"])}
    return call | {"arguments": str(call["arguments"])} if isinstance(call.get("arguments"), Arguments) else call


def _require_calls(messages: list[Message], render: Render) -> None:
    marked = []
    owners: dict[str, int] = {}
    for number, message in enumerate(messages, 1):
        calls = []
        for call in message.get("tool_calls", ()):
            mark = f"{PROBE}{len(owners)}{PROBE}"
            owners[mark] = number
            calls.append(with_mark(call, mark))
        marked.append(message | {"tool_calls": calls} if calls else message)
    text = render(marked)
    for mark, number in owners.items():
        if mark not in text and json.dumps(mark)[1:-1] not in text:
            raise _CallLeftOutError(
                f"the chat template leaves out a tool call of message {number}. Set `chat_template` to one that "
                "writes tool calls, and give the conversation its `tools`"
            )


def _with_readable_content(messages: list[Message], render: Render) -> list[Message]:
    """Content that is a list of parts, or a tool's object, becomes text unless the template looks into it."""
    readable = []
    is_read = {}
    for number, message in enumerate(messages):
        content = message.get("content")
        if isinstance(content, str | None):
            readable.append(message)
            continue
        kind = message["role"], type(content), _are_parts(message)
        if kind not in is_read:
            is_read[kind] = _is_read(messages, number, render)
        readable.append(message if is_read[kind] else message | {"content": _as_text(message, number + 1)})
    return readable


def _is_read(messages: list[Message], number: int, render: Render) -> bool:
    """Whether a probe inside that message's content comes out. Python's spelling of a list or an object escapes it."""
    content = messages[number]["content"]
    if not isinstance(content, list | dict):
        return False
    probe = {"type": "text", "text": PROBE} if _are_parts(messages[number]) else {"result": PROBE}
    # The others are made plain, so that the template fails only because of this one.
    trial = [one if isinstance(one.get("content"), str | None) else one | {"content": "."} for one in messages]
    trial[number] = messages[number] | {"content": [probe] if isinstance(content, list) else probe}
    try:
        return PROBE in render(trial)
    except BadRecordError:
        return False


def _are_parts(message: Message) -> bool:
    """Whether its content is a list such as `[{"type": "text", "text": "Hi"}]`. A tool's may be any list."""
    content = message["content"]
    if not isinstance(content, list) or not all(isinstance(part, dict) and "type" in part for part in content):
        return False
    return message["role"] != TOOL or any(part["type"] == "text" for part in content)


def _as_text(message: Message, number: int) -> str:
    content = message["content"]
    if _are_parts(message) and all(isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)
    if message["role"] != TOOL:
        raise BadRecordError(f"message {number} has content other than text, which the chat template cannot write")
    return json.dumps(content, ensure_ascii=False)
