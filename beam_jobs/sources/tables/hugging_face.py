"""What a Hugging Face dataset says about itself: configurations, splits and the names of classes."""

import dataclasses
import fnmatch
import json
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import yaml

from beam_jobs.formats.tables import format_of
from beam_jobs.sources import split_names
from prebatch import storage
from prebatch.errors import InputError, UsageError, unknown

NOTES = frozenset({"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"})

_SHARD = re.compile(r"(?P<split>\w+)-\d{5}-of-\d{5}(-\w+)?\.(parquet|arrow)")
_CONVERTED = re.compile(r"(?P<config>[^/]+)/(partial-)?(?P<split>\w+)/\d{4}\.parquet")  # The Hub's own conversion.
_SLICE = re.compile(r"=|^\d[\d/_-]*$")  # Such a folder, as `lang=en` or `2021/03`, holds a part of one table.
_FRONT_MATTER = re.compile(r"\ufeff?\s*---\s*\n(.*?)\n---", re.DOTALL)
_MAX_CARD_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Chosen:
    """The files of one configuration, as paths below the input."""

    splits: dict[str, str | None]  # Each file, with its split where the dataset names it.
    notes: list[str] = dataclasses.field(default_factory=list)  # The files that said so.
    classes: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # By column, from the README.


def choose(root: str, paths: Sequence[str], tables: Sequence[str], config: str | None) -> Chosen:
    """`paths` are all the files in the folder `root`, and `tables` those that are named like one."""
    card = _card(storage.join(root, "README.md")) if "README.md" in paths else {}
    try:
        configs = {str(one["config_name"]): _listed(one, tables) for one in card.get("configs", ()) if _is_map(one)}
        notes, present = ["README.md"] * bool(card), set(paths)
        configs = {name: files for name, files in configs.items() if files}  # A download often has only some.
        if not configs and (states := [path for path in paths if storage.name(path) == "state.json"]):
            configs, notes = _saved(root, states, present), states
        configs = configs or _by_folder(tables)
        name = _one_of(root, configs, config)
        return Chosen(configs[name], notes if card or configs[name] else [], _card_classes(card, name))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{root}: its README.md or state.json is not as Hugging Face writes it ({error!r}). "
            "Name the data files with a glob instead."
        ) from None


def splits_of_shards(paths: Sequence[str]) -> dict[str, str | None]:
    """In `data/unsupervised-00000-of-00001.parquet` beside `train-...`, the first word is a split's name."""
    named = {path: match["split"] for path in paths if (match := _SHARD.fullmatch(storage.name(path)))}
    are_splits = len(named) == len(paths) and any(
        name in split_names.WORDS or (storage.name(storage.parent(path)) == "data" and split_names.named_splits(name))
        for path, name in named.items()
    )
    return {path: named[path] if are_splits else None for path in paths}


def is_metadata(url: str) -> bool:
    """Whether a table describes the images of its folder."""
    return storage.name(url).startswith("metadata.")


def kind(feature: Any) -> str | None:
    """Such as `Image`, `Audio` or `ClassLabel`."""
    return feature.get("_type") if _is_map(feature) and isinstance(feature.get("_type"), str) else None


def class_names(feature: Any) -> list[str] | None:
    """Those of a `ClassLabel`, or of a list of them."""
    if isinstance(feature, list) and len(feature) == 1:
        feature = feature[0]
    elif kind(feature) in ("List", "LargeList", "Sequence"):
        feature = feature.get("feature")
    names = feature.get("names") if kind(feature) == "ClassLabel" else None
    return list(map(str, names)) if names and isinstance(names, list) else None


def _one_of(root: str, configs: Mapping[str, Any], config: str | None) -> str:
    if config is None and len(configs) > 1:
        names = ", ".join(list(configs)[:200]) + ", ..." * (len(configs) > 200)
        raise InputError(
            f"{root} has {len(configs)} configurations: {names}. Choose one, as in "
            f"--set config={next(iter(configs))}, or take several with a glob."
        )
    if config is not None and config not in configs:
        if list(configs) == [""]:
            raise UsageError(f"`config` is {config!r}, but {root} has no configurations. Leave it out.")
        raise unknown("config", config, configs)
    return next(iter(configs)) if config is None else config


