"""Tells the splits and classes of image files from their paths."""

import collections
import functools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from beam_jobs.formats.archives import Member
from beam_jobs.formats.tables import fold
from beam_jobs.sources import split_names
from beam_jobs.sources.photos import PHOTO_NAME
from prebatch.errors import InputError

_IMAGE = re.compile(PHOTO_NAME)
_NOTES = re.compile(
    r"(\.(txt|cls|md|xml|json|jsonl|[ct]sv|ya?ml|html?|pdf|py|sh|m|mat|md5|xmp|aae|log)|readme|license|copying)$", re.I
)
_CLASS_ID = re.compile(r"n\d{8}")  # Many sets name classes by WordNet id. Such a folder is a class wherever it lies.

Path = tuple[str, ...]
_Placed = dict[Path, tuple[str, int]]  # For each folder that lies in a split's, that split and its folder's depth.


class ImageOrTar(NamedTuple):
    """An image, or a tar that holds the images of one class."""

    member: Member
    split: str
    class_name: str | None


class Classified(NamedTuple):
    images: list[ImageOrTar]
    outside: list[Member]  # Those in no split's folder, where others are in one.
    doubtful: list[str]  # Classes that hold only other folders, which may be the real classes.
    class_parents: set[Path]  # The folders that hold class folders.


class Conventions(NamedTuple):
    """What is known beforehand about a set's names."""

    split_folders: bool | None = None  # Whether a folder called `train` is a split. None: if that is beyond doubt.
    class_of_file: Callable[[str], str | None] = lambda name: None  # For a file that stands for a class's folder.
    own_names: Mapping[str, str] = {}  # The user's names of split folders, folded, with their splits.


def is_image(name: str) -> bool:
    return _IMAGE.search(name) is not None


def is_note(name: str) -> bool:
    """Whether a file is plainly no image, so that passing over it needs no mention."""
    return _NOTES.search(name) is not None


