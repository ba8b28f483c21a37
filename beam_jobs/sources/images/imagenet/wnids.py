"""ImageNet's class names: WordNet ids, such as n01440764."""

import posixpath
import re

WNID = re.compile(r"n\d{8}(?!\d)")


def class_of_tar(name: str) -> str | None:
    """The training images come as one tar for each class."""
    base = posixpath.basename(name)
    return base[:-4] if base.lower().endswith(".tar") and WNID.fullmatch(base[:-4]) else None
