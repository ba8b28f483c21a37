"""Writes photos as a Hugging Face repository holds them, with that library's own sizes of files and row groups."""

import itertools
import json
import pathlib
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

_GROUP_ROWS = 100
_FILE_BYTES = 500_000_000


def write(folder: pathlib.Path, photos: Iterable[tuple[str, bytes, int]], classes: list[str]) -> None:
    """Each photo is a name, the file's bytes and a class's number."""
    features = {"image": {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
    schema = pa.schema(
        {"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "label": pa.int64()},
        {"huggingface": json.dumps({"info": {"features": features}})},
    )
    rows = ({"image": {"bytes": data, "path": name}, "label": label} for name, data, label in photos)
    groups = iter(lambda: list(itertools.islice(rows, _GROUP_ROWS)), [])
    (folder / "data").mkdir(parents=True, exist_ok=True)
    paths: list[pathlib.Path] = []
    for first in groups:
        paths.append(folder / "data" / f"train-{len(paths):05}")
        with pq.ParquetWriter(paths[-1], schema, compression="none", use_dictionary=["label"]) as writer:
            for group in itertools.chain([first], groups):
                writer.write_table(pa.Table.from_pylist(group, schema))
                if paths[-1].stat().st_size >= _FILE_BYTES:
                    break
    for path in paths:
        path.rename(f"{path}-of-{len(paths):05}.parquet")
