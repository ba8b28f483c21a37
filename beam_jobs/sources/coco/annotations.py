"""Reads a COCO file once, and groups its annotations by image. They stay JSON text, a tenth of their parsed size."""

import collections
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from beam_jobs.formats import archives, compression, json_members
from beam_jobs.formats.archives import Member
from prebatch.errors import InputError

IF_REPEATED = (
    "Scores by `image_id` would mix up their objects. Give each image its own id or, to store them as they are, "
    "--set repeated_ids=keep."
)

_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")


class ListedImage(NamedTuple):
    id: int | str
    file_name: str
    size: tuple[int, int] | None  # Height and width.
    split: str  # Some files name one for each image.


class Category(NamedTuple):
    id: int | str
    name: str
    keypoints: tuple[str, ...]


@dataclasses.dataclass
class Annotations:
    """Its dicts are keyed by ids as text, since exporters mix 1 and "1"."""

    label: str
    images: dict[str, ListedImage] = dataclasses.field(default_factory=dict)
    categories: dict[str, Category] = dataclasses.field(default_factory=dict)
    texts: dict[str, bytearray] = dataclasses.field(default_factory=lambda: collections.defaultdict(bytearray))
    used_categories: set[str] = dataclasses.field(default_factory=set)
    has_masks: bool = False
    keypoints: int = 0  # The most that an object has.

    def take(self, image: ListedImage) -> str:
        """The image's annotations as a JSON list. They are forgotten here."""
        return f"[{self.texts.pop(str(image.id), b'').rstrip(b',').decode()}]"

    def add(self, key: str, entry: Any, text: str) -> None:
        if key == "annotations":
            self.texts[str(entry["image_id"])] += text.encode() + b","
            self.used_categories.add(str(entry["category_id"]))
            self.has_masks = self.has_masks or bool(entry.get("segmentation"))
            self.keypoints = max(self.keypoints, len(entry.get("keypoints") or ()) // 3)
        elif key == "images":
            name = (
                entry["file_name"] if "file_name" in entry or "coco_url" not in entry else _path_of(entry["coco_url"])
            )
            size = int(entry.get("height") or 0), int(entry.get("width") or 0)
            image = ListedImage(
                _id(entry), name.replace("\\", "/"), size if all(size) else None, str(entry.get("split") or "")
            )
            if self.images.setdefault(str(image.id), image) != image:
                raise InputError(f"{self.label} gives the id {image.id!r} to two images. Give each its own.")
        elif key == "categories":
            category = Category(_id(entry), str(entry["name"]), tuple(map(str, entry.get("keypoints") or ())))
            if self.categories.setdefault(str(category.id), category) != category:
                raise InputError(f"{self.label} gives the id {category.id!r} to two categories. Give each its own.")


def read(file: Member) -> Annotations:
    """Has no images if the file is some other JSON."""
    annotations = Annotations(f"{file.url}/{file.name}" if file.zipped else file.url)
    with _opened(file) as stream:
        for key, entry, text in json_members.list_items(stream, annotations.label):
            try:
                annotations.add(key, entry, text)
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                problem = f"has no {error}" if isinstance(error, KeyError) else "is not as COCO has it"
                raise InputError(
                    f"In {annotations.label}, an entry of `{key}` {problem}: {text[:200]}. Correct it, or choose "
                    "other files with `annotations`."
                ) from None
    for what, used, listed in (
        ("image", annotations.texts.keys(), annotations.images.keys()),
        ("category", annotations.used_categories, annotations.categories.keys()),
    ):
        if unlisted := used - listed:
            raise InputError(
                f"{annotations.label} has annotations of {len(unlisted):,} {what} id(s) that it does not list, such "
                f"as {min(unlisted):.80}. List them, or remove those annotations."
            )
    return annotations


def all_categories(files: Sequence[Annotations]) -> list[Category]:
    """Of all the files, by rising id. Those that share a name get their id after it."""
    merged: dict[str, Category] = {}
    for file in files:
        for key, category in file.categories.items():
            if (other := merged.setdefault(key, category)).name != category.name:
                raise InputError(
                    f"The category {key} is {category.name!r} in {file.label}, but {other.name!r} in another file. "
                    "Number the categories alike in all."
                )
            if other.keypoints and category.keypoints not in ((), other.keypoints):
                raise InputError(
                    f"The category {category.name!r} has other keypoints in {file.label} than in another file, or "
                    "in another order. List them alike in all."
                )
            merged[key] = other._replace(keypoints=other.keypoints or category.keypoints)
    counts = collections.Counter(category.name for category in merged.values())
    ordered = sorted(merged.values(), key=lambda category: (isinstance(category.id, str), category.id))
    return [one._replace(name=f"{one.name} ({one.id})") if counts[one.name] > 1 else one for one in ordered]


def refuse_repeated_ids(files: Sequence[tuple[str, Annotations]]) -> None:
    """Stops if two files of one split give an id to an image each. `files` come with their splits."""
    for (split, first), (other_split, second) in itertools.combinations(files, 2):
        if split == other_split and (shared := first.images.keys() & second.images.keys()):
            raise InputError(
                f"{first.label} and {second.label} both have the image id {min(shared):.80} in {split}. {IF_REPEATED}"
            )


def role_of_keypoints(lists: Iterable[Sequence[str]]) -> str:
    """Pairs the points whose names differ only by left and right. Without such names, the role does not say."""
    pairings = {_pairs(names) for names in lists if names}
    return f"points:{pairings.pop()}" if len(pairings) == 1 and "" not in pairings else "points"


def _pairs(names: Sequence[str]) -> str:
    places = {name.lower(): at for at, name in enumerate(names)}
    others = ((at, places.get(_SIDE.sub(lambda side: _SIDES[side[0]], name), at)) for name, at in places.items())
    return ",".join(f"{at}-{other}" for at, other in others if at < other)


def _id(entry: Any) -> int | str:
    return entry["id"] if type(entry["id"]) is int and abs(entry["id"]) < 2**63 else str(entry["id"])


def _path_of(url: str) -> str:
    """LVIS names its photos only by their addresses, which end in COCO's folder and file."""
    return "/".join(url.split("/")[-2:])


@contextlib.contextmanager
def _opened(file: Member) -> Iterator[IO[bytes]]:
    if not file.zipped:
        with compression.open_stream(file.url) as stream:
            yield stream
        return
    with archives.open_zip(file.url) as archive, archive.open(dict(archives.zip_files(archive))[file.name]) as member:
        yield member
