"""Finds a COCO dataset's annotation files, and the photo that each of their entries names."""

import collections
import fnmatch
import functools
import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from beam_jobs import inputs
from beam_jobs.formats import archives, compression
from beam_jobs.formats.archives import Member
from beam_jobs.sources import split_names, unread
from beam_jobs.sources.photos import PHOTO_NAME
from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo

# COCO's download holds files for several tasks. The first of these that any file matches is built.
_PREFERRED = "instances*", "person_keypoints*"
_OTHER_TASKS = re.compile(r"(captions|panoptic|stuff)_")
_UNANNOTATED = re.compile(r"(^|/)(test|unlabeled)201\d/")  # In COCO's download.
_ELSEWHERE = re.compile(r"/|\.\./|\w+:")  # A path on the machine that exported the file.


class CocoContents(NamedTuple):
    files: dict[str, FileInfo]  # By URL.
    annotations: list[Member]
    unchosen: list[Member]
    photos: list[Member]
    is_chosen: bool  # Whether the user has picked the annotation files, and so the photos.


def list_input(input: str, pattern: str | None) -> CocoContents:
    """`input` is a folder, a zip, or one annotation file, whose photos lie beside it or beside its `annotations`."""
    url, root = storage.absolute(input), inputs.root_of(input)
    listed = inputs.find_files(input, in_shards=False)
    is_one_file = _is_json(url) and [file.url for file in listed] == [url]
    if is_one_file:
        root = storage.parent(root) if storage.name(root).lower() == "annotations" else root
        listed += [file for file in inputs.find_files(root, in_shards=False) if not _is_json(file.url)]
    loose = [Member(inputs.relative(file.url, root), file.url, 0, file.size) for file in listed]
    zips = unread.without_unpacked([one for one in loose if archives.is_zip(one.name)], [one.name for one in loose])
    members = loose + [member for archive in zips for member in archives.zip_members(archive.url)]
    unpacked = {storage.name(one.name) for one in loose}
    jsons = [one for one in members if _is_json(one.name) and not (one.zipped and storage.name(one.name) in unpacked)]
    chosen = jsons[:1] if is_one_file else _chosen(jsons, pattern)
    unchosen = [] if is_one_file or pattern else [one for one in jsons if one not in chosen]
    photos = [one for one in members if re.search(PHOTO_NAME, one.name)]
    return CocoContents({file.url: file for file in listed}, chosen, unchosen, photos, is_one_file or bool(pattern))


def path_of(member: Member) -> str:
    """Below the input. A zip stands for a folder."""
    return posixpath.join(storage.name(member.url)[: -len(".zip")], member.name) if member.zipped else member.name


def is_unannotated(photo: Member) -> bool:
    """Whether it is one of those that COCO publishes no objects for."""
    return _UNANNOTATED.search(path_of(photo)) is not None


def _is_json(path: str) -> bool:
    return compression.without_suffix(path).lower().endswith(".json")


def _chosen(files: Sequence[Member], pattern: str | None) -> list[Member]:
    for wanted in [pattern] if pattern else _PREFERRED:
        matching = [
            one for one in files if fnmatch.fnmatch(one.name, wanted) or fnmatch.fnmatch(one.name, f"*/{wanted}")
        ]
        if matching or pattern:
            return matching
    return [one for one in files if not _OTHER_TASKS.match(storage.name(one.name))]


class PhotoFinder:
    def __init__(self, photos: Sequence[Member]) -> None:
        self._by_name: dict[str, list[Member]] = collections.defaultdict(list)
        for photo in photos:
            self._by_name[posixpath.basename(photo.name)].append(photo)
        self._splits_of = functools.cache(split_names.named_splits)
        self._splits = {split for photo in photos for split in self._splits_of(posixpath.dirname(path_of(photo)))}

    def find(self, file_name: str, annotations: Member) -> Member | None:
        """The photo whose path ends in `file_name`, and is not among those of another split."""
        name = posixpath.normpath(file_name)
        alike = self._by_name.get(posixpath.basename(name), [])
        fitting = [photo for photo in alike if f"/{path_of(photo)}".endswith(f"/{name}")]
        if not fitting and _ELSEWHERE.match(name):
            fitting = [photo for photo in alike if name.endswith(f"/{photo.name}")] or alike
        own = self._splits_of(path_of(annotations))
        if "/" not in name and self._splits.intersection(own):
            fitting = [photo for photo in fitting if self._splits_of(posixpath.dirname(path_of(photo))) in (own, [])]
        if len(fitting) > 1:
            folder = posixpath.dirname(path_of(annotations))
            fitting = [photo for photo in fitting if path_of(photo) == posixpath.join(folder, name)] or fitting
            fitting = [photo for photo in fitting if path_of(photo).startswith(f"{folder}/")] or fitting
        if len(fitting) > 1:
            raise InputError(
                f"{annotations.name} names the photo {file_name!r}, which may be {path_of(fitting[0])} or "
                f"{path_of(fitting[1])}. Put the folder into each `file_name`, or move one of them out of the input."
            )
        return fitting[0] if fitting else None
