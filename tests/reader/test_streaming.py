"""A dataset on a store gives the batches that it gives locally, whatever the network does."""

import itertools
import pathlib
import pickle
import random
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import prebatch
from prebatch import storage
from tests import stores
from tests.coded import write_coded
from tests.datasets import numbered, write_dataset
from tests.stores import (
    served,  # noqa: F401
    store,  # noqa: F401
)

# ruff: noqa: F811

COLUMNS = ["key", "label", "odd", "image"]
http_only = pytest.mark.parametrize("served", ["http"], indirect=True)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    splits = {"train": numbered(301), "train_labelled": numbered(20)}
    return write_dataset(tmp_path_factory.mktemp("local"), splits, stored_batch=8, batches_per_shard=10)


def assert_same(ours, expected, steps):
    pairs = list(zip(itertools.islice(ours, steps), itertools.islice(expected, steps), strict=True))
    assert pairs
    for batch, wanted in pairs:
        assert batch.keys() == wanted.keys()
        for name, values in wanted.items():
            np.testing.assert_array_equal(batch[name], values, strict=True)


def reader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("prebatch")]


@pytest.mark.slow
def test_batches_equal_the_local_ones_with_one_request_for_each_stored_batch(store, local):
    ours, expected = prebatch.open(store.upload(local)), prebatch.open(local)
    store.proxy.reset()
    assert_same(ours.eval(20, columns=COLUMNS), expected.eval(20, columns=COLUMNS), None)
    stats = ours.stats()
    assert stats["requests"] == len(store.proxy.requests) == 38
    assert stats["bytes_fetched"] == store.proxy.bytes_sent()
    assert (stats["batches"], stats["retries"], stats["cache_hits"]) == (16, 0, 0)
    assert 0 < stats["waiting_fraction"] <= 1
    options = {"seed": 3, "start_step": 5, "host_index": 1, "host_count": 2, "devices": 2, "columns": COLUMNS}
    assert_same(ours.train(16, **options), expected.train(16, **options), 45)
    ours.verify()


@pytest.mark.slow
def test_batches_survive_every_fault(store, local):
    url, rng, injected = store.upload(local), random.Random(0), []
    faults = itertools.cycle(stores.FAULTS)

    def fault(method, path):
        injected.append(next(faults) if rng.random() < 0.3 else None)
        return injected[-1]

    ds = prebatch.open(url, timeout=0.5, read_ahead_bytes=1)
    store.proxy.fault = fault
    loop = ds.train(8, columns=COLUMNS)
    assert_same(loop, prebatch.open(local).train(8, columns=COLUMNS), 38)
    assert set(injected) == {None, *stores.FAULTS}
    assert loop.stats()["retries"] >= len(stores.FAULTS)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["manifest.json", "train.index"])
def test_the_manifest_and_index_are_retried_too(store, local, file):
    url = store.upload(local)
    left = store.proxy.inject("corrupt", "503", "cut", "corrupt", where=file)
    assert len(prebatch.open(url)) == 301 and not left
    store.proxy.inject(*["corrupt"] * 3, where=file)
    with pytest.raises(prebatch.CorruptDataError, match=file):
        prebatch.open(url, retries=2)


def test_errors_when_retries_run_out(store, local):
    url = store.upload(local)
    ds = prebatch.open(url, retries=1)
    for fault, error, message in [
        ("503", OSError, "after 2 tries: HTTP 503"),
        ("corrupt", prebatch.CorruptDataError, "checksum"),
    ]:
        store.proxy.fault = lambda method, path, fault=fault: fault if "train-00001" in path else None
        seen = []
        with pytest.raises(error, match=f"{url}/data/test/train-00001.arrow.*{message}"):
            seen.extend(batch["label"][-1] for batch in ds.eval(8))
        assert seen == list(range(7, 80, 8))
        assert not reader_threads()


def test_missing_and_short_files(store, local):
    url = store.upload(local)
    with pytest.raises(prebatch.CorruptDataError, match="No dataset"):
        prebatch.open(url + "/nothing")
    assert len([request for request in store.proxy.requests if "nothing" in request.path]) == 1
    store.proxy.inject("404", where=".arrow")
    with pytest.raises(prebatch.CorruptDataError, match="is missing"):
        list(prebatch.open(url, retries=0).eval(8))
    store.put(f"{url}/data/test/train-00000.arrow", storage.read(f"{local}/data/test/train-00000.arrow")[:3000])
    with pytest.raises(prebatch.CorruptDataError, match=r"train-00000\.arrow is damaged"):
        list(prebatch.open(url, retries=0).eval(8))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stall", "stall_in_body", "503"])
