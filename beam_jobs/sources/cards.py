"""Reads a dataset card: the YAML at the top of a Hugging Face dataset's README."""

import codecs
import dataclasses
import fnmatch
import functools
import json
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Literal

import pydantic
import yaml

from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo

README, _YAML, _OLD_INFOS = "README.md", ".huggingface.yaml", "dataset_infos.json"
_NOTES = frozenset({_OLD_INFOS, "dataset_info.json", "dataset_dict.json", "state.json"})

_FRONT_MATTER = re.compile(r"\ufeff?\s*---\s*\n(.*?)\n---", re.DOTALL)
_OWN_KEYS = re.compile(r"^(configs|dataset_info):", re.MULTILINE)
_MAX_BYTES = 16 << 20
_MAX_PATTERNS = 1_000_000
# Entries that change no row here, whatever their value. A bad row is a matter for `max_bad`.
_HARMLESS = frozenset(
    {
        *("config_name", "data_files", "data_dir", "default", "description", "version", "features"),
        *("chunksize", "batch_size", "block_size", "use_threads", "memory_map", "engine", "verbose", "low_memory"),
        *("on_bad_lines", "error_bad_lines", "warn_bad_lines", "on_bad_files", "float_precision", "mangle_dupe_cols"),
        *("keep_default_na", "na_filter", "skipinitialspace", "decode_num_threads", "on_mixed_types"),
    }
)
# Entries that are honoured only at these values.
_USUAL: dict[str, tuple[Any, ...]] = {
    "decimal": (".",),
    "quotechar": ('"',),
    "doublequote": (True,),
    "skip_blank_lines": (True,),
    "skipfooter": (0,),
    "index_col": (False,),
    "lineterminator": ("\n",),
    "encoding_errors": ("strict",),
    "header": ("infer",),
}
_SYNONYMS = {"delimiter": "sep", "names": "column_names", "usecols": "columns"}

_Scalar = pydantic.StrictBool | pydantic.StrictInt | pydantic.StrictFloat | pydantic.StrictStr
_Filter = (
    tuple[str, Literal["=", "==", "!=", "<", "<=", ">", ">="], _Scalar]
    | tuple[str, Literal["in", "not in"], list[_Scalar]]
)
_Name = Annotated[str, pydantic.Field(coerce_numbers_to_str=True)]


class _CardOptions(pydantic.BaseModel, extra="forbid"):
    """The entries of a configuration that some recipe honours, as `datasets` names them."""

    sep: Annotated[str, pydantic.Field(pattern=r"^[\x01-\x09 !#-~]$")] | None = None
    column_names: list[_Name] | None = None
    header: Annotated[int, pydantic.Field(ge=0, strict=True)] | None = None
    skiprows: pydantic.NonNegativeInt = 0
    quoting: Literal[0, 1, 2, 3] = 0
    columns: list[str] | None = None
    filters: list[_Filter] | list[list[_Filter]] | None = None
    field: str | None = None
    encoding: str | None = None
    sample_by: Literal["line", "paragraph", "document"] = "line"
    keep_linebreaks: bool = False
    drop_labels: bool | None = None
    drop_metadata: bool | None = None


@dataclasses.dataclass(frozen=True)
class CardInfo:
    """What a card says of one configuration's rows."""

    counts: Mapping[str, int] = dataclasses.field(default_factory=dict)  # By split.
    classes: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)  # By column.
    strings: tuple[str, ...] = ()  # The columns of text.


@dataclasses.dataclass(frozen=True)
class Config:
    patterns: Mapping[str | None, list[str]]  # By split. None holds those that are given no split.
    lists_files: bool  # If not, the one pattern is all of its folder.
    is_default: bool
    has_options: bool


@dataclasses.dataclass(frozen=True)
class Card:
    folder: str
    files: list[FileInfo]  # The README comes first.
    configs: Mapping[str, Config]
    card_info: Mapping[str, CardInfo]  # By configuration.
    texts: list[str]  # The YAML, for the options, whose values have types.

    def options(self, config: str) -> dict[str, Any]:
        """How to read the files of `config`, such as `{"sep": ";"}`. An option that no recipe honours is an error."""
        if config not in self.configs or not self.configs[config].has_options:
            return {}
        entries = _merged(self.files[0].url, self.texts, yaml.SafeLoader)["configs"]
        given = _as_list(entries)[list(self.configs).index(config)]
        options = {
            _SYNONYMS.get(name, name): "\t" if value == "\\t" else value
            for name, value in given.items()
            if name not in _HARMLESS and value not in _USUAL.get(name, ()) and (value is not None or name == "header")
        }
        try:
            checked = _CardOptions.model_validate(options).model_dump(mode="json", exclude_unset=True)
            if "encoding" in checked and codecs.lookup(checked["encoding"]).name in ("utf-8", "utf-8-sig", "ascii"):
                del checked["encoding"]
        except pydantic.ValidationError as error:
            raise _not_honoured(str(error.errors()[0]["loc"][0])) from None
        except LookupError:
            raise _not_honoured("encoding") from None
        return checked

    def info_of(self, config: str) -> CardInfo:
        if config in self.card_info:
            return self.card_info[config]
        if len(self.card_info) != 1:
            return CardInfo()
        (only,) = self.card_info.values()
        return dataclasses.replace(only, counts={}) if self.configs or config else only


