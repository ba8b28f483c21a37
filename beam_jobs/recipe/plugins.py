"""Loads a user's source, op, filter or analysis function by its import path."""

import importlib.util
import inspect
import os
import pkgutil
import sys
import threading
from types import ModuleType
from typing import Any

import xxhash

from prebatch import storage
from prebatch.errors import UsageError

_LOADING = threading.RLock()  # Or a second thread would find a module that has only begun to run.
_imported: dict[str, tuple[Any, bytes]] = {}  # By file: its module's spec, which a reload replaces, and its text then.


def load(path: str) -> Any:
    """`package.module:name`, found among installed packages or in the working directory, or `file.py:name`."""
    location, _, name = path.rpartition(":")
    try:
        if location.endswith(".py"):
            with _LOADING:
                return getattr(_module_at(storage.absolute(location)), name)
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        return pkgutil.resolve_name(path)
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise UsageError(
            f"Cannot load {path!r} ({type(error).__name__}: {error}). Write package.module:name or file.py:name."
        ) from None


def source_checksum(path: str) -> str:
    """Changes when the file that defines a plug-in does, or its code as loaded: a notebook's has no file."""
    plugin = inspect.unwrap(load(path))
    plugin = getattr(plugin, "func", plugin)
    module = inspect.getmodule(plugin)
    file = getattr(module, "__file__", None)
    text = storage.read(file) if file and os.path.isfile(file) else b""
    if file and (spec := getattr(module, "__spec__", None)):
        known_spec, known_text = _imported.get(file, (None, b""))
        if known_spec is spec and known_text != text:
            raise UsageError(
                f"{file} has changed since it was imported, so its old code would run. "
                "Call importlib.reload on its module, or name the plug-in as file.py:name."
            )
        _imported[file] = spec, text
    members = vars(plugin).values() if isinstance(plugin, type) else [plugin]
    code = [_spelt_out(member.__code__) for member in members if inspect.isfunction(member)]
    return xxhash.xxh3_64_hexdigest(text + repr(code).encode())


def _spelt_out(value: Any) -> Any:
    """The same in every process, which a `repr` of code or of a set is not."""
    if inspect.iscode(value):
        return value.co_code, value.co_names, [_spelt_out(constant) for constant in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _module_at(file: str) -> ModuleType:
    name = f"prebatch_plugin_{xxhash.xxh3_64_hexdigest(file.encode() + storage.read(file))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        if spec is None or spec.loader is None:
            raise ImportError("not a Python file")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
