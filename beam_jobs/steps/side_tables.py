"""Stages predictions and listed keys by the hash of their key, so that they meet their rows in a join."""

from beam_jobs.formats import keylists
from beam_jobs.labels import joining, prediction_tables
from beam_jobs.labels.side_entries import listed, stage_entries
from beam_jobs.steps.job import Job
from prebatch.writer.census import Staged
from prebatch.writer.runs import Stream


def stage_predictions(url: str, job: Job) -> Staged:
    """Streams one file of a table, so that no worker ever holds it."""
    assert job.recipe.pseudo_labels
    found = prediction_tables.entries(url, job.recipe.pseudo_labels, job.classes, job.recipe.seed)
    return stage_entries(job.staging, Stream(joining.PREDICTIONS), found)


def stage_list(name: str, job: Job) -> Staged:
    return stage_entries(
        job.staging, Stream(name), listed(keylists.read_keys(getattr(job.recipe, name)), job.recipe.seed)
    )
