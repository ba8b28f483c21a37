"""Packaging. Dataflow stages this file to install prebatch on its workers."""

import re
import runpy
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
KERNELS = runpy.run_path(str(HERE / "prebatch/native/build.py"))["setup_arguments"]()
READER = (HERE / "reader/requirements.txt").read_text().splitlines()
BUILD = [
    "apache-beam[gcp]>=2.78,<3",
    "array-record>=0.5; sys_platform == 'linux'",
    "boto3>=1.34",
    "google-crc32c>=1.5",
    "opencv-python-headless>=4.10",
    "pillow>=11",
    "protobuf>=6",
    "pydantic>=2.7",
    "pyyaml>=6",
    "scipy>=1.13",
    "tensorflow>=2.21,<2.22",
    "tensorflow-transform>=1.21,<1.22",  # beam_jobs/steps/analysis/portable.py replaces some of its private steps.
    "tqdm>=4.66",
    "zlib-ng>=1.0",
]
HUB = ["huggingface-hub", "keras>=3.15,<3.16", "keras-hub", "safetensors"]  # keras-hub does not import with Keras 3.16.
DEVELOPMENT = [
    "build",
    "datasets",
    "duckdb",
    "flask",
    "flask-cors",
    "gcp-storage-emulator",
    "grain",
    "hypothesis",
    "jax",
    "moto[s3]",
    "mypy",
    "polars",
    "psutil",
    "pytest",
    "pytest-xdist",
    "ruff",
    "scikit-learn",
    "tensorflow-datasets",
    "tensorflow-text",
    "types-PyYAML",
    "types-tqdm",
    "webdataset",
]

setup(
    name="prebatch",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "prebatch/__init__.py").read_text())[0],
    description="Decode, filter, label and shuffle training data once; read it at memory-copy speed",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["prebatch*", "transforms*", "beam_jobs*", "runner_configs*"]),
    package_data={"": ["*.yaml", "built_in/*.yaml", "py.typed", "pom.xml", "*.c", "*.h"]},
    install_requires=READER + BUILD,
    extras_require={"hub": HUB, "dev": DEVELOPMENT},
    entry_points={"console_scripts": ["prebatch = beam_jobs.cli:run_and_exit"]},
    **KERNELS,
)
