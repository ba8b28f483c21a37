"""Writes small datasets straight from arrays, so that reader tests need no Beam job."""

import dataclasses
import itertools

import numpy as np
import pyarrow as pa
import xxhash

from prebatch import storage
from prebatch.format import manifest, selection
from prebatch.format.columns import Column, arrow_schema
from prebatch.format.splits import Split
from prebatch.native.gather import PAGE_BYTES
from prebatch.writer import shards


def write_dataset(root, splits, *, stored_batch=4, batches_per_shard=3, row_counts=None, recipe=None, **fields):
    """`splits` maps a name to {column: array or list of str}. `row_counts` sets each stored batch's size."""
    root, files, described = str(root), {}, {}
    for name, columns in splits.items():
        total = len(next(iter(columns.values())))
        spec = {
            key: Column("string") if isinstance(values, list) else Column(values.dtype.name, values.shape[1:])
            for key, values in columns.items()
        }
        edges = np.cumsum([0, *row_counts]) if row_counts else [*range(0, total, stored_batch), total]
        ranges = [slice(a, b) for a, b in itertools.pairwise(edges)]
        paths, entries = [], []
        for first in range(0, len(ranges), batches_per_shard):
            path = f"data/test/{name}-{len(paths):05d}.arrow"
            batches = (_batch(spec, columns, rows) for rows in ranges[first : first + batches_per_shard])
            files[path], written = shards.write_shard(f"{root}/{path}", spec, batches)
            written["shard"] = len(paths)
            paths.append(path)
            entries.append(written)
        index, data = f"data/test/{name}.index", np.concatenate(entries).tobytes()
        storage.write(f"{root}/{index}", data)
        files[index] = manifest.StoredFile.of(data)
        described[name] = Split(total, total, {}, 0, spec, stored_batch, paths, index)
    manifest.write(root, manifest.Manifest("test", recipe or {}, described, files, **fields))
    return root


def _batch(spec, columns, rows):
    arrays = [
        column.to_arrow(columns[key][rows]) if column.is_numeric else pa.array(columns[key][rows])
        for key, column in spec.items()
    ]
    return pa.record_batch(arrays, arrow_schema(spec))


def numbered(count, start=0):
    """Columns whose every value tells its row."""
    ids = np.arange(start, start + count)
    return {
        "key": [f"row-{i}-é" for i in ids],
        "label": ids.astype(np.int32),
        "odd": ids % 2 == 1,
        "image": ((ids[:, None] * 7 + np.arange(30)) % 251).astype(np.uint8).reshape(count, 2, 5, 3),
    }


def record_batch(spec, rows):
    """`rows` is a list of dicts, with a value of each column."""
    arrays = [
        column.to_arrow(np.array([row[name] for row in rows], column.dtype).reshape(len(rows), *column.shape))
        if column.is_numeric
        else pa.array([row[name] for row in rows], column.arrow_type())
        for name, column in spec.items()
    ]
    return pa.record_batch(arrays, arrow_schema(spec))


def visible_rows(root, described, segment):
    """A bool for each stored row."""
    if segment.selection is None:
        return np.ones(segment.stored, bool)
    return selection.from_bytes(manifest.read_file(root, described, segment.selection), segment.stored)


def with_page_tables(root):
    """Gives every shard of a page or more its table, as a writer does where stored batches are large."""
    before = manifest.read(root)
    files = dict(before.files)
    for path, file in before.files.items():
        if path.endswith(".arrow") and file.size >= PAGE_BYTES:
            data = storage.read(f"{root}/{path}")
            ends = [*range(PAGE_BYTES, len(data), PAGE_BYTES), len(data)]
            table = np.array([xxhash.xxh3_64_intdigest(data[end - PAGE_BYTES : end]) for end in ends], "<u8").tobytes()
            storage.write(f"{root}/{path}.pages", table)
            files[f"{path}.pages"] = manifest.StoredFile.of(table)
    manifest.write(root, dataclasses.replace(before, files=files))
    return root
