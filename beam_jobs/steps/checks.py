"""What must hold of the input as a whole."""

import dataclasses
from collections.abc import Mapping

from beam_jobs.labels import deciding
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import HELD_OUT, Recipe
from beam_jobs.source import ALL_SPLITS, NOT_DECLARED
from beam_jobs.steps import input_watch
from beam_jobs.steps.job import Job
from prebatch.errors import InputError, UsageError, unknown
from prebatch.format.manifest import Manifest
from prebatch.writer import folder, rows
from prebatch.writer.accounts import RecordCounts, Staged
from prebatch.writer.runs import ROWS, Stream
from prebatch.writer.write_phase import lost_rows

TASKS_STAGED = "tasks staged"  # In the tally.
MAX_BAD_ADVICE = "Mend the input, or run again with a higher --set max_bad=N to quarantine them; finished work is kept."

_USUAL_SPLITS = {"train", "validation", "test"}


def too_many_bad(recipe: Recipe, bad: int, records: float, first: str | None) -> str | None:
    """The message to fail with, if `bad` of at most `records` records is past `max_bad`."""
    is_fraction = isinstance(recipe.max_bad, float) and recipe.max_bad > 0
    if bad <= (recipe.max_bad * records + 1e-6 if is_fraction else recipe.max_bad):
        return None
    return (
        f"At least {bad:,} record(s) cannot be decoded, and max_bad is {recipe.max_bad}. One is {first}.\n"
        f"{MAX_BAD_ADVICE}"
    )


def check_staged(job: Job, staged: Staged) -> Staged:
    recipe, records = job.recipe, staged.records
    if staged.tally.counts[(TASKS_STAGED,)] != job.tasks:
        raise lost_rows("the input")
    if changed := input_watch.first_change(job.inputs_file):
        folder.clear_staging(job.output, job.rows_fingerprint)
        raise InputError(f"{changed} while the build was reading it. Nothing was published; run it again.")
    passes_over = job.addition and job.addition.stored  # Those records are not counted.
    if not records.total and not passes_over:
        wanted = f" in the splits {', '.join(recipe.splits)}" if recipe.splits else ""
        raise InputError(f"No input found: {job.provenance['input']} holds no records{wanted}.")
    if problem := too_many_bad(recipe, records.quarantined.total(), records.total, records.first_bad):
        raise InputError(problem)
    if not passes_over:
        _check_counts(recipe, records, job.counts)
    arranged = splits.arrange(recipe, records.splits)
    for name in recipe.splits:
        if name not in arranged:
            raise InputError(f"`splits` names {name!r}, but the input has no records for it.")
    for name, parts in arranged.items():
        streams = [Stream(ROWS, part.source) for part in parts]
        specs = [staged.specs[stream] for stream in streams if stream in staged.specs]
        for spec, key in specs[1:]:
            rows.check_same(specs[0][0], spec, repr(specs[0][1]), repr(key))
        if parts[0].relabelled:
            for spec, _ in specs:
                deciding.require_class_numbers(spec, name)
    if splits.relabels(recipe) and not any(parts[0].relabelled for parts in arranged.values()):
        raise UsageError(f"There is no training split to label among {', '.join(arranged)}. Set training_splits.")
    enforce(recipe, _shortfalls(recipe, {split: records.read(split) for split in records.splits}))
    return staged


def reviewed(job: Job, manifest: Manifest) -> Manifest:
    """A manifest under the job's keys that change no stored byte, such as `online`, `max_bad` and `strict`."""
    provenance = manifest.provenance
    read = provenance["read"]
    if problem := too_many_bad(
        job.recipe, provenance["quarantined"], sum(read.values()), provenance["first_quarantined"]
    ):
        raise InputError(problem)
    warnings = job.warnings + _shortfalls(job.recipe, read) + provenance["list_warnings"]
    enforce(job.recipe, warnings)
    return dataclasses.replace(manifest, recipe=job.keys, warnings=warnings)


def _check_counts(recipe: Recipe, records: RecordCounts, counts: Mapping[str, int]) -> None:
    """Stops if a split has another number of records than `counts`, which the input itself declares."""
    for split, count in counts.items():
        sources = [split, HELD_OUT] if recipe.holdout and split == recipe.training_splits[0] else [split]
        if split == ALL_SPLITS:
            sources = list(records.splits)
        if not all(splits.is_wanted(recipe, source) for source in sources):
            continue
        left_out = sum(records.filtered[source][NOT_DECLARED] for source in sources if source in records.filtered)
        read = sum(map(records.read, sources)) - left_out
        # Rows that a `subset` leaves out are counted under that reason, even if the README leaves them out too.
        if read < count or (read > count and not recipe.subset):
            what = "The input" if split == ALL_SPLITS else f"The split {split}"
            raise InputError(
                f"{what} has {read:,} records, but the dataset's README says {count:,}. Fetch its files "
                "again. If the README is out of date, --set check_counts=false; finished work is kept."
            )


def _shortfalls(recipe: Recipe, read: Mapping[str, int]) -> list[str]:
    """Warnings for splits that are missing or smaller than published, from the records read for each."""
    warnings = []
    for split, count in recipe.expected.examples.items():
        is_divided = recipe.holdout and split == recipe.training_splits[0]
        sources = [split, HELD_OUT] if is_divided else splits.members(recipe, split)
        if not all(splits.is_wanted(recipe, source) for source in sources):
            continue
        records = sum(read.get(source, 0) for source in sources)
        if not records:
            warnings.append(f"The split {split} is missing from the input.")
        elif count and records < count:
            warnings.append(f"The split {split} has {records:,} records, where the published dataset has {count:,}.")
    known = {*read, *splits.unions(recipe), *recipe.expected.examples}
    if recipe.holdout:
        known.add(HELD_OUT)
    for key, name in splits.named_in(recipe):
        # A recipe may have ops for a usual split that this input lacks. With `splits`, others go unseen.
        is_excused = key != "unions" and (name in _USUAL_SPLITS or not splits.is_wanted(recipe, name))
        is_unbuilt = key == "unions" and not splits.is_wanted(recipe, name)
        if name not in known and not is_excused and not is_unbuilt:
            warnings.append(str(unknown(f"split in {key}", name, read)))
    return warnings


def enforce(recipe: Recipe, warnings: list[str]) -> None:
    if recipe.strict and warnings:
        raise InputError(f"{' '.join(warnings[:3])} Stopped because `strict` is set.")
