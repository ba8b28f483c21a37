"""The base of every group of recipe keys, and the groups that sources share with the pipeline."""

from typing import Annotated, Literal, Self

import pydantic

from prebatch import storage


def _existing(url: str) -> str:
    resolved = storage.absolute(url)
    if storage.stat(resolved) is None:
        raise ValueError(f"{resolved} does not exist")
    return resolved


# A path or URL that a recipe names. Relative paths start at the working directory.
SideFile = Annotated[str, pydantic.AfterValidator(_existing)]


class Settings(pydantic.BaseModel):
    """Annotated fields are recipe keys; any other key is refused."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


class PseudoLabels(Settings):
    """Where predictions come from, and which of them are kept."""

    table: SideFile | None = None
    teacher: str | None = None
    label_key: str | None = None

    original_label_key: str | None = None
    flag_key: str | None = None

    views: Literal["center", "five_crops", "five_crops_four_rotations"] = "center"

    min_confidence: Annotated[float, pydantic.Field(ge=0, le=1)] | None = None
    max_per_class: pydantic.PositiveInt | None = None

    @property
    def selects(self) -> bool:
        return self.min_confidence is not None or self.max_per_class is not None

    @pydantic.model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.table, self.teacher, self.label_key)) != 1:
            raise ValueError("set exactly one of table, teacher and label_key")
        return self
