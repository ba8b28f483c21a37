"""Any set of image files: `[SPLIT/]CLASS/FILE`, in a folder, a tar or a zip."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from beam_jobs.formats import archives, keylists
from beam_jobs.formats.archives import Member
from beam_jobs.inputs import find_files, is_hidden, refuse_overlap, relative, root_of, subfolders
from beam_jobs.labels.classes import in_order
from beam_jobs.labels.rules import NO_LABEL
from beam_jobs.recipe.settings import SideFile
from beam_jobs.source import Plan
from beam_jobs.sources import cards, split_names, unread
from beam_jobs.sources.images import image_sets
from beam_jobs.sources.images.image_sets import Classified, Conventions, ImageOrTar, Path, composed
from beam_jobs.sources.images.image_source import ImageSource, Item, cut
from beam_jobs.sources.listings import Listed, Listing, is_metadata
from beam_jobs.sources.own_files import OwnFiles
from beam_jobs.sources.unread import LeavesOut
from prebatch import storage
from prebatch.errors import InputError

_HONOURED = "drop_labels", "drop_metadata"
_ANNOTATIONS = re.compile(r"\.(txt|cls|[ct]sv|jsonl?|xml|mat)$", re.IGNORECASE)


class _FolderContents(NamedTuple):
    files: list[Listed]  # Those that are read.
    images: list[tuple[Member, Listed]]  # Each with the file that it is, or is in.
    notes: list[Member]
    others: list[Member]
    folders: list[str] | None  # In archives. None for loose files.


class ImageFolder(ImageSource, OwnFiles):
    classes: SideFile | None = None
    split_folders: bool | None = None

    def plan(self, input: str) -> Plan:
        return self.plan_several([input])

    def plan_several(self, inputs: Sequence[str]) -> Plan:
        listings = [self.list_input(input, _is_data) for input in inputs]
        images: list[ImageOrTar] = []
        warnings, folders, files = [], set[str](), []
        for input, listing in zip(inputs, listings, strict=True):
            contents = _contents(listing.files, listing.others)
            placed = self._place(input, listing, contents, is_one_of_several=len(inputs) > 1)
            images += placed.images
            files.append([listed.file for listed in contents.files] if contents.images else [])
            folders.update(_beside_classes(input, contents.folders, placed.class_parents))
            warnings += listing.warnings + self._account_for(listing, contents, placed)
        refuse_overlap(inputs, files)
        files += (listing.notes for listing in listings)

        # A split with no class folders has no labels. In one that has them, a loose image is a stray.
        labelled = {image.split for image in images if image.class_name}
        strays = [image.member for image in images if not image.class_name and image.split in labelled]
        warnings += self.leave_out(strays, "outside the class folders", "Put each in the folder of its class.")
        spelt = image_sets.spellings(images)
        names = sorted(spelt)
        classes = keylists.read_classes(self.classes) if self.classes else _declared_classes(listings, names)
        classes = classes or in_order(spelt.values())
        labels = {composed(name): label for label, name in enumerate(classes)}
        if len(labels) < len(classes):
            raise InputError(f"{self.classes} lists a class twice, with its accents spelt in two ways. Keep one.")
        if unlisted := [name for name in names if name not in labels]:
            raise InputError(f"The class folder {unlisted[0]!r} is not listed in {self.classes}.")
        trained = {name for _, split, name in images if split == "train" and name}
        warnings += image_sets.untrained(labels, trained)
        if not self.classes:
            image_sets.refuse_respelt(names, trained)
            warnings += _empty_folders(folders.difference(labels))
        if names and (bare := {image.split for image in images} - labelled - {"test"}):
            warnings.append(f"The split {min(bare)} has no class folders, so its labels are -1.")
        if not names and len(inputs) > 1:
            warnings.append("Labels are -1. If each --input is one class, give the folder that holds them instead.")
        items = [
            Item(image.member, image.split, labels[image.class_name] if image.class_name else NO_LABEL)
            for image in images
            if image.class_name or image.split not in labelled
        ]
        counts = self.counts_of(listings, {item.split for item in items})
        used = list(dict.fromkeys(file for some in files for file in some))
        return Plan(cut(items), used, classes or None, warnings=warnings, counts=counts)

    def _place(self, input: str, listing: Listing, contents: _FolderContents, *, is_one_of_several: bool) -> Classified:
        """The split and the class of each image of one input."""
        options = next((listed.options for listed in listing.files if listed.options), {})
        cards.require_honoured(options, _HONOURED)
        if contents.images and all(listed.split for _, listed in contents.images):
            renamed, by_split = self.built_names([listing]), dict[str, list[Member]]()
            for member, listed in contents.images:
                by_split.setdefault(renamed[str(listed.split)], []).append(member)
            placed = Classified(image_sets.classify_declared(by_split), [], [], set())
        else:
            split = _split_of_input(input) if is_one_of_several and self.split_folders is not False else None
            conventions = Conventions(self.split_folders, own_names=self.own_names(has_card=listing.has_card))
            placed = image_sets.classify([member for member, _ in contents.images], split or "train", conventions)
            if self.split_folders is None and not self.classes:
                image_sets.refuse_split_names(placed.images)
            if self.split_folders is None and not self.split:
                image_sets.refuse_splits_in_classes(placed.images, conventions.own_names)
            if not (self.classes or options.get("drop_labels") or self.split_folders is False):
                image_sets.refuse_nested(placed.doubtful)
        if self.split:
            placed.images[:] = (image._replace(split=self.split) for image in placed.images)
        if options.get("drop_labels"):
            placed.images[:] = (image._replace(class_name=None) for image in placed.images)
        return placed

    def _account_for(self, listing: Listing, contents: _FolderContents, placed: Classified) -> list[str]:
        """Warnings about the files that are not stored, or an error if they are part of the data."""
        classes = {image.class_name for image in placed.images} - {None}
        advice = "Give their folder a split in `split_names`."
        if not self.split_folders:
            advice += " If folders such as `train` are classes, --set split_folders=false."
        are_data = any(not classes.isdisjoint(image.name.split("/")[:-1]) for image in placed.outside)
        outside = self.leave_out(placed.outside, "outside the split folders", advice, are_data=are_data)
        others = unread.without_unpacked(contents.others, (member.name for member, _ in contents.images))
        warnings = outside + self.leave_out(others, "without an image's extension") if contents.images else []
        return warnings + self._account_for_notes(listing, contents) if contents.images else warnings

    def _account_for_notes(self, listing: Listing, contents: _FolderContents) -> list[str]:
        """Captions, tables and lists beside the images may hold their labels, or say which are for testing."""
        captions = _captions(contents)
        metadata = [note for note in contents.notes if is_metadata(note.name)]
        known = {*captions, *metadata}
        lists = [note for note in contents.notes if note not in known and _may_annotate(note.name)]
        if any((listed.options or {}).get("drop_metadata") for listed in listing.files):
            metadata = []
        to_webdataset = "The webdataset recipe stores such captions and labels beside their images."
        to_table = "The table recipe reads a table of the images' paths, with their labels, splits and other columns."
        return [
            *self.leave_out(captions, "named like an image", to_webdataset, are_data=True),
            *self.leave_out(metadata, "of metadata", to_table, are_data=True),
            *self.leave_out(lists, "that may give the images labels or splits", to_table),
        ]


class UnlabelledImages(ImageSource, LeavesOut):
    """Every image of the input, with no label: the source behind the recipe key `unlabelled`."""

    split: str

    def plan(self, input: str) -> Plan:
        root = root_of(input)
        listed = [Listed(file, relative(file.url, root)) for file in find_files(input, in_shards=False)]
        contents = _contents(
            [one for one in listed if _is_data(one.name)], [one for one in listed if not _is_data(one.name)]
        )
        items = [Item(member, self.split, NO_LABEL) for member, _ in contents.images]
        others = unread.without_unpacked(contents.others, [item.member.name for item in items])
        warnings = self.leave_out(others, "without an image's extension") if items else []
        return Plan(cut(items), [one.file for one in contents.files], warnings=warnings)


def _declared_classes(listings: Sequence[Listing], names: Collection[str]) -> list[str]:
    """The classes in the order that a README gives them, if it has all of `names`. Otherwise empty."""
    declared = listings[0].card_info.classes.get("label", [])
    return declared if names and set(map(composed, declared)).issuperset(names) else []


def _is_data(path: str) -> bool:
    return image_sets.is_image(path) or archives.is_tar(path) or archives.is_zip(path)


def _contents(files: Sequence[Listed], others: Sequence[Listed]) -> _FolderContents:
    """Archives are read if there are no loose images, or if the dataset lists them."""
    loose, archived = list[Listed](), list[Listed]()
    for listed in files:
        (loose if image_sets.is_image(listed.name) else archived).append(listed)
    packed = [listed for listed in archived if listed.split or not loose]
    images, rest, folders = [(listed.member, listed) for listed in loose], list[Member](), list[str]()
    for listed in packed:
        for member in _members(listed.file.url, len(packed) > 1, folders):
            if image_sets.is_image(member.name):
                images.append((member, listed))
            else:
                rest.append(member)
    rest += (listed.member for listed in (*others, *(one for one in archived if loose and not one.split)))
    return _FolderContents(
        [*loose, *packed],
        images,
        [member for member in rest if image_sets.is_note(storage.name(member.name))],
        [member for member in rest if not image_sets.is_note(storage.name(member.name))],
        folders if packed else None,
    )


def _members(archive: str, is_one_of_several: bool, folders: list[str]) -> list[Member]:
    """Among several archives, one that is named for a split, or that holds no folders, stands for a folder."""
    own: list[str] = []
    members, stem = list(archives.members(archive, own)), storage.name(archive).partition(".")[0]
    own += {posixpath.dirname(member.name) for member in members}
    folder = split_names.of_container(stem) or (None if any("/" in member.name for member in members) else stem)
    if not (is_one_of_several and folder):
        folders += own
        return members

    def inside(name: str) -> str:
        return posixpath.join(folder, f"{name}/".removeprefix(folder + "/")).rstrip("/")

    folders += map(inside, own)
    return [member._replace(name=inside(member.name)) for member in members]


def _split_of_input(input: str) -> str | None:
    name = storage.name(storage.absolute(input))
    if archives.is_tar(name) or archives.is_zip(name):
        return split_names.of_container(name.partition(".")[0])
    return split_names.of_folder(storage.name(root_of(input)))


def _beside_classes(input: str, packed: list[str] | None, parents: Collection[Path]) -> Iterator[str]:
    """The names of all folders that lie where classes do, with or without images."""
    if packed is not None:
        paths = (tuple(composed(folder).split("/")) for folder in packed if folder and not is_hidden(folder))
        yield from (path[-1] for path in paths if path[:-1] in parents)
    elif (root := root_of(input)) == storage.absolute(input):  # A glob leaves folders out on purpose.
        yield from (composed(name) for parent in parents for name in subfolders(storage.join(root, *parent)))


def _empty_folders(empty: set[str]) -> list[str]:
    if not empty:
        return []
    return [
        f"{len(empty):,} empty folder(s), such as {min(empty)!r}, hold no images and are no classes. To give them "
        "labels too, list the classes in order, one a line, in a file, and --set classes=FILE."
    ]


def _may_annotate(path: str) -> bool:
    is_described = cards.is_note(path) or unread.is_note(path)
    return not is_described and _ANNOTATIONS.search(path) is not None


def _captions(contents: _FolderContents) -> list[Member]:
    """The notes that are named like an image."""
    stems = {image.name.rpartition(".")[0] for image, _ in contents.images} if contents.notes else set()
    return [
        note
        for note in contents.notes
        if (stem := note.name.rpartition(".")[0]) in stems
        or (image_sets.is_image(stem) and stem.rpartition(".")[0] in stems)
    ]


SOURCE = ImageFolder
