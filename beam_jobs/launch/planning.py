"""Everything that is settled before a worker starts: checks, tasks and fingerprints."""

import contextlib
import dataclasses
import gc
import itertools
import json
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from beam_jobs import cutting, inputs
from beam_jobs.copies import benchmark_files
from beam_jobs.cutting import Stretch
from beam_jobs.formats import keylists
from beam_jobs.labels import prediction_tables
from beam_jobs.launch import fingerprints
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import HELD_OUT, Recipe
from beam_jobs.recipe.watched_files import WatchedFiles
from beam_jobs.source import Plan, Source, Unit
from beam_jobs.sources import advice, registry
from beam_jobs.steps import checks, input_watch, predict
from beam_jobs.steps.job import InputTask, Job
from beam_jobs.steps.prepare import Steps
from beam_jobs.steps.signals import Channel
from prebatch import storage
from prebatch.errors import InputError, UsageError, unknown
from prebatch.format import manifest
from prebatch.ops.by_split import check_stored
from prebatch.storage import FileInfo
from prebatch.writer.folder import STAGING

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class UnitGroup(NamedTuple):
    """The units of one task, or one unit that is cut into `stretches` tasks."""

    units: list[Unit]
    is_unlabelled: bool  # From the recipe's `unlabelled`, not from its source.
    stretches: int = 1

    @property
    def size(self) -> int:
        return sum(unit.size for unit in self.units)

    def tasks(self, first: int, offset: int = 0, length: int = 0) -> Iterator[InputTask]:
        """Numbered from `first`. The other two say where the units are in the plan file."""
        size = self.size
        if self.stretches == 1:
            yield InputTask(first, offset, length, size, self.is_unlabelled)
            return
        for number in range(self.stretches):
            stretch = Stretch(number, self.stretches)
            yield InputTask(first + number, offset, length, stretch.size(size), self.is_unlabelled, stretch)


class Planned(NamedTuple):
    job: Job
    shares: list[UnitGroup]  # Largest first: a runner that deals them out in turn then ends evenly.
    files: list[FileInfo]


