"""Rank: numbers every row from the sizes of the buckets before it, and so finds its shard."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from beam_jobs.formats import keylists
from beam_jobs.recipe import splits
from beam_jobs.recipe.splits import Part
from beam_jobs.steps import checks, ledgers, output
from beam_jobs.steps.job import Job
from beam_jobs.steps.ledgers import Census
from beam_jobs.steps.scatter import LISTS, bucket_count
from beam_jobs.steps.select import LOW_CONFIDENCE, NAMES_SHOWN, OVER_CLASS_CAP, Bucket
from prebatch.errors import InputError
from prebatch.format.columns import Spec

_STORED_BATCH_BYTES = 128 << 10  # Smaller ones would cost a request each for too little.
_STORED_BATCH_ROWS = 32, 64, 128, 256
_MAX_SHARD_ROWS = 1 << 19  # Bounds the pointers that one writer holds.


@dataclasses.dataclass
class Tally:
    """What selection left, summed over buckets."""

    counts: collections.Counter[tuple[Any, ...]] = dataclasses.field(default_factory=collections.Counter)
    unmatched: dict[str, list[int]] = dataclasses.field(default_factory=lambda: {name: [] for name in LISTS})

    @classmethod
    def of(cls, bucket: Bucket, job: Job) -> "Tally":
        counts: collections.Counter[tuple[Any, ...]] = collections.Counter(bucket.counts)
        for part, rows in bucket.parts.items():
            pseudo = rows[rows["is_pseudo"]]
            counts[part.name, "bucket", bucket.number] = counts[part.name, "rows"] = len(rows)
            counts[part.name, "bytes"] = int(rows["size"].sum())
            counts[part.name, "pseudo"] = len(pseudo)
            counts[part.name, "kept_scored"] = int((pseudo["prediction"] >= 0).sum())
            counts[part.name, "kept_correct"] = int((pseudo["prediction"] == 1).sum())
            if job.classes:
                for label, count in zip(*np.unique(rows["label"], return_counts=True), strict=True):
                    counts[part.name, "class", int(label)] = int(count)
        return cls(counts, bucket.unmatched)

    @classmethod
    def merged(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.counts.update(tally.counts)
            for name, lines in tally.unmatched.items():
                total.unmatched[name] = sorted(total.unmatched[name] + lines)[:NAMES_SHOWN]
        return total

    def sum(self, parts: list[Part], *what: Any) -> int:
        return sum(self.counts[part.name, *what] for part in parts)


@dataclasses.dataclass(frozen=True)
class Cut:
    """How one part is cut into shards."""

    staged: Spec
    starts: list[int]  # The rank of each bucket's first row, and then the number of rows.
    stored_batch: int
    shard_rows: int

    @property
    def shards(self) -> int:
        return -(-self.starts[-1] // self.shard_rows)


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that is known about the dataset before its shards are written."""

    splits: dict[str, list[Part]]
    cuts: dict[str, Cut]  # By the name of each part that has rows.
    census: Census
    tally: Tally
    warnings: list[str]

    def filtered(self, split: str) -> dict[str, int]:
        parts, reasons = self.splits[split], collections.Counter[str]()
        for part in parts if not parts[0].labelled_only else ():
            reasons.update(self.census.filtered.get(part.source, {}))
        reasons.update({reason: self.tally.sum(parts, reason) for reason in (LOW_CONFIDENCE, OVER_CLASS_CAP)})
        return dict(sorted((+reasons).items()))

    def quarantined(self, split: str) -> int:
        return sum(self.census.quarantined[part.source] for part in self.splits[split] if not part.labelled_only)


def lay_out(tally: Tally, job: Job, census: Census) -> Iterator[Layout]:
    layout = Layout(splits.arrange(job.recipe, census.splits), {}, census, tally, _unmatched(job, tally))
    for name, parts in list(layout.splits.items()):
        if tally.sum(parts, "rows"):
            continue
        if not parts[0].labelled_only:
            reasons = {**layout.filtered(name), "undecodable": layout.quarantined(name)}
            why = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
            raise InputError(
                f"The split {name} is empty: all its records were filtered out ({why}). Loosen the filter, or "
                "name the other splits with --set splits=[...]."
            )
        layout.warnings.append(f"No row has a usable true label, so there is no split {name}.")
        del layout.splits[name]
    checks.enforce(job.recipe, layout.warnings)

    for part in splits.parts_of(layout.splits):
        sizes = [tally.counts[part.name, "bucket", number] for number in range(bucket_count(census))]
        if rows := sum(sizes):
            spec = census.specs[part.source][0]
            row_bytes = max(tally.counts[part.name, "bytes"] // rows, 1)
            stored_batch = job.recipe.stored_batch or _default_stored_batch(row_bytes)
            batches = max(min(job.recipe.shard_bytes // row_bytes, _MAX_SHARD_ROWS) // stored_batch, 1)
            layout.cuts[part.name] = Cut(spec, [0, *itertools.accumulate(sizes)], stored_batch, batches * stored_batch)
    output.claim(job.output, job.fingerprint)  # Before any step can write a file of it.
    yield layout


def to_shards(bucket: Bucket, job: Job, layout: Layout) -> Iterator[tuple[tuple[str, int], tuple[int, np.ndarray]]]:
    """Yields (part, shard) with the rank of a run of its pointers, and that run."""
    for part, rows in bucket.parts.items():
        if len(rows) and (cut := layout.cuts.get(part.name)):
            first = cut.starts[bucket.number]
            for shard in range(first // cut.shard_rows, (first + len(rows) - 1) // cut.shard_rows + 1):
                start = max(shard * cut.shard_rows - first, 0)
                yield (part.name, shard), (first + start, rows[start : (shard + 1) * cut.shard_rows - first])


def _default_stored_batch(row_bytes: int) -> int:
    fitting = (rows for rows in _STORED_BATCH_ROWS if rows * row_bytes >= _STORED_BATCH_BYTES)
    return next(fitting, _STORED_BATCH_ROWS[-1])


def _unmatched(job: Job, tally: Tally) -> list[str]:
    warnings = []
    for name in LISTS:
        matched, unmatched = tally.counts[name, "matched"], tally.counts[name, "unmatched"]
        if unmatched:
            url = getattr(job.recipe, name)
            keys = keylists.read_keys(url)
            shown = ", ".join(repr(keys[line][:100]) for line in tally.unmatched[name])
            if not matched:
                raise InputError(f"The {name} list {url} matches no training row: it has {shown}. {_example(job)}")
            warnings.append(
                f"The {name} list has {unmatched:,} unmatched of {matched + unmatched:,} keys, such as {shown}."
            )
    return warnings


def _example(job: Job) -> str:
    ledger = ledgers.require(job, 0, 0)
    keys = (keys[0].as_py() for keys in ledger.keys.values())
    return "".join(f"The input's keys look like {key!r}." for key in itertools.islice(keys, 1))
