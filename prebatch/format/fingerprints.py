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


def _content(manifest: Manifest, split: Split) -> list[Any]:
    if not split.segments:
        return [manifest.files[path].checksum for path in (split.index, *split.shards)]
    found: list[Any] = [spec_to_json(split.columns)]
    for segment in split.segments:
        places = sorted({segment.holder(name) for name in split.columns} - {0})
        paths = [*segment.shards, *(path for place in places for path in segment.groups[place - 1].shards)]
        found.append([manifest.files[path].checksum for path in (*paths, segment.selection) if path])
    return found
