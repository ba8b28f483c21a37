"""The pipeline's own recipe keys; a source holds the others. docs/building/recipes.md describes each."""

import typing
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic

from beam_jobs.recipe import filter_calls
from beam_jobs.recipe.settings import FoundFile, PseudoLabels, Settings, SideFile, listed
from prebatch import storage
from prebatch.errors import UsageError, unknown
from prebatch.format import roles
from prebatch.format.splits import LABELLED_SUFFIX
from prebatch.writer import cuts, encoders

HELD_OUT = "val"
NEAR_THRESHOLD, NEAR_DISTANCE = 0.75, 20
SPLIT_PREFIX = "split:"  # In `decontaminate`, for what is no path.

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


def _benchmarks(named: list[str]) -> list[str]:
    return [name if name.startswith(SPLIT_PREFIX) else FoundFile(storage.absolute(name)) for name in named]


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
OnlineOps = Annotated[str | dict[str, Any], pydantic.BeforeValidator(_op_strings)]  # A split may have `views`.
Names = Annotated[list[str], pydantic.BeforeValidator(_names)]
_Filters = Annotated[list[str], pydantic.BeforeValidator(filter_calls.entries)]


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
    """Full passes over the first training split. docs/building/analysis.md describes each key."""

    statistics: Annotated[list[str], _columns("image")] = []
    class_counts: Annotated[list[str], _columns("label")] = []
    vocabularies: Annotated[dict[str, Vocabulary], pydantic.BeforeValidator(_vocabularies)] = {}
    preprocessing_fn: str | None = None
    lists: Literal["ragged", "sparse"] = "ragged"

    def __bool__(self) -> bool:
        return bool(self.statistics or self.class_counts or self.vocabularies or self.preprocessing_fn)


def _roles(value: dict[str, str]) -> dict[str, str]:
    try:
        return roles.checked(value)
    except UsageError as error:
        raise ValueError(str(error)) from None


class Recipe(Settings):
    description: str = ""
    source: str

    seed: int = 0
    stored_batch: Annotated[int, pydantic.Field(ge=1, le=cuts.MAX_STORED_BATCH)] | None = None
    shard_bytes: Annotated[int, pydantic.Field(ge=1, le=2 << 30)] = cuts.SHARD_BYTES
    codecs: dict[str, str | dict[str, Any]] = {}

    exif: Literal["apply", "ignore"] | None = None  # None leaves it to the source, here and in the next two.
    alpha: Literal["auto", "white", "black", "drop"] | None = None
    bit_depth: Annotated[int, pydantic.Field(ge=8, le=16)] | None = None
    unread: Literal["error", "skip"] = "error"

    dialect: Literal["s4l", "isa"] = "s4l"
    preprocess: OpStrings = ""
    online: OnlineOps = ""
    ops: dict[str, str] = {}
    depends: Annotated[list[SideFile], pydantic.BeforeValidator(_names)] = []
    roles: Annotated[dict[str, str], pydantic.AfterValidator(_roles)] = {}

    max_bad: Annotated[int | float, pydantic.BeforeValidator(_count_or_fraction)] = 0
    drop_empty_masks: Names = []
    filters: _Filters = []
    filters_after_preprocess: _Filters = []
    subset: SideFile | None = None
    subset_splits: Names = []
    dedupe: str | None = None
    near_dedupe: str | None = None
    near_threshold: Annotated[float, pydantic.Field(ge=0.5, le=1)] = NEAR_THRESHOLD
    near_distance: Annotated[int, pydantic.Field(ge=0, le=32)] = NEAR_DISTANCE
    evaluation_overlap: Literal["report", "drop"] | None = None  # None drops, if rows are compared.
    decontaminate: Annotated[Names, pydantic.AfterValidator(_benchmarks)] = []
    decontaminate_column: str | None = None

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

    @pydantic.model_validator(mode="after")
    def _knows_what_to_compare(self) -> Self:
        if self.evaluation_overlap == "drop" and not (self.dedupe or self.near_dedupe):
            raise ValueError(
                "evaluation_overlap needs `dedupe` or `near_dedupe`, the column by which rows are compared"
            )
        if (self.near_threshold, self.near_distance) != (NEAR_THRESHOLD, NEAR_DISTANCE) and not self.near_dedupe:
            raise ValueError("near_threshold and near_distance need `near_dedupe`, the column that is compared")
        if self.decontaminate_column and not self.decontaminate:
            raise ValueError("decontaminate_column needs `decontaminate`, the texts to look for")
        return self

    @property
    def lossy_codecs(self) -> dict[str, str | dict[str, Any]]:
        """The `codecs` that give back other pixels than they were given."""
        lossy = encoders.Jpeg | encoders.Blocks
        return {name: codec for name, codec in self.codecs.items() if isinstance(encoders.encoder(codec), lossy)}

    @property
    def plugins(self) -> list[str]:
        """The import paths of the user's own code that works on records."""
        own_source = [self.source] if set(".:") & set(self.source) else []
        filters = map(filter_calls.path_of, [*self.filters, *self.filters_after_preprocess])
        return [*own_source, *filters, *self.ops.values()]


def validated(kind: type[S], values: dict[str, Any]) -> S:
    empty = {key for key, value in values.items() if value is None and not _allows_none(kind, key)}
    try:
        return kind.model_validate({key: value for key, value in values.items() if key not in empty})
    except pydantic.ValidationError as failure:
        errors = failure.errors()
        error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
        path = [str(part) for part in error["loc"]]
        if error["type"] == "extra_forbidden":
            inner = keys_within(kind.model_fields[path[0]].annotation)
            raise unknown(f"key in {path[0]}", path[-1], inner) from None
        problem = error["msg"].removeprefix("Value error, ").rstrip(".")
        given = "" if error["type"] in ("value_error", "missing") else f", not {error['input']!r:.80}"
        message = f"{'Recipe key ' + '.'.join(path) if path else 'Recipe'}: {problem}{given}"
        raise UsageError(message if message.endswith("?") else message + ".") from None


def _allows_none(kind: type[Settings], key: str) -> bool:
    return type(None) in typing.get_args(kind.model_fields[key].annotation)


def keys_within(annotation: Any) -> set[str]:
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        fields = annotation.model_fields
        return set(fields).union(*(keys_within(field.annotation) for field in fields.values()))
    return set().union(*map(keys_within, typing.get_args(annotation)))
