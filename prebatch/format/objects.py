"""The roles of the columns that describe an image's objects. docs/input/detection.md states them for users.

A role is a kind and, after a colon, maybe a detail: `boxes:xywh`, `points:1-2,3-4`, `per_box:proposals`.
"""

import re
from collections.abc import Mapping

import numpy as np

from prebatch.errors import BadRecordError, UsageError, unknown
from prebatch.format.columns import Column

BOXES, POINTS, PER_BOX, BOX_MASKS = KINDS = "boxes", "points", "per_box", "box_masks"
# The column in which ops keep the way back: a to f, where (x, y) shows the photo's (a x + b y + c, d x + e y + f).
TO_ORIGINAL = "to_original"

_FRACTIONS = "_fractions"
_ORDERS = "xyxy", "xywh", "cxcywh", "yxyx"
_LAYOUTS = (*_ORDERS, *(order + _FRACTIONS for order in _ORDERS))
_NAMED_PAIRS = {"coco": [(left, left + 1) for left in range(1, 17, 2)], "unpaired": []}
_PAIRS = re.compile(r"\d{1,4}-\d{1,4}(,\d{1,4}-\d{1,4})*")
_CLASS_WORDS = r"labels|classes|categor(y|ies)(_ids?)?"
_OF_EACH_BOX = re.compile(rf"box_.+|{_CLASS_WORDS}|areas?|is_?crowd|scores")
_LARGEST_FRACTION = 2  # A box may overhang its image.

Shape = tuple[int, ...]


def kind_of(role: str | None) -> str:
    return (role or "").partition(":")[0]


def detail_of(role: str) -> str:
    return role.partition(":")[2]


def holds_classes(name: str, role: str | None) -> bool:
    """Whether a column has the class number of each box."""
    return kind_of(role) == PER_BOX and bool(re.fullmatch(f"(box_)?({_CLASS_WORDS})", name))


def as_stored(role: str) -> str:
    """Boxes are stored as corners, whatever they came as."""
    return BOXES if kind_of(role) == BOXES else role


def check_detail(role: str) -> None:
    """Raises if what follows the colon makes no sense."""
    if kind_of(role) == BOXES and detail_of(role) not in ("", *_LAYOUTS):
        raise unknown("layout of boxes", detail_of(role), _LAYOUTS)
    if kind_of(role) == POINTS:
        pairs_of(role)


def pairs_of(role: str) -> list[tuple[int, int]]:
    """The numbers of the points that a flip swaps."""
    detail = detail_of(role)
    if not detail or detail in _NAMED_PAIRS:
        return _NAMED_PAIRS.get(detail, [])
    numbers = list(map(int, re.split("[-,]", detail))) if _PAIRS.fullmatch(detail) else []
    if not numbers or len(set(numbers)) < len(numbers):
        raise UsageError(
            f"The role {role!r:.80} must name each left and right point once, as in points:1-2,3-4, "
            "or be points:coco or points:unpaired."
        )
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def check_shape(name: str, role: str, shape: Shape) -> None:
    """Raises if a column whose rows have this shape cannot play the role."""
    fits, needed = {
        BOXES: (len(shape) in (1, 2) and shape[-1] == 4, "[n, 4] or [4]"),
        POINTS: (len(shape) in (2, 3) and shape[-1] in (2, 3), "[k, 2] or [n, k, 2], or 3 for 2"),
        PER_BOX: (bool(shape), "a list or an array"),
        BOX_MASKS: (len(shape) == 3, "[n, height, width]"),
    }[kind_of(role)]
    if not fits:
        raise UsageError(f"The role {role} needs {needed}, but {name!r} has the shape {list(shape)}.")
    if kind_of(role) == POINTS and any(max(pair) >= shape[-2] for pair in pairs_of(role)):
        raise UsageError(f"The role {role} needs more points than {name!r} has: its shape is {list(shape)}.")


def roles_of(shapes: Mapping[str, Shape], declared: Mapping[str, str]) -> dict[str, str]:
    """The roles of the columns about objects: the declared ones, and those that a name shows beside boxes."""
    roles = {name: as_stored(role) for name, role in declared.items() if name in shapes and kind_of(role) in KINDS}
    counts = {shapes[name][:1] for name, role in roles.items() if role == BOXES and len(shapes[name]) == 2}
    for name, shape in shapes.items():
        if name in declared or shape[:1] not in counts:
            continue
        if name in ("masks", BOX_MASKS) and len(shape) == 3:
            roles[name] = BOX_MASKS
        elif _OF_EACH_BOX.fullmatch(name):
            roles[name] = PER_BOX
    return roles


def goes_with_boxes(column: Column) -> bool:
    """Whether a column has an item for each box."""
    return column.role in (PER_BOX, BOX_MASKS) or (column.role == POINTS and len(column.shape) == 3)


def to_corners(name: str, values: np.ndarray, role: str, size: Shape | None) -> np.ndarray:
    """Boxes in the role's layout as float32 x0, y0, x1, y1 in pixels. `size` is the image's height and width.

    >>> to_corners("boxes", np.array([[0.1, 0.2, 0.5, 0.5]]), "boxes:xywh_fractions", (10, 20)).tolist()
    [[2.0, 2.0, 12.0, 7.0]]
    """
    check_shape(name, role, values.shape)
    layout = detail_of(role)
    boxes = values.astype(np.float64)
    first, second = boxes[..., :2], boxes[..., 2:]
    if layout.startswith("xywh"):
        boxes = np.concatenate([first, first + second], -1)
    elif layout.startswith("cxcywh"):
        boxes = np.concatenate([first - second / 2, first + second / 2], -1)
    elif layout.startswith("yxyx"):
        boxes = boxes[..., [1, 0, 3, 2]]
    if layout.endswith(_FRACTIONS):
        if size is None:
            raise UsageError(f"{name!r} is in fractions of the image, so its row needs a column with the role image.")
        if (boxes > _LARGEST_FRACTION).any():
            raise BadRecordError(f"{name!r} has the role {role}, but reaches {values.max():g}. Leave out {_FRACTIONS}.")
        boxes = boxes * [size[1], size[0], size[1], size[0]]
    if problem := problem_of_corners(name, boxes, may_be_fractions=not layout.endswith(_FRACTIONS)):
        raise BadRecordError(problem)
    return boxes.astype(np.float32)


def problem_of_corners(name: str, boxes: np.ndarray, *, may_be_fractions: bool = True) -> str | None:
    """What shows that these are in another layout than corners in pixels. Padding of zeros or less shows nothing."""
    boxes = boxes[(boxes > 0).any(-1)]
    if (inverted := (boxes[..., 2:] < boxes[..., :2]).any(-1)).any():
        return (
            f"{name!r} has a box that ends before it starts: as x0, y0, x1, y1 it is {boxes[inverted][0].tolist()}. "
            "If its boxes are x, y, width, height, store them with the role boxes:xywh."
        )
    if may_be_fractions and boxes.size and boxes.max() <= 1 and (boxes % 1).any():
        return (
            f"{name!r} has only boxes within the first pixel, such as {boxes[0].tolist()}. If they are fractions of "
            "the image, store them with a role such as boxes:xyxy_fractions."
        )
    return None
