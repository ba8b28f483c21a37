"""Keeps two builds out of one output folder."""

import contextlib
import fcntl
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator

from beam_jobs.steps import signals
from beam_jobs.steps.job import STAGING, Job
from prebatch import storage
from prebatch.errors import PrebatchError, UsageError
from prebatch.storage import FileInfo

LEASE_SECONDS = 60
_RENEWAL_SECONDS = 10


@contextlib.contextmanager
def exclusive(job: Job) -> Iterator[Callable[[], bool]]:
    """Gives a test of whether the folder is still ours. Workers that outlived an earlier launcher are stopped."""
    with contextlib.ExitStack() as stack:
        is_locked = storage.is_local(job.output) and stack.enter_context(_folder_lock(job.output))
        is_held = (lambda: True) if is_locked else stack.enter_context(_lease(job))
        for file in _of_other_runs(job, signals.GO):
            storage.remove(file.url)
        yield is_held


@contextlib.contextmanager
def _folder_lock(folder: str) -> Iterator[bool]:
    """The kernel's lock, which ends with the process however that ends. False where the file system has none."""
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise UsageError(f"--output must be a folder, but {folder} is a file.")
    is_new = not os.path.exists(folder)
    os.makedirs(folder, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        except BlockingIOError:
            is_new = False
            raise _busy(folder, "") from None
        except OSError:
            is_locked = False
        yield is_locked
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                os.rmdir(folder)  # Succeeds only if the build left nothing.
        os.close(descriptor)


@contextlib.contextmanager
def _lease(job: Job) -> Iterator[Callable[[], bool]]:
    """Each launcher writes a file and then looks for another's, so of two that start together one sees the other."""
    url, ended = storage.join(job.run_folder, "lease"), threading.Event()
    holder = json.dumps([_machine(), os.getpid()]).encode()

    def renew() -> None:
        while not ended.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError, PrebatchError):
                if storage.stat(url):
                    storage.write(url, holder)

    renewer = threading.Thread(target=renew, name="lease", daemon=True)
    renewer.start()
    try:
        storage.write(url, holder)
        mine = storage.stat(url)  # Its time is by the store's clock, like the others'.
        for other in _of_other_runs(job, "lease"):
            if mine is None or (mine.mtime_ns - other.mtime_ns < LEASE_SECONDS * 10**9 and _may_be_running(other)):
                raise _busy(job.output, f" If it was killed, its hold ends within {LEASE_SECONDS} seconds.")
            storage.remove(other.url)
        yield lambda: storage.stat(url) is not None
    finally:
        ended.set()
        renewer.join()
        with contextlib.suppress(OSError, PrebatchError):
            storage.remove(url)
            storage.remove_empty_folders(storage.join(job.output, STAGING))


def _of_other_runs(job: Job, name: str) -> list[FileInfo]:
    files = storage.walk(storage.join(job.output, STAGING), depth=2)
    return [file for file in files if storage.name(file.url) == name and storage.parent(file.url) != job.run_folder]


def _may_be_running(lease: FileInfo) -> bool:
    try:
        machine, process = json.loads(storage.read(lease.url))
        if machine == _machine():
            os.kill(process, 0)  # Signal 0 only asks whether it exists.
    except (FileNotFoundError, ProcessLookupError):
        return False
    except (PermissionError, ValueError):
        pass
    return True


def _machine() -> str:
    """Containers can share a host name, but process numbers mean nothing across their namespaces."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.exists(namespace) else ''}"


def _busy(output: str, more: str) -> PrebatchError:
    return PrebatchError(f"Another build is writing to {output}. Wait for it, or choose another --output.{more}")