def composed(name: str) -> str:
    """macOS spells `é` as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def spellings(images: Iterable[ImageOrTar]) -> dict[str, str]:
    """Each class as its folders spell it, where they all agree. That spelling decides its place among the classes."""
    seen: dict[str, set[str]] = collections.defaultdict(set)
    for folder, name in {(image.member.name.rpartition("/")[0], image.class_name) for image in images}:
        if name:
            seen[name].add(next((part for part in folder.split("/") if composed(part) == name), name))
    return {name: ways.pop() if len(ways) == 1 else name for name, ways in seen.items()}


def classify(members: list[Member], default_split: str, conventions: Conventions) -> Classified:
    """Places the images of one folder or archive.

    A class is the first folder below the split's, after any that only wrap all the others.
    """

    @functools.cache
    def path_of(folder: str, class_name: str | None) -> Path:
        return tuple(filter(None, [*composed(folder).split("/"), class_name]))

    by_folder: dict[Path, list[Member]] = collections.defaultdict(list)
    for member in members:
        by_folder[path_of(member.name.rpartition("/")[0], conventions.class_of_file(member.name))].append(member)
    placed = _split_folders(list(by_folder), conventions)
    below: dict[str, dict[Path, Path]] = collections.defaultdict(dict)
    for path in by_folder:
        if not placed:
            below[default_split][path] = path
        elif path in placed:
            split, depth = placed[path]
            below[split][path] = path[depth + 1 :]

    outside = [member for path in by_folder if placed and path not in placed for member in by_folder[path]]
    result, trained = Classified([], outside, [], set()), set[str]()
    for split in sorted(below, key=lambda name: name != "train"):
        classes, skipped, doubtful = _classes(below[split], trained)
        trained = trained if split != "train" else set(filter(None, classes.values()))
        result.images.extend(ImageOrTar(member, split, classes[path]) for path in classes for member in by_folder[path])
        result.class_parents.update(
            path[: len(path) - len(rest) + skipped] for path, rest in below[split].items() if classes[path]
        )
        result.doubtful.extend(filter(None, [doubtful]))
    above = {path: path[:depth] for path, (_, depth) in placed.items()}
    if not result.class_parents and len(set(above.values())) > 1:  # CLASS/SPLIT/FILE.
        classes = _classes(above, set())[0]
        result.images[:] = (
            ImageOrTar(member, placed[path][0], classes[path]) for path in placed for member in by_folder[path]
        )
    return result


def classify_declared(by_split: Mapping[str, list[Member]]) -> list[ImageOrTar]:
    """Places images whose splits are known. As in `datasets`, a lone folder is no class."""
    placed, trained = list[ImageOrTar](), set[str]()
    for split in sorted(by_split, key=lambda name: (name != "train", -len(by_split[name]))):
        paths = [tuple(composed(member.name).split("/")[:-1]) for member in by_split[split]]
        classes = _classes({path: path for path in paths}, trained)[0]
        names = set(filter(None, classes.values()))
        if len(names) == 1 and not names <= trained:
            classes, names = dict.fromkeys(classes), set()
        trained = trained or names
        placed += (
            ImageOrTar(member, split, classes[path]) for member, path in zip(by_split[split], paths, strict=True)
        )
    return placed


def _split_folders(paths: list[Path], conventions: Conventions) -> _Placed:
    """Empty if there are none.

    A class may be called `train`, as in a set of vehicles. So beside other folders, a name counts as a split's
    only if it holds classes; and a mere word in a name, as in `seg_train`, only if another split has one too.
    """
    if conventions.split_folders is False:
        return {}
    own, nested = conventions.own_names, list(filter(None, paths))

    def placed_by(split_of: Callable[[str], str | None]) -> _Placed:
        splits = {name: own.get(fold(name)) or split_of(name) for path in nested for name in path}

        def depth_in(path: Path) -> int | None:
            """That of the outermost folder of a split. The user's names come first."""
            named = (depth for depth, name in enumerate(path) if splits[name])
            return min(named, key=lambda depth: fold(path[depth]) not in own, default=None)

        depths = {path: depth_in(path) for path in nested}
        return {path: (str(splits[path[depth]]), depth) for path, depth in depths.items() if depth is not None}

    for split_of, splits_needed in ((split_names.of_folder, 1), (split_names.of_container, 2)):
        placed = placed_by(split_of)
        with_classes = {split for path, (split, depth) in placed.items() if depth < len(path) - 1}
        are_all = len(placed) == len(nested) and len({split for split, _ in placed.values()}) >= splits_needed
        is_chosen = conventions.split_folders or any(fold(path[depth]) in own for path, (_, depth) in placed.items())
        if placed and (len(with_classes) >= splits_needed or are_all or is_chosen):
            _refuse_aliases({path: at for path, at in placed.items() if fold(path[at[1]]) not in own})
            # Beside a split's folder, `dev` or `test_images` is one too.
            parents = {path[:depth] for path, (_, depth) in placed.items()}
            placed = {
                path: at for path, at in placed_by(split_names.of_plain_name).items() if path[: at[1]] in parents
            } | placed
            if not is_chosen:
                _refuse_doubt(placed, set(nested) - placed.keys())
            return placed
    return {}


def refuse_split_names(images: Iterable[ImageOrTar]) -> None:
    """Stops at a class that is named like an evaluation split, whose images would be trained on.

    `dev` and `eval` may well be classes, unless they have folders in them.
    """
    for name, folder in sorted(
        {(one.class_name, one.member.name.rpartition("/")[0]) for one in images if one.class_name}
    ):
        is_nested = not f"/{composed(folder)}".endswith(f"/{name}")
        is_named = split_names.of_plain_name(name) not in (None, "train")
        if split_names.is_held_out(name) or (is_named and (is_nested or split_names.of_container(name))):
            raise InputError(
                f"Cannot tell whether the folder {name!r} is a split, or a class like those beside it. For a class, "
                "--set split_folders=false. For a split, give each such folder its split in `split_names`; classes "
                "beside them belong in a folder called `train`."
            )


def refuse_splits_in_classes(images: Iterable[ImageOrTar], own_names: Collection[str]) -> None:
    """Stops at a folder such as `cat/test`, whose images would be trained on."""
    folders = {(one.class_name, one.member.name.rpartition("/")[0]) for one in images if one.split == "train"}
    for name, folder in sorted((name, composed(folder)) for name, folder in folders if name):
        for inner in f"/{folder}".partition(f"/{name}/")[2].split("/"):
            if split_names.of_folder(inner) not in (None, "train") and fold(inner) not in own_names:
                raise InputError(
                    f"The folder {folder!r} is named for evaluation, but its images would be in train. Give every "
                    "image one folder that names its split. To train on all images, --set split=train."
                )


