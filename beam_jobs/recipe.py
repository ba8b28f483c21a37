"""The recipe: the pipeline's keys, and the source that holds the others. docs/recipes.md describes each."""

import importlib
import pkgutil
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from beam_jobs import plugins, sources
from beam_jobs.settings import PseudoLabels, Settings, SideFile, listed
from beam_jobs.source import Source
from prebatch.dataset import LABELLED_SUFFIX
from prebatch.errors import UsageError, unknown

HELD_OUT = "val"

S = TypeVar("S", bound=Settings)


def _op_strings(value: Any) -> Any:
    """ISA's configs write a list of ops."""
    if isinstance(value, dict):
        return {split: _op_strings(ops) for split, ops in value.items()}
    return "|".join(map(str, value)) if isinstance(value, list) else value or ""


def _names(value: Any) -> Any:
    return listed(value) or []


def _without_twins(names: list[str]) -> list[str]:
    """A split and its `_labelled` twin are built together."""
    return list(dict.fromkeys(name.removesuffix(LABELLED_SUFFIX) for name in names))


def _count_or_fraction(value: Any) -> int | float:
    if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
        return value
    text = str(value).strip()
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        number = -1
    if text.isdigit() or (number > 1 and number.is_integer() and not text.endswith("%")):
        return int(number)
    if not 0 <= number <= 1:
        raise ValueError(f"give a count, such as 10, or a fraction, such as 0.001, not {value!r}")
    return number


OpStrings = Annotated[str | dict[str, str], pydantic.BeforeValidator(_op_strings)]
Names = Annotated[list[str], pydantic.BeforeValidator(_names)]


class Expected(Settings):
    """A dataset's published counts. A split's count is null where only its presence is known."""

    classes: int | None = None
    examples: dict[str, int | None] = {}


class Vocabulary(Settings):
    lowercase: bool = False
    top_k: pydantic.PositiveInt | None = None
    min_count: pydantic.PositiveInt = 1
    length: Annotated[int, pydantic.Field(ge=1, le=1 << 20)] | None = None


def _columns(usual: str) -> pydantic.BeforeValidator:
    """`true` stands for the usual column."""
    return pydantic.BeforeValidator(lambda value: [usual] if value is True else _names(value))


def _vocabularies(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: {} if options in (None, True) else options for name, options in value.items()}
    names = ["text"] if value is True else _names(value)
    return {str(name): {} for name in names} if isinstance(names, list) else value


class Analysis(Settings):
    """Full passes over the first training split. docs/analysis.md describes each key."""

    statistics: Annotated[list[str], _columns("image")] = []
    class_counts: Annotated[list[str], _columns("label")] = []
    vocabularies: Annotated[dict[str, Vocabulary], pydantic.BeforeValidator(_vocabularies)] = {}
    preprocessing_fn: str | None = None
    lists: Literal["ragged", "sparse"] = "ragged"

    def __bool__(self) -> bool:
        return bool(self.statistics or self.class_counts or self.vocabularies or self.preprocessing_fn)


class Recipe(Settings):
    description: str = ""
    source: str

    seed: int = 0
    stored_batch: Annotated[int, pydantic.Field(ge=1, le=65_536)] | None = None
    shard_bytes: Annotated[int, pydantic.Field(ge=1, le=2 << 30)] = 256 << 20
    codecs: dict[str, str | dict[str, Any]] = {}

    dialect: Literal["s4l", "isa"] = "s4l"
    preprocess: OpStrings = ""
    online: OpStrings = ""
    ops: dict[str, str] = {}
    roles: dict[str, Literal["image", "mask", "depth"]] = {}

    max_bad: Annotated[int | float, pydantic.BeforeValidator(_count_or_fraction)] = 0
    drop_empty_masks: Names = []
    filters: Names = []
    subset: SideFile | None = None
    subset_splits: Names = []

    splits: Annotated[Names, pydantic.AfterValidator(_without_twins)] = []
    training_splits: Annotated[Names, pydantic.Field(min_length=1)] = ["train"]
    unions: dict[str, Names] = {}
    holdout: Annotated[float, pydantic.Field(gt=0, lt=1)] | None = None

    classes: SideFile | None = None
    labelled: SideFile | None = None
    unlabelled: SideFile | None = None
    pseudo_labels: PseudoLabels | None = None

    analysis: Analysis | None = None

    expected: Expected = Expected()
    strict: bool = False


def resolve(values: Mapping[str, Any]) -> tuple[Recipe, Source]:
    """Validates a recipe's keys. A key left empty takes its default."""
    if "source" not in values:
        misspelt = [key for key in values if str(key).strip().lower() == "source"]
        advice = f"Write {misspelt[0]!r} in lower case" if misspelt else "Start from one of `prebatch recipes`"
        raise UsageError(f"The recipe has no `source` key. {advice}.")
    kind = _source_class(str(values["source"]))
    valid = Recipe.model_fields.keys() | kind.model_fields.keys()
    for key in values:
        if key not in valid:
            raise unknown("recipe key", key, valid)
    for group in ("pseudo_labels", "analysis"):
        if isinstance(values.get(group), dict):
            values = {**values, group: {key: one for key, one in values[group].items() if one is not None} or None}
    recipe = _validated(Recipe, {key: values[key] for key in Recipe.model_fields if values.get(key) is not None})
    shared = {key: getattr(recipe, key) for key in recipe.model_fields_set}
    return recipe, _validated(kind, {key: shared.get(key, values[key]) for key in kind.model_fields if key in values})


def as_json(recipe: Recipe, source: Source) -> dict[str, Any]:
    """Every key with its value, in a form that `resolve` takes back."""
    return {**recipe.model_dump(mode="json"), **source.model_dump(mode="json")}


def _source_class(name: str) -> type[Source]:
    built_in = [module.name for module in pkgutil.iter_modules(sources.__path__) if not module.ispkg]
    if name in built_in:
        return importlib.import_module(f"{sources.__name__}.{name}").SOURCE
    if not set(".:") & set(name):
        raise unknown("source", name, built_in)
    kind = plugins.load(name)
    if not (isinstance(kind, type) and issubclass(kind, Source)):
        raise UsageError(f"The source {name} must be a subclass of beam_jobs.source.Source.")
    return kind


def _validated(kind: type[S], values: dict[str, Any]) -> S:
    empty = {key for key, value in values.items() if value is None and not _allows_none(kind, key)}
    try:
        return kind.model_validate({key: value for key, value in values.items() if key not in empty})
    except pydantic.ValidationError as failure:
        errors = failure.errors()
        error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
        path = [str(part) for part in error["loc"]]
        if error["type"] == "extra_forbidden":
            inner = _keys_within(kind.model_fields[path[0]].annotation)
            raise unknown(f"key in {path[0]}", path[-1], inner) from None
        problem = error["msg"].removeprefix("Value error, ").rstrip(".")
        given = "" if error["type"] in ("value_error", "missing") else f", not {error['input']!r:.80}"
        message = f"{'Recipe key ' + '.'.join(path) if path else 'Recipe'}: {problem}{given}"
        raise UsageError(message if message.endswith("?") else message + ".") from None


def _allows_none(kind: type[Settings], key: str) -> bool:
    return type(None) in typing.get_args(kind.model_fields[key].annotation)


def _keys_within(annotation: Any) -> set[str]:
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        fields = annotation.model_fields
        return set(fields).union(*(_keys_within(field.annotation) for field in fields.values()))
    return set().union(*map(_keys_within, typing.get_args(annotation)))
