"""COCO's instances and keypoints files, beside folders or zips of photos. docs/input/detection.md has the keys."""

import contextlib
import json
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, Literal, NamedTuple

import numpy as np
import pydantic

from beam_jobs.formats import archives, keylists
from beam_jobs.formats.archives import Member
from beam_jobs.formats.tables import fold
from beam_jobs.inputs import refuse_overlap, root_of
from beam_jobs.recipe.settings import SideFile
from beam_jobs.source import Example, Plan, Record, Unit
from beam_jobs.sources import split_names, unread
from beam_jobs.sources.coco import annotations, appending, examples, files
from beam_jobs.sources.coco.annotations import Annotations, Category
from beam_jobs.sources.images.image_source import FILE_COST, unit_bytes
from beam_jobs.sources.own_files import Name
from beam_jobs.sources.photos import DecodesPhotos
from beam_jobs.sources.unread import LeavesOut
from beam_jobs.sources.wanted import KnowsSplits
from prebatch import storage
from prebatch.errors import InputError
from prebatch.format import codecs, objects
from transforms.images import MAX_FILE_BYTES, TOO_LARGE

_MOST_UNIT_BYTES = 64 << 20  # A unit holds its annotations, and is copied as it is written and read.


class _Entry(NamedTuple):
    split: str
    image_id: int | str
    size: Sequence[int] | None
    photo: Member  # Its `url` is empty if the input lacks it.
    annotations: str

    @property
    def cost(self) -> int:
        return self.photo.size + len(self.annotations) + FILE_COST


