"""Fixtures for each way that a kernel can run. Tests outside this folder import the one that they use."""

import pytest

from prebatch import native


def _use(name, monkeypatch):
    monkeypatch.setenv("PREBATCH_NATIVE", "1")
    if name == "numpy":
        monkeypatch.setenv("PREBATCH_NATIVE", "0")
        yield None
        return
    kernels = native.kernels()
    assert kernels, "Build the kernels with `python -m prebatch.native`."
    if not kernels.allow_avx2(name == "avx2") and name == "avx2":
        pytest.skip("this CPU has no AVX2")
    yield kernels
    kernels.allow_avx2(True)


@pytest.fixture(params=["avx2", "plain"])
def kernels(request, monkeypatch):
    """The extension, with and without AVX2."""
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=["avx2", "plain", "numpy"])
def each_way(request, monkeypatch):
    """The same, and then without the extension."""
    yield from _use(request.param, monkeypatch)
