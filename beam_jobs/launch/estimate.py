"""What a build will take: from a sample of its input for `--dry-run`, or from how it has gone so far."""

import contextlib
import dataclasses
import datetime
import os
import shutil
import sys
import time
from collections.abc import Iterator

from beam_jobs.formats import keylists
from beam_jobs.launch import sample_packing
from beam_jobs.launch.planning import UnitGroup
from beam_jobs.launch.progress import Beat
from beam_jobs.launch.sample_packing import Sampled
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import Recipe
from beam_jobs.source import Source, Unit
from beam_jobs.steps import checks, items, prepare
from beam_jobs.steps.job import InputTask, Job
from prebatch import storage, threads
from prebatch.execute.progress import Progress
from prebatch.report.summary import size_text
from prebatch.writer import cuts, pieces

_UNITS_SAMPLED = 16
_SAMPLE_SECONDS = 8.0
# What staging, ranking and writing add to decoding, and Beam's start: from benchmarks/build.py and text.py.
_SECONDS_PER_STORED_BYTE = 5e-9
_SECONDS_PER_ROW = 1e-5
_START_SECONDS = 3.0
_ROWS_TO_JUDGE_BY = 32


@dataclasses.dataclass
class Estimate:
    sampled: int = 0
    read: float = 0
    examples: float = 0
    quarantined: float = 0
    documents: float | None = None  # Where they are packed, and examples are rows of tokens.
    staging_bytes: float = 0
    output_bytes: float = 0
    seconds: float = 0
    cores: int = 1
    notes: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        of_records = f"of {self.read:,.0f} records, {self.quarantined:,.0f} undecodable"
        counts = [f"  examples  {self.examples:,.0f} {of_records}"]
        if self.documents is not None:
            counts = [
                f"  documents {self.documents:,.0f} {of_records}",
                f"  examples  {self.examples:,.0f} packed rows",
            ]
        lines = [
            f"Estimated from {self.sampled:,} records; nothing was written.",
            *counts,
            f"  output    {size_text(self.output_bytes)}",
            f"  staging   {size_text(self.staging_bytes)} more, in temporary files, until the build ends",
            f"  time      {datetime.timedelta(seconds=round(self.seconds))} on {self.cores} cores like these",
        ]
        return "\n".join(lines + self.notes)


