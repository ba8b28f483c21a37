"""Sends pointers, predictions and listed keys to buckets by the hash of their key, so that they meet there."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from beam_jobs.formats import keylists
from beam_jobs.labels import prediction_tables
from beam_jobs.steps import ledgers, pointers
from beam_jobs.steps.job import Job
from beam_jobs.steps.ledgers import Census
from beam_jobs.steps.stage import Piece

BUCKET_ROWS = 1 << 16  # Buckets grow in number with the dataset, not in size.

ROWS = "rows"
PREDICTIONS = "predictions"
LISTS = ("subset", "labelled")

_LIST_BATCH = 1 << 18


class Parcel(NamedTuple):
    kind: str  # ROWS, PREDICTIONS, or one of LISTS.
    entries: np.ndarray
    split: str = ""


def bucket_count(census: Census) -> int:
    return -(-census.total // BUCKET_ROWS)


def scatter_piece(piece: Piece, job: Job, census: Census) -> Iterator[tuple[int, Parcel]]:
    for split, found in ledgers.require(job, piece.unit, piece.number).pointers.items():
        yield from _scatter(ROWS, found, census, split)


def scatter_predictions(url: str, job: Job, census: Census) -> Iterator[tuple[int, Parcel]]:
    """Streams one file of a table, so that no worker ever holds it."""
    for batch in prediction_tables.read(url, job.classes):
        entries = pointers.hashed(batch["key"].to_pylist(), job.recipe.seed, pointers.PREDICTION)
        entries["label"], entries["confidence"] = batch["label"], batch["confidence"]
        yield from _scatter(PREDICTIONS, entries, census)


def scatter_list(name: str, job: Job, census: Census) -> Iterator[tuple[int, Parcel]]:
    keys = keylists.read_keys(getattr(job.recipe, name))
    for start in range(0, len(keys), _LIST_BATCH):
        entries = pointers.hashed(keys[start : start + _LIST_BATCH], job.recipe.seed, pointers.LISTED)
        entries["line"] = start + np.arange(len(entries))
        yield from _scatter(name, entries, census)


def _scatter(kind: str, entries: np.ndarray, census: Census, split: str = "") -> Iterator[tuple[int, Parcel]]:
    for bucket, part in pointers.by_bucket(entries, bucket_count(census)):
        yield bucket, Parcel(kind, part, split)
