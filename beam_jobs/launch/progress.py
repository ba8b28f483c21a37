"""The launcher's view of a running job, from the workers' heartbeats."""

import collections
import contextlib
import json
from collections.abc import Callable, Container
from typing import Any

from beam_jobs.steps import signals
from beam_jobs.steps.heartbeats import SUFFIX, SUMMED
from beam_jobs.steps.signals import Channel
from prebatch import storage, threads
from prebatch.errors import PrebatchError
from prebatch.execute.progress import Progress
from prebatch.storage import FileInfo
from prebatch.writer import locks

Beat = dict[str, Any]

_ALWAYS_SHOWN = "Labelling", "Decoding", "Analysing", "Deriving", "Writing"
_READS_AT_ONCE = 16
_TASKS_NAMED = 4


class Heartbeats:
    """The latest word from each worker thread."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._files: dict[str, FileInfo] = {}
        self._diaries: dict[str, dict[str, Any]] = {}  # By thread.
        self.is_stopped = False

    def look(self) -> None:
        with storage.patient(0), contextlib.suppress(OSError, PrebatchError):  # The workers may well be fine.
            files = storage.walk(self._channel.folder, depth=1)
            self.is_stopped = signals.GO not in (storage.name(file.url) for file in files)
            news = [file for file in files if file.url.endswith(SUFFIX) and self._files.get(file.url) != file]
            urls = [file.url for file in news]
            is_local = storage.is_local(self._channel.folder)
            texts = map(storage.read, urls) if is_local else threads.mapped(storage.read, urls, _READS_AT_ONCE)
            for file, text in zip(news, texts, strict=True):
                thread = storage.name(file.url).partition(".")[0]
                diary = json.loads(text)
                self._files[file.url] = file
                if thread not in self._diaries or diary["writes"] > self._diaries[thread]["writes"]:
                    self._diaries[thread] = diary

    def by_phase(self) -> dict[str, Beat]:
        """The sums over each phase's tasks, with the phases in the order in which they began."""
        parts = [pair for diary in self._diaries.values() for pair in diary["phases"].items()]
        sums: dict[str, Beat] = {}
        bad = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
        for phase, part in sorted(parts, key=lambda pair: pair[1]["began"]):
            own = sums.setdefault(phase, {"total": part["total"], "first_bad": None, **dict.fromkeys(SUMMED, 0)})
            own["first_bad"] = own["first_bad"] or part.get("first_bad")
            bad[phase] |= collections.Counter(part["bad"])
        running = [(beat["phase"], beat) for beat in self.unfinished()]
        for phase, part in parts + running:
            for name in SUMMED:
                sums[phase][name] += part.get(name, 0)
        return {phase: own | {"bad": bad[phase].total()} for phase, own in sums.items()}

    def unfinished(self) -> list[Beat]:
        return [diary["running"] for diary in self._diaries.values() if diary["running"]]

    def give_up(self, phase: str, tasks: Container[int]) -> list[Beat]:
        """Stops counting the attempts at those tasks, whose workers are gone, and gives their last beats."""
        beats = []
        for diary in self._diaries.values():
            if (beat := diary["running"]) and beat["phase"] == phase and beat["task"] in tasks:
                beats.append(beat)
                diary["running"] = None
        return beats

    def orphaned(self) -> list[Beat]:
        """Unfinished tasks whose process, on this machine, is gone."""
        return [beat for beat in self.unfinished() if locks.has_ended(*beat["worker"])]


def busy_with(beats: list[Beat]) -> str:
    """The end of a sentence about a worker that died."""
    names = sorted({beat["what"] for beat in beats})
    more = f" or {len(names) - _TASKS_NAMED:,} others" if len(names) > _TASKS_NAMED else ""
    return f" while working on {' or '.join(names[:_TASKS_NAMED])}{more}" if names else ""


class Display:
    """Shows each phase in turn."""

    def __init__(self, is_shown: bool) -> None:
        self.progress = Progress(is_shown)
        self._begun: list[str] = []

    def show(self, by_phase: dict[str, Beat]) -> None:
        for phase, sums in by_phase.items():
            title = phase.partition(".")[0]
            if phase not in self._begun:
                self._begun.append(phase)
                self.progress.begin(title, at_once=title in _ALWAYS_SHOWN)
            if phase == self._begun[-1]:
                self.progress.show(title, sums["done"], sums["total"], sums["rows"])


Judge = Callable[[dict[str, Beat]], str | None]  # From the sums of each phase to a reason to stop.
