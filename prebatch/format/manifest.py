"""The manifest, which alone says what a dataset is. docs/format.md specifies it."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import xxhash

from prebatch import storage
from prebatch.errors import CorruptDataError, NoDatasetError, PrebatchError
from prebatch.format.columns import Spec, spec_from_json, spec_to_json

FILE_NAME = "manifest.json"
FORMAT_VERSION = 1
ORDER_VERSION = 1
MAX_BYTES = 256 << 20  # About a million shards, or 250 TB.

# The first line holds the checksum of every byte after it.
_FIRST_LINE = '{{"checksum": "{}",'
_SAFE_PATH = re.compile(r"data(/[\w][\w.@+=-]*)+")


@dataclasses.dataclass(frozen=True)
class StoredFile:
    size: int
    checksum: str

    @classmethod
    def of(cls, data: bytes) -> "StoredFile":
        return cls(len(data), xxhash.xxh3_64_hexdigest(data))


@dataclasses.dataclass(frozen=True)
class Split:
    read: int
    examples: int
    filtered: dict[str, int]
    quarantined: int
    columns: Spec
    stored_batch: int
    shards: list[str]
    index: str
    training: bool = False
    whole_image: bool = False  # Images are the whole photo squeezed, with its size in `height` and `width`.
    labels: dict[str, Any] = dataclasses.field(default_factory=dict)  # Class balance and pseudo-label figures.

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "columns": spec_to_json(self.columns)}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Split":
        return cls(**{**_known_fields(cls, value), "columns": spec_from_json(value["columns"])})


@dataclasses.dataclass(frozen=True)
class Manifest(Mapping[str, Any]):
    """Has attributes for code, and also reads as the mapping that its JSON file holds."""

    fingerprint: str
    recipe: dict[str, Any]
    splits: dict[str, Split]
    files: dict[str, StoredFile]
    classes: list[str] | None = None
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)  # What online ops need to know.
    artifacts: dict[str, str] = dataclasses.field(default_factory=dict)  # Such as the quarantine list, by path.
    provenance: dict[str, Any] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    format_version: int = FORMAT_VERSION
    order_version: int = ORDER_VERSION

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": self.format_version,
            **vars(self),
            "splits": {name: split.to_json() for name, split in self.splits.items()},
            "files": {path: vars(file) for path, file in self.files.items()},
        }

    def shard_bytes(self, split: Split) -> int:
        return sum(self.files[path].size for path in split.shards)

    @property
    def total_bytes(self) -> int:
        return sum(file.size for file in self.files.values())

    def __getitem__(self, key: str) -> Any:
        return self.to_json()[key]

    def __iter__(self) -> Any:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def write(root: str, manifest: Manifest) -> None:
    """Publishes the dataset, atomically."""
    rest = json.dumps(manifest.to_json(), indent=1).encode().removeprefix(b"{\n") + b"\n"
    storage.write(storage.join(root, FILE_NAME), _first_line(rest) + b"\n" + rest, durable=True)


def read(root: str) -> Manifest:
    return storage.checked(root, lambda: _read(root))


def _read(root: str) -> Manifest:
    url = storage.join(root, FILE_NAME)
    try:
        data = storage.read(url, 0, MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise NoDatasetError(
            f"No dataset at {root}: {FILE_NAME} is missing. Give the --output folder of a finished build."
        ) from None
    if len(data) > MAX_BYTES:
        raise CorruptDataError(f"{url} is over the limit of {MAX_BYTES >> 20} MB for a manifest.")
    try:
        return _parse(url, data)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CorruptDataError(f"{url} is damaged or is not a prebatch manifest: {error!r}.") from None


def read_file(root: str, manifest: Manifest, path: str) -> bytes:
    """One of the dataset's smaller files, checked against the manifest."""
    return storage.checked(root, lambda: _read_file(storage.join(root, path), manifest.files[path]))


def _read_file(url: str, expected: StoredFile) -> bytes:
    try:
        data = storage.read(url, 0, expected.size + 1)
    except FileNotFoundError:
        raise CorruptDataError(f"{url} is missing.") from None
    if StoredFile.of(data) != expected:
        raise CorruptDataError(f"{url} is damaged: its checksum differs from the manifest's.")
    return data


def _first_line(rest: bytes) -> bytes:
    return _FIRST_LINE.format(xxhash.xxh3_64_hexdigest(rest)).encode()


def _parse(url: str, data: bytes) -> Manifest:
    value = json.loads(data)
    first, _, rest = data.partition(b"\n")
    intact = first == _first_line(rest)
    for key, newest in (("format_version", FORMAT_VERSION), ("order_version", ORDER_VERSION)):
        if value[key] > newest:
            raise (PrebatchError if intact else CorruptDataError)(
                f"{url} has {key.replace('_', ' ')} {value[key]}, but this prebatch reads up to {newest}. "
                + ("Upgrade prebatch." if intact else "Upgrade prebatch; or the file is damaged.")
            )
    if not intact:
        raise CorruptDataError(f"{url} is damaged or was edited: its checksum does not match.")
    manifest = Manifest(
        **{
            **_known_fields(Manifest, value),
            "splits": {name: Split.from_json(split) for name, split in value["splits"].items()},
            "files": {path: StoredFile(file["size"], file["checksum"]) for path, file in value["files"].items()},
        }
    )
    for path in manifest.files:
        if not _SAFE_PATH.fullmatch(path):
            raise CorruptDataError(f"{url} names {path!r}, which is not inside the dataset's data folder.")
    for name, split in manifest.splits.items():
        if unlisted := {split.index, *split.shards} - manifest.files.keys():
            raise CorruptDataError(f"{url}: split {name} uses {min(unlisted)!r}, which is not a listed file.")
    return manifest


def _known_fields(cls: type, value: Mapping[str, Any]) -> dict[str, Any]:
    """Later writers may add keys without raising the format version."""
    return {field.name: value[field.name] for field in dataclasses.fields(cls) if field.name in value}
