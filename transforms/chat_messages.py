"""Conversations in the layouts that people keep them in, read into the one that chat templates take."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

from prebatch.errors import BadRecordError
from transforms.chat_templates import Message
from transforms.json_objects import RepeatedKeyError, without_repeats

USER, ASSISTANT, TOOL, SYSTEM = "user", "assistant", "tool", "system"

_CALL = "function_call"  # ShareGPT's speaker of a tool call, and OpenAI's earlier field for one.
_ROLES = {
    **dict.fromkeys([USER, "human"], USER),
    **dict.fromkeys([ASSISTANT, "gpt", "chatgpt", "model", "bot", "bard", "bing", _CALL], ASSISTANT),
    **dict.fromkeys([TOOL, "observation", "function", "function_response"], TOOL),
    SYSTEM: SYSTEM,
}
# The fields that say whether an answer is learnt, each with the value for yes.
_WEIGHTS = {"weight": 1, "train": 1, "training": 1, "loss": 1, "masked": 0}
_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)
_MARKS = re.compile("[\ufdd0-\ufdd4]")


class Chat(NamedTuple):
    """One conversation, with roles by their usual names and no null fields."""

    messages: list[Message]
    is_learnt: list[bool]  # For each message: false where its weight says so.
    variables: dict[str, Any]  # For the template, such as `tools`.


class Arguments(dict[str, Any]):
    """A tool call's arguments. A template that prints them as they are gets their JSON `text`."""

    def __init__(self, values: dict[str, Any], text: str) -> None:
        super().__init__(values)
        self._text = text

    def __str__(self) -> str:
        return self._text


def parse(messages: str, tools: str = "null", system: str = "", chat_template_kwargs: str = "null") -> Chat:
    """A conversation from a row's columns. All but `system` are JSON text. Raises `BadRecordError`.

    >>> parse('[{"from": "human", "value": "Hi"}]', system="Be brief.").messages
    [{'role': 'system', 'content': 'Be brief.'}, {'role': 'user', 'content': 'Hi'}]
    """
    given = _parsed(messages, "messages")
    prompt = []
    if _is_pair(given):
        prompt = _turns(given["prompt"], USER)
        given = _turns(given["completion"], ASSISTANT)
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in prompt + given):
        raise BadRecordError("its messages are not a list of objects with a role and a content")
    if not given:
        raise BadRecordError("it has no messages")
    read = [_message(message, number) for number, message in enumerate(prompt + given, 1)]
    is_learnt = [number > len(prompt) and _is_learnt(message, number) for number, message in enumerate(read, 1)]
    if system and read[0]["role"] != SYSTEM:
        _refuse_marks(system, "system prompt")
        read = [{"role": SYSTEM, "content": system}, *read]
        is_learnt = [False, *is_learnt]
    return Chat(read, is_learnt, _variables(_parsed(chat_template_kwargs, "chat_template_kwargs"), tools))


def plain_pair(messages: str) -> tuple[str, str] | None:
    """The prompt and the completion, if the JSON text `messages` holds those two and both are strings."""
    given = _parsed(messages, "prompt and completion") if messages.startswith("{") else None
    if _is_pair(given) and isinstance(given["prompt"], str) and isinstance(given["completion"], str):
        return given["prompt"], given["completion"]
    return None


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of the JSON `value` in which every string, also a field's name, has gone through `change`."""
    if isinstance(value, dict):
        return {change(name): with_texts(field, change) for name, field in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _refuse_marks(text: str, what: str) -> None:
    if not text.isascii() and _MARKS.search(text):
        raise BadRecordError(f"one of U+FDD0 to U+FDD4, which are not characters, is in its {what}")


def _parsed(text: str, what: str) -> Any:
    """Tables often keep JSON inside a string, and an empty one for none."""
    if text in ("null", ""):
        return None
    try:
        value = _DECODER.decode(text)
        value = _DECODER.decode(value or "null") if isinstance(value, str) else value
        written = json.dumps(value, ensure_ascii=False)
        written.encode()
    except RepeatedKeyError as error:
        raise BadRecordError(f"in its {what}, {error}") from None
    except (ValueError, RecursionError):
        raise BadRecordError(f"its {what} are not valid JSON in UTF-8") from None
    _refuse_marks(written, what)
    return value


def _variables(given: Any, tools: str) -> dict[str, Any]:
    if not isinstance(given, dict | None):
        raise BadRecordError("its chat_template_kwargs are not an object")
    variables = _without_nulls(given or {})
    if listed := _parsed(tools, "tools") or variables.pop("tools", None):
        variables["tools"] = listed
    return variables


def _is_pair(given: Any) -> TypeGuard[dict[str, Any]]:
    return isinstance(given, dict) and given.keys() == {"prompt", "completion"}


def _turns(part: Any, role: str) -> list[Any]:
    """A prompt or a completion, which is a list of messages or the text of one."""
    return part if isinstance(part, list) else [{"role": role, "content": part}]


def _message(given: Message, number: int) -> Message:
    message = _without_nulls(given)
    if is_share_gpt := "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        if "value" in message:
            message["content"] = message.pop("value")
    if not isinstance(speaker := message.get("role"), str):
        raise BadRecordError(f"message {number} needs a `role`, or a `from`; it has {list(message)!s:.200}")
    if is_share_gpt and speaker.lower() not in _ROLES:
        raise BadRecordError(f"message {number} is from {speaker!r:.60}, which is none of {', '.join(_ROLES)}")
    message["role"] = _ROLES.get(speaker.lower(), speaker)
    calls = message.pop("content", None) if speaker == _CALL else None
    if calls := calls or message.pop("tool_calls", None) or message.pop(_CALL, None):
        message["tool_calls"] = _calls(calls, number)
    elif message["role"] == TOOL:
        message.setdefault("content", "")
    elif not isinstance(message.get("content"), str | list):
        raise BadRecordError(f"message {number} needs a `content` of text; it has {list(message)!s:.200}")
    return message


def _calls(given: Any, number: int) -> list[dict[str, Any]]:
    calls = _parsed(given, f"tool calls in message {number}") if isinstance(given, str) else given
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) for call in calls):
        raise BadRecordError(f"the tool calls of message {number} are not objects")
    return [_call(_without_nulls(call), number) for call in calls]


def _call(call: dict[str, Any], number: int) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return call | {"function": _call(call["function"], number)}
    arguments = call.get("arguments")
    if isinstance(arguments, dict):
        return call | {"arguments": Arguments(arguments, json.dumps(arguments, ensure_ascii=False))}
    if isinstance(arguments, str) and arguments.lstrip()[:1] in ("{", ""):  # Some tools take free text, such as code.
        values = _parsed(arguments.strip() or "{}", f"tool arguments in message {number}")
        return call | {"arguments": Arguments(values, arguments or "{}")}
    return call


def _is_learnt(message: Message, number: int) -> bool:
    weights = {name: message[name] for name in _WEIGHTS if name in message and message["role"] == ASSISTANT}
    for name, weight in weights.items():
        if weight not in (0, 1):
            raise BadRecordError(f"message {number} has the {name} {weight!r:.60}, but a loss mask is 0 or 1")
    return all(weight == _WEIGHTS[name] for name, weight in weights.items())


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
