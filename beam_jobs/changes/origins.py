"""Settles the label rules of a change, and names each origin of predictions so that they can be kept under it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from beam_jobs.changes.record import Rules
from beam_jobs.labels import prediction_tables
from beam_jobs.labels.teacher import files as teacher_files
from beam_jobs.launch import fingerprints
from beam_jobs.recipe import yaml_files
from beam_jobs.recipe.keys import Recipe, validated
from beam_jobs.recipe.settings import PseudoLabels, is_function
from prebatch.errors import UsageError
from prebatch.format.manifest import Manifest

KEYS = "labelled", "pseudo_labels", "depends"
SELECTING = "min_confidence", "max_per_class"

_ORIGINS = "table", "teacher", "label_key"
_OF_MODELS = "top_k", "class_map"
_STORED = "stored"  # The predictions that a build took from a table or from the records.


def of_build(built: Manifest) -> Rules:
    recipe, teacher = built.recipe, built.provenance.get("teacher")
    origin = recipe.get("pseudo_labels")
    name = of_model(teacher["fingerprint"], origin) if teacher and origin else _STORED if origin else ""
    keeps_true = bool(recipe.get("unlabelled") or (origin and origin.get("label_key")))
    return Rules(recipe.get("labelled"), origin, name, recipe.get("depends", []), keeps_true)


def of_model(fingerprint: str, settings: Mapping[str, Any]) -> str:
    shaping = {
        key: value
        for key, value in sorted(settings.items())
        if key not in fingerprints.NOT_IN_PREDICTIONS and value != PseudoLabels.model_fields[key].default
    }
    return f"model {fingerprints.of(fingerprint, shaping)}"


def is_model(name: str) -> bool:
    return name.startswith("model")


def is_set(overrides: Mapping[str, Any], key: str) -> bool:
    """`key` may be dotted, and so may the overrides."""
    found: Any = yaml_files.overridden({}, overrides)
    for name in key.split("."):
        if not isinstance(found, dict) or name not in found:
            return False
        found = found[name]
    return True


def updated(rules: Rules, overrides: Mapping[str, Any]) -> Rules:
    """Keys that are not set stay. A file is looked at only if it is named anew, or if the model must run again."""
    given = yaml_files.overridden({}, overrides)
    if "labelled" in given:
        rules = dataclasses.replace(rules, labelled=_checked(labelled=given["labelled"]).labelled)
    if "depends" in given:
        rules = dataclasses.replace(rules, depends=list(_checked(depends=given["depends"]).depends))
    if "pseudo_labels" not in given and not ("depends" in given and rules.pseudo_labels):
        return rules
    new, old = given.get("pseudo_labels", {}), rules.pseudo_labels or {}
    if new is None:
        return dataclasses.replace(rules, pseudo_labels=None, teacher="")
    if not isinstance(new, dict):
        raise UsageError("pseudo_labels holds keys, as in --set pseudo_labels.table=FILE.")
    if new.get("label_key") and new["label_key"] != old.get("label_key"):
        raise UsageError("pseudo_labels.label_key reads the raw records, so only `prebatch build` can set it.")
    if is_named := any(new.get(key) for key in _ORIGINS):
        # How a model is run carries over only to another of its kind.
        kinds = {is_function(one["teacher"]) if one.get("teacher") else None for one in (old, new)}
        is_same_kind = kinds in ({True}, {False})
        old = {key: old[key] for key in old if key in SELECTING or (is_same_kind and key not in _ORIGINS)}
    elif not old:
        raise UsageError("The dataset has no predictions yet. Set pseudo_labels.table or pseudo_labels.teacher too.")
    merged = {key: value for key, value in (old | new).items() if value is not None}
    reshapes = "depends" in given or bool(new.keys() - fingerprints.NOT_IN_PREDICTIONS)
    if is_named or (merged.get("teacher") and reshapes):
        settings = _dumped(merged)
        return dataclasses.replace(rules, pseudo_labels=settings, teacher=name_of(settings, rules.depends))
    if stray := [key for key in _OF_MODELS if new.get(key)]:
        raise UsageError(f"pseudo_labels.{stray[0]} needs pseudo_labels.teacher.")
    if not any(key in merged for key in _ORIGINS):
        raise UsageError("To use no predictions, give --set pseudo_labels=null.")
    rest = _dumped({key: merged[key] for key in merged if key not in (*_ORIGINS, *_OF_MODELS)} | {"label_key": "-"})
    return dataclasses.replace(rules, pseudo_labels=rest | {key: merged.get(key) for key in (*_ORIGINS, *_OF_MODELS)})


def name_of(settings: Mapping[str, Any], depends: list[str]) -> str:
    if settings.get("teacher"):
        return of_model(teacher_files.identify(settings["teacher"], depends).fingerprint, settings)
    if settings.get("table"):
        urls = [file.url for file in prediction_tables.files(settings["table"])]
        return f"table {fingerprints.of(fingerprints.contents(urls))}"
    return _STORED


def _dumped(settings: dict[str, Any]) -> dict[str, Any]:
    return _checked(pseudo_labels=settings).model_dump(mode="json")["pseudo_labels"]


def _checked(**keys: Any) -> Recipe:
    return validated(Recipe, {"source": "", **keys})
