"""Finds image files in folders and archives, and tells their splits and classes from their paths."""

import collections
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from beam_jobs.formats import archives
from beam_jobs.formats.archives import Member
from beam_jobs.formats.keylists import WNID
from prebatch.errors import InputError

_IMAGE = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|gif|bmp|tiff?|p[pg]m|heic|avif)$", re.IGNORECASE)
_NOTES = re.compile(r"(\.(txt|md|xml|json|jsonl|[ct]sv|ya?ml|html?|pdf|py|sh|m|mat|md5)|readme|license|copying)$", re.I)
_SPLIT = re.compile(r"(ilsvrc\d+_img_)?(?P<word>train|training|val|valid|validation|test|testing)", re.IGNORECASE)
_SPLIT_NAMES = {"tra": "train", "val": "validation", "tes": "test"}

Path = tuple[str, ...]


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


def classify(members: list[Member], default_split: str) -> tuple[list[Found], list[Member], list[str]]:
    """Places the images of one folder or archive. Also returns those outside its split folders, and warnings.

    A class is the first folder below the split's, after any that only wrap all the others.
    """
    by_folder: dict[Path, list[Member]] = collections.defaultdict(list)
    for member in members:
        # A class tar stands for its class's folder.
        by_folder[tuple(filter(None, [*member.name.split("/")[:-1], class_of_tar(member.name)]))].append(member)
    split_folders = _split_folders(list(by_folder))
    below: dict[str, dict[Path, Path]] = collections.defaultdict(dict)
    for path in by_folder:
        if not split_folders:
            below[default_split][path] = path
        elif path in split_folders:
            split, depth = split_folders[path]
            below[split][path] = path[depth + 1 :]

    found: list[Found] = []
    warnings, trained = [], set[str]()
    for split in sorted(below, key=lambda name: name != "train"):
        classes, doubtful = _classes(below[split], trained)
        trained = trained if split != "train" else set(filter(None, classes.values()))
        found += (Found(member, split, classes[path]) for path in classes for member in by_folder[path])
        if doubtful:
            warnings.append(
                f"The folder {doubtful!r} is taken as one class, though it holds only other folders. If those are "
                "the classes, give --input a folder that holds only them."
            )
    outside = [
        member for path in by_folder if split_folders and path not in split_folders for member in by_folder[path]
    ]
    return found, outside, warnings


def _split_folders(paths: list[Path]) -> dict[Path, tuple[str, int]]:
    """For each path that lies in a split's folder, the split and that folder's depth. Empty if there are none.

    A class may be called `train`, as in a set of vehicles. So beside other folders, a name counts as a split's
    only if it holds classes; and a mere word in a name, as in `seg_train`, only if another split has one too.
    """
    for split_of, splits_needed in ((split_of_folder, 1), (split_of_container, 2)):
        firsts = {path: next(((s, i) for i, s in enumerate(map(split_of, path)) if s), None) for path in paths if path}
        placed = {path: first for path, first in firsts.items() if first}
        with_classes = {split for path, (split, depth) in placed.items() if depth < len(path) - 1}
        if len(with_classes) >= splits_needed or (splits_needed == 1 and placed and len(placed) == len(firsts)):
            _refuse_aliases(placed)
            return placed
    return {}


def _refuse_aliases(placed: dict[Path, tuple[str, int]]) -> None:
    """`validation` beside `val` is most often a link or a copy."""
    names: dict[tuple[Path, str], str] = {}
    for path, (split, depth) in placed.items():
        first = names.setdefault((path[:depth], split), path[depth])
        if first != path[depth] and split_of_folder(first):
            raise InputError(
                f"The folders {first} and {path[depth]} are both the split {split}. Keep or merge them in one."
            )


def _classes(below: dict[Path, Path], trained: set[str]) -> tuple[dict[Path, str | None], str | None]:
    """Each folder's class, and a class that looks more like a folder of classes."""
    nested = [path for path in below.values() if path]
    skipped = 0
    while len({path[: skipped + 1] for path in nested}) == 1 and nested[0][skipped] not in trained:
        if all(len(path) == skipped + 1 for path in nested):
            if trained and not WNID.fullmatch(nested[0][skipped]):  # As in `val/images`, which is no class.
                skipped += 1
            break
        skipped += 1
        nested = [path for path in nested if len(path) > skipped]
    classes = {
        folder: next(filter(WNID.fullmatch, path), path[skipped] if len(path) > skipped else None)
        for folder, path in below.items()
    }
    inside = collections.defaultdict(set)
    for folder, path in below.items():
        if (name := classes[folder]) and not WNID.fullmatch(name):
            inside[name].add(path[skipped + 1 : skipped + 2])
    return classes, next((name for name, folders in inside.items() if len(folders) > 1 and () not in folders), None)


def untrained(classes: Iterable[str], trained: Collection[str]) -> list[str]:
    """A warning about classes that only evaluation or a list has: often a header line, or a name in another case."""
    missing = sorted(set(classes) - set(trained)) if trained else []
    return [f"{len(missing):,} class(es), such as {missing[0]!r}, have no training images."] if missing else []


def passed_over(members: list[Member], why: str) -> list[str]:
    """A warning about files that are left out, if there are any."""
    if not members:
        return []
    return [f"Left out {len(members):,} file(s) {why}, such as {members[0].name}."]
