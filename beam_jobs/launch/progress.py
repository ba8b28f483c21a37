"""The launcher's view of a running job, from the workers' heartbeats."""

import collections
import contextlib
import json
import sys
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from beam_jobs.steps import signals
from beam_jobs.steps.signals import Channel
from prebatch import storage, threads
from prebatch.errors import PrebatchError
from prebatch.storage import FileInfo
from prebatch.writer import locks

Beat = dict[str, Any]

_FORMAT = "{desc:<9} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"
_SECONDS_BETWEEN_LOG_LINES = 10
_READS_AT_ONCE = 16
_TASKS_NAMED = 4


class Heartbeats:
    """The latest word from each task."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._files: dict[str, FileInfo] = {}
        self.beats: dict[str, Beat] = {}  # By task, in the order in which they were first seen.
        self.ended: set[str] = set()
        self.is_stopped = False

    def look(self) -> None:
        with storage.patient(0), contextlib.suppress(OSError, PrebatchError):  # The workers may well be fine.
            files = storage.walk(self._channel.folder, depth=1)
            self.is_stopped = signals.GO not in (storage.name(file.url) for file in files)
            latest: dict[str, FileInfo] = {}
            for file in sorted(files, key=lambda file: file.mtime_ns):
                if file.url.endswith(signals.HEARTBEAT_SUFFIX):
                    task = file.url.removesuffix(signals.HEARTBEAT_SUFFIX).removesuffix(f".{signals.LAST}")
                    if task not in latest or _is_last(file):
                        latest[task] = file
            news = [task for task, file in latest.items() if self._files.get(task) != file]
            urls = [latest[task].url for task in news]
            is_local = storage.is_local(self._channel.folder)
            texts = map(storage.read, urls) if is_local else threads.mapped(storage.read, urls, _READS_AT_ONCE)
            for task, text in zip(news, texts, strict=True):
                self._files[task], self.beats[task] = latest[task], json.loads(text)
                if _is_last(latest[task]):
                    self.ended.add(task)

    def by_phase(self) -> dict[str, list[Beat]]:
        found = collections.defaultdict(list)
        for beat in self.beats.values():
            found[beat["phase"]].append(beat)
        return found

    def unfinished(self) -> list[Beat]:
        return [beat for task, beat in self.beats.items() if task not in self.ended]

    def orphaned(self) -> list[Beat]:
        """Unfinished tasks whose process, on this machine, is gone."""
        return [beat for beat in self.unfinished() if locks.has_ended(*beat["worker"])]


def busy_with(beats: list[Beat]) -> str:
    """The end of a sentence about a worker that died."""
    names = sorted({beat["what"] for beat in beats})
    more = f" or {len(names) - _TASKS_NAMED:,} others" * (len(names) > _TASKS_NAMED)
    return f" while working on {' or '.join(names[:_TASKS_NAMED])}{more}" if names else ""


class Bars:
    """One progress bar for each phase, in turn."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._done: set[str] = set()
        self._bar: tuple[str, tqdm[Any]] | None = None

    def show(self, by_phase: dict[str, list[Beat]]) -> None:
        for phase, beats in by_phase.items():
            if phase in self._done:
                continue
            total, done, rows = max(beats[0]["total"], 1), *(sum(one[key] for one in beats) for key in ("done", "rows"))
            bar = self._bar[1] if self._bar and self._bar[0] == phase else self._open(phase, total)
            if rows:
                seconds = max(bar.format_dict["elapsed"], self._interval)
                bar.set_postfix_str(f"{rows:,} examples, {rows / seconds:,.0f}/s", refresh=False)
            bar.update(min(done, total) - bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._done.add(self._bar[0])
            self._bar[1].close()
            self._bar = None

    def _open(self, phase: str, total: int) -> "tqdm[Any]":
        self.close()
        title, _, is_minor = phase.partition(".")
        pause = 0 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
        options: dict[str, Any] = {"mininterval": pause, "miniters": 0, "smoothing": 0, "delay": 2 if is_minor else 0}
        self._bar = phase, tqdm(desc=title, total=total, bar_format=_FORMAT, **options)
        return self._bar[1]


Judge = Callable[[dict[str, list[Beat]]], str | None]  # From the heartbeats of each phase to a reason to stop.


def _is_last(file: FileInfo) -> bool:
    return file.url.endswith(f".{signals.LAST}{signals.HEARTBEAT_SUFFIX}")
