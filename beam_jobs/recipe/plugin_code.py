"""Knows a plug-in by its code: the file that defines it, and the files that this imports."""

import functools
import inspect
import os
import pathlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import xxhash

from beam_jobs.recipe import imports, plugins
from beam_jobs.recipe.imports import Imports
from prebatch.errors import UsageError

_CONSTANTS = bool, int, float, str, bytes, type(None)


class Code(NamedTuple):
    checksum: str  # Of the user's own files. It is the same on any machine, and in any folder.
    installed: dict[str, str]  # Where each installed package that they import lies, by name.
    files: dict[str, str]  # The checksum of each of the user's own files, by path.

    def libraries(self) -> dict[str, str]:
        """A checksum of each installed package, for work that is to be done again after an upgrade."""
        return {name: _of_package(place) for name, place in sorted(self.installed.items())}


class _Imported(NamedTuple):
    """A module when it was first seen."""

    spec: Any  # A reload replaces it.
    checksums: dict[str, str]  # By path, of the plug-in's files as they were then.


_imported: dict[str, _Imported] = {}


def of(path: str) -> Code:
    """What a plug-in's results depend on, but for the data that it reads.

    Args:
        path: `package.module:name` or `file.py:name`.

    Raises:
        UsageError: It cannot be loaded, or one of its files was edited after this process had imported it.

    Example:
        is_stale = plugin_code.of("my_model.py:load").checksum != recorded_checksum
    """
    plugin = inspect.unwrap(plugins.load(path))
    plugin = getattr(plugin, "func", plugin)
    defining = inspect.getmodule(plugin)
    named = plugins.module_named_by(path)
    members = vars(plugin).values() if isinstance(plugin, type) else [plugin]
    functions = [member for member in members if inspect.isfunction(member)]
    file = _file_of(defining)
    used = {} if file else _globals_used(functions)  # A notebook has no file that would show them.

    roots = [module for module in (named, defining) if module]
    held = [value for module in roots if _file_of(module) for value in _held_by(module)]
    names = [module.__name__ for module in roots] + sorted(_modules_of([*held, *used.values()]))
    reached = imports.reached_from(names or [""], os.path.dirname(_file_of(named) or "") or None)
    if not _is_as_imported(reached):
        return of(path)

    text = pathlib.Path(file).read_bytes() if file else b""
    digest = xxhash.xxh3_64(text + repr([_spelt_out(function.__code__) for function in functions]).encode())
    others = [(os.path.basename(other), source.text) for other, source in reached.files.items() if other != file]
    for name, other_text in sorted(others):
        if other_text:
            digest.update(f"{name} {len(other_text)}".encode() + other_text)
    for name, value in sorted(used.items()):
        if _is_constant(value) or _is_in_notebook(value):
            digest.update(repr((name, _spelt_out(value))).encode())
    return Code(digest.hexdigest(), reached.installed, _checksums(reached))


def _checksums(reached: Imports) -> dict[str, str]:
    return {path: xxhash.xxh3_64_hexdigest(source.text) for path, source in reached.files.items()}


def _file_of(module: ModuleType | None) -> str | None:
    file = getattr(module, "__file__", None)
    return file if file and os.path.isfile(file) else None


def _held_by(module: ModuleType) -> list[Any]:
    """Its globals, which show what it imported by a computed name. A package gains submodules as others use them."""
    held = vars(module).copy()
    return [value for name, value in held.items() if f"{module.__name__}.{name}" not in sys.modules]


def _modules_of(values: list[Any]) -> set[str]:
    modules = {value.__name__ for value in values if type(value) is ModuleType}
    return modules | {value.__module__ for value in values if type(value) in (FunctionType, type) and value.__module__}


def _globals_used(functions: list[FunctionType]) -> dict[str, Any]:
    used = {}
    waiting = list(functions)
    while waiting:
        function = waiting.pop()
        for name in _names_in(function.__code__):
            if name in function.__globals__ and name not in used:
                used[name] = function.__globals__[name]
                if _is_in_notebook(used[name]):
                    waiting.append(used[name])
    return used


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _names_in(constant)


def _is_in_notebook(value: Any) -> bool:
    return inspect.isfunction(value) and not _file_of(inspect.getmodule(value))


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple | frozenset) else isinstance(value, _CONSTANTS)


def _spelt_out(value: Any) -> Any:
    """The same in every process, which a `repr` of code or of a set is not."""
    if inspect.isfunction(value):
        return _spelt_out(value.__code__)
    if inspect.iscode(value):
        return value.co_code, value.co_names, [_spelt_out(constant) for constant in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _is_as_imported(reached: Imports) -> bool:
    """False if a `file.py` plug-in must be loaded again. Other modules are the user's to reload."""
    now = _checksums(reached)
    edited: set[str] = set()
    outdated = {}
    for path, source in reached.files.items():
        module = sys.modules.get(source.module)
        if not (module and module.__spec__):
            continue
        if path not in _imported or _imported[path].spec is not module.__spec__:
            _imported[path] = _Imported(module.__spec__, now)
        changed = {other for other, then in _imported[path].checksums.items() if now.get(other, then) != then}
        if changed and (needed := changed & reached.needed_by(path)):
            edited |= needed
            outdated[path] = module
    importers_last = sorted(outdated, key=lambda path: len(reached.needed_by(path)))
    if to_reload := [outdated[path].__name__ for path in importers_last if not plugins.forget(outdated[path])]:
        raise UsageError(
            f"{min(edited)} has changed since it was imported, so its old code would run. "
            f"Start Python again, or call importlib.reload on {', then '.join(to_reload)}."
        )
    return not outdated


@functools.cache
def _of_package(place: str) -> str:
    digest = xxhash.xxh3_64()
    root = pathlib.Path(place)
    for file in [root] if root.is_file() else sorted(root.rglob("*.py")):  # A package may name a folder that is absent.
        digest.update(file.read_bytes())
    return digest.hexdigest()
