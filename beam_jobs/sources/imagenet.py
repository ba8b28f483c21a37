"""ImageNet as it is distributed: the official tars, class folders, or Kaggle's layout."""

import contextlib
import dataclasses
import itertools
import posixpath
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from beam_jobs import inputs
from beam_jobs.formats import archives, imagenet_labels, keylists
from beam_jobs.formats.archives import Member
from beam_jobs.formats.imagenet_labels import GROUND_TRUTH, META, SOLUTION, image_number
from beam_jobs.settings import SideFile
from beam_jobs.source import Plan
from beam_jobs.sources.common import image_sets
from beam_jobs.sources.common.image_sets import Found
from beam_jobs.sources.common.image_source import ImageSource, Item, cut
from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo

_VALIDATION_IMAGE = re.compile(r"ILSVRC\d+_val_\d+\.", re.IGNORECASE)
_DEVKIT = re.compile(r"devkit(?!_t3)", re.IGNORECASE)
# Other downloads from the same page: the unlabelled test set, boxes, and the dog task, which repeats images.
_OTHER_DOWNLOADS = re.compile(r"img_test|bbox|_t3\.", re.IGNORECASE)
_MAX_SIDE_FILE_BYTES = 256 << 20


@dataclasses.dataclass
class _Contents:
    """What the input holds."""

    files: list[FileInfo] = dataclasses.field(default_factory=list)
    found: list[Found] = dataclasses.field(default_factory=list)
    label_files: dict[str, Member] = dataclasses.field(default_factory=dict)  # By lower-case base name.
    devkit: str | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)

    def add(self, members: list[Member], container: str) -> None:
        images, others = [], []
        for member in members:
            base = posixpath.basename(member.name)
            if base.lower() in (GROUND_TRUTH, META, SOLUTION) and "devkit_t3" not in member.name.lower():
                self.label_files[base.lower()] = member
            elif image_sets.is_image(base) or image_sets.class_of_tar(base):
                images.append(member)
            elif not image_sets.is_note(base) and ("/" in member.name or member.offset):
                others.append(member)
        found, outside = image_sets.classify(images, image_sets.split_of_container(container) or "train")
        found += (Found(member, "validation", None) for member in outside if _is_validation_image(member))
        outside = [member for member in outside if not _is_validation_image(member)]
        for split in ("train", "validation"):
            self.found += _by_file_name([image for image in found if image.split == split])
        self.warnings += image_sets.passed_over(outside, f"outside the split folders of {container}")
        self.warnings += image_sets.passed_over(others, f"in {container} that are neither images nor class tars")


class ImageNet(ImageSource):
    classes: SideFile | None = None
    validation_labels: SideFile | None = None
    splits: list[str] | None = None

    def key_of(self, name: str) -> str:
        return posixpath.basename(name)

    def label_of(self, name: str, label: Any) -> int:
        if isinstance(label, int):
            return label
        number = str(image_number(name))
        if number not in label:
            raise InputError(f"The validation labels have no entry for {name}.")
        return int(label[number])

    def plan(self, input: str) -> Plan:
        contents = _survey(input)
        wanted = not self.splits or "validation" in self.splits
        train = [image for image in contents.found if image.split == "train" and image.class_name]
        validation = [image for image in contents.found if image.split == "validation" and wanted]
        strays = [image.member for image in contents.found if image.split == "train" and not image.class_name]
        if strays and not train:
            raise InputError(f"{strays[0].name} is in no class folder, and its name does not start with a wnid.")
        warnings = contents.warnings + image_sets.passed_over(strays, "outside the class folders")
        _refuse_copies(train)
        _refuse_copies(validation)

        trained = {image.class_name for image in train if image.class_name}
        listed = set(keylists.read_classes(self.classes)) if self.classes else set()
        by_number = self._labels_by_number(contents, validation, trained | listed)
        validation = [_with_class(image, by_number) for image in validation]
        evaluated = {image.class_name for image in validation if image.class_name}
        if not (train or listed) or not all(image.class_name for image in validation):
            evaluated |= set(by_number.values())
        if listed and (unlisted := (trained | evaluated) - listed):
            raise InputError(f"The input has the class {min(unlisted)!r}, which {self.classes} does not list.")
        if train and (untrained := (evaluated | listed) - trained):
            warnings.append(f"{len(untrained):,} class(es), such as {min(untrained)}, have no training images.")

        classes = sorted(listed or trained | evaluated)
        labels = {name: label for label, name in enumerate(classes)}
        table = {str(number): labels[name] for number, name in by_number.items() if name in labels}
        items = [Item(member, split, labels[name] if name else table) for member, split, name in train + validation]
        return Plan(cut(items), contents.files, classes, warnings=warnings)

    def _labels_by_number(self, contents: _Contents, validation: list[Found], known: set[str]) -> dict[int, str]:
        side = contents.label_files
        if not validation:
            return {}
        if url := self.validation_labels:
            if archives.is_tar(url):
                return imagenet_labels.from_devkit(imagenet_labels.devkit_files(url), url)
            if b"imageid" in storage.read(url, 0, 4096).lower():
                return imagenet_labels.from_solution(url)
            last = max(image_number(image.member.name) or 0 for image in validation)
            return imagenet_labels.from_list(url, known, last)
        if contents.devkit:
            return imagenet_labels.from_devkit(imagenet_labels.devkit_files(contents.devkit), contents.devkit)
        if GROUND_TRUTH in side and META in side:
            files = {name: _read(side[name]) for name in (GROUND_TRUTH, META)}
            return imagenet_labels.from_devkit(files, side[META].url)
        if SOLUTION in side:
            with _as_file(side[SOLUTION]) as url:
                return imagenet_labels.from_solution(url)
        if all(image.class_name for image in validation):
            return {}
        raise InputError(
            "The validation images have no labels. Put ILSVRC2012_devkit_t12.tar.gz or LOC_val_solution.csv in "
            "the input folder, or --set validation_labels=FILE, or leave them out with --set splits=[train]."
        )


