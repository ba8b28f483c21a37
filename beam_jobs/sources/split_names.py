"""Tells splits from the names of files and folders."""

import re
from collections.abc import Mapping, Sequence

from prebatch.errors import InputError

DEFAULT = "train"

# Among folders of photos only these count, since any other word may be a class.
PLAIN_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
WORDS = {**PLAIN_WORDS, "dev": "validation", "eval": "validation", "t10k": "test"}

_WORD = re.compile("t10k|[a-z]+")
_DOWNLOAD = re.compile(r"^[a-z]+\d+_img_")  # A challenge and its year, as an unpacked download has them.
_OWN_WORD = re.compile(r"[^\W\d_]+")


def named_splits(path: str, words: Mapping[str, str] = WORDS) -> list[str]:
    """The splits that a relative path mentions, in its outermost part that mentions any."""
    for name in path.lower().split("/"):
        if found := {words[word] for word in _WORD.findall(name) if word in words}:
            return sorted(found)
    return []


def of_folder(name: str) -> str | None:
    """The split that a folder of photos is named for, by its whole name."""
    return PLAIN_WORDS.get(_DOWNLOAD.sub("", name.lower()))


def of_container(name: str) -> str | None:
    """The one split that words in the name of an archive of photos, or of a folder, stand for."""
    splits = named_splits(name.replace("/", " "), PLAIN_WORDS)
    return splits[0] if len(splits) == 1 else None


def folder_of_input(root: str) -> str:
    """`test` for `data/test`, and "" for a folder that is named for no split. It counts among several inputs."""
    name = root.rpartition("/")[2]
    return name if name.lower() in WORDS else ""


def within(folder: str, path: str) -> str:
    """A path below an input, as it would be in the folder above that."""
    return f"{folder}/{path}" if folder else path


def of_files(
    paths: Sequence[str], advice: str, own: Mapping[str, str] | None = None, *, rest_is_train: bool = False
) -> list[str]:
    """The split of each relative path. If no path tells, all are in the default split.

    `own` maps the user's names to splits, spelt as in `paths`, and comes before the usual words. A path that tells
    nothing beside others that do is an error that ends with `advice`. With `rest_is_train` it is one only beside a
    training file: `holdout.bin` beside `train.bin` must not slip into training, but `data_1.bin` beside `test.bin` may.
    """
    found = [told_splits(path, own or {}) for path in paths]
    must_tell = [DEFAULT] in found if rest_is_train else any(found)
    for path, splits in zip(paths, found, strict=True):
        if len(splits) > 1 or (must_tell and not splits):
            raise InputError(f"Say which split is meant: the name of {path!r} does not tell its split. {advice}")
    return [splits[0] if splits else DEFAULT for splits in found]


def told_splits(path: str, own: Mapping[str, str]) -> list[str]:
    """By the user's names, or else by the usual words."""
    parts = (path, *path.split("/"), *_OWN_WORD.findall(path)) if own else ()
    return [own[part] for part in parts if part in own][:1] or named_splits(path)
