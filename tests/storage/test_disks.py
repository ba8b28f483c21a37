"""What differs on network file systems."""

import errno
import os

import pytest

from prebatch import storage


def test_a_link_that_meets_its_own_first_try_has_won(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: link(*paths) or link(*paths))
    assert [storage.create(f"{tmp_path}/lease", data) for data in (b"a", b"b")] == [True, False]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"lease": b"a"}


def test_creating_where_there_are_no_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "link", refuse)
    assert [storage.create(f"{tmp_path}/lease", data) for data in (b"a", b"b")] == [True, False]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"lease": b"a"}
    with pytest.raises(FileExistsError):
        storage.create(f"{tmp_path}/lease/below", b"")


def test_which_folders_are_shared(tmp_path, monkeypatch):
    mounts = {
        "/": "ext4",
        "/n": "nfs4",
        "/n/ssd": "xfs",
        r"/a\040b": "fuse.gcsfuse",
        "/over": "autofs",
        "/usb": "fuseblk",
    }
    (tmp_path / "mounts").write_text(
        "".join(f"x {point} {kind} rw 0 0\n" for point, kind in [*mounts.items(), ("/over", "nfs")])
    )
    (tmp_path / "link").symlink_to("/n/data")
    monkeypatch.setattr("prebatch.storage.mounts._TABLE", str(tmp_path / "mounts"))
    shared = ["/n", "/n/new/folder", "/a b/c", "/over/x", f"{tmp_path}/link/x"]
    others = ["/nn", "/n/ssd/x", "/usb/x", "gs://b/x"]
    assert [folder for folder in shared + others if storage.local_only_lock(folder)] == shared
