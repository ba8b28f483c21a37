"""Everything that is settled before a worker starts: checks, units and fingerprints."""

import importlib.metadata
import json
import uuid
from collections.abc import Iterable
from typing import Any

import xxhash

import prebatch
from beam_jobs import inputs
from beam_jobs.formats import keylists
from beam_jobs.labels import prediction_tables
from beam_jobs.labels.teacher import files as teacher_files
from beam_jobs.recipe import plugins, splits
from beam_jobs.recipe.keys import HELD_OUT, Recipe
from beam_jobs.source import Plan, Source, Unit
from beam_jobs.sources import registry
from beam_jobs.sources.images.image_folder import UnlabelledImages
from beam_jobs.steps import checks
from beam_jobs.steps.job import STAGING, Job, Task
from beam_jobs.steps.prepare import Steps
from prebatch import ops, storage
from prebatch.errors import InputError, UsageError, unknown
from prebatch.format import manifest
from transforms import quiet_import

_LIBRARIES = ("numpy", "pyarrow", "opencv-python-headless", "simplejpeg", "pillow")
# Keys that change no stored byte, and keys that act only after staging.
_NOT_IN_DATA = {"description", "online", "max_bad", "expected", "strict"}
_NOT_IN_ROWS = _NOT_IN_DATA | {"stored_batch", "shard_bytes", "labelled", "pseudo_labels", "analysis"}
# Keys that change nothing of what a teacher sees or says, unless the source reads them.
_AFTER_DECODING = {"seed", "dialect", "preprocess", "ops", "roles", "codecs"}
_NOT_IN_PREDICTIONS = {"teacher", "batch_size", "min_confidence", "max_per_class"}


def plan(recipe: Recipe, source: Source, input: str, output: str) -> tuple[Job, list[tuple[Unit, bool]]]:
    """Returns the job and its units, largest first, each with whether it is of the `unlabelled` images."""
    _check(recipe)
    own = [storage.join(output, name) for name in (manifest.FILE_NAME, "data", STAGING, "predictions")]
    if output == input:
        raise UsageError(f"--output must be another folder than --input, such as {storage.join(input, 'built')}.")
    with inputs.setting_aside([*own, *filter(None, [recipe.unlabelled])]):
        main, extra = source.plan(input), _plan_unlabelled(recipe)
    if not main.units:
        raise InputError(
            f"No input found in {input} for the {recipe.source} source. {' '.join(main.warnings[:1])}".strip()
        )
    if shared := {file.url for file in main.files} & {file.url for file in extra.files}:
        raise UsageError(f"{min(shared)} is both in the input and in `unlabelled`. Give them separate folders.")
    units = [(unit, False) for unit in main.units] + [(unit, True) for unit in extra.units]
    units.sort(key=lambda pair: -pair[0].size)  # A runner that deals them out in turn then ends evenly.

    classes = main.classes or (keylists.read_classes(recipe.classes) if recipe.classes else None)
    warnings = [*main.warnings, *extra.warnings]
    if classes and len(classes) != (recipe.expected.classes or len(classes)):
        warnings.append(
            f"Found {len(classes):,} classes, not {recipe.expected.classes:,}, so labels are numbered differently "
            "from the published dataset's. Set `classes` to keep its numbering."
        )
    checks.enforce(recipe, warnings)

    keys = registry.as_json(recipe, source)
    libraries = {"prebatch": prebatch.__version__, **{name: _version(name) for name in _LIBRARIES}}
    origin = recipe.pseudo_labels
    raw_input = fingerprint(
        [*main.files, *extra.files],
        [(unit.where, unit.size) for unit, _ in units],
        _contents([recipe.subset, recipe.classes]),
        [plugins.source_checksum(path) for path in _plugin_paths(recipe)],
    )
    teacher = _plan_teacher(recipe, source, raw_input, classes)
    rows_fingerprint = fingerprint(
        {key: value for key, value in keys.items() if key not in _NOT_IN_ROWS},
        origin and (origin.label_key, origin.original_label_key, origin.flag_key),
        raw_input,
        [plugins.source_checksum(path) for path in recipe.ops.values()],
        libraries,
        manifest.FORMAT_VERSION,
    )
    data_fingerprint = fingerprint(
        rows_fingerprint,
        {key: value for key, value in keys.items() if key not in _NOT_IN_DATA},
        _contents([recipe.labelled]),
        prediction_tables.files(origin.table) if origin and origin.table else None,
        teacher and teacher["predictions"],
        _analysis_code(recipe),
        classes,
        main.attributes,
    )
    job = Job(
        output=output,
        keys=keys,
        rows_fingerprint=rows_fingerprint,
        fingerprint=data_fingerprint,
        run=uuid.uuid4().hex,
        input_bytes=sum(unit.size for unit, _ in units),
        units=len(units),
        classes=classes,
        attributes=main.attributes,
        provenance={"input": input, "libraries": libraries, **({"teacher": teacher} if teacher else {})},
        warnings=warnings,
    )
    return job, units


