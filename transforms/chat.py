"""Conversations as tokens, and which of those the assistant wrote."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from prebatch.errors import BadRecordError
from transforms import chat_forms, chat_messages
from transforms.chat_messages import ASSISTANT, USER, Chat
from transforms.chat_templates import CLOSE, OPEN, PROBE, Message, Template
from transforms.tokenising import Tokenizer
from transforms.turn_markers import TurnMarkers

DEFAULT, TOOL_USE = "default", "tool_use"  # The names of templates that `transformers` chooses between.

_OWNERS_ROLES = ASSISTANT, "system", "developer"  # Whose messages may spell a marker on purpose.

Turn = tuple[int, int, int]  # Where in the text a message starts and ends, and where its turn ends.


class ChatFormat:
    """How a model's conversations become tokens: by its `templates`, by name, and its `tokenizer`.

    With `trusts_messages`, a turn marker that a user's or a tool's message spells out becomes that token.

        ChatFormat({"default": template}, tokenizer).tokenised(chat_messages.parse(messages)).loss_mask()
    """

    def __init__(self, templates: Mapping[str, Template], tokenizer: Tokenizer, trusts_messages: bool = False) -> None:
        self._templates = templates
        self._trusts_messages = trusts_messages
        self._markers = {name: TurnMarkers(tokenizer, template.source) for name, template in templates.items()}

    def tokenised(self, chat: Chat) -> "Conversation":
        """Raises `BadRecordError` for a `chat` that the template refuses, or writes only in part."""
        name = TOOL_USE if "tools" in chat.variables and TOOL_USE in self._templates else DEFAULT
        if name not in self._templates:
            raise BadRecordError(f"it needs a chat template named {DEFAULT}. Set `chat_template`")
        render = functools.partial(self._templates[name].render, variables=chat.variables)
        markers = self._markers[name]
        messages = chat_forms.fitted(chat.messages, render)
        if not self._trusts_messages:
            messages = _with_markers_as_text(messages, render, markers)
        return Conversation(messages, chat.is_learnt, render, markers)


class MarkedText:
    """The tokens of a text in which `OPEN` and `CLOSE` may stand around what is to be learnt."""

    def __init__(self, marked: str, markers: TurnMarkers) -> None:
        self._marked = marked
        self._text = _unmarked(marked)
        self._markers = markers
        self.ids = markers.encode(self._text)

    def loss_mask(self) -> np.ndarray:
        """True for each token that overlaps a marked part."""
        mask = np.zeros(len(self.ids), bool)
        for block in self._blocks():
            mask[block] = True
        return mask

    def _blocks(self) -> list[slice]:
        blocks = []
        place = 0
        for part in self._marked.split(CLOSE)[:-1]:
            start = place + part.find(OPEN)
            place = place + len(_unmarked(part))
            blocks.append(slice(self._tokens_before(start)[0], self._tokens_before(place)[1]))
        return blocks

    def _tokens_before(self, place: int) -> tuple[int, int]:
        """How many tokens end by that character, and how many start before it. `tokenizers` 1.0 has no offsets."""
        ids = self._markers.encode(self._text[:place])
        same = _shared(self.ids, ids)
        if same == len(ids):
            return same, same
        decode = self._markers.tokenizer.decode
        first = max(same - 1, 0)  # Decoders drop the space that a text starts with.
        wanted = len(decode(ids[first:]))
        count = same
        while count < len(self.ids) and (size := len(decode(self.ids[first : count + 1]))) <= wanted:
            count += 1
            if size == wanted:
                return count, count
        return count, count + 1


class Conversation(MarkedText):
    """The tokens of `messages` as `render` writes them. `is_learnt` says of each whether it counts for the loss."""

    def __init__(
        self, messages: list[Message], is_learnt: list[bool], render: chat_forms.Render, markers: TurnMarkers
    ) -> None:
        super().__init__(render(messages), markers)
        self._messages = messages
        self._is_learnt = is_learnt
        self._render_marked = render

    def loss_mask(self) -> np.ndarray:
        """True for each token that overlaps what the assistant wrote, and for the tokens that end its turn."""
        answers = [number for number, message in enumerate(self._messages) if message["role"] == ASSISTANT]
        learnt = [number for number in answers if self._is_learnt[number]]
        if OPEN not in self._marked:
            return self._mask_of(learnt)
        if learnt == answers:
            return super().loss_mask()
        wanted = self._mask_of(learnt)
        unwanted = self._mask_of(sorted(set(answers) - set(learnt)))
        mask = np.zeros(len(self.ids), bool)
        for block in self._blocks():
            mask[block] = wanted[block].any()
        return mask & ~unwanted

    def _render(self, messages: list[Message], *, as_prompt: bool = False) -> str:
        return _unmarked(self._render_marked(messages, as_prompt=as_prompt))

    def _mask_of(self, numbers: list[int]) -> np.ndarray:
        """True for the turns of the assistant's messages with these numbers."""
        mask = np.zeros(len(self.ids), bool)
        special = self._markers.special_ids
        for number in numbers:
            turn = self._call(number) if "tool_calls" in self._messages[number] else self._answer(number)
            if turn is None:
                continue
            start, end, turn_end = turn
            written = self._tokens_before(end)[1]
            stop = max(written, self._tokens_before(turn_end)[0])
            # OLMo 3 and gpt-oss end earlier turns with another token than the last, and GLM with the next heading.
            if stop == written and stop < len(mask) and not self._ends_with_special(stop):
                stop += self.ids[stop] in special
            mask[self._tokens_before(start)[0] : stop] = True
        return mask

    def _ends_with_special(self, stop: int) -> bool:
        """Whether the last token before `stop`, white space aside, is a special one."""
        while stop > 1 and self._markers.tokenizer.decode([self.ids[stop - 1]]).strip() == "":
            stop -= 1
        return self.ids[stop - 1] in self._markers.special_ids

    def _answer(self, number: int) -> Turn | None:
        """Finds a message by what changes in the text when it changes. None if nothing does."""
        messages = self._messages.copy()
        text = self._text
        messages[number] = self._probe(number)
        before, probe, after = self._render(messages).partition(PROBE)
        if not probe:
            return None
        start = _shared(text, before)
        end = len(text) - _shared(text[start:][::-1], after[::-1])
        ending = self._render(messages[: number + 1]).partition(PROBE)[2]
        return self._after_prompt(number, start), end, end + _shared(text[end:], ending)

    def _call(self, number: int) -> Turn:
        """Finds a message with tool calls. Templates check the order of roles, so each trial keeps that valid.

        It starts where an answer in its place would, and ends as it would if it were the last message.
        """
        earlier = self._messages[:number]
        text = self._text
        later = itertools.dropwhile(lambda message: message["role"] != USER, self._messages[number + 1 :])
        start = _shared(text, self._render([*earlier, self._probe(number), *later]).partition(PROBE)[0])
        messages = self._messages.copy()
        *calls, last = messages[number]["tool_calls"]
        messages[number] = messages[number] | {"tool_calls": [*calls, chat_forms.with_mark(last, PROBE)]}
        name = _shared(text, self._render(messages))
        ending = self._render(messages[: number + 1]).partition(PROBE)[2].replace(PROBE, "")
        end = name + _shared(text[name:], ending)
        return self._after_prompt(number, start), end, end

    def _after_prompt(self, number: int, start: int) -> int:
        """A model writes all that follows its prompt, such as Qwen3's `<think>`, which is the same in every answer."""
        if not (earlier := self._messages[:number]):
            return start
        prompt = self._render(earlier, as_prompt=True)
        if len(prompt) >= start or not self._text.startswith(prompt):
            return start
        has_heading = not self._render(earlier).startswith(prompt)
        return len(prompt) if has_heading else start

    def _probe(self, number: int) -> Message:
        """An answer that is only a mark, in the form of the message with that number."""
        is_listed = isinstance(self._messages[number].get("content"), list)
        return {"role": ASSISTANT, "content": [{"type": "text", "text": PROBE}] if is_listed else PROBE}


