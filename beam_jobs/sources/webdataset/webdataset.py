"""WebDataset's tars, and folders or zips of the same files: `1.jpg` with `1.txt`, `1.cls` or `1.json`."""

import dataclasses
import functools
import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np
import pydantic

from beam_jobs.formats import archives, keylists
from beam_jobs.formats.archives import Member
from beam_jobs.recipe.settings import SideFile
from beam_jobs.source import Cutter, Example, Filtered, Plan, Record, Unit
from beam_jobs.sources import cutters, split_names, unread
from beam_jobs.sources.images import image_sets
from beam_jobs.sources.images.image_source import FILE_COST, unit_bytes
from beam_jobs.sources.listings import Listed, Listing
from beam_jobs.sources.photos import DecodesPhotos
from beam_jobs.sources.split_files import SplitFiles
from beam_jobs.sources.webdataset import samples, split_fields
from beam_jobs.sources.webdataset.columns import Columns, MissingError, storing
from beam_jobs.sources.webdataset.members import Mapped, role_of, typed
from beam_jobs.sources.webdataset.samples import Sample
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.format.roles import of_pictures

_AUTO = "auto"
_NO_EXTENSION = "with no extension", "Give each the extension of its kind, such as .jpg."
_SAMPLED_UNITS = 8
_SAMPLES = 512
_SIDE_FILE = re.compile(r".*(_stats\.json|\.parquet)")  # img2dataset leaves these beside each shard.


