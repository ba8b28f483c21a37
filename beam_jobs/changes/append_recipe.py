"""The recipe by which `append` builds its input: the dataset's own, less what spoke only of the first input."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from beam_jobs.changes import column_tables, derivations
from beam_jobs.copies import benchmarks
from beam_jobs.formats import keylists, tables
from beam_jobs.labels.stored import overlays
from beam_jobs.labels.stored import rules as label_rules
from beam_jobs.labels.stored.rules import LabelRules
from beam_jobs.launch import fingerprints
from beam_jobs.recipe import yaml_files
from beam_jobs.recipe.keys import Recipe
from beam_jobs.source import Unit
from beam_jobs.sources import registry, split_names
from beam_jobs.sources.coco import appending as coco
from beam_jobs.steps.checks import MAX_BAD_ADVICE
from beam_jobs.steps.structure import CODE
from prebatch import storage
from prebatch.errors import InputError, PrebatchError, UsageError
from prebatch.format.columns import ANY_LENGTH, STRING, Spec
from prebatch.table import identities
from prebatch.table.commit import Change
from prebatch.table.state import Purpose
from prebatch.writer import folder

_TABLE_SOURCE = f"{column_tables.__name__}:StoredColumns"
_ADD_CLASSES = "To add classes, list the dataset's and then the new ones in a file, and pass --set classes=FILE."
# How a table's or a tar's bad record says that its label is none of the classes.
_UNKNOWN_CLASS = re.compile(r"not one of the classes|classes are numbered from|nor a name in the file|nor -1 for none")
# Keys that spoke of the first input, or of the dataset as a whole.
_NOT_INHERITED = "labelled", "unlabelled", "pseudo_labels", "expected", "analysis", "splits", "classes"
# What releases did before they had these keys. Rows that join one of their datasets are read in the same way.
_BEFORE_THE_KEY = {
    "exif": "ignore",
    "alpha": "drop",
    "bit_depth": 16,
    "trust_messages": True,
    "system_column": None,
    "inflate": False,
    "arrow_padding": "keep",
}


def rules_for(change: Change, overrides: Mapping[str, Any]) -> LabelRules:
    """For this input alone. Only where its labels come from may be set, since the rules hold for all rows alike."""
    given = yaml_files.overridden({}, overrides)
    rules = label_rules.of(change)
    settings = given.get("pseudo_labels") or {}
    old = rules.pseudo_labels or {}
    new = label_rules.updated(
        label_rules.of(change), {key: given[key] for key in ("labelled", "pseudo_labels") if key in given}
    )
    differ = {key for key in settings if (new.pseudo_labels or {}).get(key) != old.get(key)}
    if old.get("table"):
        differ.discard("table")
    if differ or bool(new.labelled) != bool(rules.labelled) or bool(new.pseudo_labels) != bool(old):
        raise UsageError(
            "`append` keeps the dataset's label rules. Change them with `prebatch label`, before or after."
        )
    rules.labelled = new.labelled
    rules.pseudo_labels = new.pseudo_labels
    return rules


@contextlib.contextmanager
def keys_for(change: Change, overrides: Mapping[str, Any], has_table: bool) -> Iterator[dict[str, Any]]:
    """The recipe for the new input. Label rules are left for later, so that all rows are stored.

    It may name a list of the dataset's classes, which lasts as long as the context.
    """
    try:
        with _with_classes(change, _keys(change, overrides, has_table)) as keys:
            yield keys
    except PrebatchError as error:
        if MAX_BAD_ADVICE in str(error) and _UNKNOWN_CLASS.search(str(error)):
            raise InputError(str(error).replace(MAX_BAD_ADVICE, f"Correct a wrong label. {_ADD_CLASSES}")) from None
        raise


@contextlib.contextmanager
def _with_classes(change: Change, keys: dict[str, Any]) -> Iterator[dict[str, Any]]:
    text = "".join(f'"{name}"\n' for name in change.classes or ())
    takes_classes = "classes" in registry.source_class(keys["source"]).model_fields and not keys.get("label_columns")
    if not (text and takes_classes) or "classes" in keys:
        yield keys
        return
    url = storage.join(change.root, folder.STAGING, fingerprints.of(text), "classes.txt")
    with folder.clearing_staging(change.root, fingerprints.of(text)):
        storage.write(url, text.encode())
        try:
            yield keys | {"classes": url}
        except PrebatchError as error:
            if url not in str(error):
                raise
            raise InputError(f"{str(error).replace(url, 'the classes of the dataset')} {_ADD_CLASSES}") from None


def _keys(change: Change, overrides: Mapping[str, Any], has_table: bool) -> dict[str, Any]:
    stored = change.recipe
    rules = label_rules.of(change)
    given = {
        key: value for key, value in overrides.items() if key.partition(".")[0] not in ("labelled", "pseudo_labels")
    }
    keys = {key: value for key, value in stored.items() if key not in _NOT_INHERITED}
    if benchmarks.ARTIFACT in change.artifacts:  # The files may have moved, and a split is not read again.
        keys["decontaminate"] = [storage.join(change.root, change.artifacts[benchmarks.ARTIFACT])]
    keys["depends"] = [url for url in stored.get("depends", ()) if url in change.state.notes.get(CODE, {})]
    keys["roles"] = {name: role for name, role in stored.get("roles", {}).items() if name in identities.columns(change)}
    source = given.get("source", stored.get("source", _TABLE_SOURCE))
    if "source" in stored:
        fields = registry.source_class(source).model_fields
        keys = {key: value for key, value in _BEFORE_THE_KEY.items() if key in fields} | keys
    if source != stored.get("source"):
        known = Recipe.model_fields.keys() | registry.source_class(source).model_fields.keys()
        keys = {key: value for key, value in keys.items() if key in known} | {"source": source}
    if source == _TABLE_SOURCE:
        keys |= _table_keys(change, has_table)
        if given.get("classes"):
            keys["class_names"] = keylists.read_classes(str(given["classes"]))
    if rules.pseudo_labels and rules.pseudo_labels.get("label_key"):
        keys["pseudo_labels"] = rules.pseudo_labels | dict.fromkeys(label_rules.SELECTING)
    return yaml_files.overridden(keys, given)


def _table_keys(change: Change, has_table: bool) -> dict[str, Any]:
    """For a dataset with no recipe, whose input is a table with its columns."""
    first = max(change.state.stored, key=lambda row_set: row_set.purpose == Purpose.TRAINING)

    def is_in_input(name: str) -> bool:
        if name == "key" or derivations.maker_of(change, name):
            return False
        if name == "label":
            return True
        comes_from_table = has_table and name not in identities.columns(change)
        return name not in first.baked and not comes_from_table

    columns = {name: column for name, column in first.own_columns.items() if is_in_input(name)}
    keys = column_tables.settings_for(columns, change.classes)
    keys["columns"] = {name: column_tables.choice_for(column) for name, column in columns.items()}
    if keys["label_type"]:
        keys["label_type"] = overlays.own_label(first).dtype
        keys["columns"]["label"] = {"type": "string"}
    return keys


def settled(change: Change, keys: Mapping[str, Any], units: Sequence[Unit]) -> dict[str, Any]:
    """The keys that mend what a source would guess from the new input alone, where the dataset knows better."""
    mended: dict[str, Any] = {}
    stored: Spec = {}
    for row_set in change.state.stored:
        given = {name: one for name, one in row_set.own_columns.items() if not derivations.maker_of(change, name)}
        stored |= row_set.segment.columns | given
    if keys["source"] == "table" and (columns := _fitted_columns(stored, units)):
        mended["columns"] = columns
    elif keys.get("keep") and all("columns" in unit.where for unit in units):
        kept = {name: stored[name] for name in keys["keep"] if name in stored}
        if columns := _fitted_columns(kept, units):
            mended["columns"] = (keys.get("columns") or {}) | {name: columns[name] for name in kept if name in columns}
    elif keys["source"] == "coco":
        mended |= coco.fitted_keys(stored, keys, units)
    takes_split = "split" in registry.source_class(keys["source"]).model_fields
    if takes_split and not (keys.get("split") or keys.get("split_names")) and (split := _split_for(change, units)):
        mended["split"] = split
    return mended


def _split_for(change: Change, units: Sequence[Unit]) -> str | None:
    """A file's name makes no new split, and a mere word in it, as in `blood_test.csv`, chooses none."""
    sources = change.sources_of(())
    named = {
        storage.name(unit.where["url"]): unit.where["split"]
        for unit in units
        if unit.where.get("split") and isinstance(unit.where.get("url"), str)
    }
    by_name = {
        name: split
        for name, split in named.items()
        if split != split_names.DEFAULT and split in split_names.named_splits(name)
    }
    is_plain = {name: bool(split_names.of_plain_name(name.partition(".")[0])) for name in by_name}
    has_several = len(set(named.values())) > 1
    doubtful = [name for name, split in by_name.items() if split not in sources or not (is_plain[name] or has_several)]
    if not doubtful:
        return None
    if len(sources) == 1 and not any(is_plain.values()) and not has_several:
        return sources[0]
    name = doubtful[0]
    raise InputError(
        f"The name of {name} suggests the split {by_name[name]}, but that does not decide it here, so nothing was "
        f"added. The dataset has {', '.join(sources)}. Say where its rows go with --set split=NAME."
    )


