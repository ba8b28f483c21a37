"""Stage: decodes a unit and writes its rows beside the output. Finished pieces are the build's checkpoints."""

import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Iterator
from typing import NamedTuple

from beam_jobs.steps import checks, ledgers, prepare
from beam_jobs.steps.job import Job, Task
from beam_jobs.steps.ledgers import Census, Ledger
from beam_jobs.steps.pieces import PieceWriter
from beam_jobs.steps.prepare import Prepared
from beam_jobs.steps.signals import Heartbeat
from prebatch import storage, threads
from prebatch.errors import InputError


class Piece(NamedTuple):
    unit: int
    number: int
    census: Census


def stage_unit(task: Task, job: Job) -> Iterator[Piece]:
    progress, used = _Progress(job, task), 0
    with contextlib.ExitStack() as stack:
        groups: Iterator[Prepared] | None = None  # Started at the first piece that is not there yet.
        for number in itertools.count():
            ledger = None if groups else _finished(job, task.number, number)
            if ledger is None:
                groups = groups or stack.enter_context(contextlib.closing(_prepared(job, task, skip=used)))
                ledger = _write_piece(PieceWriter(job, task.number, number), groups, used, progress)
            used = ledger.items
            progress.add(ledger, task.size if ledger.is_last else None)
            yield Piece(task.number, number, ledger.census)
            if ledger.is_last:
                return


class _Progress:
    """Reports on a unit, and fails it as soon as it alone has too many bad records."""

    def __init__(self, job: Job, task: Task) -> None:
        self._job, self._task = job, task
        self._heartbeat = Heartbeat(job, "stage", str(task.number), job.input_bytes)
        self._census, self._staged = Census(), 0

    def add(self, ledger: Ledger, position: int | None) -> None:
        self._census = Census.merged([self._census, ledger.census])
        self._staged += ledger.rows_bytes
        if position is not None:
            self.report(position, Census(), 0, final=True)

    def report(self, position: int, unfinished: Census, spooled: int, final: bool = False) -> None:
        bad = self._census.quarantined.total() + unfinished.quarantined.total()
        first = self._census.first_bad or unfinished.first_bad
        if problem := checks.too_many_bad(self._job.recipe, bad, math.inf, first):
            raise InputError(problem)
        done, rows = min(position, self._task.size), self._census.total + unfinished.total
        self._heartbeat.beat(done, rows, final=final, bad=bad, first_bad=first, bytes=self._staged + spooled)


def _write_piece(writer: PieceWriter, groups: Iterator[Prepared], used: int, progress: _Progress) -> Ledger:
    with writer:
        for prepared in groups:
            writer.add(prepared)
            used += prepared.items
            progress.report(prepared.position, writer.census, writer.size)
            if writer.is_full:
                return writer.finish(used, is_last=False)
        return writer.finish(used, is_last=True)


def _finished(job: Job, unit: int, number: int) -> Ledger | None:
    ledger = ledgers.read(ledgers.ledger_file(job, unit, number))
    rows = ledger and storage.stat(ledgers.rows_file(job, unit, number))
    return ledger if ledger and rows and rows.size == ledger.rows_bytes else None


def _prepared(job: Job, task: Task, skip: int) -> Generator[Prepared]:
    """A unit too large to leave to one core, such as a lone gzip stream, gets a reader and decoder threads."""
    groups = prepare.grouped(itertools.islice(prepare.items(job, task), skip, None))
    work = functools.partial(prepare.Steps(job.recipe).prepare, job.source(task))
    decoders = prepare.decoder_threads(job, task)
    if decoders < 2:
        yield from map(work, groups)
    else:
        with contextlib.closing(threads.prefetched(groups, 2)) as read_ahead:
            yield from threads.mapped(work, read_ahead, decoders)
