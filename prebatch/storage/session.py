"""Retries, timeouts and counts for requests to a store."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from prebatch.errors import CorruptDataError, NoDatasetError, PrebatchError, UsageError

if TYPE_CHECKING:
    from prebatch.storage.connections import Connections

T = TypeVar("T")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 8.0
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_SYSTEM_MODULES = ("builtins", "socket", "ssl", "http.client")

_counting = threading.Lock()  # Not in `Traffic`, which is pickled with a dataset.
_current: contextvars.ContextVar["Session | None"] = contextvars.ContextVar("session", default=None)
_patience = contextvars.ContextVar("patience", default=0.0)


class StoreError(PrebatchError, OSError):
    """A request to a store failed for good."""


class AccessError(StoreError, PermissionError):
    """A store refused our credentials, or the lack of them."""


class TransientError(Exception):
    """A failure that another try may get past."""


def error_for(url: str, status: int, detail: object, access_advice: str) -> Exception:
    """What an HTTP status means to a caller."""
    cause = f"HTTP {status} {detail}".strip()
    if status == 404:
        return FileNotFoundError(2, f"No such file or bucket ({cause})", url)
    if status == 412:
        return FileExistsError(17, "File exists", url)
    if status in (401, 403):
        return AccessError(f"Access to {url} was refused ({cause}). {access_advice}")
    return TransientError(cause) if status in _TRANSIENT_STATUSES else StoreError(f"{url}: {cause}.")


def network_error(url: str, error: BaseException) -> Exception:
    """Keeps only the system's own error under the libraries' wrappers, which are long and quote signed URLs."""
    while type(error).__module__ not in _SYSTEM_MODULES and (cause := error.__cause__ or error.__context__):
        error = cause
    if type(error).__name__ == "SSLCertVerificationError":
        return StoreError(f"Cannot trust the server of {url}: {error}. Name its authority in REQUESTS_CA_BUNDLE.")
    return TransientError(f"{type(error).__name__}: {error}")


@dataclasses.dataclass(frozen=True)
class Policy:
    retries: int = 10
    timeout: float = 10.0  # Seconds without a byte.
    is_default: bool = False  # Nobody chose `retries`, so `patient` may add to them.

    def __post_init__(self) -> None:
        if not isinstance(self.retries, int) or self.retries < 0:
            raise UsageError(f"retries must be a whole number from 0, not {self.retries!r}.")
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < math.inf:
            raise UsageError(f"timeout must be a number of seconds above 0, not {self.timeout!r}.")

    @classmethod
    def of(cls, retries: int | None = None, timeout: float | None = None) -> "Policy":
        """What is left out comes from the environment, which is how a build's workers are told."""
        is_default = retries is None and "PREBATCH_RETRIES" not in os.environ
        try:
            retries = int(os.environ.get("PREBATCH_RETRIES", cls.retries)) if retries is None else retries
            timeout = float(os.environ.get("PREBATCH_TIMEOUT", cls.timeout)) if timeout is None else timeout
        except ValueError as error:
            raise UsageError(f"PREBATCH_RETRIES and PREBATCH_TIMEOUT must be numbers: {error}.") from None
        return cls(retries, timeout, is_default)


class Traffic:
    """Counts that several threads add to."""

    def __init__(self) -> None:
        self._counts = dict.fromkeys(("bytes_fetched", "requests", "retries", "cache_hits", "cache_bytes_read"), 0)

    def add(self, **amounts: int) -> None:
        with _counting:
            for name, amount in amounts.items():
                self._counts[name] += amount

    def totals(self) -> dict[str, int]:
        return dict(self._counts)


class Session:
    """Requests that share connections, a policy and counts, and that can be stopped together."""

    def __init__(self, policy: Policy, traffic: Traffic | None = None) -> None:
        self.policy = policy
        self.traffic = traffic or Traffic()
        self._closed = threading.Event()
        self._lock = threading.RLock()  # The garbage collector may close a loop from a thread that holds it.
        self._connections: Connections | None = None

    def connections(self) -> "Connections":
        from prebatch.storage.connections import Connections

        with self._lock:
            if self._closed.is_set():
                raise TransientError("reading was stopped")
            self._connections = self._connections or Connections()
            return self._connections

    def retry(self, url: str, attempt: Callable[[], T]) -> T:
        """Repeats an attempt after transient failures, with pauses that grow and that differ between hosts."""
        tries, pause, began = 0, _FIRST_PAUSE, time.monotonic()
        while True:
            tries += 1
            try:
                self.traffic.add(requests=1)
                return attempt()
            except TransientError as error:
                is_patient = self.policy.is_default and time.monotonic() - began < _patience.get()
                is_spent = tries > self.policy.retries and not is_patient
                # Not the shared generator: its sequence may be seeded, and belongs to the user's program.
                if is_spent or self._closed.wait(pause * random.SystemRandom().uniform(0.5, 1)):
                    raise StoreError(
                        f"Gave up on {url} after {tries} {'try' if tries == 1 else 'tries'}: {error}. Check the "
                        "address and the network, or raise PREBATCH_RETRIES or PREBATCH_TIMEOUT."
                    ) from None
            self.traffic.add(retries=1)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def reread(self, read_and_check: Callable[[], T]) -> T:
        """Repeats a download that fails its check: the damage may have happened on the way."""
        for _ in range(self.policy.retries):
            try:
                return read_and_check()
            except CorruptDataError as error:
                if isinstance(error, NoDatasetError) or self._closed.is_set():
                    raise
            self.traffic.add(retries=1)
        return read_and_check()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Makes this thread's calls to `prebatch.storage` part of the session."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def close(self) -> None:
        """Makes every read in progress, and every later one, fail at once."""
        with self._lock:
            self._closed.set()
        if self._connections:
            self._connections.close()


@contextlib.contextmanager
def patient(seconds: float) -> Iterator[None]:
    before = _patience.get()
    _patience.set(seconds)
    try:
        yield
    finally:
        _patience.set(before)  # Not by token: a generator may be closed from another thread.


def current() -> Session:
    return _current.get() or _shared(os.getpid(), Policy.of())


@functools.cache
def _shared(pid: int, policy: Policy) -> Session:
    """One for each process, since a forked child must not use its parent's sockets."""
    return Session(policy)


def environment(*prefixes: str) -> tuple[Any, ...]:
    """A cache key for a client that these variables configure."""
    return os.getpid(), *((name, os.environ[name]) for name in os.environ if name.startswith(prefixes))
