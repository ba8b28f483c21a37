"""Benchmarks that are programs of their own. What each prints becomes a section of the results."""

import os
import pathlib
import shlex
import subprocess
import sys
from typing import NamedTuple

from benchmarks.peers.client import REPOSITORY
from benchmarks.run import Run


class Program(NamedTuple):
    title: str
    takes_photos: bool = False
    needs_peers: bool = False  # It runs in their environment, which has PyTorch.


PROGRAMS = {
    "reader": Program("Reading, against a memory copy"),
    "sampling": Program("Choosing and weighing rows, and schedules"),
    "augment": Program("Augmenting, against bare OpenCV", takes_photos=True),
    "presets": Program("Presets, against timm, Albumentations and torchvision", takes_photos=True, needs_peers=True),
    "detection": Program("Detection, against torchvision", takes_photos=True, needs_peers=True),
    "storage_size": Program("What a stored size costs", takes_photos=True),
    "streaming": Program("Streaming"),
    "codecs": Program("Codecs", takes_photos=True),
    "build": Program("Building, against a bare pool", takes_photos=True),
    "changes": Program("Relabelling and other changes", takes_photos=True),
    "deriving": Program("Deriving columns, and changing ten million rows"),
    "tokenising": Program("Tokenising"),
    "near_dedupe": Program("Near-duplicates, against datatrove"),
    "documents": Program("Changing packed documents"),
    "writing": Program("Writing from Python"),
    "scale": Program("Builds at scale"),
}


def measure(run: Run, name: str, flags: list[str]) -> dict[str, str]:
    command = ["-m", f"benchmarks.{name}", *flags]
    shown = shlex.join(["python", *command])
    run.say(shown)
    if PROGRAMS[name].takes_photos:
        command += ["--photos", str(run.photos)]
    python = run.peers_python if PROGRAMS[name].needs_peers else pathlib.Path(sys.executable)
    if not python.exists():
        return {"command": shown, "printed": "The peers are not installed."}
    run.settle()
    with run.log.open("a") as log:
        ended = subprocess.run(
            [python, *command],
            cwd=REPOSITORY,
            env=os.environ | {"TMPDIR": str(run.scratch)},
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
    failure = {"error": f"failed (see {run.log.name})"} if ended.returncode else {}
    return {"command": shown, "printed": ended.stdout.strip("\n"), **failure}
