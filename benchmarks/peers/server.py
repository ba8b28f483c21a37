"""Imports one reader's library, then forks for each trial: every trial starts afresh, and none pays for imports.

Requests and replies are lines of JSON.
"""

import atexit
import contextlib
import importlib
import importlib.metadata
import json
import os
import pathlib
import signal
import sys
import traceback
from types import ModuleType
from typing import Any

from benchmarks.peers import trials

_TRIAL_SECONDS = 600


def serve(module: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print.
    try:
        reader = importlib.import_module(f"benchmarks.peers.{module}")
    except ImportError as error:
        print(json.dumps({"error": f"not installed ({error})"}), file=replies)
        return
    versions = {name: importlib.metadata.version(name) for name in reader.PACKAGES}
    print(json.dumps({"versions": versions, "format": reader.FORMAT, "settings": reader.SETTINGS}), file=replies)
    for line in sys.stdin:
        print(_forked(reader, **json.loads(line)), file=replies)


def _forked(reader: ModuleType, trial: str, folder: str, **arguments: Any) -> str:
    reply = pathlib.Path(f"{folder}.reply")
    reply.write_text(json.dumps({"error": f"failed (its process crashed or hung in {trial})"}))
    if not (child := os.fork()):
        try:
            os.setpgid(0, 0)
            signal.alarm(_TRIAL_SECONDS)
            reply.write_text(json.dumps(getattr(trials, trial)(reader, pathlib.Path(folder), **arguments)))
        except Exception as error:
            traceback.print_exc()
            reply.write_text(json.dumps({"error": f"failed ({type(error).__name__}: {str(error)[:300]})"}))
        finally:
            signal.alarm(10)
            atexit._run_exitfuncs()  # Libraries free their shared memory there. A full exit would wait for threads.
            os._exit(0)
    try:
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)  # Workers that the trial left.
        os.waitpid(child, 0)
    return reply.read_text()


if __name__ == "__main__":
    serve(sys.argv[1])
