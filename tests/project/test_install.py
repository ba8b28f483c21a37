"""Each way of installing, in a clean environment outside the checkout."""

import functools
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from tests.datasets import numbered, write_dataset

REPOSITORY = pathlib.Path(__file__).parents[2]
PACKAGES = {"full": "", "reader": "reader"}

# Prints where prebatch is, whether it has kernels, how many notices it gave, and the result of an op.
RESIZE = """
import pathlib, warnings, numpy, prebatch.native, prebatch.ops
with warnings.catch_warnings(record=True) as notices:
    warnings.simplefilter("always")
    settings = dict(dialect="s4l", training=True, roles={}, shapes={}, whole_image=False, attributes={})
    image = prebatch.ops.online("resize(1, 4)", **settings)({"image": numpy.uint8([[[0, 2]]])})["image"]
    has_kernels = bool(prebatch.native.kernels())
print(pathlib.Path(prebatch.__file__).parents[1], has_kernels, len(notices), image[0, 0].tolist())
"""
RESIZED = [0.0, 1.0, 2.0, 2.0]

pytestmark = pytest.mark.install


def run(*command, cwd, **environment):
    environment = {name: value for name, value in os.environ.items() if name != "PREBATCH_NATIVE"} | environment
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What is committed, and nothing else."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", REPOSITORY, folder, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory, clone):
    """A package's source distribution, and the wheel that is made from it."""

    @functools.cache
    def distributions(package):
        folder = tmp_path_factory.mktemp("dist")
        run(sys.executable, "-m", "build", "--outdir", folder, clone / PACKAGES[package], cwd=folder)
        return [*folder.glob("*.tar.gz"), *folder.glob("*-cp311-abi3-*.whl")]

    return distributions


def install_alone(way, target, **environment):
    """Without its requirements, for which this environment's stand in. Returns the files of its packages."""
    options = ["--no-deps", "--no-compile", "--no-cache-dir", "--target", target]
    run(sys.executable, "-m", "pip", "install", *options, way, cwd=target.parent, **environment)
    files = (path.relative_to(target) for path in target.rglob("*") if path.is_file())
    return {str(file) for file in files if not file.parts[0].endswith(".dist-info")}


@pytest.mark.parametrize("package", PACKAGES)
def test_a_wheel_a_source_distribution_and_a_git_url_install_the_same_with_kernels(tmp_path, clone, built, package):
    sdist, wheel = built(package)
    url = f"git+file://{clone}" + (f"#subdirectory={PACKAGES[package]}" if PACKAGES[package] else "")
    files = []
    for number, way in enumerate([wheel, sdist, url]):
        target = tmp_path / str(number)
        files.append(install_alone(way, target))
        assert run(sys.executable, "-c", RESIZE, cwd=target) == f"{target} True 0 {RESIZED}\n"
    assert files[0] == files[1] == files[2] and "prebatch/native/_kernels.abi3.so" in files[0]


@pytest.mark.parametrize("package", PACKAGES)
def test_without_a_compiler_it_installs_says_so_once_and_can_compile_later(tmp_path, built, package):
    target = tmp_path / "installed"
    install_alone(built(package)[0], target, CC=str(tmp_path / "no-compiler"))
    assert run(sys.executable, "-c", RESIZE, cwd=target) == f"{target} False 1 {RESIZED}\n"
    run(sys.executable, "-m", "prebatch.native", cwd=target)
    assert run(sys.executable, "-c", RESIZE, cwd=target) == f"{target} True 0 {RESIZED}\n"


def test_the_demo_runs_from_a_wheel_with_only_its_requirements(tmp_path, clone, built):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/prebatch"
    run(pip, "install", "--no-compile", "--constraint", clone / "constraints.txt", built("full")[1], cwd=tmp_path)
    assert "all 30 validation labels match" in run(command, "demo", "--output", "demo", cwd=tmp_path)
    configs = "from beam_jobs.launch.runners import config_flags as flags; print(flags('flink'), flags('dataflow'))"
    assert "DataflowRunner" in run(tmp_path / "venv/bin/python", "-c", configs, cwd=tmp_path)
    shutil.rmtree(tmp_path / "venv")  # Gigabytes.


def test_the_reader_alone_is_small_and_can_read_inspect_and_verify(tmp_path, clone, built):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    wheel = built("reader")[1]
    run(tmp_path / "venv/bin/pip", "install", "--constraint", clone / "constraints.txt", wheel, cwd=tmp_path)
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
