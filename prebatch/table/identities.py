"""What identifies a row. A user's key does. A key that was made from a position does not, so the row's content must."""

import re
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch.format.splits import Segment
from prebatch.table import contents, fragments
from prebatch.table.commit import Change
from prebatch.table.files import HASHES
from prebatch.table.matching import Lookup
from prebatch.table.state import Purpose, RowSet
from prebatch.writer import batching, pointers

CONTENTS = "contents"  # The side array of a row set whose values have been changed since they were read.
CONTENT = np.dtype([("content", "<u8")])
# What is kept of a removed row, by which it stays out. A `stem` of 0 is for a user's key.
ERASED = np.dtype([*pointers.HASHES, *CONTENT.descr, ("stem", "<u8")])

_COLUMNS = "content columns"  # In a table's notes.
_POSITION = r"(^|:)\d+(/[^/:]+)?$"  # Its number, and maybe a part of the record, such as a camera.
_RENAMED_POSITION = r"(@\d+)?" + _POSITION
_BATCH_BYTES = 8 << 20


def choose_columns(change: Change, made_by_rules: Collection[str]) -> None:
    """Settles once which columns are a row's content: those that came from the input."""
    if _COLUMNS not in change.state.notes:
        stored = change.state.stored
        left_out = {"key", *(name for row_set in stored for name in row_set.baked if name in made_by_rules)}
        for derivation in change.state.derivations:
            if not derivation.lost:  # Otherwise its columns are all that is left of those inputs.
                left_out.update(derivation.columns)
        change.state.notes[_COLUMNS] = sorted(
            {name for row_set in stored for name in row_set.segment.columns} - left_out
        )


def columns(change: Change) -> list[str]:
    return change.state.notes[_COLUMNS]


def contents_of(change: Change, row_set: RowSet, rows: np.ndarray) -> np.ndarray:
    """The digests of some rows, as they were read. Those of dropped records are 0."""
    if CONTENTS in row_set.arrays:
        return change.files.entries_at(row_set.arrays[CONTENTS], np.flatnonzero(rows))["content"]
    if row_set.purpose == Purpose.DROPPED or not rows.any():
        return np.zeros(np.count_nonzero(rows), np.uint64)
    return np.concatenate(list(_computed(change, row_set, change.files.showing(row_set.segment, rows))))


def removed_contents(change: Change) -> np.ndarray:
    """The digests of all removed rows, also of those that `compact` has deleted."""
    digests = [np.zeros(0, np.uint64)]
    for row_set in (*change.state.primary, *change.state.dropped):
        digests.append(contents_of(change, row_set, change.files.removed(row_set)))
    for array in change.state.erased.values():
        digests += [chunk["content"] for _, chunk in change.files.chunks(array)]
    return np.concatenate(digests)


def removed_stems(change: Change) -> np.ndarray:
    """Of the files of the rows that `removed_contents` gives, in its order."""
    stems = [np.zeros(0, np.uint64)]
    for row_set in (*change.state.primary, *change.state.dropped):
        if (is_removed := change.files.removed(row_set)).any():
            stems.append(stems_of(change, row_set)[is_removed])
    for array in change.state.erased.values():
        stems += [chunk["stem"] for _, chunk in change.files.chunks(array)]
    return np.concatenate(stems)


def keep_contents(change: Change, row_set: RowSet, columns: Collection[str] | None = None) -> None:
    """Before `columns`, or any, of rows without keys get other values."""
    is_touched = columns is None or not set(columns).isdisjoint(change.state.notes[_COLUMNS])
    if is_touched and row_set.is_positional and CONTENTS not in row_set.arrays:
        chunks = (digests.view(CONTENT) for digests in _computed(change, row_set, row_set.segment))
        row_set.arrays[CONTENTS] = change.files.write_array(CONTENTS, CONTENT, chunks)


def stems_of(change: Change, row_set: RowSet, *, as_read: bool = False) -> np.ndarray:
    """For each row, a digest of the file's name in its key; `as_read`, of the name before `renamed` changed it."""
    if not row_set.is_positional:
        return np.zeros(row_set.rows, np.uint64)
    digests = []
    for keys in keys_of(change, row_set):
        stems = pc.replace_substring_regex(keys, _RENAMED_POSITION if as_read else _POSITION, "").dictionary_encode()
        names = pa.array([stem or f":{row_set.source}" for stem in stems.dictionary.to_pylist()], pa.string())
        digests.append(contents.of_values(names)[stems.indices.to_numpy()])
    return np.concatenate(digests)


def keys_of(change: Change, row_set: RowSet) -> Iterator[pa.Array]:
    scanned = (rows for _, rows in change.files.reader(row_set.segment).scan(["key"]))
    return (rows["key"] for rows in batching.joined(scanned, _BATCH_BYTES // 8))


def is_position(key: str) -> bool:
    return re.search(_POSITION, key) is not None


def renamed(keys: pa.Array, number: int) -> pa.Array:
    """`data@2:0` for `data:0`."""
    return pc.replace_substring_regex(keys, r"(:\d+(?:/[^/:]+)?)?$", rf"@{number}\1", max_replacements=1)


def number_in(key: str) -> int:
    """The one that `renamed` gave it, or 0."""
    match = re.search(_RENAMED_POSITION, key)
    return int(match[1][1:]) if match and match[1] else 0


def erase(change: Change, source: str, row_sets: list[RowSet]) -> None:
    """Notes the removed rows among these, before they are deleted."""
    files = change.files
    earlier = change.state.erased.get(source)

    def entries() -> Iterator[np.ndarray]:
        if earlier:
            yield from (chunk for _, chunk in files.chunks(earlier))
        for row_set in row_sets:
            if (is_removed := files.removed(row_set)).any():
                some = pointers.narrowed(files.entries_at(row_set.arrays[HASHES], np.flatnonzero(is_removed)), ERASED)
                some["content"] = contents_of(change, row_set, is_removed)
                some["stem"] = stems_of(change, row_set)[is_removed]
                yield some

    if any(files.removed(row_set).any() for row_set in row_sets):
        change.state.erased[source] = files.write_array(
            "erased", ERASED, Lookup.of(change.staging, entries(), ERASED).in_order()
        )


def _computed(change: Change, row_set: RowSet, segment: Segment) -> Iterator[np.ndarray]:
    """A class number counts by its value, since sources and `prebatch.write` store it in different types.

    Beside a user's key the label does not count: corrections and predictions replace it, and the row stays the same.
    A packed document is its tokens: the columns beside them, such as a score or a date, differ from crawl to crawl.
    """
    names = [name for name in change.state.notes[_COLUMNS] if name in segment.all_columns]
    if not row_set.is_positional and names != ["label"]:
        names = [name for name in names if name != "label"]
    if not names:
        names = ["key"]
    if change.state.packs and fragments.CHECKSUM in names:
        names = [fragments.CHECKSUM]
    for rows in batching.joined((rows for _, rows in change.files.reader(segment).scan(names)), _BATCH_BYTES):
        if "label" in names and pa.types.is_integer(rows["label"].type):
            rows = rows.set_column(names.index("label"), "label", rows["label"].cast(pa.int64(), safe=False))
        yield contents.of_rows(rows)