def write_plan(job: Job, units: list[tuple[Unit, bool]]) -> list[Task]:
    tasks, offset = [], 0
    with storage.writing(job.plan_file) as file:
        for number, (unit, is_unlabelled) in enumerate(units):
            line = json.dumps(unit.where).encode() + b"\n"
            file.write(line)
            tasks.append(Task(number, offset, len(line), unit.size, is_unlabelled))
            offset += len(line)
    return tasks


def fingerprint(*things: Any) -> str:
    digest = xxhash.xxh3_128()
    for thing in things:
        for item in thing if isinstance(thing, list) else [thing]:  # A list can have millions of entries.
            digest.update(json.dumps(item).encode())
        digest.update(b"\n")
    return digest.hexdigest()


def _check(recipe: Recipe) -> None:
    """Refuses a recipe that would fail, or do something else than it says, only after work has been done."""
    Steps(recipe)
    if splits.relabels(recipe) and "copy_label" in str(recipe.preprocess):
        raise UsageError(
            "copy_label in preprocess would store the true labels that are to be hidden. Move it to online."
        )
    for spec in recipe.online.values() if isinstance(recipe.online, dict) else [recipe.online]:
        ops.check(spec, recipe.dialect)
    if recipe.expected.examples:
        known = {*recipe.expected.examples, *splits.unions(recipe), "test", *[HELD_OUT] * bool(recipe.holdout)}
        for key, name in splits.named_in(recipe):
            if name not in known:
                raise unknown(f"split in {key}", name, known)
    for url in filter(None, (recipe.subset, recipe.labelled)):
        keylists.read_keys(url)
    if origin := recipe.pseudo_labels:
        has_confidence = not origin.table or prediction_tables.check(origin.table)
        if origin.selects and not has_confidence:
            raise UsageError(f"min_confidence and max_per_class need a confidence column, which {origin.table} lacks.")


def _plan_unlabelled(recipe: Recipe) -> Plan:
    if not recipe.unlabelled:
        return Plan([], [])
    found = UnlabelledImages(split=recipe.training_splits[0]).plan(recipe.unlabelled)
    if not found.units:
        raise InputError(f"No images found in {recipe.unlabelled}, which `unlabelled` names.")
    return found


def _plan_teacher(recipe: Recipe, source: Source, raw_input: str, classes: list[str] | None) -> dict[str, str] | None:
    """Which model it is, and where its predictions go. Library versions are left out: the table is to last."""
    if not (origin := recipe.pseudo_labels) or not origin.teacher:
        return None
    identity = teacher_files.identify(origin.teacher)
    ignored = _NOT_IN_ROWS | (_AFTER_DECODING - type(source).model_fields.keys())
    predictions = fingerprint(
        raw_input,
        {key: value for key, value in registry.as_json(recipe, source).items() if key not in ignored},
        origin.model_dump(mode="json", exclude=_NOT_IN_PREDICTIONS, exclude_defaults=True),
        identity.fingerprint,
        _contents([recipe.labelled]),
        classes,
    )
    return {**identity._asdict(), "predictions": f"predictions/{predictions}"}


def _analysis_code(recipe: Recipe) -> list[str | None]:
    if not recipe.analysis:
        return []
    version = _version("tensorflow-transform")
    if not recipe.analysis.preprocessing_fn:
        return [version]
    quiet_import.with_tensorflow("tensorflow_transform")  # Before the user's file imports it.
    return [version, plugins.source_checksum(recipe.analysis.preprocessing_fn)]


def _plugin_paths(recipe: Recipe) -> list[str]:
    is_plugin = bool(set(".:") & set(recipe.source))
    return [*[recipe.source] * is_plugin, *recipe.filters]


def _contents(urls: Iterable[str | None]) -> list[str | None]:
    return [url and xxhash.xxh3_128_hexdigest(storage.read(url)) for url in urls]


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:  # OpenCV comes under several names.
        return None
