"""Any set of image files: `[SPLIT/]CLASS/FILE`, in a folder, a tar or a zip."""

from beam_jobs import inputs
from beam_jobs.formats import archives, keylists
from beam_jobs.formats.archives import Member
from beam_jobs.labels.rules import NO_LABEL
from beam_jobs.recipe.settings import SideFile
from beam_jobs.source import Plan
from beam_jobs.sources.images import image_sets
from beam_jobs.sources.images.image_source import ImageSource, Item, cut
from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo


class ImageFolder(ImageSource):
    classes: SideFile | None = None

    def plan(self, input: str) -> Plan:
        files, images, warnings = _find(input)
        found, outside, doubts = image_sets.classify(images, "train")
        warnings += doubts + image_sets.passed_over(outside, "outside the split folders")

        # A split with no class folders has no labels. In one that has them, a loose image is a stray.
        labelled = {image.split for image in found if image.class_name}
        strays = [image.member for image in found if not image.class_name and image.split in labelled]
        warnings += image_sets.passed_over(strays, "outside the class folders")
        names = sorted({image.class_name for image in found if image.class_name})
        classes = keylists.read_classes(self.classes) if self.classes else names
        labels = {name: label for label, name in enumerate(classes)}
        if unlisted := [name for name in names if name not in labels]:
            raise InputError(f"The class folder {unlisted[0]!r} is not listed in {self.classes}.")
        warnings += image_sets.untrained(classes, {c for _, split, c in found if split == "train" and c})
        if names and (bare := {image.split for image in found} - labelled - {"test"}):
            warnings.append(f"The split {min(bare)} has no class folders, so its labels are -1.")
        items = [
            Item(image.member, image.split, labels[image.class_name] if image.class_name else NO_LABEL)
            for image in found
            if image.class_name or image.split not in labelled
        ]
        return Plan(cut(items), files, classes or None, warnings=warnings)


class UnlabelledImages(ImageSource):
    """Every image of the input, with no label: the source behind the recipe key `unlabelled`."""

    split: str

    def plan(self, input: str) -> Plan:
        files, images, warnings = _find(input)
        return Plan(cut([Item(image, self.split, NO_LABEL) for image in images]), files, warnings=warnings)


def _find(input: str) -> tuple[list[FileInfo], list[Member], list[str]]:
    files, root = inputs.find_files(input, in_shards=False), inputs.root_of(input)
    packed = [file for file in files if archives.is_tar(file.url) or archives.is_zip(file.url)]
    if packed and not any(image_sets.is_image(file.url) for file in files):
        files, members = packed, [member for file in packed for member in _members(file.url, len(packed) > 1)]
    else:
        members = [Member(inputs.relative(file.url, root), file.url, 0, file.size) for file in files]
        files = [file for file in files if image_sets.is_image(file.url)]
    images = [member for member in members if image_sets.is_image(member.name)]
    others = [m for m in members if not image_sets.is_image(m.name) and not image_sets.is_note(storage.name(m.name))]
    return files, images, image_sets.passed_over(others, "without an image's extension")


def _members(archive: str, is_one_of_several: bool) -> list[Member]:
    """Among several archives, one that is named for a split, or that holds no folders, stands for a folder."""
    members, stem = list(image_sets.list_archive(archive)), storage.name(archive).partition(".")[0]
    folder = image_sets.split_of_container(stem) or (None if any("/" in member.name for member in members) else stem)
    if not (is_one_of_several and folder):
        return members
    return [member._replace(name=f"{folder}/{member.name.removeprefix(folder + '/')}") for member in members]


SOURCE = ImageFolder
