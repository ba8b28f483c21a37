"""Background threads that end with the loop that started them."""

import atexit
import collections
import contextlib
import contextvars
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, Self, TypeVar

from prebatch.errors import UsageError

T = TypeVar("T")
U = TypeVar("U")

_NAME = "prebatch"
_END: Any = object()
_EXIT_SECONDS = 10
_exit_deadline: list[float] = []  # Set once the program is ending.

_Task = tuple[Future[Any], contextvars.Context, Callable[..., Any], tuple[Any, ...]]


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def refuse_fork(pid: int) -> None:
    """A forked child has none of its parent's threads, and would wait for them for ever."""
    if pid != os.getpid():
        raise UsageError(
            "This loop was started before the process forked, and cannot go on in the child. Call train or eval in "
            "the child, with start_step to go on from the same place."
        )


class Workers:
    """Up to `count` threads, started as needed. Work sees the context variables of whoever submitted it.

    Python's own pool refuses work once the main thread has ended, though a training thread may go on. `interrupt`
    unblocks work that is running when they are closed.
    """

    def __init__(self, count: int, interrupt: Callable[[], None] | None = None) -> None:
        self.pid = os.getpid()
        self._count = count
        self._interrupt = interrupt
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._idle: collections.deque[None] = collections.deque()  # An item for each thread that wants a task.
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        weakref.finalize(self, self._tasks.put, None).atexit = False
        _open()[id(self)] = self

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        refuse_fork(self.pid)
        future: Future[T] = Future()
        self._tasks.put((future, contextvars.copy_context(), function, arguments))
        if self._closed.is_set():
            self._drop_tasks()
            raise CancelledError("These threads were closed.")
        try:
            self._idle.pop()
        except IndexError:
            if len(self._threads) < self._count:
                thread = threading.Thread(None, _serve, _NAME, (self._tasks, self._idle, self._closed), daemon=True)
                thread.start()
                self._threads.append(thread)
                if self._closed.is_set():  # Too late for `close` to have waited for it.
                    thread.join()
        return future

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
        return [future.result() for future in [self.submit(function, item) for item in items]]

    def close(self) -> None:
        """Drops work that has not started, and waits for the rest."""
        self._stop()
        # The garbage collector may close a loop from one of these very threads, which cannot wait for itself.
        if not threading.current_thread().name.startswith(_NAME):
            self._wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drop_tasks(self) -> None:
        """No thread may be left to take them, and the queue would keep what they hold for as long as the process."""
        with contextlib.suppress(queue.Empty):
            while True:
                if task := self._tasks.get_nowait():
                    task[0].cancel()
        self._tasks.put(None)

    def _stop(self) -> None:
        # In a forked child, interrupting would shut sockets that the parent still uses.
        if self.pid == os.getpid() and not self._closed.is_set():
            self._closed.set()
            self._tasks.put(None)
            if self._interrupt:
                self._interrupt()

    def _wait(self) -> None:
        threads = self._threads
        self._threads = []
        if self.pid == os.getpid():
            for thread in threads:
                thread.join(max(_exit_deadline[0] - time.monotonic(), 0) if _exit_deadline else None)


@functools.cache
def _open() -> weakref.WeakValueDictionary[int, Workers]:
    """First called after a `weakref.finalize`, so that at exit we stop before finalizers close sockets under us."""
    atexit.register(_close_all)
    return weakref.WeakValueDictionary()


def _close_all() -> None:
    """Runs once all of the program's own threads have ended. Ours must not be inside Arrow when Python shuts down."""
    referred = [reference() for reference in _open().valuerefs()]
    everyone = [workers for workers in referred if workers]
    _exit_deadline.append(time.monotonic() + _EXIT_SECONDS)
    for workers in everyone:
        workers._stop()
    for workers in everyone:
        workers._wait()


def _serve(tasks: "queue.SimpleQueue[_Task | None]", idle: collections.deque[None], closed: threading.Event) -> None:
    while task := tasks.get():
        if closed.is_set():
            task[0].cancel()
        elif task[0].set_running_or_notify_cancel():
            _run(*task)
        del task
        if tasks.empty():
            idle.append(None)
    tasks.put(None)  # For the next thread.


def _run(future: Future[T], context: contextvars.Context, function: Callable[..., T], arguments: Any) -> None:
    try:
        try:
            future.set_result(context.run(function, *arguments))
        except StopIteration as error:  # Raised again in the caller, it could pass for the end of a stream.
            raise RuntimeError("A function raised StopIteration, as `next` does on nothing.") from error
    except BaseException as error:
        future.set_exception(error)
        del future  # The error's traceback holds this frame.


def prefetched(items: Iterator[T], depth: int, interrupt: Callable[[], None] | None = None) -> Generator[T]:
    """Runs an iterator `depth` items ahead in a thread. `interrupt` unblocks it when the loop is left."""
    context = contextvars.copy_context()  # One for all items, since a generator may hold a variable between them.
    with Workers(1, interrupt) as worker:
        ahead = collections.deque(worker.submit(context.run, next, items, _END) for _ in range(depth))
        while (item := ahead.popleft().result()) is not _END:
            ahead.append(worker.submit(context.run, next, items, _END))
            yield item
            del item  # Its memory may serve the next one.
            refuse_fork(worker.pid)


def mapped(function: Callable[[T], U], items: Iterable[T], threads: int) -> Generator[U]:
    """Like `map`, in threads, taking only a few items ahead."""
    ahead: collections.deque[Future[U]] = collections.deque()
    with Workers(threads) as workers:
        for item in items:
            ahead.append(workers.submit(function, item))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            refuse_fork(workers.pid)
            yield ahead.popleft().result()
