"""A dataset's fingerprint follows what a reader sees, and not where it lies or how it came about."""

import json
from typing import Any

import xxhash

from prebatch.format.columns import spec_to_json
from prebatch.format.manifest import Manifest
from prebatch.format.splits import Split


def fingerprint_of(manifest: Manifest) -> str:
    digest = xxhash.xxh3_128(json.dumps([manifest.order_version, manifest.classes]).encode())
    for name, split in sorted(manifest.splits.items()):
        digest.update(json.dumps([name, split.stored_batch, _content(manifest, split)]).encode())
    return digest.hexdigest()


def split_fingerprint(manifest: Manifest, name: str) -> str:
    """Follows one split's rows and their order, and not how the manifest groups their files into segments.

    Class names are left out: a change to another split may add some, and none moves a class's number.
    """
    split = manifest.splits[name]
    first_row = 0
    shards: list[str] = []
    overlays = []  # What hides rows or replaces columns, each with the stored row from which it applies.
    for segment in split.all_segments():
        shards += [manifest.files[path].checksum for path in segment.shards]
        for place in sorted({segment.holder(column) for column in split.columns} - {0}):
            overlays.append([first_row, [manifest.files[path].checksum for path in segment.groups[place - 1].shards]])
        if segment.selection is not None and segment.examples < segment.stored:
            overlays.append([first_row, manifest.files[segment.selection].checksum])
        first_row += segment.stored
    columns = sorted((column, kind.dtype, kind.shape) for column, kind in split.columns.items())
    return combined([manifest.order_version, split.stored_batch, columns, shards, overlays])


def combined(parts: list[Any]) -> str:
    """One fingerprint for several values that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def _content(manifest: Manifest, split: Split) -> list[Any]:
    if not split.segments:
        return [manifest.files[path].checksum for path in (split.index, *split.shards)]
    content: list[Any] = [spec_to_json(split.columns)]
    for segment in split.segments:
        places = sorted({segment.holder(name) for name in split.columns} - {0})
        paths = [*segment.shards, *(path for place in places for path in segment.groups[place - 1].shards)]
        content.append([manifest.files[path].checksum for path in (*paths, segment.selection) if path])
    return content