def test_leaving_a_loop_ends_its_threads_even_in_a_stall(store, local, fault):
    ds, stuck = prebatch.open(store.upload(local), timeout=3600, retries=10_000), threading.Event()
    store.proxy.fault = lambda method, path: None if "train-00000" in path else stuck.set() or fault
    for _ in ds.eval(8):
        assert stuck.wait(30)
        break
    assert not reader_threads()


@pytest.mark.slow
@http_only
def test_a_program_exits_with_downloads_stalled(store, local):
    url = store.upload(local)
    store.proxy.fault = lambda method, path: "stall" if "train-00002" in path else None
    program = f"import prebatch; loop = prebatch.open({url!r}, timeout=3600).eval(8); next(loop)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120, check=True)
    assert not done.stderr


@http_only
def test_requests_run_in_parallel_and_ahead_of_the_step(store, local):
    ds, together = prebatch.open(store.upload(local), connections=19, retries=0), threading.Barrier(19)
    store.proxy.fault = lambda method, path: None if together.wait(30) >= 0 else "503"
    assert sum(batch["_mask"].sum() for batch in ds.eval(8)) == 301


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "host_rows"), [(8, 4), (32, 2)])
def test_hosts_together_fetch_little_more_than_the_dataset(tmp_path, hosts, host_rows):
    """With a short last stored batch, which shifts the runs, and with what is read ahead into the next epoch."""
    steps = 160
    count = hosts * host_rows * steps + 1
    columns = {"label": np.arange(count), "image": np.zeros((count, 2000), np.uint8)}
    root = write_dataset(tmp_path / "d", {"train": columns}, stored_batch=2, batches_per_shard=999)
    seen, fetched = [], 0
    with stores.running(stores.file_server(root)) as url:
        ds = prebatch.open(url, connections=4)
        for host in range(hosts):
            loop = ds.train(hosts * host_rows, host_index=host, host_count=hosts)
            seen += [batch["label"] for batch in itertools.islice(loop, steps)]
            fetched += loop.stats()["bytes_fetched"]
    assert len(np.unique(seen)) == count - 1
    size = sum(path.stat().st_size for path in pathlib.Path(root).rglob("*.arrow"))
    print(f"{hosts} hosts fetched {fetched / size:.3f} times the dataset")
    assert 0.99 * size <= fetched <= 1.15 * size


@http_only
def test_resuming_fetches_nothing_before_its_window(store, local):
    ds = prebatch.open(store.upload(local))
    store.proxy.reset()
    loop = ds.train(8, start_step=16)
    next(loop)
    loop.close()
    assert len(store.proxy.requests) <= 38 - 15


@pytest.mark.slow
def test_memory_is_bounded_by_the_read_ahead(tmp_path):
    row, window, ahead = 64 << 10, 1 << 20, 3 << 20
    columns = {"image": np.zeros((640, row), np.uint8)}
    root = write_dataset(tmp_path / "d", {"train": columns}, stored_batch=1, batches_per_shard=999)
    with stores.running(stores.file_server(root)) as url:
        ds = prebatch.open(url, read_ahead_bytes=ahead, connections=4)
        tracemalloc.start()
        try:
            assert sum(1 for _ in itertools.islice(ds.train(1), 700)) == 700
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert window < peak < ahead + window + (1 << 20)  # The last megabyte is for Python's own objects.


@http_only
def test_pairs_codecs_and_pickled_datasets(store, local, tmp_path):
    ds = pickle.loads(pickle.dumps(prebatch.open(store.upload(local), cache_dir=tmp_path / "cache")))
    loop = ds.paired(8)
    assert_same(itertools.chain.from_iterable(loop), itertools.chain.from_iterable(prebatch.open(local).paired(8)), 6)
    assert ds.stats()["batches"] == 3 and loop.stats()["requests"] >= 16 + 3
    coded = write_coded(
        tmp_path / "coded", [{"image": np.full((9, 9, 3), i, np.uint8)} for i in range(9)], {"image": "jpeg"}
    )
    assert_same(prebatch.open(store.upload(coded)).eval(4), prebatch.open(coded).eval(4), None)


@pytest.mark.parametrize(
    "options",
    [
        {"cache_bytes": 5},
        {"cache_dir": "gs://b/c"},
        {"connections": 0},
        {"retries": -1},
        {"timeout": 0},
        {"read_ahead_bytes": "1GB"},
        {"decode_threads": 0},
    ],
)
def test_bad_options(local, options):
    with pytest.raises(prebatch.UsageError, match=next(iter(options))):
        prebatch.open(local, **options)
