"""Finds ImageNet's images and label files among whatever else lies in a download folder."""

import dataclasses
import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence

from beam_jobs.formats import archives
from beam_jobs.formats.archives import Member
from beam_jobs.inputs import find_files, refuse_overlap, relative, root_of
from beam_jobs.sources import split_names
from beam_jobs.sources.images import image_sets
from beam_jobs.sources.images.image_sets import Conventions, ImageOrTar
from beam_jobs.sources.images.imagenet.imagenet_labels import GROUND_TRUTH, META, SOLUTION
from beam_jobs.sources.images.imagenet.wnids import WNID, class_of_tar
from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo

_VALIDATION_IMAGE = re.compile(r"ILSVRC\d+_val_\d+", re.IGNORECASE)
_TEST_IMAGE = re.compile(r"ILSVRC\d+_test_\d+", re.IGNORECASE)
_DEVKIT = re.compile(r"devkit(?!_t3)", re.IGNORECASE)
# Other downloads from the same page: the unlabelled test set, boxes, and the dog task, which repeats images.
_OTHER_DOWNLOADS = re.compile(r"img_test|bbox|_t3\.", re.IGNORECASE)
_UNNAMED = ""  # The split of images for which no folder, archive or file name gives one.


@dataclasses.dataclass
class Contents:
    files: list[FileInfo] = dataclasses.field(default_factory=list)
    train: list[ImageOrTar] = dataclasses.field(default_factory=list)
    validation: list[ImageOrTar] = dataclasses.field(default_factory=list)
    label_files: dict[str, Member] = dataclasses.field(default_factory=dict)  # By lower-case base name.
    devkit: str | None = None
    strays: list[Member] = dataclasses.field(default_factory=list)  # Images in no split, and others in a class folder.
    others: list[Member] = dataclasses.field(default_factory=list)  # Neither images nor among them.
    doubtful: list[str] = dataclasses.field(default_factory=list)  # As in `Classified`.


def survey(inputs: Sequence[str], split_folders: bool | None) -> Contents:
    contents, conventions = Contents(), Conventions(split_folders, class_of_tar)
    files = [_survey(contents, input, conventions) for input in inputs]
    refuse_overlap(inputs, files)
    contents.files = [file for some in files for file in some]
    return contents


def _survey(contents: Contents, input: str, conventions: Conventions) -> list[FileInfo]:
    """Adds what one input holds, and returns those of its files that matter."""
    files, root = find_files(input, in_shards=False), root_of(input)
    loose: list[Member] = []
    images: list[ImageOrTar] = []
    for file in files:
        member = Member(relative(file.url, root), file.url, 0, file.size)
        base = storage.name(file.url)
        if class_of_tar(base) or not (archives.is_tar(base) or archives.is_zip(base)):
            loose.append(member)
        elif _OTHER_DOWNLOADS.search(base):
            continue
        elif _DEVKIT.search(base):
            contents.devkit = file.url
        elif _is_remote_validation_tar(file.url):
            images.append(ImageOrTar(member, "validation", None))
        elif members := list(archives.members(file.url)):
            images += _place(contents, conventions, members, split_names.of_container(member.name))
        else:
            raise InputError(f"{file.url} is an archive with no files in it. Fetch it again.")
    images += _place(contents, conventions, loose, split_names.of_folder(storage.name(root)))

    named, unnamed, validation = (
        [image for image in images if image.split == split] for split in ("train", _UNNAMED, "validation")
    )
    contents.validation += validation
    contents.train += named or [image._replace(split="train") for image in unnamed]
    if named:  # Such as ImageNet-R or some figures, which would otherwise add classes and shift every label.
        contents.strays += (image.member for image in unnamed)

    # Unrelated files, such as notes or a log beside the archives, may change without causing a rebuild.
    used = {image.member.url for image in images} | {member.url for member in contents.label_files.values()}
    return [file for file in files if file.url in used or file.url == contents.devkit]


def is_validation_image(name: str) -> bool:
    return _VALIDATION_IMAGE.match(posixpath.basename(name)) is not None


def _place(contents: Contents, conventions: Conventions, members: list[Member], split: str | None) -> list[ImageOrTar]:
    """The images of one archive, or of the loose files. Label files and what is left out go into `contents`."""
    images = []
    for member in members:
        base = posixpath.basename(member.name)
        if base.lower() in (GROUND_TRUTH, META, SOLUTION) and "devkit_t3" not in member.name.lower():
            contents.label_files[base.lower()] = member
        elif image_sets.is_image(base) or class_of_tar(base):
            images += [] if _TEST_IMAGE.match(base) else [member]
        elif not image_sets.is_note(base) and ("/" in member.name or member.offset):
            is_in_class = WNID.fullmatch(storage.name(posixpath.dirname(member.name)))
            (contents.strays if is_in_class else contents.others).append(member)
    placed, outside, doubtful, _ = image_sets.classify(images, split or _UNNAMED, conventions)
    placed += (ImageOrTar(member, "validation", None) for member in outside if is_validation_image(member.name))
    contents.strays += (member for member in outside if not is_validation_image(member.name))
    contents.doubtful += doubtful
    contents.strays += (image.member for image in placed if image.split not in ("train", _UNNAMED, "validation"))
    by_split = ([image for image in placed if image.split == name] for name in ("train", _UNNAMED, "validation"))
    return [image for same_split in by_split for image in _by_file_name(same_split)]


def _by_file_name(images: list[ImageOrTar]) -> Iterator[ImageOrTar]:
    """ImageNet's file names tell the split or class where folders do not: one folder for all is no class."""
    is_flat = len({image.class_name for image in images}) == 1
    for member, split, name in images:
        is_wnid = name is not None and WNID.fullmatch(name)
        # Imagenette trains on some of ImageNet's validation images, so a class folder in `train` wins.
        if is_validation_image(member.name) and not (split == "train" and name):
            yield ImageOrTar(member, "validation", name if is_wnid or (split == "validation" and not is_flat) else None)
        elif not is_wnid and (is_flat or not name) and (wnid := WNID.match(posixpath.basename(member.name))):
            yield ImageOrTar(member, split, wnid[0])
        else:
            yield ImageOrTar(member, split, name)


def _is_remote_validation_tar(url: str) -> bool:
    """Listing it would take a request for each of 50,000 headers, so one worker streams it instead."""
    if storage.is_local(url) or split_names.of_container(storage.name(url)) != "validation":
        return False
    if archives.is_zip(url) or archives.is_compressed(url):
        return False
    return any(_VALIDATION_IMAGE.match(first.name) for first in itertools.islice(archives.members(url), 1))
