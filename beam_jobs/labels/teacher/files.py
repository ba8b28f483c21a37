"""Finds a teacher's files and fingerprints them, without loading the model."""

import contextlib
import fnmatch
import importlib.util
import os
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from beam_jobs import hub_copies
from beam_jobs.recipe import plugin_code
from beam_jobs.recipe.settings import HUB, is_function
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.storage import folders

SAVED_MODEL = "saved_model.pb"

_HUB_FILES = ["*.json", "*.safetensors", "*.weights.h5"]  # None of these can hold code.


class Identity(NamedTuple):
    location: str  # For the hub, with the commit, so that every worker loads the same weights.
    fingerprint: str  # Of the content, so that moving or copying a model keeps its predictions.


def identify(teacher: str, depends: Sequence[str] = ()) -> Identity:
    """A function is known by its code, and by the files that `depends` names, such as its weights."""
    if is_function(teacher):
        parts = [teacher.rpartition(":")[2], plugin_code.of(teacher).checksum, *map(_checksum, depends)]
        return Identity(teacher, xxhash.xxh3_128_hexdigest(" ".join(parts).encode()))
    if teacher.startswith(HUB):
        folder = _snapshot(teacher)
        return Identity(_pinned(teacher, folder), _checksum(folder))
    location = storage.parent(teacher) if storage.name(teacher) == SAVED_MODEL else teacher
    info = storage.stat(location)
    is_keras = info and not info.is_folder and is_keras_file(location)
    if not is_keras and not (info and info.is_folder and storage.stat(storage.join(location, SAVED_MODEL))):
        raise UsageError(
            f"The teacher {teacher} is not a .keras file, a folder with {SAVED_MODEL} in it, or hf://owner/model. "
            "For a function, write module:function or file.py:function."
        )
    return Identity(location, _checksum(location))


def needed(location: str) -> list[str]:
    """The files that a worker must reach."""
    return [] if is_function(location) and ".py:" not in location else [location]


def is_keras_file(location: str) -> bool:
    return location.lower().endswith(".keras")


def fetched(location: str) -> contextlib.AbstractContextManager[str]:
    """The model's path on this machine."""
    if location.startswith(HUB):
        return folders.local(hub_copies.find(location) or _snapshot(location))
    return folders.local(location)


def download(teacher: str) -> tuple[str, dict[str, str]]:
    """A model on the Hub: its name with the commit, and the local path of each of its files."""
    folder = _snapshot(teacher)
    paths = folders.files_in(folder)  # The cache may hold more of this model, from other programs.
    wanted = [name for name in paths if any(fnmatch.fnmatch(name, pattern) for pattern in _HUB_FILES)]
    return _pinned(teacher, folder), {name: paths[name] for name in wanted}


def _pinned(teacher: str, snapshot: str) -> str:
    return f"{teacher.partition('@')[0]}@{os.path.basename(snapshot)}"


def _snapshot(teacher: str) -> str:
    if not all(map(importlib.util.find_spec, ("huggingface_hub", "keras_hub", "safetensors"))):
        raise UsageError(f"The teacher {teacher} needs the hub extra: in a clone, run pip install '.[hub]'.")
    import huggingface_hub
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    model, _, revision = teacher.removeprefix(HUB).partition("@")
    try:
        return huggingface_hub.snapshot_download(model, revision=revision or None, allow_patterns=_HUB_FILES)
    except Exception as error:  # The client's own errors and its HTTP library's share no base class.
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"Cannot download {teacher}: {reason} Check the name and the network.") from None


def _checksum(location: str) -> str:
    digest = xxhash.xxh3_128()
    for path, url in folders.files_in(location).items():
        if not storage.name(path).startswith("."):
            digest.update(b"" if url == location else path.encode() + b"\0")
            for chunk in storage.read_chunks(url):
                digest.update(chunk)
    return digest.hexdigest()
