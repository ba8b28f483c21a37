"""A recipe's `preprocess` string, run on one example at a time."""

import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from prebatch.errors import BadRecordError, UsageError
from prebatch.format.objects import BOX_MASKS, kind_of, roles_of
from prebatch.ops import object_lists, objects
from prebatch.ops.backends import NUMPY
from prebatch.ops.base import Batch, Context, DoesNotFitError, Op
from prebatch.ops.canvas import ROLES, Canvas
from prebatch.ops.geometry import RandomCrop, Resize
from prebatch.ops.grammar import Call, parse
from prebatch.ops.program import all_roles, steps_of
from prebatch.ops.steps import Step, check_arguments
from prebatch.ops.warp import group, run_group
from prebatch.writer.rows import Ragged
from transforms.kernels import resample_stored

Plugin = Callable[..., dict[str, Any]]


class Preprocess:
    """Checks the string when made. Calls keep no state, so threads can share one."""

    def __init__(
        self,
        spec: str,
        *,
        dialect: str,
        roles: Mapping[str, str],
        plugins: Mapping[str, Plugin] = types.MappingProxyType({}),
    ) -> None:
        calls = parse(spec)
        steps = []
        for position, call in enumerate(calls):
            if call.name in plugins:
                check_arguments(call, plugins[call.name], skipped=1)
                steps.append(Step(_PluginOp(plugins[call.name], call), call.text, position, 0))
            else:
                steps += _storable(steps_of(call, position, dialect, plugins))
        self._is_blank = not calls
        self._roles = all_roles(roles)
        self._groups = group(steps)
        geometry = [step.op for step in steps if step.op.geometric]
        self._changes_geometry = bool(geometry)
        # Whether stored images are whole photos, squeezed.
        self.keeps_whole_image = bool(geometry) and all(isinstance(op, Resize) for op in geometry)

    def __bool__(self) -> bool:
        return not self._is_blank

    def __call__(self, example: dict[str, Any]) -> dict[str, Any]:
        context = Context(NUMPY, (), self._roles, {}, keeps_types=True)
        result = dict(example)
        size = None
        try:
            for run in self._groups:
                # A plug-in may be what makes the image.
                if self._changes_geometry and size is None and (names := context.columns(result, *ROLES)):
                    first = result[names[0]]
                    if isinstance(first, np.ndarray):
                        size = Canvas.of({names[0]: first}, context).size
                if not isinstance(run[0].op, _PluginOp):
                    _require_arrays(result, context, run[0])
                    context = context.seeing(result)
                if run[0].op.geometric:
                    result = _moved(run, result, context)
                else:
                    result = run_group(run, result, context, kernel=resample_stored)
        except DoesNotFitError as error:
            raise BadRecordError(str(error)) from None
        if size is not None:
            result.setdefault("height", np.int32(size[0]))
            result.setdefault("width", np.int32(size[1]))
            for name in context.columns(result, *ROLES):
                # A crop would otherwise keep the whole decoded photo alive.
                if np.ndim(result[name]):
                    result[name] = np.ascontiguousarray(result[name])
        return result


@dataclasses.dataclass(frozen=True)
class _PluginOp(Op):
    function: Plugin
    call: Call

    def __call__(self, batch: Batch, context: Context) -> Batch:
        result = self.function(dict(batch), *self.call.args, **self.call.kwargs)
        if not isinstance(result, Mapping):
            raise UsageError(f"a plug-in must return the example, a dict, not {type(result).__name__}.")
        return dict(result)


def _moved(run: list[Step], example: Batch, context: Context) -> Batch:
    """Runs geometric ops, with the example's lists of objects in the form that a batch has them in."""
    shapes = {
        name: (-1, *np.shape(value)[1:]) if isinstance(value, Ragged) else np.shape(value)
        for name, value in example.items()
        if context.roles.get(name) not in ROLES and isinstance(value, Ragged | np.ndarray | list | tuple)
    }
    context = dataclasses.replace(context, shapes=shapes, roles={**context.roles, **roles_of(shapes, context.roles)})
    names = objects.columns(example, context)
    lists = [name for name in names if isinstance(example[name], Ragged)]
    if lists:  # A codec may let masks differ in number without being `Ragged`.
        lists += [name for name in names if name not in lists and kind_of(context.roles[name]) == BOX_MASKS]
    batch = example | {name: np.asarray(example[name]) for name in names}
    batch |= {name: np.fromiter([batch[name]], object).reshape(()) for name in lists}
    with run[0].named():
        objects.check_roles(batch, context, flips=False)
        batch = object_lists.padded(batch, lists)
        objects.check_values(batch, context)
    batch = run_group(run, batch, context, kernel=resample_stored)
    with run[0].named():
        batch = object_lists.unpadded(object_lists.without_empty_boxes(batch, context), lists, context)
    return batch | {name: Ragged(batch[name][()]) for name in lists}


def _storable(steps: list[Step]) -> list[Step]:
    for step in steps:
        if step.op.random:
            fixed = " For a fixed crop, use central_crop." if isinstance(step.op, RandomCrop) else ""
            raise UsageError(
                f"Op {step.text!r} is random, and `preprocess` would freeze one draw for every epoch. "
                f"Move it to `online`.{fixed}"
            )
    for step in steps:
        if step.op.inflates or step.op.host_only:
            raise UsageError(
                f"Op {step.text!r} makes {step.op.inflates or 'features'}, which would only inflate the "
                "stored data. Move it to `online`."
            )
    return [step for step in steps if not step.op.presents]


def _require_arrays(example: Batch, context: Context, step: Step) -> None:
    for name in context.columns(example, *ROLES):
        if not isinstance(example[name], np.ndarray | np.generic | int | float):
            raise UsageError(
                f"Op {step.text!r} needs {name!r} as an array of pixels, not {type(example[name]).__name__}. "
                "Have the source decode it."
            )
