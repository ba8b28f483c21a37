"""Imports TensorFlow without the lines that it prints before it reads its own log level."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from types import ModuleType

from prebatch.errors import UsageError

_LOCK = threading.Lock()


def with_tensorflow(module: str) -> ModuleType:
    """Imports a module that needs TensorFlow. PREBATCH_DEBUG=1 shows the logs."""
    with _LOCK, _naming_what_is_missing():
        # Workers on one machine share its GPU, of which each would otherwise claim all.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        if "tensorflow" not in sys.modules and not os.environ.get("PREBATCH_DEBUG"):
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
            with _native_stderr_dropped():
                importlib.import_module("tensorflow").get_logger().setLevel("ERROR")
                importlib.import_module("absl.logging").set_verbosity("error")
        return importlib.import_module(module)


@contextlib.contextmanager
def _naming_what_is_missing() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("tensorflow", "tensorflow_transform", "tfx_bsl"):
            raise
        raise UsageError(
            f"`analysis` and TensorFlow teachers need {error.name}, which is not installed: it has no package for some "
            "Pythons and processors. Build on x86-64 Linux with Python 3.11 to 3.13, or leave the key out."
        ) from None


@contextlib.contextmanager
def _native_stderr_dropped() -> Iterator[None]:
    """Python keeps a way to the real stream, since another thread may have a failure to report meanwhile."""
    real = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115  Log handlers may keep it.
    with open(os.devnull, "wb") as nowhere, contextlib.ExitStack() as stack:
        if sys.stderr is sys.__stderr__:
            stack.enter_context(contextlib.redirect_stderr(real))
        else:
            stack.enter_context(real)
        stack.callback(os.dup2, real.fileno(), 2)
        os.dup2(nowhere.fileno(), 2)
        yield