def _card(url: str) -> dict[str, Any]:
    """The YAML at the top of a dataset's README. That of any other README is of no concern."""
    match = _FRONT_MATTER.match(storage.read(url, 0, _MAX_CARD_BYTES).decode(errors="replace"))
    if not match or not re.search(r"^(configs|dataset_info):", match[1], re.MULTILINE):
        return {}
    try:
        return dict(yaml.load(match[1], yaml.BaseLoader))  # All values stay text, such as the class `no`.
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{url} starts with YAML that is not valid: {' '.join(str(error).split())}.") from None


def _listed(config: Mapping[str, Any], tables: Sequence[str]) -> dict[str, str | None]:
    """`data_files` is a pattern, a list of them, or a list of splits with their patterns."""
    folder, entries = config.get("data_dir", ""), config.get("data_files", "**")
    if _is_map(entries):
        entries = [{"split": split, "path": path} for split, path in entries.items()]
    files: dict[str, str | None] = {}
    for entry in _as_list(entries):
        split, patterns = (entry["split"], entry["path"]) if _is_map(entry) else (None, entry)
        for pattern in (posixpath.normpath(posixpath.join(folder, one)) for one in _as_list(patterns)):
            named = [path for path in tables if _matches(path.split("/"), pattern.split("/"))]
            for path in named:
                if files.setdefault(path, split) != split:
                    raise InputError(f"README.md puts {path} in {files[path]} and in {split}. Name files with a glob.")
    return files if any(files.values()) else splits_of_shards(list(files))


def _matches(names: list[str], pattern: list[str]) -> bool:
    if not pattern or not names:
        return not pattern and not names
    if pattern[0] == "**":
        return any(_matches(names[skipped:], pattern[1:]) for skipped in range(len(names) + 1))
    return fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def _saved(root: str, states: list[str], paths: set[str]) -> dict[str, dict[str, str | None]]:
    """What `save_to_disk` wrote. A state lists the data files, beside which `map` leaves its caches."""
    configs: dict[str, dict[str, str | None]] = {}
    for state in states:
        folder = storage.parent(state)
        if storage.join(folder, "dataset_info.json") not in paths:
            continue
        try:
            said = json.loads(storage.read(storage.join(root, state)))
        except ValueError as error:
            raise InputError(f"{storage.join(root, state)} is not JSON: {error}.") from None
        above, name = storage.parent(folder), storage.name(folder)
        is_split = bool(folder) and (storage.join(above, "dataset_dict.json") in paths or name in split_names.WORDS)
        own = re.match(r"\w+$", said.get("_split") or "")
        for file in (storage.join(folder, one["filename"]) for one in said["_data_files"]):
            if file not in paths:
                raise InputError(f"{storage.join(root, file)} is missing, though its state.json lists it.")
            configs.setdefault(above if is_split else folder, {})[file] = name if is_split else own and own[0]
    return configs


def _by_folder(tables: Sequence[str]) -> dict[str, dict[str, str | None]]:
    """With no README, configurations are folders of shards, such as `en/train-00000-of-00001.parquet`."""
    shards = [path for path in tables if format_of(path) != "json"]
    converted = [match for match in map(_CONVERTED.fullmatch, shards) if match and not _is_part(match["config"])]
    if len(converted) == len(shards) and any(match["split"] in split_names.WORDS for match in converted):
        names = dict.fromkeys(match["config"] for match in converted)
        return {name: {one[0]: one["split"] for one in converted if one["config"] == name} for name in names}
    folders: dict[str, list[str]] = {}
    for path in shards:
        folders.setdefault(storage.parent(path), []).append(path)
    configs = {folder: splits_of_shards(files) for folder, files in folders.items()}
    if folders and not any(map(_is_part, folders)) and all(all(files.values()) for files in configs.values()):
        return configs
    return {"": dict.fromkeys(tables)}


def _is_part(folder: str) -> bool:
    return bool(_SLICE.search(folder) or split_names.named_splits(folder))


def _card_classes(card: Mapping[str, Any], config: str) -> dict[str, list[str]]:
    infos = [one for one in _as_list(card.get("dataset_info", [])) if _is_map(one)]
    classes = {}
    for info in infos if len(infos) == 1 else (one for one in infos if one.get("config_name") == config):
        for feature in filter(_is_map, info.get("features", ())):
            inner = feature.get("dtype") or feature.get("sequence") or feature.get("list")
            if _is_map(inner) and _is_map(inner.get("class_label")) and (names := inner["class_label"].get("names")):
                classes[feature["name"]] = [names[str(n)] for n in range(len(names))] if _is_map(names) else names
    return classes


def _is_map(value: Any) -> bool:
    return isinstance(value, dict)


def _as_list(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list) else [value]
