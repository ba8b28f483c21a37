"""Builds datasets in this process, and reads them back with plain PyArrow."""

import json
import os
import pathlib

import pyarrow as pa

from beam_jobs import build as building


def build(recipe, input, output, *, overwrite=False, beam_flags=(), **recipe_keys):
    keys = json.loads(json.dumps(recipe_keys, default=os.fspath))
    return building.build(
        str(recipe), str(input), str(output), keys, overwrite=overwrite, beam_flags=beam_flags
    ).manifest


def shard_paths(output, split):
    manifest = json.loads((pathlib.Path(output) / "manifest.json").read_text())
    return [pathlib.Path(output) / path for path in manifest["splits"][split]["shards"]]


def read_rows(output, split="train"):
    """{key: {column: value}}, in stored order."""
    rows = {}
    for path in shard_paths(output, split):
        table = pa.ipc.open_file(path).read_all()
        table.validate(full=True)
        columns = {name: _values(table[name].combine_chunks()) for name in table.column_names}
        for values in zip(*columns.values(), strict=True):
            row = dict(zip(columns, values, strict=True))
            assert row["key"] not in rows
            rows[row["key"]] = row
    return rows


def stored_bytes(output):
    """The content of each data file, by its base name."""
    manifest = json.loads((pathlib.Path(output) / "manifest.json").read_text())
    return {os.path.basename(path): (pathlib.Path(output) / path).read_bytes() for path in manifest["files"]}


def _values(array):
    return array.to_numpy_ndarray() if isinstance(array, pa.FixedShapeTensorArray) else array.to_pylist()
