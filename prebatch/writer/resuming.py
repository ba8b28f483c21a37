"""Lets a later attempt go on where one ended, and deletes the staged files that have been used up.

Each task leaves a receipt with its result, and each phase a snapshot of the `Staged` that it ends with. A phase with
other results or another state is simply run again. An attempt starts from the last snapshot whose files are all there.

A phase with `rewrites_rows = True` has its input deleted as soon as its snapshot is written. What others have used up
is small, and stays until the last step, since a command that fails there is often run again under other rules.
"""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from prebatch import storage
from prebatch.execute import Phase, Report, Step
from prebatch.writer import receipts
from prebatch.writer.accounts import Staged
from prebatch.writer.staging import LostFileError, Staging

T = TypeVar("T")


class _Reached(NamedTuple):
    steps: int  # How many are done.
    state: Any
    token: str = ""  # Names the state, and so the receipts of its tasks. Empty at the start.
    spent: Sequence[int] = ()  # Files that no later step reads.


def resumable(staging: Staging, keyed_steps: Sequence[tuple[str, Sequence[Step]]], write_key: str | None) -> list[Step]:
    """Steps that do what those in `keyed_steps` do. The first must be a phase that has checkpoints of its own.

    Args:
        staging: Where the steps keep their files.
        keyed_steps: Lists of steps, each after a fingerprint of all that shapes their results and those before.
        write_key: That of the `Write` which follows, and which deletes the rows that it has stored.
    """
    keyed = [(key, step) for key, steps in keyed_steps for step in steps]
    titles = ["" if callable(step) else step.title for _, step in keyed]
    snapshots = [receipts.url_of(staging, key, titles[: number + 1]) for number, (key, _) in enumerate(keyed)]
    wrapped: list[Step] = [
        functools.partial(_unless_done, number, step) if callable(step) else _Saved(step, number, staging, url)
        for number, ((_, step), url) in enumerate(zip(keyed, snapshots, strict=True))
    ]
    start = functools.partial(_resume, staging, snapshots, write_key)
    return [start, *wrapped, functools.partial(_delete_spent, staging)]


def once(done: Callable[[], T | None], work: Callable[[], T]) -> T:
    """Does `work` unless it is `done`. Another attempt at it may finish meanwhile, and have its input deleted."""
    if (result := done()) is not None:
        return result
    try:
        return work()
    except LostFileError:
        if (result := done()) is None:
            raise
        return result


def _resume(staging: Staging, snapshots: list[str], write_key: str | None, first_state: Any) -> _Reached:
    sizes = {file.url: file.size for file in storage.walk(staging.folder, depth=1)}
    is_being_written = write_key is not None and staging.released_url in sizes and staging.releaser() == write_key
    for number, url in reversed(list(enumerate(snapshots))):
        if url in sizes and (saved := receipts.read(url)):
            staged = receipts.staged_from_json(saved["staged"])
            if is_being_written or all(sizes.get(staging.url(file), 0) >= end for file, end in staged.files().items()):
                return _Reached(number + 1, staged, saved["token"], saved["spent"])
    return _Reached(0, first_state)


def _unless_done(number: int, function: Callable[[Any], Any], reached: _Reached) -> _Reached:
    return reached if reached.steps > number else reached._replace(steps=number + 1, state=function(reached.state))


def _delete_spent(staging: Staging, reached: _Reached) -> Any:
    staging.remove(reached.spent)
    return reached.state


class _SavedTask(NamedTuple):
    task: Any
    receipt: str | None
    size: int


@dataclasses.dataclass(frozen=True)
class _Saved:
    phase: Phase
    number: int
    staging: Staging
    snapshot: str

    @property
    def title(self) -> str:
        return self.phase.title

    @property
    def runs_model(self) -> bool:
        return getattr(self.phase, "runs_model", False)

    def tasks(self, reached: _Reached) -> list[_SavedTask]:
        if reached.steps > self.number:
            return []

        def receipt(number: int) -> str | None:
            name = storage.name(self.snapshot)
            return receipts.url_of(self.staging, name, reached.token, number) if reached.token else None

        return [_SavedTask(task, receipt(n), task.size) for n, task in enumerate(self.phase.tasks(reached.state))]

    def run(self, task: _SavedTask, report: Report) -> Any:
        def work() -> Any:
            result = self.phase.run(task.task, report)
            if task.receipt and isinstance(result, Staged):
                receipts.write(task.receipt, receipts.staged_to_json(result))
            return result

        return once(functools.partial(self._result, task.receipt), work)

    def finish(self, reached: _Reached, results: Iterable[Any]) -> _Reached:
        if reached.steps > self.number:
            return reached
        had_tasks = False

        def noted() -> Iterator[Any]:
            nonlocal had_tasks
            for result in results:
                had_tasks = True
                yield result

        state = self.phase.finish(reached.state, noted())
        after = reached._replace(steps=self.number + 1, state=state)
        if not had_tasks:
            return after
        after = after._replace(token=uuid.uuid4().hex)
        if not isinstance(state, Staged):
            return after
        used_up = reached.state.files().keys() - state.files().keys() if isinstance(reached.state, Staged) else set()
        is_deleted_now = getattr(self.phase, "rewrites_rows", False)
        staged = receipts.staged_to_json(state)
        spent = [*reached.spent, *(() if is_deleted_now else used_up)]
        token = receipts.name_of(staged)
        receipts.write(self.snapshot, {"staged": staged, "token": token, "spent": spent})
        if is_deleted_now:
            self.staging.remove(used_up)
        return after._replace(token=token, spent=spent)

    def _result(self, receipt: str | None) -> Staged | None:
        if not (receipt and (saved := receipts.read(receipt))):
            return None
        staged = receipts.staged_from_json(saved)
        own = {run.file: run.end for runs in staged.runs.values() for run in runs}
        return staged if self.staging.has(own) else None