class Coco(DecodesPhotos, LeavesOut, KnowsSplits):
    annotations: str | None = None
    masks: bool | None = None
    keypoints: int | None = pydantic.Field(default=None, ge=0, le=10_000)
    classes: SideFile | None = None
    repeated_ids: Literal["error", "keep"] = "error"
    shared_photos: Literal["error", "keep"] = "error"
    split: str | None = None
    split_names: dict[Name, str] = pydantic.Field(default_factory=dict)

    def plan(self, input: str) -> Plan:
        return self.plan_several([input])

    def plan_several(self, inputs: Sequence[str]) -> Plan:
        listed = [files.list_input(input, self.annotations) for input in inputs]
        by_input = [self._read(input, contents) for input, contents in zip(inputs, listed, strict=True)]
        refuse_overlap(
            inputs, [[one.files[file.url] for file in own] for one, own in zip(listed, by_input, strict=True)]
        )
        read = {member: file for own in by_input for member, file in own.items()}
        splits = dict(zip(read, self._splits(inputs, by_input), strict=True))
        if self.repeated_ids == "error":
            annotations.refuse_repeated_ids([(splits[one], read[one]) for one in read if self.wants(splits[one])])
        entries = []
        for contents, own in zip(listed, by_input, strict=True):
            finder = files.PhotoFinder(contents.photos)
            for member, file in own.items():
                entries += _entries(file, member, splits[member], finder) if self.wants(splits[member]) else []
        self._refuse_leaks(read, splits, entries)
        named = {entry.photo for entry in entries}
        warnings = self._account_for(listed, named, [read[one] for one in read if not self.wants(splits[one])])

        categories = annotations.all_categories(list(read.values()))
        classes = self._classes(categories)
        numbers, ids = {name: at for at, name in enumerate(classes)}, {one.name: one.id for one in categories}
        keypoints = max(file.keypoints for file in read.values()) if self.keypoints is None else self.keypoints
        has_masks = any(file.has_masks for file in read.values()) if self.masks is None else self.masks
        columns = {
            "labels": {str(one.id): numbers[one.name] for one in categories},
            "keypoints": keypoints,
            "has_masks": has_masks,
        }
        roles = {"boxes": objects.BOXES}
        attributes: dict[str, Any] = {appending.CATEGORY_IDS: [ids.get(name) for name in classes]}
        if keypoints:
            attributes[appending.KEYPOINT_NAMES] = {
                one.name: list(one.keypoints) for one in categories if one.keypoints
            }
            roles["keypoints"] = annotations.role_of_keypoints(one.keypoints for one in categories)
        has_text_ids = any(isinstance(entry.image_id, str) for entry in entries)
        has_objects = any(file.used_categories for file in read.values())
        used = {member.url for member in (*read, *named)}
        return Plan(
            _units(entries, {"columns": columns, "has_text_ids": has_text_ids, "has_objects": has_objects}),
            list({url: file for one in listed for url, file in one.files.items() if url in used}.values()),
            classes or None,
            attributes,
            warnings,
            roles,
            codecs={"masks": codecs.BITMASKS} if columns["has_masks"] else {},
        )

    def _read(self, input: str, contents: files.CocoContents) -> dict[Member, Annotations]:
        read = {member: annotations.read(member) for member in contents.annotations}
        if not any(file.images for file in read.values()):
            raise InputError(
                f"No input found: {storage.absolute(input)} has no {self.annotations or 'JSON file'} that lists "
                "COCO's `images`."
            )
        return {member: file for member, file in read.items() if file.images}

    def _splits(self, inputs: Sequence[str], by_input: Sequence[Iterable[Member]]) -> list[str]:
        """Of each annotation file. Among several inputs, one that is named for a split tells that."""
        paths: list[str] = []
        for input, members in zip(inputs, by_input, strict=True):
            folder = split_names.folder_of_input(root_of(input)) if len(inputs) > 1 else ""
            paths += (split_names.within(folder, files.path_of(member)) for member in members)
        if self.split:
            return [self.split] * len(paths)
        return split_names.of_paths(paths, {fold(name): split for name, split in self.split_names.items()})

    def _refuse_leaks(self, read: dict[Member, Annotations], splits: dict[Member, str], entries: list[_Entry]) -> None:
        """Stops at a photo in `train` that is meant for evaluation."""
        for member, file in read.items():
            if splits[member] == split_names.DEFAULT and not self.split:
                for image in file.images.values():
                    if image.split and split_names.named_splits(image.split) not in ([], [split_names.DEFAULT]):
                        raise InputError(
                            f"{file.label} would be train, but gives {image.file_name} the split {image.split!r:.60}. "
                            "Save a file for each split. To train on all its photos, build it with --set split=train."
                        )
        trained = {entry.photo for entry in entries if entry.split == split_names.DEFAULT and entry.photo.url}
        for entry in entries:
            if entry.split != split_names.DEFAULT and entry.photo in trained and self.shared_photos == "error":
                raise InputError(
                    f"The photo {entry.photo.name} is both in train and in {entry.split}. Take it out of one file, or "
                    "choose other files with `annotations`. To keep it in both, --set shared_photos=keep."
                )

    def _account_for(
        self, listed: Sequence[files.CocoContents], named: set[Member], unbuilt: Sequence[Annotations]
    ) -> list[str]:
        """Stops at photos that are not `named`, unless they belong to `unbuilt` splits or the user chose the files."""
        used = {(photo.url, photo.offset) for photo in named}
        elsewhere = {posixpath.basename(image.file_name) for file in unbuilt for image in file.images.values()}
        strays, expected = list[Member](), list[Member]()
        for contents in listed:
            for photo in contents.photos:
                if (photo.url, photo.offset) not in used and posixpath.basename(photo.name) not in elsewhere:
                    (expected if contents.is_chosen or files.is_unannotated(photo) else strays).append(photo)
        unchosen = [member for contents in listed for member in contents.unchosen]
        advice = "To store them, list them in its `images`."
        if strays and unchosen:
            advice = f"Not read: {unchosen[0].name}. To read every JSON file, --set 'annotations=*'."
        return [
            *self.leave_out(strays, "that no annotation file which is read names", advice),
            *unread.mention(expected, "that the chosen annotations do not name"),
            *unread.mention(unchosen, "for other tasks", "`annotations` chooses among them."),
        ]

    def _classes(self, categories: Sequence[Category]) -> list[str]:
        names = [category.name for category in categories]
        classes = keylists.read_classes(self.classes) if self.classes else names
        if unlisted := set(names).difference(classes):
            raise InputError(f"The category {min(unlisted)!r} is not listed in {self.classes}.")
        return classes

    def read(self, unit: Unit) -> Iterator[Record]:
        done, zips = 0, dict[str, IO[bytes]]()
        with contextlib.ExitStack() as stack:
            for split, image_id, size, member, text in unit.where["entries"]:
                photo = Member(*member)
                image_id = str(image_id) if unit.where["has_text_ids"] else np.int64(image_id)
                entry = _Entry(split, image_id, size, photo, text)  # type: ignore[arg-type]
                if not photo.url or photo.size > MAX_FILE_BYTES:
                    problem = TOO_LARGE if photo.url else "the annotations name this photo, but the input lacks it"
                    yield Record(split, photo.name, photo.url or photo.name, position=done, bad=problem)
                else:
                    if photo.zipped and photo.url not in zips:
                        zips[photo.url] = stack.enter_context(storage.open_read(photo.url))
                    payload = archives.read_member(zips.get(photo.url), photo), entry, unit.where["columns"]
                    yield Record(split, photo.name, photo.url, payload, entry.cost, done)
                done += entry.cost

    def decode(self, record: Record) -> Example:
        data, entry, columns = record.payload
        listed = json.loads(entry.annotations)
        image = examples.photo_of(data, entry.size, self.decoding, must_be_sure=bool(listed) and not self.exif)
        height, width = image.shape[:2]
        own = {"image": image, "image_id": entry.image_id, "height": np.int32(height), "width": np.int32(width)}
        return own | examples.objects_of(listed, (height, width), **columns)


def _entries(file: Annotations, member: Member, split: str, finder: files.PhotoFinder) -> list[_Entry]:
    entries = []
    for image in file.images.values():
        photo = finder.find(image.file_name, member) or Member(image.file_name, "", 0, 0)
        entries.append(_Entry(split, image.id, image.size, photo, file.take(image)))
    if not any(entry.photo.url for entry in entries):
        raise InputError(
            f"The input has none of the photos that {file.label} names, such as {entries[0].photo.name}. Give "
            "--input the folder that holds both, or leave that file's split out with `splits`."
        )
    return entries


def _units(entries: list[_Entry], shared: dict[str, Any]) -> list[Unit]:
    """Neighbours in a zip or a folder go together."""
    entries.sort(key=lambda entry: (entry.photo.url, entry.photo.offset))
    target = min(unit_bytes(sum(entry.cost for entry in entries)), _MOST_UNIT_BYTES)
    units, start, size = [], 0, 0
    for end, entry in enumerate(entries, 1):
        size += entry.cost
        if size >= target or end == len(entries):
            units.append(Unit({"entries": entries[start:end], **shared}, size))
            start, size = end, 0
    return units


SOURCE = Coco
