"""Finds the source that a recipe names, and shares the recipe's keys between it and the pipeline."""

import functools
import importlib
import pathlib
import re
from collections.abc import Mapping
from typing import Any

from beam_jobs.recipe import filter_calls, plugins
from beam_jobs.recipe.keys import Recipe, validated
from beam_jobs.recipe.settings import HUB, FoundFile, Settings
from beam_jobs.source import Source
from prebatch.errors import UsageError, unknown

_PLUGIN_FILE = re.compile(r".+\.py:\w+")
_FILTER_KEYS = "filters", "filters_after_preprocess"


def resolve(values: Mapping[str, Any]) -> tuple[Recipe, Source]:
    """Validates a recipe's keys. A key left empty takes its default."""
    if "source" not in values:
        misspelt = [key for key in values if str(key).strip().lower() == "source"]
        advice = f"Write {misspelt[0]!r} in lower case" if misspelt else "Start from one of `prebatch recipes`"
        raise UsageError(f"The recipe has no `source` key. {advice}.")
    kind = source_class(str(values["source"]))
    values = {**kind.RECIPE_DEFAULTS, **values}
    valid = Recipe.model_fields.keys() | kind.model_fields.keys()
    for key in values:
        if key not in valid:
            raise unknown("recipe key", key, valid)
    for group in ("pseudo_labels", "analysis"):
        if isinstance(values.get(group), dict):
            values = {**values, group: {key: one for key, one in values[group].items() if one is not None} or None}
    recipe = validated(Recipe, {key: values[key] for key in Recipe.model_fields if values.get(key) is not None})
    shared = {key: getattr(recipe, key) for key in recipe.model_fields_set}
    return recipe, validated(kind, {key: shared.get(key, values[key]) for key in kind.model_fields if key in values})


def as_json(recipe: Recipe, source: Source) -> dict[str, Any]:
    """Every key with its value, in a form that `resolve` takes back."""
    own = source.model_dump(mode="json", exclude={"roles"})  # The recipe's `roles` also hold those that a plan found.
    return {**recipe.model_dump(mode="json"), **own}


def files_of(*groups: Settings) -> dict[str, list[str]]:
    """By key, the side files, plug-in files and models on the Hub that a recipe names."""
    by_key: dict[str, list[str]] = {}
    for key, value in (item for group in groups for item in group):
        values = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        for one in map(filter_calls.path_of, values) if key in _FILTER_KEYS else values:
            if isinstance(one, Settings):
                by_key |= files_of(one)
            elif isinstance(one, FoundFile) or (
                isinstance(one, str) and (_PLUGIN_FILE.fullmatch(one) or one.startswith(HUB))
            ):
                by_key.setdefault(key, []).append(one)
    return by_key


def unlabelled_source(recipe: Recipe) -> Source:
    """Reads the further photos that `unlabelled` names."""
    from beam_jobs.sources.images.image_folder import UnlabelledImages

    return UnlabelledImages(
        split=recipe.training_splits[0],
        exif=recipe.exif,
        alpha=recipe.alpha,
        bit_depth=recipe.bit_depth,
        unread=recipe.unread,
    )


def source_class(name: str) -> type[Source]:
    if module := _built_in().get(name):
        return importlib.import_module(module).SOURCE
    if not set(".:") & set(name):
        raise unknown("source", name, _built_in())
    kind = plugins.load(name)
    if not (isinstance(kind, type) and issubclass(kind, Source)):
        raise UsageError(f"The source {name} must be a subclass of beam_jobs.source.Source.")
    return kind


@functools.cache
def _built_in() -> dict[str, str]:
    """Each module that sets `SOURCE`, by its file's name. Reading them is far quicker than importing them all."""
    root = pathlib.Path(__file__).parent
    return {
        file.stem: ".".join((str(__package__), *file.relative_to(root).with_suffix("").parts))
        for file in root.rglob("*.py")
        if any(line.startswith(b"SOURCE = ") for line in file.read_bytes().splitlines())
    }
