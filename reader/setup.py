"""The reader alone, for training hosts. `prebatch` here is a link to the package that the full install has too."""

import re
import runpy
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
KERNELS = runpy.run_path(str(HERE / "prebatch/native/build.py"))["setup_arguments"]()

setup(
    name="prebatch-reader",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "prebatch/__init__.py").read_text())[0],
    description="Read prebatch datasets at memory-copy speed, without Beam, TensorFlow or OpenCV",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["prebatch*"]),
    package_data={"": ["py.typed", "*.c", "*.h"]},
    install_requires=(HERE / "requirements.txt").read_text().splitlines(),
    extras_require={
        "s3": ["botocore>=1.36"],  # 36 MB, which most TPU hosts have no use for.
        "jax": ["jax>=0.8"],
        "tensorflow": ["tensorflow"],
        "torch": ["torch>=2.3"],
    },
    entry_points={"console_scripts": ["prebatch = prebatch.cli:main"]},
    **KERNELS,
)