def _fitted_columns(stored: Spec, units: Sequence[Unit]) -> dict[str, Any] | None:
    """A table's `columns`, if a few new rows suggest a narrower type than is stored: 1 for 1.0, or digits for text.

    Only CSV and JSON leave types open to a guess. In any format, lists of lists keep the form that they have.
    """
    formats = {tables.format_of(unit.where["url"]) for unit in units}
    if not formats:
        return None
    widened = {("int64", "float64")} if formats <= {"csv", "tsv", "json", "jsonl"} else set()
    if formats <= {"csv", "tsv"}:
        widened |= {(guess, STRING) for guess in ("bool", "int64", "float64")}
    planned = units[0].where["columns"]
    pictures = units[0].where.get("pictures", {})
    is_mended = False
    columns = {name: {"column": column} for name, (column, _) in pictures.items() if name != "image"}
    for name, how in planned.items():
        choice = {"column": how["column"], "type": None, "length": None, "fill": how.get("fill")}
        if not how.get("guessed", True):
            choice["type"] = how["type"]
        elif name in stored and (how["type"], stored[name].dtype) in widened:
            choice["type"] = stored[name].dtype
            is_mended = True
        shape = how.get("shape", ())
        if len(shape) == 1 and shape[0] != ANY_LENGTH:
            choice["length"] = shape[0]
        if nested := _nested_as_stored(stored, name, how):
            choice |= nested
            is_mended = True
        elif len(shape) > 1:
            choice["shape"] = shape
        columns[name] = choice
    return columns if is_mended else None


def _nested_as_stored(spec: Spec, name: str, planned: Mapping[str, Any]) -> dict[str, Any]:
    """A few rows can make a list of boxes look like a tensor, or like nothing. Earlier releases stored it as JSON."""
    stored = spec.get(name)
    shape = tuple(planned.get("shape", ()))
    if stored is None or shape == stored.shape or max(len(shape), len(stored.shape)) < 2:
        return {}
    if stored.dtype == STRING:
        return {"type": "json"}
    if len(stored.shape) < 2:
        return {}
    choice: dict[str, Any] = {"shape": stored.shape, "length": None}
    if planned["type"] == "json":
        choice["type"] = stored.dtype
    return choice
