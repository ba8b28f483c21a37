"""Stage: decodes a unit and writes its rows beside the output. Finished pieces are the build's checkpoints."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Generator, Iterator
from typing import NamedTuple

from beam_jobs import ledgers, prepare
from beam_jobs.job import Job, Task
from beam_jobs.ledgers import Census, Ledger
from beam_jobs.pieces import PieceWriter
from beam_jobs.prepare import Prepared
from beam_jobs.signals import Heartbeat
from beam_jobs.stages import checks
from prebatch import storage, threads
from prebatch.errors import InputError

_MAX_DECODERS = 16


class Piece(NamedTuple):
    unit: int
    number: int
    census: Census


def stage_unit(task: Task, job: Job) -> Iterator[Piece]:
    heartbeat, before = Heartbeat(job, "stage", str(task.number), job.input_bytes), Census()

    def report(position: int, census: Census, final: bool = False) -> None:
        bad, first = before.quarantined.total() + census.quarantined.total(), before.first_bad or census.first_bad
        if problem := checks.too_many_bad(job.recipe, bad, math.inf, first):
            raise InputError(problem)
        heartbeat.beat(min(position, task.size), before.total + census.total, final=final, bad=bad, first_bad=first)

    used, is_last = 0, False
    with contextlib.ExitStack() as stack:
        groups: Iterator[Prepared] | None = None
        for number in itertools.count():
            ledger = None if groups else _finished(job, task.number, number)
            if ledger is None:
                groups = groups or stack.enter_context(contextlib.closing(_prepared(job, task, skip=used)))
                with PieceWriter(job, task.number, number) as writer:
                    is_last = True
                    for prepared in groups:
                        writer.add(prepared)
                        used += prepared.items
                        report(prepared.position, writer.census)
                        if writer.is_full:
                            is_last = False
                            break
                    ledger = writer.finish(used, is_last)
            used, before = ledger.items, Census.merged([before, ledger.census])
            yield Piece(task.number, number, ledger.census)
            if ledger.is_last:
                break
    report(task.size, Census(), final=True)


def _finished(job: Job, unit: int, number: int) -> Ledger | None:
    ledger = ledgers.read(ledgers.ledger_file(job, unit, number))
    rows = ledger and storage.stat(ledgers.rows_file(job, unit, number))
    return ledger if ledger and rows and rows.size == ledger.rows_bytes else None


def _prepared(job: Job, task: Task, skip: int) -> Generator[Prepared]:
    """A unit too large to leave to one core, such as a lone gzip stream, gets a reader and decoder threads."""
    groups = prepare.grouped(itertools.islice(prepare.items(job, task), skip, None))
    work = functools.partial(prepare.Steps(job.recipe).prepare, job.source(task))
    cores = os.cpu_count() or 1
    decoders = min(round(2 * cores * task.size / max(job.input_bytes, 1)), cores, _MAX_DECODERS)
    if decoders < 2:
        yield from map(work, groups)
    else:
        with contextlib.closing(threads.prefetched(groups, 2)) as read_ahead:
            yield from threads.mapped(work, read_ahead, decoders)
