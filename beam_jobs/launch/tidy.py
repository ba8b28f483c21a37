"""Leaves a calling program's process as it was, whatever Beam, TensorFlow and plug-ins change in it."""

import contextlib
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def process_restored() -> Iterator[None]:
    path, environment = sys.path.copy(), os.environ.copy()
    handlers = logging.root.handlers.copy()
    level = logging.root.level
    is_main = threading.current_thread() is threading.main_thread()
    on_signals = {number: signal.getsignal(number) for number in signal.valid_signals()} if is_main else {}
    try:
        with warnings.catch_warnings():
            yield
    finally:
        sys.path[:] = path
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
        logging.root.handlers[:] = handlers
        logging.root.setLevel(level)
        for number, handler in on_signals.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