def plan(recipe: Recipe, source: Source, urls: list[str], output: str, force: bool = False) -> Planned:
    """With `force`, nothing that an earlier build left is used. With no `urls`, only `unlabelled` is read."""
    _check(recipe)
    own = [storage.join(output, name) for name in (manifest.FILE_NAME, "data", STAGING, "predictions")]
    if output in urls:
        raise UsageError(f"--output must be another folder than --input, such as {storage.join(output, 'built')}.")
    predictions = recipe.pseudo_labels.table if recipe.pseudo_labels else None
    lists = recipe.unlabelled, recipe.labelled, recipe.subset, recipe.classes, predictions
    with inputs.setting_aside([*own, *filter(None, lists)]), _collecting_seldom():
        main = _plan_source(recipe, source, urls) if urls else Plan([], [])
        extra = _plan_unlabelled(recipe)
    if splits.relabels(recipe) and source.packer():
        raise UsageError("A packed row holds several documents, so it has no label. Leave out the keys of label rules.")
    if shared := {file.url for file in main.files} & {file.url for file in extra.files}:
        raise UsageError(f"{min(shared)} is both in the input and in `unlabelled`. Give them separate folders.")
    if main.roles:
        recipe = recipe.model_copy(update={"roles": main.roles | recipe.roles})
    if main.codecs:
        recipe = recipe.model_copy(update={"codecs": {**main.codecs, **recipe.codecs}})
    input_bytes = sum(unit.size for unit in (*main.units, *extra.units))
    shares = list(_shares(source, main.units, False, input_bytes))
    if extra.units:
        shares += _shares(registry.unlabelled_source(recipe), extra.units, True, input_bytes)
    shares.sort(key=lambda share: -share.size // share.stretches)

    classes = main.classes or (keylists.read_classes(recipe.classes) if recipe.classes else None)
    warnings = [*main.warnings, *extra.warnings]
    if classes and recipe.expected.classes and len(classes) != recipe.expected.classes:
        warnings.append(
            f"Found {len(classes):,} classes, not {recipe.expected.classes:,}, so labels are numbered differently "
            "from the published dataset's. Set `classes` to keep its numbering."
        )
    checks.enforce(recipe, warnings)

    model = recipe.pseudo_labels.teacher if recipe.pseudo_labels else None
    watched = WatchedFiles.of(recipe.plugins, model, recipe.depends)
    keys = registry.as_json(recipe, source)
    files = [*main.files, *extra.files]
    run = uuid.uuid4().hex
    cuts = [share.stretches for share in shares if share.stretches > 1]
    raw_input = fingerprints.of_input(recipe, files, itertools.chain(map(_described, shares), cuts))
    teacher = fingerprints.of_teacher(recipe, source, raw_input, classes)
    rows = fingerprints.of_rows(recipe, keys, raw_input)
    whole = fingerprints.of_dataset(recipe, keys, rows, teacher, classes, main.attributes)
    generation = whole
    if force:
        rows, generation = fingerprints.of(rows, run), fingerprints.of(whole, run)
        teacher = fingerprints.of_teacher(recipe, source, rows, classes)
        if teacher:
            teacher["forced"] = True
    provenance = {"input": urls[0] if len(urls) == 1 else urls, "libraries": fingerprints.libraries(), "build": whole}
    job = Job(
        output=output,
        keys=keys,
        rows_fingerprint=rows,
        fingerprint=whole,
        generation=generation,
        channel=Channel(storage.join(output, STAGING, run)),
        input_bytes=input_bytes,
        tasks=sum(share.stretches for share in shares),
        classes=classes,
        attributes=main.attributes,
        provenance=provenance | ({"teacher": teacher} if teacher else {}),
        warnings=warnings,
        counts=main.counts,
        code=fingerprints.of_code(recipe),
        watched=watched,
        has_positional_keys=bool(main.units) and source.has_positional_keys(main.units[0]),
    )
    while teacher and predict.is_outdated(job, _with_units(shares)):
        teacher = teacher | {"predictions": f"predictions/{fingerprints.of(teacher['predictions'])}", "forced": True}
        job = _with_teacher(job, teacher)
    return Planned(job, shares, files)


def _with_teacher(job: Job, teacher: dict[str, Any]) -> Job:
    """For a teacher whose files are the same, and whose weights are not."""
    whole = fingerprints.of(job.fingerprint, teacher)
    provenance = job.provenance | {"teacher": teacher, "build": whole}
    return dataclasses.replace(
        job, fingerprint=whole, generation=fingerprints.of(job.generation, whole), provenance=provenance
    )


def write_plan(planned: Planned) -> list[InputTask]:
    """Empties the lists, which can name millions of files."""
    tasks: list[InputTask] = []
    offset = 0
    with storage.writing(planned.job.plan_file) as file:
        for share in planned.shares:
            line = json.dumps(_described(share)).encode() + b"\n"
            file.write(line)
            tasks += share.tasks(len(tasks), offset, len(line))
            offset += len(line)
    input_watch.record(planned.job.inputs_file, planned.files)
    planned.shares.clear()
    planned.files.clear()
    return tasks


def _described(share: UnitGroup) -> list[tuple[object, int]]:
    return [(unit.where, unit.size) for unit in share.units]


def _with_units(shares: list[UnitGroup]) -> Iterator[tuple[InputTask, list[Unit]]]:
    first = 0
    for share in shares:
        for task in share.tasks(first):
            yield task, share.units
        first += share.stretches


def _shares(source: Source, units: list[Unit], is_unlabelled: bool, total: int) -> Iterator[UnitGroup]:
    """Cuts large units, and joins small ones, since each task costs files and requests."""
    joined: list[Unit] = []
    size = 0
    most = cutting.task_bytes(total)
    for unit in sorted(units, key=lambda unit: -unit.size):
        if (stretches := cutting.stretch_count(source, unit, total)) > 1:
            yield UnitGroup([unit], is_unlabelled, stretches)
            continue
        joined.append(unit)
        size += unit.size
        if size >= most:
            yield UnitGroup(joined, is_unlabelled)
            joined = []
            size = 0
    if joined:
        yield UnitGroup(joined, is_unlabelled)


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A listing has several tuples for each file and no cycles, and Python would search them all again and again."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _OBJECTS_BETWEEN_COLLECTIONS), *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _plan_source(recipe: Recipe, source: Source, urls: list[str]) -> Plan:
    try:
        source_plan = source.plan(urls[0]) if len(urls) == 1 else source.plan_several(urls)
        if not source_plan.units:
            problem = f"No input found in {', '.join(urls)} for the {recipe.source} source."
            raise InputError(" ".join([problem, *source_plan.warnings[:1]]))
    except (InputError, UsageError) as error:
        for url in urls:
            if hint := advice.other_recipe(url, recipe.source):
                raise type(error)(f"{error} {hint}") from None
        raise
    return source_plan


def _check(recipe: Recipe) -> None:
    """Refuses a recipe that would fail, or do something else than it says, only after work has been done."""
    Steps(recipe)
    splits.benchmark_sources(recipe)
    benchmark_files.files_of(recipe.decontaminate)
    if splits.relabels(recipe) and "copy_label" in str(recipe.preprocess):
        raise UsageError(
            "copy_label in preprocess would store the true labels that are to be hidden. Move it to online."
        )
    check_stored(recipe.online, recipe.dialect, recipe.preprocess, recipe.ops)
    if recipe.expected.examples:
        known = {*recipe.expected.examples, *splits.unions(recipe), "test"}
        if recipe.holdout:
            known.add(HELD_OUT)
        for key, name in splits.named_in(recipe):
            if name not in known:
                raise unknown(f"split in {key}", name, known)
    for url in filter(None, (recipe.subset, recipe.labelled)):
        keylists.key_set(url)
    if pseudo := recipe.pseudo_labels:
        has_confidence = not pseudo.table or prediction_tables.check(pseudo.table)
        if pseudo.selects and not has_confidence:
            raise UsageError(f"min_confidence and max_per_class need a confidence column, which {pseudo.table} lacks.")


def _plan_unlabelled(recipe: Recipe) -> Plan:
    if not recipe.unlabelled:
        return Plan([], [])
    source_plan = registry.unlabelled_source(recipe).plan(recipe.unlabelled)
    if not source_plan.units:
        raise InputError(f"No images found in {recipe.unlabelled}, which `unlabelled` names.")
    return source_plan
