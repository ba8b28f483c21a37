"""Fits a further COCO input to a dataset: it may list only some categories, or have no objects at all."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from beam_jobs.source import Unit
from beam_jobs.sources.coco import annotations
from prebatch.errors import InputError
from prebatch.format.columns import Spec
from prebatch.table.commit import Change
from prebatch.table.state import RowSet

CATEGORY_IDS, KEYPOINT_NAMES = "category_ids", "keypoint_names"

Ids = Sequence[int | str | None]  # For each class. None where no annotation file listed it.


def fitted_keys(stored: Spec, keys: Mapping[str, Any], units: Sequence[Unit]) -> dict[str, Any]:
    """The recipe keys that give photos with no objects the stored columns. Real objects get no blank values unasked."""
    if not units:
        return {}
    needed = {"masks": "masks" in stored, "keypoints": stored["keypoints"].shape[1] if "keypoints" in stored else 0}
    if not units[0].where["has_objects"]:
        return needed
    planned = units[0].where["columns"]
    for name, given in (("masks", planned["has_masks"]), ("keypoints", planned["keypoints"])):
        if needed[name] and not given and keys.get(name) is None:
            raise InputError(
                f"The dataset has {name}, but the new annotations have none, so nothing was added. To store zeros "
                f"for them, pass --set {name}={str(needed[name]).lower()}."
            )
    return {}


def joined_ids(classes: Sequence[str], stored: Ids, new: Ids) -> Ids:
    """Each class's id, from whichever lists it. A class has one id, and an id one class."""
    joined = []
    class_of: dict[str, str] = {}
    for name, ours, theirs in itertools.zip_longest(classes, stored, new):
        if ours is not None and theirs is not None and str(ours) != str(theirs):
            raise _renumbered(f"The category {name!r} has the id {ours} in the dataset, but {theirs} in the new input")
        category_id = theirs if ours is None else ours
        if category_id is not None and class_of.setdefault(str(category_id), name) != name:
            raise _renumbered(f"The id {category_id} would be both {class_of[str(category_id)]!r} and {name!r}")
        joined.append(category_id)
    return joined


def joined_keypoints(stored: Mapping[str, list[str]], new: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """The names of each class's keypoints. A place keeps its meaning, and a flip its pairs."""
    for name in sorted(stored.keys() & new.keys()):
        if stored[name] != new[name]:
            raise InputError(
                f"The keypoints of {name!r} are {', '.join(stored[name]):.200} in the dataset, but "
                f"{', '.join(new[name]):.200} in the new input, so nothing was added. List them as the dataset does."
            )
    joined, role = {**stored, **new}, annotations.role_of_keypoints(stored.values())
    if role not in ("points", annotations.role_of_keypoints(joined.values())):
        raise InputError(
            f"A flip would swap the wrong keypoints of {min(new.keys() - stored.keys())!r}, so nothing was added. "
            f"Order them so that left and right pair up as in the dataset: {role}."
        )
    return joined


def refuse_repeated_ids(change: Change) -> None:
    """Stops if a row that the change has added has the `image_id` of an earlier row of its split."""

    def ids_of(row_set: RowSet) -> np.ndarray:
        scanned = change.files.reader(row_set.segment).scan_numpy(["image_id"])
        return np.concatenate([batch["image_id"] for _, batch in scanned])[~change.files.removed(row_set)]

    row_sets = [row_set for row_set in change.state.primary if "image_id" in row_set.own_columns]
    for new in filter(change.added.__contains__, row_sets):
        new_ids = set(ids_of(new).tolist())
        for old in (one for one in row_sets if one.source == new.source and one not in change.added):
            if shared := new_ids.intersection(ids_of(old).tolist()):
                raise InputError(
                    f"The split {new.source} has the image id {min(shared)!r:.80} already, so nothing was added. "
                    f"{annotations.IF_REPEATED}"
                )


def _renumbered(problem: str) -> InputError:
    return InputError(f"{problem}, so nothing was added. Number the new categories as the dataset's are.")
