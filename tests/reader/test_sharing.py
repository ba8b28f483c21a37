"""Loops among threads, forks, other loops and files that change."""

import contextvars
import itertools
import os
import pathlib
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError, Future

import numpy as np
import pytest

import prebatch
from benchmarks import servers
from prebatch import threads
from prebatch.reader import mapped
from tests.datasets import numbered, write_dataset

COUNT = 400


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("d"), {"train": numbered(COUNT)})


@pytest.fixture(scope="module")
def url(root):
    with servers.running(servers.file_server(root)) as address:
        yield address


def run(program, *arguments):
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def replace(path, data):
    """As `cp -p` and `mv` do."""
    before, fresh = path.stat(), path.with_name("fresh")
    fresh.write_bytes(data)
    os.utime(fresh, ns=(before.st_atime_ns, before.st_mtime_ns))
    fresh.replace(path)


def test_a_loop_on_a_replaced_shard_does_not_vouch_for_the_new_one(tmp_path):
    ds = prebatch.open(write_dataset(tmp_path, {"train": numbered(4000)}, batches_per_shard=1000))
    (shard,) = pathlib.Path(tmp_path).rglob("*.arrow")
    next(old := iter(ds.eval(4)))
    replace(shard, shard.read_bytes().replace(b"row-3999-", b"row-0000-"))
    next(new := iter(ds.eval(4, columns=["key"])))
    assert len(list(old)) == 999
    with pytest.raises(prebatch.CorruptDataError, match=shard.name):
        list(new)


def test_damage_that_keeps_the_inode_and_the_time_is_noticed_by_loops_and_look_ups(tmp_path):
    ds = prebatch.open(write_dataset(tmp_path, {"train": numbered(8)}))
    (shard,) = pathlib.Path(tmp_path).rglob("*.arrow")
    list(ds.eval(4))
    assert ds._reader.take([1], ["label"])["label"].tolist() == [1]
    before, place = shard.stat(), shard.read_bytes().index(b"row-1-")
    time.sleep(0.02)  # Files' clocks tick slowly.
    with shard.open("r+b") as file:
        os.pwrite(file.fileno(), b"X", place)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    for read in (lambda: list(ds.eval(4)), lambda: ds._reader.take([1], ["label"])):
        with pytest.raises(prebatch.CorruptDataError, match=shard.name):
            read()


def test_threads_that_share_a_loop_get_each_row_once(root):
    loop = prebatch.open(root).eval(2)
    with threads.Workers(4) as workers:
        shares = workers.map(lambda _: [batch["label"] for batch in iter(lambda: next(loop, 0), 0)], range(4))
    assert sorted(np.concatenate(list(itertools.chain(*shares)))) == list(range(COUNT))


@pytest.mark.parametrize("kind", ["eval", "train", "paired"])
def test_a_pass_that_another_thread_overtakes_raises(root, kind):
    loop = getattr(prebatch.open(root), kind)(4)
    next(ours := iter(loop))
    thread = threading.Thread(target=lambda: next(iter(loop)))
    thread.start()
    thread.join()
    with pytest.raises(prebatch.UsageError, match="Another thread"):
        next(ours)


@pytest.mark.slow
def test_a_forked_child_gets_an_error_or_a_loop_of_its_own_and_the_parent_goes_on(root, url):
    program = """
import itertools, os, signal, sys, warnings, prebatch
warnings.filterwarnings("ignore", ".*fork")
sets = [prebatch.open(path, read_ahead_bytes=1) for path in sys.argv[1:]]
loops = [kind(4) for ds in sets for kind in (ds.eval, ds.train, ds.paired)]
for loop in loops:
    next(loop)
for ds in sets:
    ds._reader.take([0], ["label"])
if not os.fork():
    signal.alarm(30)
    for loop in loops:
        try:
            next(loop)
        except prebatch.UsageError as error:
            print("forked" in str(error))
        loop.close()
    print(*(len(list(ds.eval(4))) + ds._reader.take([77], ["label"])["label"][0] for ds in sets))
    sys.exit()
print(os.wait()[1], *(len(list(itertools.islice(iter(loop.__next__, None), 99))) for loop in loops))
"""
    assert run(program, root, url) == ["True"] * 6 + ["177"] * 2 + ["0"] + ["99"] * 6


@pytest.mark.slow
def test_a_training_thread_outlives_the_main_thread(root, url, tmp_path):
    program = """
import itertools, sys, threading, prebatch
def train():
    threading.main_thread().join()
    for loop in (started, local.paired(4), prebatch.open(sys.argv[2], cache_dir=sys.argv[3]).train(4)):
        print(len(list(itertools.islice(loop, 120))))
    print(len(local.online("flip_lr", training=True)(next(started))["image"]))
    local.verify()
local = prebatch.open(sys.argv[1])
next(started := local.train(4))
threading.Thread(target=train).start()
"""
    assert run(program, root, url, str(tmp_path)) == ["120", "120", "120", "4"]


def test_the_cap_on_mapped_files_is_for_all_loops_together(root, monkeypatch):
    monkeypatch.setattr(mapped, "_MAX_MAPPED", 5)
    loops = [prebatch.open(root).eval(4) for _ in range(6)]
    for step, batches in enumerate(zip(*loops, strict=True)):
        assert [batch["label"][0] for batch in batches] == [4 * step] * 6
        assert len(mapped._mapped) < 5 + 3 * len(loops)  # Their threads may each be adding one.


def test_work_sees_its_callers_context():
    variable = contextvars.ContextVar("variable", default="unset")

    def items():
        token = variable.set(variable.get() + " and changed")
        yield from (variable.get() for _ in range(3))
        variable.reset(token)

    variable.set("set")
    assert list(threads.mapped(lambda _: variable.get(), range(9), 2)) == ["set"] * 9
    assert list(threads.prefetched(items(), 2)) == ["set and changed"] * 3


def test_stop_iteration_from_work_does_not_pass_for_the_end():
    with threads.Workers(2) as workers, pytest.raises(RuntimeError, match="StopIteration"):
        list(map(Future.result, [workers.submit(next, iter(text)) for text in ("a", "", "b")]))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(threads.mapped(next, [iter("a"), iter(""), iter("b")], 2))


def test_work_that_comes_after_closing_is_not_kept():
    workers, held = threads.Workers(1), np.zeros(1)
    workers.close()
    with pytest.raises(CancelledError):
        workers.submit(len, held)
    held = weakref.ref(held)
    assert held() is None
