"""All that a worker knows about the build. It travels with every step, so it is small."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

from beam_jobs.cutting import Stretch
from beam_jobs.recipe.keys import Recipe
from beam_jobs.recipe.watched_files import WatchedFiles
from beam_jobs.source import Packer, Part, Source, Unit
from beam_jobs.sources import registry
from beam_jobs.steps.signals import Channel
from prebatch import storage, threads
from prebatch.table.keys import KeySet
from prebatch.writer import receipts
from prebatch.writer.folder import STAGING
from prebatch.writer.staging import Staging
from prebatch.writer.write_phase import Write

_MAX_DECODERS = 16
_MOST_RANGES, _MOST_RANGE_FILES, _LEAST_BYTES_FOR_RANGES = 32, 1 << 17, 16 << 20


class InputTask(NamedTuple):
    """Points at some units in the plan file. Units can list thousands of files, too many for a job graph."""

    number: int
    offset: int
    length: int
    size: int
    is_unlabelled: bool = False  # From the recipe's `unlabelled`, not from its source.
    stretch: Stretch | None = None  # Where its one unit is a file that several tasks share.
    part: Part | None = None  # What scanning has made of that. None if no record starts there.


class Addition(NamedTuple):
    """What an append's workers know of the dataset. Records with these keys are passed over, undecoded."""

    stored: list[KeySet]
    removed: list[KeySet]
    keeps_copies: bool = False  # Stored rows without keys are among the records, and `dedupe` must drop none of them.


@dataclasses.dataclass(frozen=True)
class Job:
    output: str
    keys: dict[str, Any]  # The resolved recipe.
    rows_fingerprint: str  # Of what shapes staged rows.
    fingerprint: str  # Of all that shapes the dataset. The dataset's own fingerprint follows its content instead.
    generation: str  # Names the folder of the dataset's files.
    channel: Channel
    input_bytes: int
    tasks: int
    classes: list[str] | None
    attributes: dict[str, Any]
    provenance: dict[str, Any]
    warnings: list[str]
    code: dict[str, str]  # The checksum of each plug-in, and of each file that they depend on.
    watched: WatchedFiles
    has_positional_keys: bool
    addition: Addition | None = None  # Where the rows are for a dataset that exists, and nothing is to be published.
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # The records that the input declares, by split.
    replaces: str | None = None  # The checksum of the manifest that was in the output folder at launch.

    @functools.cached_property
    def _resolved(self) -> tuple[Recipe, Source]:
        return registry.resolve(self.keys)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the resolved recipe: a plug-in's class is imported again, never pickled."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def recipe(self) -> Recipe:
        return self._resolved[0]

    @property
    def packer(self) -> Packer | None:
        return self._resolved[1].packer()

    @property
    def packs(self) -> bool:
        """An append leaves its documents whole, and packs those that the dataset lets in."""
        return bool(self.packer) and not self.addition

    @property
    def clusters(self) -> bool:
        """An append looks for near rows later, among those that are new and the stored ones together."""
        return bool(self.recipe.near_dedupe) and not self.addition

    def source(self, task: InputTask) -> Source:
        return registry.unlabelled_source(self.recipe) if task.is_unlabelled else self._resolved[1]

    def units(self, task: InputTask) -> list[Unit]:
        """What the task is to read, once the input has been scanned."""
        if not task.stretch:
            return self.planned_units(task)
        return [self.planned_units(task)[0].only(task.part)] if task.part else []

    def planned_units(self, task: InputTask) -> list[Unit]:
        """With whole files."""
        return [Unit(*unit) for unit in json.loads(storage.read(self.plan_file, task.offset, task.length))]

    def decoder_threads(self, task: InputTask) -> int:
        """As many as the task's share of the input is worth: a lone gzip stream gets every core."""
        cores = threads.cores()
        return max(min(round(2 * cores * task.size / max(self.input_bytes, 1)), cores, _MAX_DECODERS), 1)

    @property
    def staging(self) -> Staging:
        """It outlasts a failure, for any build with the same rows."""
        return Staging(storage.join(self.output, STAGING, self.rows_fingerprint))

    @property
    def piece_ranges(self) -> int:
        """Into how many files a piece divides its large rows. A small input is not worth the files."""
        if self.input_bytes < _LEAST_BYTES_FOR_RANGES:
            return 1
        return max(min(_MOST_RANGE_FILES // self.tasks, _MOST_RANGES), 1)

    @property
    def write(self) -> Write:
        """An append's shards are deleted if it fails, so it keeps its staged rows instead."""
        key = None if self.addition else receipts.name_of(self.fingerprint, self.generation, self.replaces)
        return Write(self.staging, self.output, self.generation, len(self.classes or ()), key)

    @property
    def plan_file(self) -> str:
        return storage.join(self.channel.folder, "plan.jsonl")

    @property
    def inputs_file(self) -> str:
        return storage.join(self.channel.folder, "inputs.jsonl")
