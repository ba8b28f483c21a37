"""Side files that list names: keys, classes, and one label for each validation image."""

import collections
import functools
import json
import re

from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo

_WNID = re.compile(r"n\d{8}(?!\d)")
MAX_BYTES = 2 << 30  # About 80 million keys.


def read_text(url: str) -> str:
    if (found := storage.stat(url)) and found.size > MAX_BYTES:
        raise InputError(f"{url} is over the limit of 2 GB for a list.")
    try:
        return storage.read(url, 0, MAX_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{url} is not UTF-8 text (byte {error.start:,}). Save it as UTF-8.") from None


def lines(text: str) -> list[str]:
    """Every line, blank ones too, without outer spaces or the quotes that a spreadsheet adds."""
    stripped = (line.strip() for line in re.split(r"\r\n|\r|\n", text))
    return [line[1:-1] if len(line) > 1 and line[0] == line[-1] == '"' else line for line in stripped]


def read_keys(url: str) -> list[str]:
    """S4L's `{"values": [...]}`, a JSON list, or one key a line. Repeats count once."""
    text = read_text(url)
    if re.match(r'\s*(\{|\[\s*["\]])', text):
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{url} is not valid JSON: {error}.") from None
        keys = parsed.get("values") if isinstance(parsed, dict) else parsed
        if not isinstance(keys, list) or not all(isinstance(key, str | int) for key in keys):
            raise InputError(f'{url} must hold {{"values": ["KEY", ...]}}, or one key a line.')
    else:
        keys = list(filter(None, lines(text)))
    if not keys:
        raise InputError(f"{url} lists no keys.")
    return list(dict.fromkeys(map(str, keys)))


def key_set(url: str) -> frozenset[str]:
    """`read_keys`, read once by each worker process."""
    return _key_set(url, storage.stat(url))


@functools.lru_cache(maxsize=2)
def _key_set(url: str, version: FileInfo | None) -> frozenset[str]:
    return frozenset(read_keys(url))


def read_classes(url: str) -> list[str]:
    """One class name a line. In a list of wnids, words after a wnid are its description and are dropped."""
    names = list(filter(None, lines(read_text(url))))
    wnids = [re.match(rf"{_WNID.pattern}(?![^\s,;:])", name) for name in names]
    if 2 * sum(map(bool, wnids)) > len(names):
        if stray := [name for name, wnid in zip(names, wnids, strict=True) if not wnid]:
            raise InputError(f"{url} lists wnids, but also {stray[0]!r}, which would shift the labels. Remove it.")
        names = [wnid[0] for wnid in wnids if wnid]
    if not names:
        raise InputError(f"{url} lists no classes.")
    name, count = collections.Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{url} lists the class {name!r} {count} times. Give each class once.")
    return names
