"""Packaging. Dataflow stages this file to install prebatch on its workers."""

from setuptools import find_packages, setup

READER = ["numpy>=2", "pyarrow>=21", "xxhash>=3.4"]
BUILD = [
    "apache-beam[gcp]>=2.78,<3",
    "google-crc32c>=1.5",
    "isal>=1.7",
    "opencv-python-headless>=4.10",
    "pillow>=11",
    "pydantic>=2.7",
    "pyyaml>=6",
    "scipy>=1.13",
    "simplejpeg>=1.8",
    "tqdm>=4.66",
]
DEVELOPMENT = [
    "build",
    "hypothesis",
    "jax",
    "mypy",
    "psutil",
    "pytest",
    "ruff",
    "tensorflow>=2.21,<2.22",
    "tensorflow-datasets",
    "tensorflow-text",
    "types-PyYAML",
    "types-tqdm",
]

setup(
    name="prebatch",
    version="0.1.0",
    description="Decode, filter, label and shuffle training data once; read it at memory-copy speed",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["prebatch*", "transforms*", "beam_jobs*", "runner_configs*"]),
    package_data={"": ["*.yaml", "py.typed"]},
    install_requires=READER + BUILD,
    extras_require={"dev": DEVELOPMENT},
    entry_points={"console_scripts": ["prebatch = beam_jobs.cli:run_and_exit"]},
)
