"""All that a worker knows about the build. It travels with every step, so it is small."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

from beam_jobs.recipe.keys import Recipe
from beam_jobs.source import Source, Unit
from beam_jobs.sources import registry
from beam_jobs.sources.images.image_folder import UnlabelledImages
from prebatch import storage

STAGING = "_staging"


class Task(NamedTuple):
    """Points at one unit in the plan file. Units can list thousands of files, too many for a job graph."""

    number: int
    offset: int
    length: int
    size: int
    is_unlabelled: bool = False  # From the recipe's `unlabelled`, not from its source.


@dataclasses.dataclass(frozen=True)
class Job:
    output: str
    keys: dict[str, Any]  # The resolved recipe.
    rows_fingerprint: str  # Of what shapes staged rows.
    fingerprint: str  # Of what shapes the dataset.
    run: str  # Tells this launch from others.
    input_bytes: int
    units: int
    classes: list[str] | None
    attributes: dict[str, Any]
    provenance: dict[str, Any]
    warnings: list[str]
    replaces: str | None = None  # The fingerprint of the dataset that was in the output folder at launch.
    retries: bool = False  # Whether the runner tries failed work again.

    @functools.cached_property
    def _resolved(self) -> tuple[Recipe, Source]:
        return registry.resolve(self.keys)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the resolved recipe: a plug-in's class is imported again, never pickled."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def recipe(self) -> Recipe:
        return self._resolved[0]

    def source(self, task: Task) -> Source:
        return UnlabelledImages(split=self.recipe.training_splits[0]) if task.is_unlabelled else self._resolved[1]

    def unit(self, task: Task) -> Unit:
        return Unit(json.loads(storage.read(self.plan_file, task.offset, task.length)), task.size)

    @property
    def staging(self) -> str:
        return storage.join(self.output, STAGING, self.rows_fingerprint)

    @property
    def run_folder(self) -> str:
        return storage.join(self.output, STAGING, self.run)

    @property
    def plan_file(self) -> str:
        return storage.join(self.run_folder, "plan.jsonl")

    def data_path(self, name: str) -> str:
        """Where a file of the dataset goes, relative to the output."""
        return f"data/{self.fingerprint}/{name}"
