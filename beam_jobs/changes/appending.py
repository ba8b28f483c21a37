"""`prebatch append`: builds further input by the dataset's own recipe, and adds its rows as new stocks."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from beam_jobs import build
from beam_jobs.changes import adoption, annotating, append_job, column_tables, compose, labelling, origins
from beam_jobs.changes.adoption import has_class_numbers
from beam_jobs.changes.append_job import AppendJob
from beam_jobs.changes.change import Change, Outcome, changing
from beam_jobs.changes.files import placed
from beam_jobs.changes.lookup import Lookup
from beam_jobs.changes.record import FACTS, TRAINING, TWIN, Record, Rules, Stock
from beam_jobs.changes.running import Running
from beam_jobs.labels import deciding
from beam_jobs.launch import fingerprints, planning
from beam_jobs.recipe import yaml_files
from beam_jobs.recipe.keys import Recipe
from beam_jobs.sources import registry
from beam_jobs.steps.signals import Channel
from prebatch import storage
from prebatch.errors import InputError, PrebatchError, UsageError
from prebatch.format import manifest as manifests
from prebatch.format.manifest import Manifest
from prebatch.writer import folder

_TABLE_SOURCE = f"{column_tables.__name__}:StoredColumns"
# Keys that spoke of the first input, or of the dataset as a whole.
_NOT_INHERITED = "labelled", "unlabelled", "pseudo_labels", "expected", "analysis", "splits", "classes", "depends"
_FIXED = "seed", "unlabelled", "holdout", "unions", "training_splits", "analysis"


def append(
    dataset: Any,
    input: Any,
    overrides: Mapping[str, Any] | None = None,
    *,
    skip_stored: bool = False,
    table: Any = None,
    **running: Any,
) -> Outcome:
    """`table` gives the new rows the columns that `annotate` added. `running` is as for `label`."""
    inputs, overrides = build.urls(input), yaml_files.plain(overrides or {})
    if fixed := [key for key in _FIXED if origins.is_set(overrides, key)]:
        raise UsageError(f"`{fixed[0]}` holds for the whole dataset, so `append` cannot set it.")
    with changing(dataset) as change:
        record, files = change.record, change.files
        change.refuse_packed("append")
        if change.before.recipe.get("dedupe"):
            change.warnings.append("`dedupe` compares the new rows with each other, but not with the stored ones.")
        record.rules = _rules(record, overrides)
        built, request = _build(change, inputs, _keys(change, overrides, bool(table)), skip_stored, Running(**running))
        if built is None:
            return change.unchanged()
        for source in sorted(built.provenance["read"].keys() - built.splits.keys()):
            count = built.provenance["read"][source]
            change.warnings.append(f"All {count:,} new record(s) of {source} were filtered out or cannot be decoded.")
        if not built.splits:
            return change.unchanged()
        files.files |= built.files
        added = _add(change, adoption.adopt(files, built))
        if table:
            annotating.join(change, {number: record.stocks[number] for number in added}, storage.absolute(table), {})
        for number in added:
            _refuse_other_columns(change, record.stocks[number])
        _refuse_duplicates(change, added)
        if record.rules.labelled:
            labelling.join_list(change, added, is_whole=False)
        predicted = labelling.predict(change, [n for n in added if record.stocks[n].role == TRAINING], running)
        record.rules = compose.with_caps(files, record)
        change.warnings += built.warnings
        artifacts = dict(change.before.artifacts)
        if "quarantine" in built.artifacts:
            artifacts[f"quarantine of version {change.before.version + 1}"] = built.artifacts["quarantine"]
        entry = {"command": "append", "input": inputs, "set": overrides, "predicted": predicted, "request": request}
        return change.publish(entry, artifacts=artifacts)


def _rules(record: Record, overrides: Mapping[str, Any]) -> Rules:
    """Only where the new rows' labels come from may be set, since the rules hold for all rows alike."""
    given, rules = yaml_files.overridden({}, overrides), record.rules
    settings, old = given.get("pseudo_labels") or {}, rules.pseudo_labels or {}
    new = origins.updated(rules, {key: given[key] for key in ("labelled", "pseudo_labels") if key in given})
    differ = {key for key in settings if (new.pseudo_labels or {}).get(key) != old.get(key)}
    if (
        bool(new.labelled) != bool(rules.labelled)
        or bool(new.pseudo_labels) != bool(old)
        or differ - ({"table"} if old.get("table") else set())
    ):
        raise UsageError(
            "`append` keeps the dataset's label rules. Change them with `prebatch label`, before or after."
        )
    return dataclasses.replace(new, teacher=rules.teacher)


