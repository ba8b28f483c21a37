"""Accounts for the files of an input that a recipe does not read, so that no data is lost unnoticed."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from beam_jobs.formats import archives, compression
from beam_jobs.formats.archives import Member
from beam_jobs.source import Source
from beam_jobs.sources import split_names
from beam_jobs.sources.photos import PHOTO_NAME
from prebatch import storage
from prebatch.errors import InputError

SOUND_NAME = r"(?i)\.(wav|flac|mp3|ogg|oga|opus|m4a|aac|aiff?|au|sph|wma)$"
VIDEO_NAME = r"(?i)\.(mp4|avi|mkv|mov|webm|mpe?g|m4v)$"

_MOST_REMARK_BYTES = 1 << 20
_MEMBERS_COMPARED = 16
_NOTICE = re.compile(r"(readme|licen[cs]e|notice|md5sums?|sha\d+sums?)(\.\w+)?|.*\.(md5|sha\d+)", re.IGNORECASE)
_LISTS = re.compile(r"(classes|labels|requirements|citation|changelog|merges|vocab)\.txt", re.IGNORECASE)
_REMARK = re.compile(
    r"(notes?|about|info|description|datasheet|contributing|changelog|citation|authors|credits|sources?)\.(txt|md|pdf)"
    r"|(config|settings|params|info|stats|statistics|schema|datapackage|croissant|(dataset-)?metadata)\.json"
    r"|(tokenizer(_config)?|special_tokens_map|added_tokens|vocab)\.json"
    r"|(logo|banner|cover|teaser|overview|preview|thumbnail|fig(ure)?[-_ ]?\d*)\.(png|jpe?g|gif|webp)",
    re.IGNORECASE,
)
_OTHER_DATA = (
    r"(?i)\.(txt|text|[ct]sv|jsonl|ndjson|parquet|arrow|feather|np[yz]|xlsx?|ods|h5|hdf5|avro|orc|sqlite3?|pkl|"
    r"tfrec(ords?)?|pdf|zip|tar|tgz|7z|rar)(-\d+-of-\d+)?$|^part-\d+[^.]*$"
)
_MEDIA = [re.compile(pattern) for pattern in (PHOTO_NAME, SOUND_NAME, VIDEO_NAME)]
_DATA = [*_MEDIA, re.compile(_OTHER_DATA)]


def is_notice(path: str) -> bool:
    """Whether a file is a README, a licence or a list of checksums."""
    return _NOTICE.fullmatch(path.rpartition("/")[2]) is not None


def is_note(path: str) -> bool:
    """Whether a file is a notice, or a list such as `classes.txt`."""
    return is_notice(path) or _LISTS.fullmatch(path.rpartition("/")[2]) is not None


def is_media(path: str) -> bool:
    """Whether a file is named like a photo, a sound or a video."""
    return any(kind.search(path) for kind in _MEDIA)


def may_hold_data(path: str) -> bool:
    """Whether a file is of a kind that examples are kept in, unlike code, settings or a list of classes."""
    name = compression.without_suffix(path.rpartition("/")[2])
    return not is_note(name) and any(kind.search(name) for kind in _DATA)


def without_unpacked(files: Sequence[Member], read: Iterable[str]) -> list[Member]:
    """`files`, less the archives whose first members are among the paths that are `read`, as after unpacking."""
    packed = [file for file in files if not file.zipped and (archives.is_zip(file.name) or archives.is_tar(file.name))]
    ends = {end for path in read for end in (storage.name(path), _end_of(path))} if packed else set()

    def is_unpacked(file: Member) -> bool:
        try:
            first = list(itertools.islice(archives.members(file.url), _MEMBERS_COMPARED))
        except InputError:
            return False
        held = [member.name for member in first if may_hold_data(member.name)]
        return bool(held) and ends.issuperset(map(_end_of, held))

    unpacked = set(filter(is_unpacked, packed[:_MEMBERS_COMPARED]))
    return [file for file in files if file not in unpacked]


class LeavesOut(Source):
    """A source whose input may hold files that it does not read. `unread` is the pipeline's own key."""

    unread: Literal["error", "skip"] = "error"

    def leave_out(self, files: Sequence[Member], why: str, advice: str = "", *, are_data: bool = False) -> list[str]:
        """A warning about `files` that are left out, or an error unless `unread` or their names allow it.

        Args:
            files: With their paths below the input.
            why: Such as "beside the tars".
            advice: Sentences on how to have them read.
            are_data: Whether they surely hold examples. Otherwise `notes.txt`, `stats.json` or `logo.png` do not.
        """
        data = [file for file in files if are_data or not _is_remark(file)]
        if data and self.unread == "error":
            what = _described(files, data, why, advice)
            raise InputError(f"The build would leave out {what} If they are not wanted, --set unread=skip.")
        return [f"Left out {_described(files, data, why, advice)}"] if files else []


def mention(files: Sequence[Member], why: str, advice: str = "") -> list[str]:
    """A warning about `files` that are left out and are known to hold no rows of this build, if there are any."""
    return [f"Left out {_described(files, files, why, advice)}"] if files else []


def _described(files: Sequence[Member], data: Sequence[Member], why: str, advice: str) -> str:
    named = (file for file in data if split_names.named_splits(storage.name(file.name)))
    return f"{len(files):,} file(s) {why}, such as {next(named, (data or files)[0]).name}. {advice}".strip()


def _is_remark(file: Member) -> bool:
    """Whether a file only tells about the data."""
    is_small = file.size <= _MOST_REMARK_BYTES or is_media(file.name) or storage.name(file.name) == "tokenizer.json"
    return is_note(file.name) or (is_small and _REMARK.fullmatch(storage.name(file.name)) is not None)


def _end_of(path: str) -> str:
    return "/".join(path.split("/")[-2:])
