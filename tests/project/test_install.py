"""Each way of installing, in a clean environment outside the checkout."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from tests.datasets import numbered, write_dataset

REPOSITORY = pathlib.Path(__file__).parents[2]

pytestmark = pytest.mark.install


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What is committed, and nothing else."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", REPOSITORY, folder, cwd=folder)
    return folder


def test_the_demo_runs_from_a_wheel_a_source_distribution_and_a_git_url(tmp_path, clone):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone, cwd=tmp_path)
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/prebatch"
    ways = [*tmp_path.glob("dist/*.whl"), *tmp_path.glob("dist/*.tar.gz"), f"git+file://{clone}"]
    assert len(ways) == 3
    for number, way in enumerate(ways):
        run(pip, "install", "--no-compile", "--constraint", clone / "constraints.txt", way, cwd=tmp_path)
        assert "all 30 validation labels match" in run(command, "demo", "--output", f"demo{number}", cwd=tmp_path)
        configs = "from beam_jobs.launch.runners import config_flags as flags; print(flags('flink'), flags('dataflow'))"
        assert "DataflowRunner" in run(tmp_path / "venv/bin/python", "-c", configs, cwd=tmp_path)
        run(pip, "uninstall", "--yes", "prebatch", cwd=tmp_path)
    shutil.rmtree(tmp_path / "venv")  # Gigabytes.


def test_the_reader_alone_is_small_and_can_read_inspect_and_verify(tmp_path, clone):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run(tmp_path / "venv/bin/pip", "install", "--constraint", clone / "constraints.txt", clone / "reader", cwd=tmp_path)
    installed = run(tmp_path / "venv/bin/pip", "list", cwd=tmp_path).lower()
    assert not any(name in installed for name in ("beam", "tensorflow", "opencv"))
    files = (os.path.join(folder, name) for folder, _, names in os.walk(tmp_path / "venv") for name in names)
    assert sum(os.lstat(file).st_size for file in files) < 300e6

    dataset, command = write_dataset(tmp_path / "dataset", {"train": numbered(20)}), tmp_path / "venv/bin/prebatch"
    assert "image uint8 [2,5,3]" in run(command, "inspect", dataset, cwd=tmp_path)
    assert run(command, "verify", dataset, cwd=tmp_path).startswith("OK")
    run(command, "inspect", dataset, "--html", "report.html", cwd=tmp_path)
    program = (
        "import prebatch; ds = prebatch.open('dataset')\n"
        "print(ds.online('flip_lr|0_to_1', training=True)(next(ds.train(4)))['image'].shape)"
    )
    assert run(tmp_path / "venv/bin/python", "-c", program, cwd=tmp_path) == "(4, 2, 5, 3)\n"
