"""Takes decoded examples through a recipe's filters: one by one, or together where a filter takes a batch."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_jobs.recipe import filter_calls, plugins
from beam_jobs.source import TAKES_BATCHES, Example, Filtered, Record
from beam_jobs.steps.traits import Traits
from prebatch.errors import BadRecordError, PrebatchError, UsageError, describe
from prebatch.ops.grammar import Call
from prebatch.ops.steps import check_arguments
from prebatch.table.functions import blaming
from prebatch.writer.accounts import Dropped
from prebatch.writer.rows import Ragged


class Candidate(NamedTuple):
    """A record that nothing has dropped so far."""

    record: Record
    example: Example
    traits: Traits


Outcome = Candidate | Dropped


class Filter(NamedTuple):
    reason: str  # Under which the records that it drops are counted.
    function: Callable[..., Any]
    call: Call

    def __call__(self, given: dict[str, Any]) -> Any:
        return self.function(given, *self.call.args, **self.call.kwargs)


def loaded(entries: Sequence[str], others: Sequence[str]) -> list[Filter]:
    """A filter counts under its function's name, or under its whole entry if one of these or the `others` shares it."""
    calls = {entry: filter_calls.call_of(entry) for entry in (*entries, *others)}
    uses = collections.Counter(call.name for call in calls.values())
    filters = []
    for entry in dict.fromkeys(entries):
        call = calls[entry]
        function = plugins.load(filter_calls.path_of(entry))
        if not callable(function):
            raise UsageError(f"The filter {entry} must be a function, not a {type(function).__name__}.")
        try:
            check_arguments(call, function, skipped=1)
        except UsageError as error:
            raise UsageError(str(error).replace("Op", "Filter", 1)) from None
        filters.append(Filter(call.name if uses[call.name] == 1 else entry, function, call))
    return filters


def each(step: Callable[[Candidate], Candidate], outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    """Holds one example at a time. A step drops one by raising `Filtered` or `BadRecordError`."""
    for outcome in outcomes:
        yield outcome if isinstance(outcome, Dropped) else _guarded(step, outcome)


def applied(filters: Sequence[Filter], outcomes: Iterable[Outcome]) -> Iterable[Outcome]:
    """Each filter sees only what those before it have kept."""
    for one in filters:
        if getattr(one.function, TAKES_BATCHES, False):
            outcomes = _in_batches(one, outcomes)
        else:
            outcomes = each(functools.partial(_tested, one), outcomes)
    return outcomes


def _guarded(step: Callable[[Candidate], Candidate], candidate: Candidate) -> Outcome:
    record = candidate.record
    try:
        return step(candidate)
    except (Filtered, BadRecordError) as error:
        return Dropped(record.split, record.key, record.file, str(error), isinstance(error, BadRecordError))
    except (Exception, SystemExit) as error:
        where = f"At record {record.key} of {record.file}."
        if isinstance(error, StopIteration):  # Any loop above would take it for the end of the records.
            raise PrebatchError(f"{describe(error)} {where}") from error
        if not isinstance(error, PrebatchError) or record.key not in str(error):
            error.add_note(where)
        raise


def _tested(keeps: Filter, candidate: Candidate) -> Candidate:
    if not keeps(candidate.example):
        raise Filtered(keeps.reason)
    return candidate


def _in_batches(keeps: Filter, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    by_split = collections.defaultdict[str, list[Candidate]](list)
    for outcome in outcomes:
        if isinstance(outcome, Dropped):
            yield outcome
        else:
            by_split[outcome.record.split].append(outcome)
    for candidates in by_split.values():
        yield from _judged(keeps, candidates)


def _judged(keeps: Filter, candidates: list[Candidate]) -> list[Outcome]:
    """A batch with a bad record is tried again in halves, so that only that one is quarantined."""
    first = candidates[0].record
    try:
        with blaming(f"At record {first.key} of {first.file}, or another of its batch."):
            verdicts = np.asarray(keeps(_batch_of([candidate.example for candidate in candidates])))
    except BadRecordError as error:
        if half := len(candidates) // 2:
            return _judged(keeps, candidates[:half]) + _judged(keeps, candidates[half:])
        return [Dropped(first.split, first.key, first.file, str(error), True)]
    if verdicts.dtype != bool or verdicts.shape != (len(candidates),):
        raise UsageError(
            f"The filter {keeps.call.text} must give a bool for each of a batch's {len(candidates):,} examples, but "
            f"gave {verdicts.dtype} {list(verdicts.shape)}. Compare scores with a threshold."
        )
    return [
        one if stays else Dropped(one.record.split, one.record.key, one.record.file, keeps.reason, False)
        for one, stays in zip(candidates, verdicts.tolist(), strict=True)
    ]


def _batch_of(examples: Sequence[Example]) -> dict[str, np.ndarray]:
    """Numbers and arrays of one shape are stacked. Texts, lists and all else come as arrays of objects."""
    batch = {}
    for name in examples[0]:
        if not all(name in example for example in examples):
            continue
        values = [example[name] for example in examples]
        are_numbers = all(isinstance(value, np.ndarray | np.number | np.bool_ | int | float) for value in values)
        if are_numbers and len({np.shape(value) for value in values}) == 1:
            batch[name] = np.array(values)
        else:
            unwrapped = (value.values if isinstance(value, Ragged) else value for value in values)
            batch[name] = np.fromiter(unwrapped, object, len(values))
    return batch
