"""Writes that take effect only if the file is still the one that was read."""

import contextlib
import itertools

import pytest

from prebatch import storage, threads
from tests.storage.test_rules import ruled
from tests.stores import Cut, served, store  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.parametrize("served", ["gs", "s3"], indirect=True)


def test_only_the_current_tag_replaces_a_file(store, tmp_path):
    for url in (f"{store.new_folder()}/file", f"{tmp_path}/new/file"):
        assert storage.read_tagged(url) is None
        tags = [None]
        for data in (b"one", b"", b"two"):
            storage.replace_if(url, data, tags[-1])
            for stale in tags:
                with pytest.raises(storage.Conflict, match=url):
                    storage.replace_if(url, b"late", stale)
            content, tag = storage.read_tagged(url)
            assert content == data
            tags.append(tag)
        storage.remove(url)
        with pytest.raises(storage.Conflict):
            storage.replace_if(url, b"late", tags[-1])
        assert storage.stat(url) is None and storage.walk(storage.parent(url)) == []


def test_racing_writers_lose_no_update(store, tmp_path):
    def add(url, letter):
        while True:
            data, tag = storage.read_tagged(url) or (b"", None)
            with contextlib.suppress(storage.Conflict):
                return storage.replace_if(url, data + bytes([letter]), tag)

    for url, letters in [(f"{store.new_folder()}/file", b"abcde"), (f"{tmp_path}/file", bytes(range(60)))]:
        list(threads.mapped(lambda letter, url=url: add(url, letter), letters, 5))
        assert bytes(sorted(storage.read(url))) == letters
        assert [file.url for file in storage.walk(storage.parent(url))] == [url]


@pytest.mark.parametrize(("is_new", "is_applied", "has_rival"), list(itertools.product([False, True], repeat=3)))
def test_a_lost_reply_is_told_from_a_lost_race(store, clock, is_new, is_applied, has_rival):
    """The rival writes the same bytes where it wins, and builds on ours where it comes second."""
    url = f"{store.new_folder()}/file"
    storage.replace_if(f"{url}.first", b"", None)  # The first such write also tests the store.
    if not is_new:
        storage.write(url, b"old")

    def tag():
        return (storage.read_tagged(url) or (b"", None))[1]

    def rival():
        if has_rival:
            storage.replace_if(url, b"later" if is_applied else b"ours", tag())

    before = tag()
    store.proxy.cut = cut = Cut(0 if is_new else 1, is_applied, rival)
    with pytest.raises(storage.Conflict) if has_rival and not is_applied else contextlib.nullcontext():
        storage.replace_if(url, b"ours", before)
    assert cut.request.method in ("POST", "PUT")
    assert storage.read(url) == (b"later" if has_rival and is_applied else b"ours")


@pytest.mark.parametrize("ignored", ["If-Match", "If-None-Match"])
def test_a_store_that_ignores_conditions_is_named_before_anything_is_replaced(store, monkeypatch, ignored):
    monkeypatch.setattr("prebatch.storage.buckets._honouring", set())
    storage.write(url := f"{store.new_folder()}/file", b"old")

    def ignore(request, ask):
        request.path = request.path.replace("ifGenerationMatch", "other")
        del request.headers[ignored]

    with ruled(store, ignore), pytest.raises(OSError, match=f"{storage.parent(url)} ignores or rejects conditional"):
        storage.replace_if(url, b"new", storage.read_tagged(url)[1])
    assert storage.read(url) == b"old"
    assert storage.stat(f"{storage.parent(url)}/.prebatch-probe") is None
