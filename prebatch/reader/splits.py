"""Reads one split of one version: chosen rows, columns in stored order, or the batches of a loop."""

import collections
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prebatch import storage, threads
from prebatch.format import codecs
from prebatch.format.columns import Spec, arrow_schema
from prebatch.format.index import Index
from prebatch.format.manifest import Manifest
from prebatch.format.order import Window
from prebatch.format.selection import Selection
from prebatch.format.splits import Segment
from prebatch.memory import Pool
from prebatch.reader import batching, gather, scanning
from prebatch.reader.cache import DiskCache
from prebatch.reader.gather import Batch, Cells, Form
from prebatch.reader.mapped import Checked, MappedFiles, MappedSupply
from prebatch.reader.options import Options
from prebatch.reader.ranges import Ranges
from prebatch.reader.rows import LocatedRows, pieces
from prebatch.reader.streamed import Fetcher, StreamedSupply, runs
from prebatch.reader.supply import Blocks, Held, Supply
from prebatch.storage.session import Session, Traffic

_RECENT_BYTES = 64 << 20  # Of the blocks that `take` downloaded last, since neighbouring rows often follow.
_SCATTERED = 8  # Rows that are at most one in this many of their stored batches' are fetched alone.
_PLAIN = Form()


class SplitReader:
    """Any thread may call it, and so may a forked child or an unpickled copy."""

    def __init__(self, root: str, manifest: Manifest, split: str | Segment, options: Options | None = None) -> None:
        """Given a segment, it has all of that segment's columns, also those that no split shows."""
        self.root = root
        self.options = options or Options.of()
        if isinstance(split, Segment):
            self.segments = [split]
            self.spec = split.all_columns
        else:
            self.segments = manifest.splits[split].all_segments()
            self.spec = manifest.splits[split].columns
        with contextlib.closing(Session(self.options.policy)) as session, session.applied():
            self.index = Index.read(root, manifest, self.segments, self.spec)
        self.is_local = storage.is_local(root)
        self._checked = Checked.none(self.index)
        self._cache = None
        if self.options.cache_dir and not self.is_local:
            self._cache = DiskCache(self.options.cache_dir, self.options.cache_bytes, root, manifest)
        self._access: _BlockAccess | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_access": None, "_checked": Checked.none(self.index)}

    def showing(self, selection: Selection) -> "SplitReader":
        """A reader of the same files that sees only these of the stored rows."""
        index = dataclasses.replace(self.index, selection=selection, rows=selection.counts())
        return self._with_index(index)

    def with_alias(self, name: str, stored_name: str) -> "SplitReader":
        """A reader whose loops also give a stored column under another name."""
        index = self.index
        return self._with_index(
            dataclasses.replace(
                index,
                spec=index.spec | {name: index.spec[stored_name]},
                blocks=index.blocks | {name: index.blocks[stored_name]},
                starts=index.starts | {name: index.starts[stored_name]},
            )
        )

    def _with_index(self, index: Index) -> "SplitReader":
        copy = object.__new__(SplitReader)
        vars(copy).update(vars(self), index=index, _access=None)
        return copy

    def take(self, rows: Sequence[int] | np.ndarray, columns: Iterable[str], form: Form = _PLAIN) -> Batch:
        """Visible rows, checked and decoded, in the order given. One that is out of range raises IndexError."""
        names = self._decodable(columns)
        numbers = self._numbers(rows)
        whole = Batch()
        with gather.Decoders(self.options.decode_threads) as decoders:
            for places, cells in self._cells(numbers, names):
                part = {name: values for each in cells for name, values in each.numpy(form, decoders).items()}
                if places is None:
                    return part
                gather.scatter(part, places, whole, len(numbers), form)
        return whole

    def take_arrow(self, rows: Sequence[int] | np.ndarray, columns: Iterable[str]) -> pa.RecordBatch:
        """The same as they are stored, so with nothing decoded. The result is fit for `write_shard`."""
        names = list(columns)
        parts = []
        order = []
        schema = arrow_schema({name: self.spec[name] for name in names})
        for places, cells in self._cells(self._numbers(rows), names):
            parts.append(pa.RecordBatch.from_arrays([each.arrow() for each in cells], schema=schema))
            if places is None:
                return parts[0]
            order.append(places)
        return pa.concat_batches(parts).take(np.argsort(np.concatenate(order)))

    def scan(
        self, columns: Iterable[str], stored_batches: Iterable[int] | None = None, *, checked: bool = True
    ) -> Generator[tuple[int, pa.RecordBatch]]:
        """For each stored batch with visible rows: the number of the first, and the rows as they are stored.

        Columns are read apart from the rest of their stored batches where the shard has checksums for its pages.
        Without `checked` they always are, and no checksum may cover them.
        """
        names = list(columns)
        schema = arrow_schema({name: self.spec[name] for name in names})
        for first, cells in self._scan(names, stored_batches, checked, joined=False):
            yield first, pa.RecordBatch.from_arrays([each.arrow() for each in cells], schema=schema)

    def scan_numpy(
        self,
        columns: Iterable[str],
        stored_batches: Iterable[int] | None = None,
        *,
        checked: bool = True,
        joined: bool = False,
    ) -> Generator[tuple[int, Batch]]:
        """The same, decoded. With `joined`, small stored batches come together, about a megabyte at a time."""
        with gather.Decoders(self.options.decode_threads) as decoders:
            for first, cells in self._scan(self._decodable(columns), stored_batches, checked, joined):
                yield first, {name: values for each in cells for name, values in each.numpy(_PLAIN, decoders).items()}

    def for_each_row(self, columns: Iterable[str], function: Callable[[Batch], np.ndarray], dtype: Any) -> np.ndarray:
        """One value for each visible row, which `function` makes from a chunk of these columns at a time."""
        values = np.empty(self.index.examples, dtype)
        for first, chunk in self.scan_numpy(columns, joined=True):
            own = function(chunk)
            values[first : first + len(own)] = own
        return values

    def _scan(
        self, names: list[str], stored_batches: Iterable[int] | None, checked: bool, joined: bool
    ) -> Iterator[tuple[int, list[Cells]]]:
        chosen = np.arange(len(self.index)) if stored_batches is None else np.fromiter(stored_batches, np.int64)
        requests = 1 if self.is_local else self.options.connections
        return scanning.scan(self.index, names, chosen, checked, self.options, self._caches(), requests, joined)

    def _cells(self, numbers: np.ndarray, names: list[str]) -> Iterator[tuple[np.ndarray | None, Iterator[Cells]]]:
        """All the rows, with no places; or else pieces of them, each with where its rows belong."""
        index, access = self.index, self._access
        if access is None or access.pid != os.getpid():
            access = self._access = _BlockAccess(self)
        located = LocatedRows.of(index, numbers)
        if not self.is_local and access.is_scattered(located, names):
            yield from access.one_by_one(numbers, names)
            return
        parts: Sequence[tuple[np.ndarray | None, LocatedRows]] = [(None, located)]
        if len(located.stored_batches) > 1:
            most_bytes = 1 << 50 if self.is_local else self.options.read_ahead_bytes
            cut = list(pieces(index, index.block_maps(names), numbers, most_bytes))
            if len(cut) > 1:
                parts = cut
        for places, rows in parts:
            yield places, Held(index, access.get).cells(rows, names)

    def _numbers(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        numbers = np.ascontiguousarray(rows, np.int64)
        if (outside := numbers.view(np.uint64) >= self.index.examples).any():
            raise IndexError(f"There is no row {numbers[outside][0]} among {self.index.examples:,}.")
        return numbers

    def _decodable(self, columns: Iterable[str]) -> list[str]:
        names = list(columns)
        for name in names:
            codecs.require(name, self.spec[name])
        return names

    def _caches(self) -> list[DiskCache | None]:
        return [self._cache] * len(self.index.urls)


class _BlockAccess:
    """One process's mappings, or its connections and latest downloads, for `take`."""

    def __init__(self, reader: SplitReader) -> None:
        self.pid = os.getpid()
        self._index = reader.index
        self._options = reader.options
        self._recent: collections.OrderedDict[int, memoryview] = collections.OrderedDict()
        self._files = MappedFiles(reader.index, reader._checked) if reader.is_local else None
        self._session = Session(reader.options.policy)
        self._ranges = Ranges(reader.index)
        self._fetcher = Fetcher(reader.index, self._session, reader._caches(), Pool(0))
        self._last_row = -2

    def is_scattered(self, rows: LocatedRows, names: list[str]) -> bool:
        """Whether to fetch the rows alone. A cache, and a caller who goes through rows in order, want whole blocks."""
        index = self._index
        last = self._last_row
        self._last_row = int(rows.numbers[-1]) if len(rows) else -2
        if not len(rows) or rows.numbers[0] == last + 1 or self._options.cache_dir:
            return False
        blocks = rows.blocks(index.block_maps(names))
        blocks = blocks[~index.in_group[blocks]]
        is_paged = len(blocks) > 0 and all(index.page_tables[file] for file in index.shard[blocks].tolist())
        return is_paged and _SCATTERED * len(rows) <= index.stored_rows[rows.stored_batches].sum()

    def one_by_one(self, numbers: np.ndarray, names: list[str]) -> Iterator[tuple[np.ndarray, Iterator[Cells]]]:
        index = self._index

        def column(cell: tuple[LocatedRows, str]) -> Cells:
            rows, name = cell
            if index.in_group[index.blocks[name][rows.stored_batches[0]]]:
                return next(Held(index, self.get).cells(rows, [name]))
            with self._session.applied():
                return self._ranges.column(name, rows)

        wanted = itertools.product((LocatedRows.of(index, number) for number in numbers[:, None]), names)
        with contextlib.closing(threads.mapped(column, wanted, self._options.connections)) as cells:
            for place in np.arange(len(numbers))[:, None]:
                yield place, itertools.islice(cells, len(names))

    def get(self, blocks: np.ndarray) -> Blocks:
        if self._files:
            return self._files.get_current(blocks)
        numbers = blocks.tolist()
        recent = self._recent
        by_block = {}
        for block in set(numbers):
            if data := recent.pop(block, None):
                by_block[block] = data
        wanted = runs(self._index, np.setdiff1d(blocks, list(by_block)))
        fetch = self._fetcher.fetch
        fetched = threads.mapped(fetch, wanted, self._options.connections) if len(wanted) > 1 else map(fetch, wanted)
        for fresh in fetched:
            by_block |= fresh
        recent.update(by_block)
        excess = sum(map(len, list(recent.values()))) - min(_RECENT_BYTES, self._options.read_ahead_bytes)
        with contextlib.suppress(KeyError):  # Another thread may empty it.
            while excess > 0:
                excess -= len(recent.popitem(last=False)[1])
        return [by_block[block] for block in numbers], None


def batches(
    readers: Sequence[SplitReader], spec: Spec, windows: Iterator[Window], request: batching.Request, traffic: Traffic
) -> Generator[Batch]:
    """One loop over these splits, whose rows `windows` number end to end. `spec` has the dtypes to deliver.

    The options of the first streamed one apply.
    """
    index = Index.joined([reader.index for reader in readers], request.columns)
    if len(readers) > 1:
        delivered = {name: dataclasses.replace(column, dtype=spec[name].dtype) for name, column in index.spec.items()}
        index = dataclasses.replace(index, spec=delivered)
    streamed = next((reader for reader in readers if not reader.is_local), None)
    options = (streamed or readers[0]).options
    supply: Supply
    if streamed:
        caches = [cache for reader in readers for cache in reader._caches()]
        supply = StreamedSupply(index, index.block_maps(request.columns), options, caches, traffic, len(readers) > 1)
    else:
        supply = MappedSupply(index, readers[0]._checked if len(readers) == 1 else Checked.none(index))
    return batching.batches(index, supply, windows, request, options.decode_threads)
