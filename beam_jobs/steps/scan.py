"""Scan: finds where the records of large files start, and how many come before, so that workers can share them."""

import collections
import dataclasses
from collections.abc import Iterable

from beam_jobs import cutting
from beam_jobs.source import Counted, Cutter
from beam_jobs.steps import items
from beam_jobs.steps.job import InputTask, Job
from prebatch.execute import Report
from prebatch.writer import receipts


@dataclasses.dataclass(frozen=True)
class ScanFiles:
    """From the input's tasks to the same, with a part in place of each stretch, and largest first again."""

    job: Job
    title = "Scanning"

    def tasks(self, planned: list[InputTask]) -> list[InputTask]:
        return [task for task in planned if task.stretch]

    def run(self, task: InputTask, report: Report) -> tuple[int, cutting.Scan]:
        assert task.stretch
        receipt = receipts.url_of(self.job.staging, self.title, task.number)
        if saved := receipts.read(receipt):
            start, stop, counted = saved
            return task.number, cutting.Scan(start, stop, counted and Counted(*counted))
        report(0, what=items.name_of(self.job.planned_units(task)))
        scan = cutting.scan(*self._cutter(task), task.stretch)
        receipts.write(receipt, scan)
        return task.number, scan

    def finish(self, planned: list[InputTask], results: Iterable[tuple[int, cutting.Scan]]) -> list[InputTask]:
        scans = dict(results)
        by_file = collections.defaultdict[int, list[InputTask]](list)
        for task in self.tasks(planned):
            by_file[task.offset].append(task)
        tasks = [task for task in planned if not task.stretch]
        for own in by_file.values():
            parts = cutting.parts(*self._cutter(own[0]), [scans[task.number] for task in own])
            for task, part in zip(own, parts, strict=True):
                tasks.append(task._replace(part=part, size=part.stop - part.start if part else 0))
        return sorted(tasks, key=lambda task: -task.size)

    def _cutter(self, task: InputTask) -> tuple[Cutter, int]:
        """With its file's size."""
        (unit,) = self.job.planned_units(task)
        cutter = self.job.source(task).cutter(unit)
        assert cutter
        return cutter, unit.size