def refuse_nested(doubtful: Iterable[str]) -> None:
    """Stops at `animals/cat` and `animals/dog` beside `plants`, where either level may be the classes."""
    for name in doubtful:
        raise InputError(
            f"The folder {name!r} would be one class, though it holds only other folders. If those are the classes, "
            "give --input a folder that holds only them. If it is one, list the classes in a file, one a line, and "
            "--set classes=FILE."
        )


def refuse_respelt(classes: Iterable[str], trained: Collection[str]) -> None:
    """Stops at `test/Cat` beside `train/cat`, which would be two classes."""
    folded = {fold(name): name for name in sorted(trained)}
    for name in classes:
        if name not in trained and fold(name) in folded:
            raise InputError(
                f"The class folder {name!r} has no training images, and {folded[fold(name)]!r} has. Spell them alike "
                "or, if they are two classes, list the classes in a file and --set classes=FILE."
            )


def _refuse_aliases(placed: _Placed) -> None:
    """`validation` beside `val` is most often a link or a copy."""
    names: dict[tuple[Path, str], str] = {}
    for path, (split, depth) in placed.items():
        first = names.setdefault((path[:depth], split), path[depth])
        if first != path[depth] and split_names.of_folder(first):
            raise InputError(
                f"The folders {first} and {path[depth]} are both the split {split}. Keep or merge them in one."
            )


def _refuse_doubt(placed: _Placed, outside: Collection[Path]) -> None:
    """`train/old` beside `bus` and `car` may be a split with one class, or a class with a folder in it."""
    inside: dict[str, set[Path]] = collections.defaultdict(set)
    for path, (split, depth) in placed.items():
        inside[split].add(path[depth + 1 :])
    counts = collections.Counter(name for paths in inside.values() for name in {path[-1] for path in paths if path})
    firsts = collections.Counter(name for paths in inside.values() for name in {path[0] for path in paths if path})
    names = counts | firsts
    if not outside or any(_CLASS_ID.fullmatch(name) or (count > 1 and len(names) > 1) for name, count in names.items()):
        return
    path, (_, depth) = max(placed.items(), key=lambda pair: len(pair[0]) - pair[1][1])
    others = sorted({other[: depth + 1] for other in outside})
    trained = inside.get("train", set())
    if (len(others) > 1 and len(inside) == 1) or len(trained) < 2 or () in trained:
        raise InputError(
            f"Cannot tell whether the folder {'/'.join(path[: depth + 1])!r} is a split, or a class like "
            f"{'/'.join(others[0])!r}. For a class, --set split_folders=false. For a split, "
            "--set split_folders=true; images in no split's folder are then not read."
        )


def _classes(below: dict[Path, Path], trained: set[str]) -> tuple[dict[Path, str | None], int, str | None]:
    """Each folder's class, how many folders wrap the classes, and a class that looks more like a folder of classes."""
    nested = [path for path in below.values() if path]
    skipped = 0
    while len({path[: skipped + 1] for path in nested}) == 1 and nested[0][skipped] not in trained:
        if all(len(path) == skipped + 1 for path in nested):
            if trained and not _CLASS_ID.fullmatch(nested[0][skipped]):  # As in `val/images`, which is no class.
                skipped += 1
            break
        skipped += 1
        nested = [path for path in nested if len(path) > skipped]
    classes = {
        folder: next(filter(_CLASS_ID.fullmatch, path), path[skipped] if len(path) > skipped else None)
        for folder, path in below.items()
    }
    inside = collections.defaultdict(set)
    for folder, path in below.items():
        if (name := classes[folder]) and not _CLASS_ID.fullmatch(name):
            inside[name].add(path[skipped + 1 : skipped + 2])
    only_folders = (name for name, folders in inside.items() if len(folders) > 1 and () not in folders)
    doubtful = next(
        (name for name in only_folders if not any(split_names.of_folder(*one) for one in inside[name])), None
    )
    return classes, skipped, doubtful


def untrained(classes: Iterable[str], trained: Collection[str]) -> list[str]:
    """A warning about classes that only evaluation or a list has: often a header line, or a slip."""
    missing = sorted(set(classes) - set(trained)) if trained else []
    return [f"{len(missing):,} class(es), such as {missing[0]!r}, have no training images."] if missing else []
