"""From ops as a user writes them to checked steps."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from prebatch.errors import UsageError, unknown
from prebatch.format.columns import DEFAULT_ROLES
from prebatch.format.roles import checked
from prebatch.ops.functions import EachExample, Function
from prebatch.ops.grammar import MAX_OPS, Call, parse
from prebatch.ops.names import DIALECTS
from prebatch.ops.ranges import PixelRange
from prebatch.ops.s4l import MAX_VIEWS
from prebatch.ops.steps import Step, bind
from prebatch.ops.warp import check_boxes

# One string, or a list of strings and functions.
OpList = str | Sequence[str | Function]


def steps_of(call: Call, position: int, dialect: str, other_names: Iterable[str] = ()) -> list[Step]:
    table = DIALECTS[dialect]
    if call.name not in table:
        raise unknown("op", call.name, [*table, *other_names])
    return bind(call, position, table[call.name])


def online_steps(ops: OpList, dialect: str) -> list[Step]:
    if dialect not in DIALECTS:
        raise unknown("dialect", dialect, DIALECTS)
    steps: list[Step] = []
    for position, call in enumerate(_calls(ops)):
        if isinstance(call, Call):
            steps += steps_of(call, position, dialect)
        else:
            steps.append(Step(EachExample(call), getattr(call, "__name__", type(call).__name__), position, 0))
    check_boxes(steps)
    views = math.prod(step.op.views for step in steps)
    if views > MAX_VIEWS:
        raise UsageError(f"The ops stack {views:,} views of each image; the limit is {MAX_VIEWS:,}.")
    return _with_ranges(steps)


def refuse_repeats(steps: Sequence[Step], preprocess: str, own_ops: Collection[str], dialect: str) -> None:
    """Raises if the build's `preprocess` has already run an op that must run only once."""
    for call in parse(preprocess):
        if call.name in own_ops or call.name not in DIALECTS[dialect]:
            continue
        for step in steps:
            if step.name == call.name and step.op.compounds(steps_of(call, 0, dialect)[0].op):
                raise UsageError(
                    f"Op {step.text!r} would run twice: the dataset's `preprocess` has {call.text!r}, so the stored "
                    "values have been through it. Give it in only one of `preprocess` and the online ops."
                )


def all_roles(roles: Mapping[str, str]) -> dict[str, str]:
    """Adds the usual names, some of which ops create."""
    return {**DEFAULT_ROLES, **checked(roles)}


def _calls(ops: OpList) -> list[Call | Function]:
    calls: list[Call | Function] = []
    for item in ops if isinstance(ops, list | tuple) else [ops]:
        if isinstance(item, str):
            calls += parse(item)
        elif callable(item):
            calls.append(item)
        else:
            raise UsageError(
                "Ops are a string, a list of strings and functions, or a dict of those for views; "
                f"got a {type(item).__name__}."
            )
        if len(calls) > MAX_OPS:
            raise UsageError(f"There are over {MAX_OPS} ops; the limit is {MAX_OPS}.")
    return calls


def _with_ranges(steps: Sequence[Step]) -> list[Step]:
    """Tells each step the range of the pixels that it gets."""
    pixels = PixelRange()
    told = []
    for step in steps:
        told.append(dataclasses.replace(step, pixels=pixels))
        with step.named():
            pixels = step.op.range_after(pixels, step.text)
    return told
