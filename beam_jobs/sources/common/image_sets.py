"""Finds image files in folders and archives, and tells their splits and classes from their paths."""

import collections
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from beam_jobs.formats import archives
from beam_jobs.formats.archives import Member
from beam_jobs.formats.keylists import WNID

_IMAGE = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|gif|bmp|tiff?|p[pg]m|heic|avif)$", re.IGNORECASE)
_NOTES = re.compile(r"(\.(txt|md|xml|json|jsonl|[ct]sv|ya?ml|html?|pdf|py|sh|m|mat|md5)|readme|license|copying)$", re.I)
_SPLIT = re.compile(r"(ilsvrc\d+_img_)?(?P<word>train|training|val|valid|validation|test|testing)", re.IGNORECASE)
_SPLIT_NAMES = {"tra": "train", "val": "validation", "tes": "test"}


class Found(NamedTuple):
    """An image, or a tar that holds the images of one class."""

    member: Member
    split: str
    class_name: str | None


def is_image(name: str) -> bool:
    return _IMAGE.search(name) is not None


def is_note(name: str) -> bool:
    """Whether a file is plainly no image, so that passing over it needs no mention."""
    return _NOTES.search(name) is not None


def class_of_tar(name: str) -> str | None:
    base = posixpath.basename(name)
    return base[:-4] if base.lower().endswith(".tar") and WNID.fullmatch(base[:-4]) else None


def split_of_folder(name: str) -> str | None:
    match = _SPLIT.fullmatch(name)
    return _SPLIT_NAMES[match["word"][:3].lower()] if match else None


def split_of_container(name: str) -> str | None:
    """The split that a word in the name of an archive, or of the input folder, stands for."""
    splits = set(filter(None, map(split_of_folder, re.split(r"[^a-zA-Z]+", name))))
    return splits.pop() if len(splits) == 1 else None


def list_archive(url: str) -> Iterator[Member]:
    if archives.is_zip(url):
        yield from archives.zip_members(url)
    else:
        with archives.open_seekable(url) as stream:
            yield from archives.tar_members(stream, url)


def classify(members: list[Member], default_split: str) -> tuple[list[Found], list[Member]]:
    """Places the images of one folder or archive. Also returns those that lie outside its split folders.

    A class is the first folder below the split's. Without split folders it is the first below those that all
    images share, and a class may then be called `train`, as in a set of vehicles.
    """
    by_folder: dict[str, list[Member]] = collections.defaultdict(list)
    for member in members:
        by_folder[posixpath.dirname(member.name)].append(member)
    paths = {folder: folder.split("/") if folder else [] for folder in by_folder}
    split_depths = {
        folder: next((depth for depth, name in enumerate(path) if split_of_folder(name)), None)
        for folder, path in paths.items()
    }
    has_splits = all(depth is not None for folder, depth in split_depths.items() if folder) or any(
        depth is not None and (depth < len(paths[folder]) - 1 or class_of_tar(by_folder[folder][0].name))
        for folder, depth in split_depths.items()
    )
    has_splits = has_splits and any(paths.values())
    in_folders = [folder for folder in paths if folder] or [""]
    common = posixpath.commonpath(in_folders)
    shared = min(common.count("/") + bool(common), max(folder.count("/") for folder in in_folders))

    found: list[Found] = []
    outside: list[Member] = []
    for folder, inside in by_folder.items():
        path, depth = paths[folder], split_depths[folder]
        if not has_splits:
            split, below = default_split, path[shared:]
        elif depth is not None:
            split, below = split_of_folder(path[depth]) or default_split, path[depth + 1 :]
        else:
            outside += inside
            continue
        name = next(filter(WNID.fullmatch, below), below[0] if below else None)
        found += (Found(member, split, class_of_tar(member.name) or name) for member in inside)
    return found, outside


def passed_over(members: list[Member], why: str) -> list[str]:
    """A warning about files that are left out, if there are any."""
    if not members:
        return []
    return [f"Left out {len(members):,} file(s) {why}, such as {members[0].name}."]
