"""Stages what is known of keys elsewhere: lists and predictions. By their hashes, they meet their rows in a join."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from beam_jobs.formats import keylists
from beam_jobs.labels import joining, prediction_tables
from beam_jobs.recipe.keys import Recipe
from beam_jobs.steps import predict
from beam_jobs.steps.job import Job
from prebatch.execute import Report
from prebatch.table import matching
from prebatch.writer.accounts import Staged
from prebatch.writer.runs import Stream


class SideTask(NamedTuple):
    stream: str  # `joining.PREDICTIONS`, or the recipe key of a list.
    url: str
    size: int = 1


def has_any(recipe: Recipe) -> bool:
    pseudo = recipe.pseudo_labels
    return bool(pseudo and (pseudo.table or pseudo.teacher)) or any(getattr(recipe, name) for name in joining.LISTS)


@dataclasses.dataclass(frozen=True)
class StageSideKeys:
    """From `Staged` to `Staged`. It comes after the rows, which then serve a build with another table or list."""

    job: Job
    title = "Matching"

    def tasks(self, staged: Staged) -> list[SideTask]:
        recipe = self.job.recipe
        tables: list[str] = []
        if recipe.pseudo_labels and recipe.pseudo_labels.table:
            tables = [file.url for file in prediction_tables.files(recipe.pseudo_labels.table)]
        elif recipe.pseudo_labels and recipe.pseudo_labels.teacher:
            tables = [predict.part(self.job, number) for number in range(self.job.tasks)]
        lists = [SideTask(name, getattr(recipe, name)) for name in joining.LISTS if getattr(recipe, name)]
        return [*lists, *(SideTask(joining.PREDICTIONS, url) for url in tables)]

    def run(self, task: SideTask, report: Report) -> Staged:
        recipe = self.job.recipe
        if task.stream == joining.PREDICTIONS and recipe.pseudo_labels:
            entries = prediction_tables.entries(task.url, recipe.pseudo_labels, self.job.classes, recipe.seed)
        else:
            entries = matching.listed(keylists.read_keys(task.url), recipe.seed)
        return matching.stage_entries(self.job.staging, Stream(task.stream), entries)

    def finish(self, staged: Staged, results: Iterable[Staged]) -> Staged:
        return staged.plus(results)
