"""Loads a user's source, op, filter or analysis function by its import path."""

import importlib.util
import inspect
import os
import pkgutil
import sys
from types import ModuleType
from typing import Any

import xxhash

from prebatch import storage
from prebatch.errors import UsageError


def load(path: str) -> Any:
    """`package.module:name`, found among installed packages or in the working directory, or `file.py:name`."""
    location, _, name = path.rpartition(":")
    try:
        if location.endswith(".py"):
            return getattr(_module_at(storage.absolute(location)), name)
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        return pkgutil.resolve_name(path)
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise UsageError(
            f"Cannot load {path!r} ({type(error).__name__}: {error}). Write package.module:name or file.py:name."
        ) from None


def source_checksum(path: str) -> str:
    """Changes when the file that defines a plug-in does."""
    plugin = inspect.unwrap(load(path))
    module = inspect.getmodule(getattr(plugin, "func", plugin))
    file = getattr(module, "__file__", None)
    return xxhash.xxh3_64_hexdigest(storage.read(file)) if file else ""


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
