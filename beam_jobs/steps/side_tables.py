"""Stages predictions and listed keys by the hash of their key, so that they meet their rows in a join."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from beam_jobs.formats import keylists
from beam_jobs.labels import joining, prediction_tables
from beam_jobs.steps.job import Job
from prebatch.writer import pieces, pointers
from prebatch.writer.census import Staged
from prebatch.writer.runs import Stream
from prebatch.writer.staging import Staging


def stage_predictions(url: str, job: Job) -> Staged:
    """Streams one file of a table, so that no worker ever holds it."""

    def arrays() -> Iterator[np.ndarray]:
        for batch in prediction_tables.read(url, job.classes):
            entries = pointers.hashed(batch["key"], job.recipe.seed, joining.PREDICTION)
            entries["label"], entries["confidence"] = batch["label"], batch["confidence"]
            yield entries

    return Staged().plus(_staged(job.staging, Stream(joining.PREDICTIONS), arrays()))


def stage_list(name: str, job: Job) -> Staged:
    keys = keylists.read_keys(getattr(job.recipe, name))

    def arrays() -> Iterator[np.ndarray]:
        for start in range(0, len(keys), pieces.PIECE_ENTRIES):
            entries = pointers.hashed(keys[start : start + pieces.PIECE_ENTRIES], job.recipe.seed, joining.LISTED)
            entries["line"] = start + np.arange(len(entries))
            yield entries

    return Staged().plus(_staged(job.staging, Stream(name), arrays()))


def _staged(staging: Staging, stream: Stream, arrays: Iterable[np.ndarray]) -> Iterator[Staged]:
    remaining = iter(arrays)
    for first in remaining:
        with pieces.PieceWriter(staging) as writer:
            for entries in itertools.chain([first], remaining):
                writer.add_entries(stream, entries)
                if writer.is_full:
                    break
            yield writer.finish()
