"""The launcher's view of a running job: progress bars, a warning of a full disk, a stop on too many bad records."""

import contextlib
import json
import sys
import threading
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from beam_jobs.launch import estimate
from beam_jobs.steps import checks, signals
from beam_jobs.steps.job import Job
from prebatch import storage
from prebatch.errors import PrebatchError
from prebatch.storage import FileInfo

_PHASES = {"predict": "Labelling", "stage": "Decoding", "analyse": "Analysing", "write": "Writing"}
_FORMAT = "{desc:<9} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"
_SECONDS_BETWEEN_LOG_LINES = 10
_ROWS_TO_JUDGE_BY = 32


@contextlib.contextmanager
def watching(job: Job, show: bool) -> Iterator[None]:
    watcher, finished = _Watcher(job, show), threading.Event()

    def watch() -> None:
        while not finished.wait(signals.interval(job)):
            watcher.look()

    thread = threading.Thread(target=watch, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        watcher.look()
        watcher.close()


class _Watcher:
    def __init__(self, job: Job, show: bool) -> None:
        self._job, self._show = job, show
        self._seen: dict[str, tuple[FileInfo, dict[str, Any]]] = {}
        self._phase = 0
        self._has_warned = False
        self._bar: tqdm[Any] | None = None

    def look(self) -> None:
        with contextlib.suppress(OSError, PrebatchError):  # Progress is not worth failing a build for.
            for file in storage.walk(self._job.run_folder):
                if file.url.endswith(signals.HEARTBEAT_SUFFIX) and self._seen.get(file.url, [None])[0] != file:
                    self._seen[file.url] = file, json.loads(storage.read(file.url))
        for number, phase in list(enumerate(_PHASES))[self._phase :]:
            if beats := [beat for _, beat in self._seen.values() if beat["phase"] == phase]:
                if number > self._phase:
                    self.close()
                self._phase = number
                self._update(_PHASES[phase], beats)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _update(self, title: str, beats: list[dict[str, Any]]) -> None:
        total = max(beats[0]["total"], 1)
        done, rows, bad, staged = (sum(beat.get(key, 0) for beat in beats) for key in ("done", "rows", "bad", "bytes"))
        if bad:
            # Until all is read, the number of records is a guess; doubling it keeps a borderline build going.
            at_most = 2 * rows * total // done if done * 50 > total else sys.maxsize
            first = next(beat["first_bad"] for beat in beats if beat.get("bad"))
            if problem := checks.too_many_bad(self._job.recipe, bad, at_most, first):
                signals.stop(self._job, problem)
        # The rest of staging is still to be written, and then all of it again as shards.
        is_telling = self._show and staged and done and rows >= _ROWS_TO_JUDGE_BY and not self._has_warned
        if is_telling and (warning := estimate.disk_shortage(self._job.output, 2 * staged * total / done - staged)):
            tqdm.write(f"WARNING: {warning}", sys.stderr)
            self._has_warned = True
        if self._show:
            if self._bar is None:
                pause = 0 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
                self._bar = tqdm(
                    desc=title, total=total, bar_format=_FORMAT, mininterval=pause, miniters=0, smoothing=0
                )
            seconds = max(self._bar.format_dict["elapsed"], signals.interval(self._job))
            self._bar.set_postfix_str(f"{rows:,} examples, {rows / seconds:,.0f}/s", refresh=False)
            self._bar.update(min(done, total) - self._bar.n)
