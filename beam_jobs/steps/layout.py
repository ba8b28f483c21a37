"""Lay out: settles the dataset's splits, and how each part is cut, before a shard is written."""

import collections
import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from beam_jobs.formats import keylists
from beam_jobs.labels import deciding, joining
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import Recipe
from beam_jobs.recipe.splits import ShardSet
from beam_jobs.steps import checks, dedupe, pack
from beam_jobs.steps.job import Job
from prebatch.errors import InputError
from prebatch.table import packs
from prebatch.writer import folder, pointers
from prebatch.writer.accounts import DROPPED_COLUMNS, Staged
from prebatch.writer.cuts import Cut
from prebatch.writer.runs import DROPPED, PART, ROWS, Stream
from prebatch.writer.write_phase import Layout

if TYPE_CHECKING:
    from beam_jobs.steps.analysis.results import Analysed

_FILTERED_IN_JOINS = deciding.LOW_CONFIDENCE, deciding.OVER_CLASS_CAP


@dataclasses.dataclass(frozen=True)
class Notes:
    """What a build adds to the writer's layout."""

    splits: dict[str, list[ShardSet]]
    warnings: list[str]
    analysed: "Analysed | None" = None


def lay_out(job: Job, staged: Staged) -> Layout:
    recipe = job.recipe
    notes = Notes(
        splits.arrange(recipe, staged.records.splits),
        [*_unmatched(recipe, staged), *dedupe.warnings(recipe, staged.tally)],
    )
    for name, parts in list(notes.splits.items()):
        if any(Stream(PART, part.name) in staged.runs for part in parts):
            continue
        if job.addition:
            del notes.splits[name]
            continue
        if not parts[0].labelled_only:
            reasons = {**filtered(staged, parts), "undecodable": quarantined(staged, parts)}
            why = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
            raise InputError(
                f"The split {name} is empty: all its records were filtered out ({why}). Loosen the filter, or "
                "name the other splits with --set splits=[...]."
            )
        notes.warnings.append(f"No row has a usable true label, so there is no split {name}.")
        del notes.splits[name]
    own = {name for stream, (spec, _) in staged.specs.items() if stream.kind == ROWS for name in spec}
    if covered := deciding.covered(own, recipe.pseudo_labels):
        name = covered[0]
        raise InputError(
            f"The rows' own column {name!r} would be replaced by that of the predictions. Store it under another "
            "name, or leave it out: the source's `columns` or `features` does either."
        )
    checks.enforce(recipe, notes.warnings)

    cuts = {}
    for part in splits.parts_of(notes.splits):
        if runs := staged.runs.get(Stream(PART, part.name)):
            spec, _ = staged.specs[Stream(ROWS, part.source)]
            cuts[part.name] = Cut.of(
                part.name,
                runs,
                spec,
                stored_batch=recipe.stored_batch,
                shard_bytes=recipe.shard_bytes,
                from_pointers=joining.label_columns(recipe, spec),
            )
        stream = Stream(PART, pack.documents_part(part.name))
        if runs := staged.runs.get(stream):
            cuts[stream.name] = Cut.of(stream.name, runs, staged.specs[stream][0], stored_batch=packs.DOCUMENTS_A_BATCH)
    for stream, runs in list(staged.runs.items()):
        if stream.kind == DROPPED:
            name = dropped_part(stream.name)
            staged.runs[Stream(PART, name)] = runs
            cuts[name] = Cut.of(name, runs, DROPPED_COLUMNS)
    for name, cut in cuts.items():
        cuts[name] = dataclasses.replace(cut, side_fields=_side_fields(staged.runs[Stream(PART, name)][0].kind))
    folder.claim(job.output, job.generation)  # Before any step can write a file of it.
    return Layout(staged, cuts, notes=notes)


def _side_fields(pointer: np.dtype) -> tuple[tuple[str, ...], ...]:
    """Documents get their hashes at once, so that removing one from a large dataset writes little."""
    names = pointer.names or ()
    fields: list[tuple[str, ...]] = []
    if joining.VALUE_FIELDS[0] in names:
        fields.append(joining.VALUE_FIELDS)
    if joining.SIGNATURE_FIELD in names:
        fields.append((joining.SIGNATURE_FIELD,))
    if pointers.TOKENS in names:
        fields += [("hash", "check"), (pointers.TOKENS,)]
    return tuple(fields)


def dropped_part(source: str) -> str:
    """The name of the shards that list a split's dropped records."""
    return f"{source}.dropped"


def filtered(staged: Staged, parts: list[ShardSet]) -> dict[str, int]:
    """By reason, for the split that has those parts."""
    reasons = collections.Counter[str]()
    if not parts[0].labelled_only:
        for part in parts:
            reasons.update(staged.records.filtered.get(part.source, {}))
            reasons.update({why: staged.tally.counts[part.source, why] for why in dedupe.REASONS})
    reasons.update({why: staged.tally.sum((part.name for part in parts), why) for why in _FILTERED_IN_JOINS})
    return dict(sorted((+reasons).items()))


def quarantined(staged: Staged, parts: list[ShardSet]) -> int:
    return sum(staged.records.quarantined[part.source] for part in parts if not part.labelled_only)


def _unmatched(recipe: Recipe, staged: Staged) -> list[str]:
    warnings = []
    for name in joining.LISTS:
        matched = staged.tally.counts[name, "matched"]
        unmatched = staged.tally.counts[name, "unmatched"]
        if unmatched:
            url = getattr(recipe, name)
            keys = keylists.read_keys(url)
            first = [keys[line] for line in joining.unmatched_lines(staged.tally, name)]
            keylists.refuse_padded(url, first)
            shown = ", ".join(repr(key[:100]) for key in first)
            if not matched:
                _, key = staged.specs[min(staged.specs, key=lambda stream: stream.name != recipe.training_splits[0])]
                raise InputError(
                    f"The {name} list {url} matches no training row: it has {shown}. "
                    f"The input's keys look like {key!r}."
                )
            warnings.append(
                f"The {name} list has {unmatched:,} unmatched of {matched + unmatched:,} keys, such as {shown}."
            )
    return warnings
