"""Stage: decodes a task's share of the input and writes its rows beside the output, as pieces that outlast a crash."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Generator, Iterable, Iterator

from beam_jobs.copies.entries import CANDIDATES
from beam_jobs.labels import joining
from beam_jobs.source import Record, Unit
from beam_jobs.steps import checks, cut_texts, decontaminate, dedupe, items, ledgers, prepare
from beam_jobs.steps.items import Item
from beam_jobs.steps.job import InputTask, Job
from beam_jobs.steps.ledgers import Ledger
from beam_jobs.steps.prepare import Prepared
from prebatch import threads
from prebatch.errors import InputError, PrebatchError
from prebatch.execute import Report
from prebatch.writer import cuts
from prebatch.writer.accounts import RecordCounts, Staged, Tally
from prebatch.writer.pieces import PieceWriter
from prebatch.writer.runs import ROWS, Stream


@dataclasses.dataclass(frozen=True)
class Stage:
    """From the input's tasks to `Staged`."""

    job: Job
    title = "Decoding"

    def tasks(self, planned: list[InputTask]) -> list[InputTask]:
        return planned

    def run(self, task: InputTask, report: Report) -> Staged:
        return _stage_input(task, self.job, report)

    def finish(self, planned: list[InputTask], results: Iterable[Staged]) -> Staged:
        return Staged().plus(results)


def _stage_input(task: InputTask, job: Job, report: Report) -> Staged:
    units = job.units(task)
    if not units:
        return Staged(tally=Tally(collections.Counter({(checks.TASKS_STAGED,): 1})))
    progress = _TaskWatch(job, task, report)
    report(0, what=items.name_of(units))
    done = []
    used = 0  # The task's items that ledgers account for.
    with contextlib.ExitStack() as stack:
        groups: Iterator[Prepared] | None = None  # Started at the first piece that is not there yet.
        while True:
            ledger = None if groups else ledgers.read(job.staging, task.number, used)
            if ledger is None:
                if groups is None:
                    groups = stack.enter_context(contextlib.closing(_prepared(job, task, units, used, progress)))
                ledger = _write_piece(job, task, groups, used, progress)
            used = ledger.items
            done.append(ledger.staged)
            progress.add(ledger)
            if ledger.is_last:
                total = Staged().plus(done)
                total.tally.counts[(checks.TASKS_STAGED,)] = 1
                return total


class _TaskWatch:
    """Reports on a task, and fails it as soon as it alone has too many bad records."""

    def __init__(self, job: Job, task: InputTask, report: Report) -> None:
        self._recipe = job.recipe
        self._task = task
        self._runs_plugins = bool(job.recipe.plugins)
        pseudo = job.recipe.pseudo_labels
        self._may_lose_rows = bool(job.recipe.dedupe or job.recipe.near_dedupe or (pseudo and pseudo.selects))
        self._report = report
        self._position = (0, 0)
        self._records = RecordCounts()
        self._staged = 0

    def begin(self, unit: Unit) -> None:
        """A user's code may crash the process, and then only the heartbeat can say where."""
        if self._runs_plugins:
            self._report(*self._position, what=items.name_of([unit]))

    def add(self, ledger: Ledger) -> None:
        self._records.add(ledger.staged.records)
        self._staged += sum(ledger.staged.files().values())
        if ledger.is_last:
            self.report(self._task.size, RecordCounts(), 0)

    def check_stored_batch(self, unfinished: Staged) -> None:
        """Refuses now what would be refused after all the input is decoded. Columns of fixed width alone are sure."""
        recipe = self._recipe
        if recipe.stored_batch and not self._may_lose_rows:
            for (kind, split), (spec, _) in unfinished.specs.items():
                count = min(recipe.stored_batch, self._records.kept[split] + unfinished.records.kept[split])
                row_bytes = sum(column.row_bytes for column in spec.values() if column.is_fixed_width)
                cuts.check_stored_batch(count, count * row_bytes if kind == ROWS else 0)

    def report(self, position: int, unfinished: RecordCounts, held: int) -> None:
        bad = self._records.quarantined.total() + unfinished.quarantined.total()
        first = self._records.first_bad or unfinished.first_bad
        if problem := checks.too_many_bad(self._recipe, bad, math.inf, first):
            raise InputError(problem)
        self._position = min(position, self._task.size), self._records.total + unfinished.total
        self._report(*self._position, bad=bad, first_bad=first, bytes=self._staged + held)


def _write_piece(job: Job, task: InputTask, groups: Iterator[Prepared], first: int, progress: _TaskWatch) -> Ledger:
    used = first
    values = dedupe.PieceValues()

    def add(writer: PieceWriter, prepared: Prepared) -> None:
        nonlocal used
        for split, rows, row_pointers in prepared.finished:
            writer.add_rows(Stream(ROWS, split), rows, row_pointers)
            cut_texts.count(job, split, rows, writer.staged.tally)
        for compared in prepared.values:
            values.add(*compared)
        if job.clusters:
            for candidates in prepared.candidates:
                candidates.write(writer, CANDIDATES)
        writer.staged.tally.add(prepared.tally)
        writer.add_dropped(prepared.dropped, job.recipe.seed, joining.pointer_kind(job.recipe, bool(job.packer)))
        used += prepared.items
        progress.check_stored_batch(writer.staged)
        progress.report(prepared.position, writer.staged.records, writer.size)

    with PieceWriter(job.staging, job.piece_ranges) as writer:
        writer.fill(groups, add)
        is_last = not writer.is_full
        values.write(writer)
        staged = writer.finish()
    job.watched.check()
    ledger = Ledger(used, is_last, staged)
    ledgers.write(job.staging, task.number, first, ledger)
    return ledger


def _prepared(job: Job, task: InputTask, units: list[Unit], skip: int, progress: _TaskWatch) -> Generator[Prepared]:
    """A task too large to leave to one core, such as a lone gzip stream, gets a reader and decoder threads."""
    source = job.source(task)
    decoders = job.decoder_threads(task)
    steps = prepare.Steps(job.recipe, source.json_columns(units[0]), decontaminate.grams_of(job))
    stream = items.of_units(job.recipe, source, units, task.is_unlabelled, progress.begin, job.addition)
    counted = _CountedItems(itertools.islice(steps.singly(stream), skip, None))
    groups = steps.grouped(counted)
    work = functools.partial(steps.prepare, source)
    with contextlib.ExitStack() as stack:
        if decoders < 2:
            results: Iterator[Prepared] = (work(group) for group in groups)
        else:
            read_ahead = stack.enter_context(contextlib.closing(threads.prefetched(groups, 2)))
            results = stack.enter_context(contextlib.closing(threads.mapped(work, read_ahead, decoders)))
        accounted = 0
        for prepared in results:
            accounted += len(prepared.dropped) + sum(len(finished.rows) for finished in prepared.finished)
            yield prepared
    if not counted.has_ended or accounted != counted.records:
        raise PrebatchError(f"Work on {items.name_of(units)} ended after {accounted:,} records, before its end.")


class _CountedItems:
    """Counts records as they are read, apart from all that is done with them."""

    def __init__(self, stream: Iterable[Item]) -> None:
        self._stream = stream
        self.records = 0
        self.has_ended = False

    def __iter__(self) -> Iterator[Item]:
        for item in self._stream:
            self.records += 1 if isinstance(item, Record) else len(item.table)
            yield item
        self.has_ended = True
