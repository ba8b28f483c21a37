"""The build behind `append`. It can pass over stored keys, and hands its manifest to the launcher."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from beam_jobs.changes import record as records
from beam_jobs.changes.files import Files
from beam_jobs.changes.record import FACTS, TWIN
from beam_jobs.recipe.keys import HELD_OUT
from beam_jobs.source import Record, Rows, Source, Unit
from beam_jobs.steps.job import Job, Task
from prebatch import storage
from prebatch.format import manifest as manifests
from prebatch.format.manifest import Manifest
from prebatch.writer import pointers

_BLOCK_ROWS = 4096
_BLOCKS_HELD = 2048  # 170 MB, for 8 million rows.


class Known(NamedTuple):
    """The keys of one stock, as its file of sorted hashes."""

    source: str
    url: str
    fences: np.ndarray  # The first hash of each block.

    def has(self, wanted: np.ndarray) -> np.ndarray:
        found = np.zeros(len(wanted), bool)
        blocks = np.searchsorted(self.fences, wanted["hash"], "right") - 1
        for block in np.unique(blocks[blocks >= 0]).tolist():
            within = np.flatnonzero(blocks == block)
            found[within[pointers.find(_block(self.url, block), wanted[within])[1]]] = True
        return found


@functools.lru_cache(_BLOCKS_HELD)
def _block(url: str, number: int) -> np.ndarray:
    size = _BLOCK_ROWS * FACTS.itemsize
    return np.frombuffer(storage.read(url, number * size, size), FACTS)


def known_keys(files: Files, record: records.Record) -> list[Known]:
    """Removed rows are among them, so that they do not come back."""

    def of(source: str, path: str) -> Known:
        fences = [chunk["hash"][::_BLOCK_ROWS].copy() for chunk in files.entries(path, FACTS)]
        return Known(source, storage.join(files.root, path), np.concatenate(fences))

    stored = dict.fromkeys((one.source, one.facts) for one in record.stocks if one.role != TWIN)
    return [of(*pair) for pair in (*stored, *record.gone.items())]


@dataclasses.dataclass(frozen=True)
class AppendJob(Job):
    known: list[Known] = dataclasses.field(default_factory=list)

    @property
    def result(self) -> str:
        return storage.join(self.channel.folder, "built.json")

    @property
    def may_lack_rows(self) -> bool:
        return True

    def publish(self, manifest: Manifest) -> Manifest:
        storage.write(self.result, manifests.to_bytes(manifest))
        return manifest

    def source(self, task: Task) -> Source:
        source = super().source(task)
        return cast(Source, _OnlyNew(source, self)) if self.known else source


class _OnlyNew:
    """A source, less the records whose keys are stored. Those are never decoded."""

    def __init__(self, source: Source, job: AppendJob) -> None:
        self._source, self._job = source, job

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def read(self, unit: Unit) -> Iterator[Record | Rows]:
        recipe = self._job.recipe
        for item in self._source.read(unit):
            keys = [item.key] if isinstance(item, Record) else item.table["key"].combine_chunks()
            wanted, is_new = pointers.hashed(keys, recipe.seed, FACTS), np.ones(len(keys), bool)
            is_divided = recipe.holdout and item.split == recipe.training_splits[0]
            for known in self._job.known:
                if known.source == item.split or (is_divided and known.source == HELD_OUT):
                    is_new &= ~known.has(wanted)
            if is_new.any():
                yield item if isinstance(item, Record) else dataclasses.replace(item, table=item.table.filter(is_new))
