"""Where a split's values lie in its files.

A *block* is one record batch of a shard or of a column group: the unit that is fetched and that has a checksum. A
stored batch's values of one column lie in one block, which in a group may serve several stored batches.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from prebatch import storage, threads
from prebatch.errors import CorruptDataError
from prebatch.format import manifest as manifests
from prebatch.format import pages
from prebatch.format.columns import Column, Spec
from prebatch.format.manifest import Manifest
from prebatch.format.selection import Selection
from prebatch.format.splits import Group, Segment

# NumPy's stand-in for the gather reads at least this many bytes for a value, so a block is held with this many bytes
# of what follows it. The Arrow footer guarantees that they exist.
SLACK = 16
MAX_STORED_BATCH_BYTES = (1 << 31) - 1 - SLACK

_REQUESTS = 16


def entry_type(spec: Spec) -> np.dtype:
    buffers = sum(1 if column.is_fixed_width else 2 for column in spec.values())
    head = [("offset", "<u8"), ("checksum", "<u8"), ("shard", "<u4"), ("length", "<u4"), ("rows", "<u4")]
    return np.dtype([*head, ("buffers", "<u4", (buffers,))])


def buffer_slots(spec: Spec) -> dict[str, int]:
    """Each column's first slot in an entry's `buffers`: its values, or its offsets and then its values."""
    slots = {}
    taken = 0
    for name, column in spec.items():
        slots[name] = taken
        taken += 1 if column.is_fixed_width else 2
    return slots


def stored_width(column: Column) -> int | None:
    """The bytes of each stored row, where they are all alike."""
    return column.row_bytes if column.is_fixed_width else column.frame_bytes


def read_entries(root: str, manifest: Manifest, holder: Segment | Group) -> np.ndarray:
    """The index file of a segment's shards, or of a group."""
    return _entries(root, manifest, holder, manifests.read_file(root, manifest, holder.index))


@dataclasses.dataclass(frozen=True)
class Index:
    """Some columns of some segments, end to end."""

    spec: Spec
    # By file:
    urls: list[str]
    file_sizes: np.ndarray
    page_tables: list[str | None]  # The checksum of its table of pages, if it has one.
    # By block:
    shard: np.ndarray
    offset: np.ndarray
    length: np.ndarray
    checksum: np.ndarray
    in_group: np.ndarray
    # By stored batch:
    stored_rows: np.ndarray
    rows: np.ndarray  # Visible ones.
    blocks: dict[str, np.ndarray]  # For each column. Columns that always lie together share one array.
    starts: dict[str, np.ndarray]  # For each column, where in that block its values, or offsets and values, start.
    selection: Selection | None
    # Where joined splits store a column in several ways: each way, and by stored batch the number of its own.
    ways: dict[str, tuple[list[Column], np.ndarray]] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, root: str, manifest: Manifest, segments: Sequence[Segment], spec: Spec) -> "Index":
        """Reads only the files that these columns need."""
        paths = dict.fromkeys(path for segment in segments for path in _needed_files(segment, spec))
        read = functools.partial(manifests.read_file, root, manifest)
        at_once = len(paths) > 1 and not storage.is_local(root)
        data = dict(zip(paths, threads.mapped(read, paths, _REQUESTS) if at_once else map(read, paths), strict=True))
        return cls.joined([_of_segment(root, manifest, segment, spec, data.__getitem__) for segment in segments], spec)

    @classmethod
    def joined(cls, parts: Sequence["Index"], names: Iterable[str]) -> "Index":
        """Rows are numbered through the parts, which may each store a column in a way of their own."""
        if len(parts) == 1:
            return parts[0]

        def end_to_end(field: str) -> np.ndarray:
            return np.concatenate([getattr(part, field) for part in parts])

        def renumbered(numbers: Iterable[np.ndarray], counts: Iterable[int]) -> np.ndarray:
            firsts = np.cumsum([0, *counts])
            return np.concatenate([each + first for each, first in zip(numbers, firsts[:-1], strict=True)])

        spec = {name: parts[0].spec[name] for name in names}
        shared: dict[tuple[int, ...], np.ndarray] = {}
        blocks, starts, ways = {}, {}, {}
        for name in spec:
            own = [part.blocks[name] for part in parts]
            if (key := tuple(map(id, own))) not in shared:
                shared[key] = renumbered(own, (len(part.length) for part in parts))
            blocks[name] = shared[key]
            slots = max(part.starts[name].shape[1] for part in parts)
            starts[name] = np.concatenate([np.broadcast_to(part.starts[name], (len(part), slots)) for part in parts])
            if len(columns := list(dict.fromkeys(part.spec[name] for part in parts))) > 1:
                numbers = [columns.index(part.spec[name]) for part in parts]
                ways[name] = columns, np.repeat(numbers, [len(part) for part in parts])
        selection = None
        if any(part.selection for part in parts):
            selection = Selection.joined([part.selection or Selection.of(None, part.stored_rows) for part in parts])
        return cls(
            spec,
            [url for part in parts for url in part.urls],
            end_to_end("file_sizes"),
            [table for part in parts for table in part.page_tables],
            renumbered((part.shard for part in parts), (len(part.urls) for part in parts)),
            **{name: end_to_end(name) for name in ("offset", "length", "checksum", "in_group", "stored_rows", "rows")},
            blocks=blocks,
            starts=starts,
            selection=selection,
            ways=ways,
        )

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def first_row(self) -> np.ndarray:
        return np.cumsum(self.rows) - self.rows

    @functools.cached_property
    def examples(self) -> int:
        return int(self.rows.sum())

    @functools.cached_property
    def has_uneven_shapes(self) -> bool:
        """Whether a column has other shapes in some of the joined splits, so that their rows cannot share an array."""
        return any(len({column.shape for column in columns}) > 1 for columns, _ in self.ways.values())

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """The stored batch that holds each visible row; -1 for padding."""
        return np.searchsorted(self.first_row, rows, side="right") - 1

    def block_maps(self, names: Iterable[str]) -> list[np.ndarray]:
        """The distinct arrays among these columns' `blocks`. Each gives the block of every stored batch."""
        return list({id(self.blocks[name]): self.blocks[name] for name in names}.values())

    def url(self, block: int) -> str:
        return self.urls[self.shard[block]]


