"""Keeps two writers out of one output folder."""

import contextlib
import fcntl
import json
import os
import pathlib
import socket
import threading
from collections.abc import Callable, Iterator

from prebatch import storage
from prebatch.errors import PrebatchError, UsageError
from prebatch.storage import FileInfo
from prebatch.writer.folder import STAGING

LEASE_SECONDS = 60
_RENEWAL_SECONDS = 10

_locked_descriptors: set[int] = set()
_own_leases: set[str] = set()  # Those that this process is using, by the name of their run.


def _let_go_in_child() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent is killed."""
    _own_leases.clear()
    while _locked_descriptors:
        os.close(_locked_descriptors.pop())


os.register_at_fork(after_in_child=_let_go_in_child)


class BusyError(PrebatchError):
    """Someone else is writing to the folder."""


@contextlib.contextmanager
def exclusive(output: str, run: str) -> Iterator[Callable[[], bool]]:
    """Holds the folder `output`, and gives a test of whether it is still held. Raises `BusyError` if another does.

    `run` names the caller's own folder of staging. Commands use `commits.holding`, which calls this.
    """
    with contextlib.ExitStack() as stack:
        is_locked = storage.is_local(output) and stack.enter_context(_folder_lock(output))
        if is_locked and not storage.local_only_lock(output):
            yield lambda: True
        else:
            yield stack.enter_context(_lease(output, run))


@contextlib.contextmanager
def _folder_lock(folder: str) -> Iterator[bool]:
    """The kernel's lock, which ends with the process however that ends. False where the file system has none."""
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise UsageError(f"The output must be a folder, but {folder} is a file.")
    is_new = not os.path.exists(folder)
    os.makedirs(folder, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    process = os.getpid()
    _locked_descriptors.add(descriptor)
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
        if os.getpid() == process:
            if is_new:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)  # Succeeds only if the build left nothing.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # Also for a child that C code forked.
            _locked_descriptors.remove(descriptor)
            os.close(descriptor)


@contextlib.contextmanager
def _lease(output: str, run: str) -> Iterator[Callable[[], bool]]:
    """Each writer leaves a file and then looks for another's, so of two that start together one sees the other."""
    url = storage.join(output, STAGING, run, "lease")
    ended = threading.Event()
    process = os.getpid()
    holder = json.dumps([machine(), process]).encode()

    def renew() -> None:
        while not ended.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError, PrebatchError):
                if lease := storage.read_tagged(url):  # One that another writer has ended must not come back.
                    storage.replace_if(url, holder, lease[1])

    renewer = threading.Thread(target=renew, name="lease", daemon=True)
    renewer.start()
    try:
        _own_leases.add(run)
        storage.replace_if(url, holder, None)  # A store that ignores conditions is refused here, before any work.
        mine = storage.stat(url)  # Its time is by the store's clock, like the others'.
        for other in of_other_runs(output, run, "lease"):
            if mine is None or (mine.mtime_ns - other.mtime_ns < LEASE_SECONDS * 10**9 and _may_be_running(other)):
                raise _busy(output, f" If it was killed, its hold ends within {LEASE_SECONDS} seconds.")
            storage.remove(other.url)
        yield lambda: storage.stat(url) is not None
    finally:
        if os.getpid() == process:
            _own_leases.discard(run)
            ended.set()
            renewer.join()
            with storage.patient(0), contextlib.suppress(OSError, PrebatchError):
                storage.remove(url)
                storage.remove_empty_folders(storage.join(output, STAGING))


def of_other_runs(output: str, run: str, name: str) -> list[FileInfo]:
    files = storage.walk(storage.join(output, STAGING), depth=2)
    return [file for file in files if storage.name(file.url) == name and storage.name(storage.parent(file.url)) != run]


def _may_be_running(lease: FileInfo) -> bool:
    try:
        host, process = json.loads(storage.read(lease.url))
        if (host, process) == (machine(), os.getpid()):  # As in a notebook, whose last command could not remove it.
            return storage.name(storage.parent(lease.url)) in _own_leases
        return not has_ended(host, process)
    except FileNotFoundError:
        return False
    except ValueError:
        return True


def has_ended(host: str, process: int) -> bool:
    """Known only for a process on this `machine`."""
    if host != machine():
        return False
    try:
        os.kill(process, 0)  # Signal 0 only asks whether it exists, which it does until its parent has waited for it.
        return "\nState:\tZ" in pathlib.Path(f"/proc/{process}/status").read_text(errors="replace")
    except ProcessLookupError:
        return True
    except OSError:  # It is another user's, or the system has no /proc.
        return False


def machine() -> str:
    """Containers can share a host name, but process numbers mean nothing across their namespaces."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.exists(namespace) else ''}"


def _busy(output: str, more: str) -> BusyError:
    return BusyError(f"Another build is writing to {output}. Wait for it, or choose another output.{more}")
