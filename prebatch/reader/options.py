"""The keyword options of `prebatch.open`."""

import dataclasses
import os
from typing import Any

from prebatch import storage, threads
from prebatch.errors import UsageError
from prebatch.reader import hosts
from prebatch.storage.session import Policy

READ_AHEAD_BYTES = 256 << 20
CONNECTIONS = 32
_CACHE_BYTES = 16 << 30
_MAX_DECODE_THREADS = 32  # Beyond this they queue for the GIL.


@dataclasses.dataclass(frozen=True)
class Options:
    cache_dir: str | None
    cache_bytes: int
    read_ahead_bytes: int
    connections: int
    policy: Policy
    decode_threads: int

    @classmethod
    def of(
        cls,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: float | None = None,
        read_ahead_bytes: float = READ_AHEAD_BYTES,
        connections: int = CONNECTIONS,
        retries: int | None = None,
        timeout: float | None = None,
        decode_threads: int | None = None,
    ) -> "Options":
        folder = None if cache_dir is None else storage.absolute(cache_dir)
        if folder is None and cache_bytes is not None:
            raise UsageError("cache_bytes needs a cache_dir.")
        if folder and not storage.is_local(folder):
            raise UsageError(f"cache_dir must be a folder on this machine, not {folder}.")
        if decode_threads is None:
            decode_threads = min(threads.cores(), _MAX_DECODE_THREADS)
        return cls(
            folder,
            _size("cache_bytes", _CACHE_BYTES if cache_bytes is None else cache_bytes),
            _size("read_ahead_bytes", read_ahead_bytes),
            hosts.whole_number("connections", connections, 1),
            Policy.of(retries, timeout),
            hosts.whole_number("decode_threads", decode_threads, 1),
        )


def _size(name: str, value: Any) -> int:
    """Takes 50e9 too."""
    return hosts.whole_number(name, int(value) if isinstance(value, float) and value.is_integer() else value, 1)
