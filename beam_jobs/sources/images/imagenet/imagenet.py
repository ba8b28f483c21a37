"""ImageNet as it is distributed: the official tars, class folders, or Kaggle's layout."""

import contextlib
import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from beam_jobs.formats import archives, keylists
from beam_jobs.formats.archives import Member
from beam_jobs.recipe.settings import SideFile
from beam_jobs.source import Plan
from beam_jobs.sources.images import image_sets
from beam_jobs.sources.images.image_sets import ImageOrTar
from beam_jobs.sources.images.image_source import ImageSource, Item, cut
from beam_jobs.sources.images.imagenet import imagenet_labels
from beam_jobs.sources.images.imagenet.imagenet_files import Contents, is_validation_image, survey
from beam_jobs.sources.images.imagenet.imagenet_labels import GROUND_TRUTH, META, SOLUTION, image_number
from beam_jobs.sources.images.imagenet.wnids import WNID
from beam_jobs.sources.photos import AS_IN_TENSORFLOW
from beam_jobs.sources.unread import LeavesOut, mention
from beam_jobs.sources.wanted import KnowsSplits
from prebatch import storage
from prebatch.errors import InputError

_MAX_SIDE_FILE_BYTES = 256 << 20
_CLASS_COUNT = 1000


class ImageNet(ImageSource, LeavesOut, KnowsSplits):
    DEFAULT_DECODING = AS_IN_TENSORFLOW

    classes: SideFile | None = None
    validation_labels: SideFile | None = None
    split_folders: bool | None = None

    def key_of(self, name: str) -> str:
        return posixpath.basename(name)

    def label_of(self, name: str, label: Any) -> int:
        if isinstance(label, int):
            return label
        number = str(image_number(name))
        if not is_validation_image(name) or number not in label:
            raise InputError(f"The validation labels have no entry for {name}.")
        return int(label[number])

    def plan(self, input: str) -> Plan:
        return self.plan_several([input])

    def plan_several(self, inputs: Sequence[str]) -> Plan:
        contents = survey(inputs, self.split_folders)
        listed = set(map(image_sets.composed, keylists.read_classes(self.classes))) if self.classes else set()
        train, strays = _in_classes(contents.train, listed)
        if strays and not train:
            raise InputError(f"{strays[0].name} is in no class folder, and its name does not start with a wnid.")
        validation = contents.validation if self.wants("validation") else []
        warnings = self.leave_out(
            [*contents.strays, *strays], "that are no images in the class folders of train or val"
        )
        warnings += mention(contents.others, "that are neither images nor class tars")
        _refuse_copies(train)
        _refuse_copies(validation)

        trained = {image.class_name for image in train if image.class_name}
        by_number = self._labels_by_number(contents, validation, trained | listed)
        validation = [_with_class(image, by_number) for image in validation]
        evaluated = {image.class_name for image in validation if image.class_name}
        if not (train or listed) or not all(image.class_name for image in validation):
            evaluated |= set(by_number.values())
        if listed and (unlisted := (trained | evaluated) - listed):
            raise InputError(f"The input has the class {min(unlisted)!r}, which {self.classes} does not list.")
        warnings += image_sets.untrained(evaluated | listed, trained)

        classes = sorted(listed or trained | evaluated)
        if not listed:
            image_sets.refuse_nested(name for name in contents.doubtful if name in classes)
            _refuse_renumbering(classes, contents.validation)
        labels = {name: label for label, name in enumerate(classes)}
        table = {str(number): labels[name] for number, name in by_number.items() if name in labels}
        items = [Item(member, split, labels[name] if name else table) for member, split, name in train + validation]
        return Plan(cut(items), contents.files, classes, warnings=warnings)

    def _labels_by_number(self, contents: Contents, validation: list[ImageOrTar], known: set[str]) -> dict[int, str]:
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


def _in_classes(images: list[ImageOrTar], listed: set[str]) -> tuple[list[ImageOrTar], list[Member]]:
    """Those in a class, and the rest. Beside folders named by wnid, one called `figures` is no class."""
    names = {image.class_name for image in images if image.class_name}
    wnids = set(filter(WNID.fullmatch, names))
    classes = wnids | listed if wnids else names
    kept = [image for image in images if image.class_name in classes]
    return kept, [image.member for image in images if image.class_name not in classes]


def _refuse_renumbering(classes: list[str], validation: list[ImageOrTar]) -> None:
    """Stops if a class seems to be missing or extra by accident. A small selection is a dataset of its own."""
    unbuilt = {name for _, _, name in validation if name and WNID.fullmatch(name)}.difference(classes)
    if unbuilt:
        problem = f"The class {min(unbuilt)} has validation images and no training images"
    elif 0 < abs(len(classes) - _CLASS_COUNT) < _CLASS_COUNT // 2:
        problem = f"The input has {len(classes):,} classes, not {_CLASS_COUNT:,}"
    else:
        return
    raise InputError(
        f"{problem}, so others would get new numbers. Fetch what is missing, or list the wnids to number in a file "
        "and --set classes=FILE. For the published numbers, LOC_synset_mapping.txt will do."
    )


def _with_class(image: ImageOrTar, by_number: dict[int, str]) -> ImageOrTar:
    name = image.member.name
    if archives.is_tar(name):
        return image
    listed = by_number.get(image_number(name) or 0)
    if image.class_name is None:
        if listed is None:
            raise InputError(f"The validation labels cover {len(by_number):,} images, but not {name}.")
        return image._replace(class_name=listed)
    is_comparable = is_validation_image(name) and WNID.fullmatch(image.class_name)
    if is_comparable and listed not in (None, image.class_name):
        raise InputError(f"{name} lies in the folder of {image.class_name}, but the validation labels say {listed}.")
    return image


def _refuse_copies(images: list[ImageOrTar]) -> None:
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
    is_in_tar = member.offset and not member.zipped
    with archives.open_seekable(member.url) if is_in_tar else storage.open_read(member.url) as stream:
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
