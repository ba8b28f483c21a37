"""Starts a library's programs in the right environment, and talks to its server."""

import json
import os
import pathlib
import subprocess
import sys
from typing import Any, NamedTuple

REPOSITORY = pathlib.Path(__file__).parents[2]
PEERS_PYTHON = REPOSITORY / ".cache" / "peers" / "bin" / "python"


class Unavailable(Exception):
    """A library is not installed, or failed. The results say so in its place."""


class Library(NamedTuple):
    name: str
    module: str
    is_apart: bool  # Whether it lives in the peers' environment.

    def python(self, peers_python: pathlib.Path) -> str:
        if self.is_apart and not peers_python.exists():
            raise Unavailable("not installed (the peers have no environment; `make bench` creates it)")
        return str(peers_python) if self.is_apart else sys.executable


def environment(scratch: pathlib.Path) -> dict[str, str]:
    """Keeps the libraries off the network, and their temporary files in `scratch`."""
    return {
        "PYTHONPATH": str(REPOSITORY),
        "TMPDIR": str(scratch),
        "DATA_OPTIMIZER_CACHE_FOLDER": str(scratch / "litdata-chunks"),
        "DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(scratch / "litdata-data"),
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(scratch / "huggingface"),
        "NO_GCE_CHECK": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "OMP_WAIT_POLICY": "passive",  # Or idle OpenMP threads would spin, and count against a peer.
    }


class Server:
    def __init__(self, library: Library, peers_python: pathlib.Path, scratch: pathlib.Path, log: pathlib.Path) -> None:
        command = [library.python(peers_python), "-m", "benchmarks.peers.server", library.module]
        self._log = log
        with log.open("a") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self._process = subprocess.Popen(command, env=os.environ | environment(scratch), text=True, **pipes)

    def reply(self) -> dict[str, Any]:
        """The first describes the library."""
        line = self._process.stdout.readline()
        answer = json.loads(line) if line else {"error": f"failed (its server ended; see {self._log.name})"}
        if "error" in answer:
            raise Unavailable(answer["error"])
        return answer

    def ask(self, trial: str, folder: pathlib.Path, **arguments: Any) -> dict[str, Any]:
        if self._process.poll() is None:
            print(
                json.dumps({"trial": trial, "folder": str(folder), **arguments}), file=self._process.stdin, flush=True
            )
        return self.reply()

    def close(self) -> None:
        self._process.communicate()
