import numpy as np
import pytest

from prebatch import native
from transforms import packing

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("width", [2, 7, 63, 64, 65, 128, 2048])
def test_the_kernel_gives_the_rows_that_python_does(width, monkeypatch):
    rng = np.random.default_rng(width)
    cases = [rng.integers(1, most + 2, rng.integers(1, 300)) for most in (1, width // 5, width, 3 * width) * 5]
    cases += [2 * lengths for lengths in cases]
    compiled = [packing.best_fit(lengths, width) for lengths in cases]
    monkeypatch.setenv("PREBATCH_NATIVE", "0")
    np.testing.assert_equal(compiled, [packing.best_fit(lengths, width) for lengths in cases])


@pytest.mark.parametrize(("sizes", "spare", "room"), [([0, 1], 1, 3), ([9, 1], 1, 3), ([1, 1], -1, 3), ([1, 1], 1, 2)])
def test_what_does_not_fit_is_refused(sizes, spare, room):
    with pytest.raises(ValueError, match="does not fit"):
        native.kernels().fit_rows(np.array(sizes), 8, spare, np.zeros(2, np.int64), np.zeros(room, np.int64))
