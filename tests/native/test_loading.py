"""When the extension is used, and what is said when it is not."""

import warnings

import pytest

from prebatch import native
from prebatch.native import build


@pytest.fixture
def unloaded(monkeypatch):
    monkeypatch.delenv("PREBATCH_NATIVE", raising=False)
    native._load.cache_clear()
    yield
    native._load.cache_clear()


def notices():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert native.kernels() is None and native.kernels() is None
    return [str(warning.message) for warning in caught]


def test_a_missing_extension_gives_one_notice(unloaded, monkeypatch):
    monkeypatch.setattr(build, "MODULE", "prebatch.native._absent")
    [notice] = notices()
    assert "were not built" in notice and "python -m prebatch.native" in notice


def test_a_library_built_from_other_source_is_not_used(unloaded, monkeypatch, tmp_path):
    for file in build.FOLDER.glob("*.[ch]"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    monkeypatch.setattr(build, "FOLDER", tmp_path)
    assert native.kernels()
    native._load.cache_clear()
    with open(tmp_path / "native.h", "a") as header:
        header.write("\n")
    [notice] = notices()
    assert "other source files" in notice and not build.is_current()


def test_turning_it_off_is_silent(unloaded, monkeypatch):
    monkeypatch.setenv("PREBATCH_NATIVE", "0")
    assert notices() == []
