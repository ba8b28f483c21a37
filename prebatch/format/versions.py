"""Writes the files that make a new version of a dataset. None of them changes a file that is there."""

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from prebatch import storage
from prebatch.format import index, pages, patches
from prebatch.format import manifest as manifests
from prebatch.format.columns import Spec
from prebatch.format.fingerprints import fingerprint_of
from prebatch.format.manifest import Manifest, StoredFile
from prebatch.format.splits import Group, Segment, Split

_MOST_JOINED = 16  # Segments. Each version has a joined index of its own, so more would cost too much room.


class Draft:
    """The version after `previous`. Its new files go in `folder`, such as "data/1f3a", which no other writer uses."""

    def __init__(self, root: str, previous: Manifest, folder: str) -> None:
        self.root = root
        self.previous = previous
        self.folder = folder
        self.files = dict(previous.files)  # Add here whatever else is written, such as shards.

    @property
    def manifest(self) -> Manifest:
        """The previous version with the new files listed too, so that they can be read back."""
        return dataclasses.replace(self.previous, files=self.files)

    def write(self, name: str, data: bytes) -> str:
        """Writes and lists a small file. Returns its path."""
        path = f"{self.folder}/{name}"
        self.files[path] = StoredFile.written(storage.join(self.root, path), [data])
        return path

    def read(self, path: str) -> bytes:
        return manifests.read_listed(self.root, path, self.files[path])

    def group(self, name: str, spec: Spec, shards: Mapping[str, tuple[StoredFile, np.ndarray]]) -> Group:
        """Indexes and lists a column group. `shards` has, by path and in order, what `write_shard` returned."""
        return Group(spec, list(shards), self._index(name, spec, shards))

    def split(self, name: str, like: Split, segments: Sequence[Segment], columns: Spec) -> Split:
        """A split of these segments. Several bare ones get one index, which keeps the split in format 1."""
        if 1 < len(segments) <= _MOST_JOINED and not any(
            like.with_segments([each], columns).segments for each in segments
        ):
            tables = []
            shards: list[str] = []
            for segment in segments:
                tables.append(index.read_entries(self.root, self.manifest, segment).copy())
                tables[-1]["shard"] += len(shards)
                shards += segment.shards
            path = self.write(f"{name}.joined.index", b"".join(table.tobytes() for table in tables))
            rows = sum(segment.stored for segment in segments)
            segments = [Segment(columns, shards, path, rows, rows)]
        return like.with_segments(list(segments), columns)

    def finish(
        self, change: Mapping[str, Any], *, keep_earlier: bool = True, also_used: Collection[str] = (), **fields: Any
    ) -> Manifest:
        """The new manifest, still to be published. `change` joins its history, and `fields` replace the previous ones.

        It lists what its splits and artifacts need, the files `also_used`, and with `keep_earlier` all earlier ones.
        """
        previous = self.previous
        result = dataclasses.replace(previous, **fields, files=dict(self.files), version=previous.version + 1)
        used = {path for split in result.splits.values() for path in split.paths()}.union(also_used)
        used |= {path + pages.SUFFIX for path in used}
        if keep_earlier:
            used |= previous.files.keys()
        folders = tuple(f"{path}/" for path in result.artifacts.values())
        files = {path: file for path, file in result.files.items() if path in used or f"{path}/".startswith(folders)}
        written = sum(file.size for path, file in files.items() if path not in previous.files)
        history = [*result.history, {"version": result.version, **change, "bytes_written": written}]
        result = dataclasses.replace(result, files=files, history=history, earlier={})
        if "fingerprint" not in fields:
            result = dataclasses.replace(result, fingerprint=fingerprint_of(result))
        return self._with_way_back(result) if keep_earlier else result

    def _with_way_back(self, result: Manifest) -> Manifest:
        """Lists the patch that leads to the previous version. That drops its own entry, whatever this holds."""
        previous = self.previous
        name = f"manifest-{self.previous.version}{manifests.PATCH_SUFFIX}"
        path = f"{self.folder}/{name}"
        earlier = {**previous.earlier, str(previous.version): path}
        result = dataclasses.replace(result, earlier=earlier, files=result.files | {path: StoredFile.of(b"")})
        patch = patches.between(*(json.loads(json.dumps(one.to_json())) for one in (result, previous)))
        self.write(name, json.dumps(patch).encode())
        return dataclasses.replace(result, files=result.files | {path: self.files[path]})

    def _index(self, name: str, spec: Spec, shards: Mapping[str, tuple[StoredFile, np.ndarray]]) -> str:
        tables = []
        for number, (path, (file, entries)) in enumerate(shards.items()):
            self.files[path] = file
            tables.append(entries.astype(index.entry_type(spec)))
            tables[-1]["shard"] = number
        return self.write(f"{name}.index", b"".join(table.tobytes() for table in tables))
