"""`near_dedupe` in a build: beam_jobs/copies matches the rows, and the losers leave as those of `dedupe` do."""

import dataclasses

import numpy as np

from beam_jobs.copies import entries
from beam_jobs.copies.clustering import Clustering
from beam_jobs.copies.entries import CANDIDATES, MATCH, MATCHES
from beam_jobs.copies.likeness import Likeness
from beam_jobs.copies.passes import TITLE, InOneTask
from beam_jobs.labels.joining import SIGNATURE_FIELD
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import Recipe
from beam_jobs.steps import dedupe, pairs
from beam_jobs.steps.dedupe import IN_EVALUATION, NEAR_DUPLICATE
from beam_jobs.steps.job import Job
from prebatch.execute import Step
from prebatch.writer import pointers, sequence
from prebatch.writer.accounts import Staged
from prebatch.writer.joins import Bucket
from prebatch.writer.runs import Stream

ONE_TASK_BYTES = 64 << 20  # Of input.


def steps(job: Job, read_bytes: int) -> list[Step]:
    """From `Staged` with `CANDIDATES` to `Staged` with the lists of losers."""
    recipe = job.recipe
    clustering = Clustering(job.staging, Likeness.of(job.keys), recipe.evaluation_overlap != "report", dedupe.REASONS)
    listed = [*clustering.steps(read_bytes), *sequence.joining(job.staging, ListLosers(recipe), read_bytes, TITLE)]
    return [InOneTask(listed)] if job.input_bytes <= ONE_TASK_BYTES else listed


def candidates(
    recipe: Recipe, split: str, of_rows: np.ndarray, tokens: np.ndarray | int, labels: np.ndarray
) -> np.ndarray:
    """An entry for each row, from its pointer, its length in tokens and its label's digest."""
    is_training = split in splits.training_sources(recipe)
    made = entries.candidates_of(entries.rows_of_keys(of_rows, split), of_rows[SIGNATURE_FIELD], split, is_training)
    made["tokens"] = tokens
    made["label_digest"] = labels
    return made


@dataclasses.dataclass(frozen=True)
class ListLosers:
    """The rules of the join that gives each row's nearest match, and its accounts."""

    recipe: Recipe

    def reads(self, stream: Stream) -> bool:
        return stream in (CANDIDATES, MATCHES)

    def overview(self, staged: Staged) -> list[str]:
        return staged.records.splits

    def apply(self, bucket: Bucket, names: list[str]) -> dict[Stream, np.ndarray]:
        drops_leaks = self.recipe.evaluation_overlap != "report"
        made = {}
        matches = bucket.entries.get(MATCHES, np.zeros(0, MATCH))
        is_second = matches["is_leak"] != drops_leaks  # A match by which the row is dropped comes first.
        order = matches["other_hash"], matches["difference"], is_second, matches["check"], matches["hash"]
        matches = matches.take(np.lexsort(order))
        matches = matches.compress(~pointers.repeats(matches))
        ours, theirs = pointers.find(bucket.entries[CANDIDATES], matches)
        rows, matches = bucket.entries[CANDIDATES].take(ours), matches.take(theirs)
        for split in names:
            is_own = rows["split"] == entries.code_of(split)
            for reason, fits in ((NEAR_DUPLICATE, ~matches["is_leak"]), (IN_EVALUATION, matches["is_leak"])):
                some = rows.compress(is_own & fits)
                their_matches = matches.compress(is_own & fits)
                if reason == NEAR_DUPLICATE:
                    _count_conflicts(bucket, split, some, their_matches)
                else:
                    _count_overlaps(bucket, split, some, their_matches, names)
                pairs.choose(bucket.tally, reason, some, their_matches)
                if reason == NEAR_DUPLICATE or drops_leaks:
                    dedupe.count_tokens(bucket.tally, split, some)
                    made[Stream(reason, split)] = entries.rows_of_keys(some, split)
        return made


def _key_pairs(bucket: Bucket, first: np.ndarray, second: np.ndarray) -> list[tuple[str, str]]:
    """Candidates and matches both point at keys."""
    if not len(first):
        return []
    return list(zip(bucket.keys_of(CANDIDATES, first), bucket.keys_of(CANDIDATES, second), strict=True))


def _count_conflicts(bucket: Bucket, split: str, rows: np.ndarray, matches: np.ndarray) -> None:
    differ = np.flatnonzero(rows["label_digest"] != matches["keeper_label_digest"])
    listed = differ[: dedupe.CONFLICTS_LISTED]
    examples = _key_pairs(bucket, matches[listed], rows[listed])
    dedupe.count_conflicts(bucket.tally, split, len(differ), rows["hash"][listed], examples)


def _count_overlaps(bucket: Bucket, split: str, rows: np.ndarray, matches: np.ndarray, names: list[str]) -> None:
    for other in names:
        places = np.flatnonzero(matches["keeper_split"] == entries.code_of(other))
        shown = places[: dedupe.EXAMPLES_SHOWN]
        examples = _key_pairs(bucket, rows[shown], matches[shown])
        dedupe.count_overlaps(bucket.tally, split, other, len(places), rows["hash"][shown], examples)
