"""The code in docs/format.md."""

import pathlib
import re

import numpy as np

import prebatch

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "format.md"


def test_the_snippet_reads_only_the_latest_build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (snippet,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    for shade in range(3):
        prebatch.write([{"image": np.full((2, 2, 3), shade, np.uint8)}] * (5 + shade), "built", overwrite=True)
        exec(snippet, found := {})
        assert len(found["table"]) == 5 + shade
        assert (found["images"] == shade).all()
    assert len(list(tmp_path.rglob("*.arrow"))) > 1
