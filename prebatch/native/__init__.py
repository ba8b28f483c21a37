"""The compiled kernels. Each does faster what NumPy code defines, and that code runs wherever they are missing."""

import functools
import importlib
import os
import warnings
from typing import Any

from prebatch.native import build


def kernels() -> Any | None:
    """The extension, with the functions of every C file in this folder; None if it is missing or turned off."""
    return None if os.environ.get("PREBATCH_NATIVE") == "0" else _load()


@functools.cache
def _load() -> Any | None:
    try:
        module = importlib.import_module(build.MODULE)
    except ModuleNotFoundError:
        problem = "were not built"
    except ImportError as error:
        problem = f"do not load ({error})"
    else:
        if build.digest() == module.DIGEST:
            return module
        problem = "were built from other source files than these"
    warnings.warn(
        f"prebatch's compiled kernels {problem}, so slower NumPy code runs in their place. To build them, install a C "
        "compiler and Python's headers, and run `python -m prebatch.native`. PREBATCH_NATIVE=0 hides this notice.",
        RuntimeWarning,
        stacklevel=1,
    )
    return None
