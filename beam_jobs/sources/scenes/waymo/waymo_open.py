"""The Waymo Open Dataset: ISA's converted records, raw v1 segments, or raw v2 Parquet components."""

import contextlib
import re
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import pydantic

from beam_jobs import inputs
from beam_jobs.formats.archives import Member
from beam_jobs.formats.example import Features
from beam_jobs.formats.tfrecord import read_records
from beam_jobs.source import Cutter, Example, Filtered, Plan, Record, Unit
from beam_jobs.sources import cutters
from beam_jobs.sources.scenes.waymo import shots
from beam_jobs.sources.scenes.waymo.boxes import CLASSES
from beam_jobs.sources.unread import LeavesOut
from beam_jobs.sources.wanted import KnowsSplits
from prebatch import storage
from prebatch.errors import BadRecordError, InputError, unknown
from prebatch.format.objects import BOXES
from prebatch.storage import FileInfo

_CONVERTED, _V1, _V2 = "ISA records", "v1 segments", "v2 components"
_OPTIONAL = ("has_mask", "camera", "num_objects", "depth")
_SPLIT_FOLDER = re.compile(r"(?:(?P<train>train(?:ing)?)|val(?:idation)?)(?:_\d+)?", re.IGNORECASE)
_CAMERA_FOLDER = re.compile(r"camera_(\d)")
_RECORD_FILE = re.compile(r".*tfrecord(?!.*\.(json|txt|md5|idx|index)$).*", re.IGNORECASE)
_UNUSED_FOLDER = re.compile(r"(^|/)(test(ing)?(_\w+)?|domain_adaptation)/", re.IGNORECASE)


def _camera_numbers(value: Any) -> list[int]:
    numbers = set()
    for camera in value if isinstance(value, list | tuple) else [value]:
        name = str(camera).lower().replace("-", "_")
        matching = {number for known, number in shots.CAMERAS.items() if name in (known, str(number), "all")}
        if not matching:
            raise unknown("camera", camera, [*shots.CAMERAS, "all"])
        numbers |= matching
    if not numbers:
        raise ValueError("name at least one camera")
    return sorted(numbers)


class WaymoOpen(LeavesOut, KnowsSplits):
    cameras: Annotated[tuple[int, ...], pydantic.BeforeValidator(_camera_numbers)] = (1,)
    image_size: tuple[pydantic.PositiveInt, pydantic.PositiveInt] = (128, 192)
    drop_unlabelled: tuple[str, ...] = ("validation",)
    drop_empty_masks: tuple[str, ...] = ()
    boxes: bool = False

    def plan(self, input: str) -> Plan:
        root = inputs.root_of(input)
        files = inputs.find_files(input, lambda file: self._wants(inputs.relative(file.url, root)))
        if not files:
            raise InputError(
                f"No input found in {storage.absolute(input)} for cameras {list(self.cameras)}. Expected "
                "training/camera_1/*tfrecords*, training/segment-*.tfrecord "
                "or training/camera_image/*.parquet."
            )
        splits = _splits(files, root)
        strays = [Member(inputs.relative(one.url, root), one.url, 0, one.size) for one in files if one not in splits]
        warnings = self.leave_out(strays, "in no training or validation folder")
        kinds: dict[str, FileInfo] = {}
        optional: dict[str, list[str]] = {}
        units, used = [], []
        for file, split in splits.items():
            kind, features = _look_into(file)
            if not file.size:
                if kind != _V1:
                    raise InputError(f"{file.url} is empty (0 bytes), so it was cut short. Fetch it again.")
                warnings.append(inputs.empty_warning(file))
            kinds.setdefault(kind, file)
            if features is not None:
                optional[file.url] = features
            where = {"kind": kind, "url": file.url, "split": split}
            used.append(file)
            if kind == _V2 and (labels := _component(file, "camera_segmentation")):
                where["labels"] = labels.url
                used.append(labels)
            if self.boxes and kind != _V1:
                used.append(_box_file(file, kind))
                where["boxes"] = used[-1].url
            units.append(Unit(where, file.size))
        if len(kinds) > 1:
            listed = " and ".join(f"{kind} ({file.url})" for kind, file in kinds.items())
            raise InputError(f"The input holds {listed}, which may be the same frames. Point --input at one kind.")
        columns = _common_columns(optional, warnings, may_skip=self.unread == "skip")
        if bare := [unit.where["url"] for unit in units if _V2 in kinds and "labels" not in unit.where]:
            warnings.append(
                f"{len(bare)} of {len(units)} segments, such as {bare[0]}, have a missing or zero-byte "
                "camera_segmentation file. Their frames count as unlabelled."
            )
        units = [Unit({**unit.where, "columns": columns}, unit.size) for unit in units]
        classes, roles = (CLASSES, {"boxes": BOXES}) if self.boxes else (None, {})
        return Plan(self.wanted_units(units), used, classes, warnings=warnings, roles=roles)

    def _wants(self, path: str) -> bool:
        folder, name = storage.name(storage.parent(path)), storage.name(path)
        if _UNUSED_FOLDER.search(path):
            return False
        if name.endswith(".parquet"):
            return folder in ("camera_image", "")
        camera = _CAMERA_FOLDER.fullmatch(folder)
        return bool(_RECORD_FILE.fullmatch(name)) and (not camera or int(camera[1]) in self.cameras)

    def has_positional_keys(self, unit: Unit) -> bool:
        return True

    def cutter(self, unit: Unit) -> Cutter | None:
        return None if unit.where["kind"] == _V2 else cutters.record_cutter(unit.where["url"], unit.size)

    def read(self, unit: Unit) -> Iterator[Record]:
        kind, url, split = unit.where["kind"], unit.where["url"], unit.where["split"]
        if kind == _V2:
            labels, boxes = unit.where.get("labels"), unit.where.get("boxes")
            for shot, position in shots.component_shots(url, labels, boxes, self.cameras):
                yield self._record(shot, split, url, position)
            return
        folder = storage.name(storage.parent(url))
        prefix = storage.join(split, folder if _CAMERA_FOLDER.fullmatch(folder) else "", storage.name(url))
        records = read_records(url, "none" if unit.part else "auto", unit.span, unit.first)
        for index, (data, position) in enumerate(records, unit.first):
            key = f"{prefix}:{index}"
            if kind == _CONVERTED:
                yield Record(split, key, url, (data, unit.where["columns"]), len(data), position)
                continue
            try:
                frame_shots = shots.frame_shots(data, self.cameras, self.boxes)
            except BadRecordError as error:
                yield Record(split, key, url, position=position, bad=str(error))
                continue
            for shot in frame_shots:
                yield self._record(shot, split, url, position)
            for camera in sorted(set(self.cameras) - {shot.camera for shot in frame_shots}):
                reason = f"the frame has no image from camera {camera}"
                yield Record(split, f"{key}/camera_{camera}", url, position=position, bad=reason)

    def _record(self, shot: shots.Shot, split: str, url: str, position: int) -> Record:
        if not shot.panoptic and self._needs_labels(split):
            return Record(split, shot.key, url, position=position, filtered="unlabelled")
        return Record(split, shot.key, url, shot, len(shot.jpeg) + len(shot.panoptic), position)

    def _needs_labels(self, split: str) -> bool:
        return split in self.drop_unlabelled or split in self.drop_empty_masks

    def decode(self, record: Record) -> Example:
        if isinstance(record.payload, shots.Shot):
            return shots.convert(record.payload, self.image_size, self.boxes)
        data, columns = record.payload
        features = Features(data)
        example: Example = {
            "image": features.uint8("image", (*self.image_size, 3)),
            "segmentations": features.uint8("segmentations", self.image_size).astype(np.int16),
        }
        for name in columns:
            if name == "depth":
                example[name] = features.floats(name, self.image_size)
            else:
                example[name] = np.int64(features.integer(name)).astype(bool if name == "has_mask" else np.int32)
        is_placeholder = not example.get("has_mask", True) and not example["segmentations"].any()
        if is_placeholder and record.split in self.drop_empty_masks:
            raise Filtered("unlabelled")
        return example


