"""Every version of a changed dataset reads as the plain list of dicts that was changed in the same way."""

import dataclasses
import itertools
import pathlib
import random

import numpy as np
import pytest

import prebatch
from benchmarks import servers
from prebatch.format import manifest as manifests
from prebatch.format.columns import Column, arrow_schema
from prebatch.format.splits import Segment
from prebatch.reader.options import Options
from prebatch.reader.splits import SplitReader
from prebatch.table.files import Files
from prebatch.writer import groups, shards
from tests.datasets import numbered, record_batch, visible_rows, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore:This host reads about")

KINDS = [Column("int32"), Column("bool"), Column("float32", (3,)), Column("string"), Column("bytes")]
KINDS += [Column("int16", (-1,)), Column("bool", (2, 2))]


def value(rng, column):
    if column.dtype in ("string", "bytes"):
        text = "é" * rng.randrange(4) + str(rng.randrange(999)) * rng.randrange(3)
        return text if column.dtype == "string" else text.encode()
    shape = [rng.randrange(5) if size < 0 else size for size in column.shape]
    return np.reshape([rng.randrange(2 if column.dtype == "bool" else 99) for _ in range(int(np.prod(shape)))], shape)


def plain(values):
    return [each.tolist() if isinstance(each, np.ndarray | np.generic) else each for each in values]


class Changes:
    """Makes each change to a dataset and to `self.stored`: for each segment, its rows with a `shown` flag."""

    def __init__(self, root, rng):
        self.root, self.rng = write_dataset(root, {"train": numbered(37)}), rng
        self.manifest = manifests.read(self.root)
        columns = numbered(37)
        self.stored = [[{name: columns[name][i] for name in columns} | {"shown": True} for i in range(37)]]
        self.segments, self.spec = self.manifest.splits["train"].all_segments(), self.manifest.splits["train"].columns

    def expected(self):
        rows = [row for segment in self.stored for row in segment if row["shown"]]
        return {name: plain(row[name] for row in rows) for name in self.spec}

    def apply(self, change):
        draft = Files(self.root, self.manifest, f"data/v{self.manifest.version + 1}")
        change(draft)
        split = draft.split("train", self.manifest.splits["train"], self.segments, self.spec)
        self.manifest = draft.finish({"command": change.__name__}, splits={"train": split}, also_used=draft.files)
        manifests.write(self.root, self.manifest)

    def append(self, draft):
        sizes = [self.rng.choice([0, 1, 4, 9]) for _ in range(3)] + [2]
        parts = [[{n: value(self.rng, c) for n, c in self.spec.items()} for _ in range(size)] for size in sizes]
        path = f"{draft.folder}/new.arrow"
        batches = [record_batch(self.spec, part) for part in parts]
        draft.files[path], entries = shards.write_shard(f"{self.root}/{path}", self.spec, batches)
        index = draft.write("new.index", entries.tobytes())
        self.segments = [*self.segments, Segment(self.spec, [path], index, sum(sizes), sum(sizes))]
        self.stored.append([row | {"shown": True} for part in parts for row in part])

    def annotate(self, draft):
        spec = {name: self.rng.choice(KINDS) for name in self.rng.sample(["label", "image", "a", "b"], 2)}
        for place, (segment, rows) in enumerate(zip(self.segments, self.stored, strict=True)):
            for row in rows:
                row |= {name: value(self.rng, column) for name, column in spec.items()} | {"secret": 7}
            cut, all_columns = self.rng.randrange(len(rows)), {**spec, "secret": Column("int8")}
            parts = [record_batch(all_columns, part) for part in (rows[:cut], rows[cut:])]
            group = groups.write_group(draft, f"g{place}", segment, all_columns, parts)
            self.segments[place] = dataclasses.replace(segment, groups=[*segment.groups, group])
        self.spec = {**self.spec, **spec}

    def select(self, draft):
        share = self.rng.choice([0.05, 0.7, 0.97])
        for place, (segment, rows) in enumerate(zip(self.segments, self.stored, strict=True)):
            for row in rows:
                row["shown"] = row is self.stored[0][5] or (self.rng.random() < share and row is not self.stored[0][6])
            self.segments[place] = draft.showing(segment, np.array([row["shown"] for row in rows]))

    def drop(self, draft):
        self.spec = {name: column for name, column in self.spec.items() if name != "odd"}