def _keys(change: Change, overrides: Mapping[str, Any], has_table: bool) -> dict[str, Any]:
    """The recipe for the new input. Label rules are left for later, so that all rows are stored."""
    stored, rules = change.before.recipe, change.record.rules
    given = {
        key: value for key, value in overrides.items() if key.partition(".")[0] not in ("labelled", "pseudo_labels")
    }
    analysis = stored.get("analysis") or {}
    if analysis.get("vocabularies") or analysis.get("preprocessing_fn"):
        raise UsageError("The dataset has columns that `analysis` computed from all its rows. Build it again instead.")
    keys = {key: value for key, value in stored.items() if key not in _NOT_INHERITED}
    source = given.get("source", stored.get("source", _TABLE_SOURCE))
    if source != stored.get("source"):
        known = Recipe.model_fields.keys() | registry.source_class(source).model_fields.keys()
        keys = {key: value for key, value in keys.items() if key in known} | {"source": source}
    if source == _TABLE_SOURCE:
        first = max(change.record.stocks, key=lambda stock: stock.role == TRAINING)
        columns = first.segment.columns if has_table else first.columns
        own = {
            name: column
            for name, column in columns.items()
            if name != "key" and (name not in deciding.PSEUDO_COLUMNS or not change.record.sets_labels)
        }
        keys |= {"columns": {name: column_tables.choice_for(column) for name, column in own.items()}}
        keys |= column_tables.settings_for(columns, change.classes)
        if "label" in own and keys["label_type"]:
            keys["columns"]["label"] = {"type": "string"}
    if rules.pseudo_labels and rules.pseudo_labels.get("label_key"):
        keys["pseudo_labels"] = rules.pseudo_labels | dict.fromkeys(origins.SELECTING)
    if change.classes and "classes" in registry.source_class(source).model_fields and not keys.get("label_columns"):
        text = "".join(f'"{name}"\n' for name in change.classes)
        keys["classes"] = storage.join(change.root, folder.STAGING, fingerprints.of(text), "classes.txt")
        storage.write(keys["classes"], text.encode())
    return yaml_files.overridden(keys, given)


def _build(
    change: Change, inputs: list[str], keys: dict[str, Any], skip_stored: bool, running: Running
) -> tuple[Manifest | None, str]:
    """Gives no manifest where there is nothing to add."""
    own_list = (
        keys["classes"] if str(keys.get("classes")).startswith(storage.join(change.root, folder.STAGING)) else None
    )
    try:
        resolved = registry.resolve(keys)
        planned = planning.plan(*resolved, inputs, change.root)
        job = planned.job
        _take_classes(change, job.classes)
        if differ := [
            key for key, value in job.attributes.items() if change.before.attributes.get(key, value) != value
        ]:
            raise InputError(f"The input describes its rows otherwise than the dataset does (`{differ[0]}`).")
        if _was_killed_at_its_end(change, job.fingerprint):
            return None, job.fingerprint
        known = append_job.known_keys(change.files, change.record) if skip_stored else []
        fields = {field.name: getattr(job, field.name) for field in dataclasses.fields(job)}
        fields["rows_fingerprint"] = fingerprints.of(job.rows_fingerprint, [one.url for one in known])
        fields |= {"generation": change.generation, "channel": Channel(change.staging.scratch), "known": known}
        job = AppendJob(**fields)
        runner = running.runner({"--input": inputs, "the dataset": [change.root], **registry.files_of(*resolved)})
        build.launch(runner, planned._replace(job=job), running.show_progress)
    except PrebatchError as error:
        if skip_stored and "holds no records" in str(error):
            return None, ""
        if own_list and own_list in str(error):
            advice = "To add classes, list the dataset's and then the new ones in a file, and pass --set classes=FILE."
            raise InputError(f"{str(error).replace(own_list, 'the classes of the dataset')} {advice}") from None
        raise
    finally:
        if own_list:
            folder.clear_staging(change.root, storage.name(storage.parent(own_list)))
    return manifests.from_bytes(job.result, storage.read(job.result)), job.fingerprint


