"""The manifest, which alone says what a dataset is. docs/format.md specifies it."""

import contextlib
import dataclasses
import json
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import xxhash

from prebatch import storage, threads
from prebatch.errors import CorruptDataError, NoDatasetError, PrebatchError, UsageError
from prebatch.format import pages, patches, roles
from prebatch.format.columns import Spec
from prebatch.format.splits import Split, known_fields, typed

FILE_NAME = "manifest.json"
FORMAT_VERSION = 3  # The newest that can be read. A manifest has the lowest that can express it.
ORDER_VERSION = 1
PATCH_SUFFIX = ".patch.json"
MAX_BYTES = 256 << 20  # About a million shards, or 250 TB.

_READS_AT_ONCE = 16
# The first line holds the checksum of every byte after it.
_FIRST_LINE = '{{"checksum": "{}",'
_SAFE_PATH = re.compile(r"data(/[\w][\w.@+=-]*)+")


@dataclasses.dataclass(frozen=True)
class StoredFile:
    size: int
    checksum: str
    # From a shard's writer: the checksum of its table of pages, which a manifest then lists as a file of its own.
    pages: str | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, data: bytes) -> "StoredFile":
        return cls(len(data), xxhash.xxh3_64_hexdigest(data))

    @classmethod
    def written(cls, url: str, parts: Iterable[bytes | memoryview]) -> "StoredFile":
        """Writes a file of a dataset, so that it survives a power cut, and describes it."""
        digest = xxhash.xxh3_64()
        size = 0
        with storage.writing(url, durable=True) as file:
            for part in parts:
                file.write(part)
                digest.update(part)
                size += len(part)
        return cls(size, digest.hexdigest())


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
    format_version: int = 1
    order_version: int = ORDER_VERSION
    version: int = 1  # One more for each change.
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # What each change did, with its `version`.
    earlier: dict[str, str] = dataclasses.field(default_factory=dict)  # The paths of kept manifests, by version.
    table: dict[str, Any] = dataclasses.field(default_factory=dict)  # For changes; see `prebatch.table.state`.

    def __post_init__(self) -> None:
        tables = {
            path + pages.SUFFIX: StoredFile(pages.table_bytes(file.size), file.pages)
            for path, file in self.files.items()
            if file.pages
        }
        object.__setattr__(self, "files", {**self.files, **tables})
        if self.format_version <= FORMAT_VERSION:
            lowest = max((split.format_version for split in self.splits.values()), default=1)
            object.__setattr__(self, "format_version", lowest)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": self.format_version,
            **vars(self),
            "splits": {name: split.to_json() for name, split in self.splits.items()},
            "files": {path: {"size": file.size, "checksum": file.checksum} for path, file in self.files.items()},
        }

    def spec(self, split: str) -> Spec:
        """A split's columns, with their roles."""
        return roles.with_roles(self.splits[split].columns, self.recipe.get("roles", {}))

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
    storage.write(storage.join(root, FILE_NAME), to_bytes(manifest), durable=True)


def to_bytes(manifest: Manifest) -> bytes:
    rest = json.dumps(manifest.to_json(), indent=1).encode().removeprefix(b"{\n") + b"\n"
    return _first_line(rest) + b"\n" + rest


def read(root: str, version: int | None = None) -> Manifest:
    """The latest version, or an earlier one."""
    if isinstance(version, bool) or not isinstance(version, numbers.Integral | None):
        raise UsageError(f"version must be a whole number, not {version!r}.")
    latest = storage.checked(root, lambda: _read(root))
    if version is None or version == latest.version:
        return latest
    if str(version) in latest.earlier:
        return _earlier(root, latest, int(version))
    oldest = min(map(int, latest.earlier), default=latest.version)
    kept = f"versions {oldest} to {latest.version}" if latest.earlier else f"only version {oldest}"
    if 1 <= version < latest.version:
        raise UsageError(f"Version {version} of {root} was removed by `prebatch compact`. It has {kept}.")
    raise UsageError(f"There is no version {version} of {root}. It has {kept}.")


def _earlier(root: str, latest: Manifest, version: int) -> Manifest:
    """Goes back from the nearest whole manifest, a patch at a time."""
    paths = []
    for number in range(version, latest.version):
        paths.append(latest.earlier.get(str(number), ""))
        if not paths[-1].endswith(PATCH_SUFFIX):
            break
    url = storage.join(root, paths[0])
    value = json.loads(json.dumps(latest.to_json()))
    with _parsing(url):
        for path, data in threads.mapped(
            lambda path: (path, read_file(root, latest, path)), paths[::-1], _READS_AT_ONCE
        ):
            value = patches.apply(json.loads(data), value) if path.endswith(PATCH_SUFFIX) else _intact_json(url, data)
        return _from_json(url, value)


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
    return from_bytes(url, data)


def read_file(root: str, manifest: Manifest, path: str) -> bytes:
    """One of the dataset's smaller files, checked against the manifest."""
    return read_listed(root, path, manifest.files[path])


def read_listed(root: str, path: str, expected: StoredFile) -> bytes:
    return storage.checked(root, lambda: _read_file(storage.join(root, path), expected))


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


def from_bytes(url: str, data: bytes) -> Manifest:
    with _parsing(url):
        return _from_json(url, _intact_json(url, data))


@contextlib.contextmanager
def _parsing(url: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, SyntaxError) as error:
        raise CorruptDataError(f"{url} is damaged or is not a prebatch manifest: {error!r}.") from None


def _intact_json(url: str, data: bytes) -> dict[str, Any]:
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
    return value


def _from_json(url: str, value: dict[str, Any]) -> Manifest:
    manifest = Manifest(
        **{
            **known_fields(Manifest, value),
            "splits": {name: Split.from_json(split) for name, split in value["splits"].items()},
            "files": {path: StoredFile(file["size"], file["checksum"]) for path, file in value["files"].items()},
        }
    )
    for path, file in manifest.files.items():
        if not _SAFE_PATH.fullmatch(path):
            raise CorruptDataError(f"{url} names {path!r}, which is not inside the dataset's data folder.")
        if not 0 <= typed(file.size, int) < 1 << 62:
            raise ValueError(f"{path} has the size {file.size}")
        typed(file.checksum, str)
    for name, split in manifest.splits.items():
        if unlisted := set(split.paths()) - manifest.files.keys():
            raise CorruptDataError(f"{url}: split {name} uses {min(unlisted)!r}, which is not a listed file.")
    typed(manifest.version, int)
    for version, path in manifest.earlier.items():
        if not 1 <= int(version) < manifest.version or path not in manifest.files:
            raise ValueError(f"version {version} is not an earlier one with a listed file")
    return manifest
