"""How the extension is compiled. Both setup.py files run this file by its path, so it imports nothing of prebatch."""

import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
MODULE = "prebatch.native._kernels"
LIBRARY = FOLDER / "_kernels.abi3.so"
# Without contraction, floating-point results are the same whether or not the CPU fuses a multiply with an add.
# Without traps, loops that compare floats can be vectorised.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden", "-Wall"]


def _files(pattern: str) -> list[Path]:
    return sorted(FOLDER.glob(f"[a-z]{pattern}"))  # Editors and archivers leave hidden files with the same endings.


def digest() -> str:
    """Of the C source. It is compiled in, so that a library left over from other source is never used."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in _files("*.[ch]"))).hexdigest()


def _macros() -> list[tuple[str, str]]:
    tables = "".join(f"TABLE({file.stem})" for file in _files("*.c") if file.stem != "module")
    return [("Py_LIMITED_API", "0x030B0000"), ("DIGEST", f'"{digest()}"'), ("TABLES", tables)]


def setup_arguments() -> dict[str, Any]:
    """For `setuptools.setup`. The install goes on without the extension if it cannot be compiled."""
    from setuptools import Extension

    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # Free-threaded Python has no stable ABI.
        return {}
    extension = Extension(
        MODULE,
        sources=[f"prebatch/native/{file.name}" for file in _files("*.c")],
        depends=[f"prebatch/native/{file.name}" for file in _files("*.h")],
        define_macros=[*_macros()],
        extra_compile_args=FLAGS,
        py_limited_api=True,
        optional=True,
    )
    return {"ext_modules": [extension], "options": {"bdist_wheel": {"py_limited_api": "cp311"}}}


def is_current() -> bool:
    return LIBRARY.exists() and digest().encode() in LIBRARY.read_bytes()


def compile_to(library: Path, flags: Sequence[str] = ()) -> None:
    """Compiles without setuptools, which an environment need not have once prebatch is installed."""
    partial = library.with_name(f"{os.getpid()}-{library.name}")  # Running programs have the old file mapped.
    command = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC", *FLAGS, *flags]
    command += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    command += [f"-D{name}={value}" for name, value in _macros()]
    command += ["-I", sysconfig.get_path("include"), *map(str, _files("*.c")), "-lm", "-o", str(partial)]
    subprocess.run(command, check=True)
    partial.replace(library)