def completed(prompt: str, completion: str, markers: TurnMarkers) -> MarkedText:
    """The tokens of `prompt` and `completion` as one text, of which the second is learnt. No template takes part."""
    return MarkedText(prompt + OPEN + completion + CLOSE, markers)


def _with_markers_as_text(messages: list[Message], render: chat_forms.Render, markers: TurnMarkers) -> list[Message]:
    """Quotes the markers that others spell. A template may itself look for one, as Qwen3's for `<tool_response>`."""
    for only_special in (False, True):
        quote = functools.partial(markers.quoted, only_special=only_special)
        quoted = [one if one["role"] in _OWNERS_ROLES else chat_messages.with_texts(one, quote) for one in messages]
        if quoted == messages:
            return messages
        with contextlib.suppress(BadRecordError):
            if markers.unquoted(render(quoted)) == render(messages):
                return quoted
    raise BadRecordError(
        "a user's or tool's message spells a special token that the chat template acts on. If that is meant, set "
        "trust_messages=true"
    )


def _shared(one: Any, other: Any) -> int:
    """The length of the start that two texts, or two lists, have in common."""
    if one[: len(other)] == other:
        return len(other)
    return bisect.bisect_left(range(len(other)), True, key=lambda last: one[: last + 1] != other[: last + 1])


def _unmarked(text: str) -> str:
    return text.replace(OPEN, "").replace(CLOSE, "")
