"""What all parts of one `python -m benchmarks` run share."""

import dataclasses
import os
import pathlib
import sys
import time


@dataclasses.dataclass(frozen=True)
class Run:
    photos: pathlib.Path
    peers_python: pathlib.Path
    scratch: pathlib.Path
    log: pathlib.Path  # What the libraries print.
    started: float = dataclasses.field(default_factory=time.monotonic)

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self.started:4.0f} s  {text}", file=sys.stderr, flush=True)

    def settle(self) -> None:
        """So that no measurement pays for the writes before it."""
        os.sync()
