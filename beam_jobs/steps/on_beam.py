"""Runs plain functions, and the writer's phases, as Beam steps. Only descriptions of files pass between them."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsIter, PCollection

from beam_jobs.steps.signals import Channel, Heartbeat
from prebatch import storage
from prebatch.writer.census import Staged
from prebatch.writer.phases import Phase


def step(channel: Channel | None, function: Callable[..., Any], *arguments: Any) -> beam.PTransform:
    """Maps each element to `function(element, *arguments)`. Errors go to the launcher, if there is a channel."""
    return beam.Map(_run_step, channel, function, *arguments).with_output_types(Any)


def _run_step(element: Any, channel: Channel | None, function: Any, *arguments: Any) -> Any:
    with channel.working() if channel else storage.patient():
        return function(element, *arguments)


def after(work: PCollection) -> beam.PTransform:
    """Holds elements back until `work` is complete."""
    return beam.Map(lambda element, _: element, AsIter(work))


@beam.ptransform_fn
def spread(start: Any, values: list[Any]) -> PCollection:
    """Hands the values to different workers."""
    return start | beam.Create(list(enumerate(values)), reshuffle=False).with_output_types(tuple[int, Any]) | _dealt()


@beam.ptransform_fn
def spread_lists(lists: PCollection) -> PCollection:
    """Hands the items of one list to different workers."""
    return lists | beam.FlatMap(_numbered).with_output_types(tuple[int, Any]) | _dealt()


def _numbered(values: Any) -> Iterator[Any]:
    return enumerate(values)


@beam.ptransform_fn
def _dealt(numbered: PCollection) -> PCollection:
    """`Reshuffle` would lose the order, largest first."""
    return numbered | beam.GroupByKey() | beam.FlatMap(operator.itemgetter(1)).with_output_types(Any)


@beam.ptransform_fn
def collected(pieces: PCollection, channel: Channel | None) -> PCollection:
    """From any number of `Staged` to one."""
    start = pieces.pipeline | beam.Create([None], reshuffle=False)
    return start | step(channel, _collect, AsIter(pieces))


def _collect(_: None, pieces: Iterable[Staged]) -> Staged:
    return Staged().plus(pieces)


@beam.ptransform_fn
def run_phase(state: PCollection, phase: Phase, channel: Channel | None, name: str = "") -> PCollection:
    """From the one element of `state` to the next state. `name` tells apart phases with the same title."""
    tasks = state | "Plan" >> step(channel, _tasks, phase) | spread_lists()
    results = tasks | "Run" >> step(channel, _run_task, phase, channel, f"{phase.title}.{name}".rstrip("."))
    return state | "Finish" >> step(channel, _finish, phase, AsIter(results))


def _tasks(state: Any, phase: Phase) -> list[tuple[int, int, Any]]:
    tasks = phase.tasks(state)
    total = sum(task.size for task in tasks)
    return [(number, total, task) for number, task in enumerate(tasks)]


def _run_task(numbered: tuple[int, int, Any], phase: Phase, channel: Channel | None, name: str) -> Any:
    number, total, task = numbered
    if channel is None:
        return phase.run(task, lambda done: None)
    heartbeat = Heartbeat(channel, name, number, total, f"{phase.title.lower()} rows")
    result = phase.run(task, lambda done: heartbeat.beat(done, 0))
    heartbeat.beat(task.size, 0, final=True)
    return result


def _finish(state: Any, phase: Phase, results: Iterable[Any]) -> Any:
    return phase.finish(state, results)