def _splits(files: list[FileInfo], root: str) -> dict[FileInfo, str]:
    """Each file's split, by its folders. Files in no split's folder are `train`, if all of them are so."""
    # The input may itself be a split's folder, or the camera or component folder inside that.
    top = storage.parent(storage.parent(root) if storage.name(root).startswith("camera_") else root)
    splits = {}
    for file in files:
        for folder in inputs.relative(file.url, top).split("/")[:-1]:
            if match := _SPLIT_FOLDER.fullmatch(folder):
                splits[file] = "train" if match["train"] else "validation"
    return splits or dict.fromkeys(files, "train")


def _look_into(file: FileInfo) -> tuple[str, list[str] | None]:
    """A file's kind and, for ISA's records, the optional features that its first one has."""
    name = storage.name(file.url)
    if name.endswith(".parquet"):
        return _V2, None
    if name.startswith("segment-"):
        return _V1, None
    with contextlib.closing(read_records(file.url)) as records:
        for data, _ in records:
            with contextlib.suppress(BadRecordError):  # `decode` quarantines it later.
                if shots.is_frame(data):
                    return _V1, None
                if "image" in (features := Features(data)):
                    return _CONVERTED, [name for name in _OPTIONAL if name in features]
                raise InputError(f"{file.url} holds neither Waymo frames nor ISA's records of them.")
    return (_CONVERTED if "tfrecords" in name else _V1), None


def _common_columns(optional: dict[str, list[str]], warnings: list[str], *, may_skip: bool) -> list[str]:
    columns = []
    for name in _OPTIONAL:
        lacking = [url for url, features in optional.items() if name not in features]
        if not lacking:
            columns.append(name)
        elif len(lacking) < len(optional):
            warnings.append(f"{name!r} is not stored, because some files lack it, such as {lacking[0]}.")
            if not may_skip:
                raise InputError(f"{warnings[-1]} Convert all files alike or, to do without it, --set unread=skip.")
    return columns


def _box_file(images: FileInfo, kind: str) -> FileInfo:
    if kind == _V2 and (file := _component(images, "camera_box")):
        return file
    lack = (
        "has no camera_box file beside its folder. Fetch that" if kind == _V2 else "has no boxes. Build from raw files"
    )
    raise InputError(f"{images.url} {lack}, or set boxes=false.")


def _component(images: FileInfo, name: str) -> FileInfo | None:
    split_folder = storage.parent(storage.parent(images.url))
    info = storage.stat(storage.join(split_folder, name, storage.name(images.url)))
    return info if info and info.size else None


SOURCE = WaymoOpen
