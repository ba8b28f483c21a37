"""Background threads that end with the loop that started them."""

import collections
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_NAME = "prebatch"
_END: Any = object()


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers(ThreadPoolExecutor):
    def __init__(self, count: int) -> None:
        super().__init__(count, _NAME)

    def close(self) -> None:
        """Drops work that has not started, and waits for the rest."""
        # The garbage collector may close a loop from one of these very threads, which cannot wait for itself.
        self.shutdown(wait=not threading.current_thread().name.startswith(_NAME), cancel_futures=True)


def prefetched(items: Iterator[T], depth: int, interrupt: Callable[[], None] | None = None) -> Generator[T]:
    """Runs an iterator `depth` items ahead in a thread. `interrupt` unblocks it when the loop is left."""
    worker = Workers(1)
    try:
        ahead = collections.deque(worker.submit(next, items, _END) for _ in range(depth))
        while (item := ahead.popleft().result()) is not _END:
            ahead.append(worker.submit(next, items, _END))
            yield item
    finally:
        if interrupt:
            interrupt()
        worker.close()


def mapped(function: Callable[[T], U], items: Iterable[T], threads: int) -> Generator[U]:
    """Like `map`, in threads, taking only a few items ahead."""
    workers = Workers(threads)
    ahead: collections.deque[Future[U]] = collections.deque()
    try:
        for item in items:
            ahead.append(workers.submit(function, item))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        workers.close()