def estimate(job: Job, shares: list[UnitGroup]) -> Estimate:
    """Each run of units of like size is judged by its middle one, decoded for a moment."""
    units = [(unit, share.is_unlabelled) for share in shares for unit in share.units]
    units.sort(key=lambda pair: -pair[0].size)
    result = Estimate(cores=threads.cores())
    recipe = job.recipe
    count = min(len(units), _UNITS_SAMPLED)
    decoding = 0.0
    documents: list[Sampled] = []
    for stratum in range(count):
        alike = units[stratum * len(units) // count : (stratum + 1) * len(units) // count]
        unit, is_unlabelled = alike[len(alike) // 2]
        source = job.source(InputTask(0, 0, 0, unit.size, is_unlabelled))
        size = sum(unit.size for unit, _ in alike)
        seconds, sampled = _sample(job, source, unit, is_unlabelled, size, _SAMPLE_SECONDS / count, result)
        decoding += seconds
        documents += sampled

    copied = len(keylists.read_keys(recipe.labelled)) / max(result.examples, 1) if recipe.labelled else 0
    row_bytes = result.staging_bytes
    if job.packer:
        result.documents = result.examples
        result.examples, row_bytes = sample_packing.packed_size(documents, job.packer, recipe.codecs)
        result.staging_bytes += row_bytes  # Documents are staged, and then their rows.
    result.output_bytes = row_bytes * (1 + min(copied, 1))
    work = decoding + result.output_bytes * _SECONDS_PER_STORED_BYTE + result.read * _SECONDS_PER_ROW
    result.seconds = _START_SECONDS + work / min(result.cores, 2 * max(len(units), job.tasks))
    result.notes += (f"Not counted: {what}." for what in _not_counted(recipe))
    return result


def _not_counted(recipe: Recipe) -> Iterator[str]:
    """What a sample cannot show."""
    pseudo = recipe.pseudo_labels
    if pseudo and pseudo.teacher:
        yield "a teacher's time"
    dropping = [key for key in ("dedupe", "near_dedupe", "decontaminate") if getattr(recipe, key)]
    dropping += [key for key in ("min_confidence", "max_per_class") if pseudo and getattr(pseudo, key)]
    if dropping:
        yield f"that {', '.join(dropping)} will drop rows"
    if splits.relabels(recipe) and splits.unions(recipe):
        yield "the relabelled copy of held-out rows"


@dataclasses.dataclass
class Forecast:
    """Judges a running build: it stops one with too many bad records, and warns of a disk that will be full."""

    recipe: Recipe
    disk: str | None  # The output folder, until a warning has been given.

    def __call__(self, by_phase: dict[str, Beat]) -> str | None:
        sums = next((own for phase, own in by_phase.items() if phase.startswith("Decoding")), None)
        if not sums:
            return None
        total = max(sums["total"], 1)
        done, rows, bad, staged = (sums[key] for key in ("done", "rows", "bad", "bytes"))
        if self.disk and staged and done and rows >= _ROWS_TO_JUDGE_BY:
            scale = total / done
            if warning := disk_shortage(self.disk, peak_bytes(staged * scale, staged * scale, rows * scale) - staged):
                Progress().say(f"WARNING: {warning}")
                self.disk = None
        # Until all is read, the number of records is a guess; doubling it keeps a borderline build going.
        at_most = 2 * rows * total // done if done * 50 > total else sys.maxsize
        return checks.too_many_bad(self.recipe, bad, at_most, sums["first_bad"])


def peak_bytes(staged: float, output: float, rows: float) -> float:
    """The most that a build has on a local disk. Large rows are deleted as soon as their shard is written."""
    if staged < rows * pieces.BLOCK_BYTES:
        return staged + output
    return output + min(staged, staged / 16 + threads.cores() * cuts.SHARD_BYTES)


def disk_shortage(output: str, needed: float) -> str | None:
    """A warning, if a local output's disk has no room for that many more bytes."""
    if not storage.is_local(output):
        return None
    folder = output
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    free = shutil.disk_usage(folder).free
    if needed <= free:
        return None
    return (
        f"The disk will not hold this build: it needs about {size_text(needed)} more, with its temporary files, "
        f"and {output} has {size_text(free)} free. Make room, store smaller images, or set `codecs`."
    )


def _sample(
    job: Job, source: Source, unit: Unit, is_unlabelled: bool, size: int, seconds: float, result: Estimate
) -> tuple[float, list[Sampled]]:
    """Adds what `size` bytes of input like this unit would give. Returns the seconds for that, and any documents."""
    steps = prepare.Steps(job.recipe)
    started = time.perf_counter()
    position = unit.size
    kept = bad = dropped = stored = 0
    documents = []
    with contextlib.closing(items.of_units(job.recipe, source, [unit], is_unlabelled)) as stream:
        for group in steps.grouped(stream):
            prepared = steps.prepare(source, group)
            kept += sum(len(finished.rows) for finished in prepared.finished)
            stored += sum(finished.rows.nbytes for finished in prepared.finished)
            if job.packer:
                documents += [finished.rows for finished in prepared.finished]
            dropped += len(prepared.dropped)
            bad += sum(record.is_bad for record in prepared.dropped)
            # A source that reports no position has to be read to the end of the unit.
            is_enough = time.perf_counter() - started > seconds and kept + dropped >= _ROWS_TO_JUDGE_BY
            if is_enough and 0 < prepared.position < unit.size:
                position = prepared.position
                break
    scale = size / position if position else 1
    result.sampled += kept + dropped
    result.read += (kept + dropped) * scale
    result.examples += kept * scale
    result.quarantined += bad * scale
    result.staging_bytes += stored * scale
    return (time.perf_counter() - started) * scale, [Sampled(rows, scale) for rows in documents]
