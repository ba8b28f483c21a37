import pathlib
import re
import subprocess
import sys

import pytest

REPOSITORY = pathlib.Path(__file__).parents[2]


@pytest.mark.slow
def test_self_training_on_mnist(shared_data, tmp_path):
    command = [
        sys.executable,
        "-m",
        "examples.self_training",
        "--mnist",
        shared_data / "mnist",
        "--output",
        tmp_path / "ds",
    ]
    printed = subprocess.check_output(command, cwd=REPOSITORY, text=True)
    rounds = re.findall(
        r"round (\d): ([\d,]+) model-labelled rows, test accuracy ([\d.]+)%, wrote [\d.]+ (.B)", printed
    )
    assert [(number, unit) for number, _, _, unit in rounds] == [("0", "MB"), ("1", "kB"), ("2", "kB"), ("3", "kB")]
    counts = [int(count.replace(",", "")) for _, count, _, _ in rounds]
    assert counts == sorted(set(counts))
    assert min(float(accuracy) for _, _, accuracy, _ in rounds) > 80