def assert_reads(root, version, expected, **options):
    manifest = manifests.read(root, version)
    ds = prebatch.Dataset(root, manifest, "train", Options.of(**options))
    names, count = list(expected), len(expected["key"])
    assert (list(ds.spec), len(ds), manifest.version) == (names, count, version)

    def assert_rows(batch, rows):
        for name in names:
            assert plain(batch[name][: len(rows)]) == [expected[name][row] for row in rows], name

    for step, batch in enumerate(ds.eval(8, columns=names)):
        assert_rows(batch, range(8 * step, min(8 * step + 8, count)))
    steps = 2 * count // 6 + 1
    hosts = [ds.train(6, seed=1, host_index=host, host_count=2, columns=names) for host in range(2)]
    seen = []
    for batch in itertools.chain.from_iterable(itertools.islice(zip(*hosts, strict=True), steps)):
        assert_rows(batch, batch["_index"])
        seen += batch["_index"].tolist()
    assert sorted(seen[:count]) == sorted(seen[count : 2 * count]) == list(range(count))

    reader, rows = SplitReader(root, manifest, "train", Options.of(**options)), [count - 1, 0, count // 2, 0]
    assert_rows(reader.take(rows, names), rows)
    assert_rows(reader.take([], names), [])
    taken = reader.take_arrow(rows, names)
    assert taken.schema == arrow_schema(ds.spec)
    assert_rows({name: column.to_numpy(taken[name]) for name, column in ds.spec.items()}, rows)
    for checked in (True, False):
        at = 0
        for first, batch in reader.scan_numpy(names, checked=checked):
            assert first == at
            assert_rows(batch, range(at, at := at + len(batch["key"])))
        assert at == count


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_changes(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(groups, "BLOCK_BYTES", [1, 150, 1 << 20][seed % 3])
    monkeypatch.setattr("prebatch.reader.scanning._WHOLE_BYTES", 0)
    rng = random.Random(seed)
    changes = Changes(tmp_path / "d", rng)
    expected = [changes.expected()]
    kinds = [changes.append, changes.annotate, changes.select]
    for change in rng.sample([*kinds, *kinds, changes.drop], 7):
        changes.apply(change)
        expected.append(changes.expected())
    for version, rows in enumerate(expected, 1):
        assert_reads(changes.root, version, rows)
    prebatch.open(changes.root).verify()
    if seed < 3:
        with servers.running(servers.file_server(changes.root)) as url:
            assert_reads(url, 8, expected[-1], read_ahead_bytes=[1, 3000, 1 << 20][seed])

    for segment, rows in zip(changes.segments, changes.stored, strict=True):
        assert visible_rows(changes.root, changes.manifest, segment).tolist() == [row["shown"] for row in rows]
        scanned = SplitReader(changes.root, changes.manifest, segment.unselected()).scan(["key"])
        assert [key for _, batch in scanned for key in batch["key"].to_pylist()] == [row["key"] for row in rows]


def test_the_lowest_format_is_written_and_old_files_never_change(tmp_path):
    changes = Changes(tmp_path, random.Random(0))
    before = {path: path.read_bytes() for path in pathlib.Path(tmp_path, "data").rglob("*.*")}
    formats, fingerprints = [], {changes.manifest.fingerprint}
    for change in (changes.append, changes.select, changes.annotate):
        changes.apply(change)
        formats.append(manifests.read(changes.root).format_version)
        fingerprints.add(changes.manifest.fingerprint)
    assert (formats, len(fingerprints)) == ([1, 2, 2], 4)
    assert all(path.read_bytes() == data for path, data in before.items())
    assert [(each["version"], each["command"]) for each in changes.manifest.history][:2] == [
        (2, "append"),
        (3, "select"),
    ]


def test_versions_that_are_not_there(tmp_path):
    changes = Changes(tmp_path, random.Random(0))
    changes.apply(changes.select)
    for version in (0, 3, -1):
        with pytest.raises(prebatch.UsageError, match=f"no version {version} .* versions 1 to 2"):
            manifests.read(changes.root, version)
    with pytest.raises(prebatch.UsageError, match="whole number"):
        manifests.read(changes.root, "1")
    first = manifests.read(changes.root, 1)
    last = Files(changes.root, changes.manifest, "data/v3").finish({}, keep_earlier=False, splits=first.splits)
    manifests.write(changes.root, last)
    assert (last.files, last.format_version) == (first.files, 1)
    with pytest.raises(prebatch.UsageError, match=r"Version 2 .* compact.* only version 3"):
        manifests.read(changes.root, 2)
