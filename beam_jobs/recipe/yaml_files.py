"""Finds a recipe's YAML, parses it safely, and applies `--set`."""

import importlib.resources
import os
from collections.abc import Mapping
from typing import Any

import yaml

from beam_jobs.formats import keylists
from prebatch import storage
from prebatch.errors import UsageError, unknown

MAX_BYTES = 1 << 20
MAX_VALUES = 200_000  # With aliases expanded.


def built_in() -> dict[str, str]:
    """Each built-in recipe's text, by name."""
    files = sorted((importlib.resources.files("beam_jobs.recipe") / "built_in").iterdir(), key=lambda file: file.name)
    return {file.name[:-5]: file.read_text("utf-8") for file in files if file.name.endswith(".yaml")}


def read(name_or_file: str) -> dict[str, Any]:
    texts = built_in()
    if name_or_file in texts:
        return read_mapping(texts[name_or_file], name_or_file)
    if storage.stat(storage.absolute(name_or_file)) is None and not set("./") & set(name_or_file):
        raise unknown("recipe", name_or_file, texts)
    return read_file(name_or_file)


def read_file(file: str) -> dict[str, Any]:
    return read_mapping(file_text(file), file)


def file_text(file: str) -> str:
    info = storage.stat(storage.absolute(file))
    if info is None or info.is_folder:
        raise UsageError(f"There is no YAML file at {file}.")
    if info.size > MAX_BYTES:
        raise UsageError(f"{file} is over the limit of 1 MB for a YAML file.")
    return keylists.read_text(info.url)


def read_mapping(text: str, where: str) -> dict[str, Any]:
    values = parse(text, where)
    if not isinstance(values, dict):
        raise UsageError(f"{where} must be YAML lines of the form `key: value`.")
    return values


def parse(text: str, where: str) -> Any:
    try:
        _check(yaml.compose(text, yaml.SafeLoader), where)
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{where}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{where} is not valid YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise UsageError(f"{where} is nested too deeply.") from None


def parse_assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise UsageError(f"--set takes KEY=VALUE, not {text!r}.")
    return key.strip(), parse(value, f"--set {key}")


def plain(value: Any) -> Any:
    """A Python caller's value as YAML would give it: a path as text, and a function or class by its import path."""
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if callable(value):
        name = getattr(value, "__qualname__", "<")
        if "<" in name:
            raise UsageError(f"Workers cannot find {value!r}. Define it with `def`, outside any other function.")
        return f"{value.__module__}:{name}"
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Sets keys, which may be dotted."""
    result = dict(values)
    for dotted, value in overrides.items():
        key, _, rest = dotted.partition(".")
        if rest:
            inner = result.get(key) or {}
            if not isinstance(inner, dict):
                if key not in ("preprocess", "online"):
                    raise UsageError(f"Cannot set {dotted}: {key} holds {inner!r}, not a map.")
                inner = {"default": inner}
            value = overridden(inner, {rest: value})
        result[key] = value
    return result


def _check(root: yaml.Node | None, where: str) -> None:
    """Refuses a repeated key, of which YAML would keep the last without a word, and aliases that multiply."""
    pending = [root]
    seen = 0
    while pending:
        node = pending.pop()
        seen += 1
        if seen + len(pending) > MAX_VALUES:
            raise UsageError(f"{where} expands to over {MAX_VALUES:,} values.")
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            names = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in names:
                        raise UsageError(f"{where}, line {key.start_mark.line + 1}: {key.value!r} is set twice.")
                    names.add(key.value)
                pending += key, value
