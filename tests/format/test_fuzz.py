"""Files that are wrong but have right checksums, as a faulty writer would leave: each is read or refused."""

import contextlib
import dataclasses
import itertools
import json
import pathlib
import random

import numpy as np
import pytest
import xxhash

import prebatch
from prebatch.format import index
from prebatch.format import manifest as manifests
from prebatch.reader.splits import SplitReader
from tests.format.test_versions import Changes

ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**64, 1.5, "", "x", "int64", "O", "(,", "jpeg", "blocks", [], [-1], {}]
ODD_VALUES += [[-1, -1], [0], [[]], "data/test/train.index", "string"]


@pytest.fixture(params=["1", "0"], ids=["kernels", "numpy"])
def changes(request, tmp_path, monkeypatch):
    monkeypatch.setenv("PREBATCH_NATIVE", request.param)
    changes = Changes(tmp_path, random.Random(4))
    for change in (changes.annotate, changes.append, changes.select):
        changes.apply(change)
    return changes


def is_refused(root):
    try:
        manifest = manifests.read(root)
        with contextlib.suppress(prebatch.UsageError):
            manifests.read(root, 1)
        for name in manifest.splits:
            reader = SplitReader(root, manifest, name)
            reader.take(range(reader.index.examples), reader.spec)
            list(reader.scan(reader.spec))
            list(itertools.islice(prebatch.Dataset(root, manifest, name).train(3), 1))
    except prebatch.PrebatchError:
        return True
    return False


def places(value):
    for key, own in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(own, dict | list):
            yield from places(own)


@pytest.mark.slow
def test_manifests(changes):
    rng, path = random.Random(0), pathlib.Path(changes.root, "manifest.json")
    good, refused = json.dumps(changes.manifest.to_json()), 0
    for _ in range(300):
        value = json.loads(good)
        holder, key = rng.choice(list(places(value)))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice(ODD_VALUES)
        rest = json.dumps(value)[1:].encode()
        path.write_bytes(b'{"checksum": "%s",\n' % xxhash.xxh3_64_hexdigest(rest).encode() + rest)
        refused += is_refused(changes.root)
    assert 150 < refused < 300


def mutated(rng, data):
    at = rng.randrange(len(data))
    word = rng.choice([bytes([rng.randrange(256)]), b"\xff" * 4, bytes(4), b"\xff\xff\xff\x7f"])
    return rng.choice([data[:at], data + word, *[(data[:at] + word + data[at + len(word) :])[: len(data)]] * 6])


@contextlib.contextmanager
def rewritten(changes, contents):
    files = {path: manifests.StoredFile.of(data) for path, data in contents.items()}
    before = {path: pathlib.Path(changes.root, path).read_bytes() for path in contents}
    for path, data in contents.items():
        pathlib.Path(changes.root, path).write_bytes(data)
    manifest = dataclasses.replace(changes.manifest, files={**changes.manifest.files, **files})
    pathlib.Path(changes.root, "manifest.json").write_bytes(manifests.to_bytes(manifest))
    yield
    for path, data in before.items():
        pathlib.Path(changes.root, path).write_bytes(data)


@pytest.mark.slow
def test_indexes_and_selections(changes):
    rng, refused = random.Random(0), 0
    paths = [path for path in changes.manifest.splits["train"].paths() if not path.endswith(".arrow")]
    for path in rng.choices(paths, k=200):
        with rewritten(changes, {path: mutated(rng, pathlib.Path(changes.root, path).read_bytes())}):
            refused += is_refused(changes.root)
    assert 100 < refused < 200


@pytest.mark.slow
def test_shards_and_groups(changes):
    rng, refused = random.Random(0), 0
    for holder in rng.choices([*changes.segments, *changes.segments[0].groups], k=120):
        entries = index.read_entries(changes.root, changes.manifest, holder).copy()
        entry = entries[rng.randrange(len(entries))]
        path, start = holder.shards[entry["shard"]], int(entry["offset"])
        data = np.fromfile(f"{changes.root}/{path}", np.uint8)
        at = start + int(rng.choice(entry["buffers"])) + rng.randrange(8)
        data[at : at + 4] = rng.choice([0, 127, 128, 255])
        entry["checksum"] = xxhash.xxh3_64_intdigest(data[start : start + entry["length"]])
        with rewritten(changes, {path: data.tobytes(), holder.index: entries.tobytes()}):
            refused += is_refused(changes.root)
    assert 5 < refused < 120
