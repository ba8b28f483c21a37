"""A dataset's label rules, how `--set` changes them, and the names under which predictions are kept."""

import copy
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import xxhash

from beam_jobs.labels.teacher import files as teacher_files
from beam_jobs.recipe import yaml_files
from beam_jobs.recipe.keys import Recipe, validated
from beam_jobs.recipe.settings import NOT_IN_PREDICTIONS, PseudoLabels, is_function
from prebatch.errors import UsageError
from prebatch.format.manifest import Manifest
from prebatch.table.commit import Change

KEYS = "labelled", "pseudo_labels", "depends"
SELECTING = "min_confidence", "max_per_class"
NOTE = "label rules"  # In a table's notes.

_ORIGINS = "table", "teacher", "label_key"
_OF_MODELS = "top_k", "class_map"
STORED = "stored"  # Names the predictions from a table, or from the records.


@dataclasses.dataclass
class LabelRules:
    labelled: str | None = None
    pseudo_labels: dict[str, Any] | None = None  # As JSON, since the files that it names may be gone.
    teacher: str = ""  # Names the predictions in use, whether a model or a table gave them.
    depends: list[str] = dataclasses.field(default_factory=list)
    keeps_true: bool = False  # Whether true labels stay although no list says so.
    reads: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # By teacher, where it is known.
    is_migrated: bool = False  # The teacher was named by a release that summed up code in another way.

    @property
    def pseudo(self) -> PseudoLabels | None:
        return PseudoLabels.model_construct(**self.pseudo_labels) if self.pseudo_labels else None

    @property
    def has_twins(self) -> bool:
        return bool(self.labelled or self.keeps_true)

    @property
    def apply(self) -> bool:
        return bool(self.has_twins or self.pseudo_labels)

    def save(self, change: Change) -> None:
        change.state.notes[NOTE] = dataclasses.asdict(self)
        for key in ("labelled", "pseudo_labels"):
            if getattr(self, key) or key in change.recipe:
                change.recipe[key] = getattr(self, key)


def of(change: Change) -> LabelRules:
    """A copy, to `save` once it is changed."""
    return LabelRules(**copy.deepcopy(change.state.notes[NOTE]))


def of_build(built: Manifest) -> LabelRules:
    recipe = built.recipe
    teacher = built.provenance.get("teacher")
    pseudo = recipe.get("pseudo_labels")
    keeps_true = bool(recipe.get("unlabelled") or (pseudo and pseudo.get("label_key")))
    rules = LabelRules(recipe.get("labelled"), pseudo, STORED if pseudo else "", recipe.get("depends", []), keeps_true)
    if teacher and pseudo:
        rules.teacher = _of_model(teacher["fingerprint"], pseudo)
        rules.is_migrated = not built.table
        rules.reads = {rules.teacher: teacher["reads"]} if teacher.get("reads") else {}
    return rules


def _of_model(fingerprint: str, settings: Mapping[str, Any]) -> str:
    shaping = {
        key: value
        for key, value in sorted(settings.items())
        if key not in NOT_IN_PREDICTIONS and value != PseudoLabels.model_fields[key].default
    }
    described = "".join(f"{json.dumps(part)}\n" for part in (fingerprint, shaping))
    return f"model {xxhash.xxh3_128_hexdigest(described.encode())}"


def is_model(name: str) -> bool:
    return name.startswith("model")


def is_as_before(change: Change) -> bool:
    """Whether the predictions in use are those that the change started with."""
    return change.notes_at_start[NOTE]["teacher"] == change.state.notes[NOTE]["teacher"]


def names_model(overrides: Mapping[str, Any]) -> bool:
    """Whether they set anything that bears on what a model says."""
    given = yaml_files.overridden({}, overrides)
    return "depends" in given or bool((given.get("pseudo_labels") or {}).keys() - {"batch_size", *SELECTING})


def is_set(overrides: Mapping[str, Any], key: str) -> bool:
    """`key` may be dotted, and so may the overrides."""
    level: Any = yaml_files.overridden({}, overrides)
    for name in key.split("."):
        if not isinstance(level, dict) or name not in level:
            return False
        level = level[name]
    return True


def updated(rules: LabelRules, overrides: Mapping[str, Any]) -> LabelRules:
    """Keys that are not set stay. A file is looked at only if it is named anew, or if the model must run again."""
    given = yaml_files.overridden({}, overrides)
    if "labelled" in given:
        rules = dataclasses.replace(rules, labelled=_checked(labelled=given["labelled"]).labelled)
    if "depends" in given:
        rules = dataclasses.replace(rules, depends=list(_checked(depends=given["depends"]).depends))
    if "pseudo_labels" not in given and not ("depends" in given and rules.pseudo_labels):
        return rules
    new = given.get("pseudo_labels", {})
    old = rules.pseudo_labels or {}
    if new is None:
        return dataclasses.replace(rules, pseudo_labels=None, teacher="")
    if not isinstance(new, dict):
        raise UsageError("pseudo_labels holds keys, as in --set pseudo_labels.table=FILE.")
    if new.get("label_key") and new["label_key"] != old.get("label_key"):
        raise UsageError("pseudo_labels.label_key reads the raw records, so only `prebatch build` can set it.")
    is_named = any(new.get(key) for key in _ORIGINS)
    if is_named:
        # How a model is run carries over only to another of its kind.
        kinds = {is_function(one["teacher"]) if one.get("teacher") else None for one in (old, new)}
        is_same_kind = kinds in ({True}, {False})
        old = {key: old[key] for key in old if key in SELECTING or (is_same_kind and key not in _ORIGINS)}
    elif not old:
        raise UsageError("The dataset has no predictions yet. Set pseudo_labels.table or pseudo_labels.teacher too.")
    merged = {key: value for key, value in (old | new).items() if value is not None}
    reshapes = "depends" in given or bool(new.keys() - NOT_IN_PREDICTIONS)
    if is_named or (merged.get("teacher") and reshapes):
        settings = _dumped(merged)
        return dataclasses.replace(
            rules, pseudo_labels=settings, teacher=name_of(settings, rules.depends), is_migrated=False
        )
    if stray := [key for key in _OF_MODELS if new.get(key)]:
        raise UsageError(f"pseudo_labels.{stray[0]} needs pseudo_labels.teacher.")
    if not any(key in merged for key in _ORIGINS):
        raise UsageError("To use no predictions, give --set pseudo_labels=null.")
    # These name files that may be gone, so a stand-in takes their place while the other keys are checked.
    unchecked = {key: merged.get(key) for key in (*_ORIGINS, *_OF_MODELS)}
    others = {key: value for key, value in merged.items() if key not in unchecked}
    return dataclasses.replace(rules, pseudo_labels=_dumped(others | {"label_key": "-"}) | unchecked)


def name_of(settings: Mapping[str, Any], depends: list[str]) -> str:
    if settings.get("teacher"):
        return _of_model(teacher_files.identify(settings["teacher"], depends).fingerprint, settings)
    return STORED


def _dumped(settings: dict[str, Any]) -> dict[str, Any]:
    return _checked(pseudo_labels=settings).model_dump(mode="json")["pseudo_labels"]


def _checked(**keys: Any) -> Recipe:
    return validated(Recipe, {"source": "", **keys})
