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
from typing import TYPE_CHECKING, TypeVar

from prebatch.errors import CorruptDataError, NoDatasetError, UsageError
from prebatch.storage.failures import AccessError, OutageError, SignInError, TransientError

if TYPE_CHECKING:
    from prebatch.storage.connections import Connections

T = TypeVar("T")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 8.0
_SIGN_IN_RETRIES = 4
_SETTINGS = ("AWS_", "GOOGLE_", "CLOUDSDK_", "NO_GCE_CHECK", "STORAGE_EMULATOR_HOST", "PREBATCH_")

_counting = threading.Lock()  # Not in `Traffic`, which is pickled with a dataset.
_current: contextvars.ContextVar["Session | None"] = contextvars.ContextVar("session", default=None)
_patience = contextvars.ContextVar("patience", default=0.0)


def _unlock_in_child() -> None:
    global _counting
    _counting = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)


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
        self.environment = _environment()  # The key of the clients that these variables configure.
        self._connections: dict[int, Connections] = {}  # By process: a forked child must leave its parent's alone.

    def connections(self) -> "Connections":
        if not (own := self._connections.get(os.getpid())):
            from prebatch.storage.connections import Connections

            own = self._connections.setdefault(os.getpid(), Connections())
        if self._closed.is_set():
            raise TransientError("reading was stopped")
        return own

    def retry(self, url: str, attempt: Callable[[], T]) -> T:
        """Repeats an attempt after transient failures."""
        return Tries(self, url).run(attempt)

    def wait(self, seconds: float) -> bool:
        """Whether the session was closed meanwhile."""
        return self._closed.wait(seconds)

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
        self._closed.set()
        if own := self._connections.get(os.getpid()):
            own.close()


class Tries:
    """The tries of one request. Pauses between them grow, and differ between hosts."""

    def __init__(self, session: Session, url: str) -> None:
        self._session = session
        self._url = url
        self._count = self._refusals = 0
        self._pause = _FIRST_PAUSE
        self._since = math.inf

    def run(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                self._session.traffic.add(requests=1)
                return attempt()
            except TransientError as error:
                self.pause_after(error)

    def pause_after(self, error: TransientError) -> None:
        """Waits until the next try is due, or raises if the policy allows none."""
        policy = self._session.policy
        self._count += 1
        self._since = min(self._since, time.monotonic())
        is_patient = policy.is_default and time.monotonic() - self._since < _patience.get()
        is_spent = self._count > policy.retries and not is_patient
        if isinstance(error, SignInError):
            self._refusals += 1
            if is_spent or self._refusals > _SIGN_IN_RETRIES:
                raise AccessError(str(error)) from None
        pause = max(self._pause, min(2 * error.pause, _LONGEST_PAUSE))
        # Not the shared generator: its sequence may be seeded, and belongs to the user's program.
        if is_spent or self._session.wait(max(error.pause, pause * random.SystemRandom().uniform(0.5, 1))):
            raise OutageError(
                f"Gave up on {self._url} after {self._count} {'try' if self._count == 1 else 'tries'}: {error}. Check "
                "the address and the network, or raise PREBATCH_RETRIES or PREBATCH_TIMEOUT."
            ) from None
        self._session.traffic.add(retries=1)
        self._pause = min(2 * pause, _LONGEST_PAUSE)


@contextlib.contextmanager
def patient(seconds: float) -> Iterator[None]:
    before = _patience.get()
    _patience.set(seconds)
    try:
        yield
    finally:
        _patience.set(before)  # Not by token: a generator may be closed from another thread.


def patience() -> float:
    return _patience.get()


def current() -> Session:
    return _current.get() or _shared(Policy.of(), _environment())


@functools.cache
def _shared(policy: Policy, environment: tuple[tuple[str, str], ...]) -> Session:
    return Session(policy)


def _environment() -> tuple[tuple[str, str], ...]:
    return tuple((name, os.environ.get(name, "")) for name in os.environ if name.startswith(_SETTINGS))
