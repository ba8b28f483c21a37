"""Writes that only create, and deleting in bulk."""

import pytest

from prebatch import storage, threads
from tests.stores import served, store  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.parametrize("served", ["gs", "s3"], indirect=True)


def test_of_racing_creators_one_wins(store, tmp_path):
    for url in (f"{store.new_folder()}/lease", f"{tmp_path}/new/lease"):
        won = list(threads.mapped(lambda number, url=url: storage.create(url, b"%d" % number), range(8), 8))
        assert won.count(True) == 1
        assert storage.read(url) == b"%d" % won.index(True)
        assert [file.url for file in storage.walk(storage.parent(url))] == [url]


def test_a_creator_whose_reply_was_lost_knows_its_own_file_from_an_equal_one(store):
    url = f"{store.new_folder()}/lease"
    for expected in (True, False):
        left = store.proxy.inject("lost")
        assert storage.create(url, b"same") is expected and not left
