"""`python -m tests.native.sanitize [PYTEST ARGUMENTS]` runs the kernels' tests under AddressSanitizer and UBSan."""

import importlib.util
import os
import pathlib
import subprocess
import sys
import tempfile

from prebatch.native import build

FLAGS = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"]
LIBRARY = "SANITIZED_KERNELS"


def compile_and_run_again():
    """The sanitizer has to be loaded before Python is."""
    ask = [os.environ.get("CC", "cc"), "-print-file-name=libasan.so"]
    runtime = subprocess.run(ask, capture_output=True, text=True, check=True).stdout.strip()
    with tempfile.TemporaryDirectory() as folder:
        library = pathlib.Path(folder, build.LIBRARY.name)
        build.compile_to(library, FLAGS)
        settings = {
            LIBRARY: str(library),
            "LD_PRELOAD": f"{runtime} libstdc++.so.6",  # Without the second, a C++ exception in Arrow ends the run.
            "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little when it exits.
            "PYTHONMALLOC": "malloc",  # Python's own pools would hide overruns of small objects.
        }
        return subprocess.run(
            [sys.executable, "-m", __spec__.name, *sys.argv[1:]], env=os.environ | settings
        ).returncode


def run_tests():
    import pytest

    spec = importlib.util.spec_from_file_location(build.MODULE, os.environ[LIBRARY])
    sys.modules[build.MODULE] = importlib.util.module_from_spec(spec)
    # A report goes to the real stderr, and the process ends before pytest could show what it had captured there.
    return pytest.main(
        [
            "--capture=sys",
            *(
                sys.argv[1:]
                or ["tests/native", "tests/format/test_fuzz.py", "tests/format/test_mix_order.py", "-k", "not test_jit"]
            ),
        ]
    )


if __name__ == "__main__":
    sys.exit(run_tests() if LIBRARY in os.environ else compile_and_run_again())
