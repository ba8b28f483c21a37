"""Chat templates: the Jinja programs that write a conversation as text, run in a sandbox."""

import datetime
import json
from collections.abc import Callable, Mapping, Sized
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from prebatch.errors import BadRecordError, UsageError

CLOCK = "strftime_now"  # The function from which `transformers` lets a template have the date.
MAX_CHARACTERS = 64 << 20
_MAX_STEPS = 5_000_000  # Of all `range`s for one conversation.
_MAX_BITS = 1 << 12

# Unicode keeps these for a program's inner use. The first two stand around what `{% generation %}` wrote, and the
# third shows where a template puts a value.
OPEN, CLOSE, PROBE = "\ufdd0", "\ufdd1", "\ufdd2"

Message = dict[str, Any]


class _Generation(jinja2.ext.Extension):
    """`{% generation %}`, with which a template itself marks what the assistant wrote."""

    tags = {"generation"}

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("marked"), [], [], body, lineno=line)

    def marked(self, caller: Callable[[], str]) -> str:
        return OPEN + caller() + CLOSE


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
    """The Jinja program `source`. `variables` are its values for all conversations, such as `eos_token`.

    >>> Template("{{ messages[0].content + eos_token }}", {"eos_token": "."}).render([{"content": "Hi"}])
    'Hi.'
    """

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
        self.source = source
        self._variables = {"documents": None, "tools": None, **variables}
        self._functions: dict[str, Any] = {"raise_exception": _refuse}
        if CLOCK in variables:
            self._functions[CLOCK] = _stopped_clock(variables[CLOCK])

    def render(
        self, messages: list[Message], variables: Mapping[str, Any] | None = None, *, as_prompt: bool = False
    ) -> str:
        """The text of `messages`, with `variables` of their own such as `tools`. Raises `BadRecordError`.

        With `as_prompt`, it ends where the assistant would begin to write.
        """
        steps = 0

        def counted_range(*limits: int) -> range:
            nonlocal steps
            if (steps := steps + 1 + len(range(*limits))) > _MAX_STEPS:
                raise jinja2.sandbox.SecurityError(f"it loops over {_MAX_STEPS:,} times")
            return range(*limits)

        parts = []
        size = 0
        given = {"messages": messages, "add_generation_prompt": as_prompt, "range": counted_range}
        try:
            for part in self._template.generate({**self._variables, **(variables or {}), **self._functions, **given}):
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
