"""Finds the files that a user's module imports, directly or not, without running any of them."""

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import pathlib
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_OUR_PACKAGES = "prebatch", "beam_jobs", "transforms"
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_IMPORTING_CALLS = "import_module", "__import__"


class SourceFile(NamedTuple):
    module: str
    text: bytes
    imports: set[str]  # The paths of the user's files that it imports itself.


class Imports(NamedTuple):
    files: dict[str, SourceFile]  # The user's own, by path.
    installed: dict[str, str]  # The folder, or the lone file, of each installed package that those import, by name.

    def needed_by(self, path: str) -> set[str]:
        """`path`, and the files that it imports, directly or not."""
        needed = {path}
        waiting = [path]
        while waiting:
            new = self.files[waiting.pop()].imports - needed
            needed |= new
            waiting += new
        return needed


def reached_from(modules: Sequence[str], folder: str | None = None) -> Imports:
    """Follows every import statement, also those inside functions, so the result is the same before and after a call.

    Args:
        modules: Names of modules. The first one's package is followed even if it is installed.
        folder: Where else to look for a module, since a script often adds its own folder to `sys.path`.

    Example:
        paths = sorted(imports.reached_from(["my_filters"]).files)
    """
    own_package = modules[0].partition(".")[0]
    reached = Imports({}, {})

    def own_files(names: Iterable[str]) -> dict[str, str]:
        by_path = {}
        for name in sorted({part for whole in names for part in _with_parents(whole)}):
            package = name.partition(".")[0]
            if package in _OUR_PACKAGES or package in reached.installed:
                continue
            path, folders = _locate(name, folder)
            place = path or next(iter(folders), None)
            if place and package != own_package and _is_installed(place):
                reached.installed[package] = next(iter(folders), place)
            elif path and os.path.isfile(path) and not _is_standard(path):
                by_path[path] = name
        return by_path

    waiting = own_files(modules)
    while waiting:
        path, name = waiting.popitem()
        text = pathlib.Path(path).read_bytes()
        package = name if os.path.basename(path) == "__init__.py" else name.rpartition(".")[0]
        imported = own_files(_named_in(text, package) if path.endswith(".py") else ())
        reached.files[path] = SourceFile(name, text, set(imported))
        waiting |= {path: name for path, name in imported.items() if path not in reached.files}
    return reached


def _with_parents(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _locate(name: str, folder: str | None) -> tuple[str | None, list[str]]:
    """A module's file and, for a package, its folders. `importlib.util.find_spec` would run a submodule's parents."""
    if module := sys.modules.get(name):
        return vars(module).get("__file__"), list(vars(module).get("__path__", []))
    parent, _, last = name.rpartition(".")
    if parent:
        spec = importlib.machinery.PathFinder.find_spec(last, _locate(parent, folder)[1])
    else:
        spec = importlib.util.find_spec(name) or importlib.machinery.PathFinder.find_spec(name, [folder or os.getcwd()])
    if spec is None:
        return None, []
    return spec.origin if spec.has_location else None, list(spec.submodule_search_locations or [])


def _is_installed(path: str) -> bool:
    return not _INSTALL_FOLDERS.isdisjoint(path.split(os.sep))


def _is_standard(path: str) -> bool:
    return os.path.realpath(path).startswith(_standard_folder()) and not _is_installed(path)


@functools.cache
def _standard_folder() -> str:
    return os.path.realpath(sysconfig.get_path("stdlib")) + os.sep


@functools.lru_cache(maxsize=4096)
def _named_in(text: bytes, package: str) -> frozenset[str]:
    """All that may be a module: in `from a import b`, that is `a` and `a.b`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError):  # It fails with a better message if it is ever imported.
        return frozenset()
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                start = "." * node.level + (f"{node.module}." if node.module else "")
                names += [start + alias.name for alias in node.names]
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[ast.Constant(str(name)), *_]):
                if called in _IMPORTING_CALLS:
                    names.append(name)
    resolved = set()
    for name in names:
        with contextlib.suppress(ImportError):  # A relative import outside a package.
            resolved.add(importlib.util.resolve_name(name, package))
    return frozenset(resolved)