def _needed_files(segment: Segment, spec: Spec) -> list[str]:
    groups = [segment.groups[place - 1].index for place in sorted({segment.holder(name) for name in spec}) if place]
    return [segment.index, *groups, *([] if segment.selection is None else [segment.selection])]


def _of_segment(root: str, manifest: Manifest, segment: Segment, spec: Spec, data: Callable[[str], bytes]) -> Index:
    places = {name: segment.holder(name) for name in spec}
    holders: dict[int, Segment | Group] = {0: segment}
    holders |= {place: segment.groups[place - 1] for place in places.values() if place}
    tables = {place: _entries(root, manifest, holder, data(holder.index)) for place, holder in holders.items()}
    stored_rows = tables[0]["rows"].astype(np.int64)

    paths: list[str] = []
    shards: list[np.ndarray] = []
    blocks, starts = {}, {}
    for place, holder in holders.items():
        entries = tables[place]
        slots = buffer_slots(holder.columns)
        if entries["rows"].sum(dtype=np.int64) != segment.stored:
            raise _disagrees(root, holder.index)
        own, rows_before = _align(root, holder, entries, stored_rows) if place else (np.arange(len(entries)), None)
        numbers = own + sum(map(len, shards))
        for name in spec:
            if places[name] != place:
                continue
            column = holder.columns[name]
            blocks[name] = numbers
            starts[name] = entries["buffers"][:, slots[name] : slots[name] + (1 if column.is_fixed_width else 2)]
            if rows_before is not None:
                width = stored_width(column)
                starts[name] = starts[name][own]
                starts[name][:, 0] += (rows_before * (4 if width is None else width)).astype(np.uint32)
        shards.append(entries["shard"].astype(np.int64) + len(paths))
        paths += holder.shards

    selection, rows = None, stored_rows
    if segment.selection is not None:
        try:
            selection = Selection.of(data(segment.selection), stored_rows)
        except ValueError:
            raise _disagrees(root, segment.selection) from None
        if (rows := selection.counts()).sum() != segment.examples:
            raise _disagrees(root, segment.selection)

    page_tables = [manifest.files.get(path + pages.SUFFIX) for path in paths]

    def field(name: str, dtype: type) -> np.ndarray:
        return np.concatenate([entries[name] for entries in tables.values()]).astype(dtype)

    return Index(
        spec,
        urls=[storage.join(root, path) for path in paths],
        file_sizes=np.array([manifest.files[path].size for path in paths], np.int64),
        page_tables=[table.checksum if table else None for table in page_tables],
        shard=np.concatenate(shards),
        offset=field("offset", np.int64),
        length=field("length", np.int64),
        checksum=field("checksum", np.uint64),
        in_group=np.arange(sum(map(len, shards))) >= len(stored_rows),
        stored_rows=stored_rows,
        rows=rows,
        blocks=blocks,
        starts=starts,
        selection=selection,
    )


def _align(
    root: str, group: Segment | Group, entries: np.ndarray, stored_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each stored batch, the group's block that holds its rows, and how many rows come before them in it."""
    sizes = entries["rows"].astype(np.int64)
    first = np.cumsum(stored_rows) - stored_rows
    block_first = np.cumsum(sizes) - sizes
    own = np.searchsorted(block_first, first, side="right") - 1
    if (own < 0).any() or (first - block_first[own] + stored_rows > sizes[own]).any():
        raise _disagrees(root, group.index)
    return own, first - block_first[own]


def _entries(root: str, manifest: Manifest, holder: Segment | Group, data: bytes) -> np.ndarray:
    kind = entry_type(holder.columns)
    entries = np.frombuffer(data, kind, len(data) // kind.itemsize)
    file_sizes = np.array([manifest.files[path].size for path in holder.shards], np.int64)
    if len(data) % kind.itemsize or not _is_in_bounds(entries, holder.columns, file_sizes):
        raise _disagrees(root, holder.index)
    return entries


def _is_in_bounds(entries: np.ndarray, spec: Spec, file_sizes: np.ndarray) -> bool:
    offset, length, rows = (entries[name].astype(np.int64) for name in ("offset", "length", "rows"))
    if (entries["shard"] >= len(file_sizes)).any() or (np.maximum(length, rows) > MAX_STORED_BATCH_BYTES).any():
        return False
    if ((offset < 0) | (offset > file_sizes[entries["shard"]] - length - SLACK)).any():
        return False
    for column, slot in zip(spec.values(), buffer_slots(spec).values(), strict=True):
        width = stored_width(column)
        extra = 0
        if width is None:
            width = extra = 4
        if not 0 <= width <= MAX_STORED_BATCH_BYTES:
            return False
        # A record batch without rows may have no offsets either.
        if (rows * width > length - entries["buffers"][:, slot] - extra * (rows > 0)).any():
            return False
    return True


def _disagrees(root: str, path: str) -> CorruptDataError:
    return CorruptDataError(f"{storage.join(root, path)} does not agree with the manifest.")