def _survey(input: str) -> _Contents:
    contents, root, loose = _Contents(inputs.find_files(input)), inputs.root_of(input), []
    for file in contents.files:
        member = Member(inputs.relative(file.url, root), file.url, 0, file.size)
        base = storage.name(file.url)
        if image_sets.class_of_tar(base) or not (archives.is_tar(base) or archives.is_zip(base)):
            loose.append(member)
        elif _OTHER_DOWNLOADS.search(base):
            continue
        elif _DEVKIT.search(base):
            contents.devkit = file.url
        elif _is_remote_validation_tar(file.url):
            contents.found.append(Found(member, "validation", None))
        else:
            members = list(image_sets.list_archive(file.url))
            if not members:
                raise InputError(f"{file.url} is an archive with no files in it. Fetch it again.")
            contents.add(members, member.name)
    contents.add(loose, storage.name(root) if image_sets.split_of_folder(storage.name(root)) else "the input")

    # Unrelated files, such as notes or a log beside the archives, may change without causing a rebuild.
    used = {image.member.url for image in contents.found} | {member.url for member in contents.label_files.values()}
    contents.files = [file for file in contents.files if file.url in used or file.url == contents.devkit]
    return contents


def _is_validation_image(member: Member) -> bool:
    return _VALIDATION_IMAGE.match(posixpath.basename(member.name)) is not None


def _is_remote_validation_tar(url: str) -> bool:
    """Listing it would take a request for each of 50,000 headers, so one worker streams it instead."""
    if storage.is_local(url) or archives.is_zip(url) or archives.is_compressed(url):
        return False
    first = list(itertools.islice(image_sets.list_archive(url), 1))
    return bool(first and _is_validation_image(first[0]))


def _by_file_name(images: list[Found]) -> Iterator[Found]:
    """ImageNet's file names tell the split or class where folders do not: one folder for all is no class."""
    is_flat = len({image.class_name for image in images}) == 1
    for member, split, name in images:
        base = posixpath.basename(member.name)
        in_class_folder = name is not None and (not is_flat or keylists.WNID.fullmatch(name))
        if _is_validation_image(member):
            yield Found(member, "validation", name if in_class_folder else None)
        elif not in_class_folder and (wnid := keylists.WNID.match(base)):
            yield Found(member, split, wnid[0])
        else:
            yield Found(member, split, name)


def _with_class(image: Found, by_number: dict[int, str]) -> Found:
    name = image.member.name
    if archives.is_tar(name):
        return image
    listed = by_number.get(image_number(name) or 0)
    if image.class_name is None:
        if listed is None:
            raise InputError(f"The validation labels cover {len(by_number):,} images, but not {name}.")
        return image._replace(class_name=listed)
    is_comparable = _is_validation_image(image.member) and keylists.WNID.fullmatch(image.class_name)
    if is_comparable and listed not in (None, image.class_name):
        raise InputError(f"{name} lies in the folder of {image.class_name}, but the validation labels say {listed}.")
    return image


def _refuse_copies(images: list[Found]) -> None:
    """Finds now, not after hours of decoding, the duplicate keys that the listing already shows."""
    seen: dict[str, Member] = {}
    class_tars = {image.class_name: image.member for image in images if archives.is_tar(image.member.name)}
    for member, _, class_name in images:
        first = seen.setdefault(posixpath.basename(member.name), member)
        if first is not member:
            raise InputError(
                f"Duplicate key {posixpath.basename(member.name)!r}: in {first.url} and in {member.url}. Remove one, "
                "or use the image_folder recipe, whose keys are whole paths."
            )
        if (tar := class_tars.get(class_name, member)) is not member:
            raise InputError(
                f"Duplicate keys: class {class_name} is both in {tar.url} and unpacked, as in {member.url}. "
                "Give --input only one of them."
            )


def _read(member: Member) -> bytes:
    if member.size > _MAX_SIDE_FILE_BYTES:
        raise InputError(f"{member.name} in {member.url} is too large to be a label file.")
    with archives.open_seekable(member.url) if member.offset else storage.open_read(member.url) as stream:
        return archives.read_member(stream, member)


@contextlib.contextmanager
def _as_file(member: Member) -> Iterator[str]:
    if not (member.offset or member.zipped):
        yield member.url
        return
    with tempfile.TemporaryDirectory() as folder:
        url = storage.join(folder, posixpath.basename(member.name))
        storage.write(url, _read(member))
        yield url


SOURCE = ImageNet