class WebDataset(DecodesPhotos, SplitFiles):
    columns: dict[str, Mapped | None] = pydantic.Field(default_factory=dict)
    missing: Literal["error", "drop"] = "error"
    keep_unlabelled: bool = False
    shard_in_key: bool = False
    split_field: str | None = _AUTO
    inflate: bool = True
    classes: SideFile | None = None
    roles: dict[str, str] = pydantic.Field(default_factory=dict)

    def is_data(self, path: str) -> bool:
        return image_sets.is_image(path) or not (unread.is_notice(path) or _SIDE_FILE.fullmatch(path))

    def cutter(self, unit: Unit) -> Cutter | None:
        is_tar = "url" in unit.where and cutters.may_be_plain(unit.where["url"])
        return samples.TarCutter(unit.where["url"], unit.size) if is_tar else None

    def plan_several(self, inputs: Sequence[str]) -> Plan:
        if self.split and self._has_split_field():
            raise UsageError("Set split_field or split, not both.")
        listings = self.listings(inputs)
        files = [listed for listing in listings for listed in listing.files]
        classes = keylists.read_classes(self.classes) if self.classes else None
        columns = Columns(self._declared(), classes=_numbers(classes))
        tars = [listed for listed in files if archives.is_tar(listed.name)]
        if len(files) == 1 and not tars and archives.starts_with_header(storage.read(files[0].file.url, 0, 512)):
            tars = files
        plan = self._of_tars(listings, tars) if tars else self._of_loose(listings, files, columns)
        if not plan.units:
            return plan
        places = np.linspace(0, len(plan.units) - 1, _SAMPLED_UNITS).round().astype(int)
        chosen = [plan.units[place] for place in sorted(set(places))]
        bare: list[Member] = []
        first = [sample for unit in chosen for sample in self._first(unit, _SAMPLES // len(chosen), bare.append)]
        if not first:
            raise InputError(f"No samples found in {plan.files[0].url}: it has no files named like 1.jpg or 1.txt.")
        passed_over = columns.settle(first, of_pictures(self.roles))
        warnings = plan.warnings + self._account_for(passed_over, first) + self.leave_out(bare, *_NO_EXTENSION)
        settled = {name: mapped.model_dump(exclude_none=True) for name, mapped in columns.settled.items()}
        if self._has_split_field():
            is_decided = bool(self.split_names)
        else:
            is_decided = bool(not self.split_field or self.split or self.files or len(self.built_names(listings)) > 1)
        doubted = [] if is_decided else [field for field in split_fields.likely(first) if field != self.split_field]
        told = {"columns": settled, "passed_over": passed_over, "doubted_fields": doubted}
        units = [Unit(unit.where | told, unit.size) for unit in plan.units]
        roles = {name: role for name, mapped in columns.settled.items() if (role := role_of(mapped, name))}
        counts = self.total_of(listings) if self._has_split_field() else plan.counts
        return Plan(units, plan.files, classes, warnings=warnings, roles=roles, counts=counts)

    def _has_split_field(self) -> bool:
        return self.split_field not in (_AUTO, None)

    def wanted_units(self, units: list[Unit]) -> list[Unit]:
        """Where samples name their splits, any file may hold some of those that are built."""
        return units if self._has_split_field() else super().wanted_units(units)

    def _declared(self) -> dict[str, Mapped | None]:
        """The recipe's `columns`, by the extensions that samples have once they are inflated."""
        if not self.inflate:
            return self.columns
        return {
            name: mapped and mapped.model_copy(update={"member": samples.plain_extension(mapped.member)})
            for name, mapped in self.columns.items()
        }

    def _account_for(self, extensions: list[str], first: list[Sample]) -> list[str]:
        """Stops at kinds of file that are not stored, unless `unread` allows it. `columns` only adds kinds."""
        if not extensions:
            return []
        is_in_all = all(extensions[0] in dict(sample.members) for sample in first)
        how = f"--set columns.{_column_for(extensions[0])}={extensions[0]}" if is_in_all else _storing(extensions[0])
        endings = ", ".join(f".{extension}" for extension in extensions[:5])
        problem = f"Files that end in {endings} are not stored. To store them, name them in `columns`, as in {how}."
        if self.unread == "error":
            raise InputError(f"{problem} If they are not wanted, --set unread=skip.")
        return [problem]

    def _of_tars(self, listings: list[Listing], tars: list[Listed]) -> Plan:
        if empty := [listed.file.url for listed in tars if not listed.file.size]:
            raise InputError(f"{empty[0]} is empty (0 bytes), so it was cut short. Fetch it again.")
        urls = {listed.file.url for listed in tars}
        loose = [one.member for listing in listings for one in listing.files if one.file.url not in urls]
        warnings = self.leave_out([file for file in loose if unread.may_hold_data(file.name)], "beside the tars")
        plan = self.whole_files(
            [
                dataclasses.replace(one, files=[listed for listed in one.files if listed.file.url in urls])
                for one in listings
            ]
        )
        return dataclasses.replace(plan, warnings=plan.warnings + warnings)

    def _of_loose(self, listings: list[Listing], files: list[Listed], columns: Columns) -> Plan:
        """Each zip is a world of its own, and so are the loose files of each input."""
        is_zipped = not any(image_sets.is_image(listed.name) for listed in files)
        groups: dict[str, list[Member]] = {}
        for listed in files:
            if is_zipped and archives.is_zip(listed.name):
                groups[listed.file.url] = list(archives.zip_members(listed.file.url))
            else:
                groups.setdefault(listed.file.url.removesuffix(listed.name), []).append(listed.member)
        grouped = [sample for group in groups.values() for sample in samples.in_listing(group, columns.named)]
        kept, strays = _without_strays(grouped, columns)
        by_url = {listed.file.url: listed for listed in files}
        owners = [by_url[sample.members[0][1].url] for sample in kept]
        named = [(owner.split, _telling(sample, owner)) for sample, owner in zip(kept, owners, strict=True)]
        splits = self.splits_of(listings, named, functools.partial(split_names.of_items, rest_is_train=True))
        costs = [sum(member.size + FILE_COST for _, member in sample.members) for sample in kept]
        target, units = unit_bytes(sum(costs)), list[Unit]()
        for sample, owner, split, cost in zip(kept, owners, splits, costs, strict=True):
            where = {"split": split, "zip": owner.file.url if sample.members[0][1].zipped else None}
            where["name"] = owner.name if where["zip"] else ""
            if not units or units[-1].size >= target or any(units[-1].where[key] != where[key] for key in where):
                units.append(Unit({**where, "samples": []}, 0))
            units[-1].where["samples"].append(sample[:2])
            units[-1] = Unit(units[-1].where, units[-1].size + cost)
        used = dict.fromkeys(by_url[member.url].file for sample in kept for _, member in sample.members)
        notes = [note for listing in listings for note in listing.notes]
        warnings = [warning for listing in listings for warning in listing.warnings]
        warnings += self.leave_out(unread.without_unpacked(strays, [file.url for file in used]), "in no sample")
        bare = [member for group in groups.values() for member in group if samples.is_bare(member)]
        warnings += self.leave_out(bare, *_NO_EXTENSION)
        return Plan(
            self.wanted_units(units), [*used, *notes], warnings=warnings, counts=self.counts_of(listings, splits)
        )

    def _samples(self, unit: Unit, wanted: samples.Wanted, on_bare: Callable[[Member], object]) -> Iterator[Sample]:
        def is_wanted(extension: str) -> bool:
            return wanted(samples.plain_extension(extension) if self.inflate else extension)

        where = unit.where
        if "samples" in where:
            listed = (
                Sample(key, [(end, Member(*one)) for end, one in members], {}) for key, members in where["samples"]
            )
            stream = samples.loaded(listed, is_wanted, where["zip"])
        else:
            start, stop = unit.span
            stream = samples.in_tar(where["url"], is_wanted, start, stop if unit.part else None, on_bare)
        return map(samples.inflating, stream) if self.inflate else stream

    def _first(self, unit: Unit, count: int, on_bare: Callable[[Member], object]) -> list[Sample]:
        """With only those contents that tell a column's type."""
        documents = {mapped.member for mapped in self.columns.values() if mapped and mapped.field} | {
            split_fields.MEMBER
        }
        first_samples, keys = [], set[str]()
        for sample in itertools.islice(self._samples(unit, documents.__contains__, on_bare), count):
            _refuse_scattered(sample, keys)
            keys.add(sample.key)
            first_samples.append(sample)
        return first_samples

    def read(self, unit: Unit) -> Iterator[Record]:
        settled = {name: Mapped.model_validate(mapped) for name, mapped in unit.where["columns"].items()}
        columns = Columns(
            self._declared(), settled, _numbers(keylists.read_classes(self.classes) if self.classes else None)
        )
        prefix = f"{unit.where['name']}/" if self.shard_in_key and unit.where["name"] else ""
        start, done = unit.span[0], 0
        files, partial = len({mapped.member for mapped in settled.values()}), set[str]()
        known = set(unit.where["passed_over"])
        is_default = self._is_train_by_default(unit)
        for split, sample in self._with_splits(unit, columns):
            if is_default and split == split_names.DEFAULT:
                _refuse_evaluation_folder(sample)
            if self.unread == "error":
                for extension, member in sample.members:
                    if extension not in known and columns.passes_over(extension):
                        raise InputError(
                            f"{member.url} has {member.name}, and the first samples had no .{extension}. "
                            f"To store those, {_storing(extension)}. If they are not wanted, --set unread=skip."
                        )
            _refuse_scattered(sample, partial)
            if len(sample.contents) < files:
                partial.add(sample.key)
            size = sum(map(len, sample.contents.values()))
            done = sample.end - start if sample.end else done + size + FILE_COST * len(sample.members)
            yield Record(split, prefix + sample.key, sample.members[0][1].url, (sample, columns), size, done)

    def _with_splits(self, unit: Unit, columns: Columns) -> Iterator[tuple[str, Sample]]:
        """The unit's samples, each with its split and the contents that `columns` reads."""
        of_file, own = unit.where["split"], self.own_names()
        doubted = unit.where["doubted_fields"] if of_file == split_names.DEFAULT else []
        chosen = self.split_field if self._has_split_field() else None
        needs_json = bool(doubted or chosen)

        def is_wanted(extension: str) -> bool:
            return columns.reads(extension) or (needs_json and extension == split_fields.MEMBER)

        for sample in self._samples(unit, is_wanted, lambda member: self.leave_out([member], *_NO_EXTENSION)):
            split = of_file
            if chosen:
                split = split_fields.split_of(sample, chosen, own, of_file)
            if doubted and split == split_names.DEFAULT:
                split_fields.refuse_evaluation(sample, doubted, chosen)
            if not columns.reads(split_fields.MEMBER):
                sample.contents.pop(split_fields.MEMBER, None)
            yield split, sample

    def _is_train_by_default(self, unit: Unit) -> bool:
        """Whether it is a tar that neither the recipe nor its own name puts in `train`."""
        if "url" not in unit.where or unit.where["split"] != split_names.DEFAULT or self.split or self.files:
            return False
        return not split_names.told_splits(unit.where["name"], self.own_names())

    def json_columns(self, unit: Unit) -> list[str]:
        return [name for name, mapped in unit.where["columns"].items() if mapped.get("type") == "json"]

    def decode(self, record: Record) -> Example:
        sample, columns = record.payload
        try:
            return columns.example(sample, self.decoding, self.keep_unlabelled)
        except MissingError as error:
            if self.missing == "drop":
                raise Filtered(f"missing {error.column}") from None
            raise


def _column_for(extension: str) -> str:
    return re.sub(r"\W+", "_", extension).strip("_") or "extra"


def _storing(extension: str) -> str:
    name = _column_for(extension)
    return storing(name, extension, typed(Mapped(member=extension), name, None, []).type)


def _refuse_scattered(sample: Sample, earlier: set[str]) -> None:
    """Each half of such a sample would count as one that lacks a file, and `missing: drop` would lose both."""
    if sample.end and sample.key in earlier:
        raise InputError(
            f"{sample.members[0][1].url} has the key {sample.key!r} twice, or that sample's files are not next to each "
            "other. Pack it again with `tar --sort=name`, or unpack it and give --input the folder."
        )


def _refuse_evaluation_folder(sample: Sample) -> None:
    """A tar is one split, whatever its folders are called."""
    for folder in sample.key.split("/")[:-1]:
        if split_names.of_folder(folder) not in (None, split_names.DEFAULT):
            member = sample.members[0][1]
            raise InputError(
                f"{member.url} would all be train, but {member.name} lies in a folder named for evaluation. To go by "
                "the folders, unpack it and give --input the folder. To train on all of it, --set split=train."
            )


def _without_strays(grouped: list[Sample], columns: Columns) -> tuple[list[Sample], list[Member]]:
    """A lone file is no sample if nothing of its kind is stored, or if it lies apart from all the photos."""
    with_photos = {_folder(s) for s in grouped if any(image_sets.is_image(member.name) for _, member in s.members)}
    paired = {extension for sample in grouped if len(sample.members) > 1 for extension, _ in sample.members}
    kept, strays = [], []
    for sample in grouped:
        extension, member = sample.members[0]
        is_lone = len(sample.members) == 1 and not image_sets.is_image(member.name)
        is_apart = with_photos and (_folder(sample) not in with_photos or extension not in paired)
        if is_lone and (
            is_apart or not (columns.reads(extension) or columns.reads(samples.plain_extension(extension)))
        ):
            strays.append(member)
        else:
            kept.append(sample)
    return kept, strays


def _folder(sample: Sample) -> str:
    return posixpath.dirname(sample.key)


def _telling(sample: Sample, owner: Listed) -> str:
    """The part of a loose sample's path that may name a split: its folders, and the zip that it is in."""
    above = owner.name if sample.members[0][1].zipped else ""
    return "/".join(filter(None, [owner.folder, above.removesuffix(".zip"), _folder(sample)]))


def _numbers(classes: list[str] | None) -> dict[str, int]:
    return {name: number for number, name in enumerate(classes or ())}


SOURCE = WebDataset
