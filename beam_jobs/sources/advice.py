"""Names the recipe that reads an input, for when another has failed to."""

import collections
import itertools
import re

from beam_jobs import inputs
from beam_jobs.formats import archives, compression, tfrecord
from beam_jobs.sources.photos import PHOTO_NAME
from prebatch.errors import PrebatchError

_NAMES = {
    ("Parquet files", "table"): r"\.parquet",
    ("Arrow files", "table"): r"\.(arrow|feather|ipc)",
    ("NumPy arrays", "table"): r"\.np[yz]",
    ("tables", "table"): r"\.([ct]sv|jsonl|ndjson)(-\d+-of-\d+)?",
    ("TFRecord files", "tfrecord"): r"\.tfrec(ords?)?(-\d+-of-\d+)?",
    ("photos", "image_folder"): PHOTO_NAME,
}
_LESSER_NAMES = {("JSON files", "table"): r"\.json", ("text files", "text_lines"): r"(?<!readme)\.txt"}
_NOT_READ = {
    "HDF5": r"\.(h5|hdf5)",
    "LMDB": r"\.mdb",
    "pickle": r"\.(pkl|pickle|pt)",
    "spreadsheet": r"\.(xlsx?|ods)",
    "SQLite": r"\.(sqlite3?|db)",
    "Avro or ORC": r"\.(avro|orc)",
    "audio or video": r"\.(wav|flac|mp[34]|avi|mkv|mov|webm)",
    "7-Zip or RAR": r"\.(7z|rar)",
}
# Where a recipe has its own files beside the photos, `image_folder` would lose what those say.
_BESIDE_PHOTOS = {"table": r"\.([ct]sv|jsonl?|parquet)", "coco": r"\.json", "imagenet": r"/n\d{8}\D.*"}
_FIRST_MEMBERS = 64

Kind = tuple[str, str]  # What the input holds, and the recipe for that.


def other_recipe(input: str, source: str) -> str | None:
    """A sentence about what reads the input, unless `source` itself does or nothing can be told. Never raises."""
    try:
        urls = [file.url for file in inputs.find_files(input, in_shards=False)]
        names = [compression.without_suffix(url).lower() for url in urls]
        kind = _kind(urls, names)
    except (PrebatchError, OSError):
        return None
    if kind and kind[1] == "image_folder" and source in _BESIDE_PHOTOS and _count(_BESIDE_PHOTOS[source], names):
        return None
    if kind:
        is_read = kind[1] == source or (source == "documents" and kind[1] in ("table", "text_lines"))
        return None if is_read else f"The input holds {kind[0]}, which the `{kind[1]}` recipe reads."
    unread = next((name for name, ending in _NOT_READ.items() if _count(ending, names)), None)
    return unread and f"No recipe reads {unread} files. Load them in Python, and pass the rows to prebatch.write."


def _kind(urls: list[str], names: list[str]) -> Kind | None:
    if _count("/features.json", names) and _count("/dataset_info.json", names):
        return "a dataset that TensorFlow Datasets prepared", "tfds"
    packed = [url for url in urls if archives.is_tar(url) or archives.is_zip(url)]
    if packed and not _count(PHOTO_NAME, names):
        return _of_archive(packed[-1])
    if kind := _of_photos(names) or _commonest(_NAMES, names):
        return kind
    if unknown := [url for url, name in zip(urls, names, strict=True) if not name.endswith((".json", ".txt", ".md"))]:
        with compression.open_stream(unknown[0], is_plain=tfrecord.starts_with_record) as stream:
            if tfrecord.starts_with_record(stream.read(tfrecord.HEADER.size)):
                return "TFRecord files", "tfrecord"
    return None if any(_count(ending, names) for ending in _NOT_READ.values()) else _commonest(_LESSER_NAMES, names)


def _of_archive(url: str) -> Kind | None:
    names = [member.name.lower() for member in itertools.islice(archives.members(url), _FIRST_MEMBERS)]
    stems = collections.Counter(re.sub(r"\.[^/]*$", "", name) for name in names)
    if 2 * _count(r"\.tar", names) > len(names):
        return "a tar for each class", "imagenet"
    if 2 * sum(count > 1 for count in stems.values()) > len(stems):
        return "WebDataset archives", "webdataset"
    return ("an archive of photos", "image_folder") if _count(PHOTO_NAME, names) else None


def _of_photos(names: list[str]) -> Kind | None:
    """Photos that come with captions or a table."""
    stems = {name.rpartition(".")[0] for name in names if re.search(PHOTO_NAME, name)}
    if stems and _count(r"/metadata\.(csv|jsonl|parquet)", names):
        return "photos with a table of metadata", "table"
    if 2 * sum(name.endswith((".txt", ".cls", ".json")) and name.rpartition(".")[0] in stems for name in names) > len(
        stems
    ):
        return "photos with captions or labels beside them", "webdataset"
    return None


def _commonest(endings: dict[Kind, str], names: list[str]) -> Kind | None:
    counts = {kind: _count(ending, names) for kind, ending in endings.items()}
    kind = max(counts, key=counts.__getitem__)
    return kind if counts[kind] else None


def _count(ending: str, names: list[str]) -> int:
    return sum(map(bool, map(re.compile(ending + "$").search, names)))
