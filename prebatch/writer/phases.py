"""A phase is work that any number of workers can share. Threads run it here, and `beam_jobs` runs it on Beam."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from prebatch import threads

Report = Callable[[int], None]  # Takes how much of its `size` a task has done.

_MAX_THREADS = 2  # Much of a phase holds the GIL, and each thread holds a task's rows.


class Task(Protocol):
    @property
    def size(self) -> int:
        """Its share of the phase's work, for showing progress."""


class Phase(Protocol):
    """Tasks, results and states only describe files, and are small. A task may run twice, even at once."""

    @property
    def title(self) -> str:
        """What a progress bar calls it."""

    def tasks(self, state: Any) -> list[Any]:
        """Runs in one place. Each is a `Task`, with all that `run` needs."""

    def run(self, task: Any, report: Report) -> Any:
        """Runs anywhere."""

    def finish(self, state: Any, results: Iterable[Any]) -> Any:
        """Runs in one place, on the results in any order, and gives the next state."""


def run(phase: Phase, state: Any, show: Callable[[str, int, int], None] = lambda title, done, total: None) -> Any:
    tasks: list[Task] = phase.tasks(state)
    done, total = [0] * len(tasks), sum(task.size for task in tasks)

    def one(number: int) -> Any:
        def report(amount: int) -> None:
            done[number] = amount
            show(phase.title, sum(done), total)

        result = phase.run(tasks[number], report)
        report(tasks[number].size)
        return result

    return phase.finish(state, threads.mapped(one, range(len(tasks)), min(threads.cores(), _MAX_THREADS)))