def read(folder: str) -> Card | None:
    """The card of the dataset in `folder`, or None if it has none. Any other README is of no concern."""
    files, texts = [], []
    for name in (README, _YAML):
        if (file := storage.stat(storage.join(folder, name))) and not file.is_folder:
            text = storage.read(file.url, 0, _MAX_BYTES).decode(errors="replace")
            if name == README:
                text = match[1] if (match := _FRONT_MATTER.match(text)) else ""
            if _OWN_KEYS.search(text):
                files.append(file)
                texts.append(text)
    # All values stay text, such as the class `no`.
    said = _merged(files[0].url, texts, yaml.BaseLoader) if files else {}
    old = None if "dataset_info" in said else storage.stat(storage.join(folder, _OLD_INFOS))
    files += [old] if old else []
    try:
        configs = {one.get("config_name", "default"): _config(one) for one in _as_list(said.get("configs") or [])}
        card_info = {
            one.get("config_name", "default"): _card_info(one) for one in _as_list(said.get("dataset_info") or [])
        }
        if len(configs) < len(_as_list(said.get("configs") or [])):
            raise ValueError("two configurations have one name")
        if old:
            card_info = _old_card_info(json.loads(storage.read(old.url, 0, _MAX_BYTES)))
        for name, entry in zip(configs, _as_list(said.get("configs") or []), strict=True):
            if entry.get("features"):
                card_info[name] = dataclasses.replace(_card_info(entry), counts=card_info.get(name, CardInfo()).counts)
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise InputError(f"{files[0].url} is not as Hugging Face writes it ({error!r:.200}). Correct it.") from None
    return Card(folder, files, configs, card_info, texts) if configs or card_info else None


def require_honoured(options: Mapping[str, Any], honoured: Collection[str]) -> None:
    """Stops at one of a card's `options` that would change the rows, and is not among those `honoured`."""
    for name, value in options.items():
        if name not in honoured and value != _CardOptions.model_fields[name].default and value is not False:
            raise _not_honoured(name)


def matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    """Matches the whole of each path that one of a card's patterns, such as `data/**/train-*`, stands for."""
    return re.compile("|".join(map(_regex, patterns)) or "(?!)", re.DOTALL)


def is_note(path: str) -> bool:
    """Whether a file is one of those in which a Hugging Face dataset describes itself."""
    return storage.name(path) in _NOTES


def is_literal(pattern: str) -> bool:
    return not set("*?[") & set(pattern)


@functools.lru_cache(1024)
def _regex(pattern: str) -> str:
    *folders, name = re.sub(r"(\*\*/)+", "**/", pattern).split("/")
    pieces = ["(?:[^/]+/)*" if folder == "**" else _name_regex(folder) + "/" for folder in folders]
    return "".join(pieces) + (".+" if name == "**" else _name_regex(name))


def _name_regex(name: str) -> str:
    """As in `fnmatch`, a star between two pieces takes the first place that fits, so that time stays linear."""
    first, *rest = (
        "".join(
            "[^/]" if part == "?" else fnmatch.translate(part)[4:-3]
            for part in re.findall(r"\[.+?\]|.", piece, re.DOTALL)
        )
        for piece in re.split(r"\*+", name)
    )
    return first + "".join(f"(?>[^/]*?{piece})" for piece in rest[:-1]) + "".join(f"[^/]*{last}" for last in rest[-1:])


def _not_honoured(option: str) -> InputError:
    return InputError(
        f"The dataset's README sets `{option}` in a way that this recipe cannot honour. Load the dataset with "
        "`datasets`, and build from what its save_to_disk writes. If the option changes no row, take it out."
    )


def _merged(url: str, texts: list[str], loader: type) -> dict[str, Any]:
    try:
        return {key: value for text in texts for key, value in yaml.load(text, loader).items()}
    except (yaml.YAMLError, RecursionError, ValueError, AttributeError) as error:
        raise InputError(f"{url} starts with YAML that is not valid: {' '.join(str(error).split())}.") from None


def _config(entry: Mapping[str, Any]) -> Config:
    """`data_files` is a pattern, a list of them, or a list of splits with their patterns."""
    listed = entry.get("data_files") or "**"
    if isinstance(listed, dict):
        listed = [{"split": split, "path": path} for split, path in listed.items()]
    patterns: dict[str | None, list[str]] = {}
    for one in _as_list(listed):
        split, paths = (one["split"], one["path"]) if isinstance(one, dict) else (None, one)
        joined = (posixpath.normpath(posixpath.join(entry.get("data_dir", ""), path)) for path in _as_list(paths))
        patterns.setdefault(split, []).extend(joined)
        if len(patterns[split]) > _MAX_PATTERNS:
            raise ValueError(f"it lists over {_MAX_PATTERNS:,} files")
    is_default = entry.get("config_name", "default") == "default" or entry.get("default", "").lower() in ("true", "yes")
    return Config(patterns, bool(entry.get("data_files")), is_default, bool(entry.keys() - _HARMLESS))


def _card_info(info: Mapping[str, Any]) -> CardInfo:
    classes, strings = {}, []
    for feature in (one for one in _as_list(info.get("features") or []) if isinstance(one, dict)):
        inner = feature.get("dtype") or feature.get("sequence") or feature.get("list")
        if feature.get("dtype") in ("string", "large_string"):
            strings.append(feature["name"])
        elif isinstance(inner, dict) and isinstance(inner.get("class_label"), dict):
            names = inner["class_label"].get("names") or []
            classes[feature["name"]] = [names[str(n)] for n in range(len(names))] if isinstance(names, dict) else names
    return CardInfo(_counts(_as_list(info.get("splits") or [])), classes, tuple(strings))


def _old_card_info(infos: Mapping[str, Any]) -> dict[str, CardInfo]:
    card_info = {name: CardInfo(_counts((info.get("splits") or {}).values())) for name, info in infos.items()}
    return {"default": next(iter(card_info.values()))} if len(card_info) == 1 else card_info


def _counts(splits: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    """A count of 0, or none, says nothing."""
    return {one["name"]: count for one in splits if (count := int(one.get("num_examples") or 0))}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
