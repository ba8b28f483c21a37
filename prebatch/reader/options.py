"""The keyword options of `prebatch.open`."""

import dataclasses
from typing import Any

from prebatch import storage, threads
from prebatch.errors import UsageError
from prebatch.reader import hosts
from prebatch.storage.session import Policy

READ_AHEAD_BYTES = 256 << 20
CONNECTIONS = 32
_DEFAULTS = {"cache_bytes": 16 << 30, "read_ahead_bytes": READ_AHEAD_BYTES, "connections": CONNECTIONS}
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
    def of(cls, **keywords: Any) -> "Options":
        """Takes those of `prebatch.open`. One that is absent or None has its default."""
        given = {name: value for name, value in keywords.items() if value is not None}
        folder = storage.absolute(given["cache_dir"]) if "cache_dir" in given else None
        if folder is None and "cache_bytes" in given:
            raise UsageError("cache_bytes needs a cache_dir.")
        if folder and not storage.is_local(folder):
            raise UsageError(f"cache_dir must be a folder on this machine, not {folder}.")
        values = {**_DEFAULTS, "decode_threads": min(threads.cores(), _MAX_DECODE_THREADS), **given}
        return cls(
            folder,
            _size("cache_bytes", values["cache_bytes"]),
            _size("read_ahead_bytes", values["read_ahead_bytes"]),
            hosts.whole_number("connections", values["connections"], 1),
            Policy.of(given.get("retries"), given.get("timeout")),
            hosts.whole_number("decode_threads", values["decode_threads"], 1),
        )


def _size(name: str, value: Any) -> int:
    """Takes 50e9 too."""
    return hosts.whole_number(name, int(value) if isinstance(value, float) and value.is_integer() else value, 1)