def _was_killed_at_its_end(change: Change, request: str) -> bool:
    """Whether the last version is this very append, which published it but did not live to say so."""
    last = change.before.history[-1] if change.before.history else {}
    return last.get("request") == request and folder.is_claimed(change.root, last["generation"])


def _take_classes(change: Change, found: list[str] | None) -> None:
    """Classes may be added at the end, so that no number moves."""
    old = change.classes or []
    if found and found[: len(old)] != old and old[: len(found)] != found:
        place = next(place for place, (ours, theirs) in enumerate(zip(old, found, strict=False)) if ours != theirs)
        raise InputError(f"Class {place} is {old[place]!r} in the dataset, but {found[place]!r} in the new input.")
    if (
        found
        and not old
        and any(has_class_numbers(stock.columns) and _has_labels(change, stock) for stock in change.record.stocks)
    ):
        raise InputError(
            f"The input has classes, such as {found[0]!r}, but the dataset's labels are numbers with no names."
        )
    change.classes = max(old, found or [], key=len) or None


def _has_labels(change: Change, stock: Stock) -> bool:
    return any((facts["label"] >= 0).any() for facts in change.files.entries(stock.facts, FACTS))


def _add(change: Change, new: Record) -> list[int]:
    """Joins the new record to the dataset's. Returns the places of the new stocks."""
    record, recipe = change.record, change.before.recipe
    by_source = {stock.source: stock for stock in new.stocks if stock.role != TWIN}
    for source in by_source:
        shape, is_known = new.shapes[source], any(source in shape.sources for shape in record.shapes.values())
        if not is_known and recipe.get("splits"):
            change.warnings.append(f"The dataset was built without the split {source}, so its rows were left out.")
        elif not is_known:
            record.shapes[source] = dataclasses.replace(shape, filtered={}, quarantined=0)
            for name in new.shapes.keys() & record.shapes.keys():
                if source in new.shapes[name].sources and name != source:
                    record.shapes[name] = dataclasses.replace(
                        record.shapes[name], sources=[*record.shapes[name].sources, source]
                    )
    first = len(record.stocks)
    for source, stock in by_source.items():
        showing = {name: shape for name, shape in record.shapes.items() if source in shape.sources}
        for role in sorted({shape.role for shape in showing.values()}):
            alike = next((other for other in new.stocks if (other.source, other.role) == (source, role)), stock)
            record.stocks.append(dataclasses.replace(alike, role=role))
        for name, shape in showing.items():
            filtered = collections.Counter(shape.filtered) + collections.Counter(new.shapes[source].filtered)
            quarantined = shape.quarantined + new.shapes[source].quarantined
            record.shapes[name] = dataclasses.replace(shape, filtered=dict(filtered), quarantined=quarantined)
    return list(range(first, len(record.stocks)))


def _neighbours(record: Record, stock: Stock) -> Iterator[Stock]:
    """The stocks that share a split with it."""
    shapes = [shape for shape in record.shapes.values() if shape.shows(stock)]
    return (other for other in record.stocks if other is not stock and any(shape.shows(other) for shape in shapes))


def _refuse_other_columns(change: Change, stock: Stock) -> None:
    record = change.record
    if (
        not (
            old := next(other for other in record.stocks if (other.source, other.role) == (stock.source, stock.role)),
            None,
        )
        or old is stock
    ):
        old = next(_neighbours(record, stock), stock)
    ours, theirs = compose.shown_columns(old, record), compose.shown_columns(stock, record)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            advice = " Give the new rows their values with --table FILE." * (name not in theirs)
            raise InputError(
                f"Column {name!r} is {ours.get(name, 'absent')} in the dataset but {theirs.get(name, 'absent')} in the "
                f"new rows of {stock.source}, so nothing was added.{advice}"
            )


def _refuse_duplicates(change: Change, added: list[int]) -> None:
    files = change.files
    for stock in (change.record.stocks[number] for number in added):
        lookup = Lookup.of(change.staging, files.entries(stock.facts, FACTS), FACTS)
        for other in _neighbours(change.record, stock):
            removed = files.bits(other.removed, other.segment.stored)
            for places, facts in placed(files.entries(other.facts, FACTS)):
                both = lookup.find(facts)[0] + places.start
                if len(both := both[~removed[both]]):
                    raise InputError(
                        f"Duplicate key {files.keys(other.segment, both[:1])[0]!r}: the split {other.source} has it "
                        "already, so nothing was added. To add only the rows that are new, pass --skip-stored."
                    )
