"""Imports go one way, and the reader's core needs none of the heavy libraries."""

import ast
import pathlib

import pytest

REPOSITORY = pathlib.Path(__file__).parents[2]
BUILD_ONLY = {"apache_beam", "cv2", "PIL", "pydantic", "scipy", "tensorflow_transform", "yaml"}
FORBIDDEN = {
    "prebatch": {"transforms", "beam_jobs", "runner_configs", "tests", "benchmarks", *BUILD_ONLY},
    "transforms": {"beam_jobs", "runner_configs", "tests", "benchmarks", "apache_beam"},
    "beam_jobs": {"tests", "benchmarks", "jax", "tensorflow_datasets"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", FORBIDDEN)
def test_import_direction(package):
    paths = list((REPOSITORY / package).rglob("*.py"))
    assert paths
    assert [(path.name, name) for path in paths for name in imported(path) if name in FORBIDDEN[package]] == []
