"""How workers and the launcher tell each other things while a job runs: through small files in staging.

Beam shows no metrics while its local runner works, and cannot stop one worker when another fails.
"""

import contextlib
import dataclasses
import functools
import os
import pathlib
from collections.abc import Iterator

import xxhash

from beam_jobs.steps import versions
from prebatch import storage
from prebatch.errors import PrebatchError, UsageError, describe

GO = "go"

_PACKAGES = "prebatch", "transforms", "beam_jobs"
_FORWARDED = "PREBATCH_RETRIES", "PREBATCH_TIMEOUT", "PREBATCH_BILLING_PROJECT", "PREBATCH_REQUESTER_PAYS"


class Stopped(Exception):
    """The job is being stopped for a reason that is reported elsewhere."""


@functools.cache
def code_version() -> str:
    """A checksum of prebatch's own code, which changes whenever a version number should have."""
    root = pathlib.Path(__file__).parents[2]
    digest = xxhash.xxh3_64()
    for file in sorted(file for package in _PACKAGES for file in (root / package).rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _forwarded() -> dict[str, str]:
    return {name: os.environ[name] for name in _FORWARDED if name in os.environ}


@dataclasses.dataclass(frozen=True)
class Channel:
    """The launcher makes it, and it travels with every step."""

    folder: str  # This launch's own, in staging.
    retries: bool = False  # Whether the runner tries failed work again.
    code: str = dataclasses.field(default_factory=code_version)
    libraries: dict[str, str] = dataclasses.field(default_factory=versions.releases)
    environment: dict[str, str] = dataclasses.field(default_factory=_forwarded)

    @property
    def interval(self) -> float:
        """Seconds between a task's heartbeats. GCS takes one write a second to a name."""
        return 0.25 if storage.is_local(self.folder) else 5.0

    def start(self) -> None:
        """Workers go on for as long as this file exists."""
        storage.write(storage.join(self.folder, GO), b"")

    def is_on(self) -> bool:
        """A store that does not answer is no reason to stop."""
        with storage.patient(0), contextlib.suppress(OSError, PrebatchError):
            return storage.stat(storage.join(self.folder, GO)) is not None
        return True

    def check(self) -> None:
        if not self.is_on():
            raise Stopped

    def stop(self, reason: str | None = None) -> None:
        if reason:
            self.blame(reason)
        with storage.patient(0), contextlib.suppress(OSError, PrebatchError):
            storage.remove(storage.join(self.folder, GO))

    def blame(self, reason: str) -> None:
        """Says why the job failed, if it does. What goes wrong once it has been stopped is no cause."""
        with storage.patient(0), contextlib.suppress(OSError, PrebatchError):
            if storage.stat(storage.join(self.folder, GO)):
                storage.write(storage.join(self.folder, "failure"), reason.encode(errors="replace"))

    def failure(self) -> str | None:
        with storage.patient(0), contextlib.suppress(OSError, PrebatchError):
            return storage.read(storage.join(self.folder, "failure")).decode()
        return None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Around all that a worker does. Hands an error to the launcher, which would get it buried in the runner's."""
        os.environ.update(self.environment)
        try:
            if self.code != code_version():
                raise UsageError(
                    f"A worker runs other prebatch code ({code_version()}) than the machine that started the "
                    f"build ({self.code}). Install the same on both."
                )
            versions.check_same(self.libraries)
            with storage.patient():
                yield
            versions.check_same(self.libraries)  # The work may have loaded a framework.
        except Stopped:
            raise
        except SystemExit as error:  # It would end the worker's thread, and the runner would wait for ever.
            self.stop(f"Code that the build runs called exit({error.code!r}). {describe(error)}")
            raise Stopped from error
        except Exception as error:
            if not self.retries or (isinstance(error, PrebatchError) and not isinstance(error, OSError)):
                self.stop(describe(error))
            else:
                self.blame(describe(error))
            raise
