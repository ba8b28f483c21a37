"""Imports go one way, and the reader's core needs none of the heavy libraries."""

import ast
import collections
import graphlib
import pathlib
import subprocess
import sys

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


def modules(path):
    """Every module of ours that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                for candidate in (name, name.rpartition(".")[0]):
                    found = REPOSITORY.joinpath(*candidate.split("."))
                    if candidate and (found.with_suffix(".py").is_file() or (found / "__init__.py").is_file()):
                        yield candidate.split(".")
                        break


def test_no_import_cycle_between_folders():
    """Among the folders and loose files of each folder. What a package offers at its top may come from anywhere."""
    needs = collections.defaultdict(set)
    for path in (path for package in FORBIDDEN for path in (REPOSITORY / package).rglob("*.py")):
        own = list(path.relative_to(REPOSITORY).with_suffix("").parts)
        for other in modules(path):
            depth = next((at for at, (a, b) in enumerate(zip(own, other, strict=False)) if a != b), None)
            if depth is not None and own[depth] != "__init__":
                needs[".".join(own[: depth + 1])].add(".".join(other[: depth + 1]))
    assert "prebatch.format" in needs["prebatch.reader"]
    graphlib.TopologicalSorter(needs).prepare()


def test_the_writer_knows_no_recipe_and_benchmarks_no_tests():
    assert not [path for path in (REPOSITORY / "benchmarks").rglob("*.py") if "tests" in imported(path)]
    program = "import sys, prebatch; prebatch.write; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert {*FORBIDDEN["prebatch"], "jax", "tensorflow", "torch", "tqdm"} & set(loaded) == set()
